"""Activations, whether the reference calls one operator or writes the formula out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from parity.aten import compute
from parity.diagnosis.mistakes.attention import outside
from parity.diagnosis.mistakes.common import close, factor_of, is_float, last, number, scalar
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Changes, Step

_CURVED = frozenset(
    {"gelu", "relu", "relu6", "silu", "tanh", "sigmoid", "leaky_relu", "elu", "selu", "celu", "erf"}
    | {"mish", "softplus", "hardswish", "hardsigmoid", "hardtanh", "clamp", "clamp_min"}
)
_ELEMENTWISE = _CURVED | {"add", "sub", "rsub", "mul", "div", "pow", "square", "neg", "exp", "to"}


@dataclass(frozen=True)
class Function:
    name: str
    spelling: str
    """In MindSpore."""
    apply: Callable[[Array], Array]


def _aten(name: str, spelling: str, called: str, **settings: object) -> Function:
    return Function(name, spelling, lambda x: compute(called, {"self": x, **settings}))


FUNCTIONS = (
    _aten("the exact GELU", "nn.GELU(approximate=False) or ops.gelu(x)", "gelu"),
    _aten(
        "the tanh approximation of GELU", "nn.GELU(approximate=True)", "gelu", approximate="tanh"
    ),
    Function("quick GELU", "x * ops.sigmoid(1.702 * x)", lambda x: x * expit(1.702 * x)),
    _aten("ReLU", "nn.ReLU()", "relu"),
    _aten("SiLU", "nn.SiLU()", "silu"),
    _aten("tanh", "nn.Tanh()", "tanh"),
    _aten("sigmoid", "nn.Sigmoid()", "sigmoid"),
    _aten("ReLU6", "nn.ReLU6()", "relu6"),
    _aten("ELU", "nn.ELU()", "elu"),
    _aten("SELU", "nn.SeLU()", "selu"),
    _aten("Mish", "nn.Mish()", "mish"),
    _aten("softplus", "ops.softplus(x)", "softplus"),
    _aten("hard swish", "nn.HSwish()", "hardswish"),
    _aten("hard sigmoid", "nn.HSigmoid()", "hardsigmoid"),
    _aten("hard tanh", "nn.Hardtanh()", "hardtanh"),
    Function("squared ReLU", "ops.square(ops.relu(x))", lambda x: np.maximum(x, 0) ** 2),
)
_USUAL = 8
"""So many of those are tried as an activation too many anywhere."""
_NONE = Function("no activation", "no activation", lambda x: x)


def _leaky(slope: float) -> Function:
    name = f"leaky ReLU with slope {number(slope)}"
    return _aten(name, f"nn.LeakyReLU(alpha={number(slope)})", "leaky_relu", negative_slope=slope)


@dataclass(frozen=True)
class Curve:
    """A function of one tensor, element by element."""

    source: Step
    result: Step
    function: Function

    def steeper(self, gain: float) -> Changes:
        return {self.result: self.function.apply(self.source.value * np.float32(gain))}

    def leaking(self, slope: float) -> Changes:
        return self.mistaken(_leaky(slope)).changes

    def mistaken(self, other: Function) -> Mistake:
        due = self.function
        ours = "applies no activation" if other is _NONE else f"computes {other.name}"
        evidence = f"It {ours}; the reference computes {due.name}."
        changes = {self.result: other.apply(self.source.value)}
        return Mistake("activation", evidence, f"Use {due.spelling}.", changes)


def curves(scene: Scene) -> list[Curve]:
    sources: dict[Step, Step] = {}
    curved: dict[Step, Step] = {}
    for step in scene.steps:
        operands = [operand for operand in step.operands if scalar(operand) is None]
        roots = {sources.get(operand, operand) for operand in operands}
        if step.name in _ELEMENTWISE and step.is_data and len(roots) == 1:
            sources[step] = root = roots.pop()
            if step.name in _CURVED or root in curved:
                curved[root] = step
    found = []
    for root, end in curved.items():
        members = [step for step, source in sources.items() if source is root]
        pairs = [(root, end), *((s.operands[0], s) for s in members if s.name in _CURVED)]
        pairs += [(root, step) for step in reversed(members)]
        named = [(x, y, f) for x, y in dict.fromkeys(pairs) if (f := _identified(scene, x, y))]
        unnamed = Function("another function", "the reference's formula", _NONE.apply)
        found.append(Curve(*named[0]) if named else Curve(root, end, unnamed))
    return found


def curved(scene: Scene) -> dict[Step, Curve]:
    """The steps that are part of an activation."""
    return {
        step: curve
        for curve in scene.shared(curves)
        for step in curve.result.upstream()
        if step.order > curve.source.order
    }


def _identified(scene: Scene, source: Step, result: Step) -> Function | None:
    if result.name == "leaky_relu" and result.operands == [source]:
        return _leaky(result.arguments["negative_slope"])
    x = np.linspace(-9, 9, 64, dtype=np.float32)
    between = (step for step in result.upstream() if step.order > source.order)
    values = {source: x}
    for step in between:
        if step.name in _ELEMENTWISE and any(operand in values for operand in step.operands):
            values[step] = step.again(values)
    y = values.get(result, x)
    return next((f for f in FUNCTIONS if close(f.apply(x), y, 1e-6)), None)


def another_function(scene: Scene) -> Iterator[Mistake]:
    found = scene.shared(curves)
    for curve in found:
        others = [other for other in (_NONE, *FUNCTIONS) if other is not curve.function]
        yield from map(curve.mistaken, others)
        if not math.isnan(slope := scene.fit(curve.leaking, [0.2])):
            yield curve.mistaken(_leaky(slope))
        if curve.source.name in ("known", "input") and not math.isnan(
            gain := scene.fit(curve.steeper, [1.0])
        ):
            evidence = f"It computes {curve.function.name} of {number(gain)} times its input."
            yield Mistake(
                "activation", evidence, f"Use {curve.function.spelling}.", curve.steeper(gain)
            )
        twice = {curve.result: curve.function.apply(curve.result.value)}
        yield Mistake(
            "activation", f"It applies {curve.function.name} twice.", "Apply it once.", twice
        )
        yield from _wrong_branch(scene, curve)
    if scene.target.is_data and scene.port.shape == scene.target.shape:
        yield from _added(scene.target, "", FUNCTIONS[:_USUAL])


def one_too_many(scene: Scene) -> Iterator[Mistake]:
    """On a layer's result, before the steps that follow it."""
    if scene.target.is_data and is_float(scene.target) and scene.port.shape == scene.target.shape:
        yield from _added(scene.target, "", FUNCTIONS[_USUAL:])
    steps = [step for step in scene.shared(outside) if step.is_data and is_float(step)]
    if any(np.isnan(step.value).any() for step in steps):
        return  # to clip an operand would only stand in for a kernel that mishandles NaN
    for step in last((step for step in steps if step.name == "known"), 3):
        layer = step.module
        name = layer.kind.__name__ if layer and layer.name.isdigit() else layer and layer.name
        yield from _added(step, f" to the result of {name}," if name else "", FUNCTIONS[:_USUAL])


def _added(step: Step, where: str, functions: Iterable[Function]) -> Iterator[Mistake]:
    for extra in functions:
        evidence = f"It applies {extra.name}{where} where the reference applies nothing."
        changes = {step: extra.apply(step.value)}
        yield Mistake("activation", evidence, "Leave that activation out.", changes)


def cap(scene: Scene) -> Iterator[Mistake]:
    """``c * tanh(x / c)``, on scores or logits."""
    for step in scene.named("tanh"):
        before, after = factor_of(step.operands[0]), list(map(factor_of, scene.users[step]))
        if before and after and after[0] and abs(before * after[0] - 1) < 1e-6:
            limit = number(after[0])
            evidence = f"It does not cap its values softly at {limit}, as the reference does."
            fix = f"Compute {limit} * ops.tanh(x / {limit})."
            yield Mistake("activation", evidence, fix, {step: step.operands[0].value})


def _wrong_branch(scene: Scene, curve: Curve) -> Iterator[Mistake]:
    apply = curve.function.apply
    for user in scene.users[curve.result]:
        others = [operand for operand in user.operands if operand is not curve.result]
        if user.name in ("mul", "add") and others and others[0].shape == curve.source.shape:
            x, other = curve.source.value, others[0].value
            fix = f"Apply {curve.function.name} to the same tensor as the reference does."
            outside = {user: apply(user.again({curve.result: x}))}
            what = "product" if user.name == "mul" else "sum"
            yield Mistake("activation", f"It applies the activation to the {what}.", fix, outside)
            evidence = f"It applies the activation to the other operand of the {what}."
            yield Mistake("activation", evidence, fix, {curve.result: x, others[0]: apply(other)})
            if user.name == "mul":
                evidence = "It does not multiply the activation by the second projection."
                yield Mistake("activation", evidence, "Multiply them.", {user: curve.result.value})
    if curve.source.name == "add":
        for operand in curve.source.operands:
            if operand.shape == curve.source.shape and operand.is_data:
                changes = {curve.result: curve.source.again({operand: apply(operand.value)})}
                evidence = "It applies the activation before the sum; the reference, after it."
                yield Mistake("activation", evidence, "Add first.", changes)


def another_curve(scene: Scene) -> Iterator[Mistake]:
    """Half of the port's elements give its curve, and that must give the other half."""
    for curve in scene.shared(curves):
        if curve.result is not scene.target or scene.port.shape != curve.source.shape:
            continue
        x, y = scene.visible(curve.source.value), scene.visible(scene.port)
        order = np.argsort(x)
        x, gap = x[order], (y - scene.visible(curve.result.value))[order]
        guessed = np.interp(x[1::2], x[::2], gap[::2])
        if len(x) > 60 and np.abs(guessed - gap[1::2]).mean() < 0.05 * np.abs(gap).mean():
            at = int(np.abs(gap).argmax())
            evidence = (
                f"It computes another function of the same input than {curve.function.name}: at "
                f"{x[at]:.3g} it gives {y[order][at]:.5g}, not {y[order][at] - gap[at]:.5g}."
            )
            fix = f"Check the formula's constants, or use {curve.function.spelling}."
            yield Mistake("activation", evidence, fix, {curve.result: scene.port})

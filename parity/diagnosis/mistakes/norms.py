"""Norms: their epsilon, their formula, and their gain and shift."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.diagnosis.mistakes.common import MOVES, close, like, number, scalar, with_scalar
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array, Shape
from parity.steps import Changes, Step

_REDUCTIONS = ("mean", "var", "sum", "std", "linalg_vector_norm", "norm", "var_mean")
_ROOTS = ("sqrt", "std", "linalg_vector_norm", "norm")
_USUAL = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-3)


@dataclass(frozen=True)
class Form:
    epsilon: float
    centred: bool = True
    """The mean is taken from the result."""
    spread: str = "variance"
    """Or ``unbiased``, ``square`` for the mean square, or ``sum`` for the sum of squares."""
    outside: bool = False
    """Epsilon is added to the root."""

    def __str__(self) -> str:
        spread = {
            "variance": "variance",
            "unbiased": "unbiased variance",
            "square": "mean square",
            "sum": "sum of squares",
        }[self.spread]
        root = f"(sqrt({spread}) + epsilon)" if self.outside else f"sqrt({spread} + epsilon)"
        return f"{'(x - mean)' if self.centred else 'x'} / {root}"


@dataclass
class Norm:
    x: Array
    axes: tuple[int, ...]
    form: Form
    result: Callable[[Array], Changes]
    """The changes that put this in place of the normalised tensor."""
    step: Step
    gain: Step | None
    shift: Step | None
    running: tuple[Array, Array] | None = None

    def __post_init__(self) -> None:
        x = self.x
        self._count = math.prod(x.shape[axis] for axis in self.axes)
        self._mean = self.running[0] if self.running else x.mean(self.axes, keepdims=True)
        self._centred = x - self._mean
        squares = (
            self.running[1] if self.running else (self._centred**2).mean(self.axes, keepdims=True)
        )
        self._variance = squares

    def normalised(self, form: Form) -> Array:
        square = self._variance + self._mean**2
        spread = {
            "variance": self._variance,
            "unbiased": self._variance * (self._count / max(self._count - 1, 1)),
            "square": square,
            "sum": square * self._count,
        }[form.spread]
        epsilon = np.float32(form.epsilon)
        root = np.sqrt(spread) + epsilon if form.outside else np.sqrt(spread + epsilon)
        return np.asarray((self._centred if form.centred else self.x) / root, np.float32)

    def under(self, form: Form) -> Changes:
        return self.result(self.normalised(form))


def _forms(epsilon: float) -> list[Form]:
    shapes = [(True, "variance"), (False, "square"), (True, "unbiased"), (False, "variance")]
    shapes += [(True, "square"), (False, "sum"), (False, "unbiased")]
    return [Form(epsilon, *shape, outside) for outside in (False, True) for shape in shapes]


def norms(scene: Scene) -> list[Norm]:
    fused = scene.named("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm")
    written = (_written(scene, step) for step in scene.named(*_REDUCTIONS) if step.is_data)
    return [*map(_fused, fused), *{norm.step: norm for norm in written if norm}.values()]


def _fused(step: Step) -> Norm:
    given, x = step.arguments, step.operands[0].value
    gain, shift, running = given.get("weight"), given.get("bias"), None
    channels: Shape = (-1,) + (1,) * (x.ndim - 2)
    if "normalized_shape" in given:
        channels = tuple(given["normalized_shape"])
        axes = tuple(range(-len(channels), 0))
    elif step.name == "batch_norm":
        axes = (0, *range(2, x.ndim))
    else:
        x, axes = x.reshape(len(x), given.get("num_groups") or x.shape[1], -1), (2,)
    if given.get("running_mean") and step.name == "batch_norm":
        mean, variance = (given[f"running_{of}"].value.reshape(channels) for of in ("mean", "var"))
        running = mean, variance

    def result(normalised: Array) -> Changes:
        y = normalised.reshape(step.shape)
        y = y * gain.value.reshape(channels) if gain else y
        return {step: y + shift.value.reshape(channels) if shift else y}

    epsilon = float(np.finfo(np.float32).eps if given["eps"] is None else given["eps"])
    form = Form(epsilon, False, "square") if step.name == "rms_norm" else Form(epsilon)
    return Norm(x, axes, form, result, step, gain, shift, running)


def _written(scene: Scene, reduction: Step) -> Norm | None:
    """The norm that this reduction is part of, if its steps are one."""
    source, later = reduction.operands[0], scene.downstream(reduction)
    full = (s for s in later if s.name in ("mul", "div") and s.shape == source.shape)
    step = next((s for s in full if len(set(s.operands)) == 2), None)
    if step is None or not (dims := reduction.arguments.get("dim")):
        return None
    while source.name in ("pow", "square", "sub", "abs") or _is_square(source):
        source = source.operands[0]
    between = [s for s in later if s.order < step.order and s.name in ("add", "clamp_min", "clamp")]
    added = [f[2] if (f := with_scalar(s)) else scalar(s.arguments.get("min")) for s in between]
    epsilon = next((value for value in added if value is not None), 0.0)
    gain = _affine(scene, step, "mul")
    shift = _affine(scene, gain[0] if gain else step, "add")
    axes = tuple(np.atleast_1d(dims).tolist())
    norm = Norm(
        source.value,
        axes,
        Form(epsilon),
        lambda y: {step: y},
        step,
        gain and gain[1],
        shift and shift[1],
    )
    if source.shape != step.shape:
        return None
    roots = [s.order for s in (reduction, *later) if s.name in _ROOTS and s.order < step.order]
    is_outside = bool(roots and between and roots[0] < between[0].order)
    forms = [form for form in _forms(epsilon) if form.outside == is_outside]
    fitting = [form for form in forms if close(norm.normalised(form), step.value, 3e-6)]
    norm.form = fitting[0] if fitting else norm.form
    return norm if fitting else None


def _is_square(step: Step) -> bool:
    return step.name == "mul" and len(step.operands) == 2 and len(set(step.operands)) == 1


def _affine(scene: Scene, step: Step, name: str) -> tuple[Step, Step] | None:
    """The next step, if it applies a weight in this way, and that weight."""
    for user in scene.users[step]:
        if user.name in MOVES:
            return _affine(scene, user, name)
        for operand in user.operands if user.name == name else ():
            if operand.origin == {"weights"}:
                return user, operand
    return None


def _fitted(scene: Scene, norm: Norm, form: Form) -> Form | None:
    starts = [*_USUAL, form.epsilon or 1e-6]
    found = scene.fit(lambda value: norm.under(replace(form, epsilon=value)), starts, log=True)
    return None if math.isnan(found) else replace(form, epsilon=found)


def epsilon(scene: Scene) -> Iterator[Mistake]:
    for norm in scene.shared(norms):
        due = norm.form.epsilon
        if any(scene.reproduces(norm.under(other)) for other in _forms(due)[2:8]):
            continue  # where rows are alike, an epsilon could stand in for another formula
        if form := _fitted(scene, norm, norm.form):
            is_none = scene.reproduces(norm.under(replace(form, epsilon=0.0)))
            has = "is too small to show, or missing" if is_none else f"is {number(form.epsilon)}"
            argument = "eps" if norm.step.name in ("batch_norm", "group_norm") else "epsilon"
            fix = f"Pass {argument}={number(due)}."
            if norm.step.name == "layer_norm" and not _permutation(norm):
                fix = f"nn.LayerNorm(shape, epsilon={number(due)}); MindSpore's default is 1e-07."
            evidence = f"Its epsilon {has}; the reference's is {number(due)}."
            yield Mistake("norm-epsilon", evidence, fix, norm.under(form))


def form(scene: Scene) -> Iterator[Mistake]:
    for norm in scene.shared(norms):
        due = norm.form
        evidence = "It leaves out a norm that the reference applies here."
        skipped = norm.x.reshape(norm.step.shape)
        fix = "Apply the norm. Check whether it belongs before the sublayer or after the residual."
        yield Mistake("norm-form", evidence, fix, {_last_of(scene, norm): skipped})
        others = [other for other in _forms(due.epsilon) if other != due]
        if norm.running:
            others = [replace(due, outside=True)]
            own = replace(norm, running=None)
            evidence = (
                "It normalises by the batch's statistics; the reference, by its running ones."
            )
            yield Mistake(
                "norm-form", evidence, "Leave use_batch_statistics unset.", own.under(due)
            )
        yield from (_another_form(norm, other) for other in others)
        for how, other_norm in _other_axes(norm):
            fix = "Normalise over the reference's axes: check begin_norm_axis, or the groups."
            yield Mistake("norm-form", f"It normalises {how}.", fix, other_norm.under(due))
        for other in others[:3]:  # a formula often comes with its own epsilon
            if fitted := _fitted(scene, norm, other):
                yield _another_form(norm, fitted)


def _last_of(scene: Scene, norm: Norm) -> Step:
    users = (scene.users[part][0] for part in (norm.shift, norm.gain) if part)
    return next(users, norm.step)


def _another_form(norm: Norm, other: Form) -> Mistake:
    due = norm.form
    evidence = f"It computes {other}; the reference computes {due}."
    if other.epsilon != due.epsilon:
        evidence += f" Its epsilon is {number(other.epsilon)}, not {number(due.epsilon)}."
    fix = f"Compute {due}."
    if other.spread == "unbiased":
        fix += " ops.var and Tensor.var are biased, as they should be here, with ddof=0."
    return Mistake("norm-form", evidence, fix, norm.under(other))


def _other_axes(norm: Norm) -> Iterator[tuple[str, Norm]]:
    x = norm.x
    if norm.step.name == "group_norm":
        channels = norm.step.shape[1]
        for groups in (g for g in range(1, channels + 1) if channels % g == 0 and g != x.shape[1]):
            how = f"{groups} groups of channels; the reference, {x.shape[1]}"
            yield how, replace(norm, x=x.reshape(len(x), groups, -1))
    elif not norm.running and x.ndim > 1:
        order = _permutation(norm) or list(range(x.ndim))
        shape = tuple(x.shape[order.index(axis)] for axis in range(x.ndim))
        due = sorted(order[axis] for axis in norm.axes)
        for axes in dict.fromkeys([*zip(range(x.ndim)), tuple(range(1, x.ndim))]):
            ours = sorted(order[axis] for axis in axes)
            how = f"over the axes {ours} of {shape}; the reference, over {due}"
            yield how, replace(norm, axes=axes)


def _permutation(norm: Norm) -> list[int] | None:
    """Where the reference's norm moves its channels last itself, which a port need not do."""
    source = norm.step.operands[0]
    if source.name != "permute" or source.module is not norm.step.module:
        return None
    is_own = source.shape == norm.x.shape and not (source.module and source.module.children)
    return [axis % norm.x.ndim for axis in source.arguments["dims"]] if is_own else None


def affine(scene: Scene) -> Iterator[Mistake]:
    for norm in scene.shared(norms):
        gain, shift = norm.gain, norm.shift
        if gain:
            for evidence, fix, array in (
                (
                    "multiplies by 1 + weight; the reference, by weight",
                    "the weight",
                    gain.value + 1,
                ),
                (
                    "multiplies by weight; the reference, by 1 + weight",
                    "1 + weight",
                    gain.value - 1,
                ),
                ("does not multiply by its weight", "the weight", like(1, gain)),
            ):
                yield Mistake("norm-form", f"It {evidence}.", f"Multiply by {fix}.", {gain: array})
        if shift:
            changes = {shift: like(0, shift)}
            yield Mistake("norm-form", "It does not add its bias.", "Add the bias.", changes)
        if gain and shift:
            changes = {gain: like(1, gain), shift: like(0, shift)}
            evidence = "It applies neither its weight nor its bias."
            yield Mistake("norm-form", evidence, "Apply both.", changes)

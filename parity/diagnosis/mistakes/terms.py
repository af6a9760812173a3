"""Any sum or product: an operand that is left out, misplaced or joined in another way."""

from __future__ import annotations

from collections.abc import Iterator

from parity.diagnosis.mistakes.activations import curved
from parity.diagnosis.mistakes.attention import outside
from parity.diagnosis.mistakes.common import is_float, last, like, scalar, unmoved
from parity.diagnosis.scene import Mistake, Scene
from parity.steps import Step

_MOST = 16


def described(noun: str, operand: Step, step: Step) -> str:
    """An operand of the step, by the weight or module that it comes from. Alike in every block."""
    if weight := unmoved(operand).weight:
        return f"the reference's {weight.name.rpartition('.')[2]}"
    owner = step.module
    while True:
        module = operand.module
        if operand.weight:
            return f"the {noun} with the reference's {operand.weight.name.rpartition('.')[2]}"
        if module and module is not owner and (module.weights or module.weighted_below):
            name = module.path.removeprefix(f"{owner.path}." if owner else "")
            name = module.name if owner and owner.path and name == module.path else name
            name = module.kind.__name__ if name.isdigit() else name
            return f"the {noun} from the reference's {name}"
        if not operand.operands:
            return f"one of the reference's {noun}s"
        operand = max(operand.operands, key=lambda o: (o.origin == {"weights"}, o.value.size))


def _joinings(scene: Scene) -> list[Step]:
    names, inside = ("add", "sub", "mul", "div", "index_add"), scene.shared(curved)
    steps = (s for s in scene.shared(outside) if s.name in names and s not in inside)
    return last((s for s in steps if s.is_data and is_float(s)), _MOST)


def _pairs(scene: Scene, *names: str) -> Iterator[tuple[Step, Step, Step]]:
    """Each such step on two tensors, with one of its own shape and the other."""
    for step in (step for step in scene.shared(_joinings) if step.name in names):
        operands = [operand for operand in step.operands if scalar(operand) is None]
        if len(set(operands)) == 2:
            for main, other in (operands, operands[::-1])[: 1 + (step.name in ("add", "mul"))]:
                if main.shape == step.shape and main.is_data:
                    yield step, main, other


def left_out(scene: Scene) -> Iterator[Mistake]:
    terms = list(_pairs(scene, "add", "sub"))
    terms += [
        (step, step.arguments["self"], step.arguments["source"])
        for step in scene.shared(_joinings)
        if step.name == "index_add" and step.arguments["source"].is_data
    ]
    for step, kept, lost in terms:
        evidence = f"Of a sum, it leaves out {described('term', lost, step)}."
        fix = f"{'Subtract' if step.name == 'sub' else 'Add'} that term, at this point."
        yield Mistake("wiring" if lost.is_data else "bias", evidence, fix, {step: kept.value})
    for step, kept, lost in _pairs(scene, "mul", "div"):
        verb, noun = ("multiply", "factor") if step.name == "mul" else ("divide", "divisor")
        evidence = f"It does not {verb} by {described(noun, lost, step)}."
        is_gate = lost.is_data and step.name == "mul"
        fix = f"{verb.title()} by it, as the reference does."
        yield Mistake("wiring" if is_gate else "scale", evidence, fix, {step: kept.value})


def offset(scene: Scene) -> Iterator[Mistake]:
    """``scale`` for ``1 + scale`` and the reverse, where the factor is computed from the input."""
    for step, main, factor in _pairs(scene, "mul"):
        source, inner = unmoved(main), unmoved(factor)
        maker = source.module.kind.__name__ if source.name == "known" and source.module else ""
        cause = "norm-form" if "norm" in f"{source.name} {maker}".lower() else "scale"
        terms = (scalar(inner.arguments.get(key)) for key in ("self", "other"))
        has_one = inner.name == "add" and 1 in terms
        ours, due = ("scale", "1 + scale") if has_one else ("1 + scale", "scale")
        evidence = f"It multiplies by {ours}; the reference, by {due}."
        changes = {step: step.again({factor: factor.value + (-1 if has_one else 1)})}
        yield Mistake(cause, evidence, f"Multiply by {due}.", changes)


def shares(scene: Scene) -> Iterator[Mistake]:
    """Weights that are a part of a distribution, as a router's for the experts that it picks."""
    steps = (s for s in scene.shared(outside) if s.name in ("topk", "known") and s.is_data)
    steps = (s for s in steps if is_float(s) and s.value.ndim > 1 and s.value.size)
    for step in last(s for s in steps if 0 < s.value.min() <= s.value.max() <= 1):
        evidence = "It makes the chosen weights add up to 1; the reference leaves them as they are."
        fix = "Do not divide by their sum. For experts, follow the config's norm_topk_prob."
        changes = {step: step.value / step.value.sum(-1, keepdims=True)}
        yield Mistake("scale", evidence, fix, changes)
        evidence = "It counts each chosen term in full; the reference weighs them."
        yield Mistake("scale", evidence, "Multiply each by its weight.", {step: like(1, step)})


def misplaced(scene: Scene) -> Iterator[Mistake]:
    """The factor of one term goes to the whole sum, or to the other term."""
    products = {step: (main, factor) for step, main, factor in _pairs(scene, "mul")}
    for step, term, other in _pairs(scene, "add"):
        if (product := unmoved(term)) not in products:
            continue
        main, factor = products[product]
        bare, gain = (scene.under({product: like(x.value, product)}, term) for x in (main, factor))
        what = described("factor", factor, product)
        for place, array in (
            ("the whole sum", (other.value + bare) * gain),
            ("the other term of the sum", other.value * gain + bare),
        ):
            evidence = f"It applies {what} to {place}."
            fix = "Multiply the same term as the reference does, and add afterwards."
            yield Mistake("scale", evidence, fix, {step: array})


def joined(scene: Scene) -> Iterator[Mistake]:
    """A sum for a product, or the like."""
    verbs = {"add": "adds", "sub": "subtracts", "mul": "multiplies", "div": "divides"}
    for step, main, other in _pairs(scene, *verbs):
        x, y = main.value, other.value
        for name, array in (("add", x + y), ("sub", x - y), ("mul", x * y), ("div", x / y)):
            if name != step.name:
                evidence = f"It {verbs[name]} two tensors where the reference {verbs[step.name]}."
                yield Mistake("operator", evidence, f"Use ops.{step.name} there.", {step: array})

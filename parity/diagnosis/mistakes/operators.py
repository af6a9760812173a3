"""A sibling in place of the reference's operator, or the same one with another setting."""

from __future__ import annotations

from collections.abc import Iterator

from parity import aten
from parity.aten.resampling import MODES
from parity.diagnosis.mistakes.attention import outside
from parity.diagnosis.mistakes.common import SLIDING, each, is_float, last, spelt
from parity.diagnosis.scene import Mistake, Scene
from parity.records import Array
from parity.steps import Step

_SPREADS = ("softmax", "log_softmax")
_REDUCTIONS = {"mean": "the mean", "amax": "the largest", "sum": "the sum"}


def _computed(name: str, step: Step, **settings: object) -> Array:
    """Another operator on the step's first operand."""
    x = step.operands[0].value
    given = {"input" if name in MODES else "self": x, **settings}
    return aten.compute(name, given).astype(x.dtype)


def softmaxes(scene: Scene) -> Iterator[Mistake]:
    for step in last(s for s in scene.shared(outside) if s.name in _SPREADS and s.is_data):
        axis = step.arguments["dim"]
        others = {name: _computed(name, step, dim=axis) for name in _SPREADS if name != step.name}
        others |= {"sigmoid": _computed("sigmoid", step), "nothing": step.operands[0].value}
        for name, array in others.items():
            evidence = f"It applies {name} where the reference applies {step.name}."
            yield Mistake("activation", evidence, f"Use ops.{step.name}(x, {axis}).", {step: array})
    if (target := scene.target).is_data and is_float(target) and target.value.ndim:
        for name in _SPREADS:
            changes = {target: aten.compute(name, {"self": target.value, "dim": -1})}
            evidence = f"It applies {name} where the reference applies nothing."
            yield Mistake("activation", evidence, "Leave that out.", changes)


def _reductions(step: Step) -> Iterator[tuple[str, str, Array]]:
    """What the step takes of its elements, what another operator would, and its result."""
    given = step.arguments
    if step.name in (*_REDUCTIONS, "max") and step.part in (None, 0) and "dim" in given:
        due = "amax" if step.name == "max" else step.name
        for name in (name for name in _REDUCTIONS if name != due):
            array = _computed(name, step, dim=given["dim"], keepdim=given["keepdim"])
            yield _REDUCTIONS[due], _REDUCTIONS[name], array
    elif step.name.startswith("adaptive_") and step.part in (None, 0):
        axes = range(-int(step.name[-2]), 0)
        if all(step.shape[axis] == 1 for axis in axes):
            due, name = ("mean", "amax") if "avg" in step.name else ("amax", "mean")
            array = _computed(name, step, dim=list(axes), keepdim=True)
            yield _REDUCTIONS[due], _REDUCTIONS[name], array
    elif step.name in SLIDING and "pool" in step.name:
        settings = {key: given[key] for key in ("kernel_size", "stride", "padding", "ceil_mode")}
        if step.name.startswith("avg"):
            array = _computed("max" + step.name[3:], step, **settings, dilation=1)
            yield "the mean", "the largest", array
        for flag in (True, False) if step.name.startswith("max") else ():
            array = _computed("avg" + step.name[3:], step, **settings, count_include_pad=flag)
            yield "the largest", "the mean", array


def reductions(scene: Scene) -> Iterator[Mistake]:
    steps = (s for s in scene.shared(outside) if s.is_data and s.operands and is_float(s))
    for step in last(s for s in steps if s.name in (*_REDUCTIONS, "max") or "pool" in s.name):
        for due, ours, array in _reductions(step):
            cause = "operator" if "the largest" in (due, ours) else "scale"
            evidence = f"It takes {ours} where the reference takes {due}."
            yield Mistake(cause, evidence, f"Take {due}.", {step: array})


def windows(scene: Scene) -> Iterator[Mistake]:
    """Another dilation or stride, with the reference's padding or the one that follows from it."""
    for step in last(scene.named(*SLIDING)):
        given, rank = step.arguments, int(step.name[-2])
        kernel = each(
            given["weight"].shape[2:] if "weight" in given else given["kernel_size"], rank
        )
        stride, padding = each(given["stride"] or kernel, rank), given["padding"]
        tried = [("stride", stride, ours, padding) for ours in (1, 2, kernel, stride[::-1])]
        if "dilation" in given and max(kernel) > 1:
            due = each(given["dilation"], rank)
            for ours in (1, 2, [2 * gap for gap in due], due[::-1]):
                kept = [gap * (k // 2) for gap, k in zip(each(ours, rank), kernel, strict=True)]
                pads = [padding] if isinstance(padding, str) or kept == padding else [padding, kept]
                tried += [("dilation", due, ours, pad) for pad in pads]
        for name, due, ours, pad in tried:
            if each(ours, rank) == due:
                continue
            try:
                changes = {step: step.again(**{name: each(ours, rank), "padding": pad})}
            except (RuntimeError, ValueError):  # the window no longer fits
                continue
            evidence = f"Its {name} is {spelt(ours)}; the reference's is {spelt(due)}."
            also = "" if pad == padding else f", and pad by {spelt(padding)}"
            yield Mistake("operator", evidence, f"Pass {name}={spelt(due)}{also}.", changes)


def _interpolating(name: str, corners: bool | None) -> str:
    return f'mode="{MODES[name]}"' + ("" if corners is None else f", align_corners={corners}")


def interpolation(scene: Scene) -> Iterator[Mistake]:
    for step in last(scene.named(*MODES)):
        due = _interpolating(step.name, step.arguments.get("align_corners"))
        size = {"output_size": step.shape[2:], "scale_factors": None}
        for name in (name for name in MODES if name[-2:] == step.name[-2:]):
            for corners in (None,) if "nearest" in name else (False, True):
                ours = _interpolating(name, corners)
                changes = {step: _computed(name, step, **size, align_corners=bool(corners))}
                evidence = f"It interpolates with {ours}; the reference, with {due}."
                if ours != due:
                    yield Mistake("operator", evidence, f"Pass {due} to ops.interpolate.", changes)

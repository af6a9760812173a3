"""The causes of a wrong gradient, in words."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from parity.diagnosis.patterns import pattern
from parity.gradients.flows import Alteration, written_at
from parity.gradients.parameters import Misfit
from parity.gradients.passes import Suspect
from parity.gradients.tolerance import Reading
from parity.judging.culprits import Diagnosis
from parity.judging.source import Place
from parity.records import Node
from parity.runs.trace import Launch

UNKNOWN = Diagnosis("unknown", "", "")
LOSS = Diagnosis(
    "loss",
    "The two loss functions differ on results that agree.",
    "Check the port's loss: its reduction, the labels that it ignores, and padded positions.",
)
DARK = Diagnosis(
    "stop-gradient",
    "It calls its parts with the gradient switched off, and the reference does not.",
    "Make the calls outside _no_grad.",
)
SEVERED = Diagnosis(
    "stop-gradient",
    "It takes a tensor out of the graph, and the reference does not.",
    "Look for asnumpy(), .data and _no_grad in its code.",
)
NON_FINITE = Diagnosis(
    "non-finite",
    "Its backward pass makes NaN or infinity, and the reference's does not.",
    "Look for a root, logarithm or division at 0, also in the branch of a where that is not taken.",
)

_DEVICES = {
    "bprop": "Its bprop",
    "function": "The backward of a custom function that it applies",
    "hook": "A hook on its gradient",
}


def cured(suspect: Suspect) -> Diagnosis:
    """The port agrees without it."""
    if suspect.device == "stop":
        evidence = "It stops a gradient that the reference lets through. Without that it agrees."
        return Diagnosis(
            "stop-gradient", evidence, "Remove the stop_gradient or .data there.", suspect.place
        )
    evidence = f"{_DEVICES[suspect.device]} is wrong. Differentiated without it, the cell agrees."
    return Diagnosis("bprop", evidence, "Correct it, or remove it.", _place(suspect))


def uncured(suspect: Suspect) -> Diagnosis:
    """It lies where the gradient goes wrong, and cannot simply be left out."""
    if suspect.device == "copy":
        evidence = "It takes a tensor through NumPy, where no gradient follows."
        return Diagnosis("stop-gradient", evidence, "Compute that with operators.", suspect.place)
    evidence = f"{_DEVICES[suspect.device]} gives another gradient than the reference has."
    return Diagnosis("bprop", evidence, "Make it follow the reference's.", _place(suspect))


def _place(suspect: Suspect) -> Place | None:
    return suspect.place or written_at(getattr(suspect.frame.node.kind, "bprop", None))


def hooked(name: str, hook: object) -> Diagnosis:
    evidence = (
        f"A hook on its {name.rpartition('.')[2]} changes that gradient. Given the reference's, "
        "the hook makes the port's."
    )
    return Diagnosis("bprop", evidence, "Remove the hook.", written_at(hook))


def lacks_hook(place: Place | None) -> Diagnosis:
    return Diagnosis(
        "bprop",
        f"The reference changes a gradient here with a hook{_at(place)}, and the port does not "
        "follow it.",
        "Do the same to that gradient, with register_hook or ops.InsertGradientOf.",
    )


def lacks_bprop(function: str) -> Diagnosis:
    return Diagnosis(
        "bprop",
        f"The reference has a backward pass of its own here, in {function}, and the port has none.",
        "Give the cell a bprop that does the same.",
    )


def unstopped(stop: Alteration | None, reading: Reading) -> Diagnosis:
    where = f" with the {stop.kind}{_at(stop.place)}" if stop else ""
    if stop and _loses_gradient(reading):
        return Diagnosis(
            "missing-stop-gradient",
            f"It differentiates a step that passes no gradient. The reference leads the gradient "
            f"around that step{where}, as a straight-through estimator does.",
            "Where that step makes y of x, use x + ops.stop_gradient(y - x) in place of y.",
        )
    return Diagnosis(
        "missing-stop-gradient",
        f"It lets a gradient through that the reference stops{where}.",
        "Pass that tensor through ops.stop_gradient.",
    )


def _loses_gradient(reading: Reading) -> bool:
    """The port's is 0 at elements where the reference's is far from it."""
    lost = np.abs(reading.due.value.load()[reading.found == 0])
    return bool(lost.max(initial=0) > 1e-2 * reading.measurement.scale)


def _at(place: Place | None) -> str:
    return f" at {Path(place[0]).name}:{place[1]}" if place else ""


def padding_row(row: int) -> Diagnosis:
    return Diagnosis(
        "padding-row",
        f"Looking up row {row} sends it a gradient. The reference's padding_idx sends none; "
        "MindSpore's only starts the row at 0.",
        f"After the lookup, use ops.where((ids == {row})[..., None], ops.stop_gradient(x), x).",
    )


def kernel(launch: Launch, device: str) -> Diagnosis:
    fix = "Write that step with other operators."
    if launch.name.startswith("Softmax"):
        fix = "Skip a softmax over an axis of length 1: its cached backward pass spoils the others."
    evidence = (
        f"MindSpore's {launch.dtype} {launch.name} on {device} is up to {launch.figure:.1e} off. "
        "The port agrees when that is exact."
    )
    return Diagnosis("kernel", evidence, fix, launch.place)


def builtin(cell: Node, device: str) -> Diagnosis:
    return Diagnosis(
        "kernel",
        f"MindSpore's {cell.kind.__name__} on {device} agrees with torch's going forward, and not "
        "going back.",
        "Write the layer with other operators, or give it a bprop.",
    )


def misfit(found: Misfit) -> Diagnosis:
    ours = found.ours.weight.name.rpartition(".")[2] if found.ours else ""
    theirs = found.theirs.name if found.theirs else ""
    if found.kind == "frozen":
        held = f"Its {ours} is not trainable" if ours else "It has no such parameter"
        return Diagnosis(
            "frozen-parameter",
            f"{held}, and the reference trains {theirs}.",
            "Make it a Parameter with requires_grad=True, or freeze the reference's too.",
        )
    if found.kind == "trainable":
        other = f"the reference's {theirs} is not" if theirs else "the reference has no such weight"
        return Diagnosis(
            "trainable-parameter",
            f"Its {ours} is trained, and {other}.",
            "Set requires_grad=False.",
        )
    if found.kind == "tied":
        return Diagnosis(
            "tied-parameter",
            f"Its {ours} also stands for {theirs}, which the reference trains apart.",
            "Give that use a Parameter of its own.",
        )
    assert found.other
    return Diagnosis(
        "untied-parameter",
        f"Its {ours} is a copy of {found.other.weight.name}. The reference has one parameter for "
        f"both, {theirs}, so the copies get a part of its gradient each and drift apart.",
        "Assign the Parameter itself, not its values.",
    )


def relation(reading: Reading, lengths: set[int], batch: int) -> str:
    """How the port's gradient stands to the reference's. ``batch`` is 0 for a parameter."""
    found, value = reading.found, reading.due.value
    if found is None or reading.measurement.non_finite:
        return ""
    ours, theirs = found.astype(float), value.load().astype(float)
    if not ours.any():
        return "The port's is 0 throughout."
    if not theirs.any():
        return "The reference's is 0 throughout."
    factor = (ours * theirs).sum() / np.square(theirs).sum()
    if np.abs(ours - factor * theirs).max() < 1e-2 * np.abs(ours - theirs).max():
        return f"The port's is {factor:.4g} times the reference's."
    return pattern(found, value, 1e-4, batch, lengths, 0, found.ndim == 4 and not lengths)

"""The ways in which the ranks may hold one of the reference's tensors between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from parity.judging.measure import measure
from parity.pairing.layouts import View, layouts
from parity.ranks.joints import Joint
from parity.ranks.outlines import value_of
from parity.records import Array, Shape, Value
from parity.result import Bound, Measurement

_CLEAR_LEAD = 2


@dataclass(frozen=True)
class Form:
    """Each rank has the whole tensor, or a part of it, or a term of its sum."""

    kind: Literal["whole", "part", "sum"]
    arrays: dict[int, Array]
    """In the reference's layout."""
    axis: int = 0
    places: dict[int, Array] = field(default_factory=dict)
    """Where along the axis each rank's part lies."""
    biases: int = 1
    """How many times the terms hold the bias between them."""


@dataclass(frozen=True)
class Reading:
    """A joint as one rank sees it."""

    joint: Joint
    rank: int
    form: Form
    whole: Array
    """The reference's tensor."""
    hidden: Array | None

    @property
    def bias(self) -> Array | float:
        """The reference's, broadcastable to its output."""
        use = self.joint.use
        bias = use.bias if use and self.joint.side == "output" else None
        axis = None if bias is None else _channel_axis(self.whole.shape, len(bias))
        if bias is None or axis is None:
            return 0.0
        return bias.reshape(-1, *[1] * (self.whole.ndim - 1 - axis))

    @property
    def found(self) -> Array:
        form = self.form
        if form.kind != "sum":
            return form.arrays[self.rank]
        return np.asarray(sum(form.arrays.values()) - (form.biases - 1) * self.bias, np.float32)

    def against(self, whole: Array | None = None, found: Array | None = None) -> Measurement:
        """The rank's tensor against its part of the reference's, or of another."""
        due, hidden = self.whole if whole is None else whole, self.hidden
        if self.form.kind == "part":
            axis, places = self.form.axis, self.form.places[self.rank]
            due = due.take(places, axis)
            if hidden is not None and hidden.shape[axis] > 1:
                hidden = hidden.take(places, axis)
        return measure(self.found if found is None else found, value_of(np.asarray(due), hidden))

    def assembled(self, places: dict[int, Array] | None = None) -> Array:
        """The ranks' numbers where they have any, this rank's on top."""
        form = self.form
        if form.kind != "part":
            return self.found
        result = self.whole.copy()
        for rank in sorted(form.arrays, key=lambda rank: rank == self.rank):
            at = (places or form.places)[rank]
            result[(slice(None),) * form.axis + (at,)] = form.arrays[rank]
        return result


def read(
    joint: Joint, rank: int, whole: Array, hidden: Array | None, limit: Bound
) -> tuple[Reading, Measurement] | None:
    """The form that agrees; else the likeliest, unless another is much nearer."""
    tried = []
    for form in _forms(joint, whole.shape):
        reading = Reading(joint, rank, form, whole, hidden)
        tried.append((reading, reading.against()))
        if limit.admits(tried[-1][1]):
            return tried[-1]
    if not tried:
        return None
    if tried[0][0].form.kind == "sum":
        whole_entry = next(entry for entry in tried if entry[0].form.kind == "whole")
        return whole_entry if _is_summed(whole_entry[0], limit) else tried[0]
    best = min(tried, key=lambda entry: entry[1].error)
    return best if _CLEAR_LEAD * best[1].error < tried[0][1].error else tried[0]


def _is_summed(reading: Reading, limit: Bound) -> bool:
    """Whether tensors that differ are no terms: one is right, or only their biases differ."""
    arrays = list(reading.form.arrays.values())
    if any(limit.admits(reading.against(found=array)) for array in arrays):
        return True
    gaps = [(array - arrays[0]).reshape(-1, array.shape[-1]) for array in arrays[1:]]
    spread = max(np.ptp(gap, 0).max() for gap in gaps)
    return bool(len(gaps[0]) > 1 and spread <= limit.value * np.abs(arrays[0]).max())


def _bias_counts(joint: Joint) -> list[int]:
    """How often the terms may hold the bias. What the cells' own vectors say comes first."""
    if not joint.use or (bias := joint.use.bias) is None:
        return [1]
    weights = (
        weight for holding in joint.holdings.values() for weight in holding.take.node.weights
    )
    held = sum(weight.read() for weight in weights if weight.shape == bias.shape)
    return sorted((1, 0, len(joint.arrays)), key=lambda count: np.abs(held - count * bias).max())


def _forms(joint: Joint, shape: Shape) -> Iterator[Form]:
    arrays = joint.arrays
    if joint.use is None:  # a final output has the reference's layout
        if all(array.shape == shape for array in arrays.values()):
            yield Form("whole", arrays)
    else:
        first = next(iter(arrays.values()))
        differ = not all(np.array_equal(first, array, equal_nan=True) for array in arrays.values())
        wholes = _aligned(arrays, dict.fromkeys(arrays, shape))
        if differ and joint.is_sharded and joint.side == "output":
            counts = _bias_counts(joint)
            yield from (Form("sum", laid, biases=count) for laid in wholes for count in counts)
        yield from (Form("whole", laid) for laid in wholes)
        yield from _by_weights(joint, shape)
    yield from _end_to_end(arrays, shape)


def _by_weights(joint: Joint, shape: Shape) -> Iterator[Form]:
    """A cell's channels are the rows or the columns of its weight."""
    for port_axis in (0, 1):
        pieces = {
            rank: piece
            for rank, holding in joint.holdings.items()
            for piece in holding.pieces
            if piece.axis == port_axis
        }
        counts = {piece.their_count for piece in pieces.values()}
        if len(pieces) < len(joint.arrays) or len(counts) != 1:
            continue
        if (axis := _channel_axis(shape, counts.pop())) is None:
            continue
        shapes = {r: (*shape[:axis], p.our_count, *shape[axis + 1 :]) for r, p in pieces.items()}
        for laid in _aligned(joint.arrays, shapes):
            arrays = {rank: laid[rank].take(piece.ours, axis) for rank, piece in pieces.items()}
            yield Form("part", arrays, axis, {rank: p.theirs for rank, p in pieces.items()})


def _end_to_end(arrays: dict[int, Array], shape: Shape) -> Iterator[Form]:
    """Parts in rank order along any axis, as a sequence is split."""
    if len(arrays) < 2 or any(array.ndim != len(shape) for array in arrays.values()):
        return
    for axis, length in enumerate(shape):
        rest = {array.shape[:axis] + array.shape[axis + 1 :] for array in arrays.values()}
        lengths = [array.shape[axis] for array in arrays.values()]
        if rest == {shape[:axis] + shape[axis + 1 :]} and sum(lengths) == length:
            places = np.split(np.arange(length), np.cumsum(lengths)[:-1])
            yield Form("part", arrays, axis, dict(zip(arrays, places, strict=True)))


def _aligned(arrays: dict[int, Array], shapes: dict[int, Shape]) -> list[dict[int, Array]]:
    """The arrays in each layout that takes all of them to these shapes."""
    ways = []
    for rank, array in arrays.items():
        value = Value(np.zeros, shapes[rank], True, None, 0, -1)  # type: ignore[arg-type]
        ways.append([View(value, way).align(array) for way in layouts(array.shape, value.shape)])
    return [dict(zip(arrays, laid, strict=True)) for laid in zip(*ways, strict=False)]


def _channel_axis(shape: Shape, channels: int) -> int | None:
    axes = (len(shape) - 1, 1)
    return next((axis for axis in axes if 0 <= axis < len(shape) and shape[axis] == channels), None)

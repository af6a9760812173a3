"""Describe an error that no known mistake reproduces."""

from __future__ import annotations

import numpy as np

from parity.judging.measure import BLOCKED
from parity.records import Array, Value

_NAMES = {
    2: ("rows", "channels"),
    3: ("samples", "positions", "channels"),
    4: ("samples", "heads", "positions", "channels"),
}
_IMAGE = ("samples", "channels", "rows", "columns")


def pattern(
    port: Array,
    value: Value,
    limit: float,
    batch: int,
    lengths: set[int],
    heads: int,
    is_image: bool,
) -> str:
    """``heads`` is how many lie side by side on the last axis, or 0."""
    theirs = value.load()
    judged = np.broadcast_to(True if value.hidden is None else ~value.hidden, value.shape)
    judged = judged & np.isfinite(theirs) & np.isfinite(port) & (theirs.real > BLOCKED)
    if judged.sum() < 2 or theirs.dtype.kind == "c":
        return ""
    ours, theirs = (np.where(judged, array, 0).astype(np.float64) for array in (port, theirs))
    gap = ours - theirs
    floor = max(limit * float(np.abs(theirs).max()), float(np.abs(gap).max()) / 1000)
    is_off = np.abs(gap) > floor
    names = _IMAGE if is_image and gap.ndim == 4 else _NAMES.get(gap.ndim, ())
    if gap.ndim == 3 and gap.shape[0] != batch == gap.shape[1]:
        names = ("positions", "samples", "channels")
    if names == _NAMES[3] and gap.shape[2] in lengths and gap.shape[1] not in lengths:
        names = ("samples", "channels", "positions")
    if names == _NAMES[4] and gap.shape[1] in lengths and gap.shape[2] not in lengths:
        names = ("samples", "positions", "heads", "channels")
    if names == _NAMES[4] and gap.shape[2] in lengths and gap.shape[3] in lengths:
        names = ("samples", "heads", "queries", "keys")
    names = names or tuple(f"entries of axis {axis}" for axis in range(gap.ndim))
    places = [_confined(is_off, judged, axis, name, heads) for axis, name in enumerate(names)]
    where = " and ".join(filter(None, places))
    share = f"{is_off.sum() / judged.sum():.0%} of its elements are off"
    sentences = [f"{share}, only in {where}." if where else f"{share}, along every axis."]
    if is_off.sum() > 4:
        sentences += _relation(ours, theirs, is_off, names, floor)
    return " ".join(sentences)


def _confined(is_off: Array, judged: Array, axis: int, name: str, heads: int) -> str:
    others = tuple(other for other in range(is_off.ndim) if other != axis)
    off, seen = is_off.any(others), judged.any(others)
    if name == "channels" and heads and len(off) % heads == 0:
        by_head = off.reshape(heads, -1)
        if not by_head.any(1).all():
            return f"heads {_runs(np.flatnonzero(by_head.any(1)))} of {heads}"
    if (off == seen).all() or not off.any() or (is_off.sum() < 3 * len(off) and off.mean() > 0.3):
        return ""
    return f"{name} {_runs(np.flatnonzero(off))} of {len(off)}"


def _runs(indices: Array) -> str:
    steps = np.unique(np.diff(indices))
    if len(indices) > 3 and len(steps) == 1 and steps[0] > 1:
        return f"{indices[0]}, {indices[1]}, ... {indices[-1]}"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    return ", ".join(words[:4] + ["..."] * (len(words) > 4))


def _relation(
    ours: Array, theirs: Array, is_off: Array, names: tuple[str, ...], floor: float
) -> list[str]:
    gap = ours - theirs
    slack = max(floor, 1e-2 * float(np.abs(gap).max()))
    if np.ptp(ours[is_off]) <= floor:
        return [f"There it is {ours[is_off].mean():.4g} throughout."]
    groups: list[tuple[tuple[int, ...] | None, str]] = [(None, "")]
    groups += [
        (tuple(a for a in range(gap.ndim) if a != axis), name) for axis, name in enumerate(names)
    ]
    groups += [((-1,), "rows")]
    for axes, name in groups:
        count = is_off.sum(axes, keepdims=True)
        if count.max() < 3:
            continue
        offset = (gap * is_off).sum(axes, keepdims=True) / np.maximum(count, 1)
        squares = (theirs**2 * is_off).sum(axes, keepdims=True)
        factor = (ours * theirs * is_off).sum(axes, keepdims=True) / np.maximum(squares, 1e-300)
        for kind, figure, left in (
            ("plus", offset, gap - offset),
            ("times", factor, ours - factor * theirs),
        ):
            if np.abs(left[is_off]).max() <= slack:
                noun = "an offset" if kind == "plus" else "a factor"
                what = f"{noun} for each of the {name}" if name else f"{figure.item():.4g}"
                return [f"There it is the reference's {kind} {what}."]
    return []

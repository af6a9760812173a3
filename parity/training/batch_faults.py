"""Why two pipelines' batches differ: undo each known mistake, and see if they then agree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np

from parity.records import Array
from parity.training.outcome import TrainingCulprit

Batches = list[dict[str, Array]]
Finding = tuple[str, str, str]
"""A cause, its evidence and its fix."""

_FILLER = 1e4
"""A number so large may be a mask's or a filler, and widens the limit of no other."""
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class _Padded:
    """One reading of a field: its rows without their padding, and what that was."""

    rows: list[Array]
    side: str | None
    value: float | None


def batching_culprit(theirs: Batches, ours: Batches) -> TrainingCulprit | None:
    due, found = ([len(next(iter(batch.values()))) for batch in side] for side in (theirs, ours))
    if due == found:
        return None
    step = next((i for i, (a, b) in enumerate(zip(due, found, strict=False), 1) if a != b), None)
    if step:
        evidence = (
            f"Batch {step} has {found[step - 1]} samples; the reference's has {due[step - 1]}."
        )
        return TrainingCulprit(
            "batches",
            "batch-size",
            evidence,
            f"Use dataset.batch({due[0]}), on the same samples.",
            step,
        )
    longer, step = max(due, found, key=len), min(len(due), len(found)) + 1
    if len(longer) == step and longer[-1] < longer[0]:
        drops = longer is due
        evidence = (
            f"Only the {'port' if drops else 'reference'} drops the last batch, which is not full."
        )
        return TrainingCulprit(
            "batches", "last-batch", evidence, f"Use drop_remainder={not drops}.", step
        )
    evidence = f"The port's epoch has {len(found)} batches; the reference's has {len(due)}."
    return TrainingCulprit(
        "batches", "batch-count", evidence, "Check its shards, repeat() and filters.", step
    )


def value_culprits(theirs: Batches, ours: Batches) -> Iterator[TrainingCulprit]:
    """Fields that differ in the same way are one culprit, which is the first of them."""
    count = min(len(theirs), len(ours))
    firsts = {
        field: step
        for field in theirs[0]
        if (
            step := next(
                (i + 1 for i in range(count) if not _equal(theirs[i][field], ours[i][field])), 0
            )
        )
    }
    if not firsts:
        return
    if _is_reordered(theirs, ours):
        evidence = "The port's pipeline gives the same samples in another order."
        fix = (
            "Turn shuffling off on both sides: MindSpore's datasets shuffle unless given "
            "shuffle=False."
        )
        yield TrainingCulprit("batches", "sample-order", evidence, fix, min(firsts.values()))
        return
    theirs, ours = theirs[:count], ours[:count]
    found: dict[tuple[str, str], TrainingCulprit] = {}
    fields: dict[tuple[str, str], list[str]] = {}
    for field, step in firsts.items():
        findings = (
            _swap(theirs, ours, field)
            or _padding(theirs, ours, field)
            or _arithmetic(theirs, ours, field)
            or _images(theirs, ours, field)
        )
        for cause, evidence, fix in findings or [
            _unknown(theirs[step - 1][field], ours[step - 1][field], step)
        ]:
            key = (cause, evidence if cause == "padding" else "")
            found.setdefault(key, TrainingCulprit(field, cause, evidence, fix, step))
            fields.setdefault(key, []).append(field)
    for key, culprit in found.items():
        others = f" It shows in {', '.join(fields[key][1:])} too." * (len(fields[key]) > 1)
        yield replace(culprit, evidence=culprit.evidence + others)


def _equal(due: Array, found: Array) -> bool:
    if due.shape != found.shape:
        return False
    if "f" not in due.dtype.kind + found.dtype.kind or {due.dtype.kind, found.dtype.kind} - set(
        "biuf"
    ):
        return np.array_equal(due, found)
    sizes = np.abs(due.astype(np.float64))
    size = sizes.max(where=sizes < _FILLER, initial=0)
    is_near = np.isclose(found, due, 0, 1e-5 * size, equal_nan=True)
    return bool((is_near | ((sizes >= _FILLER) & np.isclose(found, due, 1e-5, 0))).all())


def _is_reordered(theirs: Batches, ours: Batches) -> bool:
    """By the first field, without padding. Of a part of an epoch, only some samples are in both."""
    field = next(iter(theirs[0]))
    for readings in product(_readings(theirs, field), _readings(ours, field)):
        due, found = ([_key(row) for row in reading.rows] for reading in readings)
        in_place = sum(a == b for a, b in zip(due, found, strict=False))
        if in_place == min(len(due), len(found)):
            return False
        if (Counter(due) & Counter(found)).total() > max(2 * in_place, len(due) / 2):
            return True
    return False


def _key(row: Array) -> bytes:
    return (
        np.asarray(row, np.float32).round(2).tobytes()
        if row.dtype.kind in "biuf"
        else str(row.tolist()).encode()
    )


def _readings(batches: Batches, field: str) -> Iterator[_Padded]:
    """By its mask, if it has one of its shape; else with the commonest value cut off either end."""
    arrays = [batch[field] for batch in batches]
    rows = [row for array in arrays for row in array]
    if (
        arrays[0].ndim != 2
        or arrays[0].dtype.kind not in "biuf"
        or not all(row.size for row in rows)
    ):
        yield _Padded(rows, None, None)
        return
    names = [name for name in batches[0] if name.endswith("attention_mask")]
    names.sort(key=lambda name: ("decoder" in name) != ("decoder" in field or field == "labels"))
    for name in [n for n in names if all(b[n].shape == b[field].shape for b in batches)][:1]:
        shown = [row != 0 for batch in batches for row in batch[name]]
        pads = np.concatenate([row[~kept] for row, kept in zip(rows, shown, strict=True)])
        if len(set(pads.tolist())) < 2:
            side = None if not len(pads) else "right" if all(kept[0] for kept in shown) else "left"
            yield _Padded(
                [row[kept] for row, kept in zip(rows, shown, strict=True)],
                side,
                pads[0] if side else None,
            )
    for side, end in (("right", -1), ("left", 0)):
        for value, _ in Counter(row[end] for row in rows).most_common(2):
            lengths = [len(np.trim_zeros(row != value, "b" if end else "f")) for row in rows]
            cut = [
                row[:n] if end else row[len(row) - n :]
                for row, n in zip(rows, lengths, strict=True)
            ]
            yield _Padded(cut, side, value)


def _swap(theirs: Batches, ours: Batches, field: str) -> list[Finding]:
    for other in ours[0].keys() - {field}:
        crossed = (
            (t[a], o[b])
            for t, o in zip(theirs, ours, strict=True)
            for a, b in ((field, other), (other, field))
        )
        if all(_equal(*arrays) for arrays in crossed):
            evidence = f"The port's {field} and {other} hold each other's values."
            return [
                ("field-order", evidence, "Give column_names in the order of the source's tuples.")
            ]
    return []


def _padding(theirs: Batches, ours: Batches, field: str) -> list[Finding]:
    widths = [(t[field].shape[1:], o[field].shape[1:]) for t, o in zip(theirs, ours, strict=True)]
    if not all(len(due) == len(found) == 1 for due, found in widths):
        return []
    for due, found in product(_readings(theirs, field), _readings(ours, field)):
        rows = list(zip(due.rows, found.rows, strict=True))
        if not all(_equal(a, b) for a, b in rows):
            longest = [max(len(row) for row in side.rows) for side in (due, found)]
            kept = min(longest) - 1  # the last may be an end token
            if (
                longest[0] != longest[1]
                and kept > 0
                and all(_equal(a[:kept], b[:kept]) for a, b in rows)
            ):
                evidence = (
                    f"The port's longest row has {longest[1]} tokens and the reference's "
                    f"{longest[0]}; they begin alike."
                )
                return [("truncation", evidence, "Give both tokenizers the same max_length.")]
            continue
        findings = []
        if due.side and found.side and due.side != found.side:
            findings.append(
                (
                    f"The port pads on the {found.side}, and the reference on the {due.side}.",
                    f"Pad on the {due.side}.",
                )
            )
        if due.side and found.side and due.value != found.value:
            evidence = (
                f"The port pads with {float(found.value or 0):g}, and the reference with "
                f"{float(due.value or 0):g}."
            )
            findings.append(
                (
                    evidence,
                    f"Pad with {float(due.value or 0):g}, as in "
                    f"pad_info={{{field!r}: (None, {float(due.value or 0):g})}}.",
                )
            )
        if any(a != b for a, b in widths):
            ways = [_width({width[side][0] for width in widths}) for side in (0, 1)]
            findings.append(
                (
                    f"The port pads to {ways[1]}, and the reference to {ways[0]}.",
                    "Pad as the reference does. In padded_batch, a shape of None pads to the "
                    "batch's longest.",
                )
            )
        if findings:
            return [("padding", *finding) for finding in findings]
    return []


def _width(widths: set[int]) -> str:
    return (
        f"a length of {min(widths)}"
        if len(widths) == 1
        else f"lengths from {min(widths)} to {max(widths)}"
    )


def _arithmetic(theirs: Batches, ours: Batches, field: str) -> list[Finding]:
    pairs = [(t[field], o[field]) for t, o in zip(theirs, ours, strict=True)]
    due, found = pairs[0]
    if {due.dtype.kind, found.dtype.kind} - set("biuf"):
        return []
    for rest in permutations(range(1, found.ndim)) if 2 < found.ndim < 6 else ():
        if all(_equal(a, b.transpose(0, *rest)) for a, b in pairs):
            evidence = (
                f"Its shape is {found.shape} and the reference's {due.shape}, with the same "
                "numbers."
            )
            return [
                (
                    "layout",
                    evidence,
                    f"Transpose it to the axes {(0, *rest)}; for images, map vision.HWC2CHW().",
                )
            ]
    if (line := _line(pairs)) is None:
        return []
    slope, offset = line
    if np.allclose([slope, offset], [-1, 1]):
        return [
            (
                "mask-polarity",
                "It is 1 where the reference's is 0, and 0 where that is 1.",
                "Invert it.",
            )
        ]
    offset = offset * (abs(offset) > 1e-5 * np.abs(found).max())
    evidence = f"It is {slope:.6g} times the reference's" + f", plus {offset:.6g}" * bool(offset)
    fix = (
        "Check the rescaling: torch's ToTensor divides by 255."
        if due.dtype.kind == "f"
        else "Check the vocabulary, or where the labels start."
    )
    return [("scale", f"{evidence}.", fix)]


def _line(pairs: list[tuple[Array, Array]]) -> tuple[float, float] | None:
    """The factor and the offset that give the port's values from the reference's, if any do."""
    if any(a.shape != b.shape for a, b in pairs):
        return None
    due, found = (array.ravel().astype(float) for array in pairs[0])
    if not due.size or not np.isfinite([due, found]).all() or np.ptp(due) == 0:
        return None
    slope, offset = np.polyfit(due, found, 1).round(10)
    if abs(slope) < 1e-9 or not all(_equal(a * slope + offset, b * 1.0) for a, b in pairs):
        return None
    return slope, offset


def _images(theirs: Batches, ours: Batches, field: str) -> list[Finding]:
    """Normalize gives each channel its own factor and offset, which hide any earlier mistake."""
    pairs = [(t[field], o[field]) for t, o in zip(theirs, ours, strict=True)]
    due, found = pairs[0]
    if due.ndim < 3 or {due.dtype.kind, found.dtype.kind} - set("iuf"):
        return []
    for axes in product((1, -1), repeat=2):
        moved = [(np.moveaxis(a, axes[0], 0), np.moveaxis(b, axes[1], 0)) for a, b in pairs]
        count = len(moved[0][0])
        if count > _MOST_CHANNELS or any(a.shape != b.shape or len(a) != count for a, b in moved):
            continue
        for order in permutations(range(count)):
            lines = [_line([(a[i], b[j]) for a, b in moved]) for j, i in enumerate(order)]
            if None not in lines:
                findings = _channel_findings(order, *np.array(lines).T)
                if axes[0] != axes[1]:
                    evidence = f"Its shape is {found.shape} and the reference's {due.shape}."
                    way = "Map" if axes[0] == 1 else "Leave out"
                    findings = [("layout", evidence, f"{way} vision.HWC2CHW()."), *findings]
                return _joined(findings)
    return []


def _channel_findings(order: tuple[int, ...], slopes: Array, offsets: Array) -> list[Finding]:
    findings, factor = [], float(np.abs(slopes).prod() ** (1 / len(slopes)))
    if is_moved := list(order) != sorted(order):
        is_reversed = list(order) == sorted(order, reverse=True)
        evidence = "in the reverse order" if is_reversed else f"the reference's {list(order)}"
        fix = "Convert BGR to RGB" if is_reversed else "Put them in the reference's order"
        findings.append(("layout", f"Its channels are {evidence}.", f"{fix}, before Normalize."))
    if is_moved and np.isclose(factor, 1, 1e-3):
        return findings
    spelt = [", ".join(f"{x:.4g}" for x in row) for row in (slopes, offsets.round(5) + 0.0)]
    evidence = f"Its channels are {spelt[0]} times the reference's, plus {spelt[1]}."
    fix = "Give Normalize the reference's mean and std."
    if np.isclose(factor, 255, 1e-3):
        fix = "Map vision.Rescale(1 / 255, 0) before Normalize: torch's ToTensor divides by 255."
    elif np.isclose(factor, 1 / 255, 1e-3):
        fix = "Divide by 255 only once: with Rescale or ToTensor, or in Normalize's mean and std."
    return [*findings, ("scale", evidence, fix)]


def _joined(findings: list[Finding]) -> list[Finding]:
    """One for each cause."""
    told: dict[str, list[tuple[str, str]]] = {}
    for cause, evidence, fix in findings:
        told.setdefault(cause, []).append((evidence, fix))
    return [
        (cause, " ".join(e for e, _ in both), " ".join(fix for _, fix in both))
        for cause, both in told.items()
    ]


def _unknown(due: Array, found: Array, step: int) -> Finding:
    if due.shape != found.shape:
        return (
            "unknown",
            f"In batch {step} its shape is {found.shape}; the reference's is {due.shape}.",
            "",
        )
    place = tuple(map(int, np.argwhere(due != found)[0]))
    count = f"{int((due != found).sum())} of its {due.size} values differ"
    return (
        "unknown",
        f"In batch {step}, {count}: at {list(place)} it is {found[place]}, and the reference's "
        f"{due[place]}.",
        "",
    )

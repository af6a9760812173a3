"""Where two tensors differ: a heat map, both sides' histograms and the worst elements."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.chunks import CHUNK, row_chunks
from parity.records import Array, Shape
from parity.result import SHADES, Detail, Element, Layer, Measurement, Result

SWATCH_ROWS, SWATCH_CHANNELS = 24, 32
MOST_DETAILED = 500
"""How many of a result's layers are saved with a detail, besides the culprits."""

_ROWS, _CHANNELS, _BINS, _WORST = 64, 96, 32, 8
_UNJUDGED = -1
_MARKS = np.frombuffer(f"{SHADES}.-!".encode(), np.uint8)


class Swatch(NamedTuple):
    """Evenly spaced elements of both sides, which cost a comparison next to nothing to keep."""

    rows: Array
    step: int
    """From one channel to the next."""
    reference: Array
    port: Array
    worst: tuple[float, float]
    """Both sides' values where the whole tensors differ most."""
    unjudged: Array | None = None


def index_of(flat: int, shape: Shape) -> tuple[int, ...]:
    index = []
    for length in reversed(shape):
        flat, position = divmod(flat, length)
        index.append(position)
    return tuple(reversed(index))


def detail_of(reference: Array, port: Array, unjudged: Array | None, shape: Shape) -> Detail:
    """Of two whole tensors, given as rows by channels."""
    height, width = reference.shape
    rows, channels = _starts(height, _ROWS), _starts(width, _CHANNELS)

    def gaps(part: slice | Array) -> Array:
        return _gaps(reference[part], port[part], None if unjudged is None else unjudged[part])

    narrow = np.concatenate(
        [np.maximum.reduceat(gaps(part), channels, 1) for part in row_chunks(height, width)]
    )
    cells = np.maximum.reduceat(narrow, rows, 0)
    suspects = np.sort(_largest(narrow.max(1)))
    found = gaps(suspects).ravel()
    places = [suspects[at // width] * width + at % width for at in _largest(found) if found[at] > 0]
    worst = [
        Element(index_of(int(at), shape), float(reference.flat[at]), float(port.flat[at]))
        for at in places
    ]
    peak = float(cells[cells < np.inf].max(initial=0))
    return Detail(
        rows.tolist(),
        channels.tolist(),
        _shaded(cells, peak),
        peak,
        *_histograms(reference, port, unjudged),
        worst,
    )


def with_details(result: Result) -> Result:
    """The result with the swatches of its culprits and its worst layers made into details."""
    chosen = set(by_interest(result.layers)[: MOST_DETAILED + len(result.culprits)])
    layers = [
        replace(layer, own=_developed(layer.own), accumulated=_developed(layer.accumulated))
        if number in chosen
        else layer
        for number, layer in enumerate(result.layers)
    ]
    culprits = [replace(c, measurement=_developed(c.measurement)) for c in result.culprits]
    return replace(result, layers=layers, culprits=culprits)


def by_interest(layers: list[Layer]) -> list[int]:
    """Their indices: the culprits, then the others by how near they come to a limit."""

    def interest(number: int) -> tuple[bool, float]:
        layer = layers[number]
        judged = ((layer.own, layer.own_limit), (layer.accumulated, layer.accumulated_limit))
        return layer.status == "culprit", max(bound.excess(m) if m else 0 for m, bound in judged)

    return sorted(range(len(layers)), key=interest, reverse=True)


def _developed(found: Measurement | None) -> Measurement | None:
    if found is None or found.detail or found.swatch is None or not found.swatch.port.size:
        return found
    swatch: Swatch = found.swatch
    drawn = detail_of(swatch.reference, swatch.port, swatch.unjudged, swatch.port.shape)
    rows, width = swatch.rows.tolist(), found.shape[-1] if found.shape else 1
    worst = {found.max_abs_at: Element(found.max_abs_at, *swatch.worst)} if found.max_abs else {}
    for element in drawn.worst:
        at = index_of(rows[element.at[0]] * width + element.at[1] * swatch.step, found.shape)
        worst.setdefault(at, replace(element, at=at))
    detail = replace(
        drawn,
        rows=rows,
        channels=list(range(0, width, swatch.step)),
        worst=list(worst.values())[:_WORST],
        is_sample=True,
    )
    return replace(found, detail=detail)


def _starts(length: int, most: int) -> Array:
    return np.arange(0, length, -(-length // most))


def _gaps(reference: Array, port: Array, unjudged: Array | None) -> Array:
    kind = np.result_type(reference, port, np.float32)
    with np.errstate(all="ignore"):
        gaps: Array = np.abs(np.subtract(port, reference, dtype=kind))
    if (odd := np.isnan(gaps)).any():
        theirs, ours = reference[odd], port[odd]
        gaps[odd] = np.where((theirs == ours) | (np.isnan(theirs) & np.isnan(ours)), 0, np.inf)
    if unjudged is not None:
        gaps[unjudged] = _UNJUDGED
    return gaps


def _largest(values: Array) -> Array:
    """The indices of the largest few, from the largest down."""
    few = np.argpartition(-values, min(_WORST, values.size) - 1)[:_WORST]
    ordered: Array = few[np.lexsort((few, -values[few]))]
    return ordered


def _shaded(cells: Array, peak: float) -> list[str]:
    last = len(SHADES) - 1
    with np.errstate(all="ignore"):
        shades = np.rint(10 * np.log10(peak / cells)).clip(0, last)
    special = [cells == 0, cells == _UNJUDGED, cells == np.inf]
    marks = _MARKS[np.select(special, [last + 1, last + 2, last + 3], shades).astype(int)]
    return [line.tobytes().decode() for line in marks]


def _histograms(
    reference: Array, port: Array, unjudged: Array | None
) -> tuple[float, float, list[int], list[int]]:
    """Of a large tensor, only some rows are counted."""
    rows = slice(None, None, (reference.size // CHUNK) | 1)
    judged = True if unjudged is None else ~unjudged[rows]
    parts = (reference[rows], port[rows])
    sides = [part[judged & np.isfinite(part)].astype(np.float64) for part in parts]
    both = np.concatenate(sides)
    low, high = (float(both.min()), float(both.max())) if both.size else (0.0, 0.0)
    width = (high / _BINS - low / _BINS) or 1.0
    bins = [(side / width - low / width).astype(int).clip(0, _BINS - 1) for side in sides]
    theirs, ours = (np.bincount(each, minlength=_BINS).tolist() for each in bins)
    return low, high, theirs, ours

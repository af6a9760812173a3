"""Measure one port tensor against the reference's, reading each of them about once."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from parity.chunks import CHUNK, row_chunks
from parity.details import SWATCH_CHANNELS, SWATCH_ROWS, Swatch, detail_of, index_of
from parity.precision.formats import FLOAT16_MASK
from parity.records import Array, Shape, Value
from parity.result import Detail, Measurement

MASKED = -1e8
"""A reference element at or below this is a masked score. Its size means nothing."""
BLOCKED = -1e3
"""The port agrees with a masked score if its own is at or below this."""

_LEAST_LOSS = 0.05
"""A small cross-entropy is the logarithm of a sum near 1, and is rounded as coarsely as that."""
_MOST_EASED = 1000
"""So a scalar that is 1% off fails, however small it is."""
_ORDINARY = 1e6
_NEAR_MASK, _NEAR_LEAST = 9e3, 6.5e4
_POSITIONS, _CHANNELS = 10, 4


@dataclass(frozen=True)
class _Profile:
    """All that depends on the reference alone."""

    count: int
    mean: float
    variance: float
    square: float
    scale: float
    row_squares: Array
    """What each row's squared error is divided by."""
    hidden_rows: Array | None
    chunks: list[slice]
    sampled: Array
    sample: list[list[float]]
    spread: tuple[Array, int]
    """The rows of a swatch, and the step between its channels."""
    swatch: Array


def measure(port: Array, value: Value) -> Measurement:
    """Compare ``port``, already in the reference's shape, with a recorded value."""
    port, reference, hidden, shape = _as_rows(port, value)
    with np.errstate(all="ignore"):
        if port.dtype == np.float32 and (profile := _prepared(value)):
            found = _compare(port, reference, profile, shape)
            if math.isfinite(found.error) and math.isfinite(found.hidden_error):
                return found
        return _measure_with_care(port, reference, hidden, shape, value)


def detail(port: Array, value: Value) -> Detail:
    """A closer look at all that `measure` judges."""
    port, reference, hidden, shape = _as_rows(port, value)
    unjudged = np.broadcast_to(False if hidden is None else hidden, shape).reshape(port.shape)
    if value.floating and not _prepared(value):
        unjudged = unjudged | (_masked_scores(reference, value) & (port <= BLOCKED))
    return detail_of(reference, port, unjudged, shape)


def _as_rows(port: Array, value: Value) -> tuple[Array, Array, Array | None, Shape]:
    reference, shape, hidden = value.load(), value.shape, value.hidden
    if reference.dtype.kind == "c" or port.dtype.kind == "c":
        reference, port = (np.stack([x.real, x.imag], -1) for x in (reference, port))
        shape, hidden = reference.shape, None if hidden is None else hidden[..., None]
    width = shape[-1] if shape else 1
    return port.reshape(-1, width), reference.reshape(-1, width), hidden, shape


def _prepared(value: Value) -> _Profile | None:
    """Work out once what depends on the reference alone, if it holds ordinary float32 numbers."""
    if "profile" not in value.cache:
        reference, shape, hidden = value.load(), value.shape, value.hidden
        profile = None
        if reference.dtype == np.float32 and shape and (hidden is None or hidden.shape[-1] == 1):
            rows = None if hidden is None else np.broadcast_to(hidden[..., 0], shape[:-1]).ravel()
            with np.errstate(all="ignore"):
                profile = _profile(reference.reshape(-1, shape[-1]), rows)
        if profile and value.noise and profile.scale > _NEAR_MASK:
            profile = None if _half_masked(reference).any() else profile
        value.cache["profile"] = profile if profile and 1e-15 < profile.scale < -MASKED else None
    found: _Profile | None = value.cache["profile"]
    return found


def holds_masked_scores(value: Value) -> bool:
    return not _prepared(value) and bool(_masked_scores(value.load().real, value).any())


def exact(measurement: Measurement) -> Measurement:
    """The measurement of the reference's tensor against itself."""
    return replace(
        measurement,
        error=0.0,
        max_abs=0.0,
        row_error=0.0,
        cosine=1.0,
        port_mean=measurement.reference_mean,
        port_variance=measurement.reference_variance,
        port_sample=measurement.reference_sample,
        non_finite=0,
        detail=None,
        swatch=None,
    )


def _measure_with_care(
    port: Array, reference: Array, hidden: Array | None, shape: Shape, value: Value
) -> Measurement:
    """In float64, for integers, NaN, infinities, masked scores and hidden columns."""
    unequal, floating = port != reference, value.floating
    port, reference = port.astype(np.float64), reference.astype(np.float64)
    unseen = np.broadcast_to(False if hidden is None else hidden, shape).reshape(port.shape)
    special = ~np.isfinite(reference) | ~np.isfinite(port)
    same = ~unequal | (np.isnan(port) & np.isnan(reference))
    if floating:
        masked = _masked_scores(reference, value)
        same |= masked & (port <= BLOCKED)
        special |= masked
    wrong = special & ~same
    judged_wrong = wrong & ~unseen
    non_finite = judged_wrong & ~(np.isfinite(port) & np.isfinite(reference))
    hidden_error = 0.0
    if (wrong & unseen).any():
        hidden_error = math.inf
    elif (plain := unseen & ~special).any():
        scale = np.abs(reference[plain]).max()
        hidden_error = _ratio(np.abs(port[plain] - reference[plain]).max(), scale)
    visible = np.flatnonzero(~unseen.all(1))
    samples = [x[visible[:_POSITIONS], :_CHANNELS].tolist() for x in (reference, port)]
    rows, step = _spread(visible, port.shape[1])
    theirs, ours, unjudged = (x[rows, ::step] for x in (reference, port, unseen | special & same))
    first = int(judged_wrong.argmax()) if judged_wrong.any() else None
    worst = None if first is None else (reference.item(first), port.item(first))
    skipped = special | unseen
    port[skipped] = reference[skipped] = 0
    profile = _profile(reference, None, int((~skipped).sum()))
    found = _compare(port, reference, profile, shape)
    found = replace(
        found,
        reference_sample=samples[0],
        port_sample=samples[1],
        hidden_error=hidden_error,
        swatch=Swatch(rows, step, theirs, ours, worst or found.swatch.worst, unjudged),
    )
    if first is not None:
        at = index_of(first, shape)
        return replace(
            found,
            error=math.inf,
            max_abs=math.inf,
            max_abs_at=at,
            row_error=math.inf,
            row_at=at[:-1],
            non_finite=int(non_finite.sum()),
        )
    if not floating and (unequal & ~unseen).any():
        # Integers are indices and counts: one off is wrong however large they are.
        return replace(found, error=max(found.error, 1.0))
    if floating and not shape and value.maker:
        eased = max(found.max_abs / _LEAST_LOSS, found.error / _MOST_EASED)
        return replace(found, error=min(found.error, eased))
    return found


def _half_masked(reference: Array) -> Array:
    """Code for float16 masks with -1e4 or with -65504, beside scores that are far smaller."""
    masked = (np.abs(reference - FLOAT16_MASK) < -BLOCKED / 2) | (reference < -_NEAR_LEAST)
    is_alone = np.abs(reference[~masked]).max(initial=0) < -BLOCKED / 2 and not masked.all()
    return masked & is_alone  # type: ignore[no-any-return]


def _masked_scores(reference: Array, value: Value) -> Array:
    """Hugely negative elements among ordinary ones. Among other huge ones they are just numbers."""
    masked = reference <= MASKED
    if value.noise:
        masked |= _half_masked(reference)
    others = np.abs(reference[~masked & np.isfinite(reference)])
    return masked if others.size and others.max() < _ORDINARY else np.isneginf(reference)


def _dots(first: Array, second: Array) -> Array:
    """Row-wise dot products. Unlike one large BLAS call, these wake no worker threads."""
    if first.shape[1] < 48:
        return np.einsum("ij,ij->i", first, second)  # type: ignore[no-any-return]
    return (first[:, None, :] @ second[:, :, None]).ravel()  # type: ignore[no-any-return]


def _chunks_to_read(shape: Shape, hidden_rows: Array | None) -> list[slice]:
    """Every visible row. Of a long run of hidden ones, in a large tensor, only the two ends."""
    rows, width = shape
    if hidden_rows is None or rows * width <= CHUNK:
        return row_chunks(rows, width)
    edges = np.flatnonzero(np.diff(hidden_rows, prepend=False, append=False)).reshape(-1, 2)
    skipped = edges[(edges[:, 1] - edges[:, 0] - 2) * width > CHUNK // 8] + (1, -1)
    bounds = [0, *skipped.ravel().tolist(), rows]
    return [
        slice(start + chunk.start, min(start + chunk.stop, end))
        for start, end in zip(bounds[::2], bounds[1::2], strict=True)
        for chunk in row_chunks(end - start, width)
    ]


def _profile(reference: Array, hidden_rows: Array | None, count: int | None = None) -> _Profile:
    squares = np.zeros(len(reference))

    def survey(rows: slice) -> tuple[float, float]:
        part = reference[rows]
        squares[rows] = _dots(part, part)
        if hidden_rows is not None and hidden_rows[rows].any():
            part = part[~hidden_rows[rows]]
        return float(np.einsum("ij->", part)), max(part.max(initial=0), -part.min(initial=0))

    chunks = _chunks_to_read(reference.shape, hidden_rows)
    sums, peaks = zip(*map(survey, chunks), strict=True)
    total, scale = sum(sums), float(max(peaks))
    visible = np.arange(len(reference)) if hidden_rows is None else np.flatnonzero(~hidden_rows)
    whole = count is None
    count = max(1, visible.size * reference.shape[1] if count is None else count)
    seen = squares[visible]
    mean, square = total / count, float(seen.sum()) / count
    variance = max(square - mean**2, 0.0)
    if whole and variance < 1e-2 * square:  # the subtraction above lost its digits
        variance = float(reference[visible].var(dtype=np.float64))
    # A row much smaller than the others is left by cancellation and holds their rounding.
    sizes = np.sort(seen[seen > 0])
    typical = sizes[(sizes.size - 1) // 2] if sizes.size else 0.0
    sampled = visible[:_POSITIONS]
    rows, step = _spread(visible, reference.shape[1])
    return _Profile(
        count,
        mean,
        variance,
        square,
        scale if math.isfinite(square) else math.inf,
        np.maximum(squares, max(typical, 1e-300)),
        hidden_rows,
        chunks,
        sampled,
        reference[sampled, :_CHANNELS].tolist(),
        (rows, step),
        reference[rows, ::step],
    )


def _spread(visible: Array, width: int) -> tuple[Array, int]:
    """Odd steps meet both of a pair of channels, and other positions in each sample."""
    return visible[:: -(-visible.size // SWATCH_ROWS) | 1].copy(), -(-width // SWATCH_CHANNELS) | 1


def _compare(port: Array, reference: Array, profile: _Profile, shape: Shape) -> Measurement:
    hidden = profile.hidden_rows
    squares = np.zeros(len(reference))

    def survey(rows: slice) -> tuple[float, float, tuple[float, int]]:
        difference = port[rows] - reference[rows]
        squares[rows] = _dots(difference, difference)
        if hidden is not None:
            difference[hidden[rows]] = 0
        total = float(np.einsum("ij->", difference))
        cross = float(_dots(difference, reference[rows]).sum())
        at = int(np.abs(difference, out=difference).argmax())
        return total, cross, (difference.item(at), rows.start * reference.shape[1] + at)

    totals, crosses, peaks = zip(*map(survey, profile.chunks), strict=True)
    total, cross = sum(totals), sum(crosses)
    max_abs, max_at = max(peaks, key=lambda peak: peak[0])
    ratios = squares / profile.row_squares
    hidden_error = 0.0
    if hidden is not None and hidden.any():
        hidden_error = math.sqrt(ratios[hidden].max())
        ratios[hidden] = squares[hidden] = 0
    row = int(ratios.argmax())
    row_error = math.sqrt(ratios[row]) if profile.scale else _ratio(max_abs, 0.0)
    shift, cross = total / profile.count, cross / profile.count
    growth = 2 * cross + float(squares.sum()) / profile.count
    variance_change = growth - shift * (2 * profile.mean + shift)
    norms = math.sqrt(max(profile.square * (profile.square + growth), 0.0))
    cosine = (profile.square + cross) / norms if norms else float(not max_abs)
    error = max(
        row_error,
        _ratio(max_abs, profile.scale),
        _ratio(abs(shift), math.sqrt(profile.square)),
        _ratio(abs(variance_change), 2 * profile.square + abs(growth)),
    )
    rows, step = profile.spread
    worst = reference.item(max_at), port.item(max_at)
    return Measurement(
        error=error,
        max_abs=max_abs,
        max_abs_at=index_of(max_at, shape),
        scale=profile.scale,
        row_error=row_error,
        row_at=index_of(row, shape[:-1]),
        cosine=max(-1.0, min(cosine, 1.0)),
        reference_mean=profile.mean,
        port_mean=profile.mean + shift,
        reference_variance=profile.variance,
        port_variance=max(profile.variance + variance_change, 0.0),
        reference_sample=profile.sample,
        port_sample=port[profile.sampled, :_CHANNELS].tolist(),
        shape=shape,
        hidden_error=hidden_error,
        swatch=Swatch(rows, step, profile.swatch, port[rows, ::step], worst),
    )


def _ratio(error: float, scale: float) -> float:
    """Against an all-zero reference there is no scale, and the error stands as it is."""
    return float(error / scale if scale else error)

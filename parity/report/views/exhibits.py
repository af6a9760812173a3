"""All of a result but its culprits and layers, as a section."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from parity.report import words
from parity.report.run import platform_of
from parity.report.sections import Block, Chart, Passage, Section, Series, Table
from parity.report.text import headline
from parity.result import Bound, Generation, ParameterGradient, Result, Search


def section_of(result: Result) -> Section:
    blocks: list[Block] = [Passage(note) for note in result.notes]
    if result.generation:
        blocks += _generation(result.generation)
    if result.gradients:
        blocks += _gradients(result.gradients)
    outputs = [
        [o.name, str(list(m.shape)), *map(words.figure, (m.error, m.max_abs)), _limit(o.limit)]
        for o in result.outputs
        for m in [o.measurement]
    ]
    columns = ["output", "shape", "error", "max-abs", "limit"]
    blocks.append(Table("Final outputs", columns, outputs, _failed(result.outputs)))
    unpaired = [[u.side, words.cell(u.path), u.type, u.reason] for u in result.unpaired]
    blocks.append(Table("Not compared", ["side", "layer", "type", "why"], unpaired))
    shown = [block for block in blocks if not isinstance(block, Table) or block.rows]
    return Section("", result.name, result.passed, headline(result), shown, platform_of(result))


def _generation(found: Generation) -> Iterator[Block]:
    errors: dict[str, dict[int, float]] = defaultdict(dict)
    limits: dict[int, float] = {}
    for step in found.steps:
        way = errors[step.way]
        way[step.number] = max(way.get(step.number, 0.0), step.limit.judged(step.measurement))
        limits[step.number] = max(limits.get(step.number, 0.0), step.limit.value)
    if found.steps:
        series = [_series(way, points) for way, points in errors.items()]
        first = min((step.number for step in found.steps if not step.passed), default=None)
        yield Chart(
            "Error of the logits, on the worst prompt",
            "step",
            "error",
            [*series, _series("limit", limits, is_limit=True)],
            log_y=True,
            marks=[] if first is None else [(first, "first over the limit")],
        )
    yield Table(
        "Searches",
        ["options", "decoded by", "outcome", "reference's tokens", "port's tokens"],
        [
            [_options(search.options), search.decoder, *_outcome(search)]
            for search in found.searches
        ],
        _failed(found.searches),
    )
    yield Table(
        "Sampling",
        ["options", "decoded by", "distance", "draws", "token", "reference's p", "port's p"],
        [
            [
                *(_options(each.options), each.decoder, words.figure(each.distance)),
                *(str(each.draws or "exact"), str(each.token)),
                *(f"{each.reference_probability:.4g}", f"{each.port_probability:.4g}"),
            ]
            for each in found.distributions
        ],
        _failed(found.distributions),
    )


def _outcome(search: Search) -> list[str]:
    """With the tokens of the sample that parts most surely, or else of the first."""
    parting = min(search.partings, key=lambda parting: parting.near_tie, default=None)
    outcome, sample = "the same tokens", 0
    if parting:
        sample, how = parting.sample, "a near tie" if parting.near_tie else "no tie"
        outcome = (
            f"sample {sample} parts at step {parting.step}: {how}, margin {parting.margin:.1e}"
        )
    sides = (search.reference_tokens, search.port_tokens)
    return [outcome, *(" ".join(map(str, side[sample])) if side[sample:] else "" for side in sides)]


def _gradients(found: Sequence[ParameterGradient]) -> Iterator[Block]:
    measured = {n: (g.measurement, g.limit) for n, g in enumerate(found) if g.measurement}
    if measured:
        errors = {n: limit.judged(measurement) for n, (measurement, limit) in measured.items()}
        limits = {n: limit.value for n, (_, limit) in measured.items()}
        yield Chart(
            "Error of each parameter's gradient",
            "parameter",
            "error",
            [_series("gradient", errors), _series("limit", limits, is_limit=True)],
            log_y=True,
            marks=[(n, g.name) for n, g in enumerate(found) if g.status == "culprit"],
        )
    rows = [
        [
            *(str(number), each.name, ", ".join(each.reference_names), each.status),
            *map(words.figure, (m.error, m.max_abs) if m else (None, None)),
            *(_limit(each.limit), f"{m.cosine:.6f}" if m else "-"),
        ]
        for number, each in enumerate(found)
        for m in [each.measurement]
    ]
    yield Table(
        "Gradients of the parameters",
        ["#", "parameter", "reference", "status", "error", "max-abs", "limit", "cosine"],
        rows,
        [n for n, each in enumerate(found) if each.status in ("culprit", "affected")],
    )


def _series(name: str, points: Mapping[int, float], is_limit: bool = False) -> Series:
    return Series(name, [*sorted(points)], [points[x] for x in sorted(points)], is_limit)


def _limit(bound: Bound) -> str:
    return words.limit(bound) + " abs" * bound.absolute


def _options(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "the defaults"


def _failed(records: Sequence[object]) -> list[int]:
    return [number for number, each in enumerate(records) if not getattr(each, "passed", True)]

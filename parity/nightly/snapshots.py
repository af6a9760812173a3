"""Reduce a stage's saved results to what a baseline holds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.attention.cases import AttentionCase
from parity.attention.kernels import BASELINE
from parity.nightly.ledger import Entry, Ledger, Timed
from parity.nightly.records import Errors, Observation, Pair, Snapshot, Timing
from parity.result import Measurement, Result

_BUSY = 0.25
"""The share of the cores that other processes may take."""
_TIME_SLICE = 3e-3
"""Of many calls that are shorter than this, some run undisturbed even on a busy machine."""


def of_suites(blank: Snapshot, ledger: Ledger, results: Sequence[Result]) -> list[Observation]:
    """One for each case. ``blank`` says where they ran."""
    tests: dict[str, list[Entry]] = defaultdict(list)
    for test in ledger.tests:
        if test.name:
            tests[test.case].append(test)
    errors: dict[str, dict[str, Errors]] = defaultdict(dict)
    for result in sorted(results, key=lambda result: result.name):
        if result.passed:
            case = max((c for c in tests if result.name.startswith(c)), key=len, default="")
            errors[case][result.name] = errors_of(result)
    return [
        Observation(
            replace(
                blank,
                case=case,
                port=own[0].port,
                tests=sorted(test.name for test in own if test.status == "passed"),
                results=errors[case],
            ),
            failed=any(test.status in ("failed", "unfinished") for test in own),
            skipped={test.name: test.reason for test in own if test.status == "skipped"},
        )
        for case, own in sorted(tests.items())
    ]


def errors_of(result: Result) -> Errors:
    """Where several measurements have one name, the worst stands for all."""
    found: dict[str, list[tuple[Measurement | None, Measurement | None]]] = defaultdict(list)
    for name, own, accumulated in _measured(result):
        found[name].append((own, accumulated))
    layers: dict[str, Pair] = {
        name: (_worst([own for own, _ in pairs]), _worst([drift for _, drift in pairs]))
        for name, pairs in found.items()
    }
    return Errors(result.environment.dtype, len(result.unpaired), layers)


def _measured(result: Result) -> Iterator[tuple[str, Measurement | None, Measurement | None]]:
    for layer in result.layers:
        call = f" (call {layer.call + 1})" * bool(layer.call)
        yield (layer.path or "(top level)") + call, layer.own, layer.accumulated
    for output in result.outputs:
        yield f"(output) {output.name}".strip(), None, output.measurement
    for gradient in result.gradients:
        if gradient.measurement:
            yield f"(gradient) {gradient.name}", None, gradient.measurement
    if decoded := result.generation:
        for step in decoded.steps:
            yield f"(logits) {step.way}", None, step.measurement
        for kind, checks in (("search", decoded.searches), ("sampling", decoded.distributions)):
            for check in checks:
                yield f"({kind}) {' '.join(sorted(check.options))}".strip(), None, None


def _worst(measurements: Sequence[Measurement | None]) -> float | None:
    errors = [found.error for found in measurements if found and math.isfinite(found.error)]
    return float(f"{max(errors):.1e}") if errors else None


def of_timings(blank: Snapshot, passes: Sequence[Ledger]) -> list[Observation]:
    """One for each dtype. A ratio is of two times from one pass, an undisturbed one if any."""
    pairs: dict[tuple[AttentionCase, str], list[tuple[Timed, Timed]]] = defaultdict(list)
    for ledger in passes:
        timed = [test.timed for test in ledger.tests if test.timed]
        sdpa = {each.case: each for each in timed if each.kernel == BASELINE}
        for each in timed:
            if each.kernel != BASELINE and each.case in sdpa:
                pairs[each.case, each.kernel].append((each, sdpa[each.case]))
    timings: dict[str, dict[str, Timing]] = defaultdict(dict)
    for (case, kernel), own in pairs.items():
        timings[case.dtype][f"{kernel} {case.name}"] = _timing(own, blank.device == "cpu")
    failed = any(ledger.count("failed") for ledger in passes)
    return [
        Observation(replace(blank, dtype=dtype, timings=dict(sorted(own.items()))), failed)
        for dtype, own in timings.items()
    ]


def _timing(pairs: Sequence[tuple[Timed, Timed]], on_cpu: bool) -> Timing:
    def is_disturbed(timed: Timed) -> bool:
        return on_cpu and timed.others > _BUSY and timed.fastest > _TIME_SLICE

    calm = [pair for pair in pairs if not any(map(is_disturbed, pair))]
    disturbed = len(calm) < min(len(pairs), 2)
    seconds = np.array([[timed.fastest for timed in pair] for pair in (calm or pairs)])
    ratios = np.percentile(seconds[:, 0] / seconds[:, 1], [50, 25, 100])
    ratio, low, highest, ms, sdpa_ms = (
        float(f"{figure:.3g}") for figure in (*ratios, *np.median(seconds, axis=0) * 1e3)
    )
    return Timing(ratio, low, highest, ms, sdpa_ms, disturbed)

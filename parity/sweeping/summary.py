"""A sweep's outcomes, one line for each architecture."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from parity.report.run import Check, NotRun, Run
from parity.report.sections import Section, Table
from parity.report.words import cell
from parity.result import Result
from parity.wording import numbered

AGREES, DIVERGES, UNABLE = VERDICTS = "agrees", "diverges", "unable to run"
UNCACHED = "Both models ran with use_cache=False, since the port does not run with its cache."

Outcome = Result | NotRun


def verdict_of(outcome: Outcome) -> str:
    if isinstance(outcome, NotRun):
        return UNABLE
    return AGREES if outcome.passed else DIVERGES


def detail_of(outcome: Outcome) -> str:
    if isinstance(outcome, NotRun):
        first, *rest = outcome.message.strip().splitlines() or [""]
        return f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first
    is_uncached = any(note.startswith(UNCACHED) for note in outcome.notes)
    return _findings(outcome) + "; runs only with use_cache=False" * is_uncached


def _findings(outcome: Result) -> str:
    if outcome.passed:
        worst = max((output.measurement.error for output in outcome.outputs), default=0)
        skipped = sum(layer.side == "port" for layer in outcome.unpaired)
        rest = f", {skipped} not compared" * bool(skipped)
        return f"{len(outcome.layers)} layers, outputs within {worst:.1e}{rest}"
    faults = [
        f"{numbered(cell(place.path) for place in finding.places)}: {finding.cause}"
        for finding in outcome.findings
    ]
    return "; ".join(faults or [outcome.problems[0].message.partition("\n")[0]])


def headline(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(map(verdict_of, outcomes))
    return (
        f"{counts[AGREES]} of {len(outcomes)} architectures agree, {counts[DIVERGES]} diverge and "
        f"{counts[UNABLE]} are unable to run."
    )


def run_of(library: str, outcomes: Sequence[Outcome]) -> Run:
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    rows = [[outcome.name, verdict_of(outcome), detail_of(outcome)] for outcome in outcomes]
    flagged = [index for index, row in enumerate(rows) if row[1] != AGREES]
    table = Table(library, ["architecture", "verdict", "detail"], rows, flagged)
    return Run(
        results,
        [outcome for outcome in outcomes if isinstance(outcome, NotRun)],
        [Section("sweep", "", not flagged, headline(outcomes), [table])],
        [Check.of(result, result.name, "forward") for result in results],
    )

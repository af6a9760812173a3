"""Results as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from parity.report import words
from parity.report.words import cell, count, few
from parity.result import (
    DIFFERENT_BEHAVIOUR,
    OWN_LIMIT,
    Finding,
    Generation,
    Measurement,
    Result,
    passing_limit,
)
from parity.wording import numbered

_MOST_FINDINGS = 12
_MOST_LISTED = 6


def headline(result: Result) -> str:
    """What was compared, and what came of it."""
    layers = count(len(result.layers), "layer")
    if result.generation and not result.layers:
        layers = count(len(result.generation.steps), "step")
    if result.passed:
        return f"{layers}{_decoded(result.generation)} agree"
    if not result.culprits:
        return f"{count(len(result.problems), 'problem')}, {layers}"
    faults = len(result.findings)
    alike = f", with {count(faults, 'fault')}" * (faults < len(result.culprits))
    return f"{count(len(result.culprits), 'culprit')} in {layers}{alike}"


def describe(result: Result) -> str:
    """The verdict, then each culprit and problem."""
    findings = result.findings
    lines = [f"{'PASSED' if result.passed else 'FAILED'} {result.name}: {headline(result)}"]
    for finding in findings[:_MOST_FINDINGS]:
        lines += _finding(finding)
    if rest := [culprit for finding in findings[_MOST_FINDINGS:] for culprit in finding.places]:
        lines.append(f"  and {len(rest)} more: {few(cell(culprit.path) for culprit in rest)}")
    lines += _downstream(result) if result.culprits else ()
    told = "\n".join(culprit.explanation for culprit in result.culprits)
    problems = [problem.message for problem in result.problems if problem.message not in told]
    lines += [f"  {line}" for message in problems[:_MOST_LISTED] for line in message.splitlines()]
    if len(problems) > _MOST_LISTED:
        lines.append(f"  and {count(len(problems) - _MOST_LISTED, 'more problem')}")
    if any(problem.kind in ("weight", "structure") for problem in result.problems):
        lines.append("  If that is on purpose, name it in parity.Excuses.")
    for side in ("port", "reference"):
        if paths := [cell(layer.path) for layer in result.unpaired if layer.side == side]:
            lines.append(f"  Not compared, {len(paths)} in the {side}: {few(paths)}")
    lines += [f"  {note}" for note in result.notes]
    if emulated := result.environment.emulated:
        lines.append(f"  Emulated, so not tested on the device: {', '.join(emulated)}.")
    return "\n".join(lines)


def summary_table(results: Sequence[Result], not_run: Iterable[str] = ()) -> list[str]:
    """One row for each result, the failed ones first, and what they ran on."""
    rows = [("port", "verdict", "layers", "unpaired", "own", "accumulated", "time", "culprits")]
    rows += [(name, "NOT RUN", "-", "-", "-", "-", "-", "-") for name in not_run]
    for result in sorted(results, key=lambda result: (result.passed, result.name)):
        steps = result.generation.steps if result.generation else []
        rows.append(
            (
                result.name,
                "agrees" if result.passed else "DIVERGES",
                str(len(result.layers)) if result.layers or not steps else "-",
                str(len(result.unpaired)) if result.layers or not steps else "-",
                _largest(layer.own for layer in result.layers),
                _largest(
                    [layer.accumulated for layer in result.layers]
                    + [found.measurement for found in result.outputs]
                    + [step.measurement for step in steps]
                ),
                f"{result.seconds:.1f}s",
                few((cell(culprit.path) for culprit in result.culprits), 2) or "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = {
        f"{result.name}: {cell(layer.path)} has an own limit of {words.limit(layer.own_limit)}. "
        f"{layer.own_limit.reason}": None
        for result in results
        for layer in (result.layers if not result.environment.dtype.endswith("float16") else ())
        if layer.own and layer.own_limit.reason and layer.own.error > OWN_LIMIT
    }
    lines += [
        f"{result.name}: no cache was tested."
        for result in results
        if result.passed and result.generation
        if all(step.way != "cached" for step in result.generation.steps)
    ]
    return lines + list(notes)[:_MOST_LISTED] + list(dict.fromkeys(map(_environment, results)))


def _decoded(found: Generation | None) -> str:
    if not found or not found.searches:
        return ""
    return f", {len(found.searches)} searches and {len(found.distributions)} distributions"


def _finding(finding: Finding) -> Iterator[str]:
    culprit = finding.worst
    parts = [cell(culprit.path) + ("" if culprit.rank is None else f" on rank {culprit.rank}")]
    if culprit.error is not None:
        kind = "max-abs error" if culprit.limit.absolute else "error"
        parts.append(f"{kind} {culprit.error:.1e}, limit {words.limit(culprit.limit)}")
    if culprit.file:
        parts.append(words.place(culprit.file, culprit.line))
    yield f"  {'   '.join(parts)}"
    yield from (f"    {line}" for line in f"{culprit.cause}: {culprit.explanation}".splitlines())
    if paths := [place.path for place in finding.places if len(finding.places) > 1]:
        yield f"    In {len(paths)} places: {numbered(paths)}"
    last = []
    if culprit.reference_path:
        last.append(f"In the reference: {culprit.reference_path}.")
    if culprit.different_behaviour:
        last.append("This is different behaviour, not rounding.")
    if culprit.passing_limit is not None and culprit.passing_limit < DIFFERENT_BEHAVIOUR:
        last.append(f"A limit of {culprit.passing_limit:.1e} would have passed.")
    if last:
        yield f"    {' '.join(last)}"


def _downstream(result: Result) -> Iterator[str]:
    over = [
        layer.accumulated_limit.judged(layer.accumulated)
        for layer in result.layers
        if layer.accumulated and not layer.accumulated_limit.admits(layer.accumulated)
    ]
    if over:
        limit = passing_limit(max(over)) if max(over) < DIFFERENT_BEHAVIOUR else None
        advice = f"; {limit:.1e} would have passed" if limit else ""
        yield f"  As a result, {count(len(over), 'layer')} missed the accumulated limit{advice}."


def _environment(result: Result) -> str:
    ran = result.environment
    return (
        f"MindSpore {ran.versions['mindspore']} on {ran.device}, {ran.dtype}, {ran.mode}; "
        f"torch {ran.versions.get('torch', '(recorded)')} on {ran.reference_device}, "
        f"{ran.reference_dtype}{f'; emulated: {few(ran.emulated, 8)}' * bool(ran.emulated)}"
    )


def _largest(measurements: Iterable[Measurement | None]) -> str:
    errors = [found.error for found in measurements if found]
    return f"{max(errors):.1e}" if errors else "-"

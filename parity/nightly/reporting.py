"""A night's own sections of the report, and its text for a terminal."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from parity.nightly.launching import LOG_FILE, Outcome, tail
from parity.nightly.regressions import Verdict
from parity.report.run import Check, Run, asked_for
from parity.report.sections import Block, Passage, Section, Table
from parity.wording import some


def merged(outcomes: Sequence[Outcome], device: str) -> Run:
    crashes = [
        Check(
            "",
            f"{outcome.name} stage",
            *asked_for(device, outcome.stage.dtype, outcome.stage.mode),
            "crashed",
            outcome.remark,
            shlex.join(outcome.command),
        )
        for outcome in outcomes
        if outcome.status == "crashed"
    ]
    return Run.merged([*(outcome.run for outcome in outcomes), Run(checks=crashes)])


def state(outcome: Outcome) -> str:
    counts = [
        f"{count} {status}"
        for status in ("failed", "passed", "skipped")
        if (count := outcome.ledger.count(status))
    ]
    return " ".join(filter(None, [", ".join(counts) + "." * bool(counts), outcome.remark]))


def stages_section(outcomes: Sequence[Outcome]) -> Section:
    bad = [outcome for outcome in outcomes if not outcome.passed]
    ran = sum(outcome.status != "skipped" for outcome in outcomes)
    headline = f"Stages: {ran - len(bad)} of {ran} passed"
    headline += "".join(f", {outcome.name} {outcome.status}" for outcome in bad) + "."
    rows = [[each.name, each.status, f"{each.seconds:.0f}", state(each)] for each in outcomes]
    flagged = [place for place, outcome in enumerate(outcomes) if not outcome.passed]
    blocks: list[Block] = [Table("Stages", ["Stage", "Verdict", "Seconds", "Tests"], rows, flagged)]
    for outcome in bad:
        if outcome.folder:
            blocks.append(Passage(f"The end of {outcome.folder / LOG_FILE}:"))
            blocks.append(Passage(tail(outcome.folder), verbatim=True))
    return Section("nightly", "", not bad, headline, blocks)


def baselines_section(verdicts: Sequence[Verdict], accept_command: str) -> Section:
    blocks: list[Block] = []
    for title, is_regression in (("Regressions", True), ("Notes", False)):
        rows = [
            [verdict.snapshot.title, finding.kind, finding.text]
            for verdict in verdicts
            for finding in verdict.findings
            if finding.is_regression == is_regression
        ]
        flagged = list(range(len(rows))) if is_regression else []
        blocks += [Table(title, ["Case", "Kind", "Finding"], rows, flagged)] * bool(rows)
    count = sum(len(verdict.regressions) for verdict in verdicts)
    judged = sum(verdict.has_baseline for verdict in verdicts)
    remarks = list(_remarks(verdicts))
    if count or judged < len(verdicts):
        remarks.append(f"To make this run the baseline: {accept_command}")
    headline = f"{count or 'No'} regression{'s' * (count > 1)} against {judged} baseline"
    headline += "s." if judged > 1 else "."
    if changes := {
        change: None for each in verdicts if each.regressions for change in each.changes
    }:
        headline += f" Changed since: {'; '.join(changes)}."
    if notes := sum(len(verdict.findings) for verdict in verdicts) - count:
        headline += f" {notes} note{'s' * (notes > 1)}."
    if not judged:
        headline = "Nothing was held to a baseline."
    return Section("baselines", "", not count, headline, [*blocks, *map(Passage, remarks)])


def _remarks(verdicts: Sequence[Verdict]) -> Iterator[str]:
    changed: dict[str, list[str]] = {}
    for verdict in verdicts:
        if verdict.changes:
            changed.setdefault("; ".join(verdict.changes), []).append(verdict.snapshot.title)
    for changes, titles in changed.items():
        yield f"Changed since the baseline of {some(dict.fromkeys(titles), 3)}: {changes}."
    if titles := [v.snapshot.title for v in verdicts if v.regressions and not v.changes]:
        names = some(dict.fromkeys(titles), 3)
        yield f"Neither the versions nor the hardware changed since the baseline of {names}."
    if titles := [verdict.snapshot.title for verdict in verdicts if not verdict.has_baseline]:
        yield f"No baseline yet: {some(dict.fromkeys(titles))}."


def lines(section: Section) -> Iterator[str]:
    """Of the section on baselines."""
    yield section.headline
    for block in section.blocks:
        if isinstance(block, Table):
            label = "REGRESSION" if block.flagged else "Note:"
            yield from (f"  {label} {case}: {text}" for case, _, text in block.rows)
        elif isinstance(block, Passage):
            yield f"  {block.text}"

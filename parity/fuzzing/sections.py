"""A fuzz run as a section of the report."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity import reproducing
from parity.fuzzing.records import FuzzResult
from parity.fuzzing.space import key_of
from parity.report.sections import Block, Passage, Section, Table
from parity.report.words import cell
from parity.result import Result


def fuzz_section(found: FuzzResult) -> Section:
    blocks: list[Block] = [Passage(problem) for problem in found.problems]
    rows = [
        [
            each.when,
            " ".join(f"{name}={key_of(value)}" for name, value in each.values.items())
            or "as declared",
            ", ".join(f"{cell(c.path)} ({c.cause})" for c in each.culprits[:4]),
        ]
        for each in found.counterexamples
    ]
    if rows:
        columns = ["it fails", "smallest case", "culprits"]
        blocks.append(Table("Counterexamples", columns, rows, list(range(len(rows)))))
    blocks += [Passage(textwrap.dedent(str(each)), verbatim=True) for each in found.counterexamples]
    blocks += map(Passage, found.notes)
    if found.varied:
        blocks.append(Passage(f"Varied: {', '.join(found.varied)}."))
    if held := [f"{name} in {count}" for name, count in found.invariants.items()]:
        blocks.append(Passage(f"Invariants that were seen to hold, in cases: {', '.join(held)}."))
    discarded = [
        [side, str(count), reason]
        for side, reasons in (("reference", found.rejected), ("port", found.refused))
        for reason, count in reasons.most_common(5)
    ]
    if discarded:
        blocks.append(Table("Discarded cases", ["by the", "cases", "why"], discarded))
    headline = found.headline.partition(f" {found.name}: ")[2]
    return Section("fuzz", found.name, found.passed, headline, blocks)


def first_comparison(found: FuzzResult, given: Mapping[str, Any]) -> tuple[Result | None, str]:
    """The first counterexample with culprits, as the result ``<port>-fuzz``, and its command.

    ``given`` holds the run's options, which the command repeats.
    """
    first = min(found.counterexamples, key=lambda each: not each.culprits, default=None)
    if first is None:
        return None, ""
    options = reproducing.flags(given, ("device", "reference-device", "limits"))
    command = reproducing.with_options(first.replay, options)
    if first.result is None or not first.culprits:
        return None, command
    return replace(first.result, name=f"{found.name}-fuzz"), command

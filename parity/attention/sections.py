"""A run's attention rows as a section of the report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.attention.cases import AttentionCase
from parity.attention.records import RIGHT, WRONG, Row
from parity.attention.report import TIMES, Report, reasons, tallies
from parity.report.sections import Block, Chart, Passage, Section, Series, Table
from parity.report.words import count, few

_MOST_CHARTS = 48


def attention_section(report: Report) -> Section:
    ran = [row for row in report.rows if row.status in (RIGHT, WRONG)]
    wrong = dict.fromkeys(row.kernel for row in ran if row.status == WRONG)
    kernels, cases = ({getattr(row, name) for row in ran} for name in ("kernel", "case"))
    headline = f"{count(len(kernels), 'kernel')} on {count(len(cases), 'case')}"
    headline += f"; wrong: {few(wrong)}" if wrong else " agree with float64"
    faults = reasons([row for row in ran if row.status == WRONG])
    blocks: list[Block] = [Passage("\n".join(faults))] * bool(faults)
    for (on, dtype), rows in report.runs.items():
        blocks += map(Passage, report.heading(on, dtype))
        table = [list(cells) for cells in tallies(rows)]
        bad = {row.kernel for row in rows if row.status == WRONG}
        flagged = [number for number, cells in enumerate(table) if cells[0] in bad]
        columns = ["kernel", "right", "error", "gradients' error"]
        timed = [row for row in rows if row.median]
        blocks += list(_charts(timed))[:_MOST_CHARTS]
        blocks += [Table(f"Accuracy in {dtype}", columns, table, flagged)] * bool(table)
        if remarks := reasons([row for row in rows if row.status != WRONG]):
            blocks.append(Passage("\n".join(remarks)))
        if timed:
            times = [[row.case.name, row.kernel, *report.figures(row)] for row in timed]
            blocks.append(Table(f"Times in {dtype}", ["case", "kernel", *TIMES], times))
    return Section("attention", "", report.passed, headline if ran else "No kernel ran", blocks)


def _charts(rows: Sequence[Row]) -> Iterator[Chart]:
    """One for the cases that differ in their length alone. Kernels keep their order in each."""
    kernels = dict.fromkeys(row.kernel for row in rows)
    alike: dict[AttentionCase, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.case.length):
        alike[replace(row.case, length=1)].append(row)
    for case, own in alike.items():
        series = [
            Series(kernel, [r.case.length for r in mine], [1e3 * (r.median or 0) for r in mine])
            for kernel in kernels
            for mine in [[row for row in own if row.kernel == kernel]]
        ]
        title = (
            f"{case.phase}, {case.pattern}, {'backward' if case.backward else 'forward'}, "
            f"{case.dtype}: batch {case.batch}, {case.heads} heads of {case.head_size}"
        )
        yield Chart(title, "length", "median ms", series, log_x=True, log_y=True)

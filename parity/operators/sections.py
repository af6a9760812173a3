"""The kernels' accuracy as a section of the report."""

from __future__ import annotations

from collections import defaultdict

from parity.operators.records import VERDICTS, Finding
from parity.operators.report import Examination, describe, ordinary_errors, verdict_of
from parity.report.sections import Block, Section, Table
from parity.report.words import few


def operators_section(examination: Examination) -> Section:
    kernels, findings = examination.kernels, examination.findings
    parts = [f"kernels: {examination.tally}"] if kernels else []
    if new := examination.newly_faulty:
        parts.append(f"new faults in {few(new)}")
    elif any(finding.is_fault for finding in findings):
        parts.append("every fault is a known one")
    differing = [each for each in examination.defaults if each.differs]
    if examination.defaults:
        parts.append(
            f"{len(differing)} of {len(examination.defaults)} defaults differ from torch's"
        )
    names = sorted(kernels, key=lambda name: -VERDICTS.index(verdict_of(kernels[name])))
    tables = [
        _faults([finding for finding in findings if finding.is_fault]),
        Table(
            "Error on ordinary input, against float64",
            ["operator", "verdict", "value", "torch's", "gradient", "torch's"],
            [[name, verdict_of(kernels[name]), *ordinary_errors(kernels[name])] for name in names],
            [number for number, name in enumerate(names) if name in new],
        ),
        Table(
            "Defaults that differ",
            ["default", "torch", "MindSpore", "way round"],
            [[f"{d.name}: {d.what}", d.torch, str(d.mindspore), d.way_round] for d in differing],
        ),
    ]
    blocks: list[Block] = [table for table in tables if table.rows]
    return Section("operators", "", examination.passed, "; ".join(parts), blocks)


def _faults(faults: list[Finding]) -> Table:
    """One row for the inputs that show the same, told on the ordinary one if that is among them."""
    alike = defaultdict(list)
    for f in sorted(faults, key=lambda f: (not f.is_new, f.operator, f.probe != "ordinary")):
        alike[f.operator, f.aspect, f.verdict, f.is_new, f.way_round].append(f)
    width = 4 + any(fault.way_round for fault in faults)
    rows = [
        [f.operator, "new" if f.is_new else "known", describe(f), also, f.way_round][:width]
        for f, *others in alike.values()
        for also in [", ".join(other.probe for other in others)]
    ]
    columns = ["operator", "record", "fault", "other inputs", "way round"][:width]
    return Table("Faults", columns, rows, [n for n, row in enumerate(rows) if row[1] == "new"])

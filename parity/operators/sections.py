"""The kernels' accuracy as a section of the report."""

from __future__ import annotations

from collections import Counter

from parity.operators.records import GRADIENT, VALUE, VERDICTS, Finding
from parity.operators.report import Examination, describe, verdict_of
from parity.report.sections import Block, Section, Table
from parity.report.words import few, figure


def operators_section(examination: Examination) -> Section:
    kernels, findings = examination.kernels, examination.findings
    counts = Counter(map(verdict_of, kernels.values()))
    parts = ["kernels: " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS if counts[v])] * bool(
        counts
    )
    if new := dict.fromkeys(finding.operator for finding in findings if finding.is_new):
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
        _faults(sorted((f for f in findings if f.is_fault), key=lambda f: not f.is_new)),
        Table(
            "Error on ordinary input, against float64",
            ["operator", "verdict", "value", "torch's", "gradient", "torch's"],
            [[name, verdict_of(kernels[name]), *_errors(kernels[name])] for name in names],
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
    width = 3 + any(fault.way_round for fault in faults)
    rows = [[f.operator, "new" if f.is_new else "known", describe(f), f.way_round] for f in faults]
    columns = ["operator", "record", "fault", "way round"]
    flagged = [number for number, fault in enumerate(faults) if fault.is_new]
    return Table("Faults", columns[:width], [row[:width] for row in rows], flagged)


def _errors(findings: list[Finding]) -> list[str]:
    ordinary = {f.aspect: (f.error, f.torch_error) for f in findings if f.probe == "ordinary"}
    return [figure(e) for aspect in (VALUE, GRADIENT) for e in ordinary.get(aspect, (None, None))]

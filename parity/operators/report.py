"""What ``parity doctor`` found, as text and as versioned JSON."""

from __future__ import annotations

import json
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from parity.files import write_text
from parity.operators.records import (
    EXACT,
    GRADIENT,
    MISSING,
    VALUE,
    VERDICTS,
    Finding,
    Platform,
    Reading,
)
from parity.report.words import figure

FORMAT = "parity-doctor"
VERSION = 1

_INPUTS = {
    "ordinary": "on ordinary input",
    "nan": "with a NaN",
    "infinite": "with infinities",
    "masked-row": "with a fully masked row",
    "huge": "on huge values",
    "tiny": "on tiny values",
    "length-1": "over a length-1 axis",
    "after-length-1": "after a call with a length-1 axis",
    "twice": "when run twice",
}


@dataclass(frozen=True)
class Examination:
    platform: Platform
    kernels: dict[str, list[Finding]]
    defaults: list[Reading]

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.kernels.values() for finding in findings]

    @property
    def newly_faulty(self) -> list[str]:
        return list(dict.fromkeys(f.operator for f in self.findings if f.is_new))

    @property
    def passed(self) -> bool:
        return not self.newly_faulty

    @property
    def tally(self) -> str:
        counts = Counter(map(verdict_of, self.kernels.values()))
        return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])

    def save_json(self, path: str | os.PathLike[str]) -> None:
        document = {
            "format": FORMAT,
            "version": VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "passed": self.passed,
            "platform": vars(self.platform),
            "kernels": [
                {"name": name, "verdict": verdict_of(found), "checks": list(map(vars, found))}
                for name, found in self.kernels.items()
            ],
            "defaults": [{**vars(each), "differs": each.differs} for each in self.defaults],
        }
        write_text(path, json.dumps(document, allow_nan=False), "the doctor's findings")

    def __str__(self) -> str:
        on = self.platform
        head = f"MindSpore {on.mindspore} on {on.device} in {on.dtype}, against torch {on.torch}"
        sections = (
            [f"{head} in float64"],
            _accuracy(self.kernels),
            _titled("Faults", [line for f in self.kernels.values() for line in _faults(f)]),
            _titled(
                f"MindSpore has no {on.dtype} kernel on {on.device} for",
                list(_missing(self.findings)),
            ),
            _defaults(self.defaults),
            list(self._summary()),
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _summary(self) -> Iterator[str]:
        if self.kernels:
            yield f"Kernels: {self.tally}."
        if gone := {f.operator: 0 for f in self.findings if f.known and not f.is_fault}:
            yield f"Faults on record that were not found: {', '.join(gone)}."
        if new := self.newly_faulty:
            yield f"NEW faults, not on record for this version and device: {', '.join(new)}."
        elif any(finding.is_fault for finding in self.findings):
            yield "Every fault is a known one."


def verdict_of(findings: Sequence[Finding]) -> str:
    return max((finding.verdict for finding in findings), key=VERDICTS.index)


def ordinary_errors(findings: Sequence[Finding]) -> list[str]:
    """The value's and the gradient's, each followed by torch's."""
    ordinary = {f.aspect: (f.error, f.torch_error) for f in findings if f.probe == "ordinary"}
    return [figure(e) for aspect in (VALUE, GRADIENT) for e in ordinary.get(aspect, (None, None))]


def describe(*findings: Finding) -> str:
    """A fault of the value, the gradient or both, with the first one's evidence."""
    first = findings[0]
    aspects = " and ".join(finding.aspect for finding in findings)
    text = f"{first.verdict} {aspects} {_INPUTS[first.probe]}: {first.detail.rstrip('.')}"
    if first.error and first.limit and first.error > first.limit:
        text += f" (error {first.error:.1e}, limit {first.limit:.1e})"
    return text + "."


def _way_round(text: str) -> str:
    return f"Way round: {text}" if text else "No way round was found."


def _titled(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _accuracy(kernels: dict[str, list[Finding]]) -> list[str]:
    rows = [["Error on ordinary input", "value", "torch's", "gradient", "torch's", "verdict"]]
    for name, findings in kernels.items():
        verdict = verdict_of(findings)
        where = [finding for finding in findings if finding.verdict == verdict]
        if verdict == MISSING:
            verdict += " on this device" + " for the gradient" * (where[0].aspect == GRADIENT)
        elif verdict != EXACT and where[0].probe != "ordinary":
            verdict += f" ({', '.join(dict.fromkeys(finding.probe for finding in where))})"
        rows.append([name, *ordinary_errors(findings), verdict])
    return _table(rows) if kernels else []


def _faults(findings: Sequence[Finding]) -> Iterator[str]:
    """What ordinary input already shows is not repeated for the other inputs."""
    shown = {(f.aspect, f.verdict, f.is_new) for f in findings if f.probe == "ordinary"}
    groups = defaultdict(list)
    for f in findings:
        if f.is_fault and (f.probe == "ordinary" or (f.aspect, f.verdict, f.is_new) not in shown):
            groups[f.probe, f.verdict, f.way_round, f.is_new].append(f)
    if groups:
        yield findings[0].operator
    for (*_, way_round, is_new), group in groups.items():
        yield f"  {'NEW: ' * is_new}{describe(*group)}"
        yield f"    {_way_round(way_round)}"


def _missing(findings: Sequence[Finding]) -> Iterator[str]:
    first: dict[str, Finding] = {}
    for finding in findings:
        if finding.verdict == MISSING:
            first.setdefault(finding.operator, finding)
    groups = defaultdict(list)
    for name, finding in first.items():
        groups[finding.way_round].append(name + "'s gradient" * (finding.aspect == GRADIENT))
    for way_round, names in groups.items():
        yield from textwrap.wrap(", ".join(names), 98, break_on_hyphens=False)
        yield f"    {_way_round(way_round)}"


def _defaults(readings: Sequence[Reading]) -> list[str]:
    rows = [
        [f"{each.name}: {each.what}", each.torch, str(each.mindspore), each.way_round or "-"]
        for each in readings
        if each.differs
    ]
    lines = _table([["Defaults that differ", "torch", "MindSpore", "way round"], *rows])
    lines = lines if rows else []
    for title, names in (
        ("As in torch", [r for r in readings if r.mindspore == r.torch]),
        ("Could not run on this device", [r for r in readings if r.mindspore is None]),
    ):
        if names:
            text = f"{title}: {', '.join(f'{each.name} ({each.what})' for each in names)}."
            lines += textwrap.wrap(text, 100, subsequent_indent="  ")
    return lines

"""The table and the JSON file of a run's rows."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from parity.attention.cases import AttentionCase
from parity.attention.judging import LIMITS
from parity.attention.kernels import BASELINE
from parity.attention.records import ABSENT, RIGHT, WRONG, Platform, Row
from parity.files import write_text

FORMAT, VERSION = "parity-attention", 1
TIMES_FILE, CHECKS_FILE = "attention.json", "attention-checks.json"

TIMES = ("median ms", "IQR ms", "TFLOP/s", "x SDPA", "peak MB", "first call ms", "error")


class Report:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)
        self.passed = all(row.status != WRONG for row in self.rows)
        self.timed = any(row.median for row in self.rows)
        self._baselines = {(r.platform, r.case): r for r in self.rows if r.kernel == BASELINE}
        self.runs: dict[tuple[Platform, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            self.runs[row.platform, row.case.dtype].append(row)

    def ratio(self, row: Row) -> float | None:
        """Its time over torch SDPA's on the same case."""
        baseline = self._baselines.get((row.platform, row.case))
        return row.median / baseline.median if row.median and baseline and baseline.median else None

    def lines(self) -> list[str]:
        lines = []
        for (on, dtype), rows in self.runs.items():
            lines += self.heading(on, dtype)
            lines += [*(self._times(rows) if self.timed else _checks(rows)), *reasons(rows), ""]
        return lines[:-1]

    def heading(self, on: Platform, dtype: str) -> list[str]:
        ours = f"MindSpore {on.mindspore} on {on.device}" if on.mindspore else "no MindSpore"
        limit = f"{LIMITS[dtype]:.1e}" + ", or 3 times torch's error" * (dtype != "float32")
        lines = [f"{dtype}: {ours}, torch {on.torch} on {on.reference_device}; error limit {limit}"]
        if self.timed and on.device.split(":")[0] != on.reference_device.split(":")[0]:
            lines.append(
                f"The ratios compare two devices. For one, set the reference device to {on.device}."
            )
        return lines

    def figures(self, row: Row) -> tuple[str, ...]:
        """One for each of `TIMES`."""
        return (
            _figure(row.median, 1e3) if row.status == RIGHT else row.status,
            _figure(row.spread, 1e3),
            _figure(row.tflops),
            _figure(self.ratio(row)),
            _figure(row.peak_bytes, 1e-6),
            _figure(row.first_call, 1e3),
            _worst([row.error, row.gradient_error]),
        )

    def _times(self, rows: Sequence[Row]) -> list[str]:
        cases: dict[AttentionCase, list[Row]] = defaultdict(list)
        for row in rows:
            if row.status != ABSENT:
                cases[row.case].append(row)
        table: list[Sequence[str]] = []
        for case, own in cases.items():
            table.append((case.name, *TIMES))
            for row in sorted(own, key=lambda row: row.median or float("inf")):
                table.append((f"  {row.kernel}", *self.figures(row)))
        return _aligned(table)

    def to_plain(self) -> dict[str, Any]:
        runs = [
            {**asdict(on), "dtype": dtype, "results": self._plain(rows)}
            for (on, dtype), rows in self.runs.items()
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "passed": self.passed,
            "timed": self.timed,
            "runs": runs,
        }

    def _plain(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        results = []
        for row in rows:
            plain, case = row.to_plain(), row.case
            del plain["platform"]
            plain["case"].update(name=case.name, key_heads=case.key_heads, window=case.window)
            if row.status == ABSENT:
                plain["case"] = None
            results.append({**plain, "tflops": row.tflops, "ratio_to_sdpa": self.ratio(row)})
        return results

    def save(self, folder: Path) -> Path:
        """Mere checks have a file of their own, so that they never replace a sweep's times."""
        path = folder / (TIMES_FILE if self.timed else CHECKS_FILE)
        text = json.dumps(self.to_plain(), indent=1, allow_nan=False)
        write_text(path, text + "\n", "the attention results")
        return path


def _checks(rows: Sequence[Row]) -> list[str]:
    table = [(f"  {kernel}", *cells) for kernel, *cells in tallies(rows)]
    return _aligned([("Kernel", "right", "error", "gradients'"), *table]) if table else []


def tallies(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """For each kernel that ran: how often it was right, and its worst errors."""
    ran: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.status in (RIGHT, WRONG):
            ran[row.kernel].append(row)
    return [
        (
            kernel,
            f"{sum(row.status == RIGHT for row in own)} of {len(own)}",
            _worst(row.error for row in own),
            _worst(row.gradient_error for row in own),
        )
        for kernel, own in ran.items()
    ]


def reasons(rows: Sequence[Row]) -> list[str]:
    alike: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.status != WRONG):
        if row.status != RIGHT:
            alike[row.kernel, row.status, "" if row.status == WRONG else row.reason].append(row)
    lines = []
    for (kernel, status, _), (first, *others) in alike.items():
        more = f" and {len(others)} more" * bool(others)
        where = "" if status == ABSENT else f" on {first.case.name}{more}"
        label = "WRONG" if status == WRONG else "Not run:"
        lines.append(f"{label} {kernel}{where}: {first.reason.rstrip('.')}.")
    return lines


def _figure(value: float | None, factor: float = 1) -> str:
    if value is None:
        return "-"
    return f"{value * factor:.0f}" if value * factor >= 100 else f"{value * factor:.3g}"


def _worst(errors: Iterable[float | None]) -> str:
    known = [error for error in errors if error is not None]
    return f"{max(known):.1e}" if known else "-"


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in table
    ]

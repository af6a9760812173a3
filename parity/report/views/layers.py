"""The data from which the page's script draws the trees, within the page's size."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from parity.details import by_interest
from parity.report.views.numbers import number
from parity.report.views.outline import Entry
from parity.report.views.tree import Branch, branches_of
from parity.result import Bound, Culprit, Measurement

_FIRST_CULPRITS = 20
"""So many have a close-up however large the page is."""


def compact(data: Any) -> str:
    """JSON that is safe inside a script element."""
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c")


class Model:
    """One result's tree."""

    def __init__(self, entry: Entry) -> None:
        assert entry.result is not None
        self.entry, self.result = entry, entry.result
        self.branches = branches_of(entry.result)
        self._rows = {branch: row for row, branch in enumerate(self.branches)}
        self._limits: dict[Bound, int] = {}
        self._texts: dict[str, int] = {}
        self._culprits: dict[str, int] = {}
        for row, branch in enumerate(self.branches):
            culprit, own = branch.culprit, branch.layer.own if branch.layer else None
            if culprit and (culprit.path not in self._culprits or _shows(culprit, own)):
                self._culprits[culprit.path] = row
        rows = list(map(self._row, self.branches))
        self.data: dict[str, Any] = {
            "number": entry.number,
            "rows": rows,
            "limits": [[number(b.value), b.absolute, b.reason] for b in self._limits],
            "texts": list(self._texts),
            "closeUps": {},
        }

    def row_of(self, culprit: Culprit) -> int | None:
        return self._culprits.get(culprit.path)

    def by_interest(self) -> list[int]:
        """The rows with measurements: one place of each fault, then as layers are ranked."""
        first = (self.row_of(finding.worst) for finding in self.result.findings)
        rows = {int(b.order): row for row, b in enumerate(self.branches) if b.layer}
        ranked = (rows[layer] for layer in by_interest(self.result.layers))
        blamed = (row for row, branch in enumerate(self.branches) if branch.culprit)
        return [row for row in dict.fromkeys((*first, *blamed, *ranked)) if row is not None]

    def close_up(self, row: int) -> dict[str, Any]:
        branch = self.branches[row]
        layer, culprit = branch.layer, branch.culprit
        own, accumulated = (layer.own, layer.accumulated) if layer else (None, None)
        is_apart = culprit and self.row_of(culprit) == row and not _shows(culprit, own)
        found = {
            "fault": culprit.measurement if culprit and is_apart else None,
            "own": own,
            "accumulated": accumulated,
        }
        return {kind: _close_up(each) for kind, each in found.items() if each}

    def _row(self, branch: Branch) -> list[Any]:
        """As model.js unpacks it."""
        layer, culprit = branch.layer, branch.culprit
        is_whole = branch.status == "reference"
        row: list[Any] = [
            self._rows[branch.parent] if branch.parent else -1,
            branch.path if is_whole else branch.path.rpartition(".")[2],
            self._text(branch.status),
            self._text(branch.type),
            self._text(culprit.cause if culprit else branch.reason),
            self._text(culprit.fix if culprit else ""),
        ]
        if layer:
            row += [int(branch.order), layer.call, ", ".join(layer.reference_paths)]
            row.append(self._figures(layer.own, layer.own_limit))
            row.append(self._figures(layer.accumulated, layer.accumulated_limit))
        return row

    def _figures(self, found: Measurement | None, bound: Bound) -> list[Any]:
        limit = self._limits.setdefault(bound, len(self._limits))
        if found is None:
            return [limit]
        means = found.reference_mean, found.port_mean
        moments = (number(x, 5) for x in (*means, found.reference_variance, found.port_variance))
        is_over = int(not bound.admits(found))
        return [limit, number(bound.judged(found)), is_over, number(found.max_abs), *moments]

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))


def add_close_ups(models: list[Model], room: int) -> None:
    """Spend so many bytes: on culprits first, then on each model's worst layers in turn."""
    for taken, (model, row) in enumerate(_in_turn(models)):
        close_up = model.close_up(row)
        room -= len(compact(close_up).encode(errors="replace")) + 8
        if room < 0 and not (taken < _FIRST_CULPRITS and model.branches[row].culprit):
            return
        model.data["closeUps"][row] = close_up


def _in_turn(models: list[Model]) -> Iterator[tuple[Model, int]]:
    turns = [
        (not model.branches[row].culprit, rank * (1 + 3 * model.result.passed), index, row)
        for index, model in enumerate(models)
        for rank, row in enumerate(model.by_interest())
    ]
    return ((models[index], row) for _, _, index, row in sorted(turns))


def _shows(culprit: Culprit, found: Measurement | None) -> bool:
    """Whether this is the measurement that the culprit is blamed for."""
    blamed = culprit.measurement
    return bool(blamed and found and (blamed.error, blamed.shape) == (found.error, found.shape))


def _close_up(found: Measurement) -> dict[str, Any]:
    close_up: dict[str, Any] = {
        "shape": found.shape,
        "error": number(found.error),
        "maxAbs": number(found.max_abs),
        "scale": number(found.scale),
        "rowError": number(found.row_error),
        "rowAt": found.row_at,
        "cosine": number(found.cosine, 8),
        "nonFinite": found.non_finite,
        "first": [
            [[number(x, 7) for x in row] for row in sample]
            for sample in (found.reference_sample, found.port_sample)
        ],
    }
    if detail := found.detail:
        close_up["detail"] = {
            "rows": detail.rows,
            "channels": detail.channels,
            "heat": detail.heat,
            "peak": number(detail.peak),
            "range": [number(detail.low, 6), number(detail.high, 6)],
            "counts": [detail.reference_counts, detail.port_counts],
            "worst": [
                [e.at, number(e.reference, 7), number(e.port, 7), number(e.port - e.reference)]
                for e in detail.worst
            ],
            "isSample": detail.is_sample,
            "tensor": detail.tensor,
        }
    return close_up

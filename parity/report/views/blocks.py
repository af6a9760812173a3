"""A section's tables and charts, cut to a size that a page can hold."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from parity.report.sections import Chart, Series, Table
from parity.report.views.numbers import number

_MOST_ROWS, _MOST_POINTS, _MOST_MARKS = 300, 800, 40
_FIGURE = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|inf|nan)?\s?[a-z%]{0,3}", re.IGNORECASE)


@dataclass(frozen=True)
class TableView:
    columns: list[tuple[str, bool]]
    """Each with whether it holds figures."""
    rows: list[tuple[bool, list[tuple[str, bool]]]]
    """Each with whether it is flagged."""
    left_out: int


def table_view(table: Table) -> TableView:
    """Of too many rows, the flagged ones are kept before the others."""
    flagged = set(table.flagged)
    kept = sorted(sorted(range(len(table.rows)), key=lambda n: n not in flagged)[:_MOST_ROWS])
    width = max([len(table.columns), *(len(table.rows[n]) for n in kept)])

    def filled(cells: list[str]) -> list[str]:
        return [*cells, *[""] * (width - len(cells))]

    rows = [filled(table.rows[n]) for n in kept]
    are_figures = [_are_figures([row[column] for row in rows]) for column in range(width)]
    return TableView(
        list(zip(filled(table.columns), are_figures, strict=True)),
        [
            (n in flagged, list(zip(row, are_figures, strict=True)))
            for n, row in zip(kept, rows, strict=True)
        ],
        len(table.rows) - len(kept),
    )


def chart_data(chart: Chart) -> dict[str, Any]:
    """As chart.js takes it."""
    return {
        "title": chart.title,
        "xLabel": chart.x_label,
        "yLabel": chart.y_label,
        "logX": chart.log_x,
        "logY": chart.log_y,
        "series": list(map(_series, chart.series)),
        "marks": [[x, label] for x, label in chart.marks[:_MOST_MARKS] if math.isfinite(x)],
    }


def _are_figures(cells: list[str]) -> bool:
    has_digits = any(character.isdigit() for cell in cells for character in cell)
    return has_digits and all(_FIGURE.fullmatch(cell) for cell in cells)


def _series(series: Series) -> dict[str, Any]:
    """A long one keeps the lowest and the highest point of each stretch, so no spike is lost."""
    points = sorted(p for p in zip(series.x, series.y, strict=False) if math.isfinite(p[0]))
    if len(points) > _MOST_POINTS:
        size = math.ceil(2 * len(points) / _MOST_POINTS)
        stretches = (points[start : start + size] for start in range(0, len(points), size))
        points = [p for s in stretches for p in sorted({min(s, key=_height), max(s, key=_height)})]
    return {
        "name": series.name,
        "x": [number(x, 12) for x, _ in points],
        "y": [number(y, 6) for _, y in points],
        "isLimit": series.is_limit,
    }


def _height(point: tuple[float, float]) -> float:
    return math.inf if math.isnan(point[1]) else point[1]

"""Read text files of rows and columns as people save them."""

from __future__ import annotations

import csv
import io

from parity.errors import UsageError

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def rows_of(text: str, separator: str, path: object) -> list[Row]:
    """Those that are not empty, with their cells trimmed."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    return [(line, cells) for line, cells in rows if any(cells)]

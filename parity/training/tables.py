"""Read text files of rows and columns as people save them."""

from __future__ import annotations

import csv
import io
import os
from pathlib import Path

from parity.errors import UsageError

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read_text(path: str | os.PathLike[str], what: str, megabytes: int) -> str:
    try:
        if Path(path).stat().st_size > megabytes << 20:
            raise UsageError(f"{path} is over {megabytes} MB, which is the most for a {what}.")
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.")
    return text


def rows_of(text: str, separator: str, path: object) -> list[Row]:
    """Those that are not empty, with their cells trimmed."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    return [(line, cells) for line, cells in rows if any(cells)]

"""Read a corpus of English sentences with their Chinese translations."""

import os
import re
import unicodedata
from collections import Counter

from parity.errors import UsageError
from parity.files import read_text
from parity.training.tables import rows_of

Pair = tuple[str, str]

_MEGABYTES = 200
_CHINESE = re.compile("[\u3400-\u9fff]")
_ENGLISH = re.compile("[A-Za-z]")
_BROKEN_CELL = re.compile(r'(?<![^\t\n])("[^"\t\n]*)\n([^"\t\n]*")(?![^\t\n])')
"""A spreadsheet's quoted cell with a line break in it."""
_HEADINGS = re.compile(r"(english|eng?|source|src|英[文语])\W*", re.IGNORECASE)


def read_corpus(path: str | os.PathLike[str]) -> tuple[list[Pair], int]:
    """Its pairs, and how many rows hold none. The languages may come in any columns."""
    rows = _rows(read_text(path, "corpus", _MEGABYTES), path)
    votes = Counter(
        place for row in rows for place, cell in enumerate(row) if _CHINESE.search(cell)
    )
    if not votes:
        raise UsageError(f"{path} holds no Chinese. Each line needs English, a tab, and Chinese.")
    chinese = votes.most_common(1)[0][0]
    english = _english_column(rows, chinese)
    if english is None:
        raise UsageError(f"{path} has no column of English. Put a tab between the two languages.")
    whole = (row for row in rows if len(row) > max(english, chinese))
    found = [(_plain(row[english]), _plain(row[chinese])) for row in whole]
    pairs = [pair for pair in found if pair[0] and _CHINESE.search(pair[1])]
    pairs = pairs[1:] if pairs and _HEADINGS.fullmatch(pairs[0][0]) else pairs
    return list(dict.fromkeys(pairs)), len(rows) - len(pairs)


def _plain(sentence: str) -> str:
    return " ".join(unicodedata.normalize("NFC", sentence).split())


def _rows(text: str, path: object) -> list[list[str]]:
    lines = [line for line in _BROKEN_CELL.sub(r"\1 \2", text).split("\n") if line.strip()]
    separator = next((s for s in "\t;|" if 2 * sum(s in line for line in lines) > len(lines)), ",")
    if separator != "\t":
        return [cells for _, cells in rows_of(text, separator, path)]
    rows = ([_unquoted(cell.strip()) for cell in line.split("\t")] for line in lines)
    return list(filter(any, rows))


def _unquoted(cell: str) -> str:
    """A spreadsheet quotes a cell and doubles the quotes in it. Other files do neither."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _english_column(rows: list[list[str]], chinese: int) -> int | None:
    """The first of varied words, which rules out numbers and language codes."""
    for place in range(max(map(len, rows))):
        cells = [row[place] for row in rows if len(row) > place and _ENGLISH.search(row[place])]
        wordings = {re.sub(r"\d+", "", cell) for cell in cells}
        if place != chinese and 2 * len(cells) > len(rows) and 10 * len(wordings) > len(cells):
            return place
    return None

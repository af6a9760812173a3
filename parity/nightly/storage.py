"""Baselines, the last night and the history, as versioned JSON with one line for each layer."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from parity.files import write_text
from parity.report.documents import read_document
from parity.report.storage import record_in, to_plain

VERSION = 1
NIGHT_FILE = "night.json"

_MOST_MEGABYTES = 64
# A string holds no line break, so this matches only a list or object of bare values.
_FIGURES = re.compile(r'[\[{]\n(?: +(?:"\w+": )?[-+.\w]+,?\n)+ *[\]}]')


def text_of(record: Any) -> str:
    document = {"format": _format(type(record)), "version": VERSION, **to_plain(record)}
    text = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False)
    return _FIGURES.sub(lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def save(path: Path, record: Any, what: str) -> None:
    write_text(path, text_of(record), what)


def load[Record](path: Path, kind: type[Record], what: str, remedy: str) -> Record:
    document = read_document(path, _format(kind), VERSION, what, remedy, _MOST_MEGABYTES)
    return record_in(path, kind, document, remedy)


def _format(kind: type) -> str:
    return f"parity-{kind.__name__.lower()}"

"""Baselines, the last night and the history, as versioned JSON with one line for each layer."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from parity.errors import UsageError
from parity.files import write_text
from parity.report.storage import from_plain, to_plain

VERSION = 1
NIGHT_FILE = "night.json"

_Record = TypeVar("_Record")
_MOST_MEGABYTES = 64
# A string holds no line break, so this matches only a list or object of bare values.
_FIGURES = re.compile(r'[\[{]\n(?: +(?:"\w+": )?[-+.\w]+,?\n)+ *[\]}]')


def text_of(record: Any) -> str:
    document = {"format": _format(type(record)), "version": VERSION, **to_plain(record)}
    text = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False)
    return _FIGURES.sub(lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def save(path: Path, record: Any, what: str) -> None:
    write_text(path, text_of(record), what)


def load(path: Path, kind: type[_Record], what: str, remedy: str) -> _Record:
    try:
        if path.stat().st_size > _MOST_MEGABYTES << 20:
            raise UsageError(f"{path} is over {_MOST_MEGABYTES} MB, so it is not {what}. {remedy}")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {what} in {path}: {error.strerror}. {remedy}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not whole JSON ({error}). {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != _format(kind):
        raise UsageError(f"{path} is not {what}: its format is not {_format(kind)!r}. {remedy}")
    if document.get("version") != VERSION:
        raise UsageError(
            f"{path} has format version {document.get('version')!r}, and this parity reads version "
            f"{VERSION}. Upgrade parity."
        )
    try:
        return from_plain(kind, document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:]))
        raise UsageError(f"{path} is damaged at {place}: {first['msg']}. {remedy}") from None


def _format(kind: type) -> str:
    return f"parity-{kind.__name__.lower()}"

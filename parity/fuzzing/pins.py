"""Pinned cases: one small file each, which every later run begins with."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from parity.errors import UsageError
from parity.files import write_text
from parity.fuzzing.space import Values, key_of
from parity.report.documents import read_document

if TYPE_CHECKING:
    from parity.harness.port import Port

FORMAT = "parity-counterexample"
VERSION = 1
FOLDER = Path("fixtures", "counterexamples")


@dataclass(frozen=True)
class Pin:
    port: str
    values: Values
    source: str


def folder_of(port: Port, root: Path) -> Path:
    return root / ((port.fuzz and port.fuzz.pins) or FOLDER)


def pins_in(folder: Path, port: str) -> list[Pin]:
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give the folder that holds the pinned cases.")
    return [pin for pin in map(read_pin, sorted(folder.glob("*.json"))) if pin.port == port]


def read_pin(path: Path) -> Pin:
    remedy = "Correct it, or move it away."
    document = read_document(path, FORMAT, VERSION, "a pinned case", remedy, megabytes=1)
    if not isinstance(document.get("port"), str) or not isinstance(document.get("values"), dict):
        raise UsageError(f"{path} needs a port's name as port, and an object as values. Add them.")
    return Pin(document["port"], document["values"], str(path))


def replayed(text: str, port: str) -> Pin:
    """From the JSON in a replay command, or from a pinned case's file."""
    if not text.lstrip().startswith("{"):
        return read_pin(Path(text))
    try:
        return Pin(port, json.loads(text), "--replay")
    except ValueError as error:
        raise UsageError(f"--replay is not valid JSON: {error}. Correct it.") from None


def write_pin(folder: Path, port: str, values: Values, note: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", port).strip("-")[:60]
    path = folder / f"{stem}-{hashlib.sha256(key_of([port, values]).encode()).hexdigest()[:8]}.json"
    document = {"format": FORMAT, "version": VERSION, "port": port, "note": note, "values": values}
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n", "the pinned case")
    return path

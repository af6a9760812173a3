"""Results as versioned JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from parity.errors import UsageError
from parity.files import write_text
from parity.result import Result

FORMAT = "parity-results"
VERSION = 3
"""Each version only adds fields that have defaults, so the earlier ones read as they are."""


@dataclass(frozen=True)
class NotRun:
    """A case that ended in an error and so has no result."""

    name: str
    message: str


@cache
def _codec() -> TypeAdapter[list[Result]]:
    return TypeAdapter(list[Result], config=ConfigDict(ser_json_inf_nan="strings"))


def to_plain(result: Result) -> dict[str, Any]:
    """The result as strict JSON's values: NaN and the infinities become strings."""
    return {"passed": result.passed, **json.loads(_codec().dump_json([result]))[0]}


def from_plain(plain: Any) -> list[Result]:
    return _codec().validate_python(plain)


def save_results(
    path: str | os.PathLike[str], results: Sequence[Result], not_run: Sequence[NotRun] = ()
) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "passed": not not_run and all(result.passed for result in results),
        "not_run": [vars(case) for case in not_run],
        "results": [to_plain(result) for result in results],
    }
    write_text(path, json.dumps(document, allow_nan=False), "the results")


def load_results(path: str | os.PathLike[str]) -> list[Result]:
    """Read the results that a run or `Result.save_json` wrote."""
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the results in {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not whole JSON ({error}). Run the comparison again.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f"{path} is not a file of parity results.")
    if document.get("version") not in range(1, VERSION + 1):
        raise UsageError(
            f"{path} has format version {document.get('version')}, and this parity reads up to "
            f"version {VERSION}. Upgrade parity."
        )
    try:
        return from_plain(document.get("results"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is damaged at results.{place}: {first['msg']}.") from None

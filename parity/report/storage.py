"""Results as versioned JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from parity.details import with_details
from parity.errors import UsageError
from parity.files import write_text
from parity.report.documents import read_document
from parity.report.run import Run
from parity.result import Result

FORMAT = "parity-results"
VERSION = 4
"""Each version only adds fields that have defaults, so the earlier ones read as they are."""


@cache
def _codec(kind: Any) -> TypeAdapter[list[Any]]:
    return TypeAdapter(list[kind], config=ConfigDict(ser_json_inf_nan="strings"))


def to_plain(record: Any) -> dict[str, Any]:
    """A record as strict JSON's values: NaN and the infinities become strings."""
    kind: Any = type(record)
    if isinstance(record, Run):
        record = replace(record, results=list(map(with_details, record.results)))
    elif isinstance(record, Result):
        record = with_details(record)
    plain: dict[str, Any] = json.loads(_codec(kind).dump_json([record]))[0]
    return {"passed": record.passed, **plain} if isinstance(record, Result | Run) else plain


def from_plain[Record](kind: type[Record], plain: Any) -> Record:
    record: Record = _codec(kind).validate_python([plain])[0]  # type: ignore[arg-type]
    return record


def save_run(path: str | os.PathLike[str], run: Run) -> None:
    document = {"format": FORMAT, "version": VERSION, **to_plain(run)}
    for plain, result in zip(document["results"], run.results, strict=True):
        plain["passed"] = result.passed
    write_text(path, json.dumps(document, allow_nan=False), "the results")


def save_results(path: str | os.PathLike[str], results: Sequence[Result]) -> None:
    save_run(path, Run(list(results)))


def load_results(path: str | os.PathLike[str]) -> list[Result]:
    """Read the results that a run or `Result.save_json` wrote."""
    return load_run(path).results


def load_run(path: str | os.PathLike[str]) -> Run:
    what, remedy = "a file of parity results", "Name another file, or run the comparison again."
    document = read_document(path, FORMAT, VERSION, what, remedy)
    return record_in(path, Run, {"results": None, **document}, remedy)


def record_in[Record](
    path: str | os.PathLike[str], kind: type[Record], document: Any, remedy: str
) -> Record:
    """The record in a document that was read from that file."""
    try:
        return from_plain(kind, document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:]))
        raise UsageError(f"{path} is damaged at {place}: {first['msg']}. {remedy}") from None

"""Read a run's losses from CSV, JSON Lines, ``trainer_state.json`` or MindSpore's printed log."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from parity.errors import UsageError, suggest
from parity.files import json_slip, read_text
from parity.memory import collector_paused
from parity.training.curves import Curve
from parity.training.tables import rows_of

Record = tuple[str, dict[str, Any]]
"""Its place in the file, and its values by column."""

_MEGABYTES = 200
_TRAIN, _CHECK = "(train|training|tr)", "(eval|evaluation|val|valid|validation|dev)"
_COLUMNS = {
    "loss": ("loss", f"{_TRAIN}_?loss(_step)?", f"loss_{_TRAIN}", "lm_loss", "value"),
    "validation": (f"{_CHECK}_?loss(_epoch)?", f"loss_{_CHECK}"),
    "step": ("(train_|trainer_)?global_?steps?", "steps?", "iter(ation)?s?", "batch|cur_step_num"),
    "epoch": ("(train_)?epochs?",),
    "rate": ("(train_)?(lr|learning_?rate)",),
    "split": ("split|phase|mode|stage",),
}
_PRINTED = re.compile(
    r"epoch[\s:=\[]*(?P<epoch>\d+(\.\d+)?)\b[\W\d]*?step[\s:=\[]*(?P<step>\d+)\b[\W\d]*?"
    r"loss(\s+is|\s*[:=])\s*(?P<loss>[^\s,;|]+)",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TAGS = ("tag", "key", "metric", "metric_name", "name")
_GROUPED = r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"
_PLAIN = re.compile(r"-?\d+\.\d+(e-?\d+)?")
_EVALUATING = re.compile(f"{_CHECK}|test", re.IGNORECASE)
_BLANK = (None, "", "-", "none", "null", "n/a", "na")


@dataclass
class Log:
    curve: Curve = field(default_factory=Curve)
    epoch: int | None = None
    """The last step of the first epoch, if it tells."""
    decimals: int = 0
    """The most that any of its losses is written with."""
    blanks: set[int] = field(default_factory=set)
    """Steps with an empty loss in a log that had one at every step: some writers spell NaN so."""
    notes: list[str] = field(default_factory=list)


@collector_paused()
def read_log(path: str | os.PathLike[str], column: str | None = None) -> Log:
    if not (text := _COLOUR.sub("", read_text(path, "loss log", _MEGABYTES))).strip():
        raise UsageError(f"{path} is empty. Check that the run logged its losses there.")
    records = _by_tag(list(_records(text, path, column)))
    names = list({name: None for _, record in records for name in record})
    roles = {role: _find(names, patterns) for role, patterns in _COLUMNS.items()}
    roles["loss"] = _plain(column) if column else roles["loss"]
    if roles["loss"] not in names:
        found = (
            f"Its columns are {', '.join(names[:12])}."
            if names
            else "It has no header, or no row below it."
        )
        raise UsageError(
            f"{path} has no column {column or 'loss'!r}.{suggest(column or 'loss', names)} {found} "
            "Name the column of the loss with --column or column=."
        )
    marks = {
        role: _thousands(role, [str(record.get(name or "")) for _, record in records])
        for role, name in roles.items()
        if name or role == "validation"
    }
    named = [(role, name) for role, name in roles.items() if name]
    log, epochs = Log(), dict[int, float]()
    step = before = repeats = 0
    last_epoch = None
    for place, record in records:
        given = {role: record.get(name) for role, name in named}
        if "split" in given and _EVALUATING.fullmatch(str(given.pop("split"))):
            given["validation"], given["loss"] = given["loss"], None
        row = {
            role: _number(value, marks[role], f"{path}, {place}: {roles[role]}")
            for role, value in given.items()
            if (value.lower() if isinstance(value, str) else value) not in _BLANK
        }
        if "step" in row:
            if not float(row["step"]).is_integer():
                raise UsageError(f"{path}, {place}: the step {row['step']} is no whole number.")
            is_new_epoch = last_epoch is not None and row.get("epoch", last_epoch) > last_epoch
            if "loss" in row and is_new_epoch and before + row["step"] <= step:
                before = step + (0 in log.curve.losses)  # it counts its steps anew in each epoch
            step = before + int(row["step"])
        elif "loss" in row and roles["step"]:
            continue  # a row of totals
        else:
            step += "loss" in row
        if "loss" in row:
            repeats += step in log.curve.losses
            log.curve.losses[step] = row["loss"]
            if round(row["loss"], log.decimals) != row["loss"]:
                log.decimals = max(log.decimals, _decimals(row["loss"]))
            if "epoch" in row:
                last_epoch = epochs[step] = row["epoch"]
        elif roles["loss"] in record and "validation" not in row:
            log.blanks.add(step)
        for role, values in (("validation", log.curve.validation), ("rate", log.curve.rates)):
            if role in row:
                values[step] = row[role]
    if not log.curve.losses:
        raise UsageError(f"{path} holds no loss. Check that the run logged some.")
    log.blanks -= log.curve.losses.keys()
    if min(log.blanks, default=0) < sorted(log.curve.losses)[:2][-1]:
        log.blanks.clear()
    if repeats:
        log.notes.append(f"{path} has {repeats} steps twice, as after a restart. The later count.")
    if epochs:
        is_count = all(float(epoch).is_integer() for epoch in epochs.values())
        end = min(epochs.values()) if is_count else 1
        log.epoch = max((s for s, epoch in epochs.items() if epoch <= end), default=min(epochs))
    return log


def _plain(name: object) -> str:
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def _find(names: list[str], patterns: tuple[str, ...]) -> str | None:
    return next((name for words in patterns for name in names if re.fullmatch(words, name)), None)


def _records(text: str, path: object, column: str | None) -> Iterator[Record]:
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if printed := [(n, found.groupdict()) for n, line in lines if (found := _PRINTED.search(line))]:
        yield from ((f"line {number}", record) for number, record in printed)
    elif lines and (
        lines[0][1] == "[" or any(line.startswith(("{", "[{")) for _, line in lines[:5])
    ):
        for place, record in _json_records(text, lines, path):
            yield place, dict(_flat(record))
    else:
        yield from _csv_records(text, path, column)


def _json_records(text: str, lines: list[tuple[int, str]], path: object) -> Iterator[Record]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and any(line == "{" for _, line in lines[:5]):
            raise UsageError(f"{path} is not valid JSON: {json_slip(error)}") from None
        for number, line in lines:
            try:
                if line.startswith("{"):
                    yield f"line {number}", json.loads(line.removesuffix(","))
            except (ValueError, RecursionError):
                is_unfinished = number == lines[-1][0] > 1 and not line.endswith("}")
                if not is_unfinished:  # as the last line of a live run may be
                    raise UsageError(
                        f"{path}, line {number} is not JSON: {line:.60}. {_remedy(line)}"
                    ) from None
    else:
        records = whole.get("log_history", [whole]) if isinstance(whole, dict) else whole
        entries = enumerate(records if isinstance(records, list) else (), 1)
        yield from ((f"entry {n}", record) for n, record in entries if isinstance(record, dict))


def _remedy(line: str) -> str:
    if line.startswith("{'"):
        return "If transformers printed it, give the run's trainer_state.json, which has the steps."
    return "Correct or remove that line."


def _by_tag(records: list[Record]) -> list[Record]:
    """TensorBoard and MLflow export one column of values, and another that says what each is."""
    valued = [record for _, record in records if "value" in record]
    if tag := next((tag for tag in _TAGS if len({str(r.get(tag)) for r in valued}) > 1), None):
        for record in valued:
            record[_plain(record.get(tag))] = record.pop("value")
    return records


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            is_split = re.fullmatch(f"{_TRAIN}|{_CHECK}", name.lower())
            yield from _flat(value, f"{name}_" if is_split else prefix)
        else:
            yield _plain(prefix + name), value


def _csv_records(text: str, path: object, column: str | None) -> Iterator[Record]:
    """The header is the first row that names the loss, under the separator that makes it widest."""
    patterns = (re.escape(_plain(column)), "value") if column else _COLUMNS["loss"]
    top = "\n".join(text.split("\n", 50)[:50])
    headers = [
        (len(cells), -line, separator)
        for separator in ",;\t| "
        for line, cells in rows_of(top, separator, path)
        if _find(list(map(_plain, cells)), patterns)
    ]
    _, start, separator = max([h for h in headers if h[2] != " "] or headers, default=(0, 0, ","))
    rows = [row for row in rows_of(text, separator, path) if row[0] >= -start]
    if not headers:
        yield from ((f"line {line}", dict.fromkeys(map(_plain, cells))) for line, cells in rows[:1])
        return
    (_, header), *rows = rows
    names = list(map(_plain, header))
    for name in (n for n, count in Counter(names).items() if count > 1 and _find([n], patterns)):
        raise UsageError(f"{path} has two columns named {name}. Remove one.")
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise UsageError(
                f"{path}, line {line} has {len(cells)} cells under {len(names)} headings. If its "
                "numbers have decimal commas, separate them with semicolons."
            )
        if cells != header and not cells[0].startswith("#"):
            yield f"line {line}", dict(zip(names, cells, strict=False))


def _thousands(role: str, texts: list[str]) -> str | None:
    """The marks that group digits in a column. None if its commas could be either kind."""
    if role == "step":
        return "," if all(re.search(r"\.0+$|^None$|^$", text) for text in texts) else ".,"
    commas = [text for text in texts if "," in text and "(" not in text]
    if any(not re.fullmatch(_GROUPED, text) for text in commas):
        return "."
    return "," if not commas or any("." in text for text in texts) else None


def _number(value: Any, thousands: str | None, place: str) -> float:
    text = str(value).replace("\N{MINUS SIGN}", "-")
    if text.isdecimal() or (thousands == "," and _PLAIN.fullmatch(text)):
        return float(text)
    text = re.sub(r"(?<=\d)[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}](?=\d{3})", "", text)
    if found := re.fullmatch(r"(?:tensor\(|\[)([^,)\]]+)(?:,.*\)|\)|\])", text):
        text = found[1]
    if thousands is None and "," in text:
        raise UsageError(
            f"{place} is {text}, which may be thousands or a decimal. Write it with no comma."
        )
    for mark in thousands or "":
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d+)?", text):
            text = text.replace(mark, "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise UsageError(
            f"{place} is {value!r:.40}, not a number. Correct or remove that row."
        ) from None


def _decimals(number: float) -> int:
    return next((d for d in range(9) if not math.isfinite(number) or round(number, d) == number), 9)

"""Read the small files that users edit, and write files so that nobody sees half of one."""

import json
import os
import re
import tomllib
import unicodedata
import uuid
from pathlib import Path
from typing import Any

from parity.errors import UsageError

_SLIPS = {
    r"^\s*```": "Remove the code fence.",
    r"^\s*(//|/\*)": "Remove the comment.",
    r"[=:]\s*(True|False|None|TRUE|FALSE)\b": "Write true and false in lower case, and no None.",
    r'"[^"]*\\[^"\\]': "Write a backslash twice.",
}


def read_bytes(path: str | os.PathLike[str], what: str, megabytes: int) -> bytes:
    try:
        if Path(path).stat().st_size > megabytes << 20:
            raise UsageError(
                f"{path} is over {megabytes} MB, which is too much for the {what}. Check the path."
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} in {path}: {error.strerror}. Check the path."
        ) from None


def read_text(path: str | os.PathLike[str], what: str, megabytes: int) -> str:
    """With a plain newline for every kind of line end."""
    try:
        text = read_bytes(path, what, megabytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(
            f"{path} is not UTF-8 text. Save it as UTF-8: in PowerShell, write it with Out-File "
            "-Encoding utf8 and not with >."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: str | os.PathLike[str], what: str, megabytes: int = 1) -> dict[str, Any]:
    text = read_text(path, what, megabytes)
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+), column (\d+)", str(error))
        line, column = map(int, place.groups()) if place else (text.rstrip().count("\n") + 1, 1)
        raise UsageError(
            f"{path} is not valid TOML: {error}{_slip_at(text, line, column)}"
        ) from None
    return document


def json_slip(error: json.JSONDecodeError) -> str:
    """What is wrong, where, and what to do about it."""
    place = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return place + _slip_at(error.doc, error.lineno, error.colno)


def _slip_at(text: str, line: int, column: int) -> str:
    """The end of a parser's complaint: the words at that place, and what to do about them."""
    words = text.split("\n")[line - 1]
    near = words[max(0, column - 40) : column + 20].strip()
    bare = re.sub(r'"[^"]*"|#.*', "", words)
    remedies = [
        *(
            f"Retype its {unicodedata.name(sign, repr(sign)).lower()} in plain ASCII."
            for sign in bare
            if not sign.isascii()
        ),
        *(remedy for signs, remedy in _SLIPS.items() if re.search(signs, words)),
    ]
    before = "\n".join([*text.split("\n")[: line - 1], words[: column - 1]]).rstrip()
    if before.endswith(",") and words[column - 1 : column] in ("}", "]"):
        remedies.append("Remove the comma before it.")
    remedies.append("Correct it there, or fetch the file again if it was cut short.")
    return f"{f', near {near!r}' if near else ''}. {remedies[0]}"


def write_text(path: str | os.PathLike[str], text: str, what: str) -> None:
    """Replace the file in one step. ``what`` names its content in an error."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, "utf-8")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {what} to {target}: {error.strerror}. Choose another place."
        ) from error

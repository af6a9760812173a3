"""Read the small files that users edit, and write files so that nobody sees half of one."""

import os
import sys
import uuid
from pathlib import Path
from typing import Any

from parity.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: str | os.PathLike[str], what: str, megabytes: int = 1) -> dict[str, Any]:
    try:
        if Path(path).stat().st_size > megabytes << 20:
            raise UsageError(
                f"{path} is over {megabytes} MB, so it is no file of {what}. Check the path."
            )
        document: dict[str, Any] = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the {what} in {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML saved as UTF-8: {error}") from None
    return document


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

"""Write files so that nobody ever sees half of one."""

import os
import uuid
from pathlib import Path

from parity.errors import UsageError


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

"""Read a JSON file that names its format and version."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from parity.errors import UsageError


def read_document(
    path: str | os.PathLike[str],
    form: str,
    newest: int,
    what: str,
    remedy: str,
    megabytes: float = math.inf,
) -> dict[str, Any]:
    """``what`` names such a file in an error, as in "a baseline"."""
    try:
        if Path(path).stat().st_size > megabytes * 2**20:
            raise UsageError(f"{path} is over {megabytes} MB, so it is not {what}. {remedy}")
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}, {what}: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not whole JSON ({error}). {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != form:
        raise UsageError(f"{path} is not {what}: its format is not {form!r}. {remedy}")
    if document.get("version") not in range(1, newest + 1):
        raise UsageError(
            f"{path} has format version {document.get('version')!r}, and this parity reads up to "
            f"version {newest}. Upgrade parity."
        )
    return document

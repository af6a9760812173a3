"""The errors that parity raises when it cannot compare. A port that merely differs raises none."""

import re
import traceback
from collections.abc import Iterable
from difflib import get_close_matches

_LIBRARIES = ("contextlib", "importlib", "mindspore", "numpy", "parity", "torch")


class ParityError(Exception):
    """Base of every error that parity raises."""


class UsageError(ParityError):
    """An argument, input, limit or declaration is wrong."""


class ConfigError(UsageError):
    """A config cannot be read, or asks for what the port does not do."""


class DeviceError(ParityError):
    """The requested device is absent or cannot be selected."""


class CheckpointError(ParityError):
    """Weights cannot be fetched or do not fit the port."""


class ModelError(ParityError):
    """The reference or the port raised. The original exception is the ``__cause__``."""

    def __init__(self, message: str, side: str = "", path: str | None = None) -> None:
        super().__init__(message)
        self.side = side
        self.path = path


class WeightWarning(UserWarning):
    """The port was loaded, but the two sides do not hold the same weights or do the same."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing."""
    near = get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def origin(error: BaseException) -> str:
    """A sentence with the last line of the user's code on the way to the error, or nothing."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"It came from {frame.f_code.co_filename}:{line}. "
    return ""


def summarise(error: BaseException) -> str:
    """An exception's type and first paragraph, without the C++ stack that MindSpore appends."""
    paragraph = (
        re.sub(r"^(-+\n.*\n-+\n)", "", str(error).strip()).split("\n\n")[0].split("\n-----")[0]
    )
    return f"{type(error).__name__}: {' '.join(paragraph.split())[:500]}"

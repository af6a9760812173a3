"""The errors that parity raises when it cannot compare. A port that merely differs raises none."""

import re
import sys
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from parity.emulation import ledger

_LIBRARIES = ("contextlib", "importlib", "mindspore", "numpy", "parity", "torch")
_HELPERS = {"huggingface_hub", "transformers", *sys.stdlib_module_names}
"""An error is placed in these only if no code of the user's led there."""
_NO_KERNEL = re.compile(
    r"The kernel (\w+) unregistered"
    r"|Create kernelmod for op (\w+) failed"
    r"|Select \w+ (?:operator|op) ?\[([\w/-]+)\] fail"
    r"|Not found op (\w+) on device"
    r"|For (\w+), inputs shape cannot be broadcast on CPU"
    r"|Unsupported op \[(\w+)\]"
    r"|Can ?not select a valid kernel info for \[([\w/-]+)\]"
    r"|(?:with an adapter|types for the current operator are).*?node is \S*?(\w+)-op\d"
    r"|(aclnn\w+) (?:or \w+ )?not in "
    r"|(aclnn\w+)GetWorkspaceSize call failed(?s:.*?)should be in dtype support list"
    r"|(\w+)'? (?:only supports Ascend|is only supported on Ascend|method support Ascend only)"
    r"|'(\w+)' is not supported on this device",
    re.IGNORECASE,
)
NO_MINDSPORE = (
    "MindSpore is not installed, and version 2.10 has no build for a Python after 3.12. This is "
    f"Python {sys.version_info.major}.{sys.version_info.minor}. Install parity with its "
    "dependencies in an environment of Python 3.12. Without MindSpore, `parity.record`, "
    "`parity attention`, `parity losses` and `parity report` still work."
)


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


class StorageError(ParityError):
    """A recording cannot be written or used, or activations cannot be spilled."""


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


def lacking_kernel(error: BaseException) -> str | None:
    """The kernel's name, if MindSpore says that the device has none for these arguments."""
    if isinstance(error, ParityError):
        return None
    if match := _NO_KERNEL.search(str(error)):
        return next(group for group in match.groups() if group)
    if str(error).startswith("Not implement exception"):  # of an operator made of others
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return str(getattr(frames[-1].f_locals.get("self"), "name", frames[-1].f_code.co_name))
    return None


def require_mindspore() -> None:
    if not find_spec("mindspore"):
        raise UsageError(NO_MINDSPORE)


def lacks_mindspore(error: BaseException) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name == "mindspore"


def is_library(module: str) -> bool:
    """Whether the module of this name is none of the user's."""
    return (package := module.partition(".")[0]) in _LIBRARIES or package in _HELPERS


def origin(error: BaseException) -> str:
    """A sentence with the last line of the user's code on the way to the error, or nothing.

    Where a kernel is missing, another says what can be done about that.
    """
    places = [
        (not is_library(module), depth, f"{frame.f_code.co_filename}:{line}")
        for depth, (frame, line) in enumerate(traceback.walk_tb(error.__traceback__))
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] not in _LIBRARIES
    ]
    return (f"It came from {max(places)[2]}. " if places else "") + _remedy(error)


def _remedy(error: BaseException) -> str:
    if lacks_mindspore(error):
        return f"{NO_MINDSPORE}\n"
    if not (kernel := lacking_kernel(error)):
        return ""
    if ledger.is_emulating():
        return (
            f"The device has no kernel for {kernel}, and it was launched where emulation does not "
            "reach: in a compiled graph, another thread or MindSpore's own backward pass. If the "
            "port is compiled, run it in PyNative, with MS_JIT=0.\n"
        )
    return (
        f"The device has no kernel for {kernel}. To fill it in, pass --emulate, or build and run "
        "the port inside `with parity.emulate_missing_kernels():`.\n"
    )


def summarise(error: BaseException) -> str:
    """An exception's type and first paragraph, without the C++ stack that MindSpore appends."""
    paragraph = (
        re.sub(r"^(-+\n.*\n-+\n)", "", str(error).strip()).split("\n\n")[0].split("\n-----")[0]
    )
    return f"{type(error).__name__}: {' '.join(paragraph.split())[:500]}"

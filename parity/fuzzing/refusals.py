"""Tell a port that declines a case from one that breaks on it."""

from __future__ import annotations

import dis
import traceback
from typing import Any

from parity.errors import ConfigError, ModelError
from parity.fuzzing.space import Values

_DECLINING = (NotImplementedError, ValueError, AssertionError)
_LIBRARIES = ("mindspore", "numpy", "parity")


def is_refusal(error: BaseException, changed: Values) -> bool:
    """Its own code raises on purpose, or building it fails over a name, as of an activation."""
    if isinstance(error, ModelError) and error.__cause__:
        error, changed = error.__cause__, {}
    if isinstance(error, ConfigError):
        return True
    if isinstance(error, (*_DECLINING, KeyError, AttributeError)) and any(
        word in str(error) for word in _words(changed)
    ):
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not trace or not isinstance(error, _DECLINING):
        return False
    frame, _ = list(traceback.walk_tb(trace))[-1]
    is_own = frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    return is_own and dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def _words(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [word for member in value.values() for word in _words(member)]
    return [value] if isinstance(value, str) and len(value) > 2 else []

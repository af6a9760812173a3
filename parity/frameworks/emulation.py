"""Launch each operator, and compute it with torch if the device turns out to have no kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np

from parity import trees
from parity.emulation import ledger
from parity.errors import DeviceError, lacking_kernel
from parity.frameworks import emulation_bridge, emulation_meanings
from parity.frameworks.emulation_bridge import EXECUTOR
from parity.frameworks.kernels import Interception, Kernel

_HALVES = (ms.float16, ms.bfloat16)
_OF_DTYPE = ("data type", "dtype support list")
_TRUNCATING = 1
_REDUCTIONS = ("Any", "LinalgVectorNorm", "MeanExt", "ReduceAll", "SumExt")
_APPROXIMATED: dict[str, Callable[[Any], Any]] = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh}
_ROUNDING, _TINY = 5e-7, 1e-30


@contextmanager
def filling_in() -> Iterator[None]:
    """Whatever else listens to operators inside the block hears the emulated ones as any other."""
    if not hasattr(ms, "MsDispatchMode"):
        raise DeviceError(f"Emulation needs MindSpore 2.10 or later, not {ms.__version__}.")
    # With the pipeline, an operator that takes no tensor is launched where no mode hears it.
    was_off = EXECUTOR.disable_frontend_and_bprop_pipeline()
    try:
        with Interception(_run).on():
            yield
    finally:
        if not was_off:
            EXECUTOR.enable_frontend_and_bprop_pipeline()


def computed(kernel: Kernel, arguments: list[Any]) -> Any:
    """The operator's result on these arguments, from torch."""
    meaning = emulation_meanings.meaning_of(kernel.name, arguments, kernel.attributes)
    return emulation_bridge.compute(kernel.name, meaning, arguments)


def _run(kernel: Kernel) -> Any:
    name, arguments = kernel.name, kernel.arguments
    if not _gets_wrong(name, arguments):
        lacks_dtype = False
        try:
            result = kernel.launch(arguments)
            EXECUTOR.sync()
            if not _is_inexact(name, arguments, result):
                return result
        except (RuntimeError, TypeError, ValueError) as error:
            if not lacking_kernel(error):
                raise
            dtypes = {t.dtype for _, t in trees.leaves(arguments, ms.Tensor) if _is_float(t)}
            lacks_dtype = any(words in str(error).lower() for words in _OF_DTYPE)
            if lacks_dtype and len(dtypes) > 1:  # no device would take this mixture
                raise
        if lacks_dtype and dtypes & {*_HALVES} and emulation_meanings.keeps_dtype(name):
            (half,) = dtypes
            wide = _run(replace(kernel, arguments=_cast(arguments, half, ms.float32)))
            ledger.note(name)
            return _cast(wide, ms.float32, half)
    result = computed(kernel, arguments)
    ledger.note(name)
    return result


def _gets_wrong(name: str, arguments: Any) -> bool:
    """Where the CPU has a kernel, but not one that does all that Ascend's does."""
    if name == "SoftplusExt":  # it has no backward kernel
        return emulation_bridge.is_recording() and _on_cpu()
    if name == "DivMods" and (_is_float(arguments[0]) or isinstance(arguments[1], float)):
        return arguments[2] is not None and _on_cpu()  # it cannot round a quotient by a number
    if name.startswith("DivMod") and not _is_float(arguments[0]):  # it cannot truncate integers
        return arguments[2] == _TRUNCATING and _on_cpu()
    if name in _REDUCTIONS:  # of nothing, it gives whatever lay in memory
        return not arguments[0].size and _on_cpu()
    if name == "Round":
        return bool(arguments[1:] and arguments[1]) and _on_cpu()
    if name == "Softmax" and arguments[0].dtype == ms.float32 and _on_cpu():
        scores = arguments[0].asnumpy()  # a row of -inf would spoil the rows after it
        return bool(scores.size and scores.ndim and np.isneginf(scores.max(-1)).any())
    return False


def _is_inexact(name: str, arguments: Any, result: Any) -> bool:
    """A port makes tables and bucket numbers with these, where the error would be its fault."""
    if name not in _APPROXIMATED or result.dtype != ms.float32 or not _on_cpu():
        return False
    with np.errstate(all="ignore"):
        exact = _APPROXIMATED[name](arguments[0].asnumpy().astype(np.float64))
        return bool((np.abs(result.asnumpy() - exact) > _ROUNDING * np.abs(exact) + _TINY).any())


def _on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")


def _is_float(tensor: Any) -> bool:
    return tensor.dtype in (*_HALVES, ms.float32, ms.float64)


def _cast(tree: Any, before: Any, after: Any) -> Any:
    def cast(_: trees.Slot, leaf: Any) -> Any:
        return leaf.astype(after) if isinstance(leaf, ms.Tensor) and leaf.dtype == before else leaf

    return trees.rebuild(tree, cast)

"""Put a copy of the port in mixed precision, and try its loss scaler."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import mindspore as ms
import numpy as np
from mindspore import amp, nn
from mindspore.rewrite.symbol_tree import symbol_tree

from parity.errors import ModelError, UsageError, summarise
from parity.frameworks.mindspore_side import dtype_named
from parity.training.declaration import Level, LevelError
from parity.training.watching import plain_path


@contextmanager
def mixed(port: Any, level: Level, dtype: str, in_float32: str | None = None) -> Iterator[Any]:
    """Every level changes the network that it is given, so it gets a copy."""
    with _elsewhere():
        try:
            # What recompute() adds cannot be copied, and changes no number.
            added = (part._cells.get("_recompute_cell") for _, part in port.cells_and_names())
            cell = copy.deepcopy(port, {id(part): None for part in added if part is not None})
        except Exception as error:
            raise ModelError(
                f"The port cannot be copied, which mixed precision needs: {summarise(error)}",
                "port",
            ) from error
        try:
            cell = (
                level(cell)
                if callable(level)
                else amp.auto_mixed_precision(cell, level, dtype_named(dtype))
            )
        except Exception as error:
            raise LevelError(summarise(error), "port") from error
        if not isinstance(cell, nn.Cell):
            raise UsageError(f"A level's function must return the cell, not {cell!r:.40}.")
        for path, part in cell.cells_and_names():
            if plain_path(path) == in_float32:
                part.to_float(ms.float32)
        yield cell


@contextmanager
def _elsewhere() -> Iterator[None]:
    """O1 writes the source that it rewrites into the working folder, and imports it from there."""
    with ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="parity-"))
        misled = SimpleNamespace(**{**vars(os), "getcwd": lambda: folder})
        undo.enter_context(patch.object(symbol_tree, "os", misled))
        undo.enter_context(patch.object(sys, "path", list(sys.path)))
        yield


def scaler_settings(scaler: Any) -> dict[str, float]:
    """Of a ``LossScaler`` or a ``LossScaleManager``."""
    if isinstance(scaler, amp.LossScaleManager):
        scale = float(scaler.get_loss_scale())
    elif isinstance(scaler, amp.LossScaler):
        scale = float(scaler.scale(ms.Tensor(1.0, ms.float32)).asnumpy())
    else:
        raise UsageError(
            f"loss_scale must be a number, one of mindspore.amp's scalers, or torch's and "
            f"MindSpore's as a pair; this is {scaler!r:.40}."
        )
    if not hasattr(scaler, "scale_factor"):
        return {"scale": scale}
    factor, window = float(scaler.scale_factor), float(scaler.scale_window)
    return {
        "scale": scale,
        "growth": factor,
        "backoff": 1 / factor,
        "steps between growths": window,
    }


def round_trip(scaler: Any) -> float:
    """What becomes of 1 when it is scaled and then unscaled."""
    if not isinstance(scaler, amp.LossScaler):
        return 1.0
    return float(scaler.unscale((scaler.scale(ms.Tensor(1.0, ms.float32)),))[0].asnumpy())


def sees_overflow() -> bool:
    """Whether ``amp.all_finite`` tells gradients that overflowed from ones that did not."""
    numbers = (1.0, np.inf, np.nan)
    found = [bool(amp.all_finite((ms.Tensor([1.0, n], ms.float32),)).asnumpy()) for n in numbers]
    return found == [True, False, False]

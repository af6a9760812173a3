"""Run the port in training mode, with each dropout heard and none carried out."""

from __future__ import annotations

import math
import re
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np

from parity.frameworks.kernels import Interception, Kernel
from parity.frameworks.mindspore_side import to_numpy
from parity.training.drops import Hear, Manner

_UNIFORM = re.compile(r"(Inplace)?(Uniform(Real|Ext)?|Bernoulli\w*)|Rand(Like)?Ext|DropoutGenMask")
_NOISE = re.compile(r"(Inplace|Standard)?Normal\w*|Rand\w+|UniformInt|Multinomial\w*")
_KEEP_PROB = 11
"""Its place among the arguments of FlashAttentionScore, whose last result is the attention's."""


def dropping_nothing(hear: Hear) -> AbstractContextManager[Any]:
    return Interception(partial(_handle, hear)).on()


def _handle(hear: Hear, kernel: Kernel) -> Any:
    name, arguments = kernel.name, kernel.arguments
    if re.fullmatch(r"Dropout(\d[dD])?(Ext)?", name):
        return _dropout(hear, kernel)
    if name == "FlashAttentionScore" and (keep := arguments[_KEEP_PROB]) < 1:
        *rest, result = kernel.launch([*arguments[:_KEEP_PROB], 1.0, *arguments[_KEEP_PROB + 1 :]])
        return (*rest, _times(result, hear("attention", 1 - keep, None)))
    result = kernel.launch(arguments)
    if name in ("UniformReal", "InplaceUniform", "RandExt") and result.shape in ((), (1,)):
        return _times(_ones(result.shape, result.dtype), 0.5)  # whether to skip a layer
    if _UNIFORM.fullmatch(name) or _NOISE.fullmatch(name):
        hear("drawn" if _UNIFORM.fullmatch(name) else "noise", None, None)
    return result


def _dropout(hear: Hear, kernel: Kernel) -> Any:
    name, (given, *settings) = kernel.name, kernel.arguments
    if name == "Dropout2dExt":
        rate = settings[0] * settings[1]
    elif settings:
        rate = settings[0] if name == "DropoutExt" else 1 - settings[0]
    else:  # Dropout2D and Dropout3D keep their rates to themselves
        gain = to_numpy(kernel.launch([_ones((64, 64, *[1] * (given.ndim - 2)))])[0]).max()
        rate = 1 - 1 / gain if gain else 1.0
    is_whole = re.search(r"\d", name) and math.prod(given.shape[2:]) > 1
    manner: Manner = "channels" if is_whole else "elements"
    result = _times(given, hear(manner, float(rate), to_numpy(given)))
    return result if name == "Dropout2dExt" else (result, _ones(given.shape, given.dtype))


def _ones(shape: tuple[int, ...], dtype: Any = ms.float32) -> Any:
    return ms.Tensor(np.ones(shape, "f"), dtype)


def _times(tensor: Any, factor: float) -> Any:
    return ms.Tensor(np.asarray(to_numpy(tensor) * np.float32(factor)), tensor.dtype)

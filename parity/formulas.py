"""Activations and norms as plain formulas, in the precision of what they are given."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from parity.records import Array


def softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


def gelu_tanh(x: Array) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x: Array, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _layer_norm(x: Array, gain: Array, shift: Array, first: int, _: int, epsilon: float) -> Any:
    axes = tuple(range(first % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(x.var(axes, keepdims=True) + epsilon) * gain + shift


def _layer_norm_over(x: Array, shape: Any, gain: Array, shift: Array, epsilon: float) -> Any:
    return _layer_norm(x, gain, shift, -len(shape), 0, epsilon)


def _rms_norm(x: Array, gain: Array, epsilon: float) -> Any:
    axes = tuple(range(-gain.ndim, 0))
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * gain


def _product(a: Array, b: Array, turn_a: bool = False, turn_b: bool = False) -> Any:
    return (a.swapaxes(-1, -2) if turn_a else a) @ (b.swapaxes(-1, -2) if turn_b else b)


def axes_of(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.atleast_1d(axes).tolist()) or None


KERNELS: dict[str, Callable[..., Any]] = {
    "Tanh": np.tanh,
    "Exp": np.exp,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "SiLU": lambda x: x * special.expit(x),
    "GeLU": gelu_tanh,
    "GeluExt": lambda x, approximate=0: gelu_tanh(x) if approximate else x * special.ndtr(x),
    "Softplus": softplus,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "ReLU": lambda x: np.maximum(x, 0),
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Softmax": lambda x, axis: softmax(x, int(np.ravel(axis)[0])),
    "LogSoftmax": log_softmax,
    "LayerNorm": _layer_norm,
    "LayerNormExt": _layer_norm_over,
    "RmsNorm": _rms_norm,
    **dict.fromkeys(("MatMul", "MatMulExt", "BatchMatMul", "BatchMatMulExt"), _product),
    **dict.fromkeys(
        ("ReduceMean", "MeanExt"), lambda x, axes, keep, *_: x.mean(axes_of(axes), keepdims=keep)
    ),
    **dict.fromkeys(
        ("ReduceSum", "SumExt"), lambda x, axes, keep, *_: x.sum(axes_of(axes), keepdims=keep)
    ),
}
"""What MindSpore's kernels are documented to compute, on their own arguments."""

"""Arithmetic and activations, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from parity.formulas import gelu_tanh, softplus

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

_UNARY: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "exp2", "expm1", "log", "log2", "log10")},
    **{
        name: getattr(np, name) for name in ("log1p", "sqrt", "square", "sin", "cos", "tan", "tanh")
    },
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "round", "sign", "conj")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "real", "imag")},
    "logical_not": np.logical_not,
    "bitwise_not": np.invert,
    "neg": np.negative,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": special.erf,
    "erfc": special.erfc,
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x * special.expit(x),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "selu": lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(np, name) for name in ("maximum", "minimum", "floor_divide", "remainder")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_xor", "fmod")},
    **dict.fromkeys(("and", "iand", "bitwise_and"), np.bitwise_and),
    **dict.fromkeys(("or", "ior", "bitwise_or"), np.bitwise_or),
    "mul": np.multiply,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: function(self)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: function(self, other)


def _elu(self: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * np.where(self > 0, self, alpha * np.expm1(self * input_scale))


def _gelu(self: Any, approximate: str = "none") -> Any:
    return gelu_tanh(self) if approximate == "tanh" else self * special.ndtr(self)


def _div(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return self // other
    return np.trunc(self / other) if rounding_mode else self / other


def _clamp(self: Any, min: Any = None, max: Any = None) -> Any:
    raised = self if min is None else np.maximum(self, min)
    return raised if max is None else np.minimum(raised, max)


def _times(factor: float, array: Any) -> Any:
    return array if factor == 1 else factor * array


def _prelu(self: Any, weight: Any) -> Any:
    return np.where(self > 0, self, self * weight.reshape(-1, *[1] * (self.ndim - 2)))


def _glu(self: Any, dim: int = -1) -> Any:
    first, gate = np.split(self, 2, dim)
    return first * special.expit(gate)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), _clamp),
    "add": lambda self, other, alpha=1: self + _times(alpha, other),
    "sub": lambda self, other, alpha=1: self - _times(alpha, other),
    "rsub": lambda self, other, alpha=1: other - _times(alpha, self),
    "addcmul": lambda self, tensor1, tensor2, value=1: self + value * tensor1 * tensor2,
    "div": _div,
    "pow": lambda self, exponent: self**exponent,
    "where": lambda condition, self, other: np.where(condition, self, other),
    "masked_fill": lambda self, mask, value: np.where(mask, value, self),
    "nan_to_num": lambda self, nan, posinf, neginf: np.nan_to_num(
        self, True, nan or 0, posinf, neginf
    ),
    "polar": lambda abs, angle: abs * np.exp(1j * angle),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda self, alpha=1: _elu(self, alpha, 1, 1 / alpha),
    "glu": _glu,
    "prelu": _prelu,
    "leaky_relu": lambda self, negative_slope=0.01: np.where(self > 0, self, self * negative_slope),
    "hardtanh": lambda self, min_val=-1, max_val=1: np.clip(self, min_val, max_val),
    "softplus": lambda self, beta=1, threshold=20: np.where(
        self * beta > threshold, self, softplus(self * beta) / beta
    ),
    "threshold": lambda self, threshold, value: np.where(self > threshold, self, value),
    "hardshrink": lambda self, lambd: np.where(np.abs(self) > lambd, self, 0),
    "softshrink": lambda self, lambd: np.sign(self) * np.maximum(np.abs(self) - lambd, 0),
}

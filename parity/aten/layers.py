"""Products, norms, convolutions, pooling and losses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity.formulas import log_softmax

_EPSILON = float(np.finfo(np.float32).eps)
_NONE, _MEAN = 0, 1


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = input.reshape(-1, input.shape[-1]) @ weight.T
    return _affine(product.reshape(*input.shape[:-1], -1), None, bias)


def _matmul(self: Any, other: Any = None, mat2: Any = None) -> Any:
    """NumPy leaves its fast path for a stack of matrices that is not contiguous."""
    first, second = map(np.ascontiguousarray, (self, mat2 if other is None else other))
    return first @ second


def _affine(array: Any, weight: Any, bias: Any, trailing: int = 0) -> Any:
    """``trailing`` axes come after the channels."""
    for term, apply in ((weight, np.multiply), (bias, np.add)):
        if term is not None:
            array = apply(array, term.reshape(*term.shape, *[1] * trailing))
    return array


def _standardised(array: Any, count: int, eps: float, centred: bool = True) -> Any:
    """Over the last ``count`` axes."""
    array, axes = array.astype(np.float64), tuple(range(-count, 0))
    array = array - array.mean(axes, keepdims=True) if centred else array
    return array / np.sqrt(np.square(array).mean(axes, keepdims=True) + eps)


def _layer_norm(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    return _affine(_standardised(input, len(normalized_shape), eps), weight, bias)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any, eps: float | None) -> Any:
    eps = _EPSILON if eps is None else eps
    return _affine(_standardised(input, len(normalized_shape), eps, centred=False), weight, None)


def _group_norm(input: Any, num_groups: int, weight: Any, bias: Any, eps: float) -> Any:
    groups = _standardised(input.reshape(len(input), num_groups, -1), 1, eps)
    return _affine(groups.reshape(input.shape), weight, bias, input.ndim - 2)


def _batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Any:
    trailing = input.ndim - 2
    if training:
        array = _standardised(input.swapaxes(0, 1), trailing + 1, eps).swapaxes(0, 1)
    elif use_input_stats:
        array = _standardised(input, trailing, eps)
    else:
        centred = _affine(input, None, -running_mean, trailing)
        array = _affine(centred, 1 / np.sqrt(running_var + eps), None, trailing)
    return _affine(array, weight, bias, trailing)


def _each(given: Any, rank: int) -> list[int]:
    return [int(number) for number in np.broadcast_to(given, rank)]


def _windows(
    array: Any,
    kernel: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    ceil_mode: bool = False,
    fill: float = 0,
    beyond: float | None = None,
) -> Any:
    """The kernel's axes come last. ``beyond`` fills what only ``ceil_mode`` reaches."""
    rank = len(kernel)
    strides, gaps = _each(stride or kernel, rank), _each(dilation, rank)
    spans = [gap * (length - 1) + 1 for gap, length in zip(gaps, kernel, strict=True)]
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(width, width) for width in _each(0 if padding == "valid" else padding, rank)]
    leading = [(0, 0)] * (array.ndim - rank)
    array = np.pad(array, leading + sides, constant_values=fill)
    if ceil_mode:
        extra = []
        for length, span, step, (side, _) in zip(
            array.shape[-rank:], spans, strides, sides, strict=True
        ):
            last = math.ceil((length - span) / step) * step
            extra.append((0, last + span - length if last < length - side else 0))
        array = np.pad(array, leading + extra, constant_values=fill if beyond is None else beyond)
    windows = sliding_window_view(array, spans, tuple(range(-rank, 0)))  # type: ignore[call-overload]
    return windows[(..., *(slice(None, None, step) for step in (*strides, *gaps)))]


def _convolution(
    input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    rank = weight.ndim - 2
    windows = _windows(input, weight.shape[2:], stride, padding, dilation)
    places = windows.shape[2 : 2 + rank]
    columns = np.moveaxis(windows, range(2, 2 + rank), range(-rank, 0))
    columns = columns.reshape(len(input), groups, -1, math.prod(places))
    product = weight.reshape(groups, len(weight) // groups, -1) @ columns
    return _affine(product.reshape(len(input), -1, *places), None, bias, rank)


def _max_pool(rank: int) -> Callable[..., Any]:
    def pool(
        self: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Any:
        kernel = _each(kernel_size, rank)
        windows = _windows(self, kernel, stride, padding, dilation, ceil_mode, -np.inf)
        return windows.max(tuple(range(-rank, 0)))

    return pool


def _average_pool(rank: int) -> Callable[..., Any]:
    def pool(
        self: Any,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> Any:
        def sums(array: Any, fill: float) -> Any:
            kernel = _each(kernel_size, rank)
            windows = _windows(array, kernel, stride, padding, 1, ceil_mode, fill, 0)
            return windows.sum(tuple(range(-rank, 0)))

        counts = sums(np.ones(self.shape[-rank:], self.dtype), count_include_pad)
        return sums(self, 0) / (divisor_override or counts)

    return pool


def _adaptive_average_pool(self: Any, output_size: Sequence[int]) -> Any:
    for axis, count in enumerate(output_size, -len(output_size)):
        length = self.shape[axis]
        spans = (range(n * length // count, -(-(n + 1) * length // count)) for n in range(count))
        self = np.stack([self.take(span, axis).mean(axis) for span in spans], axis)
    return self


def _reduced(losses: Any, reduction: int, count: Any = None) -> Any:
    if reduction == _NONE:
        return losses
    total = losses.sum(dtype=np.float64)
    return total / (losses.size if count is None else count) if reduction == _MEAN else total


def _likelihood(
    self: Any, target: Any, weight: Any, reduction: int, ignore_index: int, smoothing: float = 0
) -> Any:
    logs = np.moveaxis(self, min(1, self.ndim - 1), -1)
    if target.dtype.kind == "f":
        raise NotImplementedError("a loss on probabilities")
    weights = np.ones(logs.shape[-1], logs.dtype) if weight is None else weight
    is_counted = target != ignore_index
    labels = np.where(is_counted, target, 0)
    losses = -np.take_along_axis(logs, labels[..., None], -1)[..., 0] * weights[labels]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * (logs * weights).mean(-1)
    return _reduced(losses * is_counted, reduction, (weights[labels] * is_counted).sum())


def _cross_entropy(
    self: Any, target: Any, weight: Any, reduction: int, ignore_index: int, label_smoothing: float
) -> Any:
    logs = log_softmax(self, min(1, self.ndim - 1))
    return _likelihood(logs, target, weight, reduction, ignore_index, label_smoothing)


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "matmul": _matmul,
    "outer": lambda self, vec2: np.outer(self, vec2),
    "einsum": lambda equation, tensors: np.einsum(equation, *tensors, optimize=True),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    **dict.fromkeys(("batch_norm", "instance_norm"), _batch_norm),
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": _max_pool(rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": _average_pool(rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_average_pool for rank in (1, 2, 3)},
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_nd": _likelihood,
    "mse_loss": lambda self, target, reduction: _reduced(np.square(self - target), reduction),
}

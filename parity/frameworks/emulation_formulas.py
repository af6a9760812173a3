"""The operators whose name, arguments or results are not those of one of torch's.

Each follows MindSpore's documentation, and takes its arguments under MindSpore's names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from parity.frameworks import emulation_attention

_ATEN = torch.ops.aten

RENAMED = {
    "BatchMatMul": "bmm",
    "Col2Im": "col2im",
    "Concat": "cat",
    "Dense": "linear",
    "Equal": "eq",
    "ExpandDims": "unsqueeze",
    "GatherD": "gather",
    "GeLU": "",  # the tanh approximation, unlike torch's
    "HShrink": "hardshrink",
    "HSigmoid": "hardsigmoid",
    "HSwish": "hardswish",
    "FloorDiv": "floor_divide",
    "LayerNorm": "native_layer_norm",
    "LogSigmoid": "log_sigmoid_forward",
    "MatrixInverse": "inverse",
    "NLLLoss": "nll_loss_forward",
    "NLLLoss2d": "nll_loss2d_forward",
    "NotEqual": "ne",
    "ReduceAll": "all",
    "ReverseV2": "flip",
    "Select": "where",
    "Transpose": "permute",
    "UniqueDim": "unique_dim",
}


def _wide(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms_norm(x: Any, gamma: Any, epsilon: float) -> tuple[Any, Any]:
    axes = tuple(range(-gamma.ndim, 0))
    factor = torch.rsqrt(_wide(x).square().mean(axes, keepdim=True) + epsilon)
    return (x * factor * gamma).to(x.dtype), factor


def _add_rms_norm(x1: Any, x2: Any, gamma: Any, epsilon: float) -> tuple[Any, ...]:
    return *_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def _rotary(x: Any, cos: Any, sin: Any, mode: int) -> Any:
    if mode:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    return (_wide(x) * cos + _wide(turned) * sin).to(x.dtype)


def _swiglu(input: Any, dim: int) -> Any:
    gate, value = _wide(input).chunk(2, dim)
    return (functional.silu(gate) * value).to(input.dtype)


def _group_norm(input: Any, num_groups: int, weight: Any, bias: Any, eps: float) -> Any:
    sizes = *input.shape[:2], input.shape[2:].numel()
    return _ATEN.native_group_norm(input, weight, bias, *sizes, num_groups, eps)


def _batch_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, runnning_var: Any, **rest: Any
) -> Any:
    kept = [None if held is None else held.clone() for held in (running_mean, runnning_var)]
    settings = rest["training"], rest["momentum"], rest["epsilon"]
    results = _ATEN.native_batch_norm(input, weight, bias, *kept, *settings)
    if rest["training"] and running_mean is not None:  # torch updates them without a trace
        running_mean.copy_(kept[0])
        runnning_var.copy_(kept[1])
    return results


def _dropout(input: Any, p: float) -> tuple[Any, Any]:
    output, kept = _ATEN.native_dropout(input, p, True)
    return output, kept.to(torch.uint8)


def _pooled(x: Any, kernel_size: Any, strides: Any, pads: Any, dilation: Any, **rest: Any) -> Any:
    return _ATEN.max_pool2d_with_indices(
        x, kernel_size, strides or kernel_size, pads, dilation, rest["ceil_mode"]
    )


def _adamw(var: Any, m: Any, v: Any, max_v: Any, gradient: Any, step: Any, **of: Any) -> Any:
    """``step`` counts the steps before this one."""
    count, gradient = int(step) + 1, -gradient if of["maximize"] else gradient
    var.mul_(1 - of["lr"] * of["decay"])
    m.lerp_(gradient, 1 - of["beta1"])
    v.lerp_(gradient.square(), 1 - of["beta2"])
    spread = max_v.copy_(torch.maximum(max_v, v)) if of["amsgrad"] else v
    spread = (spread / (1 - of["beta2"] ** count)).sqrt() + of["eps"]
    return var.addcdiv_(m, spread, value=-of["lr"] / (1 - of["beta1"] ** count)), m, v


def _adaptive(pool: Callable[..., Any]) -> Callable[..., Any]:
    """A size of -1 is the input's."""

    def pooled(input: Any, output_size: Any) -> Any:
        return pool(input, [None if size == -1 else size for size in output_size])

    return pooled


def _one_hot(tensor: Any, num_classes: int, on_value: Any, off_value: Any, axis: int) -> Any:
    is_on = functional.one_hot(tensor.long(), num_classes).bool().movedim(-1, axis)
    return torch.where(is_on, on_value, off_value)


def _max_pool(input: Any, stride: Any, kernel_size: Any, **rest: Any) -> Any:
    return functional.max_pool2d_with_indices(input, kernel_size, stride or kernel_size, **rest)


def _max_unpool(indices: Any, output_size: Any, **rest: Any) -> Any:
    size = output_size if output_size and len(output_size) > 1 else None
    return functional.max_unpool2d(indices=indices.long(), output_size=size, **rest)


def _scatter(input: Any, dim: int, index: Any, src: Any, reduce: str) -> Any:
    how = {} if reduce == "none" else {"reduce": reduce}
    return input.scatter(dim, index.long(), src, **how)


def _batched_product(x: Any, y: Any, transpose_a: bool, transpose_b: bool) -> Any:
    return (x.mT if transpose_a else x) @ (y.mT if transpose_b else y)


def _filled(size: Any, fill_value: Any, dtype: Any) -> Any:
    return torch.as_tensor(fill_value, dtype=dtype).expand(size)


FORMULAS: dict[str, Callable[..., Any]] = {
    "AdamW": _adamw,
    "AdaptiveAvgPool2DExt": _adaptive(functional.adaptive_avg_pool2d),
    "AdaptiveAvgPool3DExt": _adaptive(functional.adaptive_avg_pool3d),
    "AddRmsNorm": _add_rms_norm,
    "BatchMatMul": _batched_product,
    "BatchNormExt": _batch_norm,
    "DropoutExt": _dropout,
    "Dropout2dExt": functional.dropout2d,
    "Einsum": lambda operands, of: torch.einsum(of["equation"], operands),
    "Embedding": functional.embedding,
    "EqualExt": lambda input, other: torch.tensor(torch.equal(input, other)),
    "FillScalar": _filled,
    "FillTensor": _filled,
    "FuncMaxPool2D": _max_pool,
    "GroupNorm": _group_norm,
    "MaxPoolWithIndices": _pooled,
    "MaxPoolWithMask": _pooled,
    "MaxUnpool2DExt": _max_unpool,
    "NonZeroExt": lambda input: input.nonzero(as_tuple=True),
    "OneHotExt": _one_hot,
    "RmsNorm": _rms_norm,
    "RotaryPositionEmbedding": _rotary,
    "Scatter": _scatter,
    "ScatterValue": _scatter,
    "Softmax": lambda input, axis: torch.softmax(input, *axis),
    "Swiglu": _swiglu,
    "Unique2": lambda input, **rest: _ATEN._unique2(input, **rest),
    **emulation_attention.FORMULAS,
}

"""Activations, mathematical functions, selections and in-place operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore as ms
import torch
from mindspore import mint, nn, ops
from torch.nn import functional as F

from parity.operators.inputs import Draw
from parity.operators.records import Function, Operator, Remedy
from parity.records import Array


def _unary(
    name: str, reference: Function, port: Function, *remedies: Remedy, positive: bool = False
) -> Operator:
    def keeping_nan(x: Any) -> Any:
        return ops.where(ops.isnan(x), x, port(x))

    guard = Remedy("ops.where(ops.isnan(x), x, result)", keeping_nan)
    return Operator(
        name, lambda d: [d.sweep(positive=positive)], reference, port, (*remedies, guard)
    )


def _pair(d: Draw) -> Sequence[Array]:
    width = d.length(21)
    return d.data(6, width), d.weight(width)


def _masked(d: Draw) -> Sequence[Array]:
    return *_pair(d), d.mask(6, d.length(21))


def _extreme(name: str) -> Operator:
    port = getattr(ops, name)
    guard = Remedy(
        "ops.where(ops.isnan(x + y), x + y, result)",
        lambda x, y: ops.where(ops.isnan(x + y), x + y, port(x, y)),
    )
    return Operator(f"ops.{name}", _pair, getattr(torch, name), port, [guard])


def _in_place(method: str, plain: Function) -> Operator:
    """The result is the tensor that was to change, whatever the method returns."""

    def changed(x: Any, y: Any) -> Any:
        x = x + 0
        getattr(x, method)(y)
        return x

    def written(write: Function, x: Any, y: Any) -> Any:
        x = x + 0
        write(x, plain(x, y))
        return x

    def arguments(d: Draw) -> Sequence[Array]:
        return d.data(6, d.length(21)), d.data(6, d.length(21))

    writes = {"x.copy_(result)": lambda x, y: x.copy_(y), "ops.assign(x, result)": ops.assign}
    remedies = [
        Remedy(f"compute out of place, then {text}", partial(written, write))
        for text, write in writes.items()
    ]
    return Operator(f"Tensor.{method}", arguments, changed, changed, remedies, gradients=0)


def _assigned(x: Any, y: Any) -> Any:
    x = x + 0
    x[2] = y
    return x


def _torch_step(weight: Any, gradient: Any) -> Any:
    # torch.optim would import TorchDynamo, which takes longer than all the measurements.
    return weight - gradient / (gradient.abs() + 1e-8)


def _step(optimizer: Function, weight: Any, gradient: Any) -> Any:
    parameter = ms.Parameter(weight + 0, name="weight")
    optimizer([parameter], lr=1.0, weight_decay=0.0)((gradient,))
    return parameter


def _tanh(x: Any) -> Any:
    return 2 * ops.sigmoid(2 * x) - 1


OPERATORS = (
    _unary("ops.relu", F.relu, ops.relu),
    _unary("ops.leaky_relu", F.leaky_relu, partial(ops.leaky_relu, alpha=0.01)),
    _unary("ops.gelu", F.gelu, ops.gelu),
    _unary("nn.GELU", partial(F.gelu, approximate="tanh"), lambda x: nn.GELU(approximate=True)(x)),
    _unary("mint.gelu", F.gelu, mint.nn.functional.gelu, Remedy("ops.gelu", ops.gelu)),
    _unary("ops.silu", F.silu, ops.silu, Remedy("x * ops.sigmoid(x)", lambda x: x * x.sigmoid())),
    _unary("ops.sigmoid", torch.sigmoid, ops.sigmoid),
    _unary("ops.tanh", torch.tanh, ops.tanh, Remedy("2 * ops.sigmoid(2 * x) - 1", _tanh)),
    _unary("ops.softplus", F.softplus, ops.softplus),
    _unary("ops.elu", F.elu, ops.elu),
    _unary(
        "ops.mish",
        F.mish,
        ops.mish,
        Remedy(
            "x * (2 * ops.sigmoid(2 * ops.softplus(x)) - 1)", lambda x: x * _tanh(ops.softplus(x))
        ),
    ),
    _unary(
        "ops.hardswish",
        F.hardswish,
        ops.hardswish,
        Remedy("x * ops.hardsigmoid(x)", lambda x: x * ops.hardsigmoid(x)),
    ),
    _unary("ops.exp", torch.exp, ops.exp),
    _unary("ops.log", torch.log, ops.log, positive=True),
    _unary("ops.erf", torch.erf, ops.erf),
    _unary("ops.sqrt", torch.sqrt, ops.sqrt, positive=True),
    _unary("ops.rsqrt", torch.rsqrt, ops.rsqrt, positive=True),
    _unary("ops.sin", torch.sin, ops.sin),
    _unary("ops.cos", torch.cos, ops.cos),
    _unary("ops.pow", lambda x: x**3, lambda x: ops.pow(x, 3)),
    _unary("ops.clamp", lambda x: x.clamp(-1.5, 2.5), lambda x: ops.clamp(x, -1.5, 2.5)),
    Operator("ops.add", _pair, torch.add, ops.add),
    Operator("ops.mul", _pair, torch.mul, ops.mul),
    Operator("ops.div", _pair, torch.div, ops.div),
    _extreme("maximum"),
    _extreme("minimum"),
    Operator(
        "ops.where",
        _masked,
        lambda x, y, m: torch.where(m, y, x),
        lambda x, y, m: ops.where(m, y, x),
    ),
    Operator(
        "ops.masked_fill",
        _masked,
        lambda x, _, mask: x.masked_fill(mask, -torch.inf),
        lambda x, _, mask: ops.masked_fill(x, mask, -torch.inf),
        gradients=1,
    ),
    _in_place("add_", ops.add),
    _in_place("sub_", ops.sub),
    _in_place("mul_", ops.mul),
    _in_place("div_", ops.div),
    _in_place("copy_", lambda _, y: y),
    Operator("Tensor.__setitem__", _pair, _assigned, _assigned),
    Operator(
        "mint.optim.Adam",
        lambda d: (d.weight(6, 21), d.distinct(6, 21) + 2),
        _torch_step,
        partial(_step, mint.optim.Adam),
        [
            Remedy(
                "mindspore.experimental.optim.AdamW with weight_decay=0.0",
                partial(_step, ms.experimental.optim.AdamW),
            )
        ],
        probes=["ordinary"],
        gradients=0,
    ),
)

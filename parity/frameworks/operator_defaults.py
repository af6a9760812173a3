"""Layers of the same name, each built as a porter would write it, with its defaults left alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
import torch
from mindspore import nn, ops
from mindspore.common.initializer import Normal
from torch.nn import functional as F

from parity.operators import readings
from parity.operators.records import Default, Function, Remedy


def _layer(
    name: str,
    what: str,
    read: Callable[[readings.Run], str],
    *arguments: Any,
    use: Function = lambda layer, *tensors: layer(*tensors),
    **mended: Any,
) -> Default:
    """Both frameworks' ``nn.<name>(*arguments)``. ``mended`` is tried if they differ."""

    def port(**keywords: Any) -> Function:
        return lambda *tensors: use(getattr(nn, name)(*arguments, **keywords), *tensors)

    def reference(*tensors: Any) -> Any:
        return use(getattr(torch.nn, name)(*arguments), *tensors)

    text = ", ".join(f"{key}={value!r}" for key, value in mended.items())
    remedy = Remedy(f"pass {text}", port(**mended)) if mended else None
    return Default(f"nn.{name}", what, read, reference, port(), remedy)


def _trained(layer: Any, x: Any) -> Any:
    return (layer.set_train() if isinstance(layer, nn.Cell) else layer.train())(x)


def _running_mean(layer: Any, x: Any) -> Any:
    _trained(layer, x)
    return layer.moving_mean if isinstance(layer, nn.Cell) else layer.running_mean


def _torch_padding_gradient(ids: Any) -> Any:
    layer = torch.nn.Embedding(3, 2, padding_idx=0)
    with torch.enable_grad():
        return torch.autograd.grad(layer(ids).sum(), layer.weight)[0]


def _padding_gradient(ids: Any, stopped: bool = False) -> Any:
    layer = nn.Embedding(3, 2, padding_idx=0)

    def total(ids: Any) -> Any:
        rows = layer(ids)
        return (
            ops.where(ids[:, None] == 0, ops.stop_gradient(rows), rows) if stopped else rows
        ).sum()

    return ms.grad(total, None, layer.embedding_table)(ids)


def _spread(name: str, power: int) -> Default:
    port = getattr(ops, name)
    remedy = Remedy("pass ddof=1", lambda x: port(x, ddof=1))
    return Default(
        f"ops.{name}", "divisor", readings.divisor(power), getattr(torch, name), port, remedy
    )


DEFAULTS = (
    _layer("GELU", "form", readings.gelu_form, approximate=False),
    Default("ops.gelu", "form", readings.gelu_form, F.gelu, ops.gelu),
    _layer("LeakyReLU", "slope", readings.slope, alpha=0.01),
    Default(
        "ops.leaky_relu",
        "slope",
        readings.slope,
        F.leaky_relu,
        ops.leaky_relu,
        Remedy("pass alpha=0.01", lambda x: ops.leaky_relu(x, alpha=0.01)),
    ),
    _layer("PReLU", "initial slope", readings.slope),
    _layer("LayerNorm", "epsilon", readings.epsilon, (4,), epsilon=1e-5),
    _layer("GroupNorm", "epsilon", readings.epsilon, 2, 4),
    _layer("BatchNorm2d", "epsilon", readings.epsilon, 4, use=_trained),
    _layer(
        "BatchNorm2d", "a batch's share of the mean", readings.batch_share, 1, use=_running_mean
    ),
    Default(
        "nn.BatchNorm2d(momentum=0.1)",
        "a batch's share of the mean",
        readings.batch_share,
        lambda x: _running_mean(torch.nn.BatchNorm2d(1, momentum=0.1), x),
        lambda x: _running_mean(nn.BatchNorm2d(1, momentum=0.1), x),
        Remedy("pass 1 - momentum", lambda x: _running_mean(nn.BatchNorm2d(1, momentum=0.9), x)),
    ),
    Default(
        "nn.Dropout(0.1)",
        "dropped in training",
        readings.drop_rate,
        lambda x: _trained(torch.nn.Dropout(0.1), x),
        lambda x: _trained(nn.Dropout(0.1), x),
        Remedy("pass p=0.1", lambda x: _trained(nn.Dropout(p=0.1), x)),
    ),
    Default(
        "nn.Dropout(p=0.1)",
        "dropped by a new layer",
        readings.drop_rate,
        lambda x: torch.nn.Dropout(p=0.1)(x),
        lambda x: nn.Dropout(p=0.1)(x),
        Remedy("call set_train() to train", lambda x: _trained(nn.Dropout(p=0.1), x)),
    ),
    Default("ops.dropout", "dropped without training=", readings.drop_rate, F.dropout, ops.dropout),
    _layer("Conv2d", "output for 8x8, kernel 3", readings.size_from_8, 1, 1, 3, pad_mode="pad"),
    _layer("Conv2d", "bias", readings.bias, 1, 1, 3, has_bias=True),
    Default(
        "nn.Dense",
        "bias",
        readings.bias,
        lambda x: torch.nn.Linear(8, 8)(x),
        lambda x: nn.Dense(8, 8)(x),
    ),
    _layer("MaxPool2d", "output for 8x8, kernel 2", readings.size_from_8, 2, stride=2),
    _layer("AvgPool2d", "output for 8x8, kernel 2", readings.size_from_8, 2, stride=2),
    _spread("var", 1),
    _spread("std", 2),
    Default(
        "nn.Embedding(padding_idx=0)",
        "that row's gradient",
        readings.padding_gradient,
        _torch_padding_gradient,
        _padding_gradient,
        Remedy("ops.stop_gradient on padded positions", lambda ids: _padding_gradient(ids, True)),
    ),
    Default(
        "nn.Embedding",
        "size of initial weights",
        readings.spread,
        lambda: torch.nn.Embedding(64, 64).weight,
        lambda: nn.Embedding(64, 64).embedding_table,
        Remedy(
            "pass embedding_table=Normal(1.0)",
            lambda: nn.Embedding(64, 64, embedding_table=Normal(1.0)).embedding_table,
        ),
    ),
    Default(
        "ops.interpolate",
        "[0, 1] at size 4, linear",
        readings.ramp,
        lambda x: F.interpolate(x, 4, mode="linear"),
        lambda x: ops.interpolate(x, 4, mode="linear"),
    ),
)

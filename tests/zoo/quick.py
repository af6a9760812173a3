"""One-line models."""

import numpy as np
from mindspore import nn
from torch import nn as tnn

from tests.zoo import copy, seeded

X = np.random.default_rng(0).normal(size=(3, 7, 16)).astype(np.float32)


def _model(base, method, function, parts):
    model = type("Quick", (base,), {method: function})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def module(forward, **parts):
    """A reference. Its leaves get seeded weights; larger parts keep theirs."""
    seeded(tnn.ModuleList(part for part in parts.values() if not list(part.children())))
    return _model(tnn.Module, "forward", forward, parts).eval()


def cell(construct, **parts):
    return _model(nn.Cell, "construct", construct, parts)


def dense(source):
    return copy(nn.Dense(source.in_features, source.out_features), source)


def norm(source, epsilon=1e-5):
    return copy(nn.LayerNorm(source.normalized_shape, epsilon=epsilon), source)


def mlp(depth=1, norms=False, approximate=False):
    """A reference and its port, both plain sequences."""
    modules = []
    for _ in range(depth):
        modules += [tnn.Linear(16, 24), tnn.GELU(), tnn.Linear(24, 16)]
        modules += [tnn.LayerNorm(16)] * norms
    reference = tnn.Sequential(*modules).eval()
    makers = {tnn.Linear: dense, tnn.LayerNorm: norm, tnn.GELU: lambda _: nn.GELU(approximate)}
    return reference, nn.SequentialCell([makers[type(part)](part) for part in modules])

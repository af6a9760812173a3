"""torch's own encoder, whose attention is one module with bare weights, against separate cells."""

import numpy as np
from mindspore import nn, ops
from torch import nn as tnn

from tests.zoo import Faults, copy, put, seeded

WIDTH, HEADS = 32, 4


class Gaze(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.parts = nn.CellList([nn.Dense(WIDTH, WIDTH) for _ in range(3)])
        for i, cell in enumerate(self.parts):
            weight = source.in_proj_weight.chunk(3)[i]
            put(cell.weight, weight.T if i == 0 and "transposed" in faults else weight)
            put(cell.bias, source.in_proj_bias.chunk(3)[i])
        self.last = nn.Dense(WIDTH, WIDTH, has_bias="lost bias" not in faults)
        copy(self.last, source.out_proj)

    def construct(self, x, padding):
        q, k, v = (cell(x).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for cell in self.parts)
        scores = ops.matmul(q, k.swapaxes(-1, -2)) * (1 if "scale" in self.faults else 8**-0.5)
        scores = ops.masked_fill(scores, padding[:, None, None, :], -1e9)
        return self.last(ops.matmul(ops.softmax(scores, -1), v).swapaxes(1, 2).reshape(x.shape))


class Step(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.gaze = Gaze(source.self_attn, faults)
        self.one = copy(nn.LayerNorm((WIDTH,), epsilon=1e-5), source.norm1)
        curve = nn.GELU(approximate="gelu" in faults)
        self.wide = copy(nn.Dense(WIDTH, 56, activation=curve), source.linear1)
        self.slim = copy(nn.Dense(56, WIDTH), source.linear2)
        self.two = copy(nn.LayerNorm((WIDTH,), epsilon=1e-5), source.norm2)

    def construct(self, x, padding):
        change = self.gaze(x, padding)
        x = self.one(change if "residual" in self.faults else x + change)
        norm = self.one if "norm twice" in self.faults else self.two
        return norm(x + self.slim(self.wide(x)))


class Plain(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.steps = nn.CellList([Step(s, Faults(faults, i)) for i, s in enumerate(source.layers)])

    def construct(self, src, src_key_padding_mask):
        for step in self.steps:
            src = step(src, src_key_padding_mask)
        return src


def build(faults=None, depth=3, attention=None, seed=seeded):
    layer = tnn.TransformerEncoderLayer(WIDTH, HEADS, 56, activation="gelu", batch_first=True)
    reference = seed(tnn.TransformerEncoder(layer, depth))
    inputs = {
        "src": np.random.default_rng(0).normal(size=(3, 9, WIDTH)),
        "src_key_padding_mask": np.arange(9) >= np.array([[9], [6], [2]]),
    }
    return reference, Plain(reference, faults or {}), inputs


CULPRITS = {
    "transposed": "steps.#.gaze.parts.0",
    "lost bias": "steps.#.gaze.last",
    "scale": "steps.#.gaze",
    "gelu": "steps.#.wide.activation",
    "residual": "steps.#",
    "norm twice": "steps.#",
}
TOP_CULPRITS = {}

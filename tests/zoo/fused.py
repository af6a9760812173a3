"""Llama under foreign names, with its projections laid out in any of the usual ways."""

from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from transformers import LlamaConfig, LlamaForCausalLM, Phi3Config, Phi3ForCausalLM

from tests.zoo import tokens

WIDTH, HEADS, HEAD, INNER, WORDS = 48, 6, 8, 56, 90


@dataclass(frozen=True)
class Layout:
    groups: int = 2
    """Key groups."""
    qkv: int | str | None = None
    """How many times query, key and value take turns in one matrix. None: three matrices."""
    order: str = "qkv"
    gated: int | str | None = None
    gated_order: str = "gu"
    pairs: bool = False
    """Whether neighbouring rows turn together."""
    columns: bool = False
    """Whether matrices are (in, out)."""
    fault: str = ""
    faulty: tuple = (0, 1, 2)


class Product(nn.Cell):
    def __init__(self, before, after):
        super().__init__()
        self.m = ms.Parameter(ms.Tensor(np.zeros((before, after), "f")))

    def construct(self, x):
        return ops.matmul(x, self.m)


def linear(layout, before, after):
    return Product(before, after) if layout.columns else nn.Dense(before, after, has_bias=False)


class Spread(nn.Cell):
    """Several projections of one input, as one matrix or one each."""

    def __init__(self, layout, rows, turns):
        super().__init__()
        self.rows, self.turns = rows, min(rows) if turns == "rows" else turns
        sizes = [sum(rows)] if turns else rows
        for letter, size in zip("abc", sizes, strict=False):
            setattr(self, letter, linear(layout, WIDTH, size))

    def construct(self, x):
        if not self.turns:
            return [cell(x) for cell in self.cells()]
        grouped = self.a(x).reshape(*x.shape[:2], self.turns, -1)
        parts = ops.split(grouped, [count // self.turns for count in self.rows], -1)
        return [part.reshape(*x.shape[:2], -1) for part in parts]


class Level(nn.Cell):
    def __init__(self, epsilon=1e-6):
        super().__init__()
        self.epsilon = epsilon
        self.knob = ms.Parameter(ms.Tensor(np.zeros((1, 1, WIDTH), "f")))

    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + self.epsilon) * self.knob


class Storey(nn.Cell):
    def __init__(self, layout, fault):
        super().__init__()
        self.layout, self.fault = layout, fault
        rows = {"q": WIDTH, "k": layout.groups * HEAD, "v": layout.groups * HEAD}
        self.narrow = linear(layout, INNER, WIDTH)
        self.wide = Spread(layout, [INNER, INNER], layout.gated)
        self.late, self.early = Level(), Level(1e-2 if fault == "epsilon" else 1e-6)
        self.gather = linear(layout, WIDTH, WIDTH)
        self.fan = Spread(layout, [rows[letter] for letter in layout.order], layout.qkv)

    def turn(self, x):
        angles = np.arange(x.shape[2])[:, None] * 1e4 ** (-np.arange(0, HEAD, 2) / HEAD)
        cos, sin = (ms.Tensor(f(angles), ms.float32) for f in (np.cos, np.sin))
        first, second = (x[..., 0::2], x[..., 1::2]) if self.layout.pairs else ops.chunk(x, 2, -1)
        return ops.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def construct(self, x, bias):
        parts = dict(zip(self.layout.order, self.fan(self.early(x)), strict=True))
        q, k, v = (
            parts[letter].reshape(*x.shape[:2], -1, HEAD).swapaxes(1, 2)
            for letter in ("qvk" if self.fault == "swapped" else "qkv")
        )
        groups = ms.Tensor(np.arange(HEADS) // (HEADS // self.layout.groups))
        k, v = ops.gather(self.turn(k), groups, 1), ops.gather(v, groups, 1)
        scores = ops.matmul(self.turn(q), k.swapaxes(-1, -2))
        scores = scores * (1 if self.fault == "scale" else HEAD**-0.5)
        mixed = ops.matmul(ops.softmax(scores + bias * int(self.fault != "mask"), -1), v)
        mixed = mixed if self.fault == "heads" else mixed.swapaxes(1, 2)
        x = x * int(self.fault != "residual") + self.gather(mixed.reshape(x.shape))
        parts = dict(zip(self.layout.gated_order, self.wide(self.late(x)), strict=True))
        curve = ops.gelu if self.fault == "activation" else ops.silu
        return x + self.narrow(curve(parts["g"]) * parts["u"])


class Building(nn.Cell):
    def __init__(self, layout):
        super().__init__()
        self.guess = nn.Dense(WIDTH, WORDS, has_bias=False)
        self.roof = Level()
        faults = [layout.fault * (number in layout.faulty) for number in range(3)]
        self.storeys = nn.CellList([Storey(layout, fault) for fault in faults])
        self.lexicon = nn.Embedding(WORDS, WIDTH)

    def construct(self, input_ids, attention_mask):
        causal = ms.Tensor(np.tri(input_ids.shape[1]), ms.float32)
        bias = (1 - causal * attention_mask.astype(ms.float32)[:, None, None, :]) * -1e30
        x = self.lexicon(input_ids)
        for storey in self.storeys:
            x = storey(x, bias)
        return self.guess(self.roof(x))


def build(layout, fused_reference=False):
    """A fresh reference, whose norms are 1 and whose attention is all but uniform."""
    kinds = (Phi3Config, Phi3ForCausalLM) if fused_reference else (LlamaConfig, LlamaForCausalLM)
    config = kinds[0](
        vocab_size=WORDS,
        hidden_size=WIDTH,
        num_hidden_layers=3,
        num_attention_heads=HEADS,
        num_key_value_heads=layout.groups,
        intermediate_size=INNER,
        rms_norm_eps=1e-6,
        pad_token_id=0,
        eos_token_id=0,
    )
    return kinds[1](config).eval(), Building(layout), tokens("left")

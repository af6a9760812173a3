"""GPT-2 under foreign names: split projections, an attention core cell, residual wrappers."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from transformers import GPT2Config, GPT2LMHeadModel

from tests.zoo import Faults, copy, put, seeded, tokens

WIDTH, HEADS = 48, 4


class Core(nn.Cell):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def construct(self, q, k, v, hide):
        if "swapped" in self.faults:
            k, v = v, k
        scores = ops.matmul(q, k.swapaxes(-1, -2)) * (1 if "scale" in self.faults else 12**-0.5)
        if "mask" not in self.faults:
            scores = ops.masked_fill(scores, hide, -1e9)
        return ops.matmul(ops.softmax(scores, -1), v)


class Looker(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.wq, self.wk, self.wv = (nn.Dense(WIDTH, WIDTH) for _ in range(3))
        cells = [self.wq, self.wk, self.wv]
        for cell, weight, bias in zip(
            cells, source.c_attn.weight.chunk(3, 1), source.c_attn.bias.chunk(3), strict=True
        ):
            put(cell.weight, weight if cell is self.wv and "transposed" in faults else weight.T)
            put(cell.bias, bias * (0 if cell is self.wk and "lost bias" in faults else 1))
        if "unloaded" in faults:
            put(self.wk.weight, np.random.default_rng(0).normal(0, 0.1, (WIDTH, WIDTH)).astype("f"))
        self.core = Core(faults)
        self.back = copy(nn.Dense(WIDTH, WIDTH), source.c_proj, transpose=True)

    def construct(self, x, hide):
        q, k, v = (
            cell(x).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)
            for cell in (self.wq, self.wk, self.wv)
        )
        mixed = self.core(q, v, k, hide) if "arguments" in self.faults else self.core(q, k, v, hide)
        y = self.back(mixed.swapaxes(1, 2).reshape(x.shape))
        return y * 1.01 if "output scaled" in self.faults else y


class Thinker(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.grow = copy(nn.Dense(WIDTH, 4 * WIDTH), source.c_fc, transpose=True)
        self.shrink = copy(nn.Dense(4 * WIDTH, WIDTH), source.c_proj, transpose=True)

    def construct(self, x, hide):
        x = self.grow(x)
        if "no activation" not in self.faults:
            x = ops.gelu(x, "none" if "gelu" in self.faults else "tanh")
        return ops.dropout(self.shrink(x), 0.2, training="dropout" in self.faults)


class Skip(nn.Cell):
    def __init__(self, norm, body, residual=True, epsilon=1e-5, normed=True):
        super().__init__()
        self.residual, self.normed = residual, normed
        self.level = copy(nn.LayerNorm((WIDTH,), epsilon=epsilon), norm)
        self.body = body

    def construct(self, x, hide):
        level = self.level(x)
        change = self.body(level if self.normed else x, hide)
        return x + change if self.residual else change


class Floor(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        norms = [source.ln_1, source.ln_2][:: -1 if "norms swapped" in faults else 1]
        self.look = Skip(norms[0], Looker(source.attn, faults), "residual" not in faults)
        self.think = Skip(
            norms[1],
            Thinker(source.mlp, faults),
            "last residual" not in faults,
            1e-2 if "epsilon" in faults else 1e-5,
            "norm unused" not in faults,
        )

    def construct(self, x, hide):
        return self.think(self.look(x, hide), hide)


class Blinds(nn.Cell):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def construct(self, mask):
        steps = ops.arange(mask.shape[1])
        padding = (mask == 0)[:, None, None, :]
        if "padding forgotten" in self.faults:
            padding = ops.zeros_like(padding)
        return ops.logical_or(
            padding, steps[None, :] > steps[:, None] + int("peeks" in self.faults)
        )


class Decoder(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = Faults(faults, "top")
        body = source.transformer
        self.lexicon = copy(nn.Embedding(90, WIDTH), body.wte)
        self.places = copy(nn.Embedding(20, WIDTH), body.wpe)
        self.blinds = Blinds(self.faults)
        self.floors = nn.CellList([Floor(h, Faults(faults, i)) for i, h in enumerate(body.h)])
        self.roof = copy(nn.LayerNorm((WIDTH,), epsilon=1e-5), body.ln_f)
        self.guess = nn.Dense(WIDTH, 90, has_bias=False)
        if "head untied" not in self.faults:
            self.guess.weight = self.lexicon.embedding_table

    def construct(self, input_ids, attention_mask):
        places = ops.broadcast_to(ops.arange(input_ids.shape[1]), input_ids.shape)
        x = self.lexicon(input_ids) + self.places(places.astype(ms.int32))
        hide = self.blinds(attention_mask)
        for floor in self.floors:
            x = floor(x, hide)
        return {"logits": self.guess(x if "final norm" in self.faults else self.roof(x))}


def build(faults=None, depth=3, attention="sdpa"):
    config = GPT2Config(
        vocab_size=90,
        n_embd=WIDTH,
        n_layer=depth,
        n_head=HEADS,
        n_positions=20,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation=attention,
    )
    reference = seeded(GPT2LMHeadModel(config))
    return reference, Decoder(reference, faults or {}), tokens("left")


CULPRITS = {
    "gelu": "floors.#.think.body",
    "epsilon": "floors.#.think.level",
    "transposed": "floors.#.look.body.wv",
    "lost bias": "floors.#.look.body.wk",
    "scale": "floors.#.look.body.core",
    "mask": "floors.#.look.body.core",
    "swapped": "floors.#.look.body.core",
    "residual": "floors.#.look",
    "last residual": "floors.#.think",
    "arguments": "floors.#.look.body",
    "output scaled": "floors.#.look.body",
    "no activation": "floors.#.think.body",
    "dropout": "floors.#.think.body",
    "norm unused": "floors.#.think",
    "unloaded": "floors.#.look.body.wk",
    "norms swapped": ["floors.#.look.level", "floors.#.think.level"],
}
TOP_CULPRITS = {
    "peeks": "blinds",
    "padding forgotten": "blinds",
    "head untied": "guess",
    "final norm": "",
}

"""BERT under foreign names: fused by head, sequence first inside, with wrappers around all."""

import math

import mindspore as ms
import numpy as np
import torch
from mindspore import nn, ops
from transformers import BertConfig, BertModel

from tests.zoo import Faults, copy, put, seeded, tokens

WIDTH, HEADS, INNER = 48, 4, 80


class Mixer(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        parts = [source.self.query, source.self.key, source.self.value]
        self.fan = nn.Dense(WIDTH, 3 * WIDTH)
        for name in ("weight", "bias"):
            by_head = [getattr(part, name).unflatten(0, (HEADS, -1)) for part in parts]
            put(getattr(self.fan, name), torch.cat(by_head, 1).flatten(0, 1))
        self.weigh = nn.Softmax(-2 if "softmax axis" in faults else -1)
        self.merge = nn.Dense(WIDTH, WIDTH, has_bias="lost bias" not in faults)
        copy(self.merge, source.output.dense, transpose="transposed" in faults)

    def construct(self, x, keep):
        length, batch, _ = x.shape
        fanned = self.fan(x).reshape(length, batch, HEADS, 3, -1).transpose(3, 1, 2, 0, 4)
        q, k, v = fanned[0], fanned[1], fanned[2]
        if "swapped" in self.faults:
            k, v = v, k
        scores = ops.matmul(q, k.swapaxes(-1, -2))
        if "scale" not in self.faults:
            scores = scores / math.sqrt(WIDTH // HEADS)
        if "mask" not in self.faults and keep is not None:
            scores = scores + (1 - keep[:, None, None, :]) * -1e4
        mixed = ops.matmul(self.weigh(scores), v)
        if "heads" not in self.faults:
            mixed = mixed.transpose(2, 0, 1, 3)
        return self.merge(mixed.reshape(x.shape))


class AddThenNorm(nn.Cell):
    def __init__(self, source, epsilon=1e-12, residual=True):
        super().__init__()
        self.residual = residual
        self.scaler = copy(nn.LayerNorm((WIDTH,), epsilon=epsilon), source)

    def construct(self, change, skip):
        return self.scaler(change + skip if self.residual else change)


class Stage(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.mixer = Mixer(source.attention, faults)
        self.first = AddThenNorm(
            source.attention.output.LayerNorm, 1e-3 if "epsilon" in faults else 1e-12
        )
        self.widen = nn.SequentialCell(
            copy(nn.Dense(WIDTH, INNER), source.intermediate.dense),
            nn.GELU(approximate="gelu" in faults),
            copy(nn.Dense(INNER, WIDTH), source.output.dense),
        )
        self.second = AddThenNorm(source.output.LayerNorm, residual="residual" not in faults)
        if "unloaded" in faults:
            self.widen[0].weight.set_data(ms.Tensor(np.full((INNER, WIDTH), 0.1, "f").cumsum(0)))
        if "zero bias" in faults:
            put(self.widen[2].bias, np.zeros(WIDTH, "f"))

    def construct(self, x, keep):
        x = self.first(self.mixer(x, keep=None if "mask dropped" in self.faults else keep), x)
        return {"state": self.second(self.widen(x), skip=x)}


class Shell(nn.Cell):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def construct(self, *args):
        return self.inner(*args)["state"]


class Encoder(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = Faults(faults, "top")
        tables = source.embeddings
        self.lexicon = copy(nn.Embedding(90, WIDTH), tables.word_embeddings)
        self.places = copy(nn.Embedding(20, WIDTH), tables.position_embeddings)
        self.kinds = ms.Parameter(ms.Tensor(tables.token_type_embeddings.weight.detach().numpy()))
        self.entry = copy(nn.LayerNorm((WIDTH,), epsilon=1e-12), tables.LayerNorm)
        stages = [Stage(layer, Faults(faults, i)) for i, layer in enumerate(source.encoder.layer)]
        self.tower = nn.CellList([Shell(stage) for stage in stages])
        self.gist = copy(nn.Dense(WIDTH, WIDTH), source.pooler.dense)

    def construct(self, input_ids, attention_mask):
        places = ops.arange(input_ids.shape[1]) + int("position" in self.faults)
        x = self.entry(self.lexicon(input_ids) + self.kinds[0] + self.places(places)).swapaxes(0, 1)
        keep = attention_mask.astype(ms.float32)
        if "mask unused" in self.faults:
            keep = ops.ones_like(keep)
        for number, shell in enumerate(self.tower):
            if not (number == 1 and "block skipped" in self.faults):
                x = shell(x, keep)
        return x.swapaxes(0, 1), 2 * ops.sigmoid(2 * self.gist(x[0])) - 1


def build(faults=None, depth=3, attention="sdpa"):
    config = BertConfig(
        vocab_size=90,
        hidden_size=WIDTH,
        num_hidden_layers=depth,
        num_attention_heads=HEADS,
        intermediate_size=INNER,
        max_position_embeddings=20,
        attn_implementation=attention,
    )
    reference = seeded(BertModel(config))
    return reference, Encoder(reference, faults or {}), tokens()


CULPRITS = {
    "gelu": "tower.#.inner.widen.1",
    "epsilon": "tower.#.inner.first.scaler",
    "transposed": "tower.#.inner.mixer.merge",
    "lost bias": "tower.#.inner.mixer.merge",
    "scale": "tower.#.inner.mixer",
    "mask": "tower.#.inner.mixer",
    "swapped": "tower.#.inner.mixer",
    "residual": "tower.#.inner.second",
    "heads": "tower.#.inner.mixer",
    "softmax axis": "tower.#.inner.mixer.weigh",
    "mask dropped": "tower.#.inner",
    "unloaded": "tower.#.inner.widen.0",
    "zero bias": "tower.#.inner.widen.2",
}
TOP_CULPRITS = {"position": "", "mask unused": "", "block skipped": ""}

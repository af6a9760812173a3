"""Llama under foreign names: rotary rows interleaved, gate and up fused, grouped keys."""

import mindspore as ms
import numpy as np
import torch
from mindspore import nn, ops
from transformers import LlamaConfig, LlamaModel

from tests.zoo import Faults, copy, put, seeded, tokens

WIDTH, HEADS, GROUPS, HEAD, INNER = 48, 6, 2, 8, 72


class Rms(nn.Cell):
    def __init__(self, source, epsilon=1e-6, scaled=True):
        super().__init__()
        self.epsilon, self.scaled = epsilon, scaled
        self.gain = ms.Parameter(ms.Tensor(source.weight.detach().numpy()))

    def construct(self, x):
        x = x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + self.epsilon)
        return x * self.gain if self.scaled else x


class Angles(nn.Cell):
    def __init__(self, base):
        super().__init__()
        self.speeds = ms.Tensor(base ** (-np.arange(0, HEAD, 2) / HEAD), ms.float32)

    def construct(self, input_ids):
        angles = ops.arange(input_ids.shape[1]).astype(ms.float32)[:, None] * self.speeds
        return ops.cos(angles), ops.sin(angles)


class Turn(nn.Cell):
    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def construct(self, x, cos, sin):
        even, odd, sin = x[..., 0::2], x[..., 1::2], sin * self.sign
        return ops.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def dense(weight):
    cell = nn.Dense(weight.shape[1], weight.shape[0], has_bias=False)
    put(cell.weight, weight)
    return cell


def interleaved(weight):
    return weight.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)


class Attend(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.a = dense(interleaved(source.q_proj.weight))
        key, value = interleaved(source.k_proj.weight), source.v_proj.weight
        self.to_k = dense(value if "weights swapped" in faults else key)
        self.to_v = dense(key if "weights swapped" in faults else value)
        self.turn = Turn(-1 if "rotary" in faults else 1)
        self.d = dense(source.o_proj.weight)

    def construct(self, x, tables, bias):
        q, k, v = (
            cell(x).reshape(*x.shape[:2], -1, HEAD).swapaxes(1, 2)
            for cell in (self.a, self.to_k, self.to_v)
        )
        q, k = self.turn(q, *tables), self.turn(k, *tables)
        heads = np.arange(HEADS)
        groups = ms.Tensor(
            heads % GROUPS if "groups" in self.faults else heads // (HEADS // GROUPS)
        )
        k, v = ops.gather(k, groups, 1), ops.gather(v, groups, 1)
        scores = ops.matmul(q, k.swapaxes(-1, -2)) * (1 if "scale" in self.faults else HEAD**-0.5)
        return self.d(ops.matmul(ops.softmax(scores + bias, -1), v).swapaxes(1, 2).reshape(x.shape))


class Gated(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        pair = torch.stack([source.gate_proj.weight, source.up_proj.weight], 1)
        self.both = dense(pair.flatten(0, 1))
        self.curve = nn.ReLU() if "activation" in faults else nn.SiLU()
        self.out = dense(source.down_proj.weight)

    def construct(self, x):
        both = self.both(x)
        gate, up = both[..., 0::2], both[..., 1::2]
        if "gate swapped" in self.faults:
            gate, up = up, gate
        return self.out(self.curve(gate) + up if "sum" in self.faults else self.curve(gate) * up)


class Rotary(nn.Cell):
    """All the residuals are here, in one flat loop."""

    def __init__(self, source, faults):
        super().__init__()
        self.faults = Faults(faults, "top")
        layers = [(layer, Faults(faults, i)) for i, layer in enumerate(source.layers)]
        self.lexicon = copy(nn.Embedding(90, WIDTH), source.embed_tokens)
        self.angles = Angles(500.0 if "base" in self.faults else 10000.0)
        self.before = nn.CellList(
            [Rms(s.input_layernorm, 1e-3 if "epsilon" in f else 1e-6) for s, f in layers]
        )
        self.attend = nn.CellList([Attend(s.self_attn, f) for s, f in layers])
        self.between = nn.CellList(
            [Rms(s.post_attention_layernorm, scaled="gain unused" not in f) for s, f in layers]
        )
        self.gated = nn.CellList([Gated(s.mlp, f) for s, f in layers])
        self.after = Rms(source.norm)

    def construct(self, input_ids, attention_mask):
        x, tables = self.lexicon(input_ids), self.angles(input_ids)
        causal = ms.Tensor(np.tri(input_ids.shape[1]), ms.float32)
        seen = causal * attention_mask.astype(ms.float32)[:, None, None, :]
        bias = (seen if "polarity" in self.faults else 1 - seen) * -1e9
        for i in range(len(self.attend)):
            change = self.attend[i](self.before[i](x), tables, bias)
            x = change if i == 0 and "residual" in self.faults else x + change
            x = x + self.gated[i](self.between[i](x))
        return self.after(x)


def build(faults=None, depth=3, attention="sdpa"):
    config = LlamaConfig(
        vocab_size=90,
        hidden_size=WIDTH,
        num_hidden_layers=depth,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        intermediate_size=INNER,
        attn_implementation=attention,
    )
    reference = seeded(LlamaModel(config))
    return reference, Rotary(reference, faults or {}), tokens("left")


CULPRITS = {
    "epsilon": "before.#",
    "gain unused": "between.#",
    "rotary": "attend.#.turn",
    "groups": "attend.#",
    "scale": "attend.#",
    "weights swapped": ["attend.#.to_k", "attend.#.to_v"],
    "activation": "gated.#.curve",
    "gate swapped": "gated.#",
    "sum": "gated.#",
}
TOP_CULPRITS = {"base": "angles", "polarity": "", "residual": ""}

"""Latent attention: the end of each head is turned, and all heads share that part of the key."""

import mindspore as ms
import numpy as np
import transformers
from mindspore import nn, ops

from tests.zoo import copy, put, seeded, tokens

HEADS, STILL, TURNED, VALUE, RANK = 4, 6, 8, 7, 12


def projection(source):
    return copy(nn.Dense(source.in_features, source.out_features, has_bias=False), source)


class Norm(nn.Cell):
    def __init__(self, source):
        super().__init__()
        self.gain = ms.Parameter(ops.ones(len(source.weight)))
        put(self.gain, source.weight)

    def construct(self, x):
        wide = x.float()
        return (wide * ops.rsqrt(ops.mean(wide * wide, -1, True) + 1e-6)).to(x.dtype) * self.gain


class Attention(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.ask, self.squeeze = projection(source.q_proj), projection(source.kv_a_proj_with_mqa)
        self.norm, self.widen = Norm(source.kv_a_layernorm), projection(source.kv_b_proj)
        self.merge = projection(source.o_proj)

    def cut(self, name, x, sizes):
        return (
            ops.split(x, sizes[::-1], -1)[::-1] if name in self.faults else ops.split(x, sizes, -1)
        )

    def turn(self, x):
        base = 500.0 if "base" in self.faults else 1e4
        angles = np.outer(np.arange(x.shape[2]), base ** -(np.arange(0, TURNED, 2) / TURNED))
        cos, sin = (ms.Tensor(wave(angles), x.dtype) for wave in (np.cos, np.sin))
        a, b = ops.chunk(x, 2, -1) if "halves" in self.faults else (x[..., ::2], x[..., 1::2])
        return ops.cat((a * cos - b * sin, b * cos + a * sin), -1)

    def construct(self, x, bias):
        def by_head(y):
            return y.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)

        query, moving = self.cut("query parts", by_head(self.ask(x)), [STILL, TURNED])
        latent, shared = self.cut("latent parts", self.squeeze(x), [RANK, TURNED])
        key, value = self.cut("key parts", by_head(self.widen(self.norm(latent))), [STILL, VALUE])
        query, shared = ops.cat((query, self.turn(moving)), -1), shared[:, None]
        if "still key" in self.faults:
            shared = ops.cat((shared[..., ::2], shared[..., 1::2]), -1)
        else:
            shared = self.turn(shared)
        key = ops.cat((key, ops.tile(shared, (1, HEADS, 1, 1))), -1)
        scores = (query @ key.swapaxes(2, 3)).float() * (STILL + TURNED) ** -0.5 + bias
        mixed = ops.softmax(scores, -1).to(x.dtype) @ value
        return self.merge(mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1))


class Port(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        (layer,) = source.layers
        self.words = copy(nn.Embedding(90, 32), source.embed_tokens)
        self.first, self.second = Norm(layer.input_layernorm), Norm(layer.post_attention_layernorm)
        self.attention, self.last = Attention(layer.self_attn, faults), Norm(source.norm)
        self.gate, self.up = projection(layer.mlp.gate_proj), projection(layer.mlp.up_proj)
        self.down = projection(layer.mlp.down_proj)

    def construct(self, input_ids, attention_mask):
        seen = ms.Tensor(np.tri(input_ids.shape[1]), ms.float32) * attention_mask[:, None, None]
        x = self.words(input_ids)
        x = x + self.attention(self.first(x), (1 - seen.float()) * -1e9)
        normed = self.second(x)
        return self.last(x + self.down(ops.silu(self.gate(normed)) * self.up(normed)))


def build(faults=None):
    config = transformers.DeepseekV3Config(
        vocab_size=90,
        hidden_size=32,
        intermediate_size=44,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=None,
        kv_lora_rank=RANK,
        qk_nope_head_dim=STILL,
        qk_rope_head_dim=TURNED,
        v_head_dim=VALUE,
        use_cache=False,
    )
    reference = seeded(transformers.DeepseekV3Model(config))
    return reference, Port(reference, faults or {}), tokens()

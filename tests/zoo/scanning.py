"""A causal convolution, branches side by side, attention, and the state at a marker token."""

import mindspore as ms
import torch
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional as F

from tests.zoo import copy, put, seeded, tokens
from tests.zoo.quick import dense

MARKER = 90


class Reference(tnn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.into = tnn.Embedding(91, 30), tnn.Linear(30, 30)
        self.conv, self.direct = tnn.Conv1d(30, 30, 3, padding=2), tnn.Parameter(torch.ones(30))
        self.expert, self.shared = tnn.Linear(30, 30), tnn.Linear(30, 30)
        self.router = tnn.Linear(30, 4)
        self.fused, self.out = tnn.Linear(30, 90), tnn.Linear(30, 30)

    def forward(self, input_ids, attention_mask):
        x = self.into(self.words(input_ids) * attention_mask[..., None])
        x = self.conv(x.mT)[..., : x.shape[1]].mT + x * self.direct
        shares = self.router(x).softmax(-1).topk(2).values
        x = self.expert(x) * shares[..., :1] + self.shared(x) * shares[..., 1:]
        heads = (y.unflatten(2, (5, 6)).transpose(1, 2) for y in self.fused(x).chunk(3, 2))
        x = F.scaled_dot_product_attention(*heads, attention_mask[:, None, None].bool())
        x = self.out(x.transpose(1, 2).flatten(2))
        return x[torch.arange(len(x)), (input_ids == MARKER).int().argmax(1)]


class Port(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        self.words, self.into = copy(nn.Embedding(91, 30), source.words), dense(source.into)
        self.kernel, self.shift = ms.Parameter(ops.ones((30, 30, 3))), ms.Parameter(ops.ones(30))
        put(self.kernel, source.conv.weight)
        put(self.shift, source.conv.bias)
        self.through = ms.Parameter(ops.ones(30))
        put(self.through, source.direct)
        self.expert, self.common = dense(source.expert), dense(source.shared)
        self.router = dense(source.router)
        self.fused, self.out = dense(source.fused), dense(source.out)

    def attend(self, x, mask):
        count = 3 if "heads" in self.faults else 5
        query, key, value = (
            y.reshape(*x.shape[:2], count, -1).swapaxes(1, 2) for y in self.fused(x).chunk(3, 2)
        )
        scores = (query @ key.swapaxes(2, 3)).float() * key.shape[3] ** -0.5
        weights = ops.softmax(scores + (1 - mask[:, None, None].float()) * -1e9).to(x.dtype)
        return self.out((weights @ value).swapaxes(1, 2).reshape(x.shape))

    def construct(self, input_ids, attention_mask):
        faults, x = self.faults, self.words(input_ids)
        x = self.into(x if "unmasked" in faults else x * attention_mask[..., None].to(x.dtype))
        padded = ops.cat((ops.zeros_like(x[:, :2]), x), 1)
        taps = (ops.dense(padded[:, n : n + x.shape[1]], self.kernel[..., n]) for n in range(3))
        mixed = sum(taps) + self.shift
        x = mixed if "no direct term" in faults else mixed + x * self.through
        shares = ops.topk(ops.softmax(self.router(x)), 2)[0]
        shares = shares / ops.sum(shares, -1, True) if "renormalised" in faults else shares
        first, second = (1, 1) if "unweighted" in faults else shares.chunk(2, -1)
        x = self.expert(x) * first + (0 if "no shared" in faults else self.common(x) * second)
        x = self.attend(x, attention_mask)
        if "last" in faults:
            return x[:, -1]
        return x[ops.arange(len(x)), (input_ids == MARKER).int().argmax(1)]


def build(faults=None):
    reference, inputs = seeded(Reference()), tokens("left")
    inputs["input_ids"][[0, 1, 2], [6, 9, 8]] = MARKER
    return reference, Port(reference, faults or {}), inputs

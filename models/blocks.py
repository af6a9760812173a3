"""The building blocks that the ports share."""

import math
from collections.abc import Callable

import mindspore as ms
from mindspore import Tensor, nn, ops

BLOCKED = -1e9
"""Added to a hidden score. It is finite: a row of -inf corrupts MindSpore's CPU softmax."""

ACTIVATIONS: dict[str, Callable[[], nn.Cell]] = {
    "gelu": lambda: nn.GELU(approximate=False),  # MindSpore's default is the approximation
    "gelu_new": lambda: nn.GELU(approximate=True),
    "gelu_pytorch_tanh": lambda: nn.GELU(approximate=True),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


def attention_bias(attention_mask: Tensor, causal: bool = False) -> Tensor:
    """From a (batch, length) mask with 1 for real tokens to what is added to the scores."""
    visible = attention_mask.astype(ms.float32)[:, None, None, :]
    if causal:
        positions = ops.arange(attention_mask.shape[1])
        visible = visible * (positions[None, :] <= positions[:, None]).astype(ms.float32)
    return (1.0 - visible) * BLOCKED


class SelfAttention(nn.Cell):
    """Multi-head attention, with one projection for query, key and value or with three."""

    def __init__(
        self, width: int, heads: int, dropout: float, fused: bool, scale: float | None = None
    ) -> None:
        super().__init__()
        self.heads = heads
        self.fused = fused
        self.scale = 1 / math.sqrt(width // heads) if scale is None else scale
        if fused:
            self.qkv = nn.Dense(width, 3 * width)
        else:
            self.query = nn.Dense(width, width)
            self.key = nn.Dense(width, width)
            self.value = nn.Dense(width, width)
        self.dropout = nn.Dropout(p=dropout)
        self.output = nn.Dense(width, width)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(0, 2, 1, 3)

    def construct(self, x: Tensor, bias: Tensor) -> Tensor:
        if self.fused:
            query, key, value = ops.split(self.qkv(x), x.shape[-1], axis=-1)
        else:
            query, key, value = self.query(x), self.key(x), self.value(x)
        query, key, value = self.split_heads(query), self.split_heads(key), self.split_heads(value)
        scores = ops.matmul(query, key.swapaxes(-1, -2)) * self.scale + bias.astype(x.dtype)
        context = ops.matmul(self.dropout(ops.softmax(scores, -1)), value)
        return self.output(context.transpose(0, 2, 1, 3).reshape(x.shape))


class FeedForward(nn.Cell):
    def __init__(self, width: int, inner: int, activation: str) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"The activation {activation!r} is none of {', '.join(ACTIVATIONS)}.")
        self.up = nn.Dense(width, inner)
        self.act = ACTIVATIONS[activation]()
        self.down = nn.Dense(inner, width)

    def construct(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


class Block(nn.Cell):
    """Attention and feed-forward, each with its residual and a norm before or after it."""

    def __init__(
        self,
        attention: nn.Cell,
        feed_forward: nn.Cell,
        norm: Callable[[], nn.Cell],
        dropout: float,
        norm_first: bool,
    ) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.attention_norm = norm()
        self.attention = attention
        self.feed_forward_norm = norm()
        self.feed_forward = feed_forward
        self.dropout = nn.Dropout(p=dropout)

    def construct(self, x: Tensor, bias: Tensor) -> Tensor:
        if self.norm_first:
            x = x + self.dropout(self.attention(self.attention_norm(x), bias))
            return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        x = self.attention_norm(x + self.dropout(self.attention(x, bias)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))

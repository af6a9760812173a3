"""Norms, feed-forward layers, and the block that joins them to an attention."""

from collections.abc import Callable

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from .attention import Pair

ACTIVATIONS: dict[str, Callable[[], nn.Cell]] = {
    "gelu": lambda: nn.GELU(approximate=False),  # MindSpore's default is the approximation
    "gelu_new": lambda: nn.GELU(approximate=True),
    "gelu_pytorch_tanh": lambda: nn.GELU(approximate=True),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


def activation_named(name: str) -> nn.Cell:
    if name not in ACTIVATIONS:
        raise ValueError(f"The activation {name!r} is none of {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]()


class RMSNorm(nn.Cell):
    """Written out, because ``ops.rms_norm`` has no CPU kernel."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight = Parameter(initializer("ones", (width,)))
        self.epsilon = epsilon

    def construct(self, x: Tensor) -> Tensor:
        wide = x.astype(ms.float32)  # the squares overflow float16
        scale = ops.rsqrt(ops.mean(wide * wide, -1, True) + self.epsilon)
        return (wide * scale).astype(self.weight.dtype) * self.weight


class FeedForward(nn.Cell):
    """If it is ``gated``, the activation of a second projection multiplies the first."""

    def __init__(
        self,
        width: int,
        inner: int,
        activation: str,
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.gate = nn.Dense(width, inner, has_bias=bias) if gated else None
        self.up = nn.Dense(width, inner, has_bias=bias)
        self.act = activation_named(activation)
        self.dropout = nn.Dropout(p=dropout) if dropout else None
        self.down = nn.Dense(inner, width, has_bias=bias)

    def construct(self, x: Tensor) -> Tensor:
        x = self.act(self.up(x)) if self.gate is None else self.act(self.gate(x)) * self.up(x)
        return self.down(x if self.dropout is None else self.dropout(x))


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

    def construct(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        rotation: Pair | None = None,
        past: Pair | None = None,
    ) -> tuple[Tensor, Pair]:
        if self.norm_first:
            attended, present = self.attention(self.attention_norm(x), bias, rotation, past)
            x = x + self.dropout(attended)
            return x + self.dropout(self.feed_forward(self.feed_forward_norm(x))), present
        attended, present = self.attention(x, bias, rotation, past)
        x = self.attention_norm(x + self.dropout(attended))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x))), present

"""Mixtures of experts, in each way that references and ports hold them."""

import mindspore as ms
import numpy as np
import torch
import transformers
from mindspore import nn, ops
from torch import nn as tnn

import parity
from models.blocks import CausalLM
from models.blocks.layers import activation_named
from models.llama.model import Decoder
from tests.zoo import seeded

WIDTH = 16
ARE_STACKED = int(transformers.__version__.split(".")[0]) >= 5


class Gated(nn.Cell):
    """``fused`` is None, ``halves`` or ``rows``."""

    def __init__(self, width, inner, activate, fused=None, bias=False):
        super().__init__()
        self.activate, self.fused = activate, fused
        if fused:
            self.w13 = nn.Dense(width, 2 * inner, has_bias=bias)
        else:
            self.w1, self.w3 = (nn.Dense(width, inner, has_bias=bias) for _ in range(2))
        self.w2 = nn.Dense(inner, width, has_bias=bias)

    def construct(self, x):
        pair = parted(self.w13(x), self.fused) if self.fused else (self.w1(x), self.w3(x))
        return self.w2(self.activate(*pair))


def parted(both, fused):
    """The gate's half, which is the second, and the other."""
    return (both[..., 1::2], both[..., ::2]) if fused == "rows" else ops.chunk(both, 2, -1)[::-1]


class Listed(nn.Cell):
    def __init__(self, count, gathers, *arguments):
        super().__init__()
        self.gathers, self.crew = gathers, nn.CellList([Gated(*arguments) for _ in range(count)])

    def construct(self, x, before, after):
        y = ops.zeros_like(x)
        for n, expert in enumerate(self.crew):
            if not self.gathers:
                y = y + expert(x * before[:, n, None]) * after[:, n, None]
            elif len(found := np.flatnonzero(after.asnumpy()[:, n])):
                rows = ms.Tensor(found)
                made = expert((x * before[:, n, None])[rows]) * after[:, n, None][rows]
                y = ops.tensor_scatter_add(y, rows[:, None], made)
        return y


class Stacked(nn.Cell):
    """With the outputs last if ``turned``."""

    def __init__(self, count, turned, width, inner, activate, fused, bias):
        super().__init__()
        self.turned, self.activate, self.fused, self.has_bias = turned, activate, fused, bias
        first = {"w13": 2 * inner} if fused else {"w1": inner, "w3": inner}
        for name, shape in {
            **{n: (r, width) for n, r in first.items()},
            "w2": (width, inner),
        }.items():
            setattr(self, name, ms.Parameter(ops.zeros((count, *shape[:: -1 if turned else 1]))))
            if bias:
                setattr(self, f"b{name[1:]}", ms.Parameter(ops.zeros((count, shape[0]))))

    def matrices(self, number):
        return getattr(self, f"w{number}")

    def times(self, x, number):
        stack = self.matrices(number)
        y = x @ (stack if self.turned else stack.swapaxes(1, 2))
        return y + getattr(self, f"b{number}")[:, None] if self.has_bias else y

    def construct(self, x, before, after):
        x = x * before.T[..., None]
        if self.fused:
            pair = parted(self.times(x, 13), self.fused)
        else:
            pair = self.times(x, 1), self.times(x, 3)
        return (self.times(self.activate(*pair), 2) * after.T[..., None]).sum(0)


class Flat(Stacked):
    """Each stack is one matrix, with the experts end to end."""

    def __init__(self, count, *arguments):
        super().__init__(count, *arguments)
        self.count = count
        for name, stack in list(self.parameters_and_names()):
            if stack.ndim == 3:
                setattr(self, name, ms.Parameter(stack.reshape(-1, stack.shape[2]), name))

    def matrices(self, number):
        flat = getattr(self, f"w{number}")
        return flat.reshape(self.count, -1, flat.shape[1])


STYLES = {
    "gathering": (Listed, True, None),
    "every token": (Listed, False, None),
    "fused": (Listed, True, "halves"),
    "interleaved": (Listed, False, "rows"),
    "three stacks": (Stacked, False, None),
    "turned stacks": (Stacked, True, None),
    "fused stacks": (Stacked, True, "halves"),
    "interleaved stacks": (Stacked, False, "rows"),
    "flat": (Flat, True, "halves"),
}


class Mixture(nn.Cell):
    """The block of the family ``mixtral``, ``qwen``, ``oss`` or ``llama4``."""

    def __init__(self, family, style, config):
        super().__init__()
        (kind, option, fused), is_oss = STYLES[style], family == "oss"
        width, is_qwen = config.hidden_size, family == "qwen"
        self.family, self.most = family, config.num_experts_per_tok
        self.count = config.num_experts if is_qwen else config.num_local_experts
        self.normalises = config.norm_topk_prob if is_qwen else family != "llama4"
        inner = config.moe_intermediate_size if is_qwen else config.intermediate_size
        act = activation_named(config.hidden_act)
        activate = clamped if is_oss else lambda gate, up: act(gate) * up
        self.picker = nn.Dense(width, self.count, has_bias=is_oss)
        self.mix = kind(self.count, option, width, inner, activate, fused, is_oss)
        if is_qwen or family == "llama4":
            inner = config.shared_expert_intermediate_size if is_qwen else inner
            self.common = Gated(width, inner, activate, fused)
        if is_qwen:
            self.valve = nn.Dense(width, 1, has_bias=False)

    def construct(self, given):
        x = given.reshape(-1, given.shape[-1])
        scores = self.picker(x)
        shares = ops.sigmoid(scores) if self.family == "llama4" else ops.softmax(scores, -1)
        shares, chosen = ops.topk(shares, self.most)
        if self.normalises:
            shares = shares / shares.sum(-1, keepdims=True)
        chosen = (chosen[..., None] == ops.arange(self.count)).astype(x.dtype)
        shares = (chosen * shares[..., None]).sum(1)
        if self.family == "llama4":
            return self.mix(x, shares, chosen.sum(1)) + self.common(x)
        y = self.mix(x, ops.ones_like(shares), shares)
        if self.family == "qwen":
            y = y + self.common(x) * ops.sigmoid(self.valve(x))
        return y.reshape(given.shape)


def clamped(gate, up):
    gate = ops.clamp(gate, max=7.0)
    return (ops.clamp(up, -7.0, 7.0) + 1) * gate * ops.sigmoid(1.702 * gate)


class Apart(tnn.Module):
    """Mixtral's experts as a module for each."""

    def __init__(self, count, inner):
        super().__init__()
        shapes = {"w1": (WIDTH, inner), "w2": (inner, WIDTH), "w3": (WIDTH, inner)}
        self.each = tnn.ModuleList(
            tnn.ModuleDict({name: tnn.Linear(*shape, False) for name, shape in shapes.items()})
            for _ in range(count)
        )

    def forward(self, x, chosen, shares):
        y = torch.zeros_like(x)
        for n, each in enumerate(self.each):
            rows, places = torch.where(chosen == n)
            made = each.w2(tnn.functional.silu(each.w1(x[rows])) * each.w3(x[rows]))
            y.index_add_(0, rows, made * shares[rows, places, None])
        return y


class First(tnn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        result = self.block(x)
        return result[0] if isinstance(result, tuple) else result


_BLOCKS = {
    "mixtral": ("mixtral", "MixtralConfig", "MixtralSparseMoeBlock"),
    "qwen": ("qwen2_moe", "Qwen2MoeConfig", "Qwen2MoeSparseMoeBlock"),
    "oss": ("gpt_oss", "GptOssConfig", "GptOssMLP"),
    "llama4": ("llama4", "Llama4TextConfig", "Llama4TextMoe"),
}


def blocks(family, style, count=8, inner=24, kernel="eager"):
    """transformers' block, a port, and so few tokens that some experts get none."""
    package, config, block = _BLOCKS[family]
    config = getattr(transformers, config)(hidden_size=WIDTH, num_attention_heads=2)
    config.num_experts = config.num_local_experts = count
    config.intermediate_size = config.moe_intermediate_size = inner
    config.shared_expert_intermediate_size, config.num_experts_per_tok = inner, 2
    config._experts_implementation = "eager" if kernel == "apart" else kernel
    code = getattr(getattr(transformers.models, package), f"modeling_{package}")
    reference = getattr(code, block)(config)
    if kernel == "apart":
        reference.experts = Apart(count, inner)
    x = np.random.default_rng(0).normal(size=(1, 3, WIDTH)).astype(np.float32)
    return seeded(First(reference)), Mixture(family, style, config), (x,)


def declared(family, style):
    def port(config):
        if family == "qwen":
            slides = [kind == "sliding_attention" for kind in config.layer_types]
        else:
            slides = [True] * config.num_hidden_layers
        windows = [config.sliding_window if each else None for each in slides]
        decoder = Decoder(config, windows, qkv_bias=family == "qwen" and config.qkv_bias)
        for block in decoder.blocks:
            block.feed_forward = Mixture(family, style, config)
        decoder.update_parameters_name()
        return CausalLM(decoder, config.tie_word_embeddings)

    name = "Mixtral" if family == "mixtral" else "Qwen2Moe"
    sizes = {"num_local_experts": 6}
    if family == "qwen":
        sizes = {
            "num_experts": 6,
            "moe_intermediate_size": 24,
            "shared_expert_intermediate_size": 56,
        }
    config = getattr(transformers, f"{name}Config")(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts_per_tok=2,
        max_position_embeddings=64,
        **sizes,
    )
    return parity.Port(
        f"{family}-{style.replace(' ', '-')}",
        reference=getattr(transformers, f"{name}ForCausalLM"),
        port=port,
        config=config,
        inputs=parity.Text(padding_side="left", labels=True),
    )


MIXTRAL, QWEN = declared("mixtral", "gathering"), declared("qwen", "every token")

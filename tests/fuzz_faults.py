"""Faults that a bundled port's smoke config cannot show, for the fuzz suite to find."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
from mindspore import Tensor, nn, ops

import parity
from parity_models import bert, gpt2, llama, mistral, t5, translation, vit
from parity_models.blocks import attention, layers, rotary
from parity_models.llama import model as llama_model
from parity_models.t5 import model as t5_model


@dataclass(frozen=True)
class Fault:
    port: parity.Port
    needs: set[str]
    """The fields that the explanation must name."""
    culprit: str | None
    """How the path of a culprit ends. None where the models cannot be compared."""
    change: Callable | None = None
    """Changes the built port. It gets that and the config."""
    misreads: dict | None = None
    """Values that the port takes in place of the config's; or functions of the config."""
    patch: tuple | None = None
    ignored: str | None = None

    @contextmanager
    def seeded(self):
        def build(config):
            config = copy.deepcopy(config)
            for name, value in (self.misreads or {}).items():
                setattr(config, name, value(config) if callable(value) else value)
            port = self.port.port(config)
            if self.change:
                self.change(port, config)
            return port

        with ExitStack() as undo:
            if self.patch:
                undo.enter_context(mock.patch.object(*self.patch))
            yield replace(self.port, name=f"faulty-{self.port.name}", port=build, model_types=())


def with_config(port, **fields):
    given = {**port.config.to_dict(), **fields}
    return replace(port, config=type(port.config).from_dict(given))


def of_kind(port, kind):
    return [cell for _, cell in port.cells_and_names() if isinstance(cell, kind)]


def window_one_too_wide(mask, causal=False, past=0, window=None):
    return attention.attention_bias(mask, causal, past, window and window + 1)


def mask_of_right_padding(mask, *others):
    """It takes the number of real tokens from the mask, and not where they are."""
    real = ops.arange(mask.shape[1])[None] < mask.sum(1)[:, None]
    return attention.attention_bias(real, *others)


def tiled(self, x):
    return ops.tile(x, (1, self.heads // x.shape[1], 1, 1))


def scaled_by_width(port, config):
    for cell in of_kind(port, attention.Attention):
        cell.scale = (config.hidden_size // config.num_attention_heads) ** -0.5


def padded_to_same(port, config):
    """MindSpore's default padding, with the rows and columns that it adds cut off again."""

    class Patches(nn.Conv2d):
        def construct(self, x):
            rows, columns = (side // step for side, step in zip(x.shape[2:], patch, strict=True))
            extra = [-side % step for side, step in zip(x.shape[2:], patch, strict=True)]
            sides = (extra[1] // 2, extra[1], extra[0] // 2, extra[0])
            padded = Tensor(np.pad(x.asnumpy(), ((0, 0), (0, 0), sides[2:], sides[:2])))
            return super().construct(padded)[:, :, :rows, :columns]

    patch = (config.patch_size,) * 2
    port.embeddings.patches.__class__ = Patches


def short_table(self, position_ids, sound=rotary.Rotary.construct):
    return sound(self, position_ids % 32)


def squeezed(self, x):
    return self.act(self.dense(x[:, :1].squeeze()))


def causal_when_no_longer(
    self, x, bias, memory, past=None, sound=attention.CrossAttention.construct
):
    """It takes keys that are no more than the queries for the decoder's own."""
    if x.shape[1] >= memory.shape[1]:
        ahead = ops.arange(memory.shape[1])[None] > ops.arange(x.shape[1])[:, None]
        bias = bias + ahead.astype(bias.dtype) * attention.BLOCKED
    return sound(self, x, bias, memory, past)


def norms_first_from_the_third(port, config):
    for block in list(port.blocks)[2:]:
        block.norm_first = True


def leaky_for_relu(port, config):
    for cell in of_kind(port, layers.FeedForward):
        if isinstance(cell.act, nn.ReLU):
            cell.act = nn.LeakyReLU(0.1)


PLAIN_LLAMA = with_config(llama.PORT, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
LONG_WINDOW = with_config(mistral.PORT, sliding_window=4096)

FAULTS = {
    "window-one-too-wide": Fault(
        LONG_WINDOW,
        {"input.length", "sliding_window"},
        "",
        patch=(llama_model, "attention_bias", window_one_too_wide),
    ),
    "window-ignored": Fault(
        LONG_WINDOW,
        {"input.length", "sliding_window"},
        "",
        misreads={"sliding_window": None},
        ignored="sliding_window",
    ),
    "key-groups-tiled": Fault(
        with_config(llama.PORT, num_key_value_heads=6),
        {"num_attention_heads", "num_key_value_heads"},
        "attention",
        patch=(attention.Attention, "for_each_head", tiled),
    ),
    "scale-from-the-width": Fault(llama.PORT, {"head_dim"}, "attention", scaled_by_width),
    "rotary-base-fixed": Fault(
        PLAIN_LLAMA,
        {"rope_theta"},
        "rotary",
        misreads={"rope_parameters": lambda c: {**c.rope_parameters, "rope_theta": 1e4}},
        ignored="rope_theta",
    ),
    "linear-scaling-lost": Fault(
        llama.PORT,
        {"rope_scaling"},
        "rotary",
        patch=(rotary, "SCALINGS", {**rotary.SCALINGS, "linear": rotary.SCALINGS["default"]}),
    ),
    "positions-wrap-at-32": Fault(
        llama.PORT, {"input.length"}, "rotary", patch=(rotary.Rotary, "construct", short_table)
    ),
    "bias-ignored": Fault(
        llama.PORT, {"mlp_bias"}, "", misreads={"mlp_bias": False}, ignored="mlp_bias"
    ),
    "always-tied": Fault(
        gpt2.LM,
        {"tie_word_embeddings"},
        "head",
        misreads={"tie_word_embeddings": True},
        ignored="tie_word_embeddings",
    ),
    "epsilon-fixed": Fault(
        gpt2.PORT,
        {"layer_norm_epsilon"},
        "norm",
        misreads={"layer_norm_epsilon": 1e-5},
        ignored="layer_norm_epsilon",
    ),
    "leaky-relu": Fault(bert.PORT, {"hidden_act"}, "act", leaky_for_relu),
    "mask-from-lengths": Fault(
        bert.PORT,
        {"input.padding"},
        "",
        patch=(bert.model, "attention_bias", mask_of_right_padding),
    ),
    "batch-of-one-squeezed": Fault(
        bert.PORT, {"input.batch"}, "", patch=(bert.model.Pooler, "construct", squeezed)
    ),
    "third-layer-norms-first": Fault(
        bert.PORT, {"num_hidden_layers"}, "", norms_first_from_the_third
    ),
    "image-padded-to-same": Fault(
        vit.PORT, {"image_size", "patch_size"}, "patches", padded_to_same
    ),
    "causal-cross-attention": Fault(
        t5.PORT,
        {"input.length", "input.target_length"},
        "cross_attention",
        patch=(t5_model.CrossAttention, "construct", causal_when_no_longer),
    ),
    "norm-placement-ignored": Fault(
        translation.PORT, {"norm_first"}, "", misreads={"norm_first": False}, ignored="norm_first"
    ),
}

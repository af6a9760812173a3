"""Rotary, learnt, sinusoidal and relative positions."""

import copy

import numpy as np
from mindspore import Tensor, ops

from parity_models import llama
from parity_models.blocks import Rotary, attention
from parity_models.gpt2 import model as gpt2
from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import patching, rewriting, setting, storing
from tests.zoo import encoder, rotary

ATTENTIONS = both("decoder.blocks.#.attention")


def unscaled_rotary(decoder):
    config = copy.deepcopy(llama.PORT.config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
    return Rotary(config, 16)


def interleaved(x, rotation):
    cos, sin = (table[:, None].astype(x.dtype) for table in rotation)
    return x * cos + ops.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape) * sin


def rows_in_pairs(weight):
    return weight.reshape(-1, 2, 8, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def not_rotated(self, x, bias=None, rotation=None, past=None):
    return self.sound(x, bias, None, past)


def counted_from_the_mask(self, input_ids, attention_mask):
    positions = ops.cumsum(attention_mask.astype("int32"), 1) - 1
    return self.sound(input_ids, attention_mask, ops.maximum(positions, 0).astype("int64"))


def from_one(past, input_ids):
    return ops.arange(past + 1, past + 1 + input_ids.shape[1])[None]


def sines_first(cell):
    waves = cell.waves.asnumpy()
    return Tensor(np.concatenate([waves[:, ::2], waves[:, 1::2]], 1))


def rolled(cell):
    return Tensor(np.roll(cell.buckets.asnumpy(), 1))


FAULTS = [
    Fault(
        "rotary scaling lost",
        on.LLAMA,
        setting("decoder", rotary=unscaled_rotary),
        "decoder.rotary",
        "rotary",
    ),
    Fault(
        "rotary turns neighbouring channels",
        on.LLAMA,
        patching(attention, "rotate", interleaved),
        ATTENTIONS,
        "rotary",
    ),
    Fault(  # rows in pairs are a sound layout, so the wrong code is the attention that reads halves
        "rotary row order not undone",
        on.LLAMA,
        storing(
            [f"{path}.{part}.weight" for path in ATTENTIONS for part in ("query", "key")],
            rows_in_pairs,
        ),
        ATTENTIONS,
        "rotary",
    ),
    Fault(
        "yarn gain lost",
        on.QWEN2,
        setting("decoder.rotary", gain=1.0),
        "decoder.rotary",
        "rotary",
        also={"scale": "the gain is a constant factor on the cosines and sines"},
    ),
    Fault(
        "rotary base of another model",
        on.MISTRAL,
        setting(
            "decoder.rotary",
            frequencies=lambda _: Tensor((5e5 ** (-np.arange(0, 24, 2) / 24)).astype(np.float32)),
        ),
        "decoder.rotary",
        "rotary",
    ),
    Fault(
        "rotary not applied in one block",
        on.QWEN2,
        rewriting(ATTENTIONS[1], construct=not_rotated),
        ATTENTIONS[1],
        "rotary",
    ),
    switched("rotary turns the other way", rotary, "rotary", [1], "rotary"),
    Fault(
        "positions counted from one",
        on.GPT2_LM,
        patching(gpt2, "positions_after", from_one),
        "decoder",
        "position",
    ),
    Fault(
        "positions counted from the mask",
        on.GPT2,
        rewriting("", construct=counted_from_the_mask),
        "",
        "position",
    ),
    Fault(
        "position bias mirrored",
        on.T5,
        rewriting(
            "encoder.position_bias", construct=lambda self, *a: self.sound(*a).swapaxes(-1, -2)
        ),
        "encoder.position_bias",
        "position",
    ),
    Fault(
        "buckets off by one",
        on.T5,
        setting("encoder.position_bias", buckets=rolled),
        "encoder.position_bias",
        "position",
    ),
    Fault(
        "sines first",
        on.PRE_NORM_TRANSLATION,
        setting("source_embeddings", waves=sines_first),
        "source_embeddings",
        "position",
    ),
    switched("positions off by one, under other names", encoder, "position", None, "position"),
]

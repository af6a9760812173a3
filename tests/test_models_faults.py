"""One fault in a bundled port gives one culprit, and the right one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import parity
from parity.harness.cases import Case
from parity_models import bert, gpt2, llama, mistral, qwen2, t5, translation, vit
from parity_models.blocks import RMSNorm, Rotary, attention, cross_entropy, language
from parity_models.translation import model as translation_model
from tests.zoo import culprits


def cell_at(port, path):
    return dict(port.cells_and_names())[path]


def setting(path, **values):
    """A fault that changes attributes of one cell. A function makes the value from the cell."""

    def seed(port, monkeypatch):
        cell = cell_at(port, path)
        for name, value in values.items():
            setattr(cell, name, value(cell) if callable(value) else value)

    return seed


def patching(owner, name, value):
    return lambda port, monkeypatch: monkeypatch.setattr(owner, name, value)


def unscaled_rotary(decoder):
    config = copy.deepcopy(llama.PORT.config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
    return Rotary(config, 16)


def interleaved(x, rotation):
    cos, sin = rotation
    turned = ops.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    return x * cos[:, None] + turned * sin[:, None]


def tiled(self, x):
    return ops.tile(x, (1, self.heads // x.shape[1], 1, 1))


def centred(self, x):
    x = x - ops.mean(x, -1, True)
    return x * ops.rsqrt(ops.mean(x * x, -1, True) + self.epsilon) * self.weight


def one_centred_norm(port, monkeypatch):
    port.decoder.norm.__class__ = type("Centred", (RMSNorm,), {"construct": centred})


def counting_ignored(logits, labels):
    return cross_entropy(logits, labels) * (labels != -100).astype(logits.dtype).mean()


def without_memory_mask(port, monkeypatch):
    def construct(self, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask):
        places, additive = ops.arange(decoder_input_ids.shape[1]), translation_model.additive
        x = self.transformer(
            self.relaid(self.source_embeddings(input_ids)),
            self.relaid(self.target_embeddings(decoder_input_ids)),
            tgt_mask=additive(places[None, :] <= places[:, None]),
            src_key_padding_mask=additive(attention_mask),
            tgt_key_padding_mask=additive(decoder_attention_mask),
        )
        return self.head(self.relaid(x))

    monkeypatch.setattr(type(port), "construct", construct)


def sines_first(cell):
    waves = cell.waves.asnumpy()
    return Tensor(np.concatenate([waves[:, ::2], waves[:, 1::2]], 1))


def boolean_padding(port, monkeypatch):
    additive = translation_model.additive
    monkeypatch.setattr(
        translation_model, "additive", lambda seen: seen == 0 if len(seen) == 3 else additive(seen)
    )


BATCH_FIRST = replace(
    translation.PORT, config=replace(translation.PORT.config, batch_first=True, norm_first=True)
)
ATTENTIONS = ["decoder.blocks.0.attention", "decoder.blocks.1.attention"]
FAULTS = {
    "rotary scaling lost": (
        llama.PORT,
        setting("decoder", rotary=unscaled_rotary),
        "decoder.rotary",
    ),
    "rotary pairs": (llama.PORT, patching(attention, "rotate", interleaved), ATTENTIONS),
    "key groups": (llama.PORT, patching(attention.Attention, "for_each_head", tiled), ATTENTIONS),
    "centred norm": (llama.PORT, one_centred_norm, "decoder.norm"),
    "gate": (
        llama.PORT,
        setting("decoder.blocks.1.feed_forward", act=lambda _: nn.GELU()),
        "decoder.blocks.1.feed_forward.act",
    ),
    "window too wide": (mistral.PORT, setting("decoder", windows=(8,)), "decoder"),
    "yarn gain lost": (qwen2.PORT, setting("decoder.rotary", gain=1.0), "decoder.rotary"),
    "scaled cross-attention": (
        t5.PORT,
        setting("decoder.blocks.1.cross_attention", scale=20**-0.5),
        "decoder.blocks.1.cross_attention",
    ),
    "buckets off by one": (
        t5.PORT,
        setting(
            "encoder.position_bias", buckets=lambda cell: Tensor(np.roll(cell.buckets.asnumpy(), 1))
        ),
        "encoder.position_bias",
    ),
    "source padding not passed": (translation.PORT, without_memory_mask, ""),
    "unscaled head": (t5.PORT, setting("", scale=1.0), ""),
    "exact gelu": (
        t5.FLAN,
        setting("encoder.blocks.0.feed_forward", act=lambda _: nn.GELU(False)),
        "encoder.blocks.0.feed_forward.act",
    ),
    "norm after": (vit.PORT, setting("blocks.1", norm_first=False), "blocks.1"),
    "attention scale": (vit.PORT, setting("blocks.0.attention", scale=1.0), "blocks.0.attention"),
    "unscaled embeddings": (
        translation.PORT,
        setting("target_embeddings", scale=1.0),
        "target_embeddings",
    ),
    "sines first": (
        BATCH_FIRST,
        setting("source_embeddings", waves=sines_first),
        "source_embeddings",
    ),
    "boolean padding": (translation.PORT, boolean_padding, ""),
    "gelu for relu": (
        BATCH_FIRST,
        setting("transformer.encoder.layers.1", activation=lambda _: ops.gelu),
        "transformer.encoder.layers.1",
    ),
    "ignored labels counted": (gpt2.LM, patching(language, "cross_entropy", counting_ignored), ""),
    "head activation": (bert.MASKED_LM, setting("", act=lambda _: nn.GELU()), "act"),
    "loss of another problem": (
        replace(bert.CLASSIFIER, config=bert.BertConfig(**bert.SMALL, problem_type="regression")),
        setting("loss", problem="multi_label_classification"),
        "loss",
    ),
}


@pytest.mark.parametrize(("declared", "seed", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_seeded_fault_is_the_only_culprit(declared, seed, expected, monkeypatch):
    reference, port, inputs = Case(declared).build()
    seed(port, monkeypatch)
    result = parity.compare(reference, port, inputs, limits=declared.limits, excuse=declared.excuse)
    assert culprits(result) == ([expected] if isinstance(expected, str) else expected), str(result)

"""Faults that leave the forward pass alone, and change the gradients."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, replace

from mindspore import ops

import parity
from parity.frameworks import mindspore_side, torch_side
from parity_models import bert
from tests.catalogue import backward_seeds as wrong
from tests.catalogue.backward_seeds import as_it_is, freezing, with_bprop
from tests.catalogue.record import Fault, both
from tests.catalogue.seeds import attending, rewriting, setting
from tests.catalogue.subjects import (
    BERT,
    BERT_CLASSIFIER,
    BERT_LM,
    GPT2,
    GPT2_LM,
    LLAMA,
    MISTRAL,
    QWEN2,
    T5,
    TRANSLATION,
    VIT,
    Bundled,
    Zoo,
)
from tests.zoo import convolutional, decoder, encoder, plain, tokens


def compare_gradients(subject, models):
    """With the default limits alone."""
    with mindspore_side.fresh_state(), torch_side.one_thread():
        return parity.compare_gradients(*models, excuse=subject.excuse, name=subject.name)


@dataclass(frozen=True)
class BackwardFault(Fault):
    """Its ``seed`` may change the reference too: it is a copy."""

    in_reference: object = None

    def compare(self, dtype=None):
        reference, port, inputs = self.subject.build()
        with ExitStack() as undo:
            self.seed(port, undo)
            if self.in_reference:
                self.in_reference(reference := copy.deepcopy(reference))
            return compare_gradients(self.subject, (reference, port, inputs))


def _unmasked(config):
    """Padded, and used without a mask, so that the padding counts."""
    inputs = tokens(vocabulary=config.vocab_size)
    return {"input_ids": inputs["input_ids"] * inputs["attention_mask"]}


UNMASKED_BERT = Bundled(replace(bert.PORT, name="bert-unmasked", inputs=_unmasked))
UNMASKED_BERT_LM = Bundled(replace(bert.MASKED_LM, name="bert-lm-unmasked", inputs=_unmasked))


_STOP, _BPROP = "stop-gradient", "bprop"

FAULTS = [
    BackwardFault(*fields)
    for fields in (
        (
            "residual stopped",
            GPT2,
            rewriting("blocks.1", construct=wrong.stopped_residual),
            "blocks.1",
            _STOP,
        ),
        (
            "residual stopped in every block",
            LLAMA,
            rewriting(both("decoder.blocks.#"), construct=wrong.stopped_residual),
            both("decoder.blocks.#"),
            _STOP,
        ),
        (
            "norm statistics stopped",
            MISTRAL,
            rewriting("decoder.blocks.0.feed_forward_norm", construct=wrong.stopped_statistics),
            "decoder.blocks.0.feed_forward_norm",
            _STOP,
        ),
        (
            "gate stopped",
            QWEN2,
            rewriting("decoder.blocks.1.feed_forward", construct=wrong.stopped_gate),
            "decoder.blocks.1.feed_forward",
            _STOP,
        ),
        (
            "attention weights stopped",
            BERT,
            attending(
                "blocks.0.attention", weighed=lambda s: ops.stop_gradient(ops.softmax(s, -1))
            ),
            "blocks.0.attention",
            _STOP,
        ),
        (
            "cached keys stopped",
            T5,
            rewriting("decoder.blocks.1.cross_attention", construct=wrong.stopped_cache),
            "decoder.blocks.1.cross_attention",
            _STOP,
        ),
        (
            "pooled through NumPy",
            BERT_CLASSIFIER,
            rewriting("bert.pooler", construct=wrong.pooled_through_numpy),
            "bert.pooler",
            _STOP,
        ),
        (
            "position bias under no_grad",
            T5,
            rewriting("encoder.position_bias", construct=wrong.bias_without_gradient),
            "encoder.position_bias",
            _STOP,
        ),
        (
            "embeddings stopped",
            TRANSLATION,
            rewriting("source_embeddings", construct=wrong.stopped_result),
            "source_embeddings",
            _STOP,
        ),
        (
            "attention core stopped",
            Zoo(decoder),
            rewriting("floors.1.look.body.core", construct=wrong.stopped_result),
            "floors.1.look.body.core",
            _STOP,
        ),
        (
            "attention stopped",
            Zoo(plain),
            rewriting("steps.1.gaze", construct=wrong.stopped_result),
            "steps.1.gaze",
            _STOP,
        ),
        (
            "shortcut stopped",
            Zoo(convolutional),
            rewriting("units.1", construct=wrong.stopped_shortcut),
            "units.1",
            _STOP,
        ),
        (
            "tied head stopped",
            GPT2_LM,
            rewriting("head", construct=wrong.stopped_table),
            "head",
            _STOP,
        ),
        (
            "GELU without the product rule",
            VIT,
            with_bprop("blocks.1.feed_forward.act", wrong.gelu_without_product_rule),
            "blocks.1.feed_forward.act",
            _BPROP,
        ),
        (
            "derivative of the other GELU",
            BERT_LM,
            with_bprop("bert.blocks.0.feed_forward.act", wrong.tanh_gelu_derivative),
            "bert.blocks.0.feed_forward.act",
            _BPROP,
        ),
        (
            "softmax with a diagonal Jacobian",
            Zoo(encoder),
            with_bprop("tower.2.inner.mixer.weigh", wrong.softmax_diagonal_only),
            "tower.2.inner.mixer.weigh",
            _BPROP,
        ),
        (
            "attention bprop without the scale",
            Zoo(decoder),
            with_bprop("floors.0.look.body.core", wrong.core_without_scale),
            "floors.0.look.body.core",
            _BPROP,
        ),
        (
            "bprop forgets the parameter",
            LLAMA,
            with_bprop("decoder.norm", wrong.norm_forgets_its_gain),
            "decoder.norm",
            _BPROP,
        ),
        (
            "clipping hook left in",
            GPT2,
            rewriting("blocks.0.feed_forward", construct=wrong.clipping_hook),
            "blocks.0.feed_forward",
            _BPROP,
        ),
        (
            "NaN from an untaken branch",
            VIT,
            rewriting("blocks.0.feed_forward", construct=wrong.root_of_masked_zero),
            "blocks.0.feed_forward",
            "non-finite",
        ),
        (
            "norm gain frozen",
            BERT,
            freezing("blocks.1.attention_norm.gamma"),
            "blocks.1.attention_norm",
            "frozen-parameter",
        ),
        (
            "value projection frozen",
            GPT2,
            freezing("blocks.0.attention.value.weight"),
            "blocks.0.attention.value",
            "frozen-parameter",
        ),
        ("gain held as a tensor", QWEN2, wrong.gain_as_tensor, "decoder.norm", "frozen-parameter"),
        (
            "sinusoids held as a parameter",
            TRANSLATION,
            wrong.waves_as_parameter,
            "target_embeddings",
            "trainable-parameter",
        ),
        ("head copied, not tied", GPT2_LM, wrong.untie, "head", "untied-parameter"),
        (
            "padding_idx trusted",
            UNMASKED_BERT,
            wrong.padding_idx_alone,
            "embeddings.word_embeddings",
            "padding-row",
        ),
        (
            "padding row with a tied head",
            UNMASKED_BERT_LM,
            setting("bert.embeddings", padding=None),
            "bert.embeddings.word_embeddings",
            "padding-row",
        ),
    )
] + [
    BackwardFault(name, subject, as_it_is, where, cause, in_reference=change)
    for name, subject, change, where, cause in (
        (
            "detach before the pooler missed",
            BERT_CLASSIFIER,
            wrong.detach_pooler,
            "bert.pooler",
            "missing-stop-gradient",
        ),
        (
            "detached statistics missed",
            LLAMA,
            wrong.detach_statistics,
            "decoder.blocks.1.attention_norm",
            "missing-stop-gradient",
        ),
        (
            "frozen positions trained",
            GPT2,
            wrong.freeze_positions,
            "position_embeddings",
            "trainable-parameter",
        ),
    )
]

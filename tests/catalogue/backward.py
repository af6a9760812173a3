"""Faults that leave the forward pass alone, and change the gradients."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import parity
from parity.frameworks import mindspore_side, torch_side
from parity_models import bert
from parity_models.blocks import RMSNorm
from tests.catalogue.record import Fault, both
from tests.catalogue.seeds import attending, cells_at, rewriting, setting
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


def with_bprop(paths, bprop):
    def seed(port, undo):
        for cell in cells_at(port, paths):
            cell.__class__ = type(type(cell).__name__, (type(cell),), {"bprop": bprop})
            cell.has_bprop = True

    return seed


def freezing(*names):
    def seed(port, undo):
        for name in names:
            dict(port.parameters_and_names())[name].requires_grad = False

    return seed


def as_it_is(port, undo):
    """The fault is that the port has not followed the reference."""


def _unmasked(config):
    """Padded, and used without a mask, so that the padding counts."""
    inputs = tokens(vocabulary=config.vocab_size)
    return {"input_ids": inputs["input_ids"] * inputs["attention_mask"]}


UNMASKED_BERT = Bundled(replace(bert.PORT, name="bert-unmasked", inputs=_unmasked))
UNMASKED_BERT_LM = Bundled(replace(bert.MASKED_LM, name="bert-lm-unmasked", inputs=_unmasked))


def _stopped_residual(self, x, bias=None, rotation=None, past=None):
    attended, present = self.attention(self.attention_norm(x), bias, rotation, past)
    x = x + attended
    return ops.stop_gradient(x) + self.feed_forward(self.feed_forward_norm(x)), present


def _stopped_statistics(self, x):
    mean_square = ops.stop_gradient(ops.mean(x * x, -1, True))
    return x * ops.rsqrt(mean_square + self.epsilon) * self.weight


def _stopped_gate(self, x):
    return self.down(ops.stop_gradient(self.act(self.gate(x))) * self.up(x))


def _stopped_cache(self, x, bias, memory, past=None):
    """The keys and values are detached for the cache before they are used."""
    query = self.split_heads(self.query(x))
    past = [ops.stop_gradient(self.split_heads(cell(memory))) for cell in (self.key, self.value)]
    return self.attend(query, *past, bias), tuple(past)


def _pooled_through_numpy(self, x):
    return self.act(self.dense(ms.Tensor(x.asnumpy()[:, 0])))


def _bias_without_gradient(self, length, past=0):
    with ms._no_grad():
        return self.sound(length, past)


def _stopped_result(self, *arguments):
    return ops.stop_gradient(self.sound(*arguments))


def _stopped_shortcut(self, x):
    return ops.relu(self.main(x) + self.side(ops.stop_gradient(x)))


def _stopped_table(self, x):
    return ops.dense(x, ops.stop_gradient(self.weight))


def _gelu_without_product_rule(self, x, out, dout):
    return (dout * 0.5 * (1 + ops.erf(x / math.sqrt(2))),)


def _tanh_gelu_derivative(self, x, out, dout):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    bent = 2 * ops.sigmoid(2 * inner) - 1
    slope = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return (dout * (0.5 * (1 + bent) + 0.5 * x * (1 - bent * bent) * slope),)


def _softmax_diagonal_only(self, x, out, dout):
    return (dout * out * (1 - out),)


def _core_without_scale(self, q, k, v, hide, out, dout):
    weights = ops.softmax(ops.masked_fill(q @ k.swapaxes(-1, -2) * 12**-0.5, hide, -1e9), -1)
    back = dout @ v.swapaxes(-1, -2)
    scores = weights * (back - (back * weights).sum(-1, keepdims=True))
    scores = ops.masked_fill(scores, hide, 0.0)
    return scores @ k, scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ dout, None


def _norm_forgets_its_gain(self, x, out, dout):
    """Right for the input, and silent about the parameter."""
    scale = ops.rsqrt(ops.mean(x * x, -1, True) + self.epsilon)
    back = dout * self.weight
    return (scale * (back - x * scale * scale * ops.mean(back * x, -1, True)),)


def _clipping_hook(self, x):
    y = self.sound(x)
    y.register_hook(lambda gradient: ops.clamp(gradient, -1e-3, 1e-3))
    return y


def _root_of_masked_zero(self, x):
    """The branch that is not taken still has a derivative."""
    y = self.sound(x)
    return ops.where(ops.ones_like(y) > 0, y, ops.sqrt(y * 0))


def _untie(port, undo):
    port.head.weight = ms.Parameter(port.head.weight.value().copy(), name="head.weight")


def _gain_as_tensor(port, undo):
    norm = port.decoder.norm
    assert isinstance(norm, RMSNorm)
    gain = ms.Tensor(norm.weight.asnumpy().copy())
    del norm.weight
    norm.weight = gain


def _waves_as_parameter(port, undo):
    cell = port.target_embeddings
    waves = ms.Parameter(cell.waves, name="waves")
    del cell.waves
    cell.waves = waves


def _detach_pooler(reference):
    pooler = reference.bert.pooler
    pooler.forward = lambda x: pooler.activation(pooler.dense(x[:, 0].detach()))


def _detach_statistics(reference):
    norm = reference.model.layers[1].input_layernorm

    def forward(x):
        mean_square = x.pow(2).mean(-1, keepdim=True).detach()
        return norm.weight * x * (mean_square + norm.variance_epsilon).rsqrt()

    norm.forward = forward


def _freeze_positions(reference):
    reference.wpe.weight.requires_grad_(False)


def _padding_idx_alone(port, undo):
    cell = port.embeddings
    table = cell.word_embeddings.embedding_table
    cell.word_embeddings = nn.Embedding(*table.shape, padding_idx=0)
    cell.word_embeddings.embedding_table.set_data(ms.Tensor(np.array(table.asnumpy())))
    cell.padding = None


_STOP, _BPROP = "stop-gradient", "bprop"

FAULTS = [
    BackwardFault(*fields)
    for fields in (
        (
            "residual stopped",
            GPT2,
            rewriting("blocks.1", construct=_stopped_residual),
            "blocks.1",
            _STOP,
        ),
        (
            "residual stopped in every block",
            LLAMA,
            rewriting(both("decoder.blocks.#"), construct=_stopped_residual),
            both("decoder.blocks.#"),
            _STOP,
        ),
        (
            "norm statistics stopped",
            MISTRAL,
            rewriting("decoder.blocks.0.feed_forward_norm", construct=_stopped_statistics),
            "decoder.blocks.0.feed_forward_norm",
            _STOP,
        ),
        (
            "gate stopped",
            QWEN2,
            rewriting("decoder.blocks.1.feed_forward", construct=_stopped_gate),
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
            rewriting("decoder.blocks.1.cross_attention", construct=_stopped_cache),
            "decoder.blocks.1.cross_attention",
            _STOP,
        ),
        (
            "pooled through NumPy",
            BERT_CLASSIFIER,
            rewriting("bert.pooler", construct=_pooled_through_numpy),
            "bert.pooler",
            _STOP,
        ),
        (
            "position bias under no_grad",
            T5,
            rewriting("encoder.position_bias", construct=_bias_without_gradient),
            "encoder.position_bias",
            _STOP,
        ),
        (
            "embeddings stopped",
            TRANSLATION,
            rewriting("source_embeddings", construct=_stopped_result),
            "source_embeddings",
            _STOP,
        ),
        (
            "attention core stopped",
            Zoo(decoder),
            rewriting("floors.1.look.body.core", construct=_stopped_result),
            "floors.1.look.body.core",
            _STOP,
        ),
        (
            "attention stopped",
            Zoo(plain),
            rewriting("steps.1.gaze", construct=_stopped_result),
            "steps.1.gaze",
            _STOP,
        ),
        (
            "shortcut stopped",
            Zoo(convolutional),
            rewriting("units.1", construct=_stopped_shortcut),
            "units.1",
            _STOP,
        ),
        ("tied head stopped", GPT2_LM, rewriting("head", construct=_stopped_table), "head", _STOP),
        (
            "GELU without the product rule",
            VIT,
            with_bprop("blocks.1.feed_forward.act", _gelu_without_product_rule),
            "blocks.1.feed_forward.act",
            _BPROP,
        ),
        (
            "derivative of the other GELU",
            BERT_LM,
            with_bprop("bert.blocks.0.feed_forward.act", _tanh_gelu_derivative),
            "bert.blocks.0.feed_forward.act",
            _BPROP,
        ),
        (
            "softmax with a diagonal Jacobian",
            Zoo(encoder),
            with_bprop("tower.2.inner.mixer.weigh", _softmax_diagonal_only),
            "tower.2.inner.mixer.weigh",
            _BPROP,
        ),
        (
            "attention bprop without the scale",
            Zoo(decoder),
            with_bprop("floors.0.look.body.core", _core_without_scale),
            "floors.0.look.body.core",
            _BPROP,
        ),
        (
            "bprop forgets the parameter",
            LLAMA,
            with_bprop("decoder.norm", _norm_forgets_its_gain),
            "decoder.norm",
            _BPROP,
        ),
        (
            "clipping hook left in",
            GPT2,
            rewriting("blocks.0.feed_forward", construct=_clipping_hook),
            "blocks.0.feed_forward",
            _BPROP,
        ),
        (
            "NaN from an untaken branch",
            VIT,
            rewriting("blocks.0.feed_forward", construct=_root_of_masked_zero),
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
        ("gain held as a tensor", QWEN2, _gain_as_tensor, "decoder.norm", "frozen-parameter"),
        (
            "sinusoids held as a parameter",
            TRANSLATION,
            _waves_as_parameter,
            "target_embeddings",
            "trainable-parameter",
        ),
        ("head copied, not tied", GPT2_LM, _untie, "head", "untied-parameter"),
        (
            "padding_idx trusted",
            UNMASKED_BERT,
            _padding_idx_alone,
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
            _detach_pooler,
            "bert.pooler",
            "missing-stop-gradient",
        ),
        (
            "detached statistics missed",
            LLAMA,
            _detach_statistics,
            "decoder.blocks.1.attention_norm",
            "missing-stop-gradient",
        ),
        (
            "frozen positions trained",
            GPT2,
            _freeze_positions,
            "position_embeddings",
            "trainable-parameter",
        ),
    )
]

"""Lost precision, NaN and overflow, and right code on a wrong kernel."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from parity_models.blocks import attention
from parity_models.translation import model as translation
from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both
from tests.catalogue.seeds import attending, patching, rewriting, setting, storing

ATTENTIONS = both("decoder.blocks.#.attention")


def through(dtype, x):
    return x.astype(dtype).astype(x.dtype)


def half_softmax(scores):
    scores = ops.maximum(scores, -6e4)  # a row of -inf would be a second fault
    return through(ms.float16, ops.softmax(through(ms.float16, scores), -1))


def norm_through_bfloat16(self, x):
    return through(ms.bfloat16, self.sound(through(ms.bfloat16, x)))


def tables(self, angles):
    angles = ops.cat((angles, angles), -1)
    return ops.cos(angles) * self.gain, ops.sin(angles) * self.gain


def bfloat16_angles(self, position_ids):
    angles = position_ids.astype(ms.float32)[:, :, None] * self.frequencies
    return tables(self, through(ms.bfloat16, angles))


def angles_in_the_weights_dtype(port, undo):
    table = port.decoder.word_embeddings

    def construct(self, position_ids):
        dtype = table.embedding_table.dtype
        return tables(self, position_ids.astype(dtype)[:, :, None] * self.frequencies.astype(dtype))

    rewriting("decoder.rotary", construct=construct)(port, undo)


def softmax_in_the_weights_dtype(port, undo):
    table = port.decoder.word_embeddings

    def weighed(scores):
        return ops.softmax(ops.maximum(scores, -6e4).astype(table.embedding_table.dtype), -1)

    attending(ATTENTIONS, weighed=weighed)(port, undo)


def norm_not_raised(self, x):
    return x * ops.rsqrt(ops.mean(x * x, -1, True) + self.epsilon) * self.weight


def mask_built_in_the_inputs_dtype(self, x, bias=None, rotation=None, past=None):
    """In float16 the constant is -inf, and 0 times that is NaN."""
    blocked = Tensor(-1e9, ms.float32).astype(x.dtype)
    return self.sound(x, (bias < -1).astype(x.dtype) * blocked, rotation, past)


def unshifted_softmax(scores):
    """A padding query sees no key, so its row is 0 / 0, and the next block spreads that."""
    powers = ops.exp(scores) * (scores > -1e4).astype(scores.dtype)
    return powers / powers.sum(-1, keepdims=True)


def one_nan(values):
    values[3, 5] = np.nan
    return values


def infinitely_masked(scores, bias):
    return ops.masked_fill(scores, ops.broadcast_to(bias < -1, scores.shape), -math.inf)


def adding_in_place(self, x, bias=None, rotation=None, past=None):
    attended, present = self.attention(self.attention_norm(x), bias, rotation, past)
    x.add_(self.dropout(attended))
    return x + self.dropout(self.feed_forward(self.feed_forward_norm(x))), present


def scaling_in_place(self, scores):
    scores.mul_(self.scale)
    return scores


FAULTS = [
    Fault(
        "softmax through float16",
        on.LLAMA,
        attending(ATTENTIONS, weighed=half_softmax),
        ATTENTIONS,
        "precision",
        words=("float16",),
    ),
    Fault(
        "norm through bfloat16",
        on.T5,
        rewriting("encoder.blocks.1.attention_norm", construct=norm_through_bfloat16),
        "encoder.blocks.1.attention_norm",
        "precision",
        words=("bfloat16",),
    ),
    Fault(
        "rotary angles through bfloat16",
        on.MISTRAL,
        rewriting("decoder.rotary", construct=bfloat16_angles),
        "decoder.rotary",
        "precision",
        words=("bfloat16",),
    ),
    Fault(
        "weight stored as float16",
        on.VIT,
        storing("blocks.0.feed_forward.down.weight", lambda values: values.astype(np.float16)),
        "blocks.0.feed_forward.down",
        "precision",
        words=("float16",),
    ),
    Fault(
        "softmax not raised to float32",
        on.MISTRAL,
        softmax_in_the_weights_dtype,
        ATTENTIONS,
        "precision",
        dtype="float16",
    ),
    Fault(
        "norm not raised to float32",
        on.LLAMA,
        rewriting(both("decoder.blocks.#.attention_norm"), construct=norm_not_raised),
        both("decoder.blocks.#.attention_norm"),
        "precision",
        dtype="float16",
    ),
    Fault(
        "norm's squares overflow",
        on.LOUD_MISTRAL,
        rewriting("decoder.blocks.1.attention_norm", construct=norm_not_raised),
        "decoder.blocks.1.attention_norm",
        "precision",
        also={"non-finite": "the squares become infinite because they were not raised"},
        dtype="float16",
    ),
    Fault(
        "rotary angles not raised to float32",
        on.QWEN2,
        angles_in_the_weights_dtype,
        "decoder.rotary",
        "precision",
        dtype="float16",
    ),
    Fault(
        "mask constant overflows",
        on.BERT_LM,
        rewriting("bert.blocks.1.attention", construct=mask_built_in_the_inputs_dtype),
        "bert.blocks.1.attention",
        "non-finite",
        dtype="float16",
    ),
    Fault(
        "mask multiplied by -inf",
        on.BERT_LM,
        patching(attention, "BLOCKED", -math.inf),
        "bert",
        "non-finite",
    ),
    Fault(
        "written-out softmax of an empty row",
        on.GPT2,
        attending("blocks.0.attention", weighed=unshifted_softmax),
        "blocks.0.attention",
        "non-finite",
    ),
    Fault(
        "rotary base left at zero",
        on.QWEN2,
        setting("decoder.rotary", frequencies=lambda _: Tensor([1.0] + [math.inf] * 7, ms.float32)),
        "decoder.rotary",
        "non-finite",
    ),
    Fault(
        "NaN in a weight",
        on.FLAN,
        storing("decoder.blocks.0.feed_forward.down.weight", one_nan),
        "decoder.blocks.0.feed_forward.down",
        "non-finite",
    ),
    Fault(
        "softmax of a row of -inf",
        on.GPT2_LM,
        attending(ATTENTIONS, masked=infinitely_masked),
        ATTENTIONS,
        "kernel",
    ),
    Fault(
        "boolean masks give MultiheadAttention a row of -inf",
        on.TRANSLATION,
        patching(translation, "additive", lambda seen, dtype: seen == 0),
        both("transformer.decoder.layers.#.self_attn"),
        "kernel",
    ),
    Fault(
        "add_ does nothing",
        on.VIT,
        rewriting("blocks.0", construct=adding_in_place),
        "blocks.0",
        "kernel",
        also={"wiring": "the numbers are those of a block that never adds its attention"},
    ),
    Fault(
        "mul_ does nothing",
        on.QWEN2,
        attending(ATTENTIONS, scaled=scaling_in_place),
        ATTENTIONS,
        "kernel",
        also={"attention-scale": "the numbers are those of scores that are never scaled"},
    ),
]

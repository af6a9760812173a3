"""Norms with another epsilon, or of another form."""

import mindspore as ms
from mindspore import ops

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import rewriting, setting
from tests.zoo import convolutional, decoder


def layer_norm_epsilon(paths, epsilon):
    return setting(paths, epsilon=epsilon, layer_norm=lambda _: ops.LayerNorm(-1, -1, epsilon))


def in_float32(paths, norm):
    return rewriting(
        paths, construct=lambda self, x: norm(self, x.astype(ms.float32)).astype(x.dtype)
    )


def mean(x):
    return ops.mean(x, -1, True)


def unbiased(self, x):
    x = x - mean(x)
    variance = mean(x * x) * x.shape[-1] / (x.shape[-1] - 1)
    return x * ops.rsqrt(variance + self.epsilon) * self.gamma + self.beta


def uncentred(self, x):
    return x * ops.rsqrt(mean(x * x) + self.epsilon) * self.gamma + self.beta


def epsilon_outside(self, x):
    x = x - mean(x)
    return x / (ops.sqrt(mean(x * x)) + self.epsilon) * self.gamma + self.beta


def centred(self, x):
    x = x - mean(x)
    return x * ops.rsqrt(mean(x * x) + self.epsilon) * self.weight


def one_plus_weight(self, x):
    return x * ops.rsqrt(mean(x * x) + self.epsilon) * (1 + self.weight)


FAULTS = [
    Fault(
        "default epsilon in the first norm",
        on.GPT2,
        layer_norm_epsilon("blocks.0.attention_norm", 1e-7),
        "blocks.0.attention_norm",
        "norm-epsilon",
        words=("1e-07", "1e-05"),
    ),
    Fault(
        "default epsilon under large activations",
        on.LOUD_GPT2,
        layer_norm_epsilon("blocks.1.feed_forward_norm", 1e-7),
        "blocks.1.feed_forward_norm",
        "norm-epsilon",
        words=("1e-07", "1e-05"),
    ),
    Fault(
        "default epsilon in pretrained GPT-2",
        on.PRETRAINED_GPT2,
        layer_norm_epsilon("blocks.7.feed_forward_norm", 1e-7),
        "blocks.7.feed_forward_norm",
        "norm-epsilon",
        words=("1e-07", "1e-05"),
    ),
    Fault(
        "default epsilon for 1e-12 in every block",
        on.BERT_LM,
        layer_norm_epsilon(both("bert.blocks.#.attention_norm"), 1e-7),
        both("bert.blocks.#.attention_norm"),
        "norm-epsilon",
        words=("1e-07", "1e-12"),
    ),
    Fault(
        "RMS epsilon of another model in every block",
        on.QWEN2,
        setting(both("decoder.blocks.#.attention_norm"), epsilon=1e-5),
        both("decoder.blocks.#.attention_norm"),
        "norm-epsilon",
        words=("1e-05", "1e-06"),
    ),
    Fault(
        "RMS epsilon in the last norm",
        on.T5,
        setting("decoder.norm", epsilon=1e-5),
        "decoder.norm",
        "norm-epsilon",
        words=("1e-05", "1e-06"),
    ),
    switched("BatchNorm epsilon", convolutional, "epsilon", [1], "norm-epsilon", words=("1e-05",)),
    Fault(
        "unbiased variance",
        on.VIT,
        in_float32(both("blocks.#.attention_norm"), unbiased),
        both("blocks.#.attention_norm"),
        "norm-form",
        words=("unbiased",),
    ),
    Fault(
        "centred RMS norm",
        on.LLAMA,
        in_float32("decoder.norm", centred),
        "decoder.norm",
        "norm-form",
    ),
    Fault(
        "LayerNorm that does not centre",
        on.TRANSLATION,
        in_float32("transformer.decoder.layers.0.norm2", uncentred),
        "transformer.decoder.layers.0.norm2",
        "norm-form",
    ),
    Fault(
        "epsilon outside the root",
        on.GPT2_LM,
        in_float32("decoder.blocks.0.attention_norm", epsilon_outside),
        "decoder.blocks.0.attention_norm",
        "norm-form",
    ),
    Fault(
        "one plus the weight",
        on.MISTRAL,
        in_float32(both("decoder.blocks.#.feed_forward_norm"), one_plus_weight),
        both("decoder.blocks.#.feed_forward_norm"),
        "norm-form",
    ),
    Fault(
        "norm after, not before",
        on.VIT,
        setting("blocks.1", norm_first=False),
        "blocks.1",
        "norm-form",
    ),
    switched("final norm left out", decoder, "final norm", None, "norm-form"),
    switched("norm's result unused", decoder, "norm unused", [1], "norm-form"),
    switched("BatchNorm on batch statistics", convolutional, "batch statistics", [0], "norm-form"),
]

"""The wrong activation, as a cell and as a function."""

from mindspore import nn, ops

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import rewriting, setting
from tests.zoo import convolutional, decoder


def quick_gelu(self, x):
    return x * ops.sigmoid(1.702 * x)


FAULTS = [
    Fault(
        "gelu in the gate",
        on.LLAMA,
        setting("decoder.blocks.1.feed_forward", act=lambda _: nn.GELU()),
        "decoder.blocks.1.feed_forward.act",
        "activation",
        words=("gelu", "silu"),
    ),
    Fault(
        "exact gelu",
        on.FLAN,
        setting("encoder.blocks.0.feed_forward", act=lambda _: nn.GELU(False)),
        "encoder.blocks.0.feed_forward.act",
        "activation",
        words=("approximate=True",),
    ),
    Fault(
        "approximate gelu in the head",
        on.BERT_LM,
        setting("", act=lambda _: nn.GELU()),
        "act",
        "activation",
        words=("approximate=False",),
    ),
    Fault(
        "quick gelu in every block",
        on.VIT,
        rewriting(both("blocks.#.feed_forward.act"), construct=quick_gelu),
        both("blocks.#.feed_forward.act"),
        "activation",
    ),
    Fault(
        "gelu function for relu",
        on.PRE_NORM_TRANSLATION,
        setting("transformer.encoder.layers.1", activation=lambda _: ops.gelu),
        "transformer.encoder.layers.1",
        "activation",
        words=("gelu", "relu"),
    ),
    switched("exact gelu function in every block", decoder, "gelu", [0, 1, 2], "activation"),
    switched("activation left out", decoder, "no activation", [1], "activation"),
    switched("leaky relu", convolutional, "activation", [1], "activation", words=("leaky",)),
]

"""The padding of convolutions and pools, and padding tokens that are counted."""

import mindspore as ms
from mindspore import ops

from parity_models.blocks import cross_entropy, language
from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, switched
from tests.catalogue.seeds import patching, rewriting
from tests.zoo import convolutional


def counting_ignored(logits, labels):
    return cross_entropy(logits, labels) * (labels != -100).astype(ms.float32).mean()


def by_the_last_column(self, input_ids, attention_mask, labels):
    logits = self.classifier(self.decoder(input_ids, attention_mask))[:, -1]
    return self.loss(logits, labels), logits


def mean_of_all(self, x, mask):
    return ops.mean(x, 1)


FAULTS = [
    switched("same padding in a strided convolution", convolutional, "same", [1], "padding"),
    switched("same padding in every unit", convolutional, "same", [0, 1, 2], "padding"),
    switched("same padding in the pool", convolutional, "pool", None, "padding"),
    switched(
        "convolution not padded",
        convolutional,
        "unpadded",
        None,
        "padding",
        also={"shape": "the output is smaller, so there are no numbers to compare"},
    ),
    Fault(
        "ignored labels counted",
        on.GPT2_LM,
        patching(language, "cross_entropy", counting_ignored),
        "",
        "padding",
    ),
    Fault(
        "classified by a padding token",
        on.RIGHT_PADDED_CLASSIFIER,
        rewriting("", construct=by_the_last_column),
        "",
        "padding",
    ),
    Fault(
        "padding counted in mean pooling",
        on.SENTENCES,
        rewriting("pool", construct=mean_of_all),
        "pool",
        "padding",
    ),
]

"""Dropout that is live or has another rate, and ports that give two answers for one input."""

import mindspore as ms
from mindspore import nn, ops

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import attending, rewriting, setting
from tests.zoo import decoder


def always_dropping(self, x):
    return ops.dropout(x, self.p)


def dropped_weights(scores):
    return ops.dropout(ops.softmax(scores, -1), 0.1)


def jittered(self, x):
    y = self.sound(x)
    return y + (0.01 * ops.randn(*y.shape)).astype(y.dtype)


def counting_on(self, input_ids, token_type_ids):
    """It is right on its first call."""
    start, length = getattr(self, "seen", 0), input_ids.shape[1]
    self.seen = start + length
    positions = ops.arange(start, start + length) % self.position_embeddings.vocab_size
    x = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
    return self.dropout(self.norm(x + self.position_embeddings(positions[None])))


def summing_into_a_buffer(self, x):
    """It is right on its first call."""
    total = self.sound(x).astype(ms.float32)
    if getattr(self, "total", None) is not None and self.total.shape == total.shape:
        total = total + self.total
    self.total = total
    return total.astype(x.dtype)


FAULTS = [
    Fault(
        "dropout cell ignores the mode",
        on.BERT_LM,
        rewriting("bert.embeddings.dropout", construct=always_dropping),
        "bert.embeddings.dropout",
        "dropout",
    ),
    Fault(
        "ops.dropout on the attention weights",
        on.GPT2,
        attending(both("blocks.#.attention"), weighed=dropped_weights),
        both("blocks.#.attention"),
        "dropout",
    ),
    switched("ops.dropout after the feed-forward", decoder, "dropout", [1], "dropout"),
    Fault(
        "rate given as keep_prob",
        on.GPT2_LM,
        setting("decoder", dropout=lambda _: nn.Dropout(0.1)),
        "decoder.dropout",
        "dropout",
        words=("p=",),
    ),
    Fault(
        "rate given as keep_prob in every block",
        on.T5,
        setting(both("encoder.blocks.#.feed_forward"), dropout=lambda _: nn.Dropout(0.1)),
        both("encoder.blocks.#.feed_forward.dropout"),
        "dropout",
    ),
    Fault(
        "classifier's dropout at another rate",
        on.BERT_CLASSIFIER,
        setting("", dropout=lambda _: nn.Dropout(p=0.5)),
        "dropout",
        "dropout",
    ),
    Fault(
        "training noise left on",
        on.MISTRAL,
        rewriting("decoder.blocks.0.feed_forward", construct=jittered),
        "decoder.blocks.0.feed_forward",
        "unrepeatable",
    ),
    Fault(
        "position counter kept between calls",
        on.BERT_LM,
        rewriting("bert.embeddings", construct=counting_on),
        "bert.embeddings",
        "unrepeatable",
    ),
    Fault(
        "output buffer never cleared",
        on.VIT,
        rewriting("blocks.1.feed_forward.down", construct=summing_into_a_buffer),
        "blocks.1.feed_forward.down",
        "unrepeatable",
    ),
]

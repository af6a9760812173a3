"""Faults that no known mistake describes. Any cause but ``unknown`` is a wrong one."""

from mindspore import ops

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault
from tests.catalogue.seeds import attending, rewriting, setting


def mixed_with_the_previous_token(self, x):
    y = self.sound(x)
    return 0.8 * y + 0.2 * ops.cat((y[:, :1], y[:, :-1]), 1)


def shared_between_heads(scores):
    weights = ops.softmax(scores, -1)
    return 0.7 * weights + 0.3 * ops.mean(weights, 1, True)


FAULTS = [
    Fault(
        "loss of another problem",
        on.BERT_REGRESSOR,
        setting("loss", problem="multi_label_classification"),
        "loss",
        "unknown",
    ),
    Fault(
        "output mixed with the previous token's",
        on.VIT,
        rewriting("blocks.0.feed_forward.up", construct=mixed_with_the_previous_token),
        "blocks.0.feed_forward.up",
        "unknown",
    ),
    Fault(
        "attention weights shared between heads",
        on.LLAMA,
        attending("decoder.blocks.0.attention", weighed=shared_between_heads),
        "decoder.blocks.0.attention",
        "unknown",
    ),
]

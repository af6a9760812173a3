"""One step that is another: its operator, a setting, an operand, or the order of its parts."""

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, switched
from tests.catalogue.seeds import rewriting
from tests.zoo import latent, pyramid, rotary, scanning


def of(family, *rows, where=""):
    return [
        Fault(name, on.Zoo(family), {switch: None}, where, cause, words=(words,))
        for name, switch, cause, words in rows
    ]


def without_feed_forward(self, x, bias=None, rotation=None, past=None):
    attended, present = self.attention(self.attention_norm(x), bias, rotation, past)
    x = x + attended
    return x + 0 * self.feed_forward(self.feed_forward_norm(x)), present


FAULTS = [
    *of(
        latent,
        ("latent rotary in halves", "halves", "rotary", "the reference turns channel 2i with"),
        ("shared key not turned", "still key", "rotary", "does not turn the key"),
        ("latent rotary base", "base", "rotary", "base is 500"),
        ("turned part of the query first", "query parts", "head-layout", "[6, 8]"),
        ("shared key before the latent", "latent parts", "layout", "[12, 8]"),
        ("value before the key", "key parts", "head-layout", "[6, 7]"),
        where="attention",
    ),
    *of(
        pyramid,
        ("time frequencies spaced otherwise", "spacing", "position", "by 5; the reference, by 4"),
        ("modulation without its one", "no one", "norm-form", "Multiply by 1 + scale"),
        ("layer scale left out", "no layer scale", "scale", "layer_scale"),
        ("layer scale on the sum", "scaled sum", "scale", "the whole sum"),
        ("max pool for average pool", "max", "operator", "Take the mean"),
        ("corners not aligned", "corners", "operator", "align_corners=True to"),
        ("nearest for bilinear", "nearest", "operator", 'with mode="nearest"'),
        ("activation on a lateral branch", "tanh", "activation", "tanh to the result of fine"),
        ("pixels reshaped to tokens", "reshape", "layout", "A reshape transposes nothing"),
        ("unit length along the pixels", "axis", "norm-form", "over the axes [1]"),
        ("softmax for its logarithm", "softmax", "activation", "ops.log_softmax(x, -1)"),
    ),
    *of(pyramid, ("dilation lost", "dilation", "operator", "dilation=3, and pad"), where="wide"),
    *of(pyramid, ("stride left at its default", "stride", "shape", "stride=2"), where="stem"),
    *of(
        scanning,
        ("padding spills through a convolution", "unmasked", "padding", "reaches real ones"),
        ("direct term left out", "no direct term", "wiring", "with the reference's direct"),
        ("shared expert left out", "no shared", "wiring", "the reference's shared"),
        ("routing weights renormalised", "renormalised", "scale", "add up to 1"),
        ("routing weights not applied", "unweighted", "scale", "the reference weighs them"),
        ("three heads for five, with their scale", "heads", "head-layout", "Use 5 heads of 6"),
        ("last token for the marked one", "last", "wiring", "takes the last token"),
    ),
    switched("gate added, not multiplied", rotary, "sum", [1], "operator", words=("It adds",)),
    Fault(
        "feed-forward's result not added",
        on.LLAMA,
        rewriting("decoder.blocks.0", construct=without_feed_forward),
        "decoder.blocks.0",
        "wiring",
    ),
]

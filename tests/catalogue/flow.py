"""Slips in the code between cells: residuals, factors, axes, biases and shapes."""

from mindspore import ops

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import attending, rewriting, setting
from tests.zoo import convolutional, decoder, encoder


def without_first_residual(self, x, bias=None, rotation=None, past=None):
    x, present = self.attention(self.attention_norm(x), bias, rotation, past)
    x = self.dropout(x)
    return x + self.dropout(self.feed_forward(self.feed_forward_norm(x))), present


def residual_after_the_norm(self, x, bias=None, rotation=None, past=None):
    x = self.attention_norm(x)
    attended, present = self.attention(x, bias, rotation, past)
    x = x + self.dropout(attended)
    return x + self.dropout(self.feed_forward(self.feed_forward_norm(x))), present


def residual_from_the_input(self, x, bias=None, rotation=None, past=None):
    attended, present = self.attention(x, bias, rotation, past)
    normed = self.attention_norm(x + self.dropout(attended))
    return self.feed_forward_norm(x + self.dropout(self.feed_forward(normed))), present


def scaled_by_width(self, ids):
    return self.sound(ids) * self.embedding_size**0.5


def normed_over_tokens(self, x):
    wide = x.astype("float32")
    scale = ops.rsqrt(ops.mean(wide * wide, 1, True) + self.epsilon)
    return (wide * scale).astype(self.weight.dtype) * self.weight


def without_beta(self, x):
    return self.layer_norm(x, self.gamma, ops.zeros_like(self.beta))[0]


def without_bias(self, x):
    return ops.dense(x, self.weight)


def first_token_as_a_slice(self, x):
    return self.act(self.dense(x[:, :1]))


def last_logits(self, input_ids, attention_mask, labels):
    loss, logits = self.sound(input_ids, attention_mask, labels=labels)
    return loss, logits[:, -1:]


def loss_of_each_sample(self, logits, labels):
    return ops.cross_entropy(logits.astype("float32"), labels.astype("int32"), reduction="none")


FAULTS = [
    Fault(
        "attention's residual lost",
        on.LLAMA,
        rewriting("decoder.blocks.1", construct=without_first_residual),
        "decoder.blocks.1",
        "residual",
    ),
    Fault(
        "residual taken after the norm",
        on.GPT2,
        rewriting(both("blocks.#"), construct=residual_after_the_norm),
        both("blocks.#"),
        "residual",
    ),
    Fault(
        "second residual from the block's input",
        on.BERT_LM,
        rewriting("bert.blocks.0", construct=residual_from_the_input),
        "bert.blocks.0",
        "residual",
    ),
    switched("shortcut lost", convolutional, "residual", [1], "residual"),
    switched("norm's wrapper adds nothing", encoder, "residual", [0, 1, 2], "residual"),
    Fault("unscaled head", on.T5, setting("", scale=1.0), "", "scale"),
    Fault(
        "unscaled embeddings",
        on.TRANSLATION,
        setting("target_embeddings", scale=1.0),
        "target_embeddings",
        "scale",
    ),
    Fault(
        "embeddings scaled as another model's",
        on.MISTRAL,
        rewriting("decoder.word_embeddings", construct=scaled_by_width),
        "decoder.word_embeddings",
        "scale",
    ),
    switched("attention's output scaled", decoder, "output scaled", [1], "scale", words=("1.01",)),
    switched("softmax cell over the queries", encoder, "softmax axis", [1], "axis"),
    Fault(
        "softmax over the heads",
        on.VIT,
        attending(both("blocks.#.attention"), weighed=lambda scores: ops.softmax(scores, 1)),
        both("blocks.#.attention"),
        "axis",
    ),
    Fault(
        "norm over the tokens",
        on.FLAN,
        rewriting("decoder.blocks.1.attention_norm", construct=normed_over_tokens),
        "decoder.blocks.1.attention_norm",
        "axis",
        also={"norm-form": "A norm's axis is part of its formula."},
    ),
    Fault(
        "value biases not added",
        on.QWEN2,
        rewriting(both("decoder.blocks.#.attention.value"), construct=without_bias),
        both("decoder.blocks.#.attention.value"),
        "bias",
    ),
    Fault(
        "head's bias not added",
        on.BERT_LM,
        rewriting("head", construct=without_bias),
        "head",
        "bias",
    ),
    Fault(
        "norm's beta not added",
        on.GPT2_CLASSIFIER,
        rewriting("decoder.norm", construct=without_beta),
        "decoder.norm",
        "bias",
        also={"norm-form": "A norm's bias is part of its formula."},
    ),
    Fault(
        "pooled state keeps its token axis",
        on.BERT,
        rewriting("pooler", construct=first_token_as_a_slice),
        "pooler",
        "shape",
    ),
    Fault(
        "logits of the last token alone",
        on.LLAMA,
        rewriting("", construct=last_logits),
        "",
        "shape",
    ),
    Fault(
        "loss not reduced",
        on.VIT,
        rewriting("loss", construct=loss_of_each_sample),
        "loss",
        "shape",
    ),
]

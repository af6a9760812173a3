"""Attention masks that are lost, or that mean something else."""

from mindspore import ops

from parity_models.translation import model as translation
from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, switched
from tests.catalogue.seeds import attending, patching, rewriting, setting
from tests.zoo import decoder, encoder, rotary

additive = translation.additive


def without_memory_mask(self, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask):
    places, dtype = ops.arange(decoder_input_ids.shape[1]), self.head.weight.dtype
    x = self.transformer(
        self.relaid(self.source_embeddings(input_ids)),
        self.relaid(self.target_embeddings(decoder_input_ids)),
        tgt_mask=additive(places[None, :] <= places[:, None], dtype),
        src_key_padding_mask=additive(attention_mask, dtype),
        tgt_key_padding_mask=additive(decoder_attention_mask, dtype),
    )
    return self.head(self.relaid(x))


def boolean_padding(seen, dtype):
    """Padding masks have a row for each of the three samples, and the causal mask has more."""
    return seen == 0 if len(seen) == 3 else additive(seen, dtype)


def causal_too(scores, bias):
    queries, keys = scores.shape[-2:]
    ahead = ops.arange(keys)[None, :] > ops.arange(queries)[:, None]
    return ops.masked_fill(scores + bias.astype(scores.dtype), ahead, -1e9)


FAULTS = [
    Fault(
        "window too wide", on.MISTRAL, setting("decoder", windows=(8,)), "decoder", "attention-mask"
    ),
    Fault(
        "window dropped",
        on.QWEN2,
        setting("decoder", windows=(None, None)),
        "decoder",
        "attention-mask",
    ),
    Fault(
        "source padding not passed",
        on.TRANSLATION,
        rewriting("", construct=without_memory_mask),
        "",
        "attention-mask",
    ),
    Fault(
        "boolean padding beside a float mask",
        on.TRANSLATION,
        patching(translation, "additive", boolean_padding),
        "",
        "attention-mask",
    ),
    Fault(
        "mask not added in one attention",
        on.BERT_CLASSIFIER,
        attending("bert.blocks.0.attention", masked=lambda scores, bias: scores),
        "bert.blocks.0.attention",
        "attention-mask",
    ),
    Fault(
        "causal cross-attention",
        on.FLAN,
        attending("decoder.blocks.0.cross_attention", masked=causal_too),
        "decoder.blocks.0.cross_attention",
        "attention-mask",
    ),
    switched("mask of the other polarity", rotary, "polarity", None, "attention-mask"),
    switched("causal mask one token late", decoder, "peeks", None, "attention-mask"),
    switched("mask not handed down", encoder, "mask dropped", [1], "attention-mask"),
]

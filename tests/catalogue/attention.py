"""Attention with the wrong scale, or with its heads laid out wrongly."""

from mindspore import ops

from parity_models.blocks import attention
from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import attending, patching, rewriting, setting
from tests.zoo import decoder, encoder, plain, rotary

DECODER_ATTENTIONS = both("decoder.blocks.#.attention")


def tiled(self, x):
    return ops.tile(x, (1, self.heads // x.shape[1], 1, 1))


def split_by_reshape(self, x):
    return x.reshape(x.shape[0], -1, x.shape[1], self.head_width)


def read_head_by_head(self, x, bias=None, rotation=None, past=None):
    parts = self.qkv(x).reshape(*x.shape[:2], self.heads, 3, -1).transpose(3, 0, 2, 1, 4)
    return self.attend(parts[0], parts[1], parts[2], bias), None


FAULTS = [
    Fault(
        "scores not scaled",
        on.VIT,
        setting("blocks.0.attention", scale=1.0),
        "blocks.0.attention",
        "attention-scale",
    ),
    Fault(
        "scaled cross-attention",
        on.T5,
        setting("decoder.blocks.1.cross_attention", scale=20**-0.5),
        "decoder.blocks.1.cross_attention",
        "attention-scale",
    ),
    Fault(
        "scale that ignores head_dim",
        on.MISTRAL,
        setting(DECODER_ATTENTIONS, scale=16**-0.5),
        DECODER_ATTENTIONS,
        "attention-scale",
    ),
    Fault(
        "scale by depth ignored",
        on.GPT2_BY_DEPTH,
        setting("blocks.1.attention", scale=32**-0.5),
        "blocks.1.attention",
        "attention-scale",
    ),
    Fault(
        "scaled by the model's width",
        on.BERT,
        setting(both("blocks.#.attention"), scale=128**-0.5),
        both("blocks.#.attention"),
        "attention-scale",
    ),
    switched("attention core not scaled", decoder, "scale", [1], "attention-scale"),
    switched("not scaled, against torch's attention", plain, "scale", [0], "attention-scale"),
    Fault(
        "key groups tiled",
        on.LLAMA,
        patching(attention.Attention, "for_each_head", tiled),
        DECODER_ATTENTIONS,
        "head-layout",
    ),
    Fault(
        "heads merged without a transpose",
        on.GPT2,
        attending("blocks.1.attention", merged=lambda context: context),
        "blocks.1.attention",
        "head-layout",
    ),
    Fault(
        "heads split without a transpose",
        on.VIT,
        rewriting(both("blocks.#.attention"), split_heads=split_by_reshape),
        both("blocks.#.attention"),
        "head-layout",
    ),
    Fault(
        "stacked QKV read head by head",
        on.BERT_LM,
        rewriting(both("bert.blocks.#.attention"), construct=read_head_by_head),
        both("bert.blocks.#.attention"),
        "head-layout",
    ),
    Fault(
        "twice as many heads",
        on.GPT2_LM,
        setting("decoder.blocks.0.attention", heads=8, head_width=16),
        "decoder.blocks.0.attention",
        "head-layout",
    ),
    switched("heads merged wrongly, sequence first", encoder, "heads", [1], "head-layout"),
    switched("key groups gathered in turn", rotary, "groups", [2], "head-layout"),
]

"""Weights that are not loaded, transposed, or in another's place."""

import numpy as np
from mindspore import Parameter, Tensor

from tests.catalogue import subjects as on
from tests.catalogue.record import Fault, both, switched
from tests.catalogue.seeds import exchanging, initial, setting, storing, together
from tests.zoo import convolutional, decoder, encoder, plain


def untied(head):
    return Parameter(Tensor(initial(head.weight).astype(np.float32)), name="head.weight")


FAULTS = [
    Fault(
        "projection left random",
        on.BERT,
        storing("blocks.1.feed_forward.up.weight", initial),
        "blocks.1.feed_forward.up",
        "weight-not-loaded",
    ),
    Fault(
        "norm gains left at one",
        on.LLAMA,
        storing(both("decoder.blocks.#.attention_norm.weight"), np.ones_like),
        both("decoder.blocks.#.attention_norm"),
        "weight-not-loaded",
    ),
    Fault(
        "tied head left random",
        on.GPT2_LM,
        setting("head", weight=untied),
        "head",
        "weight-not-loaded",
    ),
    Fault(
        "query bias left at zero",
        on.QWEN2,
        storing("decoder.blocks.0.attention.query.bias", np.zeros_like),
        "decoder.blocks.0.attention.query",
        "weight-not-loaded",
    ),
    Fault(
        "class token left random",
        on.VIT,
        storing("embeddings.class_token", initial),
        "embeddings",
        "weight-not-loaded",
    ),
    Fault(
        "running statistics not loaded",
        on.Zoo(convolutional),
        together(
            storing("units.1.main.1.moving_mean", np.zeros_like),
            storing("units.1.main.1.moving_variance", np.ones_like),
        ),
        "units.1.main.1",
        "weight-not-loaded",
    ),
    switched(
        "projection built without its bias",
        encoder,
        "lost bias",
        [1],
        "weight-not-loaded",
        also={"bias": "a bias that has no place is neither loaded nor added"},
    ),
    Fault(
        "square Conv1D weights not transposed",
        on.GPT2,
        storing(both("blocks.#.attention.output.weight"), np.transpose),
        both("blocks.#.attention.output"),
        "weight-transposed",
    ),
    Fault(
        "cross-attention output transposed",
        on.TRANSLATION,
        storing("transformer.decoder.layers.1.multihead_attn.out_proj.weight", np.transpose),
        "transformer.decoder.layers.1.multihead_attn.out_proj",
        "weight-transposed",
    ),
    Fault(
        "kernel height and width exchanged",
        on.VIT,
        storing("embeddings.patches.weight", lambda kernel: kernel.swapaxes(2, 3)),
        "embeddings.patches",
        "weight-transposed",
    ),
    switched("part of a fused weight transposed", plain, "transposed", [2], "weight-transposed"),
    Fault(
        "key and value weights exchanged",
        on.MISTRAL,
        exchanging(
            "decoder.blocks.1.attention.key.weight", "decoder.blocks.1.attention.value.weight"
        ),
        ["decoder.blocks.1.attention.key", "decoder.blocks.1.attention.value"],
        "weight-swapped",
        words=("k_proj", "v_proj"),
    ),
    Fault(
        "gate and up weights exchanged",
        on.FLAN,
        exchanging(
            "encoder.blocks.0.feed_forward.gate.weight", "encoder.blocks.0.feed_forward.up.weight"
        ),
        ["encoder.blocks.0.feed_forward.gate", "encoder.blocks.0.feed_forward.up"],
        "weight-swapped",
    ),
    Fault(
        "gamma and beta exchanged",
        on.BERT_LM,
        exchanging("bert.blocks.0.attention_norm.gamma", "bert.blocks.0.attention_norm.beta"),
        "bert.blocks.0.attention_norm",
        "weight-swapped",
    ),
    Fault(
        "decoder given the encoder's position table",
        on.T5,
        exchanging(
            "decoder.position_bias.table.embedding_table",
            "encoder.position_bias.table.embedding_table",
            both_ways=False,
        ),
        "decoder.position_bias.table",
        "weight-swapped",
    ),
    switched("two norms' weights exchanged", decoder, "norms swapped", [1], "weight-swapped"),
]

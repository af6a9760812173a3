"""The T5 port's declarations: the original, and Flan-T5's gated and untied form."""

from dataclasses import replace

from transformers import T5Config, T5ForConditionalGeneration

import parity

from .model import T5

SMALL = {
    "vocab_size": 500,
    "d_model": 96,
    "d_kv": 20,
    "d_ff": 224,
    "num_heads": 4,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 9,
    "decoder_start_token_id": 0,
}

PORT = parity.Port(
    "t5",
    reference=T5ForConditionalGeneration,
    port=T5,
    config=T5Config(**SMALL),
    inputs=parity.Text(labels=True),
    pretrained="google-t5/t5-small",
    excuse=parity.Excuses(outputs=["encoder_last_hidden_state"]),  # compared as a layer's output
)


class FlanT5ForConditionalGeneration(T5ForConditionalGeneration):
    """transformers 5 ties every fresh T5's head. Flan-T5's checkpoints train one of its own."""

    _tied_weights_keys = {  # noqa: RUF012
        "encoder.embed_tokens.weight": "shared.weight",
        "decoder.embed_tokens.weight": "shared.weight",
    }


FLAN = replace(
    PORT,
    name="flan-t5",
    reference=FlanT5ForConditionalGeneration,
    config=T5Config(**SMALL, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    pretrained="google/flan-t5-small",
    model_types=(),
)

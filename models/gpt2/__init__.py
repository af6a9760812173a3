"""The declarations of the GPT-2 port and of its heads."""

from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel, GPT2Model

import parity

from .model import GPT2, GPT2LM, GPT2Classifier

SMALL = {
    "vocab_size": 500,
    "n_embd": 128,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 48,
    "bos_token_id": 0,
    "eos_token_id": 0,
}

PORT = parity.Port(
    "gpt2",
    reference=GPT2Model,
    port=GPT2,
    config=GPT2Config(**SMALL),
    inputs=parity.Text(padding_side="left"),
    pretrained="openai-community/gpt2",
)

LM = parity.Port(
    "gpt2-lm",
    reference=GPT2LMHeadModel,
    port=GPT2LM,
    config=GPT2Config(**SMALL),
    inputs=parity.Text(padding_side="left", labels=True),
    pretrained="openai-community/gpt2",
    model_types=(),
)

CLASSIFIER = parity.Port(
    "gpt2-classifier",
    reference=GPT2ForSequenceClassification,
    port=GPT2Classifier,
    config=GPT2Config(**SMALL, num_labels=5, pad_token_id=0),
    inputs=parity.Text(padding_side="left", labels=True),
    model_types=(),
)

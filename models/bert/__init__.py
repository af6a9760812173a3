"""The declarations of the BERT port and of its heads."""

from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel

import parity
from parity_fixtures import FOLDER

from .model import Bert, BertClassifier, BertMaskedLM

SMALL = {
    "vocab_size": 500,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 320,
    "max_position_embeddings": 48,
}

PORT = parity.Port(
    "bert",
    reference=BertModel,
    port=Bert,
    config=BertConfig(**SMALL),
    pretrained="google-bert/bert-base-uncased",
    limits=FOLDER / "tolerances" / "bert.toml",
)

MASKED_LM = parity.Port(
    "bert-masked-lm",
    reference=BertForMaskedLM,
    port=BertMaskedLM,
    config=BertConfig(**SMALL),
    inputs=parity.Text(labels=True),
    pretrained="google-bert/bert-base-uncased",
    model_types=(),
)

CLASSIFIER = parity.Port(
    "bert-classifier",
    reference=BertForSequenceClassification,
    port=BertClassifier,
    config=BertConfig(**SMALL, num_labels=5),
    inputs=parity.Text(labels=True),
    pretrained="cross-encoder/ms-marco-MiniLM-L6-v2",
    model_types=(),
)

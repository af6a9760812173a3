"""A sentence encoder: BERT, and the mean over its real tokens. No bundled port pools that way."""

import torch
from mindspore import nn
from transformers import BertModel

import parity
from parity_models import bert


class MeanPooling(torch.nn.Module):
    def forward(self, x, mask):
        real = mask[:, :, None].to(x.dtype)
        return (x * real).sum(1) / real.sum(1)


class Reference(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = BertModel(config, add_pooling_layer=False)
        self.pooling = MeanPooling()

    def forward(self, input_ids, attention_mask):
        return self.pooling(self.encoder(input_ids, attention_mask)[0], attention_mask)


class Pool(nn.Cell):
    def construct(self, x, mask):
        real = mask[:, :, None].astype(x.dtype)
        return (x * real).sum(1) / real.sum(1)


class Sentences(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.bert = bert.Bert(config, pooled=False)
        self.pool = Pool()

    def construct(self, input_ids, attention_mask):
        return self.pool(self.bert(input_ids, attention_mask)[0], attention_mask)


PORT = parity.Port(
    "sentences", reference=Reference, port=Sentences, config=bert.PORT.config, model_types=()
)

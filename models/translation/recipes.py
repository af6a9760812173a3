"""The task's data, loss and optimizer, as a user of each framework writes them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mindspore import dataset, ops
from mindspore.experimental import optim
from torch.nn.utils.rnn import pad_sequence

import parity
from parity.records import Array

from .vocabulary import PADDING

Example = tuple[list[int], list[int]]
"""The tokens of a sentence and of its translation, each from the begin token to the end token."""

FIELDS = ("input_ids", "attention_mask", "decoder_input_ids", "labels")
_SETTINGS = {"betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.01}
_CLIP = 1.0


def fields_of(example: Example) -> tuple[Array, ...]:
    source, target = (np.array(tokens, np.int32) for tokens in example)
    return source, np.ones_like(source), target[:-1], target[1:]


def torch_loader(examples: Sequence[Example], batch_size: int) -> Any:
    def collate(chosen: list[Example]) -> dict[str, Any]:
        columns = zip(*map(fields_of, chosen), strict=True)
        pad = partial(pad_sequence, batch_first=True, padding_value=PADDING)
        padded = (pad([torch.tensor(row).long() for row in rows]) for rows in columns)
        return dict(zip(FIELDS, padded, strict=True))

    return torch.utils.data.DataLoader(examples, batch_size, collate_fn=collate)


def mindspore_pipeline(examples: Sequence[Example], batch_size: int) -> Any:
    rows = dataset.GeneratorDataset(list(map(fields_of, examples)), list(FIELDS), shuffle=False)
    return rows.padded_batch(batch_size, pad_info=dict.fromkeys(FIELDS, (None, PADDING)))


def torch_loss(logits: Any, labels: Any) -> Any:
    rows = logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(rows, labels.flatten(), ignore_index=PADDING)


def mindspore_loss(logits: Any, labels: Any) -> Any:
    rows = logits.reshape(-1, logits.shape[-1])
    return ops.cross_entropy(rows, labels.reshape(-1), ignore_index=PADDING)


def torch_recipe(model: Any, rate: float, steps: int) -> parity.Recipe:
    optimizer = torch.optim.AdamW(model.parameters(), rate, **_SETTINGS)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    return parity.Recipe(optimizer, decay, clip=_CLIP)


def mindspore_recipe(cell: Any, rate: float, steps: int) -> parity.Recipe:
    """``nn`` has no AdamW, and its AdamWeightDecay lacks the bias correction."""
    optimizer = optim.AdamW(cell.trainable_params(), rate, **_SETTINGS)
    decay = optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    return parity.Recipe(optimizer, decay, clip=_CLIP)

"""Seeded faults of training. They are model-written and model-labelled."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import mindspore as ms
import numpy as np
import torch
from mindspore import amp, dataset, mint, nn, ops
from mindspore.experimental import optim
from torch import nn as tnn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import parity
from tests.zoo import copy, seeded

WORDS, WIDTH, LENGTH = 23, 12, 7


class Tagger(tnn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = tnn.Embedding(WORDS, WIDTH), tnn.Linear(WIDTH, WIDTH)
        self.norm, self.drop = tnn.LayerNorm(WIDTH), tnn.Dropout(0.2)
        self.out = tnn.Linear(WIDTH, WORDS)

    def forward(self, input_ids):
        return self.out(self.drop(self.norm(torch.relu(self.mix(self.embed(input_ids))))))


class TaggerPort(nn.Cell):
    def __init__(self, source):
        super().__init__()
        self.table = copy(nn.Embedding(WORDS, WIDTH), source.embed)
        self.hidden = copy(nn.Dense(WIDTH, WIDTH), source.mix)
        self.tidy = copy(nn.LayerNorm((WIDTH,), epsilon=1e-5), source.norm)
        self.thin = nn.Dropout(p=0.2)
        self.head = copy(nn.Dense(WIDTH, WORDS), source.out)

    def construct(self, input_ids):
        return self.head(self.thin(self.tidy(ops.relu(self.hidden(self.table(input_ids))))))


def tagger():
    reference = seeded(Tagger())
    return reference, TaggerPort(reference)


def tagged(count=4):
    """Batches whose labels are -100 after each row's end."""
    rng = np.random.default_rng(0)
    ids = rng.integers(1, WORDS, (count, 5, LENGTH))
    ends = rng.integers(2, LENGTH + 1, (count, 5, 1))
    labels = np.where(np.arange(LENGTH) < ends, ids * 2 % WORDS, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


IDS = {"input_ids": tagged()[0]["input_ids"]}


def their_loss(logits, labels):
    return tnn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def our_loss(logits, labels, **options):
    return ops.cross_entropy(logits.reshape(-1, WORDS), labels.reshape(-1), **options)


def their(kind, *arguments, **options):
    return lambda model: kind(model.parameters(), *arguments, **options)


def our(kind, *arguments, **options):
    return lambda cell: kind(cell.trainable_params(), *arguments, **options)


def recipe(optimizer, scheduler=None, **options):
    def build(model):
        built = optimizer(model)
        return parity.Recipe(built, scheduler and scheduler(built), **options)

    return build


SGD = their(torch.optim.SGD, 0.1), our(nn.SGD, 0.1)
DECAYING = recipe(
    SGD[0], partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0, total_iters=40)
)
CLIPPED = recipe(SGD[0], clip=1.0)


def updating(theirs, ours):
    return lambda: parity.compare_optimizers(*tagger(), IDS, (theirs, ours))


def trained(loss=our_loss, optimizers=SGD, **options):
    return parity.compare_training(
        *tagger(), tagged(), optimizers, criterion=(their_loss, loss), **options
    )


def spared_biases(model):
    groups = [[p for p in model.parameters() if (p.ndim == 1) == flat] for flat in (False, True)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])


def after_an_exception():
    models = tagger()
    parity.load_weights(*models, IDS)
    with suppress(ZeroDivisionError):
        ms.grad(lambda x: 1 / 0)(ops.ones(1))
    optimizers = their(torch.optim.AdamW), our(nn.AdamWeightDecay)
    try:
        return parity.compare_optimizers(*models, IDS, optimizers)
    finally:
        ms.common.api._pynative_executor.clear_res()


def normalised(**options):
    reference = seeded(
        tnn.Sequential(
            tnn.Conv2d(2, 4, 1),
            tnn.BatchNorm2d(4),
            tnn.ReLU(),
            tnn.Conv2d(4, 3, 1),
            tnn.BatchNorm2d(3),
        )
    )
    cells = (
        nn.Conv2d(2, 4, 1, has_bias=True),
        nn.BatchNorm2d(4, **options),
        nn.ReLU(),
        nn.Conv2d(4, 3, 1, has_bias=True),
        nn.BatchNorm2d(3),
    )
    port = nn.SequentialCell(list(map(copy, cells, reference)))
    return reference, port, (np.random.default_rng(0).normal(size=(3, 2, 5, 5)).astype("f"),)


class Root(tnn.Module):
    def forward(self, x):
        x = x.float()
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class RootPort(nn.Cell):
    """It squares in whatever dtype it is given."""

    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6)


class Blocked(tnn.Module):
    def forward(self, x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(-1)


class BlockedPort(nn.Cell):
    def construct(self, x):
        return ops.softmax(x + (x < 0).astype(x.dtype) * -1e9, -1)


def around(theirs, ours, size=1.0):
    reference = seeded(tnn.Sequential(tnn.Linear(8, 24), theirs, tnn.Linear(24, 5)))
    port = nn.SequentialCell(
        copy(nn.Dense(8, 24), reference[0]), ours, copy(nn.Dense(24, 5), reference[2])
    )
    return reference, port, (np.random.default_rng(0).normal(0, size, (6, 8)).astype("f"),)


def thinned(thin, theirs=0.2):
    reference, port = tagger()
    reference.drop.p, port.thin = theirs, thin
    return parity.compare_training(reference, port, IDS, SGD, steps=1)


def scaled(loss_scale, weight):
    def loss(result):
        return (result * result).mean() * weight

    models = around(tnn.GELU(), nn.GELU(approximate=False))
    return parity.compare_mixed_precision(*models, loss=loss, loss_scale=loss_scale)


SENTENCES = [np.arange(3, 3 + n) * (i + 1) % 50 + 2 for i, n in enumerate((4, 6, 3, 5, 2, 7, 4))]
FIELDS = ["input_ids", "attention_mask", "token_type_ids", "labels"]


def sample(ids):
    return ids, np.ones_like(ids), (np.arange(len(ids)) > 1).astype(ids.dtype), ids + 1


def loader():
    def collate(samples):
        pad = partial(tnn.utils.rnn.pad_sequence, batch_first=True)
        columns = zip(FIELDS, zip(*samples, strict=True), (0, 0, 0, -100), strict=True)
        return {
            name: pad(list(map(torch.tensor, rows)), padding_value=v) for name, rows, v in columns
        }

    return DataLoader(list(map(sample, SENTENCES)), 3, collate_fn=collate)


def pipeline(columns=FIELDS, length=None, label=-100, sentences=SENTENCES, **options):
    rows = [sample(ids.astype(np.int32)) for ids in sentences]
    pads = {name: (length and [length], label if name == "labels" else 0) for name in FIELDS}
    source = dataset.GeneratorDataset(rows, FIELDS, shuffle=False)
    return source.padded_batch(3, pad_info=pads, **options).project(list(columns))


def piped(adapter=None, **options):
    return lambda: parity.compare_batches(loader(), pipeline(**options), adapter=adapter)


@dataclass(frozen=True)
class Fault:
    name: str
    compare: Callable
    where: str
    cause: str

    @property
    def culprits(self):
        return [self.where]

    @property
    def causes(self):
        return {self.cause}


FAULTS = [
    Fault(
        "AdamWeightDecay for AdamW",
        updating(their(torch.optim.AdamW, weight_decay=0), our(nn.AdamWeightDecay, eps=1e-8)),
        "optimizer",
        "bias-correction",
    ),
    Fault(
        "nn.Adam for Adam",
        updating(their(torch.optim.Adam), our(nn.Adam)),
        "optimizer",
        "epsilon-place",
    ),
    Fault(
        "AdamW for Adam with decay",
        updating(their(torch.optim.Adam, weight_decay=0.01), our(optim.AdamW)),
        "optimizer",
        "coupled-decay",
    ),
    Fault(
        "beta2 left at its default",
        updating(their(torch.optim.AdamW, betas=(0.9, 0.95)), our(optim.AdamW)),
        "optimizer",
        "betas",
    ),
    Fault(
        "another epsilon",
        updating(their(torch.optim.AdamW, 2e-5), our(optim.AdamW, 2e-5, eps=1e-6)),
        "optimizer",
        "optimizer-epsilon",
    ),
    Fault("biases decayed", updating(spared_biases, our(optim.AdamW)), "optimizer", "decay-reach"),
    Fault(
        "norms spared by their names",
        updating(
            their(torch.optim.SGD, 0.1, 0.9, weight_decay=1e-4),
            our(nn.Momentum, 0.1, 0.9, weight_decay=1e-4),
        ),
        "optimizer",
        "decay-reach",
    ),
    Fault(
        "Nesterov's momentum lost",
        updating(their(torch.optim.SGD, 0.1, 0.9, nesterov=True), our(nn.SGD, 0.1, 0.9)),
        "optimizer",
        "momentum",
    ),
    Fault(
        "the table left out of the optimizer",
        updating(SGD[0], lambda cell: nn.SGD(cell.trainable_params()[1:], 0.1)),
        "optimizer",
        "trained-parameters",
    ),
    Fault(
        "mint's Adam on a CPU",
        updating(their(torch.optim.Adam), our(mint.optim.Adam)),
        "optimizer",
        "no-update",
    ),
    Fault("the gradient flag left on", after_an_exception, "optimizer", "no-update"),
    Fault(
        "rates counted from 1",
        updating(DECAYING, our(nn.SGD, [0.1 * (1 - step / 40) for step in range(1, 41)])),
        "schedule",
        "schedule-offset",
    ),
    Fault(
        "a scheduler never stepped", updating(DECAYING, our(optim.SGD, 0.1)), "schedule", "schedule"
    ),
    Fault(
        "the default rate",
        updating(their(torch.optim.SGD, 0.01), our(nn.SGD)),
        "schedule",
        "learning-rate",
    ),
    Fault("no clipping", updating(CLIPPED, SGD[1]), "clipping", "clipping"),
    Fault(
        "each gradient clipped alone",
        updating(
            CLIPPED, recipe(SGD[1], clip=lambda found: [ops.clip_by_norm(g, 1.0) for g in found])
        ),
        "clipping",
        "clipping",
    ),
    Fault(
        "a loss scale never undone",
        updating(SGD[0], recipe(SGD[1], loss_scale=128)),
        "loss scale",
        "loss-scale",
    ),
    Fault(
        "torch's momentum in BatchNorm",
        lambda: parity.compare_training(*normalised(momentum=0.1), SGD, steps=2),
        "1",
        "batchnorm-momentum",
    ),
    Fault("dropout left out", lambda: thinned(nn.Identity()), "", "dropout"),
    Fault("dropout added", lambda: thinned(nn.Dropout(p=0.2), 0.0), "thin", "dropout"),
    Fault(
        "a summed loss",
        partial(trained, partial(our_loss, reduction="sum")),
        "loss",
        "loss-reduction",
    ),
    Fault(
        "padding counted in the mean",
        partial(trained, lambda *given: our_loss(*given, reduction="none").mean()),
        "loss",
        "loss-padding",
    ),
    Fault(
        "a softmax before the loss",
        partial(trained, lambda logits, labels: our_loss(ops.softmax(logits), labels)),
        "loss",
        "double-softmax",
    ),
    Fault(
        "a mask of -1e9 under O2",
        lambda: parity.compare_mixed_precision(*around(Blocked(), BlockedPort()), "O2"),
        "1",
        "overflow",
    ),
    Fault(
        "a norm that squares in float16",
        lambda: parity.compare_mixed_precision(*around(Root(), RootPort(), 400), "O3"),
        "1",
        "precision",
    ),
    Fault("no loss scale", partial(scaled, 1, 1e-6), "loss scale", "underflow"),
    Fault(
        "a fixed loss scale that overflows",
        lambda: scaled(amp.StaticLossScaler(2.0**24), 1),
        "loss scale",
        "overflow",
    ),
    Fault(
        "token types dropped",
        piped(columns=[*FIELDS[:2], "labels"]),
        "token_type_ids",
        "missing-field",
    ),
    Fault("labels padded with 0", piped(label=0), "labels", "padding"),
    Fault("padded to a fixed length", piped(length=9), "input_ids", "padding"),
    Fault(
        "columns in a tokenizer's order",
        piped(parity.BatchAdapter(), columns=[FIELDS[i] for i in (0, 2, 1, 3)]),
        "attention_mask",
        "field-order",
    ),
    Fault("the last batch dropped", piped(drop_remainder=True), "batches", "last-batch"),
]

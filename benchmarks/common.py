"""What the benchmarks share: BERT at a chosen size, and timing against the bare passes."""

import statistics
import time
from dataclasses import dataclass, replace

import mindspore as ms
import numpy as np
import torch
from transformers import BertConfig

import parity
from parity import trees
from parity.harness.cases import Case
from parity_models import bert, gpt2

PORTS = {"bert": bert.PORT, "gpt2": gpt2.PORT}


def padded_tokens(vocabulary, batch, length):
    """Seeded ids. The first sample is full, and each later one is shorter."""
    ids = np.random.default_rng(0).integers(vocabulary // 30, vocabulary, (batch, length))
    lengths = length - np.arange(batch) * length // max(batch, 4)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask}


@dataclass
class Pair:
    reference: torch.nn.Module
    port: ms.nn.Cell
    inputs: dict
    limits: object

    @classmethod
    def of(cls, name, batch, length, pretrained=False, depth=None):
        parity.use_device("cpu")
        declared = replace(PORTS[name], inputs=lambda c: padded_tokens(c.vocab_size, batch, length))
        if depth:
            config = BertConfig(**{**declared.config.to_dict(), "num_hidden_layers": depth})
            declared = replace(declared, config=config)
        reference, port, inputs = Case(declared, pretrained).build()
        return cls(reference.eval(), port, inputs, declared.limits)

    def run_reference(self):
        with torch.no_grad():
            self.reference(**{name: torch.tensor(x) for name, x in self.inputs.items()})

    def run_port(self):
        result = self.port(**{name: ms.Tensor(x) for name, x in self.inputs.items()})
        trees.leaves(result, ms.Tensor)[-1][1].asnumpy()

    def bare(self, port_passes=2):
        """The floor: one pass of the reference and two of the port."""
        self.run_reference()
        for _ in range(port_passes):
            self.run_port()

    def compare(self):
        return parity.compare(self.reference, self.port, self.inputs, limits=self.limits)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def alternate(first, second, rounds):
    """The median time of each, taken in turns after one warm-up, so that load hits both alike."""
    times = [(seconds(first), seconds(second)) for _ in range(rounds + 1)][1:]
    return tuple(statistics.median(column) for column in zip(*times, strict=True))

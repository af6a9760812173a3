"""A cell that writes into its argument, as ``+=`` does on Ascend."""

import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.zoo.quick import X, cell, dense, module


def adding(self, x):
    return x + self.b(self.act(self.a(x)))


def in_place(self, x):
    x += self.b(self.act(self.a(x)))
    return x


def in_place_and_more(self, x):
    return in_place(self, x) * 1


def found(ways, skips=True, approximate=False):
    """Two blocks, around which a skip connection may run."""

    def whole(join):
        def forward(self, x):
            skip = self.stem(x)
            deep = self.two(self.one(skip))
            return self.head(join([deep, skip if skips else deep], -1))

        return forward

    theirs = {
        name: module(adding, a=tnn.Linear(16, 16), act=tnn.GELU(), b=tnn.Linear(16, 16))
        for name in ("one", "two")
    }
    ends = {"stem": tnn.Linear(16, 16), "head": tnn.Linear(32, 4)}
    reference = module(whole(torch.cat), **theirs, **ends)
    ours = {
        name: cell(way, a=dense(of.a), act=nn.GELU(approximate and name == "two"), b=dense(of.b))
        for (name, of), way in zip(theirs.items(), ways, strict=True)
    }
    port = cell(whole(ops.cat), **ours, **{name: dense(end) for name, end in ends.items()})
    with parity.emulate_missing_kernels():
        result = parity.compare(reference, port, (X,))
    assert result.passed == (not result.culprits)
    return [
        (c.path, "overwrites" if "overwrites" in c.evidence else c.cause) for c in result.culprits
    ]


@pytest.mark.parametrize(
    "ways", [(in_place, adding), (in_place, in_place), (in_place_and_more, in_place)]
)
def test_the_cell_that_spoils_a_skip_connection_is_named(ways):
    assert found(ways) == [("one", "overwrites")]


def test_a_write_that_nobody_sees_passes():
    assert found((adding, in_place)) == []
    assert found((in_place, in_place), skips=False) == []


def test_a_later_fault_is_found_too():
    due = [("one", "overwrites"), ("two.act", "activation")]
    assert found((in_place, adding), approximate=True) == due

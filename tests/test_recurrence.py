"""A loop that feeds a recurrent cell wrongly is the one culprit, and the cell is none."""

import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.zoo import copy, culprits
from tests.zoo.quick import X, cell, dense, module


def looping(fault):
    def forward(s, x):
        states = [torch.zeros(3, 12)]
        for t in range(x.shape[1]):
            states.append(s.step(x[:, t], states[-1]))
        return torch.stack(states[1:], 1)

    def construct(s, x):
        state, states = ops.zeros((3, 12)) + (fault == "start"), []
        for t in sorted(range(x.shape[1]), reverse=fault == "reversed"):
            states.append(s.step(x[:, max(t - (fault == "late"), 0)], state))
            state = state if fault == "forgetful" else states[-1]
        return ops.stack(states, 1)

    def whole(s, x):
        return s.last(s.loop(s.first(x)))

    loop = module(forward, step=tnn.GRUCell(16, 12))
    reference = module(whole, first=tnn.Linear(16, 16), loop=loop, last=tnn.Linear(12, 5))
    ported = cell(construct, step=copy(nn.GRUCell(16, 12), loop.step))
    port = cell(whole, first=dense(reference.first), loop=ported, last=dense(reference.last))
    return reference, port, (X,)


def test_a_right_loop_passes():
    assert parity.compare(*looping(None)).passed


@pytest.mark.parametrize("fault", ["start", "reversed", "late", "forgetful"])
def test_the_loop_is_blamed(fault):
    result = parity.compare(*looping(fault))
    assert culprits(result) == ["loop"]
    assert result.culprits[0].cause != "scale"


def test_a_lost_operand_is_no_factor_near_zero():
    def forward(s, x):
        return s.c(torch.cat([s.a(x), s.b(x)], -1))

    def construct(s, x):
        return s.c(ops.cat([s.a(x), 0 * s.b(x)], -1))

    reference = module(forward, a=tnn.Linear(16, 8), b=tnn.Linear(16, 8), c=tnn.Linear(16, 4))
    port = cell(construct, **{name: dense(part) for name, part in reference.named_children()})
    (culprit,) = parity.compare(reference, port, (X,)).culprits
    assert (culprit.path, culprit.cause) == ("", "wiring")
    assert "zeros" in culprit.explanation

"""A caller that wires its cells wrongly is the one culprit, and a cell that errs is not spared."""

import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional

import parity
from tests.zoo import copy, put, seeded
from tests.zoo.quick import X, cell, dense, module, norm


def found(reference, port):
    return [(c.path, c.cause) for c in parity.compare(reference, port, (X,)).culprits]


def stacked(their_block, our_block, order=(0, 1, 2)):
    """Three blocks. The second is asked to be faulty."""
    blocks = [their_block() for _ in range(3)]
    reference = seeded(tnn.Sequential(tnn.Linear(16, 16), *blocks, tnn.Linear(16, 4)))

    def construct(s, x):
        x = s.first(x)
        for number in order:
            x = s.blocks[number](x)
        return s.last(x)

    ours = nn.CellList([our_block(block, number == 1) for number, block in enumerate(blocks)])
    return reference, cell(
        construct, first=dense(reference[0]), blocks=ours, last=dense(reference[4])
    )


class Block(nn.Cell):
    def __init__(self, work, is_faulty, **parts):
        super().__init__()
        self.work, self.is_faulty = work, is_faulty
        for name, part in parts.items():
            setattr(self, name, part)

    def construct(self, x):
        return self.work(self, x)


def post_norm():
    inner = tnn.Sequential(tnn.Linear(16, 24), tnn.GELU(), tnn.Linear(24, 16))
    return module(lambda s, x: s.n(x + s.inner(x)), inner=inner, n=tnn.LayerNorm(16))


def porting(work):
    def build(block, is_faulty):
        parts = {"up": dense(block.inner[0]), "act": nn.GELU(False), "down": dense(block.inner[2])}
        inner = Block(lambda s, x: s.down(s.act(s.up(x))), False, **parts)
        return Block(work, is_faulty, inner=inner, n=norm(block.n))

    return build


def right(s, x):
    return s.n(x + s.inner(x))


def test_pre_norm_for_post_norm():
    models = stacked(
        post_norm, porting(lambda s, x: x + s.inner(s.n(x)) if s.is_faulty else right(s, x))
    )
    (culprit,) = parity.compare(*models, (X,)).culprits
    assert (culprit.path, culprit.fix) == ("blocks.1", "Write x = norm(x + sublayer(x)).")


def test_blocks_in_another_order():
    assert found(*stacked(post_norm, porting(right), (0, 2, 1))) == [("", "wiring")]


def test_one_block_called_for_another():
    (culprit,) = parity.compare(*stacked(post_norm, porting(right), (0, 0, 2)), (X,)).culprits
    assert (culprit.path, culprit.cause) == ("", "wiring")


def test_an_activation_after_the_wrong_layer():
    reference, port = stacked(post_norm, porting(right))
    port.blocks[1].inner.work = lambda s, x: s.act(s.down(s.up(x)))
    (culprit,) = parity.compare(reference, port, (X,)).culprits
    assert (culprit.path, culprit.fix[:19]) == ("blocks.1.inner", "Move the activation")


def test_a_sublayer_that_is_never_called():
    def pre_norm():
        parts = {name: tnn.Linear(16, 16) for name in "ab"}
        return module(lambda s, x: (y := x + s.a(x)) + s.b(y), **parts)

    def work(s, x):
        x = x + s.a(x)
        return x if s.is_faulty else x + s.b(x)

    models = stacked(pre_norm, lambda m, bad: Block(work, bad, a=dense(m.a), b=dense(m.b)))
    assert [path for path, _ in found(*models)] == ["blocks.1"]


def test_padding_that_is_not_zeroed_before_a_convolution():
    def forward(s, x, attention_mask):
        return s.c((s.f(x) * attention_mask[..., None]).swapaxes(1, 2)).swapaxes(1, 2)

    reference = module(forward, f=tnn.Linear(16, 16), c=tnn.Conv1d(16, 16, 3, padding=1))
    mixer = nn.Conv1d(16, 16, 3, pad_mode="pad", padding=1, has_bias=True)
    put(mixer.weight, reference.c.weight[:, :, None])
    put(mixer.bias, reference.c.bias)
    port = cell(
        lambda s, x, attention_mask: s.c(s.f(x).swapaxes(1, 2)).swapaxes(1, 2),
        f=dense(reference.f),
        c=mixer,
    )
    mask = (torch.arange(7) < torch.tensor([[7], [4], [2]])).long()
    assert [c.path for c in parity.compare(reference, port, (X, mask)).culprits] == [""]


def mixing():
    def forward(s, x):
        return x + functional.elu(s.n(s.far(x.cumsum(1) / 7) + s.near(x)))

    parts = {"far": tnn.Linear(16, 16), "near": tnn.Linear(16, 16, False), "n": tnn.LayerNorm(16)}
    return module(forward, **parts)


class Gather(nn.Cell):
    share = 1 / 7

    def construct(self, x):
        return ops.cumsum(x, 1) * self.share if self.share else ops.cumsum(x, 1)


def mixed(block, is_faulty):
    def work(s, x):
        gathered = s.gather(x)
        own, other = (gathered, x) if getattr(s, "crosses", False) else (x, gathered)
        return x + s.act(s.n(s.near(own) + s.far(other)))

    near = copy(nn.Dense(16, 16, has_bias=False), block.near)
    parts = {"near": near, "far": dense(block.far), "n": norm(block.n), "act": nn.ELU()}
    return Block(work, is_faulty, gather=Gather(), **parts)


@pytest.mark.parametrize("number", range(3))
def test_a_wrong_activation_before_branches_that_run_in_another_order(number):
    reference, port = stacked(mixing, mixed)
    assert found(reference, port) == []
    port.blocks[number].act = nn.ReLU()
    assert found(reference, port) == [(f"blocks.{number}.act", "activation")]


def test_two_cells_given_each_other_s_input():
    reference, port = stacked(mixing, mixed)
    port.blocks[1].crosses = True
    assert found(reference, port) == [("blocks.1", "wiring")]


def test_a_cell_that_stops_a_step_short():
    reference, port = stacked(mixing, mixed)
    port.blocks[1].gather.share = None
    assert [path for path, _ in found(reference, port)] == ["blocks.1.gather"]


def test_a_layer_scale_that_is_left_near_zero():
    def scaled():
        block = module(lambda s, x: x + s.gain * s.f(x), f=tnn.Linear(16, 16))
        block.gain = tnn.Parameter(torch.randn(16))
        return block

    def port_of(block, is_faulty):
        made = Block(lambda s, x: x + s.gain * s.f(x), is_faulty, f=dense(block.f))
        made.gain = nn.Dense(16, 16).bias
        put(made.gain, torch.full((16,), 1e-6) if is_faulty else block.gain)
        return made

    assert found(*stacked(scaled, port_of)) == [("blocks.1", "weight-not-loaded")]


def test_a_cell_that_is_handed_the_tensor_from_before_the_norm():
    def forward(s, x):
        y = s.n(s.f(x))
        return y, y[:, 0] * y[:, 1]

    def construct(s, x):
        x = s.f(x)
        return s.n(x), s.pick(x)

    reference = module(forward, f=tnn.Linear(16, 16), n=tnn.LayerNorm(16))
    pick = cell(lambda s, x: x[:, 0] * x[:, 1])
    port = cell(construct, f=dense(reference.f), n=norm(reference.n), pick=pick)
    assert found(reference, port) == [("", "wiring")]

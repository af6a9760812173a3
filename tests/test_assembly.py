"""A mistake in how a port is put together, or in what it keeps, gives one culprit that names it."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.zoo import copy, seeded
from tests.zoo.quick import X, cell, dense, module, norm

MASK = (np.arange(7) < np.array([[7], [4], [2]])).astype(np.int64)


def stack(depth=3):
    def layer():
        return tnn.Sequential(tnn.Linear(16, 24), tnn.ReLU(), tnn.Linear(24, 16))

    return seeded(tnn.Sequential(tnn.Linear(16, 16), *(layer() for _ in range(depth))))


def block(source):
    return nn.SequentialCell(dense(source[0]), nn.ReLU(), dense(source[2]))


class Stack(nn.Cell):
    def __init__(self, first, blocks, calls=None):
        super().__init__()
        self.first, self.calls = dense(first), calls
        self.blocks = blocks

    def construct(self, x):
        x = self.first(x)
        for each in list(self.blocks)[: self.calls]:
            x = each(x)
        return x


def only(reference, port, inputs=(X,)):
    (culprit,) = parity.compare(reference, port, inputs).culprits
    return culprit


def test_one_block_for_all_layers():
    reference = stack()
    culprit = only(reference, Stack(reference[0], nn.CellList([block(reference[1])] * 3)))
    assert (culprit.path, culprit.cause) == ("", "wiring")
    assert "calls blocks.0 for 3 modules" in culprit.evidence


def test_a_block_that_the_reference_shares_too():
    reference = stack(1)
    reference.append(reference[1])
    port = Stack(reference[0], nn.CellList([block(reference[1])] * 2))
    assert parity.compare(reference, port, (X,)).passed


def test_cells_in_a_plain_list():
    reference = stack()
    port = Stack(reference[0], [block(layer) for layer in reference[1:]])
    result = parity.compare(reference, port, (X,))
    (culprit,) = result.culprits
    assert "nn.CellList" in culprit.fix and not result.problems
    assert "self.blocks = blocks" in dict(culprit.code)[culprit.line]


@pytest.mark.parametrize(("built", "fix"), [(1, "number of layers"), (3, "blocks.1.0")])
def test_blocks_that_are_left_out(built, fix):
    reference = stack()
    blocks = nn.CellList([block(layer) for layer in reference[1 : 1 + built]])
    result = parity.compare(reference, Stack(reference[0], blocks, calls=1), (X,))
    (culprit,) = result.culprits
    assert culprit.evidence == "It leaves out the reference's 2, 3." and fix in culprit.fix
    assert len(result.problems) == 3 - built


def test_a_bias_too_many():
    reference = seeded(tnn.Sequential(tnn.Linear(16, 8, bias=False)))
    port = nn.SequentialCell(copy(nn.Dense(16, 8), reference[0]))
    assert only(reference, port).fix == "Build it with has_bias=False."


@pytest.mark.parametrize("epsilon", [1e-5, 1e-7])
def test_a_norm_that_sees_one_sample_at_a_time_is_probed(epsilon):
    reference = module(lambda s, x: s.n(s.f(x) * 50), f=tnn.Linear(16, 16), n=tnn.LayerNorm(16))
    port = cell(
        lambda s, x: ops.stack([s.n(s.f(row) * 50) for row in x]),
        f=dense(reference.f),
        n=norm(reference.n, epsilon),
    )
    found = [(c.path, c.cause) for c in parity.compare(reference, port, (X,)).culprits]
    assert found == [("n", "norm-epsilon")] * (epsilon != 1e-5)


def keeping(what):
    def construct(s, x, attention_mask):
        mask = attention_mask[..., None].astype(ms.float32)
        if what == "mask":
            mask = s.kept.setdefault(mask.shape, mask)
        elif what == "ones":
            mask = mask * s.kept.setdefault(mask.shape, ops.ones_like(mask))
        s.last = mask
        return (s.f(x) * mask).sum(1)

    reference = module(
        lambda s, x, attention_mask: (s.f(x) * attention_mask[..., None]).sum(1),
        f=tnn.Linear(16, 16),
    )
    return reference, cell(construct, f=dense(reference.f), kept={})


def test_a_mask_that_is_kept_from_the_first_batch():
    models = keeping("mask")
    for _ in range(2):  # the first comparison leaves nothing that blinds the second
        culprit = only(*models, (X, MASK))
        assert culprit.cause == "unrepeatable" and "'kept'" in culprit.evidence


@pytest.mark.parametrize("what", ["ones", "nothing"])
def test_what_depends_on_the_shape_alone_may_be_kept(what):
    result = parity.compare(*keeping(what), (X, MASK))
    assert result.passed and not result.notes


def test_notes_on_what_the_inputs_and_weights_cannot_show():
    (note,) = parity.compare(*keeping("nothing"), (X, np.ones_like(MASK))).notes
    assert note.startswith("attention_mask hides nothing")
    reference = tnn.Sequential(tnn.LayerNorm(16), tnn.Linear(16, 16, bias=False), tnn.LayerNorm(16))
    port = nn.SequentialCell(
        norm(reference[0]), copy(nn.Dense(16, 16, has_bias=False), reference[1]), norm(reference[2])
    )
    (note,) = parity.compare(reference, port, (X,)).notes
    assert "as they were initialised" in note


def test_a_soft_cap_is_no_part_of_the_scale():
    def attend(s, x, tanh, softmax, scale):
        scores = s.q(x) @ s.k(x).swapaxes(1, 2) * scale
        return s.o(softmax(tanh(scores / 50) * 50, -1) @ x)

    parts = {name: tnn.Linear(16, 16) for name in "qko"}
    reference = module(lambda s, x: attend(s, x, torch.tanh, torch.softmax, 1 / 8), **parts)
    ours = {name: dense(part) for name, part in parts.items()}
    culprit = only(reference, cell(lambda s, x: attend(s, x, ops.tanh, ops.softmax, 1 / 4), **ours))
    assert culprit.evidence == "Its scores are scaled by 1/4, the reference's by 1/8."


def test_a_shift_that_is_not_undone_before_the_residual():
    reference = module(lambda s, x: x + s.f(x.flip(1)).flip(1), f=tnn.Linear(16, 16))
    port = cell(lambda s, x: x + s.f(x[:, ::-1]), f=dense(reference.f))
    assert only(reference, port).cause == "layout"


def test_the_first_token_for_the_mean():
    reference = module(lambda s, x: s.f(x).mean(1), f=tnn.Linear(16, 16))
    port = cell(lambda s, x: s.f(x)[:, 0], f=dense(reference.f))
    assert only(reference, port).evidence.startswith("It takes token 0")

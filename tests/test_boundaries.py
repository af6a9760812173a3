"""Steps that are left out at the edge of a cell, where its neighbours could be blamed for them."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional as F
from transformers.models.bart.modeling_bart import BartConfig, BartEncoder

import parity
from tests.zoo import copy, culprits, seeded
from tests.zoo.quick import X, cell, dense, module, norm

TIME = np.random.default_rng(1).normal(size=(3, 1, 8)).astype(np.float32)
IDS = np.random.default_rng(2).integers(0, 30, size=(3, 7))


def conditioned(activates=True, rescales=True, labelled=True):
    """Two blocks that are each given one embedding, as in a U-Net, with a mixer after each."""

    def block():
        def forward(self, x, time):
            hidden = self.first(self.norm(x)) + self.time(F.silu(time))
            return (x + self.second(F.silu(hidden))) / 2**0.5

        linears = {name: tnn.Linear(16, 16) for name in ("first", "second")}
        return module(forward, norm=tnn.LayerNorm(16), time=tnn.Linear(12, 16), **linears)

    def mixer():
        parts = {"norm": tnn.LayerNorm(16), "out": tnn.Linear(16, 16)}
        return module(lambda s, x: x + s.out(s.norm(x)), **parts)

    def whole(self, x, time, label):
        time = self.embed(time) + self.label(label) if self.labelled else self.embed(time)
        return self.head(self.d(self.c(self.b(self.a(self.stem(x), time)), time)))

    def construct(self, x, time):
        hidden = self.p(self.n(x)) + self.t(ops.silu(time) if activates else time)
        total = x + self.q(ops.silu(hidden))
        return total / 2**0.5 if rescales else total

    ends = {"stem": tnn.Linear(16, 16), "embed": tnn.Linear(8, 12), "head": tnn.Linear(16, 4)}
    ends["label"] = tnn.Linear(8, 12)
    reference = module(whole, a=block(), b=mixer(), c=block(), d=mixer(), **ends)
    reference.labelled = True
    parts = {name: dense(end) for name, end in ends.items()}
    for name in "ac":
        of = getattr(reference, name)
        linears = {"p": dense(of.first), "q": dense(of.second), "t": dense(of.time)}
        parts[name] = cell(construct, n=norm(of.norm), **linears)
    for name in "bd":
        of = getattr(reference, name)
        parts[name] = cell(lambda s, x: x + s.o(s.n(x)), n=norm(of.norm), o=dense(of.out))
    return parity.compare(reference, cell(whole, labelled=labelled, **parts), (X, TIME, -TIME))


def test_conditioned_blocks_pass():
    assert conditioned().passed


def test_a_block_is_blamed_for_its_first_step():
    assert culprits(conditioned(activates=False)) in (["a"], ["a", "c"])


def test_a_block_is_blamed_for_a_last_factor_that_the_next_norm_hides():
    assert culprits(conditioned(rescales=False)) == ["a", "c"]


@pytest.mark.parametrize(("offset", "due"), [(2, []), (0, [("entry", "position")])])
def test_who_counts_the_positions_is_blamed_and_not_the_tables(offset, due):
    """The reference scales the tokens inside their table, and the port after it."""
    sizes = {"vocab_size": 30, "d_model": 16, "max_position_embeddings": 12, "encoder_layers": 0}
    encoder = seeded(BartEncoder(BartConfig(**sizes, scale_embedding=True)))
    reference = module(lambda s, ids: s.head(s.body(ids)[0]), body=encoder, head=tnn.Linear(16, 4))
    entry = cell(
        lambda s, ids: s.n(s.t(ids) * 4 + s.p(ops.arange(ids.shape[1]) + offset)),
        t=copy(nn.Embedding(30, 16), encoder.embed_tokens),
        p=copy(nn.Embedding(14, 16), encoder.embed_positions),
        n=norm(encoder.layernorm_embedding),
    )
    port = cell(lambda s, ids: s.head(s.entry(ids)), entry=entry, head=dense(reference.head))
    assert [(c.path, c.cause) for c in parity.compare(reference, port, (IDS,)).culprits] == due


def test_a_term_that_the_blocks_never_had_is_their_caller_s_to_add():
    assert [(c.path, c.cause) for c in conditioned(labelled=False).culprits] == [("", "wiring")]


@pytest.mark.parametrize(
    ("there", "back", "is_turned", "due"),
    [
        ((0, 3, 1, 2), (0, 2, 3, 1), False, []),
        ((0, 3, 2, 1), (0, 3, 2, 1), False, [("", "layout")]),
        ((0, 3, 2, 1), (0, 2, 3, 1), False, [("", "layout")]),
        ((0, 3, 1, 2), (0, 2, 3, 1), True, [("mix", "weight-transposed")]),
    ],
)
def test_an_image_on_its_side_is_told_from_a_transposed_kernel(there, back, is_turned, due):
    def through(there, back):
        def forward(self, x):
            image = self.a(x).reshape(3, 4, 4, 8).permute(*there)
            return self.b(self.mix(image).permute(*back).reshape(3, 16, 8))

        return forward

    parts = {"a": tnn.Linear(16, 8), "mix": tnn.Conv2d(8, 8, 3, padding=1), "b": tnn.Linear(8, 4)}
    reference = module(through((0, 3, 1, 2), (0, 2, 3, 1)), **parts)
    mix = copy(nn.Conv2d(8, 8, 3, has_bias=True), reference.mix)
    if is_turned:
        mix.weight.set_data(ms.Tensor(mix.weight.asnumpy().swapaxes(2, 3).copy()))
    port = cell(through(there, back), a=dense(reference.a), mix=mix, b=dense(reference.b))
    tokens = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32)
    assert [(c.path, c.cause) for c in parity.compare(reference, port, (tokens,)).culprits] == due


IMAGES = np.random.default_rng(0).normal(size=(2, 8, 6, 6)).astype(np.float32)


@pytest.mark.parametrize(("epsilon", "due"), [(1e-6, []), (1e-3, ["n"])])
def test_a_layer_that_is_padded_outside_is_not_blamed_for_another_s_fault(epsilon, due):
    mix = tnn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
    reference = module(lambda s, x: s.mix(s.norm(x)), norm=tnn.GroupNorm(2, 8, 1e-6), mix=mix)
    port = cell(
        lambda s, x: s.c(ops.pad(s.n(x), (1, 1, 1, 1), mode="reflect")),
        n=copy(nn.GroupNorm(2, 8, epsilon), reference.norm),
        c=copy(nn.Conv2d(8, 8, 3, pad_mode="valid", has_bias=True), mix),
    )
    assert culprits(parity.compare(reference, port, (IMAGES,))) == due


@pytest.mark.parametrize(("factor", "due"), [(0.5**0.5, []), (1, ["block"]), (0.8, ["block"])])
def test_a_layer_that_pads_its_input_is_not_blamed_for_the_block_before_it(factor, due):
    block = module(lambda s, x: (x + s.mix(x)) / 2**0.5, mix=tnn.Conv2d(8, 8, 3, padding=1))
    reference = module(
        lambda s, x: s.down(F.pad(s.block(x), (0, 1, 0, 1))),
        block=block,
        down=tnn.Conv2d(8, 4, 3, 2),
    )
    mix = copy(nn.Conv2d(8, 8, 3, has_bias=True), block.mix)
    port = cell(
        lambda s, x: s.down(s.block(x)),
        block=cell(lambda s, x: (x + s.mix(x)) * factor, mix=mix),
        down=copy(nn.Conv2d(8, 4, 3, 2, has_bias=True), reference.down),
    )
    assert culprits(parity.compare(reference, port, (IMAGES,))) == due

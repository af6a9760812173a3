"""Faults that the input hides, and errors that are the device's."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops
from torch import nn as tnn

import parity
from tests.zoo import caching, copy, culprits
from tests.zoo.quick import X, cell, dense, module, norm


def chain(theirs, ours, gain=1.0):
    """A cell between two dense layers, whose input has about this size."""
    reference = module(
        lambda s, x: s.b(s.f(s.a(x) * gain)), a=tnn.Linear(16, 16), f=theirs, b=tnn.Linear(16, 8)
    )
    ours = ours if isinstance(ours, nn.Cell) else ours(reference.f)
    port = cell(
        lambda s, x: s.b(s.f(s.a(x) * gain)), a=dense(reference.a), f=ours, b=dense(reference.b)
    )
    return reference, port, (X,)


def test_an_epsilon_under_the_noise_is_a_culprit():
    result = parity.compare(*chain(tnn.LayerNorm(16), lambda f: norm(f, 1e-7), gain=100))
    assert max(output.measurement.error for output in result.outputs) < 1e-6
    (found,) = result.culprits
    assert (found.path, found.cause) == ("f", "norm-epsilon")
    assert found.evidence == "Its epsilon is 1e-07; the reference's is 1e-05."


def test_it_is_found_in_another_layout_too():
    reference = module(lambda s, x: s.f(s.a(x) * 100), a=tnn.Linear(16, 16), f=tnn.LayerNorm(16))
    port = cell(
        lambda s, x: s.f(s.a(x.swapaxes(0, 1)) * 100).swapaxes(0, 1),
        a=dense(reference.a),
        f=norm(reference.f, 1e-7),
    )
    assert [(c.path, c.cause) for c in parity.compare(reference, port, (X,)).culprits] == [
        ("f", "norm-epsilon")
    ]


def test_the_passing_limit_covers_the_probe():
    models = chain(tnn.LayerNorm(16), lambda f: norm(f, 1.05e-5), gain=0.05)
    (found,) = parity.compare(*models).culprits
    assert found.passing_limit > 10 * found.error
    limits = [parity.Limit(path="f", own=found.passing_limit), parity.Limit(accumulated=1e-2)]
    assert parity.compare(*models, limits=limits)


def test_an_activation_that_differs_only_on_large_input_is_a_culprit():
    (found,) = parity.compare(*chain(tnn.ReLU(), nn.ReLU6(), gain=0.1)).culprits
    assert found.evidence == "It computes ReLU6; the reference computes ReLU."


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (tnn.Tanh(), nn.Tanh()),
        (tnn.Mish(), nn.Mish()),
        (tnn.Softmax(-1), nn.Softmax()),
        (tnn.Tanh(), cell(lambda s, x: 2 * ops.sigmoid(2 * x) - 1)),
        (tnn.SiLU(), cell(lambda s, x: x / (1 + ops.exp(-x)))),
        (tnn.Identity(), cell(lambda s, x: ops.clamp(x, -9, 9))),
    ],
)
def test_a_right_cell_passes_its_probes(theirs, ours):
    result = parity.compare(*chain(theirs, ours, gain=0.3))
    assert result.passed, str(result)
    assert not result.notes


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        (0.1, {"keep_prob": 0.1}, "drops 90%; the reference drops 10%"),
        (0.1, {"p": 0.2}, "drops 20%; the reference drops 10%"),
        (0.1, {"p": 0.0}, "drops 0%; the reference drops 10%"),
    ],
)
def test_a_dropout_rate_that_differs_is_a_culprit_unless_excused(theirs, ours, words):
    models = chain(tnn.Dropout(theirs), nn.Dropout(**ours))
    (found,) = parity.compare(*models).culprits
    assert (found.path, found.cause) == ("f", "dropout")
    assert words in found.evidence
    assert not models[0].f.training
    assert not models[1].f.training
    assert parity.compare(*models, excuse=parity.Excuses(dropout=["f"]))


@pytest.mark.parametrize(("rate", "due"), [(0.1, []), (0.0, [""])])
def test_a_rate_of_zero_that_is_passed_outside_training_alone_is_no_fault(rate, due):
    def dropping(library):
        return lambda s, x: library.dropout(s.a(x), s.dropout if s.training else 0.0, s.training)

    reference = module(dropping(tnn.functional), a=tnn.Linear(16, 16))
    port = cell(dropping(ops), a=dense(reference.a))
    reference.dropout, port.dropout = 0.1, rate
    assert culprits(parity.compare(reference, port, (X,))) == due


def test_a_reference_s_layers_in_a_plain_list_are_noted():
    reference = module(lambda s, x: s.extra[0](s.a(x)), a=tnn.Linear(16, 16))
    reference.extra = [tnn.Linear(16, 4)]
    port = cell(lambda s, x: s.b(s.a(x)), a=dense(reference.a), b=nn.Dense(16, 4))
    assert "keeps layers in a plain list or dict, extra," in str(
        parity.compare(reference, port, (X,))
    )


def test_a_dropout_that_holds_its_rate_and_drops_nothing_is_told_so():
    class IdleDropout(nn.Cell):
        def __init__(self):
            super().__init__()
            self.chance = 0.5

        def construct(self, x):
            return x

    (found,) = parity.compare(*chain(tnn.Dropout(0.5), IdleDropout())).culprits
    assert found.fix.startswith("It holds that rate in chance, and never uses it")
    (found,) = parity.compare(*chain(tnn.Dropout(0.5), nn.Dropout(p=0.0))).culprits
    assert found.fix.startswith("Use a rate of 0.5")


@pytest.mark.parametrize("ours", [nn.Dropout(p=0.1), nn.Dropout(0.9), nn.Identity()])
def test_the_same_rate_passes_and_so_does_no_dropout_at_all(ours):
    assert parity.compare(*chain(tnn.Dropout(0.1), ours))


def test_measuring_rates_draws_none_of_the_users_random_numbers():
    models = chain(tnn.Dropout(0.1), nn.Dropout(p=0.1))
    before = torch.get_rng_state()
    parity.compare(*models)
    assert torch.equal(before, torch.get_rng_state())


def test_the_rate_of_the_frameworks_attention_is_compared():
    theirs = tnn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True)
    reference = module(lambda s, x: s.f(x, x, x)[0], f=theirs)
    for rate, due in ((0.1, []), (0.9, ["f"])):
        ours = nn.MultiheadAttention(16, 2, dropout=rate, batch_first=True)
        port = cell(lambda s, x: s.f(x, x, x)[0], f=ours)
        parity.load_weights(reference, port, (X,))
        assert culprits(parity.compare(reference, port, (X,))) == due


@pytest.mark.parametrize("functions", [ops, mint.nn.functional])
def test_a_rate_that_goes_to_a_function_is_compared(functions):
    def construct(self, x):
        return self.b(functions.dropout(self.a(x), self.rate, training=self.training))

    reference = module(
        lambda s, x: s.b(s.f(s.a(x))), a=tnn.Linear(16, 16), f=tnn.Dropout(0.1), b=tnn.Linear(16, 8)
    )
    for rate, due in ((0.1, []), (0.3, [""])):
        port = cell(construct, a=dense(reference.a), b=dense(reference.b), rate=rate)
        with parity.emulate_missing_kernels():
            assert culprits(parity.compare(reference, port, (X,))) == due


@pytest.mark.parametrize(("rate", "due"), [(0.1, []), (0.9, ["f"])])
def test_a_rate_is_compared_where_no_cell_around_it_has_a_counterpart(rate, due):
    def forward(self, x):
        return self.b(torch.nn.functional.dropout(self.a(x), 0.1, self.training))

    body = module(forward, a=tnn.Linear(16, 16), b=tnn.Linear(16, 8))
    ends = {"first": tnn.Linear(16, 16), "last": tnn.Linear(8, 4, bias=False)}
    reference = module(lambda s, x: s.last(s.body(s.first(x))), body=body, **ends)
    port = cell(
        lambda s, x: s.b(s.f(s.a(s.first(x)))) @ s.last.weight.T,
        first=dense(reference.first),
        a=dense(body.a),
        f=nn.Dropout(p=rate),
        b=dense(body.b),
        last=copy(nn.Dense(8, 4, has_bias=False), reference.last),
    )
    assert culprits(parity.compare(reference, port, (X,))) == due


def written_gelu(self, x):
    return x / 2 * (1 + ops.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("theirs", "ours"), [(tnn.Tanh(), nn.Tanh()), (tnn.GELU("tanh"), cell(written_gelu))]
)
def test_an_inexact_kernel_passes_with_a_note(theirs, ours):
    result = parity.compare(*chain(theirs, ours, gain=2))
    assert result.passed, str(result)
    (layer,) = (layer for layer in result.layers if layer.path == "f")
    assert layer.own.error > 1e-5
    assert "Tanh" in layer.own_limit.reason
    (note,) = result.notes
    assert note.startswith("kernel: MindSpore's float32 Tanh on cpu")


def test_the_drift_of_an_inexact_kernel_passes_too():
    wide = np.linspace(4.5, 5, 320, dtype=np.float32).reshape(20, 16)
    reference = module(lambda s, x: s.g(s.f(x)), f=tnn.Tanh(), g=module(lambda s, x: x**9))
    port = cell(lambda s, x: s.g(s.f(x)), f=nn.Tanh(), g=cell(lambda s, x: x**9))
    result = parity.compare(reference, port, (wide,))
    assert result.passed, str(result)
    assert result.outputs[0].measurement.error > 1e-4


def test_an_inexact_kernel_passes_in_generation_too():
    reference, port, inputs = caching.build()
    storeys = [part for _, part in port.cells_and_names() if isinstance(part, caching.Storey)]
    for theirs, ours in zip(reference.transformer.h, storeys, strict=True):
        theirs.mlp.act = module(lambda s, x: torch.tanh(x + 4) * 4 - 3)
        ours.act = cell(lambda s, x: ops.tanh(x + 4) * 4 - 3)
    result = parity.compare_generation(reference, port, inputs)
    assert result.passed, str(result)
    assert max(step.measurement.error for step in result.generation.steps) > 1e-4
    assert any(note.startswith("kernel:") for note in result.notes)


def test_an_inexact_kernel_excuses_no_fault_beside_it():
    ours = cell(lambda s, x: ops.tanh(x) * 1.00005)
    assert culprits(parity.compare(*chain(tnn.Tanh(), ours, gain=2))) == ["f"]


def test_a_limit_of_the_users_holds_against_the_kernel():
    result = parity.compare(*chain(tnn.Tanh(), nn.Tanh(), gain=2), limits=parity.Limit(own=1e-5))
    assert [(culprit.path, culprit.cause) for culprit in result.culprits] == [("f", "kernel")]


@pytest.mark.slow
def test_an_inexact_kernel_passes_in_a_graph():
    reference = tnn.Sequential(tnn.Linear(16, 16), tnn.Tanh())
    port = nn.SequentialCell(dense(reference[0]), nn.Tanh())
    result = parity.compare(reference, port, (X * 6,), mode="graph")
    assert result.passed, str(result)
    assert result.notes[-1].startswith("kernel:")
    assert ms.get_context("mode") == ms.PYNATIVE_MODE


def dropping(theirs, ours, **parts):
    """The first dropout is a function in the reference, and a later one is a module."""
    reference = module(
        lambda s, x: s.d(s.b(theirs(s, s.a(x)))),
        a=tnn.Linear(16, 16),
        b=tnn.Linear(16, 8),
        d=tnn.Dropout(0.1),
        **parts,
    )
    port = cell(
        lambda s, x: s.d(s.b(s.f(s.a(x)))),
        a=dense(reference.a),
        f=ours,
        b=dense(reference.b),
        d=nn.Dropout(p=0.1),
    )
    return reference, port, (X,)


@pytest.mark.parametrize(("rate", "due"), [(0.4, []), (0.6, ["f"])])
def test_the_rate_of_a_function_in_the_reference_counts(rate, due):
    def theirs(s, x):
        return torch.nn.functional.dropout(x, 0.4, s.training)

    assert culprits(parity.compare(*dropping(theirs, nn.Dropout(p=rate)))) == due


class StochasticDepth(tnn.Module):
    def forward(self, x):
        return x * torch.empty(len(x), 1, 1).bernoulli_(0.8) / 0.8 if self.training else x


@pytest.mark.parametrize(("rate", "due"), [(0.2, []), (0.3, ["f"])])
def test_a_dropout_by_another_name_is_measured(rate, due):
    models = dropping(lambda s, x: s.f(x), nn.Dropout(p=rate), f=StochasticDepth())
    assert culprits(parity.compare(*models)) == due


def test_a_shared_cell_is_probed_against_each_counterpart():
    reference = module(
        lambda s, x: s.g(s.a(s.f(x / 4))), f=tnn.ReLU(), a=tnn.Linear(16, 16), g=tnn.ReLU6()
    )
    port = cell(lambda s, x: s.f(s.a(s.f(x / 4))), f=nn.ReLU(), a=dense(reference.a))
    assert culprits(parity.compare(reference, port, (X,))) == ["f"]


def test_an_activation_that_either_side_finishes_outside_its_cell_passes():
    parts = {"a": tnn.Linear(16, 16), "b": tnn.Linear(16, 8)}
    whole = module(lambda s, x: s.b(s.f(s.a(x / 4))), f=tnn.ReLU6(), **parts)
    split = module(lambda s, x: s.b(s.f(s.a(x / 4)).clamp(max=6)), f=tnn.ReLU(), **parts)
    for reference, ours, top in ((whole, nn.ReLU(), 6.0), (split, nn.ReLU6(), None)):
        port = cell(
            lambda s, x, top=top: s.b(s.f(s.a(x / 4)).clamp(max=top) if top else s.f(s.a(x / 4))),
            f=ours,
            **{name: dense(part) for name, part in parts.items()},
        )
        assert parity.compare(reference, port, (X,))


@pytest.mark.parametrize(
    ("theirs", "ours", "due"),
    [
        (tnn.ReLU6, ops.relu, [("", "activation")]),
        (tnn.ReLU6, lambda x: x.clamp(0, 6), []),
        (tnn.ReLU, ops.relu6, [("", "activation")]),
        (tnn.SiLU, lambda x: x * ops.sigmoid(x), []),
        (tnn.Tanh, ops.tanh, []),
        (tnn.GELU, ops.gelu, []),
    ],
)
def test_an_activation_that_the_port_writes_inline_is_probed(theirs, ours, due):
    layers = {"a": tnn.Linear(16, 16), "f": theirs(), "b": tnn.Linear(16, 4)}
    reference = module(lambda s, x: s.b(s.f(s.a(x))), **layers)
    port = cell(lambda s, x: s.b(ours(s.a(x))), a=dense(reference.a), b=dense(reference.b))
    assert [(c.path, c.cause) for c in parity.compare(reference, port, (X,)).culprits] == due


PADDED = np.arange(7) >= np.array([[7], [2], [5]])


@pytest.mark.parametrize(("fill", "passes"), [(None, False), (-1e9, True), (-1e4, True)])
def test_scores_that_the_reference_masks_at_the_padding_must_be_masked(fill, passes):
    def scoring(fill):
        def forward(self, x, attention_mask):
            scores = self.a(x)[..., 0]
            return scores.masked_fill(attention_mask == 0, fill) if fill else scores

        return forward

    reference = module(scoring(-1e9), a=tnn.Linear(16, 1))
    port = cell(scoring(fill), a=dense(reference.a))
    assert parity.compare(reference, port, (X, 1 - PADDED)).passed == passes


@pytest.mark.parametrize(("name", "is_noted"), [("mask", True), ("padding_mask", False)])
def test_a_difference_under_a_mask_that_may_mean_something_else_is_noted(name, is_noted):
    def forward(self, x, **masks):
        return self.a(x).masked_fill(masks[name][..., None], 0)

    reference = module(forward, a=tnn.Linear(16, 4))
    port = cell(lambda s, x, **masks: s.a(x), a=dense(reference.a))
    result = parity.compare(reference, port, {"x": X, name: PADDED})
    assert result.passed and ("taken to mark padding" in str(result)) == is_noted


def test_a_matrix_of_zeros_is_noted():
    reference = module(lambda s, x: x + s.gate(x) * x, gate=tnn.Linear(16, 16))
    tnn.init.zeros_(reference.gate.weight)
    port = cell(lambda s, x: x + s.gate(x) * x, gate=dense(reference.gate))
    assert "Only zeros are in the reference's gate.weight" in str(
        parity.compare(reference, port, (X,))
    )

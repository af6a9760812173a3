"""Rounding is no fault, and neither it, a weight at 0 nor the inputs may hide one."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.backward import around, blamed
from tests.catalogue.backward import UNMASKED_BERT, compare_gradients
from tests.catalogue.subjects import GPT2
from tests.zoo import copy, learners
from tests.zoo.quick import X, cell, dense, mlp, module


def test_a_gradient_that_is_zero_in_theory_is_no_alarm_and_no_blind_spot():
    reference, port, inputs = GPT2.build()
    result = parity.compare_gradients(reference, port, inputs)
    zero = [each.name for each in result.gradients if each.status == "zero"]
    assert result.passed and zero == [f"blocks.{n}.attention.key.bias" for n in range(2)]
    port.blocks[1].attention.key.bias.register_hook(lambda gradient: gradient + 1e-4)
    assert [path for path, _ in blamed((reference, port, inputs))] == ["blocks.1.attention.key"]


def test_a_bias_before_a_norm_of_the_batch():
    reference = tnn.Sequential(tnn.Conv2d(3, 8, 3), tnn.BatchNorm2d(8, track_running_stats=False))
    convolution = copy(nn.Conv2d(3, 8, 3, pad_mode="valid", has_bias=True), reference[0])
    port = nn.SequentialCell(convolution, nn.BatchNorm2d(8, use_batch_statistics=True))
    result = parity.compare_gradients(reference, port, (torch.randn(4, 3, 20, 20),))
    assert result.passed, str(result)
    assert [each.name for each in result.gradients if each.status == "zero"] == ["0.bias"]
    assert not port[1].moving_mean.asnumpy().any()


def kinked():
    """Rounding puts one input of a ReLU on the other side of 0."""
    reference = module(
        lambda s, x: s.b(s.act(s.a(x))), a=tnn.Linear(16, 16), act=tnn.ReLU(), b=tnn.Linear(16, 4)
    )
    with torch.no_grad():
        reference.a.bias[0] -= reference.a(torch.tensor(X))[0, 0, 0] - 3e-7
    first = cell(lambda s, x: x @ s.weight.T + s.bias - 1e-6)
    first.weight, first.bias = learners.held(reference.a.weight), learners.held(reference.a.bias)
    port = cell(lambda s, x: s.b(ops.relu(s.a(x))), a=first, b=dense(reference.b))
    return reference, port, (X,)


def test_a_kink_that_rounding_crosses_is_a_note():
    result = parity.compare_gradients(*kinked())
    assert result.passed and "rounding" in str(result), str(result)


@pytest.mark.parametrize("turned", [False, True])
def test_a_kink_inside_one_cell_is_no_fault_and_hides_none(turned):
    reference, _, inputs = kinked()

    def port(gain):
        def construct(self, x):
            x = x @ self.weight.T + self.bias - 1e-6
            x = ops.relu(x.swapaxes(0, 1)).swapaxes(0, 1) if turned else ops.relu(x)
            return gain * x + ops.stop_gradient((1 - gain) * x)

        first = cell(construct)
        first.weight, first.bias = map(learners.held, reference.a.parameters())
        return cell(lambda s, x: s.b(s.a(x)), a=first, b=dense(reference.b))

    result = parity.compare_gradients(reference, port(1), inputs)
    assert result.passed and "rounding" in str(result), str(result)
    assert [c.path for c in parity.compare_gradients(reference, port(0.99), inputs).culprits] == [
        "a"
    ]


def test_a_fault_that_only_the_free_run_has_fails():
    def construct(self, x):
        return (x if "construct" in vars(self) else ops.stop_gradient(x)).sin()

    result = parity.compare_gradients(*around(torch.sin, cell(construct)))
    assert [problem.kind for problem in result.problems] == ["accumulated"], str(result)


def test_a_loss_that_cancels_everything():
    """The sum of a fresh norm's result is a constant."""
    reference, port = mlp(norms=True)
    assert blamed((reference, port, (X,)), loss=lambda result: result.sum()) == []


def test_the_padding_row_of_the_bundled_bert_does_not_learn():
    result = compare_gradients(UNMASKED_BERT, UNMASKED_BERT.build())
    assert result.passed, str(result)


def gated(start, inside):
    """A residual branch behind a gate, and all that behind a square matrix of zeros."""
    reference = module(
        lambda s, x: s.last(x + s.gate.tanh() * s.a(x).sin()),
        a=tnn.Linear(16, 16),
        last=tnn.Linear(16, 16),
    )
    reference.gate = tnn.Parameter(torch.full((16,), start))
    tnn.init.zeros_(reference.last.weight)
    port = cell(
        lambda s, x: (x + s.gate.tanh() * s.branch(x)) @ s.turned + s.bias,
        branch=cell(lambda s, x: s.a(inside(x)).sin(), a=dense(reference.a)),
    )
    port.gate, port.turned, port.bias = map(
        learners.held, (reference.gate, *reference.last.parameters())
    )
    return reference, port, (X,)


@pytest.mark.parametrize("start", [0.0, 1e-6])
def test_a_fault_behind_weights_at_zero(start):
    result = parity.compare_gradients(*gated(start, lambda x: x))
    assert result.passed and "the port agrees too" in str(result), str(result)
    reference, port, inputs = gated(start, ops.stop_gradient)
    assert blamed((reference, port, inputs)) == [("branch", "stop-gradient")]
    assert reference.gate.tolist() == port.gate.tolist() == [np.float32(start)] * 16
    assert not reference.last.weight.any() and not port.turned.asnumpy().any()


def test_zeros_that_are_only_added_cost_no_second_look():
    reference = module(lambda s, x: s.a(x + s.table) * (1 + s.gain), a=tnn.Linear(16, 16))
    reference.table, reference.gain = (tnn.Parameter(torch.zeros(n)) for n in ((7, 16), 16))
    tnn.init.zeros_(reference.a.bias)
    port = cell(lambda s, x: s.a(x + s.table) * (1 + s.gain), a=dense(reference.a))
    port.table, port.gain = map(learners.held, (reference.table, reference.gain))
    steps = []
    assert blamed((reference, port, (X,)), progress=steps.append) == []
    assert steps.count("recording the reference") == 1


def bent(theirs, ours, kink, off, beyond=-1.5e-6):
    """One cell holds a layer and a kink. The reference is at ``kink + off``, the port beyond."""
    layer = module(lambda s, x: theirs(s.a(x) + s.shift), a=tnn.Linear(16, 16))
    shift = torch.zeros(X.shape)
    with torch.no_grad():
        row = layer.a(torch.tensor(X))[0, 0, :8]
        place = (row - kink).abs().argmin()  # where the sum is exact
        shift[0, 0, place] = kink - row[place] + off
    layer.register_buffer("shift", shift)
    reference = module(lambda s, x: s.b(s.layer(x)), layer=layer, b=tnn.Linear(16, 4))
    nudged = ms.Tensor(shift.numpy() + beyond * (shift != 0).numpy().astype("f"))
    first = cell(lambda s, x: ours(x @ s.weight.T + s.bias + nudged))
    first.weight, first.bias = map(learners.held, layer.a.parameters())
    return reference, cell(lambda s, x: s.b(s.a(x)), a=first, b=dense(reference.b)), (X,)


@pytest.mark.parametrize(
    ("theirs", "ours", "kink", "off"),
    [
        (torch.abs, ops.abs, 0, 5e-7),
        (torch.abs, lambda x: ops.where(x > 0, x, -x), 0, 5e-7),
        (lambda x: x.clamp(-1, 0.5), lambda x: x.clamp(-1, 0.5), 0.5, 5e-7),
        (lambda x: x.clamp_(min=-0.5), lambda x: ops.clip_by_value(x, -0.5), -0.5, 5e-7),
        (tnn.functional.leaky_relu, lambda x: ops.leaky_relu(x, 0.01), 0, 5e-7),
        (
            lambda x: x[..., :8].abs().repeat(1, 1, 2),
            lambda x: x.chunk(2, -1)[0].abs().tile((1, 1, 2)),
            0,
            5e-7,
        ),
    ],
)
def test_any_kink_inside_a_cell(theirs, ours, kink, off):
    result = parity.compare_gradients(*bent(theirs, ours, kink, off))
    assert result.passed and "rounding" in str(result), str(result)


def test_an_element_on_a_bound_of_the_reference_may_lie_on_either_side_in_the_port():
    clamps = lambda x: x.clamp(min=-0.5), lambda x: ops.clip_by_value(x, -0.5)
    results = []
    for beyond in (-1.5e-6, 1.5e-6):
        torch.manual_seed(0)
        results.append(parity.compare_gradients(*bent(*clamps, -0.5, 0, beyond)))
    assert all(result.passed for result in results)
    assert sum("rounding" in str(result) for result in results) == 1


def test_a_clamp_that_passes_every_gradient_is_no_kink():
    def ours(x):
        return x + ops.stop_gradient(x.clamp(-1, 0.5) - x)

    assert blamed(bent(lambda x: x.clamp(-1, 0.5), ours, 0.5, 5e-7)) == [("a", "stop-gradient")]


def modulated(idle, inside):
    """A branch behind a gate that is some of a layer's results, or one of several numbers."""
    reference = module(
        lambda s, x: (both := s.ada(x))[..., :16] + s.gates[1] * both[..., 16:] * s.a(x).sin(),
        ada=tnn.Linear(16, 32),
        a=tnn.Linear(16, 16),
    )
    reference.gates = tnn.Parameter(torch.tensor([0.5, 0.0 if idle == "gate" else 0.7]))
    if idle == "rows":
        reference.ada.weight.data[16:] = reference.ada.bias.data[16:] = 0
    port = cell(
        lambda s, x: (
            (both := x @ s.turned + s.bias)[..., :16] + s.gates[1] * both[..., 16:] * s.f(x)
        ),
        f=cell(lambda s, x: s.a(inside(x)).sin(), a=dense(reference.a)),
    )
    weights = reference.ada.weight.T, reference.ada.bias, reference.gates
    port.turned, port.bias, port.gates = map(learners.held, weights)
    return reference, port, (X,)


@pytest.mark.parametrize("idle", ["rows", "gate"])
def test_a_fault_behind_a_weight_that_is_zero_in_part(idle):
    result = parity.compare_gradients(*modulated(idle, lambda x: x))
    assert result.passed and "the port agrees too" in str(result), str(result)
    reference, port, inputs = modulated(idle, ops.stop_gradient)
    before = port.turned.asnumpy().copy()
    assert blamed((reference, port, inputs)) == [("f", "stop-gradient")]
    assert np.array_equal(before, port.turned.asnumpy())
    assert np.array_equal(before, reference.ada.weight.detach().T)


def looking_up(their_rest, our_rest):
    """The inputs have no padding id."""
    words, a = tnn.Embedding(20, 16, padding_idx=1), tnn.Linear(16, 16)
    reference = module(lambda s, ids: their_rest(s.a(s.words(ids)), ids), words=words, a=a)
    port = cell(
        lambda s, ids: our_rest(s, s.table(ids), ids),
        table=copy(nn.Embedding(20, 16), words),
        a=dense(a),
    )
    return reference, port, (np.random.default_rng(0).integers(2, 20, (3, 7)),)


def test_a_padding_row_that_the_inputs_do_not_show():
    def stopped(s, x, ids):
        return s.a(ops.where((ids == 1)[..., None], ops.stop_gradient(x), x))

    result = parity.compare_gradients(*looking_up(lambda x, ids: x, lambda s, x, ids: s.a(x)))
    assert [(c.path, c.cause) for c in result.culprits] == [("table", "padding-row")]
    assert "keep the padding id from the loss" in str(result)
    steps = []
    assert blamed(looking_up(lambda x, ids: x, stopped), progress=steps.append) == []
    assert steps.count("recording the reference") == 1


def test_a_padding_row_that_a_mask_keeps_from_the_loss():
    reference, port, (ids,) = looking_up(lambda x, ids: x, lambda s, x, ids: s.a(x))
    masking = module(lambda s, ids, mask: s.inner(ids) * mask[..., None], inner=reference)
    ported = cell(lambda s, ids, mask: s.inner(ids) * mask[..., None], inner=port)
    assert blamed((masking, ported, (ids, np.ones(ids.shape, np.float32)))) == []


def test_a_padding_row_that_no_input_could_train():
    models = looking_up(
        lambda x, ids: x * (ids != 1)[..., None],
        lambda s, x, ids: s.a(x) * (ids != 1)[..., None].astype(x.dtype),
    )
    assert blamed(models) == []


def test_a_slice_that_mindspore_cannot_differentiate_is_named():
    reference = module(lambda s, x: s.a(x)[:, 1::2], a=tnn.Linear(16, 16))
    port = cell(lambda s, x: s.a(x)[:, 1::2], a=dense(reference.a))
    with pytest.raises(parity.ModelError, match=r"as in x\[:, 1::2\]"):
        parity.compare_gradients(reference, port, (np.ones((2, 8, 16), np.float32),))

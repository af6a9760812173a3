"""`compare_gradients` says why a gradient is wrong: stops, bprops, hooks and kernels."""

import mindspore as ms
import pytest
import torch
from mindspore import mint, nn, ops
from mindspore.common._grad_function import _Function
from torch import nn as tnn
from torch.utils.checkpoint import checkpoint

import parity
from parity.gradients.passes import Rig
from tests.backward import around, blamed
from tests.catalogue.backward_seeds import with_bprop
from tests.zoo import learners
from tests.zoo.quick import X, cell, dense, mlp, module


def test_two_faults_give_two_culprits_in_order():
    reference, port = mlp(depth=3)
    with_bprop("7", lambda self, x, out, dout: (dout,))(port, None)
    port[2].bias.requires_grad = False
    assert blamed((reference, port, (X,))) == [("2", "frozen-parameter"), ("7", "bprop")]


class Square(nn.Cell):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def construct(self, x, unused=None):
        return x * x

    def bprop(self, x, unused, out, dout):
        return self.factor * x * dout, None


def test_a_wrong_factor_is_fitted_and_the_bprop_is_found():
    assert blamed(around(torch.square, Square(2))) == []
    result = parity.compare_gradients(*around(torch.square, Square(2.002)))
    (culprit,) = result.culprits
    assert "1.001 times" in culprit.explanation
    assert (culprit.file, culprit.line) == (__file__, Square.bprop.__code__.co_firstlineno)
    statuses = {
        each.name: each.status
        for each in parity.compare_gradients(*around(torch.square, Square(3))).gradients
    }
    assert (statuses["a.weight"], statuses["b.weight"]) == ("affected", "agrees")
    assert culprit.passing_limit is None  # the fault is proven
    limit = parity.Limit(own=1.1 * culprit.error, accumulated=1e-2)
    assert blamed(around(torch.square, Square(2.002)), limits=limit) == []


class Cube(_Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] ** 2


def halved(gradient):
    return gradient / 2


def hooked():
    relu = nn.ReLU()
    relu.register_backward_hook(lambda cell, sent, got: (sent[0] * 2,))
    return relu


def centred_in_numpy(x):
    return x - ms.Tensor(x.asnumpy().mean(-1, keepdims=True))


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        (lambda x: x**3, lambda: Cube.apply, "bprop"),
        (torch.sin, lambda: lambda x: ops.InsertGradientOf(halved)(x).sin(), "bprop"),
        (torch.relu, hooked, "bprop"),
        (
            torch.sin,
            lambda: lambda x: (0.99 * x + ops.stop_gradient(0.01 * x)).sin(),
            "stop-gradient",
        ),
        (lambda x: x - x.mean(-1, True), lambda: centred_in_numpy, "stop-gradient"),
        (lambda x: x + (x.round() - x).detach(), lambda: ops.round, "missing-stop-gradient"),
    ],
)
def test_other_ways_to_change_a_gradient(theirs, ours, cause):
    assert blamed(around(theirs, ours())) == [("middle", cause)]


def test_a_stop_that_changes_nothing_is_not_the_one_that_is_blamed():
    def softmax(x):
        powers = ops.exp(x - ops.stop_gradient(x.max(-1, keepdims=True)))
        return powers / ops.stop_gradient(powers.sum(-1, keepdims=True))

    (culprit,) = parity.compare_gradients(*around(lambda x: x.softmax(-1), softmax)).culprits
    assert (culprit.path, culprit.line) == ("middle", softmax.__code__.co_firstlineno + 2)


class TanhGelu(nn.Cell):
    def construct(self, x):
        return ops.gelu(x, "tanh")

    def bprop(self, x, out, dout):
        bent, slope = ops.tanh(0.7978845608 * (x + 0.044715 * x**3)), 1 + 0.134145 * x * x
        return (dout * 0.5 * (1 + bent + x * (1 - bent * bent) * 0.7978845608 * slope),)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(tnn.Mish(), nn.Mish), (tnn.Tanh(), nn.Tanh), (tnn.GELU("tanh"), TanhGelu)],
)
def test_an_inexact_kernel_is_a_note(theirs, ours):
    result = parity.compare_gradients(*around(theirs, ours(), size=4.0))
    assert result.passed and any(note.startswith("kernel:") for note in result.notes), str(result)


def test_a_softmax_of_one_spoils_later_ones_and_not_the_next_comparison():
    def both(softmax):
        return lambda x: softmax(x) * softmax(x[..., :1])

    ours = both(lambda x: ops.softmax(x, -1))
    assert blamed(around(both(lambda x: x.softmax(-1)), ours)) == [("middle", "kernel")]
    assert not ms.grad(lambda x: ops.softmax(x, -1).sum())(ops.ones((1, 2, 4))).asnumpy().any()
    ms.common.api._pynative_executor.clear_res()
    ms.grad(lambda x: ops.softmax(x, -1).sum())(ops.ones((1, 2, 1)))
    assert blamed(around(lambda x: x.softmax(-1), lambda x: ops.softmax(x, -1))) == []


def test_a_fault_beside_an_emulated_kernel():
    def ours(x):
        return ops.stop_gradient(x) + mint.nn.functional.gelu(x)

    with parity.emulate_missing_kernels():
        models = around(lambda x: x + tnn.functional.gelu(x), ours)
        assert blamed(models) == [("middle", "stop-gradient")]


@pytest.mark.parametrize(("spoilt", "cause"), [("exact", "stop-gradient"), ("surveys", "unknown")])
def test_a_trial_that_raises_is_no_error_and_no_pass(monkeypatch, spoilt, cause):
    def run(rig, course, usual=Rig.run):
        if getattr(course, spoilt):
            raise parity.ModelError("under a treatment", "port", "")
        return usual(rig, course)

    monkeypatch.setattr(Rig, "run", run)
    models = around(lambda x: x + x.sin(), lambda x: x + ops.stop_gradient(x).sin())
    assert [found for _, found in blamed(models)] == [cause]


def damped(x):
    if x.requires_grad:
        x.register_hook(halved)
    return x.sin()


def test_a_hook_that_only_the_reference_has():
    (culprit,) = parity.compare_gradients(*around(damped, ops.sin)).culprits
    assert culprit.cause == "bprop" and culprit.path in ("", "middle")
    assert f"test_gradients_causes.py:{damped.__code__.co_firstlineno + 2}" in culprit.evidence
    assert blamed(around(damped, lambda x: ops.InsertGradientOf(halved)(x).sin())) == []


def test_a_hook_on_a_parameter_of_either_side():
    reference, port = mlp()
    handle = reference[0].weight.register_hook(halved)
    assert blamed((reference, port, (X,))) == [("0", "bprop")]
    port[0].weight.register_hook(halved)
    assert blamed((reference, port, (X,))) == []
    handle.remove()
    assert blamed((reference, port, (X,))) == [("0", "bprop")]


def test_a_reference_with_a_reentrant_checkpoint():
    def theirs(x):
        return checkpoint(lambda y: y + y.sin(), x, use_reentrant=True)

    assert blamed(around(theirs, lambda x: x + x.sin())) == []
    models = around(theirs, lambda x: ops.stop_gradient(x) + x.sin())
    assert blamed(models) == [("middle", "stop-gradient")]


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        (lambda x: x + (x.round() - x).detach(), ops.round, "x + ops.stop_gradient(y - x)"),
        (lambda x: x * x.data.sin(), lambda x: x * x.sin(), "stops with the .data at"),
        # Without its detach, this reference raises.
        (lambda x: x * torch.tensor(x.detach().numpy()), lambda x: x * x, "2 times"),
    ],
)
def test_what_is_said_of_a_stop_that_the_port_lacks(theirs, ours, words):
    assert words in str(parity.compare_gradients(*around(theirs, ours)))


def test_stops_in_two_kinds_of_cell_are_two_findings_and_in_one_kind_one():
    class Half(nn.Cell):
        def construct(self, x):
            return x + ops.stop_gradient(x).sin()

    class Other(Half):
        pass

    reference = tnn.Sequential()
    port = nn.SequentialCell()
    for kind in (Half, Other, Half):
        reference += tnn.Sequential(tnn.Linear(16, 16), module(lambda s, x: x + x.sin()))
        port.append(dense(reference[-2])), port.append(kind())
    findings = parity.compare_gradients(reference, port, (X,)).findings
    assert [[place.path for place in each.places] for each in findings] == [["1", "5"], ["3"]]


def test_a_gradient_that_is_zero_in_theory_is_not_cited():
    reference = module(lambda s, x: s.a(x).softmax(1), a=tnn.Linear(16, 16))
    port = cell(lambda s, x: softmax_without_its_sum(x @ s.weight.T + s.bias))
    port.weight, port.bias = map(learners.held, reference.a.parameters())
    (culprit,) = parity.compare_gradients(reference, port, (X,)).culprits
    assert "of bias" not in culprit.explanation and culprit.error < 100


def softmax_without_its_sum(x):
    return x.exp() / ops.stop_gradient(x.exp().sum(1, keepdims=True))

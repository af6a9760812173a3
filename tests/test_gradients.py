"""`compare_gradients`: right ports pass however they are written, and a fault has one culprit."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops
from mindspore.common._grad_function import _Function
from torch import nn as tnn
from torch.utils.checkpoint import checkpoint

import parity
from parity.gradients.passes import Rig
from tests.catalogue.backward import FAULTS, UNMASKED_BERT, compare_gradients, with_bprop
from tests.catalogue.subjects import BERT_CLASSIFIER, GPT2
from tests.zoo import convolutional, copy, decoder, encoder, fused, learners, plain, put, rotary
from tests.zoo.quick import X, cell, dense, mlp, module, norm

QUICK = ("residual stopped", "attention bprop without the scale", "head copied, not tied")
QUICK += ("padding row with a tied head", "detached statistics missed", "shortcut stopped")


def blamed(models, **options):
    result = parity.compare_gradients(*models, **options)
    assert not result.problems, str(result)
    return [(culprit.path, culprit.cause) for culprit in result.culprits]


def around(theirs, ours, size=1.0):
    """A function between two layers."""
    reference = module(
        lambda self, x: self.b(theirs(self.a(x) * size)), a=tnn.Linear(16, 16), b=tnn.Linear(16, 16)
    )
    port = cell(
        lambda self, x: self.b(self.middle(self.a(x) * size)),
        a=dense(reference.a),
        middle=ours if isinstance(ours, nn.Cell) else cell(lambda self, x: ours(x)),
        b=dense(reference.b),
    )
    return reference, port, (X,)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(f, id=f.name, marks=[pytest.mark.nightly] * (f.name not in QUICK))
        for f in FAULTS
    ],
)
def test_a_seeded_fault_is_named_with_its_cause(fault):
    result = fault.compare()
    assert sorted(culprit.path for culprit in result.culprits) == fault.culprits, str(result)
    assert {culprit.cause for culprit in result.culprits} == {fault.cause}, str(result)


@pytest.mark.parametrize(
    ("build", "fault"),
    [(build, fault) for build, faults in learners.FAULTS.items() for fault in ("", *faults)],
)
def test_ports_that_learn_in_unusual_ways(build, fault):
    assert blamed(build(fault)) == ([learners.FAULTS[build][fault]] if fault else [])


@pytest.mark.parametrize("family", [encoder, decoder, plain, convolutional, rotary])
def test_every_parameter_of_a_foreign_port_is_compared(family):
    reference, port, inputs = family.build(depth=2)
    result = parity.compare_gradients(reference, port, inputs)
    assert result.passed, str(result)
    compared = [each for each in result.gradients if each.measurement]
    assert len(compared) == len(port.trainable_params())
    origins = {name for each in compared for name in each.reference_names}
    assert origins == {name for name, _ in reference.named_parameters()}


@pytest.mark.parametrize(
    ("layout", "fused_reference"),
    [
        (fused.Layout(qkv=2, gated="rows", pairs=True, columns=True), False),
        (fused.Layout(pairs=True), True),
    ],
)
def test_rows_in_any_order(layout, fused_reference):
    reference, port, inputs = fused.build(layout, fused_reference)
    parity.load_weights(reference, port, inputs)
    result = parity.compare_gradients(reference, port, inputs)
    assert result.passed, str(result)
    assert {each.status for each in result.gradients} == {"agrees"}
    assert len(result.gradients) == len(port.trainable_params())


def test_cloned_blocks_with_biases_of_zero():
    reference, port, inputs = plain.build(seed=lambda reference: reference.eval())
    result = parity.compare_gradients(reference, port, inputs)
    assert result.passed, str(result)
    origins = {each.name: each.reference_names for each in result.gradients}
    assert origins["steps.2.gaze.parts.2.bias"] == ("layers.2.self_attn.in_proj_bias",)
    port.steps[1].gaze.parts[2].bias.requires_grad = False
    assert blamed((reference, port, inputs)) == [("steps.1.gaze.parts.2", "frozen-parameter")]


def test_a_weight_in_no_order_at_all():
    reference = module(lambda self, x: self.a(x), a=tnn.Linear(16, 4, bias=False))
    order = np.random.default_rng(0).permutation(64)
    back = ms.Tensor(np.argsort(order))
    port = cell(lambda self, x: x @ self.heap[back].reshape(4, 16).T)
    port.heap = learners.held(reference.a.weight.flatten()[order])
    (gradient,) = parity.compare_gradients(reference, port, (X,)).gradients
    assert (gradient.status, gradient.reference_names) == ("agrees", ("a.weight",))


def test_one_norm_in_place_of_two_fresh_ones():
    reference = tnn.Sequential(tnn.LayerNorm(16), tnn.Linear(16, 16), tnn.LayerNorm(16))
    port = cell(
        lambda self, x: self.n(self.a(self.n(x))), n=norm(reference[0]), a=dense(reference[1])
    )
    result = parity.compare_gradients(reference, port, (X,))
    assert [culprit.path for culprit in result.culprits] == ["n"]


def test_a_tie_that_the_reference_lacks():
    reference = module(lambda s, x: s.b(s.a(x).sin()), a=tnn.Linear(16, 16), b=tnn.Linear(16, 16))
    reference.b.weight.data.copy_(reference.a.weight)
    port = cell(lambda s, x: s.b(s.a(x).sin()), a=dense(reference.a), b=dense(reference.b))
    assert blamed((reference, port, (X,))) == []
    port.b.weight = port.a.weight
    assert blamed((reference, port, (X,))) == [("b", "tied-parameter")]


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


def test_a_value_that_one_side_computes_twice():
    reference = module(lambda s, x: (y := s.a(x)).sin() * y, a=tnn.Linear(16, 16))
    port = cell(lambda s, x: s.a(x).sin() * s.a(x), a=dense(reference.a))
    assert blamed((reference, port, (X,))) == []
    twice = module(lambda s, x: s.a(x).sin() * s.a(x), a=reference.a)
    port = cell(lambda s, x: (y := s.a(x)).sin() * y, a=dense(reference.a))
    assert blamed((twice, port, (X,))) == []


def test_a_reference_that_works_in_place():
    reference = tnn.Sequential(tnn.Linear(16, 8), tnn.ReLU(inplace=True), tnn.Linear(8, 4))
    port = nn.SequentialCell(dense(reference[0]), nn.ReLU(), dense(reference[2]))
    result = parity.compare_gradients(reference, port, (X,))
    assert result.passed and [layer.path for layer in result.layers] == ["0", "1", "2", ""]


def test_the_padding_row_of_the_bundled_bert_does_not_learn():
    result = compare_gradients(UNMASKED_BERT, UNMASKED_BERT.build())
    assert result.passed, str(result)


def test_a_wrong_forward_pass_gives_its_own_culprit():
    result = parity.compare_gradients(*decoder.build({"scale": [1]}, depth=2))
    assert [(c.path, c.cause) for c in result.culprits] == [
        ("floors.1.look.body.core", "attention-scale")
    ]
    assert "no gradient was compared" in str(result)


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


def test_recomputed_and_compiled_cells():
    reference, port = mlp(depth=2)
    port[0].recompute()
    port[4] = cell(ms.jit(_exact_gelu))
    assert blamed((reference, port, (X,))) == []
    block = nn.SequentialCell(list(mlp()[1]))
    reference = tnn.Sequential(tnn.Linear(16, 24), tnn.GELU(), tnn.Linear(24, 16))
    copy(block[0], reference[0]), copy(block[2], reference[2])
    assert blamed((reference, cell(lambda s, x: ms.recompute(s.block, x), block=block), (X,))) == []


def _exact_gelu(self, x):
    return ops.gelu(x)


def test_a_loss_for_both_sides_or_for_each():
    models = BERT_CLASSIFIER.build()
    assert blamed(models, loss=lambda result: result[0]) == []
    losses = (lambda result: result.logits.square().mean(), lambda result: (result[1] ** 2).sum())
    result = parity.compare_gradients(*models, loss=losses)
    assert [(c.path, c.cause) for c in result.culprits] == [("", "loss")]
    assert "15 times" in str(result)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        ("mean", "must be a function"),
        (lambda result: result, "shape"),
        (lambda result: 1.0, "not a mindspore tensor"),
        (torch.mean, "must be Tensor, not a mindspore tensor"),
        (lambda result: result.loss, "raised on the port's result"),
        ((lambda result: result.loss, lambda result: result.sum()), "on the reference's result"),
    ],
)
def test_a_loss_that_is_none(loss, words):
    with pytest.raises(parity.UsageError, match=words):
        parity.compare_gradients(*mlp(), (X,), loss=loss)


def test_nothing_to_compare_is_no_pass():
    result = parity.compare_gradients(*mlp(), (X,), loss=lambda result: result.sum() * 0)
    assert [problem.kind for problem in result.problems] == ["empty"]


def test_what_cannot_be_compared_is_refused():
    reference, port = mlp()
    with pytest.raises(parity.UsageError, match="requires_grad_"):
        parity.compare_gradients(reference.requires_grad_(False), port, (X,))
    with pytest.raises(parity.UsageError, match="float32"):
        parity.compare_gradients(reference.half(), port, (X,))
    ms.set_context(mode=ms.GRAPH_MODE)
    with pytest.raises(parity.UsageError, match="PyNative"):
        parity.compare_gradients(*mlp(), (X,))
    ms.set_context(mode=ms.PYNATIVE_MODE)


def test_an_excused_weight_may_be_frozen():
    reference, port = mlp()
    port[0].bias.requires_grad = False
    assert blamed((reference, port, (X,)), excuse=parity.Excuses(weights=["0.bias"])) == []


def test_both_models_are_left_as_found(tmp_path):
    reference, port, inputs = convolutional.build(depth=1)
    reference.train(), port.set_train(True)
    reference.fc.weight.grad = torch.ones_like(reference.fc.weight)
    put(port.judge.bias, reference.fc.bias)
    with_bprop("clip", lambda self, x, out, dout: (dout,))(port, None)

    def state():
        return (
            [t.tolist() for t in reference.state_dict().values()],
            [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in reference.parameters()],
            [(p.requires_grad, p.asnumpy().tolist()) for p in port.get_parameters()],
            [(m.training, "forward" in vars(m)) for m in reference.modules()],
            [
                (c.training, {"construct", "_call_custom_bprop"} & set(vars(c)))
                for _, c in port.cells_and_names()
            ],
        )

    before = state()
    with torch.no_grad():
        result = parity.compare_gradients(reference, port, inputs)
    assert [culprit.path for culprit in result.culprits] == ["clip"] and state() == before
    result.save_json(tmp_path / "result.json")
    assert parity.load_results(tmp_path / "result.json")[0].gradients == result.gradients


def test_an_exception_on_the_way_back_leaves_optimizers_working():
    reference, port = mlp()
    with_bprop("1", lambda self, x, out, dout: 1 / 0)(port, None)
    with pytest.raises(parity.ModelError, match="ZeroDivisionError"):
        parity.compare_gradients(reference, port, (X,))
    weight = ms.Parameter(ops.ones(1), name="weight")
    nn.AdamWeightDecay([weight], 0.1)((ops.ones(1),))
    assert weight.asnumpy() < 0.9


def test_an_earlier_exception_does_not_matter():
    with pytest.raises(ZeroDivisionError):
        ms.grad(lambda x: 1 / 0)(ops.ones(1))
    assert blamed((*mlp(), (X,))) == []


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
    assert f"test_gradients.py:{damped.__code__.co_firstlineno + 2}" in culprit.evidence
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


@pytest.mark.parametrize("function", [parity.compare_gradients, parity.load_weights])
def test_a_recording_is_no_reference_here(function, tmp_path):
    with pytest.raises(parity.UsageError, match="forward pass alone"):
        function(tmp_path, mlp()[1], (X,))


def test_cudnn_is_off_only_while_a_recurrent_reference_builds_its_graph():
    seen = []

    def forward(self, x):
        seen.append(torch.backends.cudnn.enabled)
        return self.rnn(x)[0]

    reference = module(forward, rnn=tnn.RNN(16, 4, batch_first=True))
    port = cell(lambda s, x: s.rnn(x)[0], rnn=nn.RNN(16, 4, batch_first=True))
    parity.load_weights(reference, port, (X,))
    seen.clear()
    assert blamed((reference, port, (X,))) == []
    assert not seen[0] and torch.backends.cudnn.enabled


def test_the_documented_example():
    page = (Path(__file__).parents[1] / "docs" / "gradients.md").read_text(encoding="utf-8")
    space = {}
    exec(page.split("```python")[1].split("```")[0], space)
    assert not space["result"].passed

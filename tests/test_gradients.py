"""`compare_gradients`: right ports pass however they are written, and a fault has one culprit."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.backward import blamed
from tests.catalogue.backward import FAULTS
from tests.catalogue.backward_seeds import with_bprop
from tests.catalogue.subjects import BERT_CLASSIFIER
from tests.zoo import convolutional, copy, decoder, encoder, fused, learners, plain, put, rotary
from tests.zoo.quick import X, cell, dense, mlp, module, norm

QUICK = ("residual stopped", "attention bprop without the scale", "head copied, not tied")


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


def test_a_wrong_forward_pass_gives_its_own_culprit():
    result = parity.compare_gradients(*decoder.build({"scale": [1]}, depth=2))
    assert [(c.path, c.cause) for c in result.culprits] == [
        ("floors.1.look.body.core", "attention-scale")
    ]
    assert "no gradient was compared" in str(result)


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


def _not_for_a_graph(self, x):
    return ops.gelu(x) if x.sum() > -1e6 else x.astype(ms.int32)


def test_a_compilation_that_fails_leaves_no_dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference, port = mlp()
    port[1] = cell(ms.jit(_not_for_a_graph))
    with pytest.raises(parity.ModelError):
        parity.compare_gradients(reference, port, (X,))
    assert not list(tmp_path.iterdir())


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

"""Training side by side, in float32 and in mixed precision, and the suite and command for it."""

import json
import re
from functools import partial
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import amp, nn, ops
from torch import nn as tnn
from torch.utils.data import DataLoader, TensorDataset

import parity
from parity.cli import main
from parity.frameworks import compiling
from parity.training.declared import CANNOT_TRAIN
from tests.catalogue.training import (
    IDS,
    SGD,
    WIDTH,
    WORDS,
    TaggerPort,
    around,
    our,
    our_loss,
    tagged,
    tagger,
    their,
    their_loss,
    trained,
)
from tests.zoo import convolutional, copy, decoder, plain, quick

CRITERIA = their_loss, our_loss


def found(result):
    return [(culprit.path, culprit.cause) for culprit in result.culprits]


def train(reference, port, **options):
    return parity.compare_training(reference, port, tagged(), SGD, criterion=CRITERIA, **options)


def test_a_right_port_learns_as_its_reference_and_its_weights_go_back():
    steps = []
    result = trained(epochs=3, validation=tagged(2), checkpoint=steps.append)
    assert result.passed and result.parted_at is None, result
    charts = {block.title: block for block in result.blocks}
    theirs, ours, *validation = charts["Loss"].series
    assert theirs.y[-1] < 0.8 * theirs.y[0] and np.allclose(theirs.y, ours.y, atol=1e-4)
    assert validation[0].x == steps == [4, 8, 12]
    returns = charts["The port's weights, back in the reference"].rows
    assert [row[2] for row in returns] == ["agrees"] * 3


def test_fused_and_transposed_weights():
    reference, port, inputs = decoder.build(depth=1)
    result = parity.compare_training(reference, port, inputs, steps=2, accept=["dropout"])
    assert result.passed, result


def test_a_data_loader_and_the_frameworks_own_losses():
    reference, port, (x,) = around(tnn.ReLU(), nn.ReLU())
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.arange(6) % 5), 2)
    criteria = tnn.CrossEntropyLoss(), nn.CrossEntropyLoss()
    result = parity.compare_training(reference, port, loader, SGD, criterion=criteria)
    assert result.passed and result.summary.startswith("3 steps"), result


def test_a_late_schedule_names_the_step_where_the_runs_part():
    rates = [0.1] * 6 + [1.5] * 6
    result = parity.compare_training(*tagger(), IDS, (SGD[0], our(nn.SGD, rates)), steps=12)
    assert (found(result), result.parted_at) == ([("schedule", "schedule")], 8)


def test_a_forward_fault_is_named_by_its_layer():
    reference, port, inputs = around(tnn.GELU(), nn.GELU(approximate=True))
    assert found(parity.compare_training(reference, port, inputs, SGD, steps=2)) == [
        ("1", "activation")
    ]


class Stopping(nn.Cell):
    def construct(self, x):
        return ops.stop_gradient(ops.relu(x))


def test_a_backward_fault_is_named_by_its_layer():
    result = parity.compare_training(*around(tnn.ReLU(), Stopping()), SGD, steps=3)
    assert ([c.path for c in result.culprits], result.parted_at) == (["1"], 2), result


def test_a_head_that_is_not_tied():
    reference, _ = tagger()
    reference.out.weight = reference.embed.weight
    assert found(train(reference, TaggerPort(reference))) == [("head", "untied")]


def test_a_bias_that_the_reference_lacks():
    reference, port = tagger()
    reference.out.bias = None
    port.head.bias.set_data(ops.zeros(WORDS))
    assert found(train(reference, port)) == [("head", "extra-parameter")]


def test_weights_that_were_never_loaded():
    reference, port = tagger()
    port.hidden = nn.Dense(WIDTH, WIDTH)
    assert found(train(reference, port)) == [("hidden", "weight-not-loaded")]


class Doubling(nn.Cell):
    def construct(self, x):
        return ops.relu(x) * (2 if self.training else 1)


def test_what_only_training_mode_does():
    result = parity.compare_training(*around(tnn.ReLU(), Doubling()), SGD, steps=2)
    assert [culprit.cause for culprit in result.culprits] == ["training-mode"]


def shaken(x, on):
    return x + torch.randn_like(x) if on else x


class Shaking(tnn.Module):
    def forward(self, x):
        return shaken(x, self.training)


def test_randomness_that_no_name_betrays_is_switched_off_too():
    result = parity.compare_training(*around(Shaking(), nn.Identity()), SGD, steps=2)
    assert result.passed and "could not be switched off" in str(result)


def test_an_exception_in_the_loss_leaves_no_gradient_flag():
    with pytest.raises(parity.ModelError, match="ZeroDivisionError"):
        trained(lambda logits, labels: 1 / 0)
    assert not ms.common.api._pynative_executor.grad_flag()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 0}, "whole number"),
        ({"steps": 2, "epochs": 1}, "not both"),
        ({"limit": float("nan")}, "above 0"),
        ({"loss": sum}, "not both"),
        ({"step": 3}, "no argument 'step'"),
        ({"optimizers": (their(torch.optim.SGD, 1e30), our(nn.SGD, 1e30))}, "reference's own loss"),
    ],
)
def test_misuse_is_told(options, words):
    with pytest.raises(parity.UsageError, match=words):
        parity.compare_training(*tagger(), tagged(), criterion=CRITERIA, **options)


def test_mixed_precision_takes_no_stray_option():
    with pytest.raises(parity.UsageError, match="no argument 'level'"):
        parity.compare_mixed_precision(*tagger(), IDS, level="O2")


def test_graph_mode_trains_compiled():
    with compiling.in_mode("graph"):
        result = train(*tagger(), steps=2)
    assert result.passed and "compiled" in str(result), result


def test_every_level_agrees_and_leaves_the_port_and_the_folder_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference, port = tagger()
    before = port(ms.Tensor(IDS["input_ids"])).asnumpy()
    scalers = torch.amp.GradScaler("cpu"), amp.DynamicLossScaler(2.0**16, 2, 1000)
    levels = ["O1", "o2", "O3", "auto", partial(amp.auto_mixed_precision, amp_level="O1")]
    result = parity.compare_mixed_precision(reference, port, IDS, levels, loss_scale=scalers)
    assert result.passed, result
    errors, dtypes, scales = result.tables
    assert all(1e-5 < float(row[1]) < 1e-2 for row in errors.rows)
    norm = dict(zip(dtypes.columns, next(r for r in dtypes.rows if r[0] == "tidy"), strict=True))
    assert (norm["O2"], norm["O3"]) == ("float32", "float16")
    assert ["steps between growths", "2000", "1000"] in scales.rows
    assert np.array_equal(port(ms.Tensor(IDS["input_ids"])).asnumpy(), before)
    assert not list(tmp_path.iterdir())


def test_a_port_that_o1_cannot_rewrite(tmp_path, monkeypatch):
    class Local(nn.Cell):
        def __init__(self, source):
            super().__init__()
            self.dense = copy(nn.Dense(4, 4), source)

        def construct(self, x):
            return self.dense(x)

    monkeypatch.chdir(tmp_path)
    reference = tnn.Linear(4, 4)
    result = parity.compare_mixed_precision(reference, Local(reference), np.ones((2, 4)), "O1")
    assert found(result) == [("", "amp-level")] and not list(tmp_path.iterdir())


DECLARED = """
import torch
from mindspore import nn

import parity
from tests.catalogue import training as parts

PORT = parity.Port(
    "tagger",
    reference=parts.Tagger,
    port=lambda: parts.TaggerPort(parts.Tagger()),
    inputs=parts.IDS,
    training=parity.Training(
        criterion=(parts.their_loss, parts.our_loss),
        batches=parts.tagged,
        optimizers=(parts.SGD[0], parts.our(nn.SGD, {rate})),
        loaders=(parts.loader, parts.pipeline),
    ),
)
"""


@pytest.mark.parametrize(("rate", "code"), [(0.1, 0), (0.2, 1)])
def test_the_command(rate, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = f"tagger_{code}.py"
    Path(name).write_text(DECLARED.format(rate=rate))
    assert main(["train", f"{name}:PORT", "--steps", "4", "--amp", "O2"]) == code
    assert ("learning-rate: The rate is 2 times" in capsys.readouterr().out) == bool(code)
    saved = json.loads(Path("reports/results.json").read_text())
    assert [s["suite"] for s in saved["sections"]] == ["data", "training", "mixed-precision"]
    assert "Gap between the losses" in Path("reports/index.html").read_text()


def test_a_declaration_takes_functions_and_not_built_optimizers():
    reference, port = tagger()
    with pytest.raises(parity.UsageError, match="two functions"):
        parity.Training(optimizers=(SGD[0](reference), SGD[1](port)))
    with pytest.raises(parity.UsageError, match="no amp level"):
        parity.Training(amp="O4")


def test_a_residual_network_with_running_statistics():
    reference, port, inputs = convolutional.build(depth=1)
    result = parity.compare_training(reference, port, inputs, SGD, validation=inputs, steps=3)
    assert result.passed, result


def test_one_weight_that_the_port_holds_in_three():
    result = parity.compare_training(*plain.build(depth=1), SGD, steps=2, accept=["dropout"])
    assert result.passed, result


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (partial(our_loss, label_smoothing=0.1), "label-smoothing"),
        (lambda logits, labels: our_loss(logits[:, :-1], labels[:, 1:]), "label-shift"),
        (lambda logits, labels: our_loss(logits, labels) + 0.3, "unknown"),
    ],
)
def test_other_losses(loss, cause):
    assert found(trained(loss, steps=1)) == [("loss", cause)]


def test_a_run_too_unstable_to_judge_a_port_says_so():
    optimizers = their(torch.optim.SGD, 1.5), our(nn.SGD, 1.5)
    models = around(tnn.Sequential(tnn.Tanh()), nn.Tanh(), 4)
    wave = (lambda out: torch.sin(9 * out).mean()), lambda out: ops.sin(9 * out).mean()
    result = parity.compare_training(*models, optimizers, loss=wave, steps=12)
    assert found(result) == [("loss", "unstable")], result


class Compiled(TaggerPort):
    @ms.jit
    def construct(self, input_ids):
        return self.head(self.thin(self.tidy(ops.relu(self.hidden(self.table(input_ids))))))


def test_a_port_with_jit_sees_its_own_weights_afterwards():
    reference, _ = tagger()
    port, ids = Compiled(reference), ms.Tensor(IDS["input_ids"])
    before = port(ids).asnumpy().copy()
    assert train(reference, port).passed
    assert np.array_equal(port(ids).asnumpy(), before)


@pytest.mark.parametrize("page", ["training", "amp", "data"])
def test_the_documented_examples(page, capsys):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text("utf-8")
    code, shown = (re.search(f"```{kind}\n(.*?)```", text, re.S)[1] for kind in ("python", "text"))
    exec(code, {})
    assert capsys.readouterr().out.split(":")[0] == shown.split(":")[0]


def test_a_loss_that_the_port_does_not_reduce():
    result = trained(partial(our_loss, reduction="none"), steps=1)
    assert found(result) == [("loss", "loss-reduction")] and "not reduced" in str(result)


def test_what_keeps_the_runs_from_starting_cannot_be_accepted():
    reference, port = tagger()
    port.head.bias.set_data(port.head.bias + 1)
    causes = [culprit.cause for culprit in train(reference, port).culprits]
    assert causes and not train(reference, port, accept=causes).passed


def test_a_level_that_wraps_the_port_still_has_its_gradients_compared():
    def frozen(cell):
        cell[0].weight.requires_grad = False
        return cell

    def stopped(cell):
        cell[1].construct = lambda x: ops.stop_gradient(ops.relu(x))
        return nn.SequentialCell([cell])

    models = around(tnn.ReLU(), nn.ReLU())
    result = parity.compare_mixed_precision(
        *models, [frozen, stopped, lambda cell: nn.SequentialCell([cell])]
    )
    assert result.tables[0].flagged == [1, 2], result


def test_mixed_precision_on_a_port_that_recomputes():
    reference, port = quick.mlp()
    port[0].recompute()
    assert parity.compare_mixed_precision(reference, port, (quick.X,)).passed
    assert port[0]._recompute_cell is not None


def test_a_reference_that_overflows_in_half_precision_is_no_fault_of_the_port():
    linears = {"a": torch.nn.Linear(16, 16), "b": torch.nn.Linear(16, 4)}
    reference = quick.module(lambda s, x: s.b(s.a(x) * 1e6), **linears)
    port = quick.cell(
        lambda s, x: s.b(s.a(x) * 1e6), **{name: quick.dense(of) for name, of in linears.items()}
    )
    with pytest.raises(CANNOT_TRAIN, match="reference itself overflows"):
        parity.compare_mixed_precision(reference, port, (quick.X,))

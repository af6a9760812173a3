"""Inputs, messages and stored results."""

import json
import linecache
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn
from transformers import BatchEncoding

import parity
from parity.report.storage import load_run
from tests.zoo import convolutional, decoder, encoder, rotary
from tests.zoo.quick import X, cell, mlp, module


@pytest.mark.parametrize(
    "convert",
    [
        lambda given: {name: torch.tensor(x) for name, x in given.items()},
        lambda given: {name: ms.Tensor(x) for name, x in given.items()},
        lambda given: {name: np.asfortranarray(x, ">i4") for name, x in given.items()},
        lambda given: BatchEncoding({name: x.tolist() for name, x in given.items()}),
        lambda given: tuple(given.values()),
    ],
    ids=["torch", "mindspore", "odd numpy", "tokenizer", "tuple"],
)
def test_kinds_of_input(convert):
    reference, port, inputs = encoder.build({"mask": [1]})
    result = parity.compare(reference, port, convert(inputs))
    assert [culprit.path for culprit in result.culprits] == ["tower.1.inner.mixer"]


def test_plain_values_and_scalars_pass_through():
    def both(s, x, power, name=None):
        return (x**power).mean(), len(name)

    inputs = {"x": X.astype(np.float64), "power": 2, "name": "four"}
    assert parity.compare(module(both), cell(both), inputs).passed
    assert not parity.compare(module(both), cell(lambda s, **k: (both(s, **k)[0], 5)), inputs)


def test_assert_parity():
    assert parity.assert_parity(*encoder.build()).passed
    with pytest.raises(AssertionError) as caught:
        parity.assert_parity(*encoder.build({"gelu": [1]}), name="mine")
    head, culprit, *rest = str(caught.value).splitlines()
    assert head.startswith("FAILED mine: 1 culprit in ")
    assert culprit.split()[:2] == ["tower.1.inner.widen.1", "error"]
    assert "limit 1e-05" in culprit
    assert "encoder.py:" in culprit
    assert rest[0].startswith("    activation: It computes the tanh approximation of GELU;")
    assert rest[2].startswith("    Fix: Use nn.GELU(approximate=False)")
    assert "would have passed" in rest[3]


@pytest.mark.parametrize(
    ("family", "fault", "code"),
    [
        (encoder, "gelu", "nn.GELU("),
        (encoder, "epsilon", "self.scaler = "),
        (encoder, "lost bias", "self.merge = "),
        (encoder, "residual", "self.scaler(change"),
        (encoder, "scale", "self.weigh(scores)"),
        (decoder, "scale", "def construct(self, q, k, v"),
        (decoder, "arguments", "self.core(q, v, k"),
        (rotary, "activation", "self.curve = "),
    ],
)
def test_a_culprit_points_at_its_source(family, fault, code):
    (culprit,) = parity.compare(*family.build({fault: [1]})).culprits
    assert culprit.file == family.__file__
    assert code in linecache.getline(culprit.file, culprit.line)


def test_a_wrong_shape_is_named_even_though_the_port_then_raises():
    reference, port, inputs = convolutional.build()
    port.units[0].main[3].conv2d = ops.Conv2D(8, 3, pad_mode="valid")
    result = parity.compare(reference, port, inputs)
    assert [(c.path, c.cause) for c in result.culprits] == [("units.0.main.3", "shape")]
    assert "has shape (2, 8, 14, 14); the reference's has (2, 8, 16, 16)" in str(result)


def test_swapped_arguments():
    reference, port = mlp()
    with pytest.raises(parity.UsageError, match=r"swapped.*torch module first"):
        parity.compare(port, reference, (X,))
    with pytest.raises(parity.UsageError, match=r"The port must be .*Cell, but it is a class"):
        parity.compare(reference, nn.Dense, (X,))
    with pytest.raises(parity.UsageError, match="inputs must be a mapping"):
        parity.compare(reference, port, "some text")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"attention_mask": "attention_msk"}, "reference's.*Did you mean 'attention_mask'"),
        ({"attention_mask": "token_type_ids"}, "port's Encoder.construct.*'token_type_ids'"),
        ({"attention_mask": None}, "port's.*missing a required argument: 'attention_mask'"),
    ],
)
def test_a_wrong_input_name(change, words):
    reference, port, inputs = encoder.build()
    inputs = {new: x for name, x in inputs.items() if (new := change.get(name, name))}
    with pytest.raises(parity.UsageError, match=words):
        parity.compare(reference, port, inputs)


def test_an_exception_in_the_reference():
    reference, port = mlp()
    reference[2] = tnn.Linear(5, 5)
    with pytest.raises(
        parity.ModelError, match=r"reference raised in layer '2' \(Linear\)"
    ) as caught:
        parity.compare(reference, port, (X,))
    assert (caught.value.side, caught.value.path) == ("reference", "2")
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_an_exception_in_the_port():
    reference, port, inputs = encoder.build({"gelu": [0]})
    port.tower[1].inner.mixer.weigh = cell(lambda s, x: x @ ops.ones((2, 2)))
    with pytest.raises(parity.ModelError) as caught:
        parity.compare(reference, port, inputs)
    assert "The port raised in layer 'tower.1.inner.mixer.weigh'" in str(caught.value)
    assert f"It came from {__file__}:" in str(caught.value)
    assert "C++" not in str(caught.value)


def python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[1]
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_with_asynchronous_dispatch_an_error_still_lands_in_its_layer():
    printed = python("""
import parity
from mindspore import nn
from tests.zoo import encoder
reference, port, inputs = encoder.build({"swapped": [1]})
print(parity.compare(reference, port, inputs).culprits[0].path)
port.lexicon = nn.Embedding(3, 48)
try:
    parity.compare(reference, port, inputs)
except parity.ModelError as error:
    print(error.path)
""")
    assert printed.split() == ["tower.1.inner.mixer", "lexicon"]


@pytest.mark.parametrize(
    ("absent", "modules"),
    [
        ("mindspore", "capture.recorder frameworks.torch_side"),
        ("torch", "frameworks.mindspore_side"),
    ],
)
def test_each_side_imports_without_the_other_framework(absent, modules):
    names = [*modules.split(), "comparison", "runs.trials", "judging.verdict", "report.storage"]
    imports = ", ".join(f"parity.{name}" for name in names)
    assert (
        python(f"import sys; sys.modules[{absent!r}] = None; import {imports}; print(1)") == "1\n"
    )


def test_a_result_comes_back_whole_from_strict_json(tmp_path):
    result = parity.compare(*encoder.build({"gelu": [1], "lost bias": [0]}))
    result.save_json(tmp_path / "new" / "result.json")
    assert parity.load_results(tmp_path / "new" / "result.json") == [result]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["result.json"]

    result = parity.compare(module(lambda s, x: x * 1), cell(lambda s, x: ops.sqrt(x)), (X,))
    result.save_json(tmp_path / "nan.json")
    document = json.loads((tmp_path / "nan.json").read_text(), parse_constant=pytest.fail)
    assert (document["version"], document["passed"]) == (4, False)
    assert parity.load_results(tmp_path / "nan.json")[0].culprits[0].error == np.inf


def test_results_of_format_version_1_still_open():
    (result,) = parity.load_results(Path(__file__).parent / "data" / "results-v1.json")
    assert [culprit.path for culprit in result.culprits] == ["1"]
    assert result.layers[1].own.error == result.culprits[0].error
    assert str(result).startswith("FAILED mlp: 1 culprit in 4 layers")


def test_results_of_format_version_2_still_open():
    passed, failed = parity.load_results(Path(__file__).parent / "data" / "results-v2.json")
    assert (passed.passed, len(passed.generation.searches)) == (True, 2)
    assert [(culprit.cause, culprit.step) for culprit in failed.culprits] == [("cache", 1)]


def test_results_of_format_version_3_still_open():
    (result,) = parity.load_results(Path(__file__).parent / "data" / "results-v3.json")
    (finding,) = result.findings
    assert (finding.cause, [place.path for place in finding.places]) == ("activation", ["1", "4"])
    assert "approximate=False" in finding.fix


def test_results_of_format_version_4_still_open():
    run = load_run(Path(__file__).parent / "data" / "results-v4.json")
    results = {result.name: result for result in run.results}
    (culprit,) = results["bad"].culprits
    assert "nn.GELU" in dict(culprit.code)[culprit.line]
    assert culprit.measurement.detail.worst[0].at == culprit.measurement.max_abs_at
    assert [each.status for each in results["good-gradients"].gradients] == ["agrees"] * 2
    assert (run.checks[0].status, run.checks[0].command) == ("failed", "parity check mine.py:BAD")
    kinds = {block.kind for section in run.sections for block in section.blocks}
    assert kinds == {"passage", "table", "chart"}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "not whole JSON"),
        (lambda text: "[]", "not a file of parity results"),
        (lambda text: text.replace('"version": 4', '"version": 5'), "version 5.*Upgrade"),
        (lambda text: text.replace('"layers"', '"slayer"'), "damaged at results.0.layers"),
    ],
)
def test_a_damaged_result_is_refused(tmp_path, damage, words):
    path = tmp_path / "result.json"
    parity.compare(*mlp(), (X,)).save_json(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(parity.UsageError, match=words):
        parity.load_results(path)


def test_a_comparison_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert not parity.compare(*decoder.build({"scale": [1]})).passed
    assert not list(tmp_path.iterdir())

"""The doctor and the operator suite: every verdict comes from a measurement."""

import json
import subprocess
import sys
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops

from parity.cli import main
from parity.errors import lacking_kernel
from parity.frameworks import mindspore_side
from parity.operators import catalogue, defaults, known
from parity.operators.measuring import check, measure
from parity.operators.records import Platform, Remedy

OPERATORS = {operator.name: operator for operator in catalogue.OPERATORS}
HERE = Platform(mindspore_side.VERSION, "", "cpu", "", "float32")
on_record = pytest.mark.skipif(not known.known_on(HERE), reason="this MindSpore has no record")


def with_port(name, port, *remedies):
    return replace(OPERATORS[name], port=port, remedies=remedies)


def faults(operator, dtype="float32"):
    return {(f.probe, f.aspect): f.verdict for f in measure(operator, dtype) if f.is_fault}


def stateful():
    calls = []
    return lambda x: calls.append(x) or ops.sin(x) + sum(seen is x for seen in calls[:-1])


def where(condition, value):
    return lambda x: ops.masked_fill(ops.sin(x), condition(x), value)


@pytest.mark.parametrize(
    ("port", "probe", "verdict"),
    [
        (lambda x: ops.sin(x) * 1.0001, "ordinary", "inexact"),
        (lambda x: ops.sin(x) * 1.1, "ordinary", "wrong"),
        (lambda x: ops.sin(x)[:1], "ordinary", "wrong"),
        (lambda x: 1 / 0, "ordinary", "wrong"),
        (where(ops.isnan, 0.0), "nan", "wrong"),
        (where(ops.isinf, np.inf), "infinite", "wrong"),
        (where(lambda x: ops.isfinite(x) & (x > 1e3), np.nan), "huge", "wrong"),
        (where(lambda x: x.abs() < 1e-4, 0.0), "tiny", "inexact"),
        (lambda x: ops.sin(x).squeeze(), "length-1", "wrong"),
        (stateful(), "twice", "wrong"),
    ],
)
def test_each_input_finds_its_kind_of_broken_kernel(port, probe, verdict):
    broken = with_port("ops.sin", port)
    assert check(OPERATORS["ops.sin"], probe, "value").verdict == "exact enough"
    assert check(broken, probe, "value").verdict == verdict
    if probe != "ordinary":
        assert check(broken, "ordinary", "value").verdict == "exact enough"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_wrong_gradient_under_a_right_value_is_found_however_small(dtype):
    halved = with_port("ops.mean", lambda x: ((x + ops.stop_gradient(x)) / 2).mean(-1))
    found = faults(halved, dtype)
    assert found["ordinary", "gradient"] == "wrong"
    assert {aspect for _, aspect in found} == {"gradient"}


def test_bfloat16_is_judged_by_its_own_rounding():
    def through_float32(factor):
        return with_port("ops.sin", lambda x: (ops.sin(x.float()) * factor).astype(x.dtype))

    right = check(through_float32(1), "ordinary", "value", "bfloat16")
    assert right.verdict == "exact enough"
    assert 1e-3 < right.error == pytest.approx(right.torch_error)
    assert check(through_float32(1.1), "ordinary", "value", "bfloat16").verdict == "inexact"


def test_only_a_way_round_that_works_is_offered():
    def way_round(*remedies):
        return check(with_port("ops.sin", ops.cos, *remedies), "ordinary", "value").way_round

    useless = Remedy("useless", ops.neg)
    assert way_round(useless) == ""
    assert way_round(useless, Remedy("right", ops.sin)) == "right"


@on_record
@pytest.mark.parametrize("earlier", [1, 4], ids=["poisoned", "warmed-up"])
def test_the_softmax_backward_fault_is_found_whatever_ran_and_left_to_nobody(earlier):
    gradient = ms.grad(lambda x: ops.softmax(x, -1).sum())
    for probe, verdict in (("ordinary", "exact enough"), ("after-length-1", "wrong")):
        gradient(ops.ones((1, 2, earlier, earlier)))
        assert check(OPERATORS["ops.softmax"], probe, "gradient", mend=False).verdict == verdict
    assert abs(gradient(ops.ones((1, 2, 4, 4))).asnumpy()).max() < 1e-6


@on_record
@pytest.mark.parametrize(
    ("name", "probe", "verdict", "words"),
    [
        ("ops.softmax", "masked-row", "wrong", "gives 0 for nan"),
        ("Tensor.add_", "ordinary", "wrong", "leaves the tensor as it was"),
        ("ops.tanh", "ordinary", "inexact", "gives -1.0000"),
    ],
)
def test_real_faults_are_found_and_a_repaired_kernel_is_cleared(name, probe, verdict, words):
    operator = OPERATORS[name]
    finding = check(operator, probe, "value")
    assert (finding.verdict, words in finding.detail) == (verdict, True), finding
    assert finding.way_round == operator.remedies[0].text
    repaired = with_port(name, operator.remedies[name == "ops.softmax"].port)
    assert check(repaired, probe, "value").verdict == "exact enough"


@on_record
def test_a_masked_row_is_seen_to_damage_the_other_rows():
    assert check(OPERATORS["ops.softmax"], "masked-row", "value").error > 0.1


def test_the_written_out_adam_step_is_torch_s():
    weight, gradient = torch.nn.Parameter(torch.randn(5)), torch.randn(5)
    expected = OPERATORS["mint.optim.Adam"].reference(weight.detach(), gradient)
    weight.grad = gradient
    torch.optim.Adam([weight], lr=1.0).step()
    torch.testing.assert_close(weight.detach(), expected)


def test_every_default_is_measured_and_every_difference_has_a_way_round():
    readings = {(r.name, r.what): r for r in map(defaults.read, catalogue.DEFAULTS)}
    assert all(r.mindspore and bool(r.way_round) == r.differs for r in readings.values())
    assert readings["nn.GELU", "form"].torch == "erf"
    assert float(readings["nn.LayerNorm", "epsilon"].torch) == torch.nn.LayerNorm(1).eps
    assert float(readings["nn.LayerNorm", "epsilon"].mindspore) == nn.LayerNorm((1,)).epsilon
    assert float(readings["nn.LeakyReLU", "slope"].mindspore) == nn.LeakyReLU().alpha


@pytest.mark.parametrize(("epsilon", "words"), [(3e-4, "1e-05  3e-04"), (1e-5, "As in torch")])
def test_a_changed_default_changes_the_report(monkeypatch, capsys, epsilon, words):
    real = nn.LayerNorm
    monkeypatch.setattr(
        nn, "LayerNorm", lambda shape, epsilon=epsilon: real(shape, epsilon=epsilon)
    )
    assert main(["doctor", "nn.layernorm"]) == 0
    assert words in capsys.readouterr().out


def test_the_record_names_real_checks_and_claims_nothing_elsewhere():
    checks = {(name, *each) for name, operator in OPERATORS.items() for each in operator.checks()}
    recorded = replace(HERE, mindspore="2.10.0")
    for dtype in ("float32", "float16", "bfloat16"):
        assert set() < known.known_on(replace(recorded, dtype=dtype)).keys() <= checks
    assert not known.known_on(replace(recorded, mindspore="2.11.0"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_card_s_record_has_only_faults_that_the_cpu_shows_too(dtype):
    cpu = replace(HERE, mindspore="2.10.0", dtype=dtype)
    ascend, gpu = (known.known_on(replace(cpu, device=name)) for name in ("ascend:1", "gpu"))
    assert set() < ascend.items() | gpu.items() < known.known_on(cpu).items()
    lost = "Tensor.add_", "ordinary", "value"
    assert lost in gpu and lost not in ascend


@on_record
def test_the_command_prints_and_saves_what_it_measured(tmp_path, capsys):
    path = tmp_path / "new" / "doctor.json"
    assert main(["doctor", "tanh", "GELU", "--json", str(path)]) == 0
    printed, document = capsys.readouterr().out, json.loads(path.read_text())
    assert (document["format"], document["version"], document["passed"]) == (
        "parity-doctor",
        1,
        True,
    )
    kernels = {kernel["name"]: kernel for kernel in document["kernels"]}
    assert {name: kernel["verdict"] for name, kernel in kernels.items()} == {
        "ops.gelu": "exact enough",
        "nn.GELU": "exact enough",
        "mint.gelu": "no kernel",
        "ops.tanh": "inexact",
    }
    first = kernels["ops.tanh"]["checks"][0]
    assert f"{first['error']:.1e}  {first['torch_error']:.1e}" in printed
    assert "Way round: 2 * ops.sigmoid(2 * x) - 1" in printed
    assert [each["name"] for each in document["defaults"] if each["differs"]] == ["nn.GELU"]


@on_record
@pytest.mark.parametrize(
    ("name", "port", "code", "words"),
    [
        ("ops.sin", ops.cos, 1, "NEW: wrong value and gradient on ordinary input"),
        ("ops.tanh", ops.erf, 1, "NEW faults, not on record for this version and device: ops.tanh"),
        ("ops.tanh", lambda x: ops.tanh(x.double()).float(), 0, "that were not found: ops.tanh"),
    ],
)
def test_new_worse_and_fixed_faults(monkeypatch, capsys, name, port, code, words):
    monkeypatch.setattr(catalogue, "OPERATORS", [with_port(name, port)])
    assert main(["doctor", name]) == code
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (
            ["ops.matmul", "ops.sum", "--dtype=bf16"],
            0,
            "no bfloat16 kernel on cpu for\n  ops.matmul",
        ),
        (["sofmax"], 2, "Did you mean 'softmax'"),
        (["--dtype=int8"], 2, "is not a dtype"),
        (["--device=ascend:99"], 2, "cannot run on ascend:99"),
        (["ops.bmm", "--json", f"{__file__}/doctor.json"], 2, "Cannot write the doctor's findings"),
    ],
)
def test_the_command_s_exit_codes(capsys, arguments, code, words):
    assert main(["doctor", *arguments]) == code
    assert words in "".join(capsys.readouterr())


def test_an_ordinary_error_is_no_missing_kernel():
    assert lacking_kernel(RuntimeError("The kernel Var unregistered.")) == "Var"
    assert (
        check(with_port("ops.sin", lambda x: x @ x), "nan", "value", "float16").verdict == "wrong"
    )


PATCHED = """
from mindspore import ops
real = ops.tanh
ops.tanh, ops.exp, ops.sin = lambda x: real(x.double()).float(), ops.abs, ops.cos
"""


@on_record
def test_the_suite_fails_on_a_fixed_a_worse_and_a_new_fault(tmp_path):
    (tmp_path / "patched.py").write_text(PATCHED)
    (tmp_path / "pytest.ini").write_text("[pytest]\nparity_ports = bert\n")
    chosen = [
        "tanh-ordinary",
        "exp-huge",
        "ops.sin-ordinary",
        "relu-nan",
        "mint.gelu-nan",
        "ops.cos-nan",
    ]
    options = ["-v", "-rs", "-p", "patched", "-k", f"test_value and ({' or '.join(chosen)})"]
    command = [sys.executable, "-m", "pytest", "--pyargs", "parity.suites.test_operators", *options]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    for words in (
        "[ops.tanh-ordinary] FAILED",
        "[XPASS(strict)] inexact in MindSpore",
        "[ops.exp-huge] FAILED",
        "[ops.sin-ordinary] FAILED",
        "[ops.relu-nan] XFAIL",
        "[ops.cos-nan] PASSED",
        "mint.gelu: on cpu, MindSpore has no float32 kernel for GeluExt.",
    ):
        assert words in printed, printed

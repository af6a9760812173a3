"""Differences between weights: in the library, the command and the two suites."""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn
from safetensors.torch import save_file

import parity
from parity.cli import main
from parity.conversion import backward, writing
from parity.frameworks.mindspore_side import uninitialised

SUITE = Path(parity.__file__).parent / "suites" / "test_weights.py"
RULES = {"1.gamma": "1.weight", "1.beta": "1.bias"}


def pair():
    reference = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    port = nn.SequentialCell(nn.Dense(4, 4), nn.LayerNorm((4,)))
    for name in ("weight", "bias"):
        getattr(port[0], name).set_data(ms.Tensor(getattr(reference[0], name).detach().numpy()))
    return reference, port


def found(differences):
    return {(difference.kind, difference.name) for difference in differences.differences}


def test_each_kind_of_difference_between_two_models():
    reference, port = pair()
    assert str(parity.compare_weights(reference, port, RULES)).endswith("4 weights are equal")
    port[0].weight.set_data(ms.Tensor(port[0].weight.asnumpy().T.copy()))
    port[0].bias.set_dtype(ms.float16)
    port[1].beta = ms.Parameter(ms.ops.zeros((1, 4)))
    differences = parity.compare_weights(reference, port, {"1.beta": "1.bias"})
    assert found(differences) == {
        ("missing", "1.gamma"),
        ("unused", "1.weight"),
        ("shape", "1.beta"),
        ("dtype", "0.bias"),
        ("values", "0.weight"),
    }
    assert "12 of 16 differ" in str(differences) and "holds the transpose" in str(differences)
    excuse = parity.Excuses(weights=["1.*", "0.weight"])
    differences = parity.compare_weights(reference, port, {"1.beta": "1.bias"}, excuse=excuse)
    assert {kind for kind, _ in found(differences)} == {"shape", "dtype", "values"}


def test_one_bit_or_one_nan_is_found_and_placed():
    reference, port = pair()
    with torch.no_grad():
        reference[1].weight[2] = np.nextafter(np.float32(1), np.float32(2)).item()
        reference[1].bias[3] = torch.nan
    first, second = parity.compare_weights(reference, port, RULES).differences
    assert "[2] is 1 and should be 1.0000001" in first.detail
    assert "[3] is 0 and should be nan" in second.detail


def test_a_port_that_was_never_loaded():
    with uninitialised():
        port = nn.Dense(4, 4)
    differences = parity.compare_weights(torch.nn.Linear(4, 4), port)
    assert differences.names("missing") == ["weight", "bias"]


def test_the_command_on_two_checkpoints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = [f"h.{n}.{leaf}" for n in range(5) for leaf in "wb"]
    save_file({name: torch.randn(2, 3) for name in names}, "ref.safetensors")
    parity.WeightMapping.of({"{n}.k": "h.{n}.w | transpose", "{n}.b": "h.{n}.b"}).save("m.toml")
    parity.convert("ref.safetensors", "half.ckpt", mapping="m.toml", dtype="bfloat16")
    assert main(["weights", "ref.safetensors", "half.ckpt", "--dtype", "bfloat16"]) == 0
    assert main(["weights", "ref.safetensors", "half.ckpt"]) == 1
    assert "differences: 10 dtype\n" in capsys.readouterr().out
    assert main(["weights", "half.ckpt", "ref.safetensors"]) == 2
    parity.convert("ref.safetensors", "a.ckpt", mapping="m.toml")
    held = {name: weight.asnumpy() for name, weight in ms.load_checkpoint("a.ckpt").items()}
    held.update({"0.k": held["0.k"].T, "1.k": -held["1.k"], "extra": held.pop("2.b")})
    held["3.b"] = held["3.b"].astype(np.float64)
    ms.save_checkpoint(
        [{"name": k, "data": ms.Tensor(v.copy())} for k, v in held.items()], "b.ckpt"
    )
    assert main(["weights", "ref.safetensors", "b.ckpt", "--mapping", "m.toml"]) == 1
    rows = [" ".join(line.split()[:2]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == ["missing 2.b", "unused extra", "shape 0.k", "dtype 3.b", "values 1.k"]


PORTS = """
import mindspore as ms, numpy as np, parity, torch
from mindspore import nn

class Headed(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, 6))
        self.spare = torch.nn.Parameter(torch.randn(3))

class Halved(nn.Dense):
    def construct(self, x):
        return super().construct(x / 2)

class Wide(nn.Dense):
    def __init__(self):
        super().__init__(8, 6, dtype=ms.float64)

    def construct(self, x):
        return super().construct(x.double()).float()

def declare(name, reference=lambda: torch.nn.Linear(8, 6), port=lambda: nn.Dense(8, 6), **more):
    inputs = (np.random.default_rng(0).normal(size=(4, 8)).astype("float32"),)
    return parity.Port(name, reference=reference, port=port, inputs=inputs, **more)

def ones():
    layer = torch.nn.Linear(8, 6)
    layer.load_state_dict({"weight": torch.ones(6, 8), "bias": torch.ones(6)})
    return layer

def doubled(state):
    return {**state, "weight": 2 * state["weight"]}

ANY = parity.Excuses(weights=["*"])
GOOD = declare("good")
HEADED = declare("headed", Headed)
EXCUSED = declare("excused", Headed, excuse=parity.Excuses(weights=["spare"]))
RENAMES = declare("renames", weights=lambda state: state)
CALCULATES = declare("calculates", port=lambda: Halved(8, 6), weights=doubled, excuse=ANY)
MISCALCULATES = declare("miscalculates", weights=doubled)
WIDE = declare("wide", port=Wide)
WEIGHTLESS = declare("weightless", torch.nn.ReLU, nn.ReLU)
BUILT = declare("built", port=lambda: nn.Dense(8, 6, "ones", "ones"), reference=ones, weights=None)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "weighed.py").write_text(PORTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nparity_ports = weighed.py\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("weighed", None)


def run_suites(*options):
    """Each port's outcome in the weights suite and in the round trip."""
    outcomes = {}

    class Listener:
        def pytest_runtest_logreport(self, report):
            if report.when == "call":
                outcomes.setdefault(report.nodeid.rpartition("[")[2][:-1], []).append(
                    report.outcome
                )

    pytest.main([str(SUITE), "-c", "pytest.ini", "-p", "no:cacheprovider", *options], [Listener()])
    return {name: " ".join(both) for name, both in outcomes.items()}


def test_the_suites_fail_real_differences_and_skip_those_by_design(project):
    assert run_suites() == {
        "good": "passed passed",
        "headed": "failed passed",
        "excused": "passed passed",
        "renames": "passed passed",
        "calculates": "skipped skipped",
        "miscalculates": "failed skipped",
        "wide": "skipped passed",
        "weightless": "passed skipped",
        "built": "passed passed",
    }
    assert Path("reports/index.html").exists()


def lossy(convert):
    def changed(*arguments):
        return {n: t.to("float16", n).to("float32", n) for n, t in convert(*arguments).items()}

    return changed


def test_the_round_trip_fails_if_the_way_back_loses_bits(project, monkeypatch, capsys):
    monkeypatch.setattr(backward, "restored", lossy(backward.restored))
    assert run_suites("--parity-port=good") == {"good": "passed failed"}
    assert "weight, bias are not the same bits" in capsys.readouterr().out


def test_the_round_trip_fails_if_mindspore_loads_other_values(project, monkeypatch, capsys):
    encode, damage = writing.ckpt_format.encode, lossy(dict)
    monkeypatch.setattr(writing.ckpt_format, "encode", lambda t, remark: encode(damage(t), remark))
    assert run_suites("--parity-port=good") == {"good": "passed failed"}
    assert "Loaded from the .ckpt file, weight, bias are not" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["gpt2"], 0, "PASSED gpt2: 36 weights are equal"),
        (["weighed.py:GOOD", "weighed.py:HEADED"], 1, "unused   spare"),
        (["weighed.py:MISCALCULATES"], 1, "48 of 48 differ"),
        (["weighed.py:WIDE", "--dtype", "float64"], 0, "PASSED wide"),
        (["weighed.py:GOOD", "--mapping", "m.toml"], 2, "goes with two checkpoints"),
        (["a.ckpt"], 2, "give the reference's and then"),
    ],
)
def test_the_command_on_declared_ports(project, capsys, arguments, code, words):
    assert main(["weights", *arguments]) == code
    assert words in "".join(capsys.readouterr())


def test_a_weights_function_that_calculates_is_not_converted_without_it(project, capsys):
    save_file(torch.nn.Linear(8, 6).state_dict(), "ref.safetensors")
    assert main(["convert", "ref.safetensors", "a.ckpt", "--port", "weighed.py:CALCULATES"]) == 2
    assert "weights function" in capsys.readouterr().err
    assert main(["convert", "ref.safetensors", "a.ckpt", "--port", "weighed.py:RENAMES"]) == 0

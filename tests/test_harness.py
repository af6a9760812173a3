"""Declared ports, through the library, pytest and the command line."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from mindspore import nn

import parity
from parity.cli import main
from parity.harness.cases import Case, Settings
from parity.harness.mappings import mapping_for
from parity.report.storage import load_run
from parity_models import bert, gpt2
from tests.zoo import culprits

CHECKOUT = Path(__file__).parents[1]
ON_CPU = Settings.parse("cpu", "cpu", [])

USER_PORTS = """
import numpy as np, parity, torch
from mindspore import nn

def declare(name, activation):
    return parity.Port(
        name,
        reference=lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()),
        port=lambda: nn.SequentialCell(nn.Dense(8, 8), activation()),
        inputs=(np.random.default_rng(0).normal(size=(4, 8)),),
    )

GOOD = declare("good", lambda: nn.GELU(approximate=False))
BAD = declare("bad", nn.GELU)
BROKEN = declare("broken", lambda: 1 / 0)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USER_PORTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("port", [bert.PORT, gpt2.PORT], ids=lambda port: port.name)
def test_smoke_weights_are_seeded_and_no_norm_is_1_and_no_bias_0(port):
    first, second = (Case(port).build()[0].state_dict() for _ in range(2))
    for name, weight in first.items():
        assert not np.isin(weight.numpy(), [0, 1]).any(), name
        assert weight.equal(second[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("port", "approximate"),
    [(bert.PORT, True), pytest.param(gpt2.PORT, False, marks=pytest.mark.nightly)],
    ids=["bert", "gpt2"],
)
def test_pretrained_checkpoints_pass_and_one_wrong_gelu_is_the_only_culprit(port, approximate):
    reference, cell, inputs = Case(port, pretrained=True).build()
    assert not inputs["attention_mask"].all()
    result = parity.assert_parity(reference, cell, inputs, limits=port.limits)
    assert not [layer for layer in result.unpaired if layer.type != "Dropout"]
    cell.blocks[5].feed_forward.act = nn.GELU(approximate)
    result = parity.compare(reference, cell, inputs, limits=port.limits)
    assert culprits(result) == ["blocks.5.feed_forward.act"]


def by_hand(state):
    """A weights function for the BERT port."""
    cell = Case(bert.PORT).build_port()
    sources = mapping_for(bert.PORT, bert.PORT.config).for_port(dict(cell.parameters_and_names()))
    return {name: source.make(state.__getitem__) for name, source in sources.items()}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weights": dict}, parity.CheckpointError, "is not a parameter of the port"),
        (
            {"weights": lambda state: {k: v for k, v in by_hand(state).items() if "beta" not in k}},
            parity.CheckpointError,
            "embeddings.norm.beta gets no value",
        ),
        (
            {"weights": lambda state: {k: v.T for k, v in by_hand(state).items()}},
            parity.CheckpointError,
            r"has shape \(500, 128\) and its value has \(128, 500\)",
        ),
        ({"weights": lambda state: state["nothing"]}, parity.ModelError, "weights function raised"),
        ({"weights": 3}, parity.UsageError, "Leave it out to have the mapping found"),
        ({"weights": {"pooler.dense.bias": "pooler.bias"}}, parity.CheckpointError, "Did you mean"),
        ({"weights": lambda state: None}, parity.UsageError, "returned None"),
        ({"port": lambda config: 1 / 0}, parity.ModelError, r"came from .*test_harness.py:\d"),
        ({"port": lambda config: None}, parity.UsageError, "must be an instance of mindspore"),
        ({"port": nn.Tanh()}, parity.UsageError, "Leave out the call"),
    ],
)
def test_a_wrong_declaration_says_what_is_wrong(change, error, words):
    with pytest.raises(error, match=words):
        Case(replace(bert.PORT, **change)).compare(ON_CPU)


@pytest.mark.parametrize("name", ["", "absent"], ids=["empty", "absent"])
def test_an_unreachable_checkpoint(tmp_path, name):
    case = Case(replace(bert.PORT, pretrained=tmp_path / name), pretrained=True)
    with pytest.raises(
        parity.CheckpointError, match=r"(?s)reference of 'bert' cannot load.*folder"
    ):
        case.compare(ON_CPU)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["bert"], 0, "PASSED bert"),
        (["mine.py:GOOD", "--device", "CPU"], 0, "PASSED good"),
        (["mine:good"], 0, "PASSED good"),
        (["mine.py:BAD"], 1, "FAILED bad: 1 culprit"),
        (["mine.py"], 2, "building the port raised ZeroDivisionError"),
        (["mine.py:NONE"], 2, "It has: GOOD, BAD, BROKEN"),
        (["yours.py:GOOD"], 2, "There is no file"),
        (["Bert"], 2, "Did you mean 'bert'"),
        (["mine.py:GOOD", "--pretrained"], 2, "No checkpoint is declared for good"),
        (["bert", "--device=ascend:99"], 2, "cannot run on ascend:99"),
        (["bert", "--reference-device=gpu:99"], 2, "reference cannot run on gpu:99"),
        (["mine.py:GOOD", "--reports=mine.py"], 2, "Cannot write the results"),
    ],
)
def test_the_command_s_exit_codes(project, capsys, arguments, code, words):
    assert main(["check", *arguments]) == code
    assert words in "".join(capsys.readouterr())


def test_the_command_takes_limits_shows_progress_and_writes_results(project, capsys):
    (project / "limits.toml").write_text('[[limit]]\ntype = "GELU"\nown = 1e-2\naccumulated = 1e-2')
    assert main(["check", "mine.py:BAD", "--limits", "limits.toml"]) == 0
    assert "bad: running the port isolated" in capsys.readouterr().err
    assert [result.name for result in parity.load_results("reports/results.json")] == ["bad"]


def run_pytest(*arguments, cwd):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


DYING = """
import os, mine
from mindspore import nn

def activation():
    if "test_layers_agree" in os.environ["PYTEST_CURRENT_TEST"]:
        os._exit(139)
    return nn.GELU(approximate=False)

DYING = mine.declare("dying", activation)
"""


def test_a_user_s_ports_under_xdist_and_junit_with_a_worker_that_dies(project):
    (project / "dying.py").write_text(DYING)
    (project / "pytest.ini").write_text("[pytest]\nparity_ports = mine.py dying.py\n")
    options = ["-n2", "--junitxml=junit.xml", "-k", "layers_agree or weights or fuzz or operators"]
    code, printed = run_pytest("--pyargs", "parity", *options, cwd=project)
    assert code == 1, printed
    assert "test_operators" not in (project / "junit.xml").read_text()
    rows = printed.split("= parity =")[1].splitlines()[2:8]
    assert [row.split()[:2] for row in rows] == [
        ["broken", "NOT"],
        ["broken-fuzz", "NOT"],
        ["dying", "NOT"],
        ["bad", "DIVERGES"],
        ["bad-fuzz", "DIVERGES"],
        ["good", "agrees"],
    ]
    document = json.loads((project / "reports" / "results.json").read_text())
    assert [result["passed"] for result in document["results"]] == [False, False, True]
    run = load_run(project / "reports" / "results.json")
    assert [(check.subject, check.suite, check.status) for check in run.checks] == [
        (name, suite, status)
        for name, *statuses in (
            ("bad", "failed", "failed", "passed"),
            ("broken", "failed", "failed", "failed"),
            ("dying", "crashed", "passed", "passed"),
            ("good", "passed", "passed", "passed"),
        )
        for suite, status in zip(("forward", "fuzz", "weights"), statuses, strict=True)
    ]
    assert run.checks[6].command == "parity check dying.py:DYING"
    assert {(each.subject, each.suite) for each in run.sections} == {
        (name, suite) for name in ("bad", "dying", "good") for suite in ("fuzz", "weights")
    }
    page = (project / "reports" / "index.html").read_text("utf-8")
    assert "6 of 12 checks failed, 1 by a crash" in page and "approximate=False" in page
    assert "PASSED good: " in printed.split("= parity fuzz =")[1]
    junit = ElementTree.parse(project / "junit.xml")
    failures = [failure.text for kind in ("failure", "error") for failure in junit.iter(kind)]
    assert len(failures) == 7  # two for bad, the crash, and one in each test for broken
    assert any("FAILED bad: 1 culprit" in text for text in failures)


def test_a_port_that_cannot_be_collected_replaces_the_last_report(project):
    options = ["--pyargs", "parity.suites.test_forward", "--parity-port=absent.py"]
    assert pytest.main([*options, "-p", "no:cacheprovider", f"--rootdir={project}"]) != 0
    (check,) = load_run("reports/results.json").checks
    assert (check.suite, check.status) == ("forward", "failed")
    assert "There is no file" in (project / "reports" / "index.html").read_text("utf-8")


def test_the_operators_tests_are_one_check_with_a_table(project):
    options = ["--pyargs", "parity.suites.test_operators", "-k", "ops.bmm or ops.sin"]
    assert pytest.main([*options, "-p", "no:cacheprovider", f"--rootdir={project}"]) == 0
    run = load_run("reports/results.json")
    assert [(c.suite, c.status, c.command) for c in run.checks] == [
        ("operators", "passed", "pytest --pyargs parity.suites.test_operators")
    ]
    assert [row[0] for row in run.sections[0].blocks[-1].rows] == ["ops.bmm", "ops.sin"]


SMALL_SWEEP = "kernel=torch-eager length=8,16 phase=prefill pattern=causal pass=forward batch=1"


@pytest.mark.parametrize(
    ("command", "code", "suite", "words"),
    [
        ("check mine.py:GOOD mine.py:BAD --dtype=fp32", 1, "forward", "nn.GELU(approximate=False)"),
        ("check config.json", 0, "config", "<td>hidden_size</td>"),
        ("fuzz mine.py:BAD", 1, "fuzz", "Counterexamples"),
        ("doctor nn.LayerNorm", 0, "operators", "pass epsilon=1e-05"),
        (f"attention {SMALL_SWEEP} --sweep --seconds=0", 0, "attention", '"x":[8,16]'),
    ],
    ids=["check", "config", "fuzz", "doctor", "attention"],
)
def test_each_command_writes_a_report_whose_commands_work(project, command, code, suite, words):
    bert.PORT.config.to_json_file("config.json")
    assert main(command.split()) == code
    run = load_run("reports/results.json")
    assert suite in [each.suite for each in (*run.checks, *run.sections)]
    assert run.passed == (code == 0)
    assert words in (project / "reports" / "index.html").read_text("utf-8")
    for check in (check for check in run.checks if check.status == "failed"):
        assert main(shlex.split(check.command)[1:]) == 1
        assert [again.subject for again in load_run("reports/results.json").checks] == ["bad"]


def test_this_checkout_s_short_spellings_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    options = ["--port", "gpt2", "--device=Cpu", "--fuzz=off", f"--reports={tmp_path}"]
    code, printed = run_pytest("parity/", *options, cwd=CHECKOUT)
    assert code == 0, printed
    names = [result.name for result in parity.load_results(tmp_path / "results.json")]
    assert names == ["gpt2", "gpt2-gradients"]
    assert "test_operators" not in printed


@pytest.mark.parametrize("workers", ["0", "2"])
def test_an_absent_device_stops_pytest_with_one_message(workers):
    code, printed = run_pytest("parity/", "--device=Ascend:99", "-n", workers, cwd=CHECKOUT)
    assert code == pytest.ExitCode.USAGE_ERROR
    (line,) = printed.strip().splitlines()
    assert "The port cannot run on ascend:99" in line


def test_the_plugin_does_nothing_in_an_unrelated_project(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "test_other.py").write_text("""
import sys
def test_light():
    assert "parity.plugin" in sys.modules
    assert not {"torch", "mindspore", "numpy", "transformers"} & set(sys.modules)
""")
    others = ["-p", "no:hypothesispytest", "-p", "no:huggingface_hub"]
    code, printed = run_pytest("-q", "--device=tpu", *others, cwd=tmp_path)
    assert code == 0, printed
    assert "parity" not in printed
    assert not (tmp_path / "reports").exists()


DECODERS = """
import parity
from tests.zoo import caching

def declared(name, kind, **fields):
    reference, port, inputs = caching.build(kind, **fields.pop("faults", {}))
    models = {"reference": lambda: reference, "port": lambda: port}
    return parity.Port(name, **models, inputs=inputs, weights=None, **fields)

GOOD = declared("good", caching.Uncached)
BAD = declared("bad", caching.Tuples, faults={"prepended": [1]})
OFF = declared("off", caching.Unmade, decoder=False)
"""


def test_a_user_s_decoders_get_the_generation_suite(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    (tmp_path / "decoders.py").write_text(DECODERS)
    options = ["--parity-port", "decoders.py", "-k", "generation"]
    code, printed = run_pytest("--pyargs", "parity", *options, cwd=tmp_path)
    assert (code, "1 failed, 1 passed" in printed) == (1, True), printed
    assert "good-generation: no cache was tested" in printed

    assert main(["check", "decoders.py"]) == 1
    verdicts = {r.name: r.passed for r in parity.load_results("reports/results.json")}
    assert verdicts == dict.fromkeys(["good", "good-generation", "bad", "off"], True) | {
        "bad-generation": False
    }


def test_the_mode_option(project, capsys):
    assert main(["check", "mine.py:good", "--mode=Graph"]) == 0
    assert "float32, graph;" in capsys.readouterr().out
    code, printed = run_pytest("parity/", "--mode=fast", cwd=CHECKOUT)
    assert (code, "'fast' is not a mode" in printed) == (pytest.ExitCode.USAGE_ERROR, True)

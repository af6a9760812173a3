"""pytest and the command as processes: what they print and leave, and how they end."""

import gc
import os
import subprocess
import sys

import pytest

from parity import process
from parity.cli import main
from parity.report.storage import load_run

PORTS = """
import os, signal, sys, numpy as np, parity, torch, transformers
from mindspore import nn

def declare(name, activation):
    return parity.Port(
        name,
        reference=lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()),
        port=lambda: nn.SequentialCell(nn.Dense(8, 8), activation()),
        inputs=(np.random.default_rng(0).normal(size=(4, 8)),),
    )

def chatty():
    import torch._dynamo
    transformers.logging.get_logger("transformers.models").warning("A remark.")
    transformers.logging.get_logger("transformers.models").error("A real error.")
    os.kept = [nn.Dense(2, 2) for _ in range(3)]  # they outlive MindSpore's modules
    return nn.SequentialCell(nn.Dropout(0.9), nn.GELU())  # MindSpore warns of keep_prob

BAD = declare("bad", nn.GELU)
CHATTY = declare("chatty", chatty)
KILLED = declare("killed", lambda: os.kill(os.getpid(), signal.SIGKILL))
STOPPED = declare("stopped", lambda: signal.default_int_handler(signal.SIGINT, None))
"""
PYTEST = ["-m", "pytest", "--pyargs", "parity", "-p", "no:cacheprovider"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "ports.py").write_text(PORTS)
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("ports", None)


def python(project, *arguments):
    """Its exit code and output. It must leave nothing but its reports."""
    own = ("GLOG_v", "TRANSFORMERS_VERBOSITY", "TORCHINDUCTOR_CACHE_DIR")
    variables = {name: value for name, value in os.environ.items() if name not in own}
    variables |= {"TMPDIR": str(project / "tmp"), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True
    )
    assert {path.name for path in project.iterdir()} - {"reports"} == {"ports.py", "tmp"}
    assert done.returncode < 0 or not any((project / "tmp").iterdir())
    return done.returncode, done.stdout, done.stderr


def test_a_command_prints_the_frameworks_errors_and_none_of_their_chatter(project):
    code, _, said = python(project, "-m", "parity", "check", "ports.py:CHATTY", "--mode=graph")
    assert code == 1
    (line,) = (line for line in said.splitlines() if "s] chatty: " not in line)
    assert line.endswith("A real error.")


def test_pytest_that_is_killed_leaves_a_report_of_what_had_finished(project):
    ports = ["--parity-port=ports.py:BAD", "--parity-port=ports.py:KILLED"]
    code, _, said = python(project, *PYTEST, *ports)
    assert code == -9 and "pytest has died" in said
    run = load_run("reports/results.json")
    assert [(check.subject, check.status, check.command) for check in run.checks] == [
        ("bad", "failed", "parity check ports.py:BAD"),
        ("killed", "crashed", "parity check ports.py:KILLED"),
    ]
    assert "approximate=False" in (project / "reports" / "index.html").read_text("utf-8")


@pytest.mark.nightly
def test_a_command_that_is_killed_leaves_a_report_of_what_had_finished(project):
    code, _, said = python(project, "-m", "parity", "check", "ports.py:BAD", "ports.py:KILLED")
    assert code == -9 and "The command has died" in said
    run = load_run("reports/results.json")
    assert [(check.subject, check.status, check.command) for check in run.checks] == [
        ("bad", "failed", "parity check ports.py:BAD"),
        ("killed", "crashed", "parity check ports.py:KILLED"),
    ]
    assert "approximate=False" in (project / "reports" / "index.html").read_text("utf-8")


def test_pytest_says_once_that_torch_is_absent(project):
    blocked = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    code, printed, _ = python(project, "-c", blocked, *PYTEST[2:], "-rN")
    assert code == pytest.ExitCode.INTERRUPTED
    assert printed.count("torch is not installed") == 1 and " 1 error in " in printed


def test_a_wrong_name_is_told_before_any_framework_is_imported(project):
    script = """
import sys
from parity.cli import main
assert main(["check", "Bert"]) == main(["fuzz", "absent.py:PORT"]) == 2
assert not {"torch", "mindspore", "transformers"} & set(sys.modules)
"""
    code, _, said = python(project, "-c", script)
    assert code == 0, said
    assert "Did you mean 'bert'" in said and "There is no file" in said


@pytest.mark.parametrize("command", ["check", "fuzz"])
def test_an_interrupted_command_keeps_what_had_finished(project, capsys, command):
    assert main([command, "ports.py:BAD", "--device=cpu", "ports.py:STOPPED"]) == 130
    assert "Traceback" not in capsys.readouterr().err
    run = load_run("reports/results.json")
    assert [check.subject for check in run.checks] == ["bad"]
    assert "cut short" in run.not_run[0].message


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "compare ports layer by layer"),
        (["chek", "bert"], "Did you mean 'check'"),
        (["check", "bert", "--parity-mode=graph"], "Did you mean '--mode'"),
        (["fuzz", "bert", "--dtype", "float16"], "parity fuzz: error: It does not take --dtype"),
    ],
)
def test_a_wrong_command_line(capsys, words, told):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert told in capsys.readouterr().err


def test_the_user_s_own_verbosity_stands_and_the_process_is_left_as_it_was(monkeypatch):
    monkeypatch.setenv("GLOG_v", "1")
    monkeypatch.delenv("TRANSFORMERS_VERBOSITY", raising=False)
    before = dict(os.environ), list(gc.callbacks)
    with process.dedicated():
        assert [os.environ[name] for name in ("GLOG_v", "TRANSFORMERS_VERBOSITY")] == ["1", "error"]
    assert (dict(os.environ), gc.callbacks) == before


def test_the_report_goes_to_the_working_folder_though_the_port_lies_elsewhere(project):
    (work := project / "tmp" / "work").mkdir()
    command = [sys.executable, *PYTEST, "--parity-port", "../../ports.py", "-k", "bad and forward"]
    subprocess.run(command, cwd=work, capture_output=True)
    assert [path.parent for path in project.rglob("index.html")] == [work / "reports"]

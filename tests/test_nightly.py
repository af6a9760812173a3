"""The nightly run: choosing stages, spreading them, outliving their crashes, and the report."""

import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

import parity
from parity.cli import main
from parity.nightly import commands, launching, running
from parity.nightly.junit import junit
from parity.nightly.launching import Outcome, run_stage
from parity.nightly.records import Platform, Survey
from parity.nightly.stages import STAGES, TIMING, Plan, Stage
from parity.report.storage import load_run

BY_NAME = {stage.name: stage for stage in STAGES}
SURVEY = Survey(Platform("cpu", {}), 8, ["float32", "float16"], ["a"], False, True, 13, 9)
EXTRA = ["tests=pytest tests -m nightly"]

PORTS = """
import os
import signal

import numpy as np
import torch
from mindspore import nn

import parity


class Norm(nn.LayerNorm):
    def construct(self, x):
        return super().construct(x) * {gain}


def declare(name, port):
    return parity.Port(
        name,
        reference=lambda: torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.LayerNorm(64)),
        port=port,
        inputs=(np.random.default_rng(0).normal(size=(4, 8)).astype("f"),),
        fuzz=False,
    )


MINE = declare("mine", lambda: nn.SequentialCell(nn.Dense(8, 64), Norm((64,), epsilon=1e-5)))
"""
CRASHING = 'CRASHING = declare("crashing", lambda: os.kill(os.getpid(), signal.SIGKILL))\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name in ("PYTEST_XDIST_WORKER", "PARITY_WORKER"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "pytest.ini").write_text("[pytest]\nparity_ports = mine.py\naddopts = -x -n 3\n")
    return tmp_path


def listed(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def names(**plan):
    return [stage.name for stage in Plan(extras=EXTRA, **plan).chosen()]


def test_choosing_stages():
    assert names() == [*BY_NAME, "tests"]
    assert names(stages=["Fuzz, smoke", "tests"], skipped=["fuzz"]) == ["smoke", "tests"]
    assert names(ports=["bert"])[-2:] == ["fuzz", "training"]
    assert names(suites=["forward"])[-1] == "pretrained-graph"
    assert names(ports=["bert"], attention_terms=["length=8"])[-1] == "attention"
    assert TIMING not in Plan().chosen(ports_are_configured=True)
    assert Plan(attention_terms=["length=8"]).timed_cases() == ["length=8", "pattern=causal"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stage=smok", "Did you mean 'smoke'"),
        ("--suite=forwards", "Did you mean 'forward'"),
        ("--stage=fuzz --skip=fuzz", "Every selected stage is skipped"),
        ("--extra=../up=ls", "is no extra stage"),
        ("--extra=smoke=ls", "Two stages are named 'smoke'"),
        ("--host=-v", "is no host"),
        ("--device=tpu", "is not a device"),
        ("--passes=0", "--passes one from 1 up"),
        ("--baselines=pytest.ini", "is a file"),
        ("--reports=pytest.ini", "Cannot write to"),
    ],
)
def test_a_wrong_plan_is_refused_before_anything_runs(project, capsys, arguments, message):
    assert main(["nightly", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert listed() == ["pytest.ini"]


@pytest.mark.parametrize(
    ("plan", "stage", "gigabytes", "count"),
    [
        (Plan(), "smoke", 64, 8),
        (Plan(), "pretrained-graph", 23, 1),
        (Plan(), "pretrained-graph", 7, 1),
        (Plan(), "pretrained-graph", 40, 3),
        (Plan(device="ascend"), "smoke", 64, 1),
        (Plan(device="ascend:0,1,2,3"), "smoke", 64, 4),
        (Plan(workers=5), "pretrained-graph", 7, 5),
    ],
)
def test_workers_are_bounded_by_cards_cores_and_memory(plan, stage, gigabytes, count):
    assert commands.workers(plan, SURVEY, BY_NAME[stage], gigabytes * 10**9) == count


def test_timings_are_serial_on_this_host():
    plan = Plan(workers=4, hosts=["other.invalid"], attention_terms=["kernel=a,b"])
    line = " ".join(commands.stage_command(plan, SURVEY, TIMING, Path("out"), ["b"]))
    assert "--dist=no" in line and "--tx" not in line and "--px" not in line
    assert line.endswith(" kernel=b") and "kernel=a" not in line


CARDS = """
import os
import pytest
from parity.frameworks.devices import Device

def note(word):
    with open("cards", "a") as file:
        print(os.environ.get("THERE", "here"), Device.parse("ascend:4,6"), word, file=file)

note("starts")

@pytest.mark.parametrize("number", range(8))
def test(number, tmp_path):
    if number == 7:
        note("crashes")
        os._exit(1)
"""


def test_cards_on_two_hosts_and_a_worker_that_replaces_a_crashed_one(project, monkeypatch):
    """ssh is a script that runs the command on this machine."""
    ssh = project / "bin" / "ssh"
    ssh.parent.mkdir()
    ssh.write_text('#!/bin/sh\ncd / && THERE="$2" exec sh -c "$3"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ssh.parent}{os.pathsep}{os.environ['PATH']}")
    assert shutil.which("ssh") == str(ssh)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (project / "test_cards.py").write_text(CARDS)
    command = [sys.executable, "-m", "pytest", "-pxdist.plugin", "-pparity.nightly.plugin"]
    command += ["--maxfail=0", "--nightly-cases=device", "--nightly-ledger=out/tests.jsonl"]
    command += commands._spread(Plan(hosts=["other.invalid"]), 2)
    outcome = run_stage(Stage("smoke"), command, Path("out"), 3)
    counts = outcome.ledger.count("passed"), outcome.ledger.count("failed")
    assert (outcome.status, *counts) == ("failed", 7, 1), launching.tail(Path("out"))
    notes = [line.rsplit(" ", 1) for line in Path("cards").read_text().splitlines()]
    places = [f"{host} ascend:{card}" for host in ("here", "other.invalid") for card in (4, 6)]
    (crashed,) = (place for place, word in notes if word == "crashes")
    assert sorted(place for place, word in notes if word == "starts") == sorted([*places, crashed])


def test_a_stage_that_hangs_is_stopped_with_its_children(project, monkeypatch):
    monkeypatch.setattr(launching, "_GRACE", 0.1)
    script = "trap '' INT; sleep 600 & echo $! > pid; printf '<b>\\033[0m'; wait"
    outcome = run_stage(Stage("mine", "extra"), ["sh", "-c", script], Path("out"), 0.02)
    assert (outcome.status, outcome.remark) == ("crashed", "It was stopped after 0.02 minutes.")
    time.sleep(0.2)
    child = int(Path("pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert ElementTree.fromstring(junit([outcome], [])).find(".//error").text == "<b>\ufffd[0m"


def test_an_interrupted_run_writes_its_report(project, monkeypatch):
    monkeypatch.setattr(running, "_survey", lambda plan: SURVEY)
    stop = f"b=sh -c 'sleep 0.3; kill -TERM {os.getpid()}; exec sleep 600'"
    extras = ["--extra=a=true", f"--extra={stop}", "--extra=c=touch late"]
    monkeypatch.setattr(launching, "_GRACE", 0.1)
    assert main(["nightly", "--stage=a,b,c", *extras]) == 1
    rows = load_run("reports/results.json").sections[1].blocks[0].rows
    assert [row[1] for row in rows] == ["passed", "crashed", "skipped"]
    assert not Path("late").exists()


@pytest.mark.parametrize(
    ("ratios", "passes", "code"),
    [([3] * 3, 3, 0), ([6, 6, 3, 3, 3, 3], 6, 0), ([6] * 9, 9, 1)],
)
def test_a_kernel_that_seems_slower_is_timed_again(project, monkeypatch, ratios, passes, code):
    from parity.attention.cases import AttentionCase
    from parity.nightly.ledger import Entry, Ledger, Timed

    left, lines = [3, 3, 3, *ratios], []

    def timing(stage, command, folder, minutes):
        lines.append(" ".join(command))
        times = {"torch-sdpa": 1, "steady": 2, "mine": left.pop(0)}
        tests = [Entry(k, k, timed=Timed(k, AttentionCase(8), t, 0)) for k, t in times.items()]
        ledger = Ledger([replace(test, status="passed") for test in tests], finished=True)
        return Outcome(stage, "passed", ledger=ledger)

    monkeypatch.setattr(running, "_survey", lambda plan: SURVEY)
    monkeypatch.setattr(running, "run_stage", timing)
    run = ["nightly", "--stage=attention"]
    assert [main(run), main(["accept"]), main(run)] == [0, 0, code]
    assert ["kernel=mine" in line for line in lines[3:]] == [False] * 3 + [True] * (passes - 3)


def test_a_night_goes_on_after_crashes_into_one_report(project, capsys):
    Path("mine.py").write_text(PORTS.format(gain=1) + CRASHING)
    extras = ["--extra=dies=sh -c 'kill -KILL $$'", "--extra=last=python -c pass"]
    stages = "--stage=smoke,bfloat16,pretrained,dies,last"
    assert main(["nightly", stages, "--suite=forward", "-n", "1", *extras]) == 1
    assert "Stages: 1 of 3 passed, smoke failed, dies crashed." in capsys.readouterr().out
    run = load_run("reports/results.json")
    assert [(result.name, result.passed) for result in run.results] == [("mine", True)]
    suites = ElementTree.parse("reports/junit.xml").getroot()
    counts = [[s.get(key) for key in ("name", "tests", "skipped")] for s in suites]
    assert counts[:3] == [["smoke", "2", "0"], ["bfloat16", "1", "1"], ["pretrained", "1", "1"]]
    assert int(suites.get("failures")) + int(suites.get("errors")) == 2
    assert "dies" in Path("reports/summary.md").read_text()
    assert "signal 9" in Path("reports/index.html").read_text()
    assert main(["accept"]) == 0
    assert listed("fixtures/baselines") == ["mine"]
    assert listed() == ["fixtures", "mine.py", "pytest.ini", "reports"]


@pytest.mark.nightly
def test_regressions_over_several_nights(project, capsys):
    run = ["nightly", "--stage=smoke,float16,fuzz,training", "--workers=0"]
    second = 'SECOND = declare("second", MINE.port)\n'
    Path("mine.py").write_text(PORTS.format(gain=1) + second)
    assert [main(run), main(["accept"])] == [0, 0]
    capsys.readouterr()
    Path("mine.py").write_text(PORTS.format(gain=1 + 3e-6))
    assert main(run) == 1
    told = capsys.readouterr().out
    assert "Stages: 3 of 3 passed." in told
    assert "REGRESSION mine (smoke): In mine, the own error of 1 grew" in told
    assert "REGRESSION second (float16): No longer run:" in told
    assert "own error of 1 grew" in Path("reports/summary.md").read_text()
    assert [main(["accept"]), main([*run, "-k", "layers"])] == [0, 0]
    assert "2 of the last 3 runs on cpu passed" in Path("reports/index.html").read_text()


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("option", "message"),
    [("--port=nobody", "No port is named 'nobody'"), ("--device=gpu:98,99", "cannot run on gpu")],
)
def test_what_the_survey_refuses(project, option, message):
    Path("mine.py").write_text(PORTS.format(gain=1))
    name, value = option.removeprefix("--").split("=")
    plan = Plan(ports=[value]) if name == "port" else Plan(device=value)
    with pytest.raises(parity.UsageError, match=message):
        running.run_night(plan, lambda name, step: None)

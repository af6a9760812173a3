"""What takes a launch of its own, and what is refused before any."""

import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from mindspore import nn

import parity
from parity.cli import main
from parity.ranks.cluster import Cluster
from parity.ranks.comparison import compare_way
from tests import ranks_ports as ports
from tests.ranks_faults import (
    CPU,
    FAULTS,
    INPUTS,
    RIGHT,
    Reference,
    alive,
    culprits,
    launched,
    seeded,
    subject_of,
    tensor,
)
from tests.ranks_ports import Model

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.nightly
def test_a_rank_that_hangs_shows_where_and_two_launches_do_not_collide():
    with Cluster(2, CPU, timeout=4) as first, Cluster(3, CPU) as second:
        first.start()
        second.start()
        _, processes = launched(first)
        assert second.run(partial(ports.added, 10)) == [60] * 3
        assert first.run(partial(ports.added, 1)) == [3, 3]
        with pytest.raises(parity.ModelError, match=r"(?s)Rank 1 did not finish.*waits_alone"):
            first.run(ports.waits_alone)
        assert not alive(processes)
        three = subject_of(seeded())
        for way in (RIGHT["data"], RIGHT["tensor"]):
            assert compare_way("model", three, way, second).passed
        for name in ("no all-reduce in the caller", "the bias in the sum", "the reducer's default"):
            way, *culprit = FAULTS[name]
            assert culprits(compare_way("model", three, way, second)) == [tuple(culprit)]


@pytest.mark.nightly
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_launching_process(number, tmp_path):
    script = (
        "import time\n"
        "from parity.frameworks.devices import Device\n"
        "from parity.ranks.cluster import Cluster\n"
        "with Cluster(2, Device('cpu')) as cluster:\n"
        "    cluster.run(lambda seat: open('litter', 'w').close())\n"
        "    print(cluster.folder, flush=True)\n"
        "    cluster.run(lambda seat: time.sleep(200))\n"
    )
    parent = psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=tmp_path)
    folder = Path(parent.stdout.readline().decode().strip())
    processes = parent.children(recursive=True)
    parent.send_signal(number)
    parent.wait(30)
    deadline = time.monotonic() + 20
    while alive(processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(processes) == 5 and not alive(processes)
    assert not folder.exists() and not list(tmp_path.iterdir())


@pytest.mark.nightly
def test_the_library_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (CHECKOUT / "docs/ranks.md").read_text()
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert [culprits(result) for result in names["results"]] == [
        [("", 0, "sum-for-mean")],
        [("", 0, "missing-all-reduce")],
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.nightly
def test_the_command_on_the_example(tmp_path, capsys):
    assert main(["ranks", "parity_models.parallel:PORT", "--reports", str(tmp_path)]) == 0
    assert len(parity.load_results(tmp_path / "results.json")) == 3


@pytest.mark.nightly
def test_the_suite_on_every_bundled_port(tmp_path):
    command = [sys.executable, "-m", "pytest", "parity/suites/test_ranks.py", "-q"]
    command += ["-p", "no:cacheprovider", f"--reports={tmp_path}"]
    run = partial(subprocess.run, cwd=CHECKOUT, capture_output=True, text=True)
    assert run(command).returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    done = run([*command, "--ranks=2"])
    assert (done.returncode, "13 passed" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Model, INPUTS), {"ranks": 1}, "from 2 to 64"),
        ((Model, INPUTS), {"ranks": 1000}, "from 2 to 64"),
        ((Model, INPUTS), {"timeout": 0}, "seconds above 0"),
        ((Model, INPUTS), {"device": "ascend"}, "Each of 2 ranks needs a card"),
        ((nn.ReLU(), INPUTS), {}, "which each rank calls"),
        ((None, INPUTS), {}, "Give what builds it"),
        ((Model, INPUTS, "tensor"), {}, "must be a parity.DataParallel"),
        ((Model, INPUTS, [tensor(), tensor()]), {}, "Give each a name="),
        ((Model, {"idz": INPUTS["ids"]}), {}, "no argument 'idz'"),
    ],
)
def test_misuse_is_refused_before_any_launch(arguments, options, message, monkeypatch):
    monkeypatch.setattr(Cluster, "start", lambda self: pytest.fail("It launched."))
    with pytest.raises(parity.ParityError, match=message):
        parity.compare_ranks(Reference(), *arguments, **options)

"""Ports on two real ranks. One launch serves most of these tests."""

import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import mindspore as ms
import numpy as np
import psutil
import pytest
import torch
from mindspore import nn, ops

import parity
from parity.capture.inputs import Feed
from parity.cli import main
from parity.frameworks import torch_side
from parity.frameworks.devices import Device
from parity.harness.checkpoints import seed_weights
from parity.ranks.cluster import Cluster, environment
from parity.ranks.comparison import compare_way
from parity.ranks.declaration import DataParallel, Pipeline, TensorParallel
from parity.ranks.subject import Subject
from tests import ranks_ports as ports
from tests.ranks_ports import DEPTH, HEAD, INNER, LENGTH, TOKENS, WIDTH, Model

CPU = Device("cpu")
CHECKOUT = Path(__file__).parents[1]


class Layer(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.n1, self.n2 = torch.nn.LayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH)
        widths = [3 * WIDTH] if fused else [WIDTH] * 3
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(WIDTH, width) for width in widths)
        self.o = torch.nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = torch.nn.Linear(WIDTH, INNER), torch.nn.Linear(INNER, WIDTH)

    def forward(self, x, mask):
        normed = self.n1(x)
        joined = torch.cat([projection(normed) for projection in self.qkv], -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in joined.chunk(3, -1))
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        return x + self.fc2(self.fc1(self.n2(x)).relu())


class Reference(torch.nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.wte = torch.nn.Embedding(TOKENS, WIDTH)
        self.h = torch.nn.ModuleList(Layer(fused) for _ in range(DEPTH))
        self.ln_f = torch.nn.LayerNorm(WIDTH)
        self.lm_head = torch.nn.Linear(WIDTH, TOKENS, bias=False)

    def forward(self, ids, attention_mask):
        x = self.wte(ids)
        for layer in self.h:
            x = layer(x, attention_mask)
        return self.lm_head(self.ln_f(x))


INPUTS = {
    "ids": np.random.default_rng(0).integers(TOKENS, size=(4, LENGTH)),
    "attention_mask": (np.arange(LENGTH) < np.array([[10], [7], [10], [4]])).astype(np.int64),
}


def seeded(fused=False):
    reference = Reference(fused)
    seed_weights(torch_side.TorchAdapter(reference))
    return reference


def subject_of(reference):
    theirs, cell = torch_side.TorchAdapter(reference), Model()
    mapping = parity.load_weights(reference, cell, INPUTS)
    feed = Feed.of(INPUTS, (theirs,))
    return Subject(theirs, feed, lambda: Model(), (), cell, lambda: mapping, [], parity.Excuses())


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, CPU) as ranks:
        ranks.start()
        yield ranks


@pytest.fixture(scope="module")
def subjects():
    return {fused: subject_of(seeded(fused)) for fused in (False, True)}


@pytest.fixture
def compare(cluster, subjects):
    return lambda way, fused=False: compare_way("model", subjects[fused], way, cluster)


def culprits(result):
    return [(culprit.path, culprit.rank, culprit.cause) for culprit in result.culprits]


def tensor(fault="", weights=ports.shard, faulty=(1,)):
    return TensorParallel(lambda ranks: Model(ranks, fault, faulty), weights=weights)


def cut(names, how):
    """The right shards, but for those of these names, which ``how(whole, rank)`` gives."""

    def weights(state, rank, ranks):
        wrong = {name: how(state[name], rank) for name in state if name.startswith(names)}
        return {**ports.shard(state, rank, ranks), **wrong}

    return tensor(weights=weights)


def stages(counts=(1, 2), firsts=(0, 1), fault=""):
    return Pipeline(
        lambda rank: ports.Stage(counts[rank], rank == 0, rank == 1, fault),
        weights=lambda state, rank, ranks: ports.renumbered(state, firsts[rank]),
    )


def reducer(change):
    return DataParallel(reducer=ports.reducing(change))


def logits_loss(logits):
    return (logits[:, :4] ** 2).mean()


RIGHT = {
    "data": DataParallel(),
    "data, by hand": reducer(lambda name, gradient: ports.all_reduce(gradient / 2)),
    "data, TrainOneStepCell": DataParallel(step=ports.one_step(mean=True)),
    "data, own loss and split": DataParallel(
        reducer=ports.reducing(lambda name, gradient: ports.mean(gradient)),
        loss=logits_loss,
        split=lambda inputs, rank, ranks: {k: v[rank::ranks] for k, v in inputs.items()},
    ),
    "data, by hooks": DataParallel(step=ports.by_hooks),
    "tensor": tensor(),
    "tensor, split sequence": tensor("sequence"),
    "tensor, logits in parts": tensor("ungathered"),
    "tensor, all the other way round": cut(
        ("blocks.1.ffn.up", "blocks.1.ffn.down.weight"),
        lambda whole, rank: np.split(whole, 2, whole.shape.index(INNER))[1 - rank],
    ),
    "pipeline": stages(),
}

UP, DOWN, OUT = "blocks.1.ffn.up", "blocks.1.ffn.down", "blocks.1.attention.out"
FFN, MIX = "blocks.1.ffn", "blocks.1.attention.mix"
FAULTS = {
    "no reducer": (reducer(lambda name, gradient: gradient), "", 0, "missing-all-reduce"),
    "a layer left out": (
        reducer(lambda name, gradient: gradient if name.startswith(UP) else ports.mean(gradient)),
        *(UP, 0, "missing-all-reduce"),
    ),
    "one rank keeps its own": (
        reducer(
            lambda name, gradient: (ports.mean(gradient), gradient)[
                name.startswith(DOWN) and ports.get_rank() == 1
            ]
        ),
        *(DOWN, 1, "missing-all-reduce"),
    ),
    "the reducer's default": (
        DataParallel(reducer=nn.DistributedGradReducer),
        *("", 0, "sum-for-mean"),
    ),
    "the context's default": (DataParallel(step=ports.one_step(False)), "", 0, "sum-for-mean"),
    "eight cards assumed": (
        reducer(lambda name, gradient: ports.all_reduce(gradient) / 8),
        *("", 0, "wrong-degree"),
    ),
    "half precision on the way": (
        reducer(lambda name, gradient: ports.all_reduce(gradient.astype(ms.float16)).float() / 2),
        *("", 0, "precision"),
    ),
    "a gradient dropped": (
        reducer(lambda name, gradient: ports.mean(gradient) * (name != "last.beta")),
        *("last", 0, "no-update"),
    ),
    "two gradients swapped": (DataParallel(reducer=ports.rotating), "last", 0, "gradient-order"),
    "rank 0's gradient for all": (
        reducer(lambda name, gradient: ports.all_reduce(gradient * (ports.get_rank() == 0))),
        *("", 0, "missing-all-reduce"),
    ),
    "the same data": (
        DataParallel(
            reducer=ports.reducing(lambda name, gradient: ports.mean(gradient)),
            split=lambda inputs, rank, ranks: {k: v[:2] for k, v in inputs.items()},
        ),
        *("", 1, "wrong-shard"),
    ),
    "no all-reduce in the layer": (tensor("out-missing"), OUT, 0, "missing-all-reduce"),
    "no all-reduce in the caller": (tensor("down-missing"), FFN, 0, "missing-all-reduce"),
    "nor in the last block": (
        tensor("down-missing", faulty=(2,)),
        *("blocks.2.ffn", 0, "missing-all-reduce"),
    ),
    "nor in the embedding": (tensor("lookup-missing"), "lookup", 0, "missing-all-reduce"),
    "one rank drops the sum": (tensor("out-discarded"), OUT, 1, "missing-all-reduce"),
    "a mean in the layer": (tensor("out-mean"), OUT, 0, "mean-for-sum"),
    "a mean in the caller": (tensor("down-mean"), FFN, 0, "mean-for-sum"),
    "a sum of sums": (tensor("down-twice"), FFN, 0, "sum-for-mean"),
    "the bias in the sum": (tensor("out-bias"), OUT, 0, "repeated-bias"),
    "a whole bias on each rank": (cut(f"{DOWN}.bias", lambda w, rank: w), FFN, 0, "repeated-bias"),
    "the residual in the sum": (tensor("residual"), "blocks.1", 0, "residual"),
    "a gather reshaped": (tensor("gather"), "head", 0, "gather-order"),
    "the scale of a shard": (tensor("scale"), "blocks.1.attention", 0, "unknown"),
    "the first rows twice": (cut(UP, lambda w, rank: np.split(w, 2)[0]), UP, 1, "wrong-shard"),
    "the last columns twice": (
        cut(f"{DOWN}.weight", lambda whole, rank: np.split(whole, 2, 1)[1]),
        *(DOWN, 0, "wrong-shard"),
    ),
    "rows swapped": (cut(UP, lambda w, rank: np.split(w, 2)[1 - rank]), UP, 0, "wrong-shard"),
    "columns swapped": (
        cut(f"{OUT}.weight", lambda whole, rank: np.split(whole, 2, 1)[1 - rank]),
        *(OUT, 0, "wrong-shard"),
    ),
    "columns interleaved": (
        cut(f"{DOWN}.weight", lambda whole, rank: whole[:, rank::2]),
        *(DOWN, 0, "wrong-shard"),
    ),
    "tokens swapped": (
        cut("lookup", lambda whole, rank: np.split(whole, 2)[1 - rank]),
        *("lookup", 0, "wrong-shard"),
    ),
    "logits swapped": (
        cut("head", lambda whole, rank: np.split(whole, 2)[1 - rank]),
        *("head.dense", 0, "wrong-shard"),
    ),
    "rank 0's bias": (cut(f"{UP}.bias", lambda w, rank: np.split(w, 2)[0]), UP, 1, "wrong-shard"),
    "a reshape for a slice": (
        cut(f"{DOWN}.weight", lambda whole, rank: whole.reshape(2, WIDTH, -1)[rank]),
        *(DOWN, 0, "wrong-shard"),
    ),
    "fused, cut in one piece": (
        tensor(weights=partial(ports.shard, skip=MIX)),
        MIX,
        0,
        "wrong-shard",
    ),
    "loaded on rank 0 only": (
        cut(f"{OUT}.weight", lambda whole, rank: np.split(whole, 2, 1)[rank] + rank / 8),
        *(OUT, 1, "weight-not-loaded"),
    ),
    "not a number": (
        cut(f"{OUT}.bias", lambda w, rank: w * (1, np.nan)[rank]),
        OUT,
        1,
        "non-finite",
    ),
    "a layer between the stages": (stages((1, 1), (0, 2)), "", 1, "missing-layer"),
    "a layer in both stages": (stages((2, 2), (0, 1)), "blocks.0", 1, "repeated-layer"),
    "a stage counts from 0": (stages((2, 1), (0, 0)), "blocks.0", 1, "wrong-shard"),
    "no last norm": (stages(fault="no-norm"), "", 1, "missing-layer"),
    "handed on in half precision": (stages(fault="narrow"), "", 0, "unknown"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_port_passes(compare, name):
    result = compare(RIGHT[name])
    assert result.passed, result
    assert len(result.layers) >= 18
    assert max(layer.accumulated.error for layer in result.layers) < 2e-5


FIRSTS = {(way.kind, cause): name for name, (way, *_, cause) in reversed(FAULTS.items())}.values()
"""Of each cause in each way. The other faults are left to the night."""


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.nightly] * (n not in FIRSTS)) for n in FAULTS]
)
def test_a_fault_has_one_culprit(compare, name):
    way, *culprit = FAULTS[name]
    result = compare(way)
    assert (culprits(result), result.problems) == ([tuple(culprit)], []), result
    assert bool(result.culprits[0].fix) == (culprit[2] not in ("unknown", "non-finite"))


@pytest.mark.parametrize("name", ["tensor", "fused, cut in one piece", "rows swapped"])
def test_against_a_fused_reference(compare, name):
    way, *culprit = FAULTS.get(name) or [RIGHT[name]]
    result = compare(way, fused=True)
    assert culprits(result) == [tuple(culprit)] * bool(culprit), result
    assert result.passed == (not culprit)


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(TOKENS, WIDTH, padding_idx=0)
        self.conv = torch.nn.Conv2d(WIDTH, INNER, (1, 3), padding="same")
        self.norm = torch.nn.RMSNorm(INNER, eps=1e-7)
        self.out, self.head = torch.nn.Linear(INNER, WIDTH), torch.nn.Linear(WIDTH, TOKENS, False)
        self.head.weight = self.table.weight
        torch.nn.init.uniform_(self.norm.weight, 0.5, 1.5)

    def forward(self, ids):
        x = self.conv(self.table(ids).transpose(1, 2)[:, :, None])[:, :, 0].transpose(1, 2)
        return self.head(self.out(self.norm(x)))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("", []),
        ("statistic", [("norm", 0, "sum-for-mean")]),
        ("missing", [("out", 0, "missing-all-reduce")]),
    ],
)
def test_with_no_port_for_one_process(cluster, fault, expected):
    theirs = torch_side.TorchAdapter(Mixer())
    feed = Feed.of((INPUTS["ids"],), (theirs,))
    names = {"table.weight": "lookup.table", "norm.weight": "norm.gain"}
    way = TensorParallel(
        lambda ranks: ports.Mixer(ranks, fault),
        weights=lambda state, rank, ranks: {names.get(k, k): array for k, array in state.items()},
    )
    subject = Subject(theirs, feed, None, (), None, parity.WeightMapping, [], parity.Excuses())
    result = compare_way("mixer", subject, way, cluster)
    assert (culprits(result), result.problems, len(result.layers)) == (expected, [], 5), result


def test_a_port_that_differs_on_one_rank_is_blamed_there(cluster, subjects):
    def build():
        return Model(fault="scale" * ports.get_rank())

    result = compare_way("model", replace(subjects[False], build=build), DataParallel(), cluster)
    assert [rank for _, rank, _ in culprits(result)] == [1]


def test_a_fault_in_every_block_is_one_finding(compare):
    result = compare(tensor("down-missing", faulty=range(DEPTH)))
    assert culprits(result) == [(f"blocks.{n}.ffn", 0, "missing-all-reduce") for n in range(DEPTH)]
    assert len(result.findings) == 1


def test_two_faults_give_two_culprits(compare):
    swapped = cut("blocks.2.ffn.up", lambda whole, rank: np.split(whole, 2)[0]).weights
    result = compare(tensor("out-missing", swapped, faulty=(0,)))
    assert culprits(result) == [
        ("blocks.0.attention.out", 0, "missing-all-reduce"),
        ("blocks.2.ffn.up", 1, "wrong-shard"),
    ]


def test_the_text_and_the_file_name_the_rank_and_the_line(compare, tmp_path):
    result = compare(FAULTS["the first rows twice"][0])
    assert f"{UP} on rank 1" in str(result)
    assert "rows 0-35 of h.1.fc1.weight; no rank has rows 36-71" in str(result)
    (culprit,) = result.culprits
    assert "self.up = " in Path(culprit.file).read_text().splitlines()[culprit.line - 1]
    result.save_json(tmp_path / "result.json")
    assert parity.load_results(tmp_path / "result.json")[0].culprits == result.culprits
    result.save_html(tmp_path / "result.html")
    assert "rank 1" in (tmp_path / "result.html").read_text()


def test_a_reducer_s_fault_points_at_the_reducer(compare):
    def own(parameters):
        return lambda gradients: gradients

    (culprit,) = compare(DataParallel(reducer=own)).culprits
    assert (culprit.file, culprit.line) == (__file__, own.__code__.co_firstlineno)


def test_gradients_and_updated_weights_are_listed(compare):
    result = compare(RIGHT["data, by hand"])
    assert len(result.gradients) == len(Model().trainable_params())
    assert [output.passed for output in result.outputs] == [True, True]
    summed = compare(reducer(lambda name, gradient: ports.all_reduce(gradient)))
    assert [output.passed for output in summed.outputs] == [False, False]


def test_the_reference_is_left_as_it_was(compare, subjects):
    model = subjects[False].reference.model
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compare(tensor("out-missing"))
    compare(RIGHT["data, by hand"])
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


def test_every_socket_is_on_loopback(cluster):
    sockets = cluster.run(ports.sockets)[0]
    assert sum(status == "LISTEN" for status, _, _ in sockets) == 3
    assert {address for _, *ends in sockets for address in ends if address} == {"127.0.0.1"}


def test_ranks_that_raise_alike_give_their_log_and_go_on(cluster):
    cluster.start()
    folder = cluster.folder
    with pytest.raises(parity.ModelError, match=r"(?s)On ranks 0 and 1: .*no such width.*raises"):
        cluster.run(ports.raises)
    assert cluster.run(partial(ports.added, 2)) == [6, 6]
    assert cluster.folder == folder


@pytest.mark.parametrize(
    ("way", "message"),
    [
        (tensor(weights=lambda *_: {}), "no weights named lookup.table"),
        (tensor(weights=lambda *_: None), "returned None"),
        (cut("head", lambda whole, rank: whole[:5]), r"head.dense.weight has the shape \(24, 24\)"),
        (TensorParallel(lambda: 3), "must return a mindspore.nn.Cell"),
        (
            TensorParallel(partial(lambda held: held, ops.Reshape(), signal.SIGINT, sys.stdin)),
            "sent",
        ),
    ],
)
def test_a_wrong_declaration_is_refused(compare, way, message):
    with pytest.raises(parity.UsageError, match=message):
        compare(way)


def launched(cluster):
    cluster.run(partial(ports.added, 1))
    (keeper,) = (p for p in psutil.Process().children() if str(cluster.folder) in p.cmdline())
    return keeper, [keeper, *keeper.children(recursive=True)]


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_a_rank_that_dies_gives_its_log_and_leaves_nothing(cluster, tmp_path):
    _, processes = launched(cluster)
    folder = cluster.folder
    with pytest.raises(parity.ModelError, match=r"(?s)Rank 1 died of signal 9.*last words"):
        cluster.run(partial(ports.dies, tmp_path / "child"))
    assert len(processes) == 5 and not alive(processes) and not folder.exists()
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or not alive([psutil.Process(child)])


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


def test_each_rank_gets_a_card_and_the_back_ends_get_loopback(monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("RANK_TABLE_FILE", "another.json")
    ascend = environment(Device("ascend", 2), 4)
    assert ascend["ASCEND_RT_VISIBLE_DEVICES"] == "2,3,4,5" and "RANK_TABLE_FILE" not in ascend
    assert ascend["HCCL_IF_IP"] == ascend["MS_WORKER_IP"] == "127.0.0.1"
    assert environment(Device("gpu", 1), 2)["CUDA_VISIBLE_DEVICES"] == "5,6"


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

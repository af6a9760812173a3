"""Ports on two real ranks. One launch serves most of these tests."""

import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from mindspore import ops

import parity
from parity.capture.inputs import Feed
from parity.frameworks import torch_side
from parity.ranks.cluster import Cluster
from parity.ranks.comparison import compare_way
from parity.ranks.declaration import DataParallel, TensorParallel
from parity.ranks.subject import Subject
from tests import ranks_ports as ports
from tests.ranks_faults import (
    CPU,
    FAULTS,
    INPUTS,
    RIGHT,
    UP,
    alive,
    culprits,
    cut,
    launched,
    reducer,
    seeded,
    subject_of,
    tensor,
)
from tests.ranks_ports import DEPTH, INNER, TOKENS, WIDTH, Model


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


def test_a_result_names_the_device_of_its_ranks(cluster, compare):
    assert cluster.run(lambda seat: seat.device) == ["cpu", "cpu"]
    assert compare(RIGHT["pipeline"]).environment.device == "cpu"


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


def test_a_rank_that_dies_gives_its_log_and_leaves_nothing(cluster, tmp_path):
    _, processes = launched(cluster)
    folder = cluster.folder
    with pytest.raises(parity.ModelError, match=r"(?s)Rank 1 died of signal 9.*last words"):
        cluster.run(partial(ports.dies, tmp_path / "child"))
    assert len(processes) == 5 and not alive(processes) and not folder.exists()
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or not alive([psutil.Process(child)])

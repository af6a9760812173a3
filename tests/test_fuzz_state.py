"""Fuzzing finds what a port keeps from one call and misuses in the next, wherever it is kept."""

import functools

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops

import parity
from parity.fuzzing.pins import replayed
from parity.fuzzing.running import replay
from parity.report.storage import load_run

WIDTH = 8
MASKS = {}
TABLE = None
CIRCLE = []
CIRCLE.append(CIRCLE)


class Reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, attention_mask):
        x = self.dense(x) + torch.arange(x.shape[1]).sin()[:, None]
        return x + (x * attention_mask[..., None]).sum(1, keepdim=True)


def table(length):
    return ms.Tensor(np.sin(np.arange(length, dtype=np.float32)))


class Right(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.kept = nn.Dense(WIDTH, WIDTH), None

    def construct(self, x, attention_mask):
        x = self.dense(x) + self.places(x.shape[1])[:, None]
        return x + (x * self.mask(attention_mask)[..., None]).sum(1, keepdims=True)

    def places(self, length):
        return table(length)

    def mask(self, given):
        return given.astype(ms.float32)


class Regrown(Right):
    def places(self, length):
        if self.kept is None or len(self.kept) < length:
            self.kept = table(length)
        return self.kept[:length]


class Memoised(Right):
    places = staticmethod(functools.cache(table))


class MaskInClass(Right):
    masks = {}  # noqa: RUF012

    def mask(self, given):
        return self.masks.setdefault(given.shape, super().mask(given))


class MaskInModule(Right):
    def mask(self, given):
        return MASKS.setdefault(given.shape, super().mask(given))


@functools.cache
def slot(shape):
    return []


class MaskInFunction(Right):
    def mask(self, given):
        slot(given.shape).append(super().mask(given))
        return slot(given.shape)[0]


class NotRegrown(Right):
    def places(self, length):
        self.kept = table(length) if self.kept is None else self.kept
        return self.kept[:length]


class NotCut(Regrown):
    def places(self, length):
        super().places(length)
        return self.kept[-length:]


class TableInModule(Right):
    def places(self, length):
        global TABLE
        TABLE = table(2 * length) if TABLE is None else TABLE
        return TABLE[ops.arange(length) % len(TABLE)]


class Counting(Right):
    def __init__(self):
        super().__init__()
        self.seen = ms.Parameter(ops.zeros(1), requires_grad=False)

    def places(self, length):
        places = ops.sin(ops.arange(length).astype(ms.float32) + self.seen)
        ops.assign_add(self.seen, ms.Tensor([float(length)]))
        return places


def declare(port, reference=Reference):
    mask = (np.arange(7) < np.array([[7], [4], [2]])).astype(np.int64)
    given = {"x": np.random.default_rng(0).normal(size=(3, 7, WIDTH)), "attention_mask": mask}
    return parity.Port("mine", reference=reference, port=port, inputs=given)


@pytest.mark.parametrize(
    ("port", "when", "where"),
    [
        (MaskInClass, "same shape", "left in MaskInClass.masks"),
        (MaskInModule, "same shape", "test_fuzz_state.MASKS"),
        (MaskInFunction, "same shape", "test_fuzz_state.slot"),
        (NotRegrown, "larger input (input.length=70), the port raises", "in this one: kept"),
        (NotCut, "smaller input", "in this one: kept"),
        (TableInModule, "larger input", "test_fuzz_state.TABLE"),
        (Counting, "same shape", "in this one: seen"),
    ],
)
def test_stale_state_is_named_and_replays(port, when, where):
    (found,) = parity.fuzz(declare(port)).counterexamples
    assert when in found.broken["reuse"] and where in found.broken["reuse"], found
    (again,) = replay(declare(port), replayed("{}", "mine"), None, None).counterexamples
    assert where in again.broken["reuse"]


def test_pytest_reports_stale_state_as_a_failure_and_not_as_a_case_that_could_not_run(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "stale.py").write_text(
        "from tests.test_fuzz_state import Counting, declare\nPORT = declare(Counting)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    options = ["--pyargs", "parity.suites.test_fuzz", "--parity-port=stale.py:PORT"]
    assert pytest.main([*options, "-p", "no:cacheprovider"]) == pytest.ExitCode.TESTS_FAILED
    assert "NOT RUN" not in capsys.readouterr().out
    run = load_run(tmp_path / "reports" / "results.json")
    (check,) = run.checks
    assert (check.status, run.not_run) == ("failed", [])
    assert "--replay" in check.command and "in this one: seen" in check.message


@pytest.mark.parametrize("port", [Regrown, Memoised])
def test_a_sound_cache_passes(port):
    result = parity.fuzz(declare(port), cases=1)
    assert result.passed and result.invariants["reuse"], result


def test_state_in_the_reference_alone_is_no_fault_of_the_port():
    class Warm(Reference):
        longest = 0

        def forward(self, x, attention_mask):
            self.longest = max(self.longest, x.shape[1])
            return super().forward(x, attention_mask) * x.shape[1] / self.longest

    assert parity.fuzz(declare(Regrown, Warm), cases=1).passed


def test_a_fault_of_long_inputs_is_not_put_down_to_a_sound_cache():
    class Wrapping(Regrown):
        def places(self, length):
            return super().places(length)[ops.arange(length) % 12]

    (found,) = parity.fuzz(declare(Wrapping)).counterexamples
    assert (found.broken, found.when) == ({}, "only when the length is at least 13")


def test_a_fault_with_two_causes_states_both():
    class Squeezing(Right):
        def construct(self, x, attention_mask):
            return super().construct(x, attention_mask).squeeze()

    (found,) = parity.fuzz(declare(Squeezing)).counterexamples
    assert found.when == "only when either the batch size is 1 or the length is 1"

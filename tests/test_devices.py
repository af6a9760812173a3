"""Device selection. Where a card is needed, MindSpore's functions are checked by signature only."""

import inspect
import os

import mindspore as ms
import pytest
import torch
from mindspore import ops

import parity
from parity.frameworks import mindspore_side, torch_side
from parity.frameworks.devices import Device
from parity.frameworks.torch_float32 import exact_float32
from tests.zoo.quick import X, cell, mlp, module


@pytest.mark.parametrize(
    ("text", "name"),
    [("CPU", "cpu"), ("Ascend:1", "ascend:1"), (" gpu:0", "gpu:0"), ("cuda", "gpu")],
)
def test_spellings(text, name):
    assert str(Device.parse(text)) == name


@pytest.mark.parametrize(
    "text", ["", "tpu", "ascend:", "ascend:-1", "gpu:one", "cpu:1", "cpu:0,0", "gpu:0,"]
)
def test_what_is_no_device(text):
    with pytest.raises(parity.DeviceError, match="is not a device"):
        Device.parse(text)


@pytest.mark.parametrize(
    ("variables", "card"),
    [
        ({}, 4),
        ({"PYTEST_XDIST_WORKER": "gw1"}, 6),
        ({"PYTEST_XDIST_WORKER": "gw14"}, 7),
        ({"PYTEST_XDIST_WORKER": "gw3", "PARITY_WORKER": "1"}, 6),
    ],
)
def test_each_worker_takes_its_own_card(monkeypatch, variables, card):
    monkeypatch.setattr(os, "environ", variables)
    assert Device.parse("Ascend:4,6, 7") == Device("ascend", card)
    assert Device.parse("ascend:2") == Device("ascend", 2)


def test_a_worker_s_number_that_is_none(monkeypatch):
    monkeypatch.setenv("PARITY_WORKER", "first")
    with pytest.raises(parity.DeviceError, match="PARITY_WORKER is 'first'"):
        Device.parse("gpu:0,1")


@pytest.mark.parametrize("name", ["ascend:99", "gpu:99"])
def test_an_absent_device_is_an_error_and_no_fall_back(name):
    with pytest.raises(parity.DeviceError, match=f"port cannot run on {name}"):
        parity.use_device(name)
    with pytest.raises(parity.DeviceError, match=f"reference cannot run on {name}"):
        torch_side.find_device(Device.parse(name))


@pytest.mark.parametrize(
    ("kind", "target", "fast"), [("ascend", "Ascend", "hf32"), ("gpu", "GPU", "tf32")]
)
def test_a_card_is_selected_then_made_exact_and_deterministic(monkeypatch, kind, target, fast):
    calls = []

    def spy(owner, name):
        signature = inspect.signature(getattr(owner, name))
        monkeypatch.setattr(owner, name, lambda *a: calls.append((name, *signature.bind(*a).args)))

    context = getattr(ms.device_context, kind)
    monkeypatch.setattr(context, "device_count", lambda: 2)
    spy(ms, "set_device")
    spy(ms, "set_deterministic")
    spy(context.op_precision, f"matmul_allow_{fast}")
    spy(context.op_precision, f"conv_allow_{fast}")
    parity.use_device(f"{kind}:1")
    assert calls == [
        ("set_device", target, 1),
        (f"matmul_allow_{fast}", False),
        (f"conv_allow_{fast}", False),
        ("set_deterministic", True),
    ]
    with pytest.raises(parity.DeviceError, match="finds 2 such devices"):
        parity.use_device(f"{kind}:2")


def test_the_reference_runs_without_tf32():
    seen = []

    def forward(s, x):
        backends = torch.backends
        seen.append((backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision))
        return x * 2

    before = torch.backends.cudnn.conv.fp32_precision
    parity.compare(module(forward), cell(lambda s, x: x * 2), (X,))
    assert seen == [("ieee", "ieee")]
    assert torch.backends.cudnn.conv.fp32_precision == before


@pytest.mark.parametrize("setting", ["tf32", "bf16", "ieee"])
def test_the_user_s_precision_is_set_aside_and_what_followed_it_still_does(setting):
    backends = torch.backends
    levels = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    with exact_float32("cpu"):  # so that nothing outlasts the test
        for level in (backends.cudnn, *levels):
            level.fp32_precision = "none"
        torch._C._set_fp32_precision_setter("mkldnn", "all", "none")
        backends.fp32_precision = setting
        before = [level.fp32_precision for level in levels]
        with exact_float32("cpu"):
            assert {level.fp32_precision for level in levels} == {"ieee"}
        assert [level.fp32_precision for level in levels] == before and setting in before
        backends.fp32_precision = "none"
        assert {level.fp32_precision for level in levels} == {"none"}


def test_the_caller_s_autocast_does_not_reach_the_reference():
    with torch.autocast("cpu"):
        assert parity.compare(*mlp(), (X,)).passed
        assert torch.is_autocast_enabled("cpu")


def test_a_compiled_reference_runs_uncompiled():
    graphs = []
    reference, port = mlp(approximate=True)
    compiled = torch.compile(reference, backend=lambda graph, _: graphs.append(graph) or graph)
    result = parity.compare(compiled, port, (X,))
    assert [(c.path, c.cause) for c in result.culprits] == [("1", "activation")] and not graphs
    compiled(torch.tensor(X))
    assert graphs


def test_running_out_of_memory_in_half_precision_is_not_taken_for_a_lacking_kernel(tmp_path):
    def forward(s, x):
        if x.dtype != torch.float32:
            raise torch.OutOfMemoryError
        return s.layer(x)

    with pytest.raises(parity.DeviceError, match="cpu ran out of memory"):
        parity.record(module(forward, layer=torch.nn.Linear(16, 4)), (X,), tmp_path / "run")


def test_the_first_error_is_told_where_a_card_refuses_all_work_after_it(monkeypatch, tmp_path):
    def refuse(*_):
        raise RuntimeError("device-side assert triggered")

    def fail(s, x):
        monkeypatch.setattr(torch_side, "to_numpy", refuse)
        refuse()

    reference = torch.nn.Sequential(torch.nn.BatchNorm1d(7), module(fail))
    with pytest.raises(parity.ModelError, match=r"raised in layer '1'.*device-side assert"):
        parity.record(reference, (X,), tmp_path / "run")


def test_a_reference_without_values_is_refused(tmp_path):
    with pytest.raises(parity.UsageError, match=r"no values for weight.*meta device"):
        parity.record(torch.nn.Linear(16, 4, device="meta"), (X,), tmp_path / "run")


def test_one_case_s_mindspore_state_does_not_reach_the_next():
    gradient = ms.grad(lambda x: ops.softmax(x, -1).sum())
    with mindspore_side.fresh_state():
        gradient(ops.ones((1, 2, 1, 1)))  # MindSpore caches a backward graph that is wrong for more
        ms.set_context(mode=ms.GRAPH_MODE)
    assert ms.get_context("mode") == ms.PYNATIVE_MODE
    assert abs(gradient(ops.ones((1, 2, 4, 4))).asnumpy()).max() < 1e-6

"""What differs on a card, shown with stand-ins and with Ascend's operators emulated."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops

import parity
import parity_models
from parity.errors import lacking_kernel
from parity.formulas import KERNELS
from parity.frameworks import emulation_bridge, half_mindspore, in_graph, mindspore_side
from parity.frameworks.devices import Device
from parity.frameworks.kernels import Interception, writing_in_place
from parity.frameworks.torch_side import TorchAdapter
from parity.operators.catalogue import OPERATORS
from parity.ranks.cluster import Cluster, cards_of, environment

REFUSAL = "aclnnErfGetWorkspaceSize call failed, please check!\n\n- Ascend Error Message:\nEZ1001: "


def switches():
    backends = torch.backends
    owners = backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return [owner.fp32_precision for owner in owners]


def test_a_reference_on_ascend_runs_without_hf32(monkeypatch):
    matmul, conv = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=True)
    monkeypatch.setattr(torch, "npu", SimpleNamespace(matmul=matmul, conv=conv), raising=False)
    for name in ("is_autocast_enabled", "set_autocast_enabled"):  # torch_npu would name the device
        monkeypatch.setattr(torch, name, lambda *_: False)
    reference = TorchAdapter(torch.nn.Conv1d(1, 1, 1))
    reference._device = SimpleNamespace(type="npu")
    with reference.evaluating():
        assert not matmul.allow_hf32 and not conv.allow_hf32
    assert matmul.allow_hf32 and conv.allow_hf32


def test_a_reference_may_read_torch_s_older_tf32_switches():
    reference = TorchAdapter(torch.nn.Linear(2, 2))
    with reference.evaluating():  # which puts back what this test sets
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
        before = switches()
        with reference.evaluating():
            assert switches() == ["ieee"] * 4
            assert not torch.backends.cuda.matmul.allow_tf32
            with torch.backends.cudnn.flags(enabled=False):
                pass
            assert "tf32" not in switches()
        assert switches() == before
        assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32


def test_a_reference_with_buffers_alone_gets_its_inputs_where_they_are():
    norm = torch.nn.BatchNorm1d(2, affine=False).to("meta")
    assert TorchAdapter(norm).from_numpy(np.ones(2, np.float32)).is_meta


def test_a_write_that_keeps_a_nan_is_not_taken_for_lost():
    lost = []
    with parity.emulate_missing_kernels(), writing_in_place(lost.append):
        ms.Tensor([1.0, np.nan]).add_(1.0)
    assert not lost
    with writing_in_place(lost.append):
        ms.Tensor([1.0, np.nan]).add_(1.0)
        ms.Tensor([np.inf]).mul_(0.0)
    assert lost == ["add_", "mul_"]


def test_the_bundled_ports_use_only_what_every_device_has():
    files = Path(parity_models.__file__).parent.rglob("*.py")
    sources = [file.read_text("utf-8") for file in files]
    assert not any(re.search(r"\bmint\b", source) for source in sources)
    used = {
        (node.value.id, node.attr)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("ops", "nn")
    }
    lacking = {}
    for space, name in used:
        if member := getattr({"ops": ops, "nn": nn}[space], name, None):  # or it is torch's nn
            listed = re.search(r"Supported Platforms:\s*(.*)", member.__doc__)[1]
            lacking[name] = [device for device in ("Ascend", "GPU", "CPU") if device not in listed]
    assert len(lacking) > 30
    # The CPU has that one all the same, as the tests on ranks show.
    assert {name: devices for name, devices in lacking.items() if devices} == {"AllGather": ["CPU"]}


def test_the_graph_s_tap_is_placed_on_the_host():
    assert in_graph._OPERATOR.attrs["primitive_target"] == "CPU"


@pytest.fixture
def gpu(monkeypatch):
    """It says that it is one, and has no kernel for ``copy_``."""

    def refuse(*_):
        raise RuntimeError("The kernel InplaceCopy unregistered.")

    context = ms.get_context
    monkeypatch.setattr(ms, "get_context", lambda k: "GPU" if k == "device_target" else context(k))
    monkeypatch.setattr(ms.Tensor, "copy_", refuse, raising=False)
    monkeypatch.setattr(emulation_bridge, "COPY", refuse)


def test_a_lost_write_is_made_on_a_gpu(gpu):
    tensor = ops.ones(2) * 1
    with writing_in_place(lambda name: True):
        tensor.add_(1.0)
    assert tensor.asnumpy().tolist() == [2, 2]


def test_emulation_on_a_gpu_writes_whole_tensors_and_refuses_views(gpu):
    tensor = ops.ones((2, 2)) * 1
    with parity.emulate_missing_kernels():
        tensor.mul_(3.0)
        with pytest.raises(parity.DeviceError, match="On a GPU, an in-place write to a slice"):
            tensor[:, 1].fill_(7.0)
    assert (tensor.asnumpy() == 3).all()


def test_an_in_place_fault_has_a_way_round_on_a_gpu(gpu):
    (operator,) = (each for each in OPERATORS if each.name == "Tensor.add_")
    copying, assigning = (remedy.port for remedy in operator.remedies)
    with pytest.raises(RuntimeError, match="InplaceCopy"):
        copying(ops.ones(2), ops.ones(2))
    assert assigning(ops.ones(2), ops.ones(2)).asnumpy().tolist() == [2, 2]


def prompt(query, key):
    return ops.prompt_flash_attention(query, key, key, num_heads=2, input_layout="BNSD")


def test_fused_attention_can_be_tried_in_float32():
    given = torch.randn(1, 2, 4, 16)
    query = ms.Tensor(given.numpy())
    with pytest.raises(TypeError, match="Float16"):
        prompt(query, query).asnumpy()
    with Interception(lambda kernel: kernel.launch_widened(kernel.arguments)).on():
        found = prompt(query, query).asnumpy()
    due = torch.nn.functional.scaled_dot_product_attention(given, given, given, scale=1.0)
    np.testing.assert_allclose(found, due, atol=1e-5)


def test_fused_attention_takes_the_narrower_of_mixed_dtypes():
    port = mindspore_side.MindSporeAdapter(nn.Dense(2, 2, dtype=ms.float16))
    query = ops.ones((1, 2, 4, 16))
    with parity.emulate_missing_kernels(), half_mindspore.reconciling(port, lambda: None):
        assert prompt(query, query.half()).dtype == ms.float16


def test_ascend_s_refusal_of_a_dtype_is_a_missing_kernel_and_others_are_not():
    dtype = "Tensor self not implemented for DT_DOUBLE, should be in dtype support list [DT_FLOAT]."
    assert lacking_kernel(RuntimeError(REFUSAL + dtype)) == "aclnnErf"
    assert not lacking_kernel(RuntimeError(REFUSAL + "Dim 2 appears multiple times."))


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("LayerNormExt", lambda x, w: mint.nn.functional.layer_norm(x, w.shape, w, w * 2, 0.1)),
        ("RmsNorm", lambda x, w: ops.rms_norm(x, w, 0.1)[0]),
    ],
)
@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_ascend_s_norms_have_formulas(name, norm, shape):
    draw, heard = np.random.default_rng(0).normal, {}

    def handle(kernel):
        heard[kernel.name] = kernel.arguments
        return kernel.launch(kernel.arguments)

    x, weight = (ms.Tensor(draw(size=size), ms.float32) for size in ((2, 3, 4), shape))
    with parity.emulate_missing_kernels(), Interception(handle).on():
        found = norm(x, weight).asnumpy()
    given = [a.asnumpy() if isinstance(a, ms.Tensor) else a for a in heard[name]]
    np.testing.assert_allclose(KERNELS[name](*given), found, atol=1e-5)


def test_each_rank_gets_a_card_and_the_back_ends_get_loopback(monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("RANK_TABLE_FILE", "another.json")
    ascend = environment(Device("ascend", 2), 4)
    assert ascend["ASCEND_RT_VISIBLE_DEVICES"] == "2,3,4,5" and "RANK_TABLE_FILE" not in ascend
    assert ascend["HCCL_IF_IP"] == ascend["MS_WORKER_IP"] == "127.0.0.1"
    assert environment(Device("gpu", 1), 2)["CUDA_VISIBLE_DEVICES"] == "5,6"


def test_ranks_take_the_listed_cards_and_no_others(monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert environment("ascend:6,4,7", 2)["ASCEND_RT_VISIBLE_DEVICES"] == "4,6"
    assert environment("gpu:0,3", 2)["CUDA_VISIBLE_DEVICES"] == "4,7"
    assert list(map(str, cards_of("ascend:6,4,7", 2))) == ["ascend:4", "ascend:6"]
    with pytest.raises(parity.DeviceError, match="ascend:4,6,4 names 2"):
        Cluster(3, "ascend:4,6,4")


def test_ranks_begin_at_the_card_that_the_process_is_on(monkeypatch):
    def refuse(device):
        raise parity.DeviceError(f"{device} is absent.")

    monkeypatch.setattr(mindspore_side, "current_device", lambda: "ascend:4")
    monkeypatch.setattr(mindspore_side, "require_device", refuse)
    with pytest.raises(parity.DeviceError, match="ascend:5 is absent"):
        parity.compare_ranks(torch.nn.ReLU(), ms.nn.ReLU, (np.ones(2, np.float32),))

"""What differs on a card, shown with stand-ins and with Ascend's operators emulated."""

from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, ops

import parity
from parity.errors import lacking_kernel
from parity.formulas import KERNELS
from parity.frameworks import mindspore_side
from parity.frameworks.kernels import Interception, writing_in_place
from parity.frameworks.torch_side import TorchAdapter
from parity.ranks.cluster import Cluster, environment

REFUSAL = "aclnnErfGetWorkspaceSize call failed, please check!\n\n- Ascend Error Message:\nEZ1001: "


def switches():
    backends = torch.backends
    owners = backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return [owner.fp32_precision for owner in owners]


def test_a_reference_on_ascend_runs_without_hf32(monkeypatch):
    matmul, conv = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=True)
    monkeypatch.setattr(torch, "npu", SimpleNamespace(matmul=matmul, conv=conv), raising=False)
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


def test_ranks_take_the_listed_cards_and_no_others(monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert environment("ascend:6,4,7", 2)["ASCEND_RT_VISIBLE_DEVICES"] == "4,6"
    assert environment("gpu:0,3", 2)["CUDA_VISIBLE_DEVICES"] == "4,7"
    with pytest.raises(parity.DeviceError, match="ascend:4,6,4 names 2"):
        Cluster(3, "ascend:4,6,4")


def test_ranks_begin_at_the_card_that_the_process_is_on(monkeypatch):
    def refuse(device):
        raise parity.DeviceError(f"{device} is absent.")

    monkeypatch.setattr(mindspore_side, "current_device", lambda: "ascend:4")
    monkeypatch.setattr(mindspore_side, "require_device", refuse)
    with pytest.raises(parity.DeviceError, match="ascend:5 is absent"):
        parity.compare_ranks(torch.nn.ReLU(), ms.nn.ReLU, (np.ones(2, np.float32),))

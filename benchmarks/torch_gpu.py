"""The figures for torch's side on a CUDA card. They need no MindSpore.

python benchmarks/torch_gpu.py float32      single layers' error, with and without the guard
python benchmarks/torch_gpu.py recording    recording BERT-base at 4 x 128, against a bare pass
python benchmarks/torch_gpu.py attention    torch's kernels on causal attention in bfloat16
"""

import argparse
import copy
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

import parity
from parity.attention.measuring import Bench
from parity.attention.report import Report
from parity.attention.timing import repeating
from parity.frameworks import attention_torch
from parity.frameworks.devices import Device
from parity.frameworks.torch_side import TorchAdapter, find_device
from parity.harness.checkpoints import seed_weights


def float32(device):
    """The worst row's relative L2 error against float64."""
    torch.set_float32_matmul_precision("high")
    for layer, shape in (
        (nn.Linear(768, 768), (512, 768)),
        (nn.Conv2d(256, 256, 3), (8, 256, 28, 28)),
        (nn.LSTM(256, 256), (32, 32, 256)),
    ):
        given = torch.randn(shape)
        exact = _first(copy.deepcopy(layer).double()(given.double()))
        layer, given = layer.to(find_device(device)), given.to(find_device(device))
        guarded, bare = (
            ((_first(found) - exact).norm(dim=-1) / exact.norm(dim=-1)).max()
            for found in (TorchAdapter(layer).run({0: given}), layer(given))
        )
        print(f"{type(layer).__name__:8} bare {bare:.1e}, under parity {guarded:.1e}")


def _first(result):
    return (result[0] if isinstance(result, tuple) else result).detach().cpu().double()


def recording(device):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig()).eval()
    seed_weights(TorchAdapter(model))
    ids = torch.randint(1000, 30000, (4, 128))
    mask = (torch.arange(128) < torch.tensor([[128], [96], [64], [32]])).long()

    def seconds(work):
        return statistics.median(repeating(seconds=0.5, rounds=3)(work))

    for place, dtype in (("cpu", "float32"), (device, "float32"), (device, "bfloat16")):
        model.to(find_device(Device.parse(str(place))), getattr(torch, dtype))
        inputs = ids.to(model.device), mask.to(model.device)
        with torch.no_grad():
            bare = seconds(lambda given=inputs: model(*given).pooler_output.cpu())
        with tempfile.TemporaryDirectory() as scratch:
            spent = seconds(partial(parity.record, model, inputs, scratch))
            size = sum(file.stat().st_size for file in Path(scratch).iterdir()) / 1e6
        print(f"{place}, {dtype}: a pass {bare * 1e3:.1f} ms; {size:.0f} MB in {spent:.1f} s")


def attention(device):
    bench, timer = Bench(Device("cpu"), device), repeating(seconds=0.3, rounds=5)
    causal = partial(parity.AttentionCase, 4096, dtype="bfloat16")
    cases = causal(), causal(backward=True), causal(phase="decode")
    rows = [bench.measure(each, case, timer) for case in cases for each in attention_torch.KERNELS]
    print(*Report(rows).lines(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["float32", "recording", "attention"])
    parser.add_argument("--device", type=Device.parse, default="gpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    if (found := find_device(options.device)).type == "cuda":
        print(f"{torch.cuda.get_device_name(found)}, torch {torch.__version__}")
    globals()[options.figure](options.device)

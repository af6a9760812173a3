"""The memory and disk that `compare` takes beyond the bare passes, on BERT-base. Linux only.

Usage: memory.py [BATCH]
"""

import re
import sys
from pathlib import Path

import torch
from common import Pair
from torch.utils._pytree import tree_leaves


def counter(file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def peak_megabytes(work):
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return counter("status", "VmHWM") / 1024


def activation_megabytes(pair):
    """Each tensor that enters or leaves a module of the reference, counted once."""
    tensors = {}

    def note(module, args, kwargs, result):
        found = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
        tensors.update((tensor.data_ptr(), tensor) for tensor in found)

    hooks = [m.register_forward_hook(note, with_kwargs=True) for m in pair.reference.modules()]
    with torch.no_grad():
        pair.reference(**{name: torch.tensor(x) for name, x in pair.inputs.items()})
    for hook in hooks:
        hook.remove()
    return sum(tensor.nbytes for tensor in tensors.values()) / 2**20


def main(batch=4):
    pair = Pair.of("bert", batch, 128, pretrained=True)
    pair.bare()
    bare = peak_megabytes(pair.bare)
    written = counter("io", "write_bytes")
    compared = peak_megabytes(pair.compare)
    written = counter("io", "write_bytes") - written
    activations = activation_megabytes(pair)
    print(f"input                       {batch} x 128")
    print(f"peak of the bare passes     {bare:.0f} MB")
    print(f"one copy of the activations {activations:.0f} MB")
    print(f"compare's peak, beyond that {compared - bare:.0f} MB")
    print(f"ratio to the activations    {(compared - bare) / activations:.2f}")
    print(f"written to disk             {written} bytes")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""The time of `compare_gradients` as a ratio to the bare passes that it runs.

Those are one forward and backward pass of the reference, two of the port, and one forward pass of
the port. `--cpu-time` suits a machine that is busy with other work.
"""

import argparse
import statistics
import time
from functools import partial

import mindspore as ms
import torch
from common import Pair

import parity
from parity.frameworks.torch_side import one_thread

CASES = [
    ("bert", 4, 128, True, 3),
    ("gpt2", 4, 128, True, 3),
    ("bert", 1, 24, True, 3),
    ("bert", 8, 48, False, 15),
    ("bert", 3, 19, False, 21),
]


def projected(result):
    """Any loss costs about the same."""
    tensors = result.values() if hasattr(result, "values") else result
    tensors = tensors if isinstance(result, tuple | dict) else [result]
    return sum((tensor * tensor).sum() for tensor in tensors if hasattr(tensor, "shape"))


def bare(pair):
    result = pair.reference(**{name: torch.tensor(x) for name, x in pair.inputs.items()})
    torch.autograd.grad(projected(result), list(pair.reference.parameters()))
    inputs = {name: ms.Tensor(x) for name, x in pair.inputs.items()}
    projected(pair.port(**inputs)).asnumpy()
    differentiate = ms.grad(
        lambda: projected(pair.port(**inputs)), None, pair.port.trainable_params()
    )
    for _ in range(2):
        differentiate()[0].asnumpy()


def compared(pair):
    result = parity.compare_gradients(pair.reference, pair.port, pair.inputs, limits=pair.limits)
    assert result.passed, str(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time")
    parser.add_argument("--case", type=int, action="append", help="by its number, from 0")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    def seconds(work):
        started = clock()
        work()
        return clock() - started

    print("model             input     bare   compared  ratio")
    for name, batch, length, pretrained, rounds in map(
        CASES.__getitem__, options.case or range(len(CASES))
    ):
        pair = Pair.of(name, batch, length, pretrained)
        works = [partial(work, pair) for work in (bare, compared)]
        with one_thread():
            times = [list(map(seconds, works)) for _ in range((options.rounds or rounds) + 1)][1:]
        floor, taken = map(statistics.median, zip(*times, strict=True))
        print(
            f"{name + ('-pretrained' if pretrained else '-smoke'):16} {batch:2} x {length:<3} "
            f"{floor:7.3f}s {taken:7.3f}s  {taken / floor:5.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The time that finding the causes takes, as a ratio to a comparison of the correct port."""

import statistics
import time
from contextlib import ExitStack

from common import Pair, seconds
from mindspore import nn, ops

import parity

CASES = [("bert", 4, 128, True, 1), ("gpt2", 1, 384, True, 1), ("bert", 3, 19, False, 7)]


def epsilon(block, change):
    change(block.attention_norm, "layer_norm", ops.LayerNorm(-1, -1, 1e-3))


def activation(block, change):
    change(block.feed_forward, "act", nn.SiLU())


def scale(block, change):
    change(block.attention, "scale", 1.0)


def heads(block, change):
    attention = block.attention
    shape = (attention.heads, -1, attention.head_width)
    change(attention, "split_heads", lambda x: x.reshape(len(x), *shape))


def unknown(block, change):
    attention, sound = block.attention, block.attention.attend
    change(attention, "attend", lambda query, *rest: sound(ops.sin(query), *rest))


def diagnosed(pair):
    """The causes, the time that they took, and the time of the whole comparison."""
    began = {}
    result = parity.compare(
        pair.reference,
        pair.port,
        pair.inputs,
        progress=lambda step: began.update({step: time.perf_counter()}),
    )
    causes = sorted({culprit.cause for culprit in result.culprits})
    return causes, time.perf_counter() - began["finding the causes"], result.seconds


def main():
    print("model             input     passing  fault       blocks  diagnosis  whole  causes")
    for name, batch, length, pretrained, rounds in CASES:
        pair = Pair.of(name, batch, length, pretrained)
        passing = statistics.median([seconds(pair.compare) for _ in range(rounds + 2)][1:])
        label = f"{name + ('-pretrained' if pretrained else '-smoke'):16} {batch:2} x {length:<4}"
        for fault in (epsilon, activation, scale, heads, unknown):
            for blocks in ([pair.port.blocks[1]], list(pair.port.blocks)):
                with ExitStack() as undo:

                    def change(cell, attribute, value, undo=undo):
                        undo.callback(setattr, cell, attribute, getattr(cell, attribute))
                        setattr(cell, attribute, value)

                    for block in blocks:
                        fault(block, change)
                    causes, *times = zip(*(diagnosed(pair) for _ in range(rounds)), strict=True)
                part, whole = (statistics.median(column) / passing for column in times)
                print(
                    f"{label} {passing:6.3f}s  {fault.__name__:11} {len(blocks):6}  {part:9.2f}  "
                    f"{whole:5.2f}  {', '.join(causes[0])}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""A small transformer that is cut among ranks in several styles, each with its seeded faults.

The ranks import this module, so it does not import torch.
"""

import os
import signal
import subprocess
import sys

import mindspore as ms
import numpy as np
from mindspore import Parameter, mint, nn, ops
from mindspore.communication import get_group_size, get_rank

TOKENS, WIDTH, INNER, HEADS, DEPTH, LENGTH = 48, 24, 72, 6, 3, 10
HEAD = WIDTH // HEADS


def all_reduce(x):
    return ops.AllReduce()(x)


class Row(nn.Cell):
    """It adds the ranks' terms up itself."""

    def __init__(self, inputs, outputs, ranks, fault):
        super().__init__()
        self.weight = Parameter(ops.zeros((outputs, inputs // ranks)))
        self.bias = Parameter(ops.zeros(outputs))
        self.ranks, self.fault = ranks, fault

    def construct(self, x):
        term = ops.dense(x, self.weight)
        if self.ranks == 1 or self.fault == "missing":
            return term + self.bias
        if self.fault == "bias":
            return all_reduce(term + self.bias)
        total = all_reduce(term)
        if self.fault == "discarded" and get_rank() == 1:
            total = term
        return total / (self.ranks if self.fault == "mean" else 1) + self.bias


class Attention(nn.Cell):
    def __init__(self, ranks, fault):
        super().__init__()
        self.mix = nn.Dense(WIDTH, 3 * WIDTH // ranks)
        self.out = Row(WIDTH, WIDTH, ranks, fault.removeprefix("out-"))
        self.scale = (WIDTH // ranks if fault == "scale" else HEAD) ** -0.5

    def construct(self, x, mask):
        q, k, v = (
            part.reshape(*x.shape[:2], -1, HEAD).swapaxes(1, 2)
            for part in ops.chunk(self.mix(x), 3, -1)
        )
        scores = q @ k.swapaxes(-1, -2) * self.scale + (mask[:, None, None] - 1) * 1e9
        return self.out((ops.softmax(scores, -1) @ v).swapaxes(1, 2).reshape(*x.shape[:2], -1))


class Widening(nn.Cell):
    """It holds the activation, which the reference's layer does not."""

    def __init__(self, ranks):
        super().__init__()
        self.weight = Parameter(ops.zeros((INNER // ranks, WIDTH)))
        self.bias = Parameter(ops.zeros(INNER // ranks))

    def construct(self, x):
        return ops.relu(ops.dense(x, self.weight, self.bias))


class FeedForward(nn.Cell):
    """Its second layer is a plain Dense on flat rows, and it adds the terms up."""

    def __init__(self, ranks, fault):
        super().__init__()
        self.up = Widening(ranks)
        self.down = nn.Dense(INNER // ranks, WIDTH)
        self.ranks, self.fault = ranks, fault.removeprefix("down-") * fault.startswith("down-")

    def construct(self, x):
        term = self.down(self.up(x).reshape(-1, INNER // self.ranks)).reshape(x.shape)
        if self.ranks == 1 or self.fault == "missing":
            return term
        total = all_reduce(term)
        if self.fault == "twice":
            total = all_reduce(total)
        return total / self.ranks if self.fault == "mean" else total


class Block(nn.Cell):
    def __init__(self, ranks, fault):
        super().__init__()
        self.first, self.second = (nn.LayerNorm([WIDTH], epsilon=1e-5) for _ in range(2))
        self.attention = Attention(ranks, fault)
        self.ffn = FeedForward(ranks, fault)
        self.ranks, self.fault = ranks, fault

    def construct(self, x, mask):
        x = x + self.attention(self.first(x), mask)
        if self.fault == "residual":
            term = self.ffn.down(self.ffn.up(self.second(x)))
            return all_reduce(x + term)
        if self.fault == "sequence":  # no fault: each rank normalises some of the positions
            own = self.second(ops.chunk(x, self.ranks, 1)[get_rank()])
            return x + self.ffn(ops.cat(ops.chunk(ops.AllGather()(own), self.ranks, 0), 1))
        return x + self.ffn(self.second(x))


class Lookup(nn.Cell):
    def __init__(self, ranks, fault):
        super().__init__()
        self.table = Parameter(ops.zeros((TOKENS // ranks, WIDTH)))
        self.ranks, self.fault = ranks, fault

    def construct(self, ids):
        if self.ranks == 1:
            return self.table[ids]
        count = TOKENS // self.ranks
        local = ids - get_rank() * count
        held = ops.clamp(local, 0, count - 1)
        rows = self.table[held] * (held == local).float()[..., None]
        return rows if self.fault == "lookup-missing" else all_reduce(rows)


class Head(nn.Cell):
    def __init__(self, ranks, fault):
        super().__init__()
        self.dense = nn.Dense(WIDTH, TOKENS // ranks, has_bias=False)
        self.ranks, self.fault = ranks, fault

    def construct(self, x):
        own = self.dense(x)
        if self.ranks == 1 or self.fault == "ungathered":
            return own
        stacked = ops.AllGather()(own)
        if self.fault == "gather":
            return stacked.reshape(*x.shape[:2], -1)
        return ops.cat(ops.chunk(stacked, self.ranks, 0), -1)


class Model(nn.Cell):
    """A fault in a block is in those of ``faulty``."""

    def __init__(self, ranks=1, fault="", faulty=(1,)):
        super().__init__()
        self.lookup = Lookup(ranks, fault)
        self.blocks = nn.CellList([Block(ranks, fault * (n in faulty)) for n in range(DEPTH)])
        self.last = nn.LayerNorm([WIDTH], epsilon=1e-5)
        self.head = Head(ranks, fault)

    def construct(self, ids, attention_mask):
        x = self.lookup(ids)
        for block in self.blocks:
            x = block(x, attention_mask.float())
        return self.head(self.last(x))


def shard(state, rank, ranks, skip=""):
    """Only what parity's own cut would get wrong."""
    own = dict(state)
    for name, whole in state.items():
        if skip and name.startswith(skip):
            continue
        if ".mix." in name:
            own[name] = np.concatenate([np.split(part, ranks)[rank] for part in np.split(whole, 3)])
        if name.endswith("down.bias"):
            own[name] = whole * (rank == 0)
    return own


class Stage(nn.Cell):
    """Its blocks are numbered from 0."""

    def __init__(self, count, is_first, is_last, fault=""):
        super().__init__()
        self.lookup = Lookup(1, "") if is_first else None
        self.blocks = nn.CellList([Block(1, "") for _ in range(count)])
        self.last = nn.LayerNorm([WIDTH], epsilon=1e-5) if is_last and fault != "no-norm" else None
        self.head = Head(1, "") if is_last else None
        self.fault = fault

    def construct(self, ids, attention_mask):
        x = ids if self.lookup is None else self.lookup(ids)
        for block in self.blocks:
            x = block(x, attention_mask.float())
        if self.head is None:
            return x.astype(ms.float16).float() if self.fault == "narrow" else x
        return self.head(x if self.last is None else self.last(x))


def renumbered(state, first):
    kept = {name: array for name, array in state.items() if not name.startswith("blocks.")}
    for number in range(first, DEPTH):
        prefix = f"blocks.{number}."
        for name in (name for name in state if name.startswith(prefix)):
            kept[f"blocks.{number - first}.{name.removeprefix(prefix)}"] = state[name]
    return kept


def reducing(change):
    """A reducer that gives ``change(name, gradient)``."""
    return lambda parameters: (
        lambda gradients: [
            change(parameter.name, gradient)
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]
    )


def mean(gradient):
    return all_reduce(gradient) / get_group_size()


def one_step(mean):
    def make(network, optimizer):
        ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=mean)
        return nn.TrainOneStepCell(network, optimizer)

    return make


def sockets(seat):
    import psutil

    msrun = psutil.Process().parent()
    return [
        (found.status, found.laddr.ip, found.raddr and found.raddr.ip)
        for process in (msrun, *msrun.children())
        for found in process.net_connections("inet")
    ]


def added(number, seat):
    seat.meet()
    return float(all_reduce(ops.ones(1) * number * (seat.rank + 1)))


def raises(seat):
    raise ValueError("no such width")


def dies(note, seat):
    if seat.rank == 1:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(90)"])
        note.write_text(str(child.pid))
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    return added(1, seat)


def waits_alone(seat):
    return seat.rank and all_reduce(ops.ones(1)).asnumpy()


def rotating(parameters):
    """It swaps the two gradients of the last norm."""

    def reduce(gradients):
        *others, gamma, beta, head = map(mean, gradients)
        return (*others, beta, gamma, head)

    return reduce


def by_hooks(network, optimizer):
    for parameter in optimizer.parameters:
        parameter.register_hook(mean)
    return lambda *batch: optimizer(ms.grad(network, None, optimizer.parameters)(*batch))


class Norm(nn.Cell):
    """An RMS norm over channels that lie on several ranks."""

    def __init__(self, ranks, fault):
        super().__init__()
        self.gain = Parameter(ops.ones(INNER // ranks))
        self.divisor = 1 if fault == "statistic" else ranks

    def construct(self, x):
        square = (x * x).mean(-1, True)
        mint.distributed.all_reduce(square)
        return x * ops.rsqrt(square / self.divisor + 1e-7) * self.gain


class Mixer(nn.Cell):
    """A convolution, a norm and a head that is tied to the embedding, all cut."""

    def __init__(self, ranks, fault=""):
        super().__init__()
        self.lookup = Lookup(ranks, "")
        self.conv = nn.Conv2d(WIDTH, INNER // ranks, (1, 3), has_bias=True)
        self.norm = Norm(ranks, fault)
        self.out = Row(INNER, WIDTH, ranks, fault)
        self.head = Head(ranks, "")
        self.head.dense.weight = self.lookup.table

    def construct(self, ids):
        x = self.conv(self.lookup(ids).swapaxes(1, 2)[:, :, None])[:, :, 0].swapaxes(1, 2)
        return self.head(self.out(self.norm(x)))

"""A reference, and right and wrong ways to spread its port over ranks."""

from functools import partial

import mindspore as ms
import numpy as np
import psutil
import torch
from mindspore import nn

import parity
from parity.capture.inputs import Feed
from parity.frameworks import torch_side
from parity.frameworks.devices import Device
from parity.harness.checkpoints import seed_weights
from parity.ranks.declaration import DataParallel, Pipeline, TensorParallel
from parity.ranks.subject import Subject
from tests import ranks_ports as ports
from tests.ranks_ports import DEPTH, HEAD, INNER, LENGTH, TOKENS, WIDTH, Model

CPU = Device("cpu")


class Layer(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.n1, self.n2 = torch.nn.LayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH)
        widths = [3 * WIDTH] if fused else [WIDTH] * 3
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(WIDTH, width) for width in widths)
        self.o = torch.nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = torch.nn.Linear(WIDTH, INNER), torch.nn.Linear(INNER, WIDTH)

    def forward(self, x, mask):
        normed = self.n1(x)
        joined = torch.cat([projection(normed) for projection in self.qkv], -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in joined.chunk(3, -1))
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        return x + self.fc2(self.fc1(self.n2(x)).relu())


class Reference(torch.nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.wte = torch.nn.Embedding(TOKENS, WIDTH)
        self.h = torch.nn.ModuleList(Layer(fused) for _ in range(DEPTH))
        self.ln_f = torch.nn.LayerNorm(WIDTH)
        self.lm_head = torch.nn.Linear(WIDTH, TOKENS, bias=False)

    def forward(self, ids, attention_mask):
        x = self.wte(ids)
        for layer in self.h:
            x = layer(x, attention_mask)
        return self.lm_head(self.ln_f(x))


INPUTS = {
    "ids": np.random.default_rng(0).integers(TOKENS, size=(4, LENGTH)),
    "attention_mask": (np.arange(LENGTH) < np.array([[10], [7], [10], [4]])).astype(np.int64),
}


def seeded(fused=False):
    reference = Reference(fused)
    seed_weights(torch_side.TorchAdapter(reference))
    return reference


def subject_of(reference):
    theirs, cell = torch_side.TorchAdapter(reference), Model()
    mapping = parity.load_weights(reference, cell, INPUTS)
    feed = Feed.of(INPUTS, (theirs,))
    return Subject(theirs, feed, lambda: Model(), (), cell, lambda: mapping, [], parity.Excuses())


def culprits(result):
    return [(culprit.path, culprit.rank, culprit.cause) for culprit in result.culprits]


def tensor(fault="", weights=ports.shard, faulty=(1,)):
    return TensorParallel(lambda ranks: Model(ranks, fault, faulty), weights=weights)


def cut(names, how):
    """The right shards, but for those of these names, which ``how(whole, rank)`` gives."""

    def weights(state, rank, ranks):
        wrong = {name: how(state[name], rank) for name in state if name.startswith(names)}
        return {**ports.shard(state, rank, ranks), **wrong}

    return tensor(weights=weights)


def stages(counts=(1, 2), firsts=(0, 1), fault=""):
    return Pipeline(
        lambda rank: ports.Stage(counts[rank], rank == 0, rank == 1, fault),
        weights=lambda state, rank, ranks: ports.renumbered(state, firsts[rank]),
    )


def reducer(change):
    return DataParallel(reducer=ports.reducing(change))


def logits_loss(logits):
    return (logits[:, :4] ** 2).mean()


RIGHT = {
    "data": DataParallel(),
    "data, by hand": reducer(lambda name, gradient: ports.all_reduce(gradient / 2)),
    "data, TrainOneStepCell": DataParallel(step=ports.one_step(mean=True)),
    "data, own loss and split": DataParallel(
        reducer=ports.reducing(lambda name, gradient: ports.mean(gradient)),
        loss=logits_loss,
        split=lambda inputs, rank, ranks: {k: v[rank::ranks] for k, v in inputs.items()},
    ),
    "data, by hooks": DataParallel(step=ports.by_hooks),
    "tensor": tensor(),
    "tensor, split sequence": tensor("sequence"),
    "tensor, logits in parts": tensor("ungathered"),
    "tensor, all the other way round": cut(
        ("blocks.1.ffn.up", "blocks.1.ffn.down.weight"),
        lambda whole, rank: np.split(whole, 2, whole.shape.index(INNER))[1 - rank],
    ),
    "pipeline": stages(),
}

UP, DOWN, OUT = "blocks.1.ffn.up", "blocks.1.ffn.down", "blocks.1.attention.out"
FFN, MIX = "blocks.1.ffn", "blocks.1.attention.mix"
FAULTS = {
    "no reducer": (reducer(lambda name, gradient: gradient), "", 0, "missing-all-reduce"),
    "a layer left out": (
        reducer(lambda name, gradient: gradient if name.startswith(UP) else ports.mean(gradient)),
        *(UP, 0, "missing-all-reduce"),
    ),
    "one rank keeps its own": (
        reducer(
            lambda name, gradient: (ports.mean(gradient), gradient)[
                name.startswith(DOWN) and ports.get_rank() == 1
            ]
        ),
        *(DOWN, 1, "missing-all-reduce"),
    ),
    "the reducer's default": (
        DataParallel(reducer=nn.DistributedGradReducer),
        *("", 0, "sum-for-mean"),
    ),
    "the context's default": (DataParallel(step=ports.one_step(False)), "", 0, "sum-for-mean"),
    "eight cards assumed": (
        reducer(lambda name, gradient: ports.all_reduce(gradient) / 8),
        *("", 0, "wrong-degree"),
    ),
    "half precision on the way": (
        reducer(lambda name, gradient: ports.all_reduce(gradient.astype(ms.float16)).float() / 2),
        *("", 0, "precision"),
    ),
    "a gradient dropped": (
        reducer(lambda name, gradient: ports.mean(gradient) * (name != "last.beta")),
        *("last", 0, "no-update"),
    ),
    "two gradients swapped": (DataParallel(reducer=ports.rotating), "last", 0, "gradient-order"),
    "rank 0's gradient for all": (
        reducer(lambda name, gradient: ports.all_reduce(gradient * (ports.get_rank() == 0))),
        *("", 0, "missing-all-reduce"),
    ),
    "the same data": (
        DataParallel(
            reducer=ports.reducing(lambda name, gradient: ports.mean(gradient)),
            split=lambda inputs, rank, ranks: {k: v[:2] for k, v in inputs.items()},
        ),
        *("", 1, "wrong-shard"),
    ),
    "no all-reduce in the layer": (tensor("out-missing"), OUT, 0, "missing-all-reduce"),
    "no all-reduce in the caller": (tensor("down-missing"), FFN, 0, "missing-all-reduce"),
    "nor in the last block": (
        tensor("down-missing", faulty=(2,)),
        *("blocks.2.ffn", 0, "missing-all-reduce"),
    ),
    "nor in the embedding": (tensor("lookup-missing"), "lookup", 0, "missing-all-reduce"),
    "one rank drops the sum": (tensor("out-discarded"), OUT, 1, "missing-all-reduce"),
    "a mean in the layer": (tensor("out-mean"), OUT, 0, "mean-for-sum"),
    "a mean in the caller": (tensor("down-mean"), FFN, 0, "mean-for-sum"),
    "a sum of sums": (tensor("down-twice"), FFN, 0, "sum-for-mean"),
    "the bias in the sum": (tensor("out-bias"), OUT, 0, "repeated-bias"),
    "a whole bias on each rank": (cut(f"{DOWN}.bias", lambda w, rank: w), FFN, 0, "repeated-bias"),
    "the residual in the sum": (tensor("residual"), "blocks.1", 0, "residual"),
    "a gather reshaped": (tensor("gather"), "head", 0, "gather-order"),
    "the scale of a shard": (tensor("scale"), "blocks.1.attention", 0, "unknown"),
    "the first rows twice": (cut(UP, lambda w, rank: np.split(w, 2)[0]), UP, 1, "wrong-shard"),
    "the last columns twice": (
        cut(f"{DOWN}.weight", lambda whole, rank: np.split(whole, 2, 1)[1]),
        *(DOWN, 0, "wrong-shard"),
    ),
    "rows swapped": (cut(UP, lambda w, rank: np.split(w, 2)[1 - rank]), UP, 0, "wrong-shard"),
    "columns swapped": (
        cut(f"{OUT}.weight", lambda whole, rank: np.split(whole, 2, 1)[1 - rank]),
        *(OUT, 0, "wrong-shard"),
    ),
    "columns interleaved": (
        cut(f"{DOWN}.weight", lambda whole, rank: whole[:, rank::2]),
        *(DOWN, 0, "wrong-shard"),
    ),
    "tokens swapped": (
        cut("lookup", lambda whole, rank: np.split(whole, 2)[1 - rank]),
        *("lookup", 0, "wrong-shard"),
    ),
    "logits swapped": (
        cut("head", lambda whole, rank: np.split(whole, 2)[1 - rank]),
        *("head.dense", 0, "wrong-shard"),
    ),
    "rank 0's bias": (cut(f"{UP}.bias", lambda w, rank: np.split(w, 2)[0]), UP, 1, "wrong-shard"),
    "a reshape for a slice": (
        cut(f"{DOWN}.weight", lambda whole, rank: whole.reshape(2, WIDTH, -1)[rank]),
        *(DOWN, 0, "wrong-shard"),
    ),
    "fused, cut in one piece": (
        tensor(weights=partial(ports.shard, skip=MIX)),
        MIX,
        0,
        "wrong-shard",
    ),
    "loaded on rank 0 only": (
        cut(f"{OUT}.weight", lambda whole, rank: np.split(whole, 2, 1)[rank] + rank / 8),
        *(OUT, 1, "weight-not-loaded"),
    ),
    "not a number": (
        cut(f"{OUT}.bias", lambda w, rank: w * (1, np.nan)[rank]),
        OUT,
        1,
        "non-finite",
    ),
    "a layer between the stages": (stages((1, 1), (0, 2)), "", 1, "missing-layer"),
    "a layer in both stages": (stages((2, 2), (0, 1)), "blocks.0", 1, "repeated-layer"),
    "a stage counts from 0": (stages((2, 1), (0, 0)), "blocks.0", 1, "wrong-shard"),
    "no last norm": (stages(fault="no-norm"), "", 1, "missing-layer"),
    "handed on in half precision": (stages(fault="narrow"), "", 0, "unknown"),
}


def launched(cluster):
    cluster.run(partial(ports.added, 1))
    (keeper,) = (p for p in psutil.Process().children() if str(cluster.folder) in p.cmdline())
    return keeper, [keeper, *keeper.children(recursive=True)]


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

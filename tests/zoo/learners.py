"""Small ports whose backward passes are unusual. Each builder takes the name of a fault, or ""."""

import mindspore as ms
import numpy as np
import torch
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional

from tests.zoo import copy, put
from tests.zoo.quick import X, cell, dense, module, norm

stop = ops.stop_gradient


def held(tensor, **options):
    return ms.Parameter(ms.Tensor(tensor.detach().numpy().copy()), **options)


def recurrent(fault=""):
    """One cell called at every step, with its gates split where the reference fuses them."""

    def forward(self, x):
        state, states = x.new_zeros(len(x), 12), []
        for step in x.unbind(1):
            keep, new = self.gates(torch.cat([step, state], -1)).chunk(2, -1)
            state = keep.sigmoid() * state + (1 - keep.sigmoid()) * functional.softsign(new)
            states.append(state)
        return self.out(torch.stack(states, 1))

    def advance(self, step, state):
        both = ops.cat([step, stop(state) if fault == "gates blind to the past" else state], -1)
        keep, new = ops.sigmoid(self.keep(both)), self.new(both)
        return keep * state + (1 - keep) * new / (1 + new.abs())

    def construct(self, x):
        state, states = ops.zeros((len(x), 12)), []
        for number in range(x.shape[1]):
            state = self.tick(x[:, number], state)
            states.append(state)
            if fault == "truncated" and number == 3:
                state = stop(state)
        return self.read(ops.stack(states, 1))

    reference = module(forward, gates=tnn.Linear(28, 24), out=tnn.Linear(12, 5))
    halves = [nn.Dense(28, 12) for _ in range(2)]
    for half, weight, bias in zip(
        halves, reference.gates.weight.chunk(2), reference.gates.bias.chunk(2), strict=True
    ):
        put(half.weight, weight)
        put(half.bias, bias)
    tick = cell(advance, keep=halves[0], new=halves[1])
    return reference, cell(construct, tick=tick, read=dense(reference.out)), (X,)


def siamese(fault=""):
    """One encoder on two views, one of them detached, beside a teacher that is not trained."""

    def forward(self, x):
        first, second = self.encoder(x), self.encoder(x.flip(1))
        with torch.no_grad():
            taught = self.teacher(x)
        return (self.predictor(first) * second.detach()).mean(-1), first * second * taught

    def construct(self, x):
        first = self.tower(x)
        second = (self.spare if fault == "two towers" else self.tower)(x.flip((1,)))
        taught = self.master(x) if fault == "teacher learns" else stop(self.master(x))
        target = second if fault == "target learns" else stop(second)
        second = stop(second) if fault == "stopped everywhere" else second
        return (self.guess(first) * target).mean(-1), first * second * taught

    parts = {name: tnn.Linear(16, 16) for name in ("encoder", "predictor", "teacher")}
    reference = module(forward, **parts)
    cells = {"tower": reference.encoder, "guess": reference.predictor, "master": reference.teacher}
    if fault == "two towers":
        cells["spare"] = reference.encoder
    return reference, cell(construct, **{n: dense(m) for n, m in cells.items()}), (X,)


def quantised(fault=""):
    """A codebook with a straight-through estimator and a commitment loss."""

    def quantise(self, z):
        codes = self.book((z[..., None, :] - self.book.weight).square().sum(-1).argmin(-1))
        loss = (codes - z.detach()).square().mean() + 0.25 * (codes.detach() - z).square().mean()
        return z + (codes - z).detach(), loss

    def snap(self, z):
        gaps = ((z[..., None, :] - self.table.embedding_table) ** 2).sum(-1)
        codes = self.table(ops.argmin(gaps, -1))
        near, far = (0.25, 1) if fault == "weights of the losses swapped" else (1, 0.25)
        loss = near * ((codes - stop(z)) ** 2).mean() + far * ((stop(codes) - z) ** 2).mean()
        return codes if fault == "no estimator" else z + stop(codes - z), loss

    def forward(self, x):
        codes, loss = self.quantiser(self.encode(x))
        return self.decode(codes), loss

    def construct(self, x):
        codes, loss = self.middle(self.ends[0](x))
        return self.ends[1](codes), loss

    quantiser = module(quantise, book=tnn.Embedding(10, 6))
    reference = module(
        forward, encode=tnn.Linear(16, 6), quantiser=quantiser, decode=tnn.Linear(6, 16)
    )
    middle = cell(snap, table=copy(nn.Embedding(10, 6), quantiser.book))
    ends = nn.CellList([dense(reference.encode), dense(reference.decode)])
    return reference, cell(construct, ends=ends, middle=middle), (X,)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.3 * gradient


class Against(nn.Cell):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def construct(self, x):
        return x * 1

    def bprop(self, x, out, dout):
        return (self.factor * dout,)


def adversarial(fault=""):
    """A second head behind a layer that reverses the gradient."""

    def forward(self, x):
        features = self.body(x).relu()
        return self.label(features), self.domain(self.reverse(features))

    def construct(self, x):
        features = self.trunk(x)
        return self.task(features), self.critic(features)

    heads = {"label": tnn.Linear(12, 4), "domain": tnn.Linear(12, 2)}
    reverse = module(lambda self, x: Reverse.apply(x))
    reference = module(forward, body=tnn.Linear(16, 12), reverse=reverse, **heads)
    turn = Against(-1.0 if fault == "factor" else -0.3)
    turn = cell(lambda self, x: x * 1) if fault == "no reversal" else turn
    port = cell(
        construct,
        trunk=nn.SequentialCell(dense(reference.body), nn.ReLU()),
        task=dense(reference.label),
        critic=nn.SequentialCell(turn, dense(reference.domain)),
    )
    return reference, port, (X,)


def fresh_mixer(fault=""):
    """As it is built: norms of 1 and 0, a token and an adapter of 0, and scales of one number."""

    class Layer(tnn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.group = tnn.Conv1d(16, 16, 3, padding=1), tnn.GroupNorm(16, 16)
            self.left, self.right = tnn.LayerNorm(16), tnn.LayerNorm(16)
            self.down, self.up = tnn.Linear(16, 4, bias=False), tnn.Linear(4, 16, bias=False)
            self.mix = tnn.Linear(16, 16)
            self.scales = tnn.ParameterList(torch.full((16,), 0.5) for _ in range(2))
            tnn.init.zeros_(self.up.weight)

        def forward(self, x):
            x = x + self.scales[0] * self.group(self.conv(x.mT)).mT
            return x + self.scales[1] * self.mix(self.left(x)) + self.up(self.down(self.right(x)))

    class Stage(nn.Cell):
        def __init__(self, source, fault):
            super().__init__()
            self.late = held(source.scales[1], requires_grad=fault != "scale frozen")
            self.early = held(source.scales[0])
            self.slide = nn.Conv1d(16, 16, 3, has_bias=True)
            put(self.slide.weight, source.conv.weight.reshape(self.slide.weight.shape))
            put(self.slide.bias, source.conv.bias)
            self.even = nn.GroupNorm(16, 16)
            self.a, self.stir = norm(source.left), dense(source.mix)
            self.b = self.a if fault == "one norm for two" else norm(source.right)
            self.thin, self.wide = held(source.down.weight.T), held(source.up.weight.T)
            self.fault = fault

        def construct(self, x):
            x = x + self.early * self.even(self.slide(x.swapaxes(1, 2))).swapaxes(1, 2)
            wide = stop(self.wide) if self.fault == "adapter stopped" else self.wide
            return x + self.b(x) @ self.thin @ wide + self.late * self.stir(self.a(x))

    def forward(self, x):
        return self.layers(torch.cat([self.token.expand(len(x), 1, 16), x], 1))[:, 0]

    def construct(self, x):
        return self.stages(ops.cat([ops.tile(self.lead[None, None], (len(x), 1, 1)), x], 1))[:, 0]

    reference = module(forward, layers=tnn.Sequential(Layer(), Layer()))
    reference.token = tnn.Parameter(torch.zeros(1, 1, 16))
    stages = [Stage(layer, fault * (n == 0)) for n, layer in enumerate(reference.layers)]
    lead = held(torch.zeros(16), requires_grad=fault != "token frozen")
    return reference, cell(construct, stages=nn.SequentialCell(stages), lead=lead), (X,)


def experts(fault=""):
    """The reference gives each expert its own tokens. The port gives all of them to each."""

    def forward(self, x):
        rows = self.entry(x).flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        result = torch.zeros_like(rows)
        for number, expert in enumerate((self.first, self.second, self.third)):
            own = chosen == number
            result[own] = expert(rows[own]) * weights[own, None]
        return result

    def choose(self, rows):
        odds = ops.softmax(self.score(rows), -1)
        weights = odds * (odds == odds.max(-1, keepdims=True)).astype(ms.float32)
        return ms.Tensor(weights.asnumpy()) if fault == "routed in NumPy" else weights

    def construct(self, x):
        rows = self.door(x).reshape(-1, 16)
        weights = self.usher(rows)
        return sum(expert(rows) * weights[:, n : n + 1] for n, expert in enumerate(self.team))

    parts = {name: tnn.Linear(16, 16) for name in ("entry", "first", "second", "third")}
    reference = module(forward, router=tnn.Linear(16, 3), **parts)
    team = nn.CellList([dense(part) for part in list(parts.values())[1:]])
    team[2].bias.requires_grad = fault != "an expert's bias frozen"
    usher = cell(choose, score=dense(reference.router))
    return reference, cell(construct, door=dense(reference.entry), usher=usher, team=team), (X,)


def tagger(fault=""):
    """The frameworks' own LSTMs, on an embedding with a padding row and a head tied in code."""

    def forward(self, ids):
        return self.lstm(self.words(ids))[0] @ self.words.weight.T

    def construct(self, ids):
        x = self.table(ids)
        if fault != "padding row":
            x = ops.where((ids == 1)[..., None], stop(x), x)
        table = self.table.embedding_table
        return self.memory(x)[0] @ (table.data if fault == "head reads the data" else table).T

    words, lstm = tnn.Embedding(20, 8, padding_idx=1), tnn.LSTM(8, 8, batch_first=True)
    reference = module(forward, words=words, lstm=lstm)
    memory = nn.LSTM(8, 8, batch_first=True)
    for name, parameter in memory.parameters_and_names():
        put(parameter, getattr(lstm, parameter.name.rpartition(".")[2] or name))
    port = cell(construct, table=copy(nn.Embedding(20, 8), words), memory=memory)
    return reference, port, (np.random.default_rng(0).integers(0, 6, (3, 7)),)


FAULTS = {
    recurrent: {
        "gates blind to the past": ("tick", "stop-gradient"),
        "truncated": ("", "stop-gradient"),
    },
    siamese: {
        "two towers": ("spare", "untied-parameter"),
        "teacher learns": ("", "missing-stop-gradient"),
        "target learns": ("", "missing-stop-gradient"),
        "stopped everywhere": ("", "stop-gradient"),
    },
    quantised: {
        "weights of the losses swapped": ("middle", "unknown"),
        "no estimator": ("middle", "missing-stop-gradient"),
    },
    adversarial: {"factor": ("critic.0", "bprop"), "no reversal": ("critic.0", "bprop")},
    fresh_mixer: {
        "scale frozen": ("stages.0", "frozen-parameter"),
        "token frozen": ("", "frozen-parameter"),
        "adapter stopped": ("stages.0", "stop-gradient"),
    },
    experts: {
        "routed in NumPy": ("usher", "stop-gradient"),
        "an expert's bias frozen": ("team.2", "frozen-parameter"),
    },
    tagger: {
        "padding row": ("table", "padding-row"),
        "head reads the data": ("", "stop-gradient"),
    },
}
"""For each builder and fault, the culprit and the cause. They are model-labelled."""

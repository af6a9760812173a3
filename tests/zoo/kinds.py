"""Ports of less usual architectures, with names of their own. Each builds both sides and inputs."""

import numpy as np
import torch
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional as tf

from tests.zoo import seeded
from tests.zoo.loading import bare, drawn
from tests.zoo.quick import X, cell, module

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)


def holding(model, **parameters):
    for name, parameter in parameters.items():
        setattr(model, name, parameter)
    return model


def frozen(model):
    for parameter in model.get_parameters():
        parameter.requires_grad = False
    return model


def u_net():
    """Transposed convolutions, group norms, PReLU, and 1 x 1 convolutions as dense layers."""

    def forward(s, x):
        top = s.act(s.norm(s.stem(x)))
        low = s.down(top)
        low = low * s.excite(s.squeeze(low.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return s.out(torch.cat([s.up(low), top], 1))

    def construct(s, x):
        top = s.bend(s.level(s.first(x)))
        low = s.fall(top)
        low = low * ops.sigmoid(s.wide(ops.relu(s.slim(low.mean((2, 3))))))[..., None, None]
        return s.last(ops.cat([s.rise(low), top], 1))

    reference = module(
        forward,
        stem=tnn.Conv2d(3, 8, 3, padding=1),
        norm=tnn.GroupNorm(2, 8),
        act=tnn.PReLU(8),
        down=tnn.Conv2d(8, 8, 2, 2),
        squeeze=tnn.Conv2d(8, 4, 1),
        excite=tnn.Conv2d(4, 8, 1),
        up=tnn.ConvTranspose2d(8, 8, 2, 2),
        out=tnn.Conv2d(16, 1, 1),
    )
    port = cell(
        construct,
        last=nn.Conv2d(16, 1, 1, has_bias=True),
        rise=nn.Conv2dTranspose(8, 8, 2, 2, "valid", has_bias=True),
        fall=nn.Conv2d(8, 8, 2, 2, "valid", has_bias=True),
        wide=nn.Dense(4, 8),
        slim=nn.Dense(8, 4),
        bend=nn.PReLU(8),
        level=nn.GroupNorm(2, 8),
        first=nn.Conv2d(3, 8, 3, has_bias=True),
    )
    return reference, port, (IMAGES,)


def adapters():
    """Low-rank adapters, one half at zero, beside frozen layers."""

    def layer():
        parts = {"lora_A": tnn.Linear(16, 2, False), "lora_B": tnn.Linear(2, 16, False)}
        block = module(
            lambda s, x: s.norm(x + s.base(x) + s.lora_B(s.lora_A(x))),
            base=tnn.Linear(16, 16),
            norm=tnn.LayerNorm(16),
            **parts,
        )
        tnn.init.zeros_(block.lora_B.weight)
        for part in (block.base, block.norm):
            part.requires_grad_(False)
        return block

    def storey():
        return cell(
            lambda s, x: s.level(x @ s.thin @ s.thick + s.main(x) + x),
            thick=bare(2, 16),
            thin=bare(16, 2),
            main=frozen(nn.Dense(16, 16)),
            level=frozen(nn.LayerNorm((16,), epsilon=1e-5)),
        )

    return tnn.Sequential(layer(), layer()), nn.SequentialCell(storey(), storey()), (X,)


def recurrent():
    """Two bidirectional layers, an LSTM cell written out, and a scalar temperature."""

    def forward(s, x):
        state = None
        for step in s.encoder(x)[0].unbind(1)[:3]:
            state = s.decoder(step, state)
        return state[0] * s.log_scale.exp()

    def construct(s, x):
        h = c = ops.zeros((3, 6))
        for step in ops.unbind(s.reader(x)[0], 1)[:3]:
            i, f, g, o = ops.chunk(s.own(h) + s.given(step), 4, -1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
        return h * ops.exp(s.heat)

    options = {"num_layers": 2, "batch_first": True, "bidirectional": True}
    reference = module(forward, encoder=tnn.GRU(16, 8, **options), decoder=tnn.LSTMCell(16, 6))
    port = cell(
        construct,
        heat=bare(1),
        own=nn.Dense(6, 24),
        given=nn.Dense(16, 24),
        reader=nn.GRU(16, 8, **options),
    )
    return holding(reference, log_scale=drawn()), port, (X,)


def state_space():
    """A depthwise convolution, and parameters that pass through functions before they act."""

    def forward(s, x):
        u, gate = s.in_proj(x).chunk(2, -1)
        u = s.conv1d(u.transpose(1, 2))[..., :7].transpose(1, 2)
        rate = (u + s.dt_bias).sigmoid() * -s.A_log.exp()
        return s.out_proj((rate.exp() * u + s.D * u) * tf.silu(gate))

    def construct(s, x):
        u = s.smear(s.signal(x).swapaxes(1, 2))[..., :7].swapaxes(1, 2)
        decay = -ops.exp(s.p)
        y = s.q * u + ops.exp(decay * ops.sigmoid(u + s.r)) * u
        return s.back(y * ops.silu(s.valve(x)))

    reference = module(
        forward,
        in_proj=tnn.Linear(16, 24, False),
        conv1d=tnn.Conv1d(12, 12, 3, padding=2, groups=12),
        out_proj=tnn.Linear(12, 16),
    )
    port = cell(
        construct,
        **{name: bare(12) for name in "pqr"},
        valve=nn.Dense(16, 12, has_bias=False),
        signal=nn.Dense(16, 12, has_bias=False),
        smear=nn.Conv1d(12, 12, 3, 1, "pad", 2, group=12, has_bias=True),
        back=nn.Dense(12, 16),
    )
    return holding(reference, A_log=drawn(12), D=drawn(12), dt_bias=drawn(12)), port, (X,)


def experts(is_stacked, stacks):
    """A soft mixture. Either side holds its experts in one stack, or one by one."""

    def forward(s, x):
        each = s.stack if is_stacked else [expert.weight for expert in s.experts]
        shares = s.router(x).softmax(-1)
        return sum(shares[..., n, None] * tf.linear(x, each[n]).relu() for n in range(3))

    def construct(s, x):
        shares = ops.softmax(s.picker(x), -1)
        made = [ops.dense(x, s.pile[n]) if stacks else s.crew[n](x) for n in range(3)]
        return sum(shares[..., n : n + 1] * ops.relu(made[n]) for n in range(3))

    reference = module(forward, router=tnn.Linear(16, 3))
    if is_stacked:
        reference.stack = drawn(3, 8, 16)
    else:
        reference.experts = tnn.ModuleList(tnn.Linear(16, 8, False) for _ in range(3))
    crew = nn.CellList([nn.Dense(16, 8, has_bias=False) for _ in range(3)])
    held = {"pile": bare(3, 8, 16)} if stacks else {"crew": crew}
    return reference, cell(construct, picker=nn.Dense(16, 3), **held), (X,)


def shared_layers():
    """One layer run three times, which the port holds three times, and a factored embedding."""

    def forward(s, ids):
        x = s.widen(s.table(ids))
        for _ in range(3):
            x = s.norm(x + s.layer(x).relu())
        return tf.linear(s.narrow(x), s.table.weight, s.bias)

    def construct(s, ids):
        x = s.grow(s.words(ids))
        for step, level in zip(s.steps, s.levels, strict=True):
            x = level(x + ops.relu(step(x)))
        return s.guess(s.shrink(x))

    reference = module(
        forward,
        table=tnn.Embedding(30, 6),
        widen=tnn.Linear(6, 16),
        layer=tnn.Linear(16, 16),
        norm=tnn.LayerNorm(16),
        narrow=tnn.Linear(16, 6),
    )
    port = cell(
        construct,
        words=nn.Embedding(30, 6),
        grow=nn.Dense(6, 16),
        steps=nn.CellList([nn.Dense(16, 16) for _ in range(3)]),
        levels=nn.CellList([nn.LayerNorm((16,), epsilon=1e-5) for _ in range(3)]),
        shrink=nn.Dense(16, 6),
        guess=nn.Dense(6, 30),
    )
    return holding(reference, bias=drawn(30)), port, (np.arange(14).reshape(2, 7),)


class NormedConvolution(nn.Cell):
    """Weight norm, written out."""

    def __init__(self, inputs, outputs, names=("length", "heading")):
        super().__init__()
        self.names = names
        self.shift = bare(outputs)
        setattr(self, names[0], bare(outputs, 1, 1))
        setattr(self, names[1], bare(outputs, inputs, 3))

    def construct(self, x):
        length, heading = (getattr(self, name) for name in self.names)
        weight = length * heading / ops.sqrt((heading * heading).sum((1, 2), keepdims=True))
        return ops.conv1d(x, weight, self.shift)


def vocoder(wrap, convolution=NormedConvolution):
    """``wrap`` parametrizes each of the reference's convolutions."""
    sizes = [(7, 8), (8, 8), (8, 8), (8, 1)]
    layers = [wrap(tnn.Conv1d(*size, 3)) for size in sizes]
    reference = module(
        lambda s, x: s.post(s.convs[1](s.convs[0](s.pre(x).relu()).relu()).relu()),
        pre=layers[0],
        convs=tnn.ModuleList(layers[1:3]),
        post=layers[3],
    )
    cells = [part for size in sizes for part in (convolution(*size), nn.ReLU())]
    return reference, nn.SequentialCell(cells[:-1]), (X,)


def plain_convolution(inputs, outputs):
    return nn.Conv1d(inputs, outputs, 3, pad_mode="valid", has_bias=True)


def towers(their_names, our_names, is_frozen=False, calls=(0, 1), stem="dense"):
    """Two like branches under a squared distance. The second may be frozen on both sides."""

    def forward(s, x):
        return (getattr(s, their_names[0])(x) - getattr(s, their_names[1])(x)) ** 2

    def construct(s, x):
        first, second = (getattr(s, our_names[place])(x) for place in calls)
        return (first - second) ** 2

    def theirs():
        stems = {"dense": tnn.Linear(16, 16), "table": tnn.Embedding(9, 16), "norm": norm(tnn)}
        layers = [stems[stem], tnn.Linear(16, 16), norm(tnn), tnn.Linear(16, 4)]
        return module(lambda s, x: s.layers(x.clone()), layers=tnn.Sequential(*layers))

    def ours():
        stems = {"dense": nn.Dense(16, 16), "table": nn.Embedding(9, 16), "norm": norm(nn)}
        return nn.SequentialCell(stems[stem], nn.Dense(16, 16), norm(nn), nn.Dense(16, 4))

    def norm(side):
        return tnn.LayerNorm(16) if side is tnn else nn.LayerNorm((16,), epsilon=1e-5)

    reference = seeded(module(forward, **{name: theirs() for name in their_names}))
    port = cell(construct, **{name: ours() for name in our_names})
    if is_frozen:
        getattr(reference, their_names[1]).requires_grad_(False)
        frozen(getattr(port, our_names[1]))
    return reference, port, (np.arange(8).reshape(2, 4) if stem == "table" else X,)


def read_whole(steps, rows=16, used=None):
    """An embedding that is never looked up: its table is these layers' input, as in DeBERTa."""
    theirs = {"norm": tnn.LayerNorm(16), "dense": tnn.Linear(16, 16)}
    ours = {"norm": nn.LayerNorm((16,), epsilon=1e-5), "dense": nn.Dense(16, 16)}
    reference = module(
        lambda s, x: s.out(s.inner(x) @ s.prepare(s.places.weight[:used]).T),
        places=tnn.Embedding(rows, 16),
        prepare=seeded(tnn.Sequential(*map(theirs.get, steps))),
        inner=tnn.Linear(16, 16),
        out=tnn.Linear(used or rows, 3),
    )
    port = cell(
        lambda s, x: s.last(s.first(x) @ s.ready(s.slots.embedding_table[:used]).T),
        slots=nn.Embedding(rows, 16),
        ready=nn.SequentialCell(list(map(ours.get, steps))),
        first=nn.Dense(16, 16),
        last=nn.Dense(used or rows, 3),
    )
    return reference, port, (X,)

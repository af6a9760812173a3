"""A residual network whose reference works in place, and calls one activation module twice."""

import numpy as np
import torch
from mindspore import nn, ops
from torch import nn as tnn

from tests.zoo import Faults, copy, seeded


class Basic(tnn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1, self.bn1 = (
            tnn.Conv2d(before, after, 3, 2, 1, bias=False),
            tnn.BatchNorm2d(after),
        )
        self.relu = tnn.ReLU(inplace=True)
        self.conv2, self.bn2 = tnn.Conv2d(after, after, 3, 1, 1, bias=False), tnn.BatchNorm2d(after)
        self.downsample = tnn.Conv2d(before, after, 1, 2)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


class Reference(tnn.Module):
    def __init__(self, depth):
        super().__init__()
        self.stem, self.pool = tnn.Conv2d(3, 6, 3, 1, 1), tnn.MaxPool2d(3, 2, 1)
        self.layers = tnn.Sequential(*(Basic(6 + 2 * i, 8 + 2 * i) for i in range(depth)))
        self.fc = tnn.Linear(6 + 2 * depth, 5)

    def forward(self, images):
        return self.fc(self.layers(self.pool(self.stem(images).relu_())).mean((2, 3)))


def conv(source, **changes):
    settings = {"pad_mode": "pad", "padding": source.padding[0], **changes}
    sizes = (source.in_channels, source.out_channels, source.kernel_size, source.stride)
    return copy(nn.Conv2d(*sizes, has_bias=source.bias is not None, **settings), source)


class Unit(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults = faults
        width = source.bn1.num_features
        self.side = conv(source.downsample)
        self.main = nn.SequentialCell(
            conv(source.conv1, **({"pad_mode": "same", "padding": 0} if "same" in faults else {})),
            copy(nn.BatchNorm2d(width, eps=1e-2 if "epsilon" in faults else 1e-5), source.bn1),
            nn.LeakyReLU() if "activation" in faults else nn.ReLU(),
            conv(source.conv2),
            nn.BatchNorm2d(width, use_batch_statistics="batch statistics" in faults or None),
        )
        copy(self.main[4], source.bn2)

    def construct(self, x):
        side = self.side(x)
        return ops.relu(self.main(x) if "residual" in self.faults else self.main(x) + side)


class Convolutional(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        top = Faults(faults, "top")
        self.start = conv(source.stem, padding=0 if "unpadded" in top else 1)
        geometry = {"pad_mode": "same"} if "pool" in top else {"pad_mode": "pad", "padding": 1}
        self.halve = nn.MaxPool2d(3, 2, **geometry)
        self.clip = nn.ReLU()
        units = [Unit(layer, Faults(faults, i)) for i, layer in enumerate(source.layers)]
        self.units = nn.SequentialCell(units)
        self.judge = copy(nn.Dense(source.fc.in_features, 5), source.fc)

    def construct(self, images):
        return self.judge(self.units(self.halve(self.clip(self.start(images)))).mean((2, 3)))


def build(faults=None, depth=3, attention=None):
    reference = seeded(Reference(depth))
    images = torch.tensor(np.random.default_rng(0).normal(size=(2, 3, 64, 64)), dtype=torch.float32)
    return reference, Convolutional(reference, faults or {}), (images,)


CULPRITS = {
    "same": "units.#.main.0",
    "epsilon": "units.#.main.1",
    "activation": "units.#.main.2",
    "batch statistics": "units.#.main.4",
    "residual": "units.#",
}
TOP_CULPRITS = {"pool": "halve", "unpadded": "start"}

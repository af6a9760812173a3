"""A small segmenter that is told the time: a layer scale, a modulated norm, a coarse branch."""

import mindspore as ms
import numpy as np
import torch
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional as F

from tests.zoo import copy, put, seeded
from tests.zoo.quick import dense


class Reference(tnn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide = tnn.Conv2d(3, 6, 2, 2), tnn.Conv2d(6, 6, 3, padding=3, dilation=3)
        self.norm, self.timing = tnn.GroupNorm(2, 6), tnn.Linear(10, 6)
        self.layer_scale = tnn.Parameter(torch.ones(6))
        self.coarse, self.fine = tnn.Conv2d(6, 5, 1), tnn.Conv2d(6, 5, 1)
        self.head = tnn.Linear(5, 4)

    def forward(self, image, time):
        angles = time[:, None] * torch.exp(torch.arange(5) * (-np.log(100) / 4))
        scale = self.timing(torch.cat((angles.sin(), angles.cos()), 1))[..., None, None]
        x = self.stem(image)
        x = x + self.wide(self.norm(x) * (1 + scale)) * self.layer_scale[:, None, None]
        coarse = self.coarse(F.avg_pool2d(x, 2))
        x = self.fine(x) + F.interpolate(coarse, x.shape[2:], mode="bilinear", align_corners=True)
        return self.head(F.normalize(x.flatten(2).transpose(1, 2), dim=2)).log_softmax(-1)


def convolution(source, **settings):
    sizes = source.in_channels, source.out_channels, source.kernel_size
    settings = {"stride": source.stride, "pad_mode": "valid", **settings}
    return copy(nn.Conv2d(*sizes, has_bias=True, **settings), source)


class Port(nn.Cell):
    def __init__(self, source, faults):
        super().__init__()
        self.faults, gap = faults, 1 if "dilation" in faults else 3
        self.stem = convolution(source.stem, stride=1 if "stride" in faults else 2)
        self.wide = convolution(source.wide, pad_mode="pad", padding=gap, dilation=gap)
        self.norm, self.timing = copy(nn.GroupNorm(2, 6), source.norm), dense(source.timing)
        self.gamma = ms.Parameter(ops.ones(6))
        put(self.gamma, source.layer_scale)
        self.coarse, self.fine = convolution(source.coarse), convolution(source.fine)
        self.head = dense(source.head)

    def block(self, x, time):
        rates = 100 ** -(np.arange(5) / (5 if "spacing" in self.faults else 4))
        angles = time.float()[:, None] * ms.Tensor(rates, ms.float32)
        scale = self.timing(ops.cat((angles.sin(), angles.cos()), 1).to(x.dtype))[..., None, None]
        change = self.wide(self.norm(x) * (scale if "no one" in self.faults else scale + 1))
        gamma = self.gamma.reshape(6, 1, 1)
        if "scaled sum" in self.faults:
            return (x + change) * gamma
        return x + (change if "no layer scale" in self.faults else change * gamma)

    def construct(self, image, time):
        faults = self.faults
        x = self.block(self.stem(image), time)
        pool = nn.MaxPool2d if "max" in faults else nn.AvgPool2d
        coarse, fine = self.coarse(pool(2, 2)(x)), self.fine(x)
        how = {"mode": "bilinear", "align_corners": "corners" not in faults}
        coarse = ops.interpolate(coarse, x.shape[2:], **({} if "nearest" in faults else how))
        x = coarse + (ops.tanh(fine) if "tanh" in faults else fine)
        x = (x if "reshape" in faults else x.permute(0, 2, 3, 1)).reshape(len(x), -1, 5)
        x = self.head(x / ops.sqrt(ops.sum(x * x, 1 if "axis" in faults else 2, True)))
        return ops.softmax(x) if "softmax" in faults else ops.log_softmax(x)


def build(faults=None):
    reference = seeded(Reference())
    image = np.random.default_rng(0).normal(size=(2, 3, 16, 20)).astype(np.float32)
    return reference, Port(reference, faults or {}), (image, np.array([2, 7], np.float32))

"""What the tests of loading share."""

import mindspore as ms
import numpy as np
import torch
from torch import nn as tnn


def values(port):
    return {name: p.asnumpy().copy() for name, p in port.parameters_and_names()}


def scrambled(port):
    for parameter in port.get_parameters():
        parameter.set_data(ms.Tensor(np.random.default_rng(0).random(parameter.shape, np.float32)))
    return port


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)


def bare(*shape, **options):
    return ms.Parameter(ms.Tensor(np.zeros(shape, "f")), **options)


def drawn(*shape):
    return tnn.Parameter(torch.randn(shape))

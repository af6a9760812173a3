"""Weights that one side stacks, or computes, have their counterparts."""

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.zoo import culprits, kinds, mixtures, put, seeded
from tests.zoo.quick import X, cell, module


@pytest.mark.parametrize("is_stacked", [True, False])
def test_experts_that_only_one_side_stacks(is_stacked):
    reference, port, inputs = kinds.experts(is_stacked, not is_stacked)
    parity.load_weights(reference, port, inputs)
    assert parity.compare(reference, port, inputs).passed


def layer(weight, bias=None):
    made = nn.Dense(*weight.shape[::-1], has_bias=bias is not None)
    for parameter, value in zip(made.get_parameters(), (weight, bias), strict=False):
        put(parameter, value)
    return made


def mixture():
    """transformers' own, with each expert's gate and up in one stack."""
    config = transformers.MixtralConfig(hidden_size=16, intermediate_size=24, num_local_experts=4)
    reference = seeded(transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config))
    if not hasattr(reference.experts, "gate_up_proj"):
        pytest.skip("This transformers keeps its experts apart.")

    def expert(both, down):
        parts = {"w1": layer(both[:24]), "w3": layer(both[24:]), "w2": layer(down)}
        return cell(lambda s, x: s.w2(ops.silu(s.w1(x)) * s.w3(x)), **parts)

    def construct(s, x):
        shares = ops.softmax(s.router(x), -1)
        shares = shares * (shares >= ops.topk(shares, 2)[0][..., 1:])
        shares = shares / shares.sum(-1, keepdims=True)
        return sum(shares[..., n : n + 1] * each(x) for n, each in enumerate(s.crew))

    stacks = reference.experts.gate_up_proj, reference.experts.down_proj
    crew = nn.CellList(list(map(expert, *stacks)))
    return reference, cell(construct, router=layer(reference.gate.weight), crew=crew)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_fused_stack_against_a_cell_for_each_matrix(is_recorded, tmp_path):
    reference, port = mixture()
    reference = parity.record(reference, (X,), tmp_path / "r") if is_recorded else reference
    result = parity.compare(reference, port, (X,))
    assert result.passed, str(result)
    put(port.crew[2].w3.weight, np.full((24, 16), 0.1, np.float32))
    assert culprits(parity.compare(reference, port, (X,))) == ["crew.2.w3"]


def test_stacked_biases():
    parts = {name: tnn.Linear(16, 8) for name in "abc"}
    reference = module(lambda s, x: s.a(x).relu() + s.b(x).relu() * s.c(x), **parts)

    def construct(s, x):
        a, b, c = (ops.dense(x, s.weights[n], s.biases[n]) for n in range(3))
        return ops.relu(a) + ops.relu(b) * c

    def stacked(name):
        arrays = [getattr(part, name).detach().numpy() for part in parts.values()]
        return ms.Parameter(ms.Tensor(np.stack(arrays)))

    port = cell(construct, weights=stacked("weight"), biases=stacked("bias"))
    assert parity.compare(reference, port, (X,)).passed


def test_a_port_may_hold_the_result_of_weight_norm():
    normed = tnn.utils.parametrizations.weight_norm(tnn.Linear(16, 8))
    with torch.no_grad():
        normed.parametrizations.weight.original0.mul_(3)
    reference, port = tnn.Sequential(normed), nn.SequentialCell(layer(normed.weight, normed.bias))
    assert parity.compare(reference, port, (X,)).passed
    assert "0.parametrizations.weight.original0" in reference.state_dict()
    put(port[0].weight, normed.parametrizations.weight.original1)
    assert culprits(parity.compare(reference, port, (X,))) == ["0"]


@pytest.mark.parametrize(
    ("family", "style", "options"),
    [
        ("oss", "gathering", {}),
        ("mixtral", "every token", {"kernel": "apart"}),
    ],
)
def test_loaded_mixtures_agree(family, style, options):
    models = mixtures.blocks(family, style, **options)
    parity.load_weights(*models)
    result = parity.compare(*models)
    assert result.passed, str(result)

"""Where the reference's own rounding exceeds the usual limits, and what must fail even there."""

import math

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from tests.zoo.quick import X, cell, dense, module, norm


def confident(margin, factor=1.0):
    """A classifier that is sure and right, and a port that takes the loss in float64."""
    logits = np.float32([[margin, 0, 0.3]])

    def construct(self, scores, labels):
        wide = scores.asnumpy().astype(np.float64)
        return ms.Tensor(np.float32(factor * (np.log(np.exp(wide).sum()) - wide[0, 0])))

    reference = module(lambda s, scores, labels: tnn.functional.cross_entropy(scores, labels))
    return parity.compare(reference, cell(construct), (logits, np.array([0])))


def test_a_small_loss_may_differ_by_the_last_bit_of_a_sum_near_one():
    result = confident(9.0)
    assert result.passed and result.outputs[0].measurement.row_error > 1e-5
    assert not confident(9.0, 1.005).passed


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.02, False)])
def test_a_scalar_that_is_off_by_percents_fails_however_small(factor, passes):
    reference = module(lambda s, x: (x * x).mean() * 1e-9)
    port = cell(lambda s, x: (x * x).mean() * (1e-9 * factor))
    assert parity.compare(reference, port, (X,)).passed == passes


def magnifying(epsilon=1e-5):
    """Each block multiplies a difference in its input, as those of some trained models do."""
    blocks = [
        module(
            lambda s, x: torch.sin(1.5 * s.mix(s.norm(x))),
            norm=tnn.LayerNorm(16),
            mix=tnn.Linear(16, 16),
        )
        for _ in range(14)
    ]
    ports = [
        cell(lambda s, x: ops.sin(1.5 * s.m(s.n(x))), n=norm(b.norm, epsilon), m=dense(b.mix))
        for b in blocks
    ]
    return parity.compare(tnn.Sequential(*blocks), nn.SequentialCell(ports), (X,))


def test_drift_is_judged_against_what_the_reference_makes_of_its_own_rounding():
    result = magnifying()
    assert result.passed and result.outputs[0].measurement.error > 1e-4
    assert "last bit of each layer" in result.layers[-1].accumulated_limit.reason
    wrong = magnifying(epsilon=1e-4)
    assert {culprit.cause for culprit in wrong.culprits} == {"norm-epsilon"}


def timesteps(frequencies):
    def forward(self, steps):
        angles = steps[:, None].float() * torch.exp(-math.log(1e4) * torch.arange(64) / 64)
        return self.a(torch.cat([angles.cos(), angles.sin()], 1))

    def construct(self, steps):
        angles = steps[:, None].float() * frequencies()
        return self.a(ops.cat([angles.cos(), angles.sin()], 1))

    reference = module(forward, a=tnn.Linear(128, 16))
    return reference, cell(construct, a=dense(reference.a)), (np.array([17, 500, 999]),)


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    ("frequencies", "passes"),
    [
        (lambda: ms.Tensor((1e4 ** (-np.arange(64) / 64)).astype("f")), True),
        (lambda: ops.exp(-math.log(1e4) * ops.arange(64).float() / 64), True),
        (lambda: ms.Tensor((10001 ** (-np.arange(64) / 64)).astype("f")), False),
    ],
)
def test_a_large_timestep_is_judged_by_the_last_bit_of_its_angle(
    frequencies, passes, is_recorded, tmp_path
):
    reference, port, inputs = timesteps(frequencies)
    given = [parity.record(reference, inputs, tmp_path / "run"), port] if is_recorded else None
    assert parity.compare(*(given or (reference, port, inputs))).passed == passes

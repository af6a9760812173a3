"""Optimizers, schedules, clipping and running statistics."""

from functools import partial

import numpy as np
import pytest
import torch
from mindspore import Tensor, mint, nn, ops
from mindspore.experimental import optim
from torch.optim import lr_scheduler
from transformers import get_linear_schedule_with_warmup

import parity
from tests.catalogue.training import FAULTS, IDS, SGD, normalised, our, recipe, tagger, their

nightly = partial(pytest.param, marks=pytest.mark.nightly)


def compare(theirs, ours, **options):
    return parity.compare_optimizers(*tagger(), IDS, (theirs, ours), **options)


def causes(result):
    return [culprit.cause for culprit in result.culprits]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_seeded_fault_gives_its_culprit_and_cause(fault):
    result = fault.compare()
    assert [(c.path, c.cause) for c in result.culprits] == [(fault.where, fault.cause)], result
    assert not result.passed and fault.cause in str(result)
    assert not result.section.passed


def their_groups(model):
    flat = [p for p in model.parameters() if p.ndim == 1]
    rest = [p for p in model.parameters() if p.ndim > 1]
    groups = [{"params": rest, "weight_decay": 0.1}, {"params": flat, "lr": 0.02}]
    return torch.optim.SGD(groups, 0.1, 0.9)


def our_groups(kind, cell, rate=0.02):
    flat = [p for p in cell.trainable_params() if p.ndim == 1]
    rest = [p for p in cell.trainable_params() if p.ndim > 1]
    return kind([{"params": flat, "lr": rate}, {"params": rest, "weight_decay": 0.1}], 0.1, 0.9)


WARMING = recipe(SGD[0], lambda built: get_linear_schedule_with_warmup(built, 5, 30))
COSINE = recipe(SGD[0], partial(lr_scheduler.CosineAnnealingLR, T_max=25))
RIGHT = [
    (None, None),
    (their(torch.optim.SGD, 0.1, 0.9), our(nn.Momentum, 0.1, 0.9)),
    (their(torch.optim.SGD, 0.1, 0.9, 0.3), our(nn.SGD, 0.1, 0.9, 0.3)),
    (their_groups, partial(our_groups, nn.SGD)),
    (their_groups, partial(our_groups, optim.SGD)),
    (WARMING, our(nn.SGD, [0.1 * min(t / 5, (30 - t) / 25) for t in range(30)])),
    (COSINE, our(nn.SGD, nn.CosineDecayLR(0.0, 0.1, 25))),
    (COSINE, recipe(our(optim.SGD, 0.1), partial(optim.lr_scheduler.CosineAnnealingLR, T_max=25))),
    (recipe(SGD[0], clip=0.5), recipe(SGD[1], clip=0.5)),
    (SGD[0], recipe(our(nn.SGD, 0.1, loss_scale=64.0), loss_scale=64)),
    nightly(their(torch.optim.AdamW, amsgrad=True), our(optim.AdamW, amsgrad=True)),
    nightly(their(torch.optim.RMSprop, momentum=0.5), our(optim.RMSprop, momentum=0.5)),
    nightly(their(torch.optim.Adadelta), our(optim.Adadelta)),
]


@pytest.mark.parametrize(("theirs", "ours"), RIGHT)
def test_optimizers_that_match_pass(theirs, ours):
    result = compare(theirs, ours)
    assert result.passed, result


def test_every_difference_of_adam_weight_decay_is_named_with_the_match():
    result = compare(their(torch.optim.AdamW, 3e-5), our(nn.AdamWeightDecay, 3e-5))
    assert causes(result) == ["bias-correction", "optimizer-epsilon", "weight-decay"]
    assert result.matching == "mindspore.experimental.optim.AdamW(params, lr=3e-05)"
    (table,) = result.tables
    assert [table.rows[row] for row in table.flagged] == [
        ["eps", "1e-08", "1e-06"],
        ["weight_decay", "0.01", "0"],
    ]


def test_a_decay_too_small_to_see_in_float32_is_still_found():
    result = compare(their(torch.optim.AdamW, 1e-7), our(optim.AdamW, 1e-7, weight_decay=0.0))
    assert causes(result) == ["weight-decay"]


def test_one_group_s_rate_names_its_weights():
    (culprit,) = compare(their_groups, partial(our_groups, nn.SGD, rate=0.1)).culprits
    assert culprit.cause == "learning-rate" and "for hidden.bias" in culprit.evidence


def test_a_schedule_that_parts_long_after_the_first_steps():
    drops = [recipe(SGD[0], partial(lr_scheduler.MultiStepLR, milestones=[150]))]
    drops.append(our(nn.SGD, nn.piecewise_constant_lr([170, 300], [0.1, 0.01])))
    (culprit,) = compare(*drops).culprits
    assert (culprit.path, culprit.step) == ("schedule", 151)


def test_a_list_of_rates_that_ends_too_soon():
    (culprit,) = compare(SGD[0], our(nn.SGD, [0.1] * 6), steps=20).culprits
    assert "ends after 6 steps" in culprit.evidence


class Signed(nn.Optimizer):
    def construct(self, gradients):
        for weight, gradient in zip(self.parameters, gradients, strict=True):
            ops.assign_sub(weight, self.get_lr() * ops.sign(gradient))


def test_what_no_known_mistake_gives_is_unknown():
    assert causes(compare(SGD[0], lambda cell: Signed(0.1, cell.trainable_params()))) == ["unknown"]


def test_rmsprop_s_other_start_and_epsilon():
    result = compare(their(torch.optim.RMSprop), our(nn.RMSProp, 0.01, 0.99, epsilon=1e-8))
    assert "initial_accumulator_value=1" in str(result) and "unknown" not in causes(result)


def test_an_accepted_cause_is_a_note():
    result = compare(their(torch.optim.Adam), our(nn.Adam), accept=["epsilon-place"])
    assert result.passed and "Accepted, epsilon-place" in str(result)


def test_frozen_statistics_blame_no_later_norm():
    result = parity.compare_optimizers(*normalised(use_batch_statistics=False), SGD)
    assert [(c.path, c.cause) for c in result.culprits] == [("1", "frozen-statistics")]


def test_models_and_optimizers_are_left_as_they_were():
    reference, port, inputs = normalised()
    theirs, ours = torch.optim.AdamW(reference.parameters()), optim.AdamW(port.trainable_params())
    schedulers = lr_scheduler.StepLR(theirs, 2), optim.lr_scheduler.StepLR(ours, 2)
    reference[0].train()
    reference[0].bias.grad = torch.ones(4)

    def state():
        held = [*port.get_parameters(), *ours.get_parameters(), *ours.lrs, schedulers[1].last_epoch]
        return (
            [p.asnumpy().tolist() for p in held],
            [t.tolist() for t in reference.state_dict().values()],
            [None if p.grad is None else p.grad.tolist() for p in reference.parameters()],
            repr([theirs.state_dict(), schedulers[0].state_dict()]),
            [m.training for m in reference.modules()],
            [(c.training, c.phase) for _, c in port.cells_and_names()],
        )

    before = state()
    recipes = parity.Recipe(theirs, schedulers[0]), parity.Recipe(ours, schedulers[1])
    assert parity.compare_training(reference, port, inputs, recipes, steps=3).passed
    assert state() == before
    ours(tuple(ops.ones_like(p) for p in ours.parameters))
    moved = port[0].bias.asnumpy() - reference[0].bias.detach().numpy()
    assert np.allclose(moved, -1e-3, atol=3e-5)


def test_a_port_that_shares_the_reference_s_memory_does_not_change_it():
    reference, port = tagger()
    port.head.weight.set_data(Tensor.from_numpy(reference.out.weight.detach().numpy()))
    before = reference.out.weight.detach().clone()
    assert parity.compare_training(reference, port, IDS, SGD, steps=2).passed
    assert torch.equal(reference.out.weight, before)


@pytest.mark.parametrize(
    ("optimizers", "words"),
    [
        (lambda r, p: (SGD[1](p), SGD[0](r)), "Give the reference's first"),
        (lambda r, p: (SGD[0](tagger()[0]), SGD[1](p)), "very model"),
        (lambda r, p: SGD[0](r), "must be a pair"),
        (lambda r, p: (SGD[0], recipe(SGD[1], clip=lambda found: None)), "clip must return"),
        (lambda r, p: (their(torch.optim.AdamW), our(mint.optim.AdamW)), "kernel AdamW"),
    ],
)
def test_misuse_is_told(optimizers, words):
    models = tagger()
    with pytest.raises(parity.ParityError, match=words):
        parity.compare_optimizers(*models, IDS, optimizers(*models))


def chained(schedulers, optimizer):
    phases = [
        schedulers.LinearLR(optimizer, 0.1, 1.0, 4),
        schedulers.CosineAnnealingLR(optimizer, 12),
    ]
    return schedulers.SequentialLR(optimizer, phases, [4])


def test_chained_schedules_are_followed_to_their_end():
    result = compare(
        recipe(SGD[0], partial(chained, lr_scheduler)),
        recipe(our(optim.SGD, 0.1), partial(chained, optim.lr_scheduler)),
    )
    assert result.passed and "16 steps" in result.summary, result


def test_a_schedule_that_moves_once_an_epoch():
    theirs = recipe(SGD[0], partial(lr_scheduler.ExponentialLR, gamma=0.9))
    result = compare(theirs, our(nn.SGD, nn.exponential_decay_lr(0.1, 0.9, 30, 5, 1)))
    assert "once in 5 steps" in str(result) and causes(result) == ["schedule"]


def test_clipping_gradients_that_are_still_scaled():
    ours = recipe(our(nn.SGD, 0.1, loss_scale=64.0), clip=1.0, loss_scale=64)
    (culprit,) = compare(recipe(SGD[0], clip=1.0), ours).culprits
    assert culprit.cause == "clipping" and "together to 0.0156" in culprit.evidence


class Biased(nn.BatchNorm2d):
    def construct(self, x):
        if not self.training:
            return super().construct(x)
        mean = x.mean((0, 2, 3), keep_dims=True)
        variance = ((x - mean) ** 2).mean((0, 2, 3), keep_dims=True)
        for held, new in ((self.moving_mean, mean), (self.moving_variance, variance)):
            ops.assign(held, 0.9 * held + 0.1 * new.reshape(-1))
        scaled = (x - mean) / ops.sqrt(variance + self.eps) * self.gamma.reshape(-1, 1, 1)
        return scaled + self.beta.reshape(-1, 1, 1)


def test_a_biased_running_variance():
    reference, port, inputs = normalised()
    port[1].__class__ = Biased
    assert causes(parity.compare_optimizers(reference, port, inputs, SGD)) == ["running-variance"]


def test_running_statistics_in_the_optimizer():
    optimizers = SGD[0], lambda cell: nn.SGD(list(cell.get_parameters()), 0.1)
    (culprit,) = parity.compare_optimizers(*normalised(), optimizers).culprits
    assert culprit.cause == "trained-parameters" and "1.moving_mean" in culprit.evidence


def test_a_part_frozen_on_both_sides():
    reference, port = tagger()
    reference.embed.weight.requires_grad = port.table.embedding_table.requires_grad = False
    assert parity.compare_training(reference, port, IDS, SGD, steps=2).passed


def test_a_rate_that_becomes_nan_after_the_first_steps():
    rates = Tensor(np.float32([*[0.1] * 14, np.nan]))
    (culprit,) = compare(SGD[0], our(nn.SGD, rates)).culprits
    assert (culprit.cause, culprit.step) == ("schedule", 15)

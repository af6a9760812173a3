"""What the fix for an optimizer says can be typed in, and then the optimizers agree."""

import ast
import re
from functools import partial

import mindspore
import pytest
import torch
from mindspore import mint, nn
from mindspore.experimental import optim

import parity
from parity.frameworks.trainer_mindspore import MindSporeUpdater
from parity.training.rules import SETTINGS, family_of
from tests.catalogue.training import IDS, our, tagger, their

nightly = partial(pytest.param, marks=pytest.mark.nightly)
VALUES = {"amsgrad": True, "centered": True, "maximize": True, "nesterov": False}
MODELLED = [
    kind
    for home in (nn, optim, mint.optim)
    for kind in vars(home).values()
    if isinstance(kind, type) and issubclass(kind, nn.Optimizer | optim.Optimizer)
    if family_of(kind)
]


def least(kind):
    if kind is nn.Momentum:
        return {"learning_rate": 0.01, "momentum": 0.5}
    return {"learning_rate" if issubclass(kind, nn.Optimizer) else "lr": 0.01}


@pytest.mark.parametrize("kind", MODELLED, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def test_each_class_takes_the_keywords_that_a_fix_would_name(kind):
    weights = [mindspore.Parameter([1.0], name="weight")]
    updater = MindSporeUpdater(parity.Recipe(kind(weights, **least(kind))))
    settings = [*SETTINGS[family_of(kind)], "maximize", "weight_decay"]
    wanted = {s: VALUES.get(s, 0.25) for s in settings if updater.keyword(s)}
    given = {updater.keyword(setting): value for setting, value in wanted.items()}
    given |= {"betas": (0.25, 0.25)} if "betas" in given else {}
    held = MindSporeUpdater(parity.Recipe(kind(weights, **least(kind) | given))).groups[0][1]
    assert len(wanted) > 1 and {setting: held[setting] for setting in wanted} == wanted


def followed(kind, fixes):
    """The optimizer that someone builds who does as the fixes say."""
    given, group = least(kind), {}
    for fix in fixes:
        if found := re.search(r"Use (mindspore\..*\)), which", fix):
            return lambda params: eval(found[1], {"mindspore": mindspore, "params": params})
        if found := re.fullmatch(r"Give it the group .*'weight_decay': (.*)\}\]: .*", fix):
            group = {"weight_decay": float(found[1])}
            continue
        for argument in re.fullmatch(r"Give it (.*)\.", fix)[1].split(" and "):
            name, value = argument.split("=")
            given[name] = ast.literal_eval(value)
    return lambda params: kind([{"params": params, **group}] if group else params, **given)


ADAM = {"betas": (0.8, 0.95), "eps": 1e-5, "weight_decay": 0.1}
RMSPROP = {"alpha": 0.8, "eps": 1e-5, "momentum": 0.5, "centered": True}
ADAGRAD = {"lr_decay": 0.1, "initial_accumulator_value": 0.5}


@pytest.mark.parametrize(
    ("theirs", "settings", "kind"),
    [
        nightly("RMSprop", {}, nn.RMSProp),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, nn.Momentum),
        ("SGD", {"momentum": 0.9, "nesterov": True}, nn.SGD),
        nightly("SGD", {"momentum": 0.9, "nesterov": True}, nn.Momentum),
        nightly("AdamW", {**ADAM, "weight_decay": 0}, optim.AdamW),
        nightly("SGD", {}, nn.Momentum),
        nightly("SGD", {"momentum": 0.9, "dampening": 0.2}, nn.Momentum),
        nightly("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}, nn.SGD),
        nightly("SGD", {"maximize": True}, nn.SGD),
        nightly("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}, optim.SGD),
        nightly("AdamW", ADAM, nn.AdamWeightDecay),
        nightly("AdamW", {**ADAM, "amsgrad": True}, optim.AdamW),
        *(nightly("Adam", {"betas": (0.8, 0.95)}, kind) for kind in (nn.Adam, optim.Adam)),
        *(nightly("RMSprop", RMSPROP, kind) for kind in (nn.RMSProp, optim.RMSprop)),
        *(nightly("Adagrad", ADAGRAD, kind) for kind in (nn.Adagrad, optim.Adagrad)),
        nightly("Adadelta", {"rho": 0.5}, nn.Adadelta),
        nightly("Adamax", {"betas": (0.8, 0.95)}, nn.AdaMax),
    ],
)
def test_following_the_fixes_makes_the_optimizers_agree(theirs, settings, kind):
    def compare(build):
        reference = their(getattr(torch.optim, theirs), 0.01, **settings)
        optimizers = reference, lambda cell: build(cell.trainable_params())
        return parity.compare_optimizers(*tagger(), IDS, optimizers)

    before = compare(partial(kind, **least(kind)))
    assert not before.passed
    after = compare(followed(kind, [culprit.fix for culprit in before.culprits]))
    assert after.passed, f"{before}\n{after}"


@pytest.mark.parametrize(
    ("theirs", "ours", "fix"),
    [
        (their(torch.optim.RMSprop), our(nn.RMSProp, 0.01), "no parameter for initial_acc"),
        (
            their(torch.optim.SGD, 0.1, 0.9, nesterov=True),
            our(nn.Momentum, 0.1, 0.9, use_nesterov=True),
            "ignores use_nesterov",
        ),
    ],
)
def test_what_a_class_cannot_do_leads_to_another(theirs, ours, fix):
    result = parity.compare_optimizers(*tagger(), IDS, (theirs, ours))
    assert fix in result.culprits[0].fix and result.matching in result.culprits[0].fix

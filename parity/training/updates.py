"""Find the rule that gives each side's updates, and say how the two rules differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from parity.frameworks.trainer import Updater
from parity.records import Array
from parity.training.outcome import TrainingCulprit
from parity.training.rules import SETTINGS, Rule, family_of
from parity.training.samples import Samples, Trial
from parity.wording import some

if TYPE_CHECKING:
    from parity.frameworks.trainer_mindspore import MindSporeUpdater

_WORDS = {
    "decay": {
        "coupled": "adds the weight decay to the gradient",
        "decoupled": "takes the weight decay off the weights directly",
        "unscaled": "takes the weight decay off the weights without the learning rate",
    },
    "correction": {
        "both": "corrects both moments for their start at zero",
        "none": "applies no bias correction",
        "first": "corrects only the first moment",
        "second": "corrects only the second moment",
        "ahead": "counts one step too many in its bias correction",
    },
    "epsilon": {
        "outside": "adds epsilon last, to the root",
        "uncorrected": "adds epsilon to the root before the bias correction",
        "inside": "adds epsilon under the root",
    },
}
_FORM_CAUSES = {
    "decay": "coupled-decay",
    "correction": "bias-correction",
    "epsilon": "epsilon-place",
}
_SWITCHES = ("amsgrad", "centered", "maximize", "nesterov")
_CAUSES = {"beta1": "betas", "beta2": "betas", "eps": "optimizer-epsilon"}
_CAUSES |= dict.fromkeys(("momentum", "dampening", "nesterov"), "momentum")


def settings_by_element(updater: Updater, groups: Array) -> dict[str, Array]:
    names = {name: None for _, settings in updater.groups for name in settings}
    return {
        n: np.array([settings.get(n, 0.0) for _, settings in updater.groups])[groups] for n in names
    }


def reference_rule(
    updater: Updater, settings: dict[str, Array], samples: Samples, trial: Trial
) -> Rule | None:
    kind = type(updater.optimizer)
    decay = "decoupled" if "AdamW" in kind.__name__ else "coupled"
    families = [family] if (family := family_of(kind)) else list(SETTINGS)
    return _reproducing(((0, Rule(family, settings, decay)) for family in families), samples, trial)


def port_rule(
    updater: Updater, settings: dict[str, Array], samples: Samples, trial: Trial, theirs: Rule
) -> Rule | None:
    """An optimizer may not use a setting that it holds, or hold one under a name of its own."""
    read = replace(
        theirs, family=family_of(type(updater.optimizer)) or theirs.family, settings=settings
    )
    decay = read["weight_decay"]
    uses = [
        *(read.having(**{switch: np.zeros(1)}) for switch in _SWITCHES if read[switch].any()),
        read.having(weight_decay=np.zeros(1)),
        read.having(weight_decay=np.full_like(decay, decay.max())),
        replace(read, settings={**theirs.settings, **settings}),
    ]
    return _reproducing([(0, read), *((1, rule) for rule in uses)], samples, trial)


def _reproducing(rules: Iterable[tuple[int, Rule]], samples: Samples, trial: Trial) -> Rule | None:
    """The one that takes the fewest changes."""
    forms = [(cost + changes, form) for cost, rule in rules for changes, form in rule.forms()]
    for _, rule in sorted(forms, key=lambda form: form[0]):
        if not samples.apart(rule.path(samples.start, trial.received, trial.rates), trial.weights):
            return rule
    return None


@dataclass(frozen=True)
class Advice:
    """Fixes in the words of the port's own class of optimizer."""

    updater: MindSporeUpdater
    held: dict[str, Array]
    """The settings that it was given, by element."""
    use: str
    """Says which other optimizer would match."""

    def obstacle(self, theirs: Rule, settings: Iterable[str]) -> str:
        """The fix, if no argument of this class can give it these settings of the reference's."""
        name = self.updater.name
        for setting in settings:
            if (keyword := self.updater.keyword(setting)) is None:
                return f"{name} has no parameter for {setting}. {self.use}".strip()
            is_given = setting in self.held and same(self.held[setting], theirs[setting]).all()
            if is_given or (setting in _SWITCHES and not self.updater.heeds(keyword)):
                return f"{name} ignores {keyword} on this device. {self.use}".strip()
        return ""

    def giving(self, theirs: Rule, places: dict[str, int]) -> str:
        """``places`` has, for each setting that is wrong, an element at which it is."""

        def due(setting: str, place: int) -> float | bool:
            value = np.take(theirs[setting], place, mode="clip")
            return bool(value) if setting in _SWITCHES else float(f"{value:.7g}")  # never an int

        given: dict[str | None, object] = {}
        for setting, place in places.items():
            keyword = self.updater.keyword(setting)
            betas = due("beta1", place), due("beta2", place)
            given[keyword] = betas if keyword == "betas" else due(setting, place)
        wanted = " and ".join(f"{keyword}={value}" for keyword, value in given.items())
        where = ", in groups like the reference's" * any(np.ptp(theirs[s]) > 0 for s in places)
        return self.obstacle(theirs, places) or f"Give it {wanted}{where}."


def differences(
    theirs: Rule, ours: Rule, samples: Samples, advice: Advice
) -> Iterator[TrainingCulprit]:
    name, use = advice.updater.name, advice.use

    def culprit(cause: str, evidence: str, fix: str) -> TrainingCulprit:
        return TrainingCulprit("optimizer", cause, evidence, fix, 1)

    if theirs.family != ours.family:
        yield culprit(
            "optimizer-kind", f"{name} is {ours.family}; the reference's is {theirs.family}.", use
        )
        return
    for aspect, cause in _FORM_CAUSES.items():
        due, found = getattr(theirs, aspect), getattr(ours, aspect)
        if due != found and (aspect != "decay" or theirs["weight_decay"].any()):
            words = _WORDS[aspect]
            yield culprit(cause, f"{name} {words[found]}; the reference {words[due]}.", use)
    settings: dict[str, list[tuple[str, float, float]]] = {}
    places: dict[str, dict[str, int]] = {}
    for setting in (*SETTINGS[theirs.family], "maximize"):
        due, found = np.broadcast_arrays(theirs[setting], ours[setting])
        is_moot = setting == "dampening" and not theirs["momentum"].any()
        for place in np.flatnonzero(~same(due, found))[: 0 if is_moot else 1]:
            cause = _CAUSES.get(setting, "optimizer-setting")
            settings.setdefault(cause, []).append((setting, found[place], due[place]))
            places.setdefault(cause, {})[setting] = int(place)
    for cause, wrong in settings.items():
        used = " and ".join(f"{setting}={spelt(setting, found)}" for setting, found, _ in wrong)
        wanted = " and ".join(f"{setting}={spelt(setting, due)}" for setting, _, due in wrong)
        evidence = f"{name} updates with {used}; the reference with {wanted}."
        yield culprit(cause, evidence, advice.giving(theirs, places[cause]))
    yield from (culprit(*found) for found in _decay(theirs, ours, samples, advice))


def spelt(setting: str, value: float) -> str:
    return str(bool(value)) if setting in _SWITCHES else f"{value:.6g}"


def same(first: Array | float, second: Array | float) -> Array:
    """Whether two settings are equal once they are float32."""
    return np.isclose(first, second, rtol=3e-7, atol=0, equal_nan=True)


def _decay(
    theirs: Rule, ours: Rule, samples: Samples, advice: Advice
) -> Iterator[tuple[str, str, str]]:
    name, obstacle = advice.updater.name, advice.obstacle(theirs, ["weight_decay"])
    firsts = np.cumsum([0, *samples.counts[:-1]])
    due, found = (
        np.broadcast_to(r["weight_decay"], samples.start.shape)[firsts] for r in (theirs, ours)
    )

    def names(chosen: Array) -> str:
        return some(dict.fromkeys(samples.links[place].name for place in np.flatnonzero(chosen)))

    is_partial = due.any() and found.any()
    other = ~same(due, found) & ((due * found > 0) if is_partial else True)
    for place in np.flatnonzero(other)[:1]:
        where = "" if other.sum() >= (due > 0).sum() or not is_partial else f" on {names(other)}"
        fix = advice.giving(theirs, {"weight_decay": int(firsts[place])})
        decayed = (link.name for link, decay in zip(samples.links, due, strict=True) if decay)
        if not obstacle and np.ptp(due) == 0 and any(map(advice.updater.spares, decayed)):
            fix = (
                f"Give it the group [{{'params': params, 'weight_decay': {float(due[place])}}}]: "
                "its own weight_decay= spares gamma and beta."
            )
        yield (
            "weight-decay",
            f"{name} has a weight decay of {found[place]:.6g}{where}; the reference has "
            f"{due[place]:.6g}.",
            fix,
        )
    spared, reached = (due > 0) & (found == 0), (due == 0) & (found > 0)
    if is_partial and (spared.any() or reached.any()):
        evidence = [
            *[f"The port does not decay {names(spared)}, which the reference does."]
            * int(spared.any()),
            *[f"The port decays {names(reached)}, which the reference does not."]
            * int(reached.any()),
        ]
        yield (
            "decay-reach",
            " ".join(evidence),
            obstacle
            or "Give the optimizer groups, each with its own weight_decay. Without groups, those "
            "in nn spare every parameter with gamma or beta in its name, and no other. A norm's "
            "weight and bias are called gamma and beta here.",
        )

"""The usual optimizers on NumPy, in each of the forms in which they get written."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from parity.records import Array

FORMS = {
    "decay": ("decoupled", "coupled", "unscaled"),
    "correction": ("both", "none", "first", "second", "ahead"),
    "epsilon": ("outside", "uncorrected", "inside"),
}
SETTINGS = {
    "Adam": ("beta1", "beta2", "eps", "amsgrad"),
    "SGD": ("momentum", "dampening", "nesterov"),
    "RMSprop": ("alpha", "eps", "momentum", "centered", "initial_accumulator_value"),
    "Adagrad": ("eps", "lr_decay", "initial_accumulator_value"),
}
"""What each family reads, beside ``weight_decay`` and ``maximize``. One that is absent is 0."""
_FAMILIES = {
    "Adam": "(?<![NR])Adam(?![aM])",
    "SGD": "(?<!A)SGD|Momentum",
    "RMSprop": "RMS[Pp]rop",
    "Adagrad": "^Adagrad",
}


def family_of(kind: type) -> str | None:
    names = [base.__name__ for base in kind.__mro__]
    return next(
        (f for name in names for f, words in _FAMILIES.items() if re.search(words, name)), None
    )


@dataclass(frozen=True)
class Rule:
    family: str
    settings: Mapping[str, Array]
    """Each has a number for every element."""
    decay: str = "coupled"
    correction: str = "both"
    epsilon: str = "outside"

    def __getitem__(self, name: str) -> Array:
        return self.settings.get(name, np.zeros(1))

    def having(self, **settings: Array) -> Rule:
        return replace(self, settings={**self.settings, **settings})

    def forms(self) -> Iterator[tuple[int, Rule]]:
        """This rule in every form, with the number of changes that each takes."""
        decays = FORMS["decay"] if self["weight_decay"].any() else (self.decay,)
        corrections = FORMS["correction"] if self.family == "Adam" else (self.correction,)
        epsilons = FORMS["epsilon"] if self.family != "SGD" else (self.epsilon,)
        now = (self.decay, self.correction, self.epsilon)
        for form in product(decays, corrections, epsilons):
            changes = sum(new != old for new, old in zip(form, now, strict=True))
            yield changes, Rule(self.family, self.settings, *form)

    @np.errstate(all="ignore")
    def path(self, start: Array, gradients: Array, rates: Array) -> Array:
        """The weights after each step."""
        weights, path = start.astype(np.float64), []
        state = {name: np.zeros_like(weights) for name in ("mean", "peak", "buffer")}
        state["square"] = np.zeros_like(weights) + self["initial_accumulator_value"]
        for step, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), 1):
            gradient = np.where(self["maximize"], -gradient, gradient)
            decay = self["weight_decay"] * weights
            if self.decay == "coupled":
                gradient = gradient + decay
            else:
                weights = weights - decay * (rate if self.decay == "decoupled" else 1)
            weights = weights - rate * getattr(self, f"_{self.family.lower()}")(
                state, gradient, step
            )
            path.append(weights)
        return np.array(path)

    def _root(self, square: Array, correction: Array | float = 1.0) -> Array:
        if self.epsilon == "inside":
            root = np.sqrt(square / correction + self["eps"])
        elif self.epsilon == "uncorrected":
            root = (np.sqrt(square) + self["eps"]) / np.sqrt(correction)
        else:
            root = np.sqrt(square / correction) + self["eps"]
        return np.asarray(root)

    def _adam(self, state: dict[str, Array], gradient: Array, step: int) -> Array:
        state["mean"] += (1 - self["beta1"]) * (gradient - state["mean"])
        state["square"] += (1 - self["beta2"]) * (gradient**2 - state["square"])
        state["peak"] = np.maximum(state["peak"], state["square"])
        step += self.correction == "ahead"
        first = 1 if self.correction in ("none", "second") else 1 - self["beta1"] ** step
        second = 1 if self.correction in ("none", "first") else 1 - self["beta2"] ** step
        square = np.where(self["amsgrad"], state["peak"], state["square"])
        return np.asarray(state["mean"] / first / self._root(square, second))

    def _sgd(self, state: dict[str, Array], gradient: Array, step: int) -> Array:
        momentum = self["momentum"]
        damped = gradient * (1 - self["dampening"] * (step > 1) * (momentum > 0))
        state["buffer"] = momentum * state["buffer"] + damped
        return np.where(self["nesterov"], gradient + momentum * state["buffer"], state["buffer"])

    def _rmsprop(self, state: dict[str, Array], gradient: Array, step: int) -> Array:
        state["square"] += (1 - self["alpha"]) * (gradient**2 - state["square"])
        state["mean"] += (1 - self["alpha"]) * (gradient - state["mean"])
        root = self._root(state["square"] - self["centered"] * state["mean"] ** 2)
        state["buffer"] = self["momentum"] * state["buffer"] + gradient / root
        return np.asarray(state["buffer"])

    def _adagrad(self, state: dict[str, Array], gradient: Array, step: int) -> Array:
        state["square"] += gradient**2
        return np.asarray(
            gradient / self._root(state["square"]) / (1 + (step - 1) * self["lr_decay"])
        )

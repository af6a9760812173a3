"""`Training` and `Recipe`: how a port is trained."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from parity.errors import ModelError, UsageError

Loss = Callable[[Any], Any]
"""From a model's result to a scalar tensor."""
Criterion = Callable[[Any, Any], Any]
"""From a model's result and the batch's labels to a scalar tensor."""
Level = str | Callable[[Any], Any]
"""An ``amp`` level, or a function that puts a cell in mixed precision and returns it."""

LEVELS = ("O0", "O1", "O2", "O3", "auto")
MOST_STEPS = 1_000_000


class LevelError(ModelError):
    """MindSpore cannot put the port in this level of mixed precision."""


@dataclass(frozen=True)
class Recipe:
    """What one side does with its gradients: clip them, update the weights, step the schedule."""

    optimizer: Any
    scheduler: Any = None
    """Its ``step()`` is called after each update."""
    clip: float | Callable[[Any], Any] | None = None
    """A global norm, or a function. torch's takes the parameters and clips in place; MindSpore's
    takes the gradients and returns them."""
    loss_scale: float = 1.0
    """The factor that the gradients still carry when they reach ``clip`` and the optimizer."""

    def __post_init__(self) -> None:
        if not (self.clip is None or callable(self.clip) or is_positive(self.clip)):
            raise UsageError(f"clip must be a norm above 0 or a function, not {self.clip!r:.40}.")
        if not is_positive(self.loss_scale):
            raise UsageError(f"loss_scale must be a number above 0, not {self.loss_scale!r:.40}.")
        if self.scheduler is not None and not hasattr(self.scheduler, "step"):
            raise UsageError(
                f"A scheduler needs a step() method, and {type(self.scheduler).__name__} has none. "
                "Give a list of rates or a LearningRateSchedule to the optimizer as learning_rate."
            )


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a declared port is trained. Every field may be left out."""

    loss: Loss | tuple[Loss, Loss] | None = None
    """One function for both sides, or the reference's and the port's."""
    criterion: Criterion | tuple[Criterion, Criterion] | None = None
    """The same for a loss that needs the labels of ``batches``, which the models then don't get."""
    optimizers: tuple[Callable[[Any], Any], Callable[[Any], Any]] | None = None
    """For each side, a function from the model to its optimizer or `Recipe`. By default AdamW."""
    batches: Any = None
    """One epoch of inputs, or a function from the config to it. By default, the port's inputs."""
    validation: Any = None
    """The same for the validation loss."""
    steps: int | None = None
    """How long the suite trains."""
    every: int | None = None
    """Validate, and convert the port's weights back, after so many steps."""
    limit: float = 0.05
    """How far apart the losses of the first epoch may be."""
    amp: Level | Sequence[Level] = ()
    """The levels of mixed precision in which the port is trained."""
    loss_scale: Any = None
    """For those levels: a fixed scale, a scaler, or both sides' scalers. By default dynamic."""
    loaders: tuple[Callable[[Any], Any], Callable[[Any], Any]] | None = None
    """Functions from the config to the torch ``DataLoader`` and to the MindSpore dataset."""
    accept: Collection[str] = ()
    """Causes that are reported and do not fail, such as ``epsilon-place``."""

    def __post_init__(self) -> None:
        for name in ("loss", "criterion"):
            for_both(getattr(self, name), name)
        for name in ("optimizers", "loaders"):
            given = getattr(self, name)
            if given is not None and not all(map(is_factory, two(given, name))):
                raise UsageError(
                    f"Training's {name} must be two functions that build them, since each run "
                    "builds its own. Put lambda in front."
                )
        if self.criterion is not None and self.batches is None:
            raise UsageError("Training's criterion takes the labels of batches=. Give those too.")
        check_count(self.steps, "steps")
        check_count(self.every, "every")
        check_limit(self.limit, "limit")
        levels_of(self.amp)


def is_positive(given: Any) -> bool:
    return isinstance(given, int | float) and not isinstance(given, bool) and 0 < given < math.inf


def check_limit(given: Any, name: str) -> None:
    if not is_positive(given):
        raise UsageError(f"{name} must be a number above 0, not {given!r:.40}.")


def check_count(given: Any, name: str, least: int = 1) -> None:
    if given is not None and not (type(given) is int and least <= given <= MOST_STEPS):
        raise UsageError(
            f"{name} must be a whole number from {least} to {MOST_STEPS:,}, not {given!r:.40}."
        )


def check_options(options: Collection[str], function: str) -> None:
    """Those that go on to `compare`."""
    for unknown in set(options) - {"limits", "mapping", "excuse"}:
        raise UsageError(f"{function} has no argument {unknown!r}.")


def two(given: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise UsageError(f"{name} must be a pair: the reference's, then the port's.")
    return given[0], given[1]


def for_both(given: Any, name: str) -> tuple[Any, Any] | None:
    """A function for each side."""
    if given is None:
        return None
    functions = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(functions) != 2 or not all(map(callable, functions)):
        raise UsageError(f"{name} must be a function, or the reference's and the port's as a pair.")
    return functions[0], functions[1]


def levels_of(given: Any) -> list[Level]:
    """The levels as MindSpore spells them."""
    spelt = {level.lower(): level for level in LEVELS}
    levels = []
    for level in given if isinstance(given, tuple | list) else [given]:
        if not callable(level) and str(level).strip().lower() not in spelt:
            raise UsageError(
                f"{level!r:.40} is no amp level. Use {', '.join(LEVELS)}, or a function that puts "
                "a cell in mixed precision."
            )
        levels.append(level if callable(level) else spelt[str(level).strip().lower()])
    return levels


def is_factory(given: Any) -> bool:
    """Rather than a cell, which can be called too."""
    return callable(given) and (isinstance(given, type) or not hasattr(given, "construct"))

"""The ways in which a port may be spread over ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from parity.errors import UsageError
from parity.records import Array
from parity.training.declaration import Loss

Weights = Callable[[dict[str, Array], int, int], Mapping[str, Array]]
"""From the whole model's weights, a rank and the number of ranks to that rank's weights."""


def by_name(state: dict[str, Array], rank: int, ranks: int) -> Mapping[str, Array]:
    return state


@dataclass(frozen=True, kw_only=True)
class DataParallel:
    """Each rank holds the whole port and takes a part of the batch."""

    kind: ClassVar[str] = "data"
    reducer: Callable[[Any], Callable[[Any], Any]] | None = None
    """From the parameters to what averages their gradients. By default, DistributedGradReducer."""
    step: Callable[[Any, Any], Callable[..., Any]] | None = None
    """From a cell that gives the loss, and an optimizer, to what trains on one batch."""
    split: Callable[[Any, int, int], Any] | None = None
    """From the inputs as arrays, a rank and the number of ranks to that rank's inputs."""
    loss: Loss | tuple[Loss, Loss] | None = None
    """From a result to a scalar: one function for both sides, or the reference's and the port's."""
    name: str = ""

    def __post_init__(self) -> None:
        for name in ("reducer", "step", "split"):
            if getattr(self, name) is not None:
                require_function(getattr(self, name), f"DataParallel's {name}")
        if self.reducer and self.step:
            raise UsageError("A step does its own reducing. Give DataParallel a reducer or a step.")


@dataclass(frozen=True)
class Divided:
    """Each rank holds a part of the model."""

    kind: ClassVar[str]
    build: Callable[..., Any]
    """Builds one rank's cell as the port is built. It gets ``rank`` and ``ranks`` if it asks."""
    _: KW_ONLY
    weights: Weights | None = by_name
    """Arrays that are too long on one axis are cut in rank order. None: ``build`` loads them."""
    name: str = ""

    def __post_init__(self) -> None:
        require_function(self.build, f"{type(self).__name__}'s build")
        if self.weights is not None:
            require_function(self.weights, f"{type(self).__name__}'s weights")


class TensorParallel(Divided):
    """Each rank holds a shard of the large layers, and takes the whole batch."""

    kind = "tensor"


class Pipeline(Divided):
    """Each rank holds one stage, which takes the result of the stage before it."""

    kind = "pipeline"


Parallel = DataParallel | TensorParallel | Pipeline


def require_function(given: Any, what: str) -> None:
    is_model = hasattr(given, "state_dict") and not isinstance(given, type)
    if is_model or not callable(given):
        raise UsageError(
            f"{what} must be a class or function, which each rank calls, not a "
            f"{type(given).__name__} object. Leave out the call, or wrap it in a lambda."
        )


def named(parallel: Parallel | Sequence[Parallel]) -> dict[str, Parallel]:
    """Each way, by the word that ends its result's name."""
    ways = list(parallel) if isinstance(parallel, list | tuple) else [parallel]
    found: dict[str, Parallel] = {}
    for way in ways:
        if not isinstance(way, Parallel):
            raise UsageError(
                "parallel must be a parity.DataParallel, TensorParallel or Pipeline, or a list of "
                f"those; this is {way!r:.60}."
            )
        if (name := way.name or way.kind) in found:
            raise UsageError(f"Two ways to run in parallel are called {name!r}. Give each a name=.")
        found[name] = way
    return found

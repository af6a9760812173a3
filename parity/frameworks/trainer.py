"""What training either model takes: gradients, updates, and undoing both."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from types import CodeType
from typing import Any, ClassVar, Literal

from parity.errors import UsageError
from parity.frameworks.adapter import Adapter, Arguments
from parity.records import Array, Entry, Node
from parity.training.declaration import Recipe, is_factory
from parity.training.drops import Hear

DEFAULT_RATE = 1e-4

Mode = Literal["training", "statistics", "evaluation"]
"""Which parts are in training mode: all but random ones, those with statistics, or none."""
Undo = Callable[[], object]

_RANDOM = re.compile(r"drop|rand|bernoulli|noise|jitter|stochastic|gumbel|augment", re.I)
_NOT_SETTINGS = re.compile(
    r"params|param_names|lr|lr_float|\w+_lr|\w+_momentum|foreach|fused|capturable|differentiable"
    r"|decoupled_weight_decay|grad_centralization"
)


class Updater(ABC):
    """One side's `Recipe`, seen without regard to its framework."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.optimizer = recipe.optimizer
        self.groups: list[tuple[list[Any], dict[str, float]]] = self._groups()
        """Parameters with their settings, under torch's names. `rates` has one for each."""
        self.parameters = [tensor for tensors, _ in self.groups for tensor in tensors]

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def _groups(self) -> list[tuple[list[Any], dict[str, float]]]: ...

    @abstractmethod
    def rates(self) -> list[float]:
        """The learning rates of the next update. NaN where the optimizer does not tell."""

    @abstractmethod
    def clip(self, gradients: Sequence[Any]) -> Sequence[Any]: ...

    @abstractmethod
    def update(self, gradients: Sequence[Any]) -> None:
        """Change the weights, and step the schedule."""

    @abstractmethod
    def skip(self) -> None:
        """Step the schedule alone."""

    @property
    def length(self) -> int | None:
        """How many steps it has rates for, if they are a list."""
        return None

    @staticmethod
    def settings_in(group: Mapping[str, Any]) -> dict[str, float]:
        settings = {k: v for k, v in group.items() if not _NOT_SETTINGS.fullmatch(k)}
        settings.update(zip(("beta1", "beta2"), settings.pop("betas", ()), strict=False))
        return {
            name: float(value)
            for name, value in settings.items()
            if isinstance(value, int | float) or getattr(value, "ndim", None) == 0
        }


class Trainer(ABC):
    """One model in training. Its methods are for use inside `preserved`."""

    optimizer_type: ClassVar[type]
    label_dtype: ClassVar[str]

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.model = adapter.model
        self._undo: list[Undo] = []

    @abstractmethod
    def preserved(self) -> AbstractContextManager[None]:
        """Afterwards the model and its optimizer are as before."""

    @abstractmethod
    def _saved(self, tensor: Any) -> Undo: ...

    @abstractmethod
    def _train(self, training: bool, resting: Iterable[Any]) -> None:
        """Set the model's mode, and then put these parts in evaluation mode."""

    @abstractmethod
    def _default_optimizer(self, steps: int) -> Any: ...

    @abstractmethod
    def _updater(self, recipe: Recipe) -> Updater: ...

    @abstractmethod
    def trainable(self) -> dict[str, Any]: ...

    @abstractmethod
    def gradients(
        self, arguments: Arguments, loss: Callable[[Any], Any], weights: Sequence[Any], scale: float
    ) -> tuple[float, Sequence[Any]]:
        """The loss, and the gradients of ``scale`` times it. torch's may be None."""

    @abstractmethod
    def pick(self, tensor: Any, places: Array) -> Any:
        """These elements of the flattened tensor, in float32."""

    @abstractmethod
    def write(self, tensor: Any, array: Array) -> None:
        """In place, where a compiled optimizer sees it."""

    @abstractmethod
    def dropping_nothing(self, hear: Hear) -> AbstractContextManager[Any]:
        """A context in which each dropout is heard, and only multiplies by what ``hear`` gives."""

    def labels(self, array: Array) -> Any:
        """A tensor of the dtype that the framework's losses take."""
        dtypes = {"i": self.label_dtype, "u": self.label_dtype, "f": "float32"}
        return self.adapter.from_numpy(array, dtypes.get(array.dtype.kind))

    def call_site(self) -> tuple[str, int] | None:
        """The line of the port's code that is running. The reference's is never shown."""
        return None

    def forward(self, arguments: Arguments) -> Any:
        return self.adapter.run(arguments)

    def read(self, entry: Entry) -> Array:
        """It may share the tensor's memory."""
        return self.adapter.to_numpy(self._tensor_of(entry))

    def _tensor_of(self, entry: Entry) -> Any:
        """A pass may have replaced a buffer with another."""
        part = self.adapter.parts[entry.owners[0]]
        return getattr(part, entry.name.rpartition(".")[2], self.adapter.entries[entry])

    def reset(self) -> None:
        """Back to the weights and the optimizer's state of the start."""
        for undo in self._undo:
            undo()

    def set_mode(self, mode: Mode) -> None:
        parts = self.adapter.parts.items()
        if mode == "training":
            resting = [part for node, part in parts if _is_random(node.kind)]
        else:
            resting = [part for node, part in parts if not self._has_statistics(node)]
        self._train(mode != "evaluation", resting)

    def train_all_but(self, resting: Iterable[Node]) -> None:
        self._train(True, [self.adapter.parts[node] for node in resting])

    def updater(self, given: Any, steps: int) -> Updater:
        """From an optimizer, a `Recipe`, a function of the model that gives either, or None."""
        side = self.adapter.side
        if given is None:
            if not self.trainable():
                raise UsageError(f"The {side} has no trainable parameter, so it cannot be trained.")
            given = self.adapter.perform(
                partial(self._default_optimizer, steps), what="building AdamW"
            )
        elif is_factory(given):
            given = self.adapter.perform(partial(given, self.model), what="its optimizer function")
        given = Recipe(*given) if isinstance(given, tuple) and len(given) == 2 else given
        recipe = given if isinstance(given, Recipe) else Recipe(given)
        if not isinstance(recipe.optimizer, self.optimizer_type):
            raise UsageError(
                f"The {side}'s optimizer must be one of {self.adapter.package}'s, or a "
                f"parity.Recipe that holds one; this is {recipe.optimizer!r:.40}. Give the "
                "reference's first."
            )
        updater = self._updater(recipe)
        held = set(map(id, self.adapter.entries.values()))
        if strays := [tensor for tensor in updater.parameters if id(tensor) not in held]:
            raise UsageError(
                f"{len(strays)} of the parameters in the {side}'s optimizer are not the {side}'s. "
                "Build the optimizer on the very model that is compared."
            )
        self._undo += self._kept([recipe.optimizer, recipe.scheduler], held)
        return updater

    def _has_statistics(self, node: Node) -> bool:
        entries = self.adapter.entries
        is_leaf = not node.children and not _is_random(node.kind)
        return is_leaf and any(e.floating and not e.trainable for e in entries if node in e.owners)

    def _kept(self, members: Iterable[Any], seen: set[int]) -> Iterator[Undo]:
        """What undoes any change to optimizers and schedulers, and to what they hold."""
        for member in members:
            if id(member) in seen:
                continue
            seen.add(id(member))
            if isinstance(member, self.adapter.tensor_type):
                yield self._saved(member)
                continue
            is_stepped = isinstance(member, self.optimizer_type) or hasattr(member, "step")
            if is_stepped and hasattr(member, "__dict__") and not isinstance(member, type):
                member = vars(member)
            if isinstance(member, dict | list):
                yield partial(_refill, member, member.copy())
            if isinstance(member, dict | list | tuple):
                yield from self._kept(member.values() if isinstance(member, dict) else member, seen)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(content)
    else:
        container.update(content)


@cache
def _is_random(kind: type) -> bool:
    """Whether its code reads its mode in a method that also speaks of dropout or the like."""
    own = [base for base in kind.__mro__ if base.__name__ not in ("Module", "Cell", "object")]
    methods = (m for base in own for name, m in vars(base).items() if name != "__init__")
    spoken = (_words(inspect.unwrap(m).__code__) for m in methods if inspect.isfunction(m))
    return bool(_RANDOM.search(kind.__name__)) or any(
        "training" in words and any(map(_RANDOM.search, words)) for words in spoken
    )


def _words(code: CodeType) -> set[str]:
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= _words(constant)
        elif isinstance(constant, tuple):  # the keywords of a call
            words.update(word for word in constant if isinstance(word, str))
    return words

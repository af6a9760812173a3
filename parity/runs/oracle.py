"""All that a comparison asks of the reference, whether that is live or was recorded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from parity.capture.assembly import CloseUp
from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.pairing.fingerprints import Fingerprint, Links
from parity.records import Array, Node, Recording, Rounding, Value, Weight
from parity.result import Environment
from parity.steps import Step

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.precision.working import Working


class Oracle(ABC):
    def __init__(self, root: Node, feed: Feed, inputs: dict[str, Array]) -> None:
        self.root, self.feed = root, feed
        self.inputs = inputs
        """The input tensors, positional ones under the names that the reference gives them."""
        self.weights = [weight for node in root.walk() for weight in node.weights]
        self.padding = Padding(inputs, {n for weight in self.weights for n in weight.shape})

    @abstractmethod
    def working_in(self, dtype: object, port: MindSporeAdapter) -> AbstractContextManager[Working]:
        """Put both sides in the dtypes in which they are compared."""

    @abstractmethod
    def environment(self, port: MindSporeAdapter, dtype: str) -> Environment: ...

    @abstractmethod
    def links(self, port: Iterable[Weight], dtype: str | None) -> Links:
        """``dtype`` is the half precision to which the weights are rounded first."""

    @abstractmethod
    def fingerprint(self, weight: Weight, dtype: str | None) -> Fingerprint | None: ...

    @abstractmethod
    def record(self, close_up: CloseUp | None = None) -> Recording: ...

    @abstractmethod
    def errors_in(
        self, dtype: str, recording: Recording, replaced: Collection[int] | None, draws: int
    ) -> dict[int, float]:
        """By content, how far it is off in that dtype: freely, or with these contents replaced."""

    @abstractmethod
    def narrow_in(self, dtype: str) -> set[str]:
        """The kinds of step that it does not raise to float32 when it runs in that dtype."""

    @abstractmethod
    def rounding(self, recording: Recording) -> Rounding:
        """How far the reference's results move with its own last bits."""

    @abstractmethod
    def rate_of(self, node: Node) -> float | None:
        """What the module drops in training mode. None if it is no dropout."""

    @abstractmethod
    def rates_stated(self, nodes: Iterable[Node]) -> set[float]:
        """The rates that these modules keep in attributes, for a function to use."""

    @abstractmethod
    def respond(self, node: Node, array: Array) -> Array:
        """One module's result for this input."""

    @abstractmethod
    def half_error(self, node: Node, array: Array, spread: float, dtype: str) -> float:
        """How far that result is off in half precision. ``spread`` is that of the input."""

    @abstractmethod
    def steps_of(self, node: Node, array: Array) -> Step | None:
        """The last step of that result."""

    @abstractmethod
    def steps_to(
        self, wanted: Collection[Value], known: Collection[int], recording: Recording
    ) -> dict[Value, Step]:
        """The last step of each wanted value. Its operands lead back to the ``known`` contents."""

    @abstractmethod
    def remarks(self) -> list[str]:
        """Notes for the result, such as what it was asked for and could not give."""

    @abstractmethod
    def require_weights(self, links: Links, excused: Collection[str]) -> None:
        """Raise if the port's weights show that it cannot be compared with this."""

    @abstractmethod
    def require_repeatable(self, recording: Recording) -> None:
        """Raise if it gives other results than these by chance, which no port could match."""

    def answering(self) -> AbstractContextManager[Any]:
        """The context for many small questions."""
        return nullcontext()

    def idle(self) -> AbstractContextManager[Any]:
        """The context for work in NumPy."""
        return nullcontext()

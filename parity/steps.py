"""The reference's computation as a graph of operators, which can be run again with changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Literal

from parity.records import Array, Node, Shape, Weight

Origin = frozenset[Literal["data", "mask", "weights", "mixed"]]
"""What a step depends on: the inputs, their padding, weights, and products of inputs with those."""

Changes = Mapping["Step", Array]
"""Steps, and the results that they are to have in place of their own."""

_ORDER = count()


@dataclass(eq=False, repr=False)
class Step:
    """One operator of the reference, with its result.

    ``name`` and the keys of ``arguments`` are those of torch's aten operator. A step without
    operands is a ``weight``, an ``input``, a ``constant``, or ``known``: a tensor that the port had
    right.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """With a `Step` for each tensor, also inside lists."""
    run: Callable[[dict[str, Any]], Array] | None = None
    read: Callable[[], Array] | None = None
    origin: Origin = frozenset()
    module: Node | None = None
    weight: Weight | None = None
    part: int | None = None
    """Which of the operator's results it is, if there are several."""
    order: int = field(default_factory=_ORDER.__next__)

    @cached_property
    def value(self) -> Array:
        """What the reference computed. It may be the memory of a weight, so it is read-only."""
        return read_only(self.read() if self.read else self.again())

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @cached_property
    def operands(self) -> list[Step]:
        groups = (a if isinstance(a, list) else [a] for a in self.arguments.values())
        return [member for group in groups for member in group if isinstance(member, Step)]

    @property
    def is_data(self) -> bool:
        """Whether it depends on the model's inputs, beyond their lengths."""
        return "data" in self.origin

    def again(self, changes: Changes | None = None, /, **arguments: Any) -> Array:
        """Its result with some operands or arguments changed."""
        assert self.run, f"{self} has no operands"

        def given(argument: Any) -> Any:
            if isinstance(argument, Step):
                return changes[argument] if changes and argument in changes else argument.value
            return list(map(given, argument)) if isinstance(argument, list) else argument

        return self.run({name: given(a) for name, a in {**self.arguments, **arguments}.items()})

    def upstream(self) -> list[Step]:
        """This step and all that it was computed from, in their order."""
        return sorted(_reached([self]), key=lambda step: step.order)

    def __repr__(self) -> str:
        return f"<Step {self.name} {self.shape}>"


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _reached(steps: Iterable[Step]) -> Iterator[Step]:
    seen, waiting = set(steps), list(steps)
    while waiting:
        yield (step := waiting.pop())
        fresh = set(step.operands) - seen
        seen |= fresh
        waiting += fresh


def rerun(steps: Iterable[Step], changes: Changes) -> dict[Step, Array]:
    """The changes, and the new result of each of these steps that they reach."""
    results = dict(changes)
    for step in steps:
        if step not in results and any(operand in results for operand in step.operands):
            results[step] = step.again(results)
    return results

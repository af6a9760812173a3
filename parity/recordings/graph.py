"""A recording's steps as `Step` objects, which run on NumPy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from parity import aten
from parity.precision.formats import UNITS, rounded
from parity.recordings.index import Computed, Function, Stored
from parity.records import Array, Node, Value, Weight
from parity.steps import Step


@dataclass
class Steps:
    written: Sequence[Computed]
    nodes: Sequence[Node]
    weights: Sequence[Weight]
    read: Callable[[Stored], Array]

    def leading_to(self, lasts: Collection[int], known: Mapping[int, Value]) -> Mapping[int, Step]:
        """These steps, with operands that lead back to the ``known`` contents."""

        def cut(number: int) -> Step | None:
            step = self.written[number]
            if step.name != "known" or not step.value or step.value[0] not in known:
                return None
            value = known[step.value[0]]
            if value.is_mask or not any(_operands(self._behind(step).arguments)):
                return None
            read, module = partial(self.read, step.value), value.maker.node if value.maker else None
            return Step("known", read=read, origin=frozenset(step.origin), module=module)

        return self._build(lasts, cut, keeps_values=True)

    def applying(self, function: Function, array: Array) -> Step:
        """The last step of a module on this input."""

        def cut(number: int) -> Step | None:
            if number != function.first:
                return None
            return Step("input", read=lambda: array, origin=frozenset({"data"}))

        return self._build([function.last], cut, keeps_values=False)[function.last]

    def _behind(self, step: Computed) -> Computed:
        while step.name == "known":
            step = self.written[step.arguments["self"]["step"]]
        return step

    def _build(
        self, lasts: Iterable[int], cut: Callable[[int], Step | None], keeps_values: bool
    ) -> dict[int, Step]:
        needed, waiting = set(lasts), list(lasts)
        while waiting:
            if not cut(number := waiting.pop()):
                fresh = set(_operands(self.written[number].arguments)) - needed
                needed |= fresh
                waiting += fresh
        built: dict[int, Step] = {}
        for number in sorted(needed):
            built[number] = cut(number) or self._step(self.written[number], built, keeps_values)
        return built

    def _step(self, written: Computed, built: dict[int, Step], keeps_values: bool) -> Step:
        def given(plain: Any) -> Any:
            if isinstance(plain, list):
                return list(map(given, plain))
            return built[plain["step"]] if isinstance(plain, dict) else plain

        arguments = {name: given(plain) for name, plain in written.arguments.items()}
        is_kept = keeps_values or "data" not in written.origin
        read = partial(self.read, written.value) if written.value and is_kept else None
        if written.name == "known":
            shown: Step = arguments["self"]
            shown.read = shown.read or read
            return shown
        weight = None if written.weight is None else self.weights[written.weight]
        return Step(
            written.name,
            arguments,
            partial(_run, written) if arguments else None,
            weight.read if weight else read,
            frozenset(written.origin),
            None if written.module is None else self.nodes[written.module],
            weight,
            written.part,
        )


def _operands(plain: Any) -> Iterator[int]:
    for member in plain.values() if isinstance(plain, dict) else plain:
        if isinstance(member, dict):
            yield member["step"]
        elif isinstance(member, list):
            yield from _operands(member)


def _run(written: Computed, arguments: dict[str, Any]) -> Array:
    try:
        result = aten.compute(written.name, arguments, written.part)
    except TypeError as error:
        raise ValueError(str(error)) from error
    if arguments.get("dtype") in UNITS:
        return rounded(result, arguments["dtype"])
    return np.asarray(result, written.dtype or ("float32" if result.dtype == float else None))

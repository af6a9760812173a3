"""Run a long attention for a few of its queries only. That is enough to rule most mistakes out."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from parity.records import Array
from parity.steps import Changes, Step

_QUERIES = 24
_LONG = 96


class FewRows:
    def __init__(self, steps: list[Step], products: Step, mixing: Step) -> None:
        self._steps, self._mixing = steps, mixing
        self._length = products.shape[-2]
        self._rows = np.unique(np.linspace(0, self._length - 1, _QUERIES).astype(np.intp))
        self._between = {products}
        for step in mixing.upstream():
            if self._between.intersection(step.operands):
                self._between.add(step)

    @classmethod
    def of(cls, steps: list[Step]) -> tuple[FewRows, Array] | None:
        """With the elements of the last step that it computes. None if it would not serve."""
        products = [s for s in steps if s.name == "matmul" and all(o.is_data for o in s.operands)]
        if len(products) != 2 or products[0].operands[0].value.ndim < 3:
            return None
        query, due = products[0].operands[0], steps[-1].value
        with suppress(RuntimeError, IndexError, ValueError, KeyError):
            if query.shape[-2] >= _LONG:
                few = cls(steps, *products)
                result = few.result({query: query.value})
                known = ~np.isnan(result)
                gaps = np.abs(result - due)[known]
                if known.any() and np.median(gaps) <= 1e-5 * np.abs(due).max():
                    return few, known
        return None

    def result(self, changes: Changes) -> Array:
        """Of the last step, with NaN for what depends on the other queries."""
        whole, cut = dict(changes), dict[Step, Array]()
        for step in self._steps:
            if step in whole or not any(o in whole or o in cut for o in step.operands):
                continue
            if step not in self._between:
                whole[step] = step.again(whole)
            elif step is self._mixing:
                whole[step] = np.full(step.shape, np.nan, np.float32)
                whole[step][..., self._rows, :] = self._few(step, whole, cut)
            else:
                cut[step] = self._few(step, whole, cut)
        return whole.get(self._steps[-1], self._steps[-1].value)

    def _few(self, step: Step, whole: Changes, cut: Changes) -> Array:
        given = {}
        for number, operand in enumerate(step.operands):
            array = cut[operand] if operand in cut else whole.get(operand, operand.value)
            has_rows = array.shape[-2:-1] == (self._length,) and operand not in cut
            is_right_side = step.name == "matmul" and number == 1
            given[operand] = array[..., self._rows, :] if has_rows and not is_right_side else array
        if step.name == "reshape":
            return given[step.operands[0]].reshape(*step.shape[:-2], len(self._rows), -1)
        return step.again(given)

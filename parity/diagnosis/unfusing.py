"""Write out fused operators, so that a mistake finds the same steps in every reference."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from parity.frameworks.torch_steps import made
from parity.records import Array
from parity.steps import Step

_BLOCKED = float(np.finfo(np.float32).min)


def unfuse(step: Step) -> Step:
    expand = _EXPANSIONS.get(step.name)
    result = expand(step) if expand else step
    result.module = step.module
    return result


def _attention(step: Step) -> Step:
    given = step.arguments
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if given["enable_gqa"]:
        repeats = query.shape[-3] // key.shape[-3]
        key, value = (
            made("repeat_interleave", self=shared, repeats=repeats, dim=-3)
            for shared in (key, value)
        )
    products = made("matmul", self=query, other=made("transpose", self=key, dim0=-1, dim1=-2))
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = made("mul", self=products, other=scale)
    if given["is_causal"]:
        mask = Step("constant", read=partial(_triangle, query.shape[-2], given["key"].shape[-2]))
    if mask and (given["is_causal"] or mask.value.dtype == bool):
        scores = made(
            "masked_fill", self=scores, mask=made("logical_not", self=mask), value=_BLOCKED
        )
    elif mask:
        scores = made("add", self=scores, other=made("clamp_min", self=mask, min=_BLOCKED))
    return made("matmul", self=made("softmax", self=scores, dim=-1), other=value)


def _triangle(queries: int, keys: int) -> Array:
    return np.tri(queries, keys, dtype=bool)


def _product_and_sum(step: Step) -> Step:
    given = step.arguments
    term, first, second = step.operands
    result = made("matmul", self=first, other=second)
    if given["alpha"] != 1:
        result = made("mul", self=result, other=given["alpha"])
    if given["beta"] not in (0, 1):
        term = made("mul", self=term, other=given["beta"])
    return made("add", self=result, other=term) if given["beta"] else result


def _einsum(step: Step) -> Step:
    """A product of two stacks of matrices becomes one."""
    operands, _, result = step.arguments["equation"].replace(" ", "").partition("->")
    if len(step.operands) != 2 or "." in operands or not result:
        return step
    first, second = operands.split(",")
    stack = "".join(axis for axis in result if axis in first and axis in second)
    rows, columns = (
        "".join(axis for axis in ours if axis not in others)
        for ours, others in ((first, second), (second, first))
    )
    summed = "".join(axis for axis in first if axis in second and axis not in result)
    if not len(rows) == len(columns) == len(summed) == 1 or len(result) != len(stack) + 2:
        return step

    def arranged(operand: Step, axes: str, wanted: str) -> Step:
        return made("permute", self=operand, dims=[axes.index(axis) for axis in wanted])

    left = arranged(step.operands[0], first, stack + rows + summed)
    right = arranged(step.operands[1], second, stack + summed + columns)
    return arranged(made("matmul", self=left, other=right), stack + rows + columns, result)


_EXPANSIONS: dict[str, Callable[[Step], Step]] = {
    "scaled_dot_product_attention": _attention,
    "addmm": _product_and_sum,
    "baddbmm": _product_and_sum,
    "einsum": _einsum,
}

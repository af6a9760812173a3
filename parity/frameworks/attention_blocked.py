"""Attention on one block of queries at a time, so that memory is linear in length.

A block meets only the keys that it may see, and the backward pass computes its probabilities again.
On the CPU, broadcasting is ten times slower than an operator on equal shapes, and slicing ten times
slower than gathering, so neither is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from parity.attention.cases import AttentionCase
from parity.frameworks.mindspore_side import dtype_named
from parity.precision.formats import FLOAT16_MASK
from parity.records import Array

_TILE, _UNMASKED_TILE = 128, 1024
"""Small blocks skip more hidden keys. With none to skip, they only make the products slower."""

_times = ops.BatchMatMul()
_times_transposed = ops.BatchMatMul(transpose_b=True)
_transposed_times = ops.BatchMatMul(transpose_a=True)


def bias_of(allowed: Array, dtype: str) -> Any:
    """Finite, since a row of -inf corrupts the other rows of the CPU's softmax."""
    hidden = np.float32(FLOAT16_MASK if dtype == "float16" else -1e30)
    return ms.Tensor(np.where(allowed, np.float32(0), hidden)).astype(dtype_named(dtype))


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: slice
    """Whole tiles."""
    biases: list[Any]
    """One for each of those tiles, or none if the block sees all their keys."""


def _plan(case: AttentionCase, tile: int) -> Iterator[_Block]:
    """Equal tiles of the mask share a tensor, so their number does not grow with the length."""
    made: dict[tuple[Any, ...], Any] = {}

    def bias(seen: Array, rows: int) -> Any:
        if (key := (rows, seen.shape, seen.tobytes())) not in made:
            whole = np.broadcast_to(seen, (case.batch, case.heads, rows, seen.shape[-1]))
            grouped = whole.reshape(case.batch, case.key_heads, -1, seen.shape[-1])
            made[key] = bias_of(grouped, case.dtype)
        return made[key]

    for start in range(0, case.queries, tile):
        rows, seen = min(tile, case.queries - start), case.allowed(slice(start, start + tile))
        first, last = np.flatnonzero(seen.any((0, 1, 2)))[[0, -1]].tolist()
        keys = slice(first // tile * tile, min((last // tile + 1) * tile, case.length))
        seen = seen[..., keys]
        step = tile if case.queries > tile else case.length
        parts = [] if seen.all() else np.split(seen, range(step, seen.shape[-1], step), -1)
        yield _Block(slice(start, start + rows), keys, [bias(part, rows) for part in parts])


def _joined(tensors: Any, axis: int) -> Any:
    return tensors[0] if len(tensors) == 1 else ops.cat(tensors, axis)


class BlockedAttention(nn.Cell):
    def __init__(self, case: AttentionCase, tile: int | None = None) -> None:
        super().__init__()
        tile = tile or (_TILE if case.masked else _UNMASKED_TILE)
        self._case, self._blocks = case, tuple(_plan(case, tile))
        self._positions = ms.Tensor(np.arange(case.length, dtype=np.int32))

    def _rows(self, tensor: Any, block: _Block) -> Any:
        """With the heads of one group as more rows."""
        rows = self._part(tensor, block.queries)
        return rows.reshape(self._case.batch, self._case.key_heads, -1, tensor.shape[-1])

    def _part(self, tensor: Any, span: slice) -> Any:
        is_whole = span.stop - span.start == tensor.shape[2]
        return tensor if is_whole else ops.gather(tensor, self._positions[span], 2)

    def _whole(self, blocks: list[Any]) -> Any:
        case = self._case
        return _joined([b.reshape(case.batch, case.heads, -1, case.head_size) for b in blocks], 2)

    @staticmethod
    def _probabilities(block: _Block, query: Any, key: Any) -> Any:
        scores = _times_transposed(query, key)
        return ops.softmax(scores + _joined(block.biases, 3) if block.biases else scores, -1)

    def _added(self, total: Any, part: Any, keys: slice) -> Any:
        """In float32, where rounding does not build up over the blocks."""
        batch, heads, _, size = part.shape
        before, after = (
            [ops.zeros((batch, heads, count, size), ms.float32)] if count else []
            for count in (keys.start, self._case.length - keys.stop)
        )
        whole = _joined([*before, part.astype(ms.float32), *after], 2)
        return whole if total is None else total + whole

    def construct(self, query: Any, key: Any, value: Any) -> Any:
        scaled, outputs = query * self._case.scale, []
        for block in self._blocks:
            keys, values = self._part(key, block.keys), self._part(value, block.keys)
            probabilities = self._probabilities(block, self._rows(scaled, block), keys)
            outputs.append(_times(probabilities, values))
            del probabilities
        return self._whole(outputs)

    def bprop(self, query: Any, key: Any, value: Any, output: Any, upstream: Any) -> Any:
        # Softmax's gradient takes each row's mean from it. As one more column of the upstream
        # gradient, against a column of -1 beside the values, the product does that.
        means = (upstream.astype(ms.float32) * output.astype(ms.float32)).sum(-1, keepdims=True)
        with_means = ops.cat([upstream, means.astype(upstream.dtype)], 3)
        with_ones = ops.cat([value, -ops.ones((*value.shape[:3], 1), value.dtype)], 3)
        scaled = query * self._case.scale
        for_queries, for_keys, for_values = [], None, None
        for block in self._blocks:
            q, up, extended = (self._rows(each, block) for each in (scaled, upstream, with_means))
            k, v = self._part(key, block.keys), self._part(with_ones, block.keys)
            probabilities = self._probabilities(block, q, k)
            for_values = self._added(for_values, _transposed_times(probabilities, up), block.keys)
            for_scores = probabilities * _times_transposed(extended, v)
            for_keys = self._added(for_keys, _transposed_times(for_scores, q), block.keys)
            for_queries.append(_times(for_scores, k))
            del probabilities, for_scores
        gradients: list[Any] = [self._whole(for_queries) * self._case.scale, for_keys, for_values]
        return tuple(gradient.astype(query.dtype) for gradient in gradients)

"""Operators that move, pick or make numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_PADDINGS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _along(array: Any, dim: int, index: Any) -> Any:
    return array[(slice(None),) * (dim % array.ndim) + (index,)]


def _squeeze(self: Any, dim: Any = None) -> Any:
    axes = range(self.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return self.squeeze(tuple(axis for axis in axes if self.shape[axis] == 1))


def _flatten(self: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = self.shape or (1,)
    return self.reshape(*shape[:start_dim], -1, *shape[end_dim % len(shape) + 1 :])


def _unflatten(self: Any, dim: int, sizes: Sequence[int]) -> Any:
    return self.reshape(*self.shape[:dim], *sizes, *self.shape[dim % self.ndim + 1 :])


def _expand(self: Any, size: Sequence[int]) -> Any:
    own = (1,) * (len(size) - self.ndim) + self.shape
    return np.broadcast_to(self, [was if n < 0 else n for was, n in zip(own, size, strict=True)])


def _split(self: Any, split_size: Any = None, split_sizes: Any = None, dim: int = 0) -> Any:
    sizes = split_sizes or split_size
    is_even = isinstance(sizes, int)
    cuts = range(sizes, self.shape[dim], sizes) if is_even else np.cumsum(sizes)[:-1]
    return np.split(self, list(cuts), dim)


def _narrow(self: Any, dim: int, start: int, length: int) -> Any:
    start %= self.shape[dim]
    return _along(self, dim, slice(start, start + length))


def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    """torch passes over a tensor of the shape (0,), whatever the others' rank."""
    return np.concatenate([t for t in tensors if t.shape != (0,)] or tensors, dim)


def _gather(self: Any, dim: int, index: Any) -> Any:
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return self[tuple(places)]


def _picks(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(self: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    result = self.copy()
    if accumulate:
        np.add.at(result, _picks(indices), values)
    else:
        result[_picks(indices)] = values
    return result


def _index_add(self: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    return _index_put(self, [None] * (dim % self.ndim) + [index], alpha * source, accumulate=True)


def _pad(self: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    widths = np.zeros((self.ndim, 2), int)
    widths[self.ndim - len(pad) // 2 :] = np.reshape(pad, (-1, 2))[::-1]
    cut = np.minimum(widths, 0)
    kept = self[tuple(slice(-before, after or None) for before, after in cut)]
    if mode == "constant":
        return np.pad(kept, widths - cut, constant_values=value or 0)
    return np.pad(kept, widths - cut, _PADDINGS[mode])  # type: ignore[call-overload]


def overwrite(self: Any, part: Any, whole: Any, place: Any, size: int) -> Any:
    """A tensor after a write to a view of it. Each is given as shape, strides and offset."""
    memory = np.zeros(size, self.dtype)

    def view(shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        steps = [stride * memory.itemsize for stride in strides]
        return np.ndarray(shape, memory.dtype, memory, offset * memory.itemsize, steps)

    view(*whole)[...] = self
    view(*place)[...] = part
    return view(*whole)


def _same(self: Any, other: Any = None) -> Any:
    return self


def _dropout(p: float, train: bool, input: Any = None, self: Any = None) -> Any:
    if train and p:
        raise NotImplementedError("dropout")
    return self if input is None else input


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("to", "to_copy", "contiguous", "clone", "alias", "detach"), _same),
    **dict.fromkeys(("lift_fresh", "resolve_conj"), _same),
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), _dropout),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    **dict.fromkeys(("view_as", "reshape_as"), lambda self, other: self.reshape(other.shape)),
    **dict.fromkeys(("mT", "t"), lambda self: self.swapaxes(-1, -2) if self.ndim > 1 else self),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    **dict.fromkeys(("zero", "zeros_like", "empty_like"), lambda self: np.zeros_like(self)),
    **dict.fromkeys(("zeros", "empty", "new_zeros"), lambda size, self=None: np.zeros(size)),
    **dict.fromkeys(("ones", "new_ones"), lambda size, self=None: np.ones(size)),
    **dict.fromkeys(
        ("full", "new_full"), lambda size, fill_value, self=None: np.full(size, fill_value)
    ),
    "reshape": lambda self, size=None, shape=None: self.reshape(shape if size is None else size),
    "numpy_T": lambda self: self.T,
    "transpose": lambda self, dim0=None, dim1=None, axis0=None, axis1=None: (
        self.swapaxes(dim0, dim1) if axis0 is None else self.swapaxes(axis0, axis1)
    ),
    "permute": lambda self, dims: self.transpose(dims),
    "movedim": lambda self, source, destination: np.moveaxis(self, source, destination),
    "unsqueeze": lambda self, dim: np.expand_dims(self, dim),
    "squeeze": _squeeze,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "broadcast_tensors": lambda tensors: np.broadcast_arrays(*tensors),
    "expand_as": lambda self, other: np.broadcast_to(self, other.shape),
    "repeat": lambda self, repeats: np.tile(self, repeats),
    "tile": lambda self, dims: np.tile(self, dims),
    "repeat_interleave": lambda self, repeats, dim=None: np.repeat(self, repeats, dim),
    "slice": lambda self, dim, start, end, step: _along(self, dim, slice(start, end, step)),
    "select": lambda self, dim, index: _along(self, dim, index),
    "narrow": _narrow,
    "chunk": lambda self, chunks, dim: _split(self, -(-self.shape[dim] // chunks), dim=dim),
    "unbind": lambda self, dim=0: np.moveaxis(self, dim, 0),
    "cat": _cat,
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "flip": lambda self, dims: np.flip(self, dims),
    "roll": lambda self, shifts, dims: np.roll(self, shifts, dims or None),
    "tril": lambda self, diagonal=0: np.tril(self, diagonal),
    "triu": lambda self, diagonal=0: np.triu(self, diagonal),
    "index": lambda self, indices: self[_picks(indices)],
    "index_put": _index_put,
    "index_add": _index_add,
    "index_select": lambda self, dim, index: self.take(index, dim),
    "gather": _gather,
    "embedding": lambda weight, indices: weight[indices],
    "pad": _pad,
    "constant_pad_nd": _pad,
    "overwrite": overwrite,
    "copy": lambda self, src: np.broadcast_to(src, self.shape),
    "fill": lambda self, value: np.full(self.shape, value),
    "ones_like": lambda self: np.ones_like(self),
    "full_like": lambda self, fill_value: np.full(self.shape, fill_value),
    "scalar_tensor": lambda s: s,
    "arange": lambda end, start=0, step=1: np.arange(start, end, step),
    "view_as_complex": lambda self: self[..., 0] + 1j * self[..., 1],
    "view_as_real": lambda self: np.stack([self.real, self.imag], -1),
}

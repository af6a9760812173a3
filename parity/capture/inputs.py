"""Turn the user's inputs into arguments for either model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from parity import trees
from parity.capture.masks import is_mask
from parity.errors import UsageError, suggest
from parity.frameworks.adapter import Adapter, Arguments, invoke
from parity.precision.formats import FLOAT16_MASK, LARGEST_FLOAT16, UNITS
from parity.records import Array

Inputs = Mapping[str, Any] | Sequence[Any]

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Given:
    """An input tensor, with the dtype that it came in: NumPy has no bfloat16."""

    def __init__(self, array: Array, dtype: str) -> None:
        self.array = array
        self.dtype = dtype


@dataclass
class Feed:
    """The inputs, held apart from the user's objects so that no pass can change them."""

    arguments: Arguments

    @classmethod
    def of(cls, inputs: Any, adapters: Sequence[Adapter], complete: bool = True) -> Feed:
        """``complete``: no argument that the models need is still to be added."""
        feed = cls.of_arguments(_as_arguments(inputs), adapters)
        for adapter in adapters:
            feed._check_names(adapter, complete)
        return feed

    @classmethod
    def of_arguments(cls, arguments: Arguments, adapters: Sequence[Adapter]) -> Feed:
        def hold(slot: trees.Slot, leaf: Any) -> Any:
            for adapter in adapters:
                if isinstance(leaf, adapter.tensor_type):
                    return Given(adapter.to_numpy(leaf), adapter.dtype_of(leaf))
            if type(leaf).__module__.partition(".")[0] in ("torch", "mindspore"):
                leaf = _foreign(leaf)
            if not isinstance(leaf, np.ndarray):
                return leaf
            if leaf.dtype.kind not in "biufc":
                raise UsageError(
                    f"Input {trees.spell(slot)!r} is an array of {leaf.dtype}, not of numbers. "
                    "Tokenize text first, and pad its rows to one length."
                )
            return Given(leaf.astype(leaf.dtype.newbyteorder("="), copy=False), leaf.dtype.name)

        return cls(trees.rebuild(arguments, hold))

    @property
    def dtype(self) -> str | None:
        """The half precision that the inputs came in, which a model without weights takes."""
        given = (leaf.dtype for _, leaf in trees.leaves(self.arguments, Given))
        return next((dtype for dtype in given if dtype in UNITS), None)

    def arrays(self) -> Arguments:
        def bare(_: trees.Slot, leaf: Any) -> Any:
            return leaf.array if isinstance(leaf, Given) else leaf

        return dict(trees.rebuild(self.arguments, bare))

    def for_model(self, adapter: Adapter) -> Arguments:
        """Fresh tensors for one pass. Floating-point inputs take the dtype of the weights."""

        def convert(_: trees.Slot, leaf: Any) -> Any:
            if not isinstance(leaf, Given):
                return leaf
            dtype = leaf.dtype
            if "float" in dtype:
                dtype = adapter.dtype or ("float32" if dtype == "float64" else dtype)
            array = leaf.array
            if dtype == "float16" and is_mask(array):  # a finite mask must stay finite
                array = np.where(
                    np.isfinite(array) & (array < -LARGEST_FLOAT16), FLOAT16_MASK, array
                )
            return adapter.from_numpy(array, dtype)

        return dict(trees.rebuild(self.arguments, convert))

    def changed(self, change: Callable[[trees.Slot, Array], Array]) -> Feed:
        def held(slot: trees.Slot, leaf: Any) -> Any:
            return Given(change(slot, leaf.array), leaf.dtype) if isinstance(leaf, Given) else leaf

        return Feed(trees.rebuild(self.arguments, held))

    def named_arrays(self, adapter: Adapter) -> dict[str, Array]:
        """The input tensors, positional ones under the names that this model gives them."""
        signature = adapter.signature()
        parameters = signature.parameters.values() if signature else ()
        names = dict(enumerate(p.name for p in parameters if p.kind in _POSITIONAL))
        return {
            trees.spell((names.get(slot[0], slot[0]), *slot[1:])): given.array
            for slot, given in trees.leaves(self.arguments, Given)
        }

    def _check_names(self, adapter: Adapter, complete: bool) -> None:
        signature = adapter.signature()
        if signature is None:
            return
        known = [p.name for p in signature.parameters.values() if p.kind in _NAMED]
        open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        method = f"The {adapter.side}'s {adapter.root.kind.__name__}.{adapter.method}()"
        takes = f"It takes: {', '.join(known) or 'no named argument'}."
        unused = [name for name in known if name not in self.arguments]
        for name in self.arguments:
            if not isinstance(name, str) or name in known:
                continue
            # **kwargs would swallow a misspelt name, and the model would run without that input.
            if not open_ended or get_close_matches(name, unused, cutoff=0.88):
                raise UsageError(
                    f"{method} has no argument {name!r}.{suggest(name, unused)} {takes} Give the "
                    "two models' arguments the inputs' names, or pass the inputs as a tuple."
                )
        try:
            invoke(signature.bind if complete else signature.bind_partial, self.arguments)
        except TypeError as error:
            raise UsageError(
                f"{method} cannot take these inputs: {error}. {takes} Pass exactly those it needs."
            ) from None


def _foreign(leaf: Any) -> Any:
    """A tensor of the framework that has no model here, as in recording and replaying."""
    if hasattr(leaf, "asnumpy"):
        return (leaf.float() if "BFloat" in str(leaf.dtype) else leaf).asnumpy()
    if not hasattr(leaf, "detach"):
        return leaf
    from parity.frameworks.torch_side import to_numpy

    return to_numpy(leaf)


def _as_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Feed):
        return inputs.arguments
    if hasattr(inputs, "shape"):
        return {0: inputs}
    if isinstance(inputs, tuple | list):
        return dict(enumerate(inputs))
    if not isinstance(inputs, Mapping) or not all(isinstance(key, str) for key in inputs):
        raise UsageError(
            "inputs must be a mapping of keyword arguments, such as a tokenizer's output, or a "
            f"tuple of positional ones; this is a {type(inputs).__name__}."
        )
    if hasattr(inputs, "convert_to_tensors"):
        return {name: tokenized(name, value) for name, value in inputs.items()}
    return dict(inputs)


def tokenized(name: str, value: Any) -> Any:
    """A tokenizer returns lists unless it is asked for tensors."""
    if not isinstance(value, list):
        return value
    try:
        return np.atleast_2d(np.array(value))
    except ValueError:
        raise UsageError(
            f"The rows of input {name!r} differ in length. Tokenize with padding=True."
        ) from None

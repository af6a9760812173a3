"""Make a decoder's arguments for any tokens, from the one set of inputs that the user gave."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import Padding, is_mask
from parity.errors import UsageError, suggest
from parity.frameworks.adapter import Adapter, Arguments
from parity.generation.names import Parameters, means
from parity.records import Array

_TARGET_SIDE = ("decoder", "dec_", "tgt", "trg", "target")


@dataclass(frozen=True)
class Prompt:
    """Tokens as (rows, length), whichever way the model takes them."""

    tokens: Array
    visible: Array
    samples: Array
    """For each row, the sample of the user's inputs whose other inputs go with it."""

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])

    @property
    def seen(self) -> Array:
        """The tokens, with -1 for padding."""
        return np.where(self.visible, self.tokens, -1)

    def then(self, tokens: Array) -> Prompt:
        visible = np.hstack([self.visible, np.ones(tokens.shape, bool)])
        return Prompt(np.hstack([self.tokens, tokens]), visible, self.samples)

    def rows(self, rows: Any) -> Prompt:
        return Prompt(self.tokens[rows], self.visible[rows], self.samples[rows])

    def unpadded(self) -> Prompt:
        """Each row's last tokens, as many as the shortest has."""
        return self.cut(self.length - int(self.visible.sum(1).min()))

    def cut(self, start: int = 0, stop: int | None = None) -> Prompt:
        return Prompt(self.tokens[:, start:stop], self.visible[:, start:stop], self.samples)


@dataclass(frozen=True)
class Form:
    """The part that each of the user's inputs plays in decoding."""

    given: Arguments
    """As arrays and plain values, without labels."""
    names: dict[Any, str]
    ids: Any
    is_sequence_first: bool = False
    mask: Any = None
    hidden: Array | None = None
    """Where the given tokens are padding."""
    roles: dict[Any, str] = field(default_factory=dict)

    @property
    def has_encoder(self) -> bool:
        return means(self.names[self.ids], "target") or "source" in self.roles.values()

    @property
    def prompt(self) -> Prompt:
        """The given tokens."""
        tokens = self.laid_out(self.given[self.ids])
        hidden = np.zeros(tokens.shape, bool) if self.hidden is None else self.hidden
        return Prompt(tokens, ~hidden, np.arange(len(tokens)))

    def laid_out(self, array: Array) -> Array:
        """From (rows, length) to the model's order, or back."""
        return array.swapaxes(0, 1) if self.is_sequence_first else array

    def arguments(self, prompt: Prompt, start: int = 0) -> Arguments:
        """For the tokens from ``start`` on. The padding mask covers the earlier ones too."""
        arguments = {}
        for key, given in self.given.items():
            role = self.roles.get(key)
            if key == self.ids:
                given = self.laid_out(prompt.tokens[:, start:]).astype(given.dtype)
            elif key == self.mask:
                given = self._mask(prompt)
            elif role == "triangle":
                sees = np.tri(prompt.length, dtype=bool)[start:]
                blocked = np.where(sees, given.flat[0], given.flat[1])
                given = blocked.reshape(*given.shape[:-2], *sees.shape)
            elif role == "for each token":
                known = self.laid_out(given)[prompt.samples]
                places = np.minimum(np.arange(start, prompt.length), known.shape[1] - 1)
                given = self.laid_out(known[:, places])
            elif role in ("source", "for each sample"):
                given = self._of_samples(given, prompt.samples)
            arguments[key] = given
        return arguments

    def _mask(self, prompt: Prompt) -> Array:
        given, name = self.given[self.mask], self.names[self.mask]
        shown = given[self.prompt.visible][0]
        is_additive = given.dtype.kind == "f" and shown == 0 and "key_padding" not in name
        other = given[given != shown]
        blocked = other[0] if other.size else -1e9 if is_additive else not shown
        return np.where(prompt.visible, shown, blocked).astype(given.dtype)

    def _of_samples(self, given: Array, samples: Array) -> Array:
        count = len(self.prompt.tokens)
        is_second = self.is_sequence_first and given.shape[1:2] == (count,) and not is_mask(given)
        return given[:, samples] if is_second else given[samples]


def forms_of(model: Adapter, feed: Feed, ids: str | int | None) -> Iterator[Form]:
    """The ways to read the inputs, the likeliest first."""
    parameters = Parameters(getattr(model.model, model.method))
    names = {key: parameters.name_of(key) for key in feed.arguments}
    given: Arguments = {
        key: None if means(names[key], "labels") else value
        for key, value in feed.arrays().items()
        if isinstance(key, int) or not means(key, "labels")
    }
    if ids is not None:
        keys = [key for key in given if ids in (key, names[key]) and _holds_tokens(given[key])]
        if not keys:
            raise UsageError(
                f"Decoder's ids is {ids!r}, and no input of that name is a matrix of token ids."
                f"{suggest(str(ids), names.values())} The inputs are: {', '.join(names.values())}."
            )
    elif (target := parameters["target"]) and target not in names.values():
        # The model makes its decoder's input from the labels, or is given only the source.
        samples = next((len(v) for v in given.values() if isinstance(v, np.ndarray)), 0)
        given[target], names[target], keys = np.zeros((samples, 1), np.int64), target, [target]
    else:
        keys = [
            key for key in given if _holds_tokens(given[key]) and _may_grow(names[key], given[key])
        ]
        keys.sort(key=lambda key: not means(names[key], "target"))
    for key in keys:
        for is_sequence_first in (False, True):
            yield _with_roles(Form(given, names, key, is_sequence_first))


def _holds_tokens(given: Any) -> bool:
    return (
        isinstance(given, np.ndarray)
        and given.ndim == 2
        and given.dtype.kind in "iu"
        and bool(given.size)
    )


def _may_grow(name: str, given: Array) -> bool:
    return not (means(name, "positions") or "type" in name or ("mask" in name and is_mask(given)))


def _with_roles(form: Form) -> Form:
    samples, length = form.prompt.tokens.shape
    arrays = {k: v for k, v in form.given.items() if isinstance(v, np.ndarray) and k != form.ids}
    sources = [
        key
        for key, given in arrays.items()
        if _holds_tokens(given) and _may_grow(form.names[key], given)
    ]
    has_encoder = bool(sources) or form.has_encoder
    for key, given in arrays.items():
        name = form.names[key]
        is_ours = not has_encoder or name.startswith(_TARGET_SIDE)
        is_square = given.shape[-2:] == (length, length) and given.size == length**2 > 1
        if key in sources:
            form.roles[key] = "source"
        elif is_ours and is_square and _is_triangle(given.reshape(length, length)):
            form.roles[key] = "triangle"
        elif is_ours and means(name, "positions"):
            form.roles[key] = "positions"
        elif is_ours and given.shape == (samples, length) and is_mask(given) and "type" not in name:
            hidden = Padding({name: given}, ()).masks.get(given.shape)
            form = replace(form, mask=key, hidden=hidden)
        elif is_ours and given.ndim > 1 and form.laid_out(given).shape[:2] == (samples, length):
            form.roles[key] = "for each token"
        elif samples in given.shape[: 1 + form.is_sequence_first] and not _is_source_square(
            given, name
        ):
            form.roles[key] = "for each sample"
    return form


def _is_triangle(given: Array) -> bool:
    sees = np.tri(len(given), dtype=bool)
    return bool((given[sees] == given[0, 0]).all() and (given[~sees] != given[0, 0]).all())


def _is_source_square(given: Array, name: str) -> bool:
    """A (query, key) mask of the encoder, whose side may equal the batch by chance."""
    return (
        given.ndim == 2
        and len(set(given.shape)) == 1
        and name.endswith(("src_mask", "memory_mask"))
    )


def scores_in(result: Any, model: Adapter) -> Any:
    """The logits or, for a decoder without a head, the hidden states. None if there are none."""
    found = [
        (slot, tensor)
        for slot, tensor in trees.leaves(result, model.tensor_type)
        if len(slot) < 2 and len(tensor.shape) in (2, 3) and "float" in model.dtype_of(tensor)
    ]
    return next((t for slot, t in found if slot == ("logits",)), found[0][1] if found else None)

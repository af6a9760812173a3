"""Put both models in the dtypes in which they are compared, for the length of a call."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from parity.capture.inputs import Feed
from parity.errors import ModelError
from parity.frameworks.adapter import Adapter
from parity.options import check_dtype
from parity.pairing.fingerprints import Fingerprint
from parity.precision.computing import computing_dtype
from parity.precision.formats import UNITS, format_of, rounded
from parity.records import Array, Weight
from parity.wording import some

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.torch_side import TorchAdapter

_ABOUT_DTYPES = re.compile(r"float16|data ?type|dtype|KernelMod Init", re.IGNORECASE)
_SAMPLED_WEIGHTS = 3


@dataclass
class Working:
    dtype: str
    """What the port computes in, and so what it is judged in."""
    reference_dtype: str
    """What the reference was given in."""
    mixed: dict[str, None] = field(default_factory=dict)
    """The lines of the port that ran only because their operands were cast."""

    @property
    def is_half(self) -> bool:
        return self.dtype in UNITS

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.reference_dtype in UNITS:
            notes.append(f"The reference is in {self.reference_dtype}, and was raised to float32.")
        if self.mixed:
            notes.append(
                f"The port mixes float32 with {self.dtype} where MindSpore refuses that, so parity "
                f"cast the operands, at {some(self.mixed, 3)}. To run in {self.dtype} by itself, "
                "it needs .astype(x.dtype) on its float32 masks and tables."
            )
        return notes


@contextmanager
def working_in(
    dtype: object, theirs: TorchAdapter, ours: MindSporeAdapter, feed: Feed
) -> Iterator[Working]:
    """The reference as the oracle, and the port in ``dtype`` or, without one, as it is."""
    from parity.frameworks import half_torch

    def prepare(working: Working, lost_to: str | None) -> AbstractContextManager[None]:
        arrays = _restored_tables(theirs, ours)
        arrays |= _as_stored(theirs, ours, lost_to) if lost_to else {}
        is_changed = working.reference_dtype in UNITS or working.is_half or arrays
        return half_torch.raised(theirs, arrays) if is_changed else nullcontext()

    with port_working_in(dtype, theirs.dtype, ours, feed, prepare) as working:
        yield working


@contextmanager
def port_working_in(
    dtype: object,
    reference_dtype: str | None,
    ours: MindSporeAdapter,
    feed: Feed,
    prepare: Callable[[Working, str | None], AbstractContextManager[None]],
) -> Iterator[Working]:
    """``prepare`` readies the reference. If the port is to be cast from weights in half precision,
    it is told their dtype."""
    from parity.frameworks import half_mindspore, mindspore_side

    asked = check_dtype(dtype)
    stored, given = (held or feed.dtype or "float32" for held in (ours.dtype, reference_dtype))
    if any(ours.dtype_of(tensor) in UNITS for tensor in ours.tensors.values()):
        mindspore_side.forget_operators()
    present = _present_dtype(stored, {asked, given}, ours, feed) if asked != stored else stored
    working = Working(asked or present, given)
    is_cast = working.dtype != present
    with ExitStack() as undo:
        if is_cast and working.is_half:
            half_mindspore.require_matmul(working.dtype)
        undo.enter_context(prepare(working, stored if is_cast and stored in UNITS else None))
        if is_cast:
            if working.is_half:
                note = partial(_note_mixing, working, ours)
                undo.enter_context(half_mindspore.reconciling(ours, note))
            undo.enter_context(half_mindspore.cast(ours, working.dtype))
        try:
            yield working
        except ModelError as error:
            if error.side != "port" or not _ABOUT_DTYPES.search(str(error.__cause__)):
                raise
            if working.is_half:
                half_mindspore.require_matmul(working.dtype)
            if working.dtype == present:
                raise
            raise ModelError(
                f"{error}\nIts parameters were cast from {stored} to {working.dtype}, and its code "
                f"may be written for {stored} only. Give each mask, table and cache the dtype of "
                "what it meets, with .astype(x.dtype), or keep a cell in float32 with "
                ".to_float(mindspore.float32).",
                error.side,
                error.path,
            ) from error.__cause__


def _present_dtype(stored: str, meant: set[str | None], ours: Adapter, feed: Feed) -> str:
    """Half precision on float32 weights is a fault, unless something shows that it is meant."""
    if stored != "float32":
        return stored
    weights = sorted((w for w in ours.tensors if w.required), key=lambda w: -w.size)
    formats = {format_of(weight.read()) for weight in weights[:_SAMPLED_WEIGHTS]} - {None}
    meant = (meant | formats if len(formats) == 1 else meant) & set(UNITS)
    found = computing_dtype(ours, feed) if meant else stored
    return found if found in meant else stored


def _note_mixing(working: Working, ours: MindSporeAdapter) -> None:
    place = ours.call_site()
    working.mixed["{}:{}".format(*place) if place else "MindSpore's own cells"] = None


def _restored_tables(theirs: TorchAdapter, ours: Adapter) -> dict[Weight, Array]:
    """``half()`` also rounds tables such as rotary frequencies. The port may still have them."""
    exact = [w for w, t in ours.tensors.items() if ours.dtype_of(t) == "float32" and not w.required]
    restored = {}
    for weight, tensor in theirs.tensors.items():
        if not weight.required and (dtype := theirs.dtype_of(tensor)) in UNITS:
            theirs.rounded_tables[weight] = dtype
            for other in (other for other in exact if other.size == weight.size):
                table = other.read().reshape(weight.shape)
                is_finer = format_of(table) not in (dtype, "bfloat16", None)
                if is_finer and np.array_equal(rounded(table, dtype), weight.read()):
                    restored[weight] = table
                    del theirs.rounded_tables[weight]
                    break
    return restored


def _as_stored(theirs: TorchAdapter, ours: Adapter, stored: str) -> dict[Weight, Array]:
    """The port's weights have lost their last digits, so the oracle's must lose them too."""
    kept = {Fingerprint(w).digest for w, t in ours.tensors.items() if ours.dtype_of(t) != stored}
    saved = {id(tensor) for tensor in theirs.entries.values()}
    return {
        weight: rounded(weight.read(), stored)
        for weight, tensor in theirs.tensors.items()
        if id(tensor) in saved and Fingerprint(weight).digest not in kept
    }

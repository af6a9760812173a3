"""A reference's result in the form that `align` takes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from parity import trees
from parity.capture.masks import Padding
from parity.frameworks.adapter import Adapter
from parity.records import Array, Opaque, Value


def value_of(array: Array, hidden: Array | None = None) -> Value:
    floating = array.dtype.kind in "fc"
    return Value(partial(np.asarray, array), array.shape, floating, None, 0, -1, hidden=hidden)


def outline(result: Any, side: Adapter, padding: Padding) -> Any:
    if isinstance(result, side.tensor_type):
        array = side.to_numpy(result)
        return value_of(array, padding.hidden(array.shape, array.dtype.kind in "fc"))
    members = trees.branches(result)
    if members is not None:
        return {key: outline(member, side, padding) for key, member in members}
    is_plain = isinstance(result, bool | int | float | str | bytes | None)
    return result if is_plain else Opaque(type(result).__name__)

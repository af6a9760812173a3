"""Keep each tensor of a pass once, however many calls see it and in whatever shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parity.capture.masks import is_mask
from parity.capture.probes import identical, signature
from parity.records import Array, Shape

Load = Callable[[], Array]

_RECENT = 4


class Content(NamedTuple):
    number: int
    load: Load
    shape: Shape
    """The one in which it came first."""
    floating: bool
    is_mask: bool


class Seen(NamedTuple):
    """A tensor at one place of a pass."""

    content: Content
    shape: Shape
    tensor: int
    """Equal for one tensor object."""


class Contents:
    def __init__(self, keep: Callable[[Array], Load]) -> None:
        self.all: list[Content] = []
        self._keep = keep
        self._alike: dict[tuple[int, bytes], list[Content]] = defaultdict(list)

    def of(self, array: Array) -> Content:
        array = np.asarray(array, order="C")
        alike = self._alike[array.size, signature(array) if array.size else b""]
        for content in alike[: -_RECENT - 1 : -1]:
            if identical(content.load(), array):
                return content
        floating = array.dtype.kind in "fc"
        content = Content(len(self.all), self._keep(array), array.shape, floating, is_mask(array))
        alike.append(content)
        self.all.append(content)
        return content

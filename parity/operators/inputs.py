"""The kinds of input that every operator is tried on."""

from __future__ import annotations

import numpy as np

from parity.records import Array

PROBES = ("ordinary", "nan", "infinite", "huge", "tiny", "length-1", "after-length-1", "twice")
MASKED_PROBES = (*PROBES, "masked-row")
"""For operators that meet the scores of a query which may see nothing."""


class Draw:
    """Makes an operator's arguments. `data`, `sweep` and `length` follow the probe."""

    def __init__(self, probe: str, dtype: str, seed: str = "") -> None:
        self.probe = probe
        self._is_narrow = dtype == "float16"
        self._random = np.random.default_rng(list(f"{seed} {probe}".encode()))

    def length(self, usual: int) -> int:
        return 1 if self.probe == "length-1" else usual

    def data(self, *shape: int) -> Array:
        scale = {"huge": 1e3 if self._is_narrow else 1e6, "tiny": 1e-3}.get(self.probe, 1)
        return self._marked(self._random.normal(size=shape) * scale)

    def distinct(self, *shape: int) -> Array:
        """Data with no ties nearby even in bfloat16, since any gradient is right at a tie."""
        count = int(np.prod(shape))
        steps = (np.arange(count) * 37 % 251 - 125) / 64
        return self._marked(
            steps.reshape(shape) * {"huge": 1024, "tiny": 2**-10}.get(self.probe, 1)
        )

    def sweep(self, *, positive: bool = False) -> Array:
        """Rising values, so that each row covers a narrow range and is judged at its own size."""
        if self.probe == "length-1":
            return np.full((1, 1), 0.7)
        count = 32 * 21  # rows that end between vector widths, to reach a kernel's scalar tail
        if self.probe == "huge":
            sizes = np.geomspace(10, 6e4 if self._is_narrow else 1e9, count)
        elif self.probe == "tiny":
            sizes = np.geomspace(1e-4 if self._is_narrow else 1e-12, 1e-1, count)
        else:
            sizes = np.linspace(0.01, 10, count)
        values = sizes if positive else np.concatenate([-sizes[::-1], sizes])
        return self._marked(values.reshape(-1, 21)[1:].copy())

    def weight(self, *shape: int, fan_in: int = 1) -> Array:
        return self._random.normal(scale=fan_in**-0.5, size=shape)

    def ids(self, bound: int, *shape: int) -> Array:
        return self._random.integers(bound, size=shape, dtype=np.int32)

    def mask(self, *shape: int) -> Array:
        return self._random.random(shape) < 0.3

    def _marked(self, array: Array) -> Array:
        """Special values go in the first rows, so that damage to the later ones shows."""
        rows = array.reshape(-1, array.shape[-1])
        if self.probe == "nan":
            rows[0, 1] = np.nan
        elif self.probe == "infinite":
            rows[0, 1], rows[1, 2] = -np.inf, np.inf
        elif self.probe == "masked-row":
            rows[0] = -np.inf
        return array

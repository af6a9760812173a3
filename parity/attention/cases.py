"""One attention problem: its shapes, and which query may see which key."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parity.errors import UsageError, suggest
from parity.options import DTYPES
from parity.records import Array

PHASES = ("prefill", "decode")
PATTERNS = ("full", "causal", "padded", "left-padded", "windowed", "grouped")
_CAUSAL = {"causal", "left-padded", "windowed", "grouped"}


@dataclass(frozen=True)
class AttentionCase:
    """Queries are (batch, heads, queries, head_size), and keys and values are
    (batch, key_heads, length, head_size)."""

    length: int
    pattern: str = "causal"
    """One of `PATTERNS`, or several joined by ``+``."""
    phase: str = "prefill"
    backward: bool = False
    dtype: str = "float32"
    batch: int = 1
    heads: int = 12
    head_size: int = 64

    def __post_init__(self) -> None:
        for name in ("length", "batch", "heads", "head_size"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise UsageError(f"{name} must be a whole number from 1 up, not {size!r}.")
        named = [("phase", self.phase, PHASES), ("dtype", self.dtype, DTYPES)]
        for what, name, known in (*named, *(("pattern", part, PATTERNS) for part in self._parts)):
            if name not in known:
                raise UsageError(
                    f"{name!r} is not a {what}.{suggest(str(name), known)} "
                    f"Use one of {', '.join(known)}."
                )
        if {"padded", "left-padded"} <= self._parts or {"full"} < self._parts:
            raise UsageError(f"The parts of {self.pattern!r} contradict each other. Drop one.")

    @property
    def _parts(self) -> set[str]:
        return set(self.pattern.split("+"))

    @property
    def name(self) -> str:
        passes = "backward" if self.backward else "forward"
        shape = f"{self.batch}x{self.heads}x{self.length}x{self.head_size}"
        return f"{self.phase}-{self.pattern}-{shape}-{passes}"

    @property
    def queries(self) -> int:
        return self.length if self.phase == "prefill" else 1

    @property
    def key_heads(self) -> int:
        if "grouped" not in self._parts:
            return self.heads
        return next((self.heads // n for n in (4, 3, 2) if self.heads % n == 0), 1)

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def causal(self) -> bool:
        """A query sees no later key. A decoded token is the last of its sample."""
        return bool(self._parts & _CAUSAL)

    @property
    def window(self) -> int | None:
        """How many keys a query sees, its own among them."""
        return max(self.length // 4, 1) if "windowed" in self._parts else None

    @property
    def padding(self) -> str | None:
        sides = {"padded": "right", "left-padded": "left"}
        return next((side for part, side in sides.items() if part in self._parts), None)

    @property
    def masked(self) -> bool:
        return bool(self.padding or self.window or (self.causal and self.queries > 1))

    @property
    def lengths(self) -> Array:
        """Of each sample without its padding. The first is full; the others end off any tile."""
        index = np.arange(self.batch) * bool(self.padding)
        cut = index * self.length * 3 // (4 * self.batch) + 3 * (index > 0)
        lengths: Array = np.maximum(self.length - cut, 1)
        return lengths

    def real_keys(self) -> Array:
        """(batch, length): False at padding."""
        real: Array = np.arange(self.length) < self.lengths[:, None]
        return real[:, ::-1].copy() if self.padding == "left" else real

    def real_queries(self) -> Array:
        return self.real_keys() if self.phase == "prefill" else np.ones((self.batch, 1), bool)

    def allowed(self, rows: slice = slice(None)) -> Array:
        """True where a query sees a key, as (batch or 1, 1, queries or 1, length).

        No row is empty: a padding query that would see nothing sees itself.
        """
        real = self.real_keys()[: self.batch if self.padding else 1, None, None, :]
        if not self.causal:
            return real
        if self.phase == "prefill":
            own = np.arange(self.length)[rows, None]
        elif self.padding == "right":
            own = self.lengths.reshape(-1, 1, 1, 1) - 1
        else:
            own = np.array([[self.length - 1]])
        keys = np.arange(self.length)
        near = (keys <= own) & (keys > own - (self.window or self.length))
        allowed: Array = (near & real) | (keys == own)
        return allowed

    @property
    def flops(self) -> int:
        """Of the products that a real query needs: two forward, and four more backward."""
        lengths = self.lengths.tolist()
        reach = [min(n, self.window or n) for n in lengths]
        if self.phase == "decode":
            pairs = sum(reach)
        elif self.causal:
            pairs = sum(n * w - w * (w - 1) // 2 for n, w in zip(lengths, reach, strict=True))
        else:
            pairs = sum(n * n for n in lengths)
        return int(pairs * self.heads * self.head_size * (12 if self.backward else 4))

"""Stand in for the reference's weights with their fingerprints.

Where a diagnosis needs a matrix itself, it is put together again from the port's.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from parity.pairing.fingerprints import Fingerprint, Links, find_lines
from parity.precision.formats import rounded
from parity.recordings.index import Print, Stored
from parity.records import Array, NotKeptError, Weight


def checksum_of(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def _mark_of(array: Array, name: str = "") -> Fingerprint:
    return Fingerprint(Weight(name, array.shape, True, lambda: array))


def print_of(name: str, array: Array, dtype: str, keep: Callable[[Array], Stored]) -> Print:
    array = rounded(array, dtype)
    mark = _mark_of(array, name)
    lines = list(map(keep, (*mark.lines, *mark.inner_lines)))
    return Print(mark.digest, mark.constant, lines, checksum_of(array))


class RecordedPrint(Fingerprint):
    def __init__(self, weight: Weight, held: Print, read: Callable[[Stored], Array]) -> None:
        self.weight, self.digest, self.constant = weight, held.digest, held.constant
        self.is_matrix = len(held.lines) > 1
        self.axes = (0, 1) if self.is_matrix else (0,)
        self._held, self._read = held, read

    @cached_property
    def lines(self) -> tuple[Array, ...]:
        return tuple(map(self._read, self._held.lines[:2]))

    @cached_property
    def inner_lines(self) -> tuple[Array, ...]:
        return tuple(map(self._read, self._held.lines[2:]))

    def recovered(self, links: Links) -> Array:
        """Its numbers, bit for bit, however the port has transposed, split or fused them."""
        shape = self.weight.shape
        if self.constant is not None:
            return np.full(shape, self.constant, np.float32)
        twins = [mark for mark in links.port if mark.digest == self.digest]
        partners = twins or links.partners.get(self.digest, [])
        held = [rounded(partner.weight.read(), links.dtype) for partner in partners]
        for guess in self._guesses(held):
            if guess.size == self.weight.size and checksum_of(guess) == self._held.checksum:
                return guess.reshape(shape)
        raise NotKeptError(f"the weight {self.weight.name}, which the port lacks too")

    def _guesses(self, held: list[Array]) -> Iterator[Array]:
        matrices = [array.reshape(next((n for n in array.shape if n > 1), 1), -1) for array in held]
        for array, matrix in zip(held, matrices, strict=True):
            yield from (array, matrix.T)
            if array.size == self.weight.size:  # reshaped, where it had to be transposed
                yield from (matrix.reshape(matrix.shape[::-1]).T, array.T)
        for axis in self.axes if self.is_matrix else ():
            if (joined := self._by_lines(matrices, axis)) is not None:
                yield joined.T if axis else joined

    def _by_lines(self, matrices: list[Array], axis: int) -> Array | None:
        """Its lines along that axis as rows, then in each row the numbers in their order."""
        wanted, across = self.lines[axis], self.lines[1 - axis]
        joined = np.zeros((len(wanted), len(across)), np.float32)
        for matrix in matrices:
            hashes = _mark_of(matrix).lines
            for rows, own in zip((matrix, matrix.T), hashes, strict=False):
                if rows.shape[1] == len(across):
                    places = find_lines(wanted, own)
                    joined[places >= 0] = rows[places[places >= 0]]
        order = find_lines(across, _mark_of(joined).lines[1])
        return joined[:, order] if (order >= 0).all() else None


class RecordedLinks(Links):
    def __init__(
        self,
        port: Iterable[Weight],
        reference: Iterable[Weight],
        dtype: str | None,
        recorded: Callable[[Weight, str | None], Fingerprint | None],
    ) -> None:
        self._recorded = recorded
        super().__init__(port, reference, dtype)

    def __getitem__(self, weight: Weight) -> Fingerprint:
        if weight not in self._prints and (mark := self._recorded(weight, self.dtype)):
            self._prints[weight] = mark
        return super().__getitem__(weight)

"""Device names, as people type them."""

import os
import re
from dataclasses import dataclass

from parity.errors import DeviceError

WORKER = "PARITY_WORKER"
"""The environment variable with a worker's number on its host. It goes before xdist's."""

_KINDS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "ascend": "ascend", "npu": "ascend"}


@dataclass(frozen=True)
class Device:
    kind: str
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Device":
        """Of several cards, such as ``ascend:0,1``, the one that is this worker's."""
        cards = cls.listed(text)
        return cards[_worker_number() % len(cards)] if cards[1:] else cards[0]

    @classmethod
    def listed(cls, text: str) -> list["Device"]:
        match = re.fullmatch(r"([a-z]+)(?::([0-9]+(?:, *[0-9]+)*))?", text.strip().lower())
        if not match or match[1] not in _KINDS:
            raise DeviceError(
                f"{text!r} is not a device. Use cpu, gpu or ascend, with an optional index such "
                "as ascend:1, or one for each worker, as in ascend:0,1."
            )
        kind = _KINDS[match[1]]
        cards = [cls(kind, int(n)) for n in match[2].split(",")] if match[2] else [cls(kind)]
        if kind == "cpu" and (cards[0].index or cards[1:]):
            raise DeviceError(f"{text!r} is not a device: there is one CPU. Use cpu.")
        return cards

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"


def _worker_number() -> int:
    if given := os.environ.get(WORKER):
        if not given.isdecimal():
            raise DeviceError(f"{WORKER} is {given!r}. Set it to a worker's number, from 0 up.")
        return int(given)
    number = re.search(r"[0-9]+$", os.environ.get("PYTEST_XDIST_WORKER", ""))
    return int(number[0]) if number else 0

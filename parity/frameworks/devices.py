"""Device names, as people type them."""

import re
from dataclasses import dataclass

from parity.errors import DeviceError

_KINDS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "ascend": "ascend", "npu": "ascend"}


@dataclass(frozen=True)
class Device:
    kind: str
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Device":
        match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", text.strip().lower())
        if not match or match[1] not in _KINDS:
            raise DeviceError(
                f"{text!r} is not a device. Use cpu, gpu or ascend, with an optional index such "
                "as ascend:1."
            )
        device = cls(_KINDS[match[1]], int(match[2]) if match[2] else None)
        if device.kind == "cpu" and device.index:
            raise DeviceError(f"{text!r} is not a device: there is one CPU. Use cpu.")
        return device

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

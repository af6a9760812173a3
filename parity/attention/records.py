"""What is found by running a kernel on a case."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from parity.attention.cases import AttentionCase

RIGHT, WRONG, ABSENT, UNSUPPORTED, TOO_LARGE = (
    "right",
    "wrong",
    "absent",
    "unsupported",
    "too large",
)


@dataclass(frozen=True)
class Platform:
    device: str
    """Where MindSpore's kernels ran. Without MindSpore, it is the next."""
    reference_device: str
    """Where torch's did."""
    mindspore: str
    """Its version, or nothing if it is not installed."""
    torch: str
    machine: str
    cores: int
    torch_threads: int


@dataclass(frozen=True)
class Row:
    kernel: str
    case: AttentionCase
    platform: Platform
    status: str
    reason: str = ""
    error: float | None = None
    gradient_error: float | None = None
    limit: float | None = None
    first_call: float | None = None
    """Seconds, with any compilation."""
    median: float | None = None
    spread: float | None = None
    """The interquartile range."""
    rounds: int = 0
    peak_bytes: int | None = None

    @property
    def tflops(self) -> float | None:
        return self.case.flops / self.median / 1e12 if self.median else None

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Row:
        parts = {"case": AttentionCase(**plain["case"]), "platform": Platform(**plain["platform"])}
        return cls(**{**plain, **parts})

"""What a night keeps of its results. A baseline is a snapshot that was accepted."""

from __future__ import annotations

from dataclasses import dataclass, field

Pair = tuple[float | None, float | None]
"""The own and the accumulated error, where they were measured."""


@dataclass(frozen=True)
class Platform:
    hardware: str
    """Empty if the work was spread over several hosts."""
    versions: dict[str, str]

    def changes_since(self, earlier: Platform) -> list[str]:
        def named(on: Platform) -> dict[str, str]:
            return {**on.versions, "hardware": on.hardware or "several hosts"}

        old, new = named(earlier), named(self)
        return [
            f"{name} {old.get(name, 'none')} -> {new.get(name, 'none')}"
            for name in {**old, **new}
            if old.get(name) != new.get(name)
        ]

    def rounds_like(self, other: Platform) -> bool:
        changed = {change.split()[0] for change in self.changes_since(other)}
        return bool(self.hardware) and changed <= {"parity", "python"}


@dataclass(frozen=True)
class Survey:
    """What there is to run, and on what."""

    platform: Platform
    cores: int
    dtypes: list[str]
    ports: list[str]
    """Those that are run as declared, and not on another checkpoint or config."""
    ports_are_configured: bool
    declares_checkpoints: bool
    small_cases: int
    pretrained_cases: int


@dataclass(frozen=True)
class Errors:
    """Of one result."""

    dtype: str
    unpaired: int
    layers: dict[str, Pair]


@dataclass(frozen=True)
class Timing:
    """A kernel's time over torch SDPA's: the median of the passes, and their range."""

    ratio: float
    lower_quartile: float
    highest: float
    ms: float
    sdpa_ms: float
    disturbed: bool
    """Other processes got in the way of nearly every pass."""


@dataclass(frozen=True)
class Snapshot:
    """What passed on one case in one stage."""

    case: str
    """Empty for what is about the device."""
    port: str
    """Empty unless the case runs whenever this port is selected."""
    device: str
    dtype: str
    mode: str
    stage: str
    selection: list[str]
    """The ports, or the attention cases, that the run was asked for."""
    platform: Platform
    tests: list[str] = field(default_factory=list)
    results: dict[str, Errors] = field(default_factory=dict)
    timings: dict[str, Timing] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.case or self.device} ({self.stage})"


@dataclass(frozen=True)
class Observation:
    snapshot: Snapshot
    failed: bool = False
    """One of its tests did, so more may be missing."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Tests, and why."""


@dataclass(frozen=True)
class Observed:
    """One stage's observations."""

    stage: str
    selection: list[str]
    complete: bool
    """It ran to its end, with no test filtered out."""
    observations: list[Observation] = field(default_factory=list)


@dataclass(frozen=True)
class Night:
    created: str
    device: str
    platform: Platform
    ports: list[str]
    stages: list[Observed]

"""The outcome of a comparison. These records are what JSON results store."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from os import PathLike
from string import ascii_letters, digits
from typing import Any, Literal

from parity.records import pattern_of

OWN_LIMIT, ACCUMULATED_LIMIT = 1e-5, 1e-4
DIFFERENT_BEHAVIOUR = 1e-1
"""From this relative error on, the two sides compute different things; it is not rounding."""
SHADES = digits + ascii_letters
"""The cells of a heat map. Each stands for a tenth of a decade less than the one before."""


def passing_limit(error: float) -> float | None:
    """The error rounded up to two digits, if any limit would admit it."""
    if not 0 < error < math.inf:
        return None
    unit = 10.0 ** (math.floor(math.log10(error)) - 1)
    return float(f"{(math.floor(error / unit) + 1) * unit:.1e}")


@dataclass(frozen=True)
class Element:
    at: tuple[int, ...]
    reference: float
    port: float


@dataclass(frozen=True)
class Detail:
    """Where in a tensor the two sides differ, and how each side's values are distributed."""

    rows: list[int]
    channels: list[int]
    """The first row and channel of each cell of the heat map."""
    heat: list[str]
    """Each cell's largest difference, as one of `SHADES` from ``peak`` down. ``.`` is none, ``-``
    is not judged, and ``!`` is not finite."""
    peak: float
    low: float
    high: float
    reference_counts: list[int]
    port_counts: list[int]
    """Of the finite values, in equal bins from ``low`` to ``high``."""
    worst: list[Element]
    is_sample: bool = False
    """Each cell is one element, and those between were not looked at, but for the worst of all."""
    tensor: str = ""
    """Which of a culprit's tensors it is."""


@dataclass(frozen=True)
class Measurement:
    """One port tensor against the reference's, over the positions that the mask leaves visible.

    Shapes and indices are the reference's. A row is one vector along its last axis.
    """

    error: float
    """The largest of the relative max-abs, worst-row, mean and variance errors."""
    max_abs: float
    max_abs_at: tuple[int, ...]
    scale: float
    """The reference's largest magnitude."""
    row_error: float
    row_at: tuple[int, ...]
    cosine: float
    reference_mean: float
    port_mean: float
    reference_variance: float
    port_variance: float
    reference_sample: list[list[float]]
    """The first 4 channels of the first 10 positions."""
    port_sample: list[list[float]]
    shape: tuple[int, ...]
    non_finite: int = 0
    """How many elements are NaN or infinite on one side and not the same on the other."""
    hidden_error: float = 0.0
    """The worst error among a sample of the hidden rows. It is not judged."""
    detail: Detail | None = field(default=None, compare=False, repr=False)
    swatch: Any = field(default=None, compare=False, repr=False, metadata={"exclude": True})
    """Some elements of both sides. It is not stored; a detail is made of it for that."""

    @property
    def different_behaviour(self) -> bool:
        return self.error >= DIFFERENT_BEHAVIOUR


@dataclass(frozen=True)
class Bound:
    """A limit as it applies to one layer."""

    value: float
    absolute: bool = False
    reason: str = ""

    def judged(self, measurement: Measurement) -> float:
        """The figure that this bound is compared with."""
        return measurement.max_abs if self.absolute else measurement.error

    def admits(self, measurement: Measurement) -> bool:
        return self.judged(measurement) <= self.value

    def excess(self, measurement: Measurement) -> float:
        """The figure as a multiple of this bound."""
        return self.judged(measurement) / (self.value or 1e-300)


@dataclass(frozen=True)
class Layer:
    """One call of one port cell, compared with the reference."""

    path: str
    call: int
    type: str
    reference_paths: tuple[str, ...]
    """Several for a fused cell."""
    status: Literal["agrees", "culprit", "affected"]
    """``affected``: its own code is right, and its accumulated error is over the limit."""
    different_behaviour: bool
    own: Measurement | None
    """None where the shapes differ."""
    own_limit: Bound
    accumulated: Measurement | None
    """None where the free run gave nothing of a comparable shape."""
    accumulated_limit: Bound

    @property
    def reference_path(self) -> str:
        return self.reference_paths[0]

    @property
    def passed(self) -> bool:
        return self.status == "agrees"


@dataclass(frozen=True)
class Culprit:
    """A port cell whose own code or weights are wrong."""

    path: str
    reference_path: str | None
    cause: str
    explanation: str
    file: str | None
    line: int | None
    error: float | None
    """None where no numbers could be compared, as for a weight that this input does not reach."""
    limit: Bound
    passing_limit: float | None
    """A limit that would have passed, if any would."""
    different_behaviour: bool
    step: int | None = None
    """For a fault that shows only with a cache, the first step at which it does."""
    evidence: str = ""
    """What the port does and the reference does not; for an unknown cause, the error's pattern."""
    fix: str = ""
    rank: int | None = None
    """In a run on several processes, the one on which the fault shows."""
    measurement: Measurement | None = field(default=None, compare=False, repr=False)
    """Of the tensor that ``error`` is about."""
    code: tuple[tuple[int, str], ...] = field(default=(), compare=False, repr=False)
    """The lines around ``line``, each with its number."""
    command: str = field(default="", compare=False, repr=False)
    """The test or script that made the comparison, if it has a command."""


@dataclass(frozen=True)
class Finding:
    """One fault, with every cell that has it."""

    cause: str
    evidence: str
    fix: str
    places: list[Culprit]

    @property
    def worst(self) -> Culprit:
        """The place with the largest error, which speaks for all."""
        return max(self.places, key=lambda place: place.error or 0)


@dataclass(frozen=True)
class Unpaired:
    """A layer that was not compared."""

    side: Literal["port", "reference"]
    path: str
    type: str
    reason: str
    after: int | None = field(default=None, compare=False)
    """For a call of the port, how many of the compared ones had ended before it."""


@dataclass(frozen=True)
class Problem:
    """A reason to fail that no single cell answers for."""

    kind: Literal[
        "structure",
        "weight",
        "accumulated",
        "empty",
        "exception",
        "logits",
        "tokens",
        "distribution",
    ]
    message: str


@dataclass(frozen=True)
class Output:
    """One of the model's final outputs in the free run."""

    name: str
    measurement: Measurement
    limit: Bound

    @property
    def passed(self) -> bool:
        return self.limit.admits(self.measurement)


@dataclass(frozen=True)
class Step:
    """The logits of one step of decoding, with both sides fed the same tokens."""

    way: Literal["full", "cached", "compiled", "generate"]
    prompt_length: int
    number: int
    """Step 0 reads the prompt. Step n has been fed n times since."""
    tokens: int
    """How many tokens the step was fed."""
    measurement: Measurement
    limit: Bound

    @property
    def passed(self) -> bool:
        return self.limit.admits(self.measurement)


@dataclass(frozen=True)
class Parting:
    """The first step at which the two sides choose different tokens for one sample."""

    sample: int
    step: int
    reference_token: int | None
    port_token: int | None
    """None where that side has stopped."""
    margin: float
    """By how much the reference's choice won, in logits. For beams, its narrowest choice."""
    noise: float
    """How much of a margin the port's rounding could overturn."""

    @property
    def near_tie(self) -> bool:
        return self.margin <= self.noise


@dataclass(frozen=True)
class Search:
    """Greedy or beam search on both sides."""

    options: dict[str, int | float]
    decoder: Literal["port", "parity"]
    """Whose logic decoded on the port's side: its own ``generate``, or `parity.generate`."""
    reference_tokens: list[list[int]]
    port_tokens: list[list[int]]
    partings: list[Parting]

    @property
    def passed(self) -> bool:
        return all(parting.near_tie for parting in self.partings)


@dataclass(frozen=True)
class Distribution:
    """What each side samples the next token from, under some options."""

    options: dict[str, int | float]
    decoder: Literal["port", "parity"]
    distance: float
    """The total variation distance."""
    draws: int
    """How many draws the port's distribution was estimated from; 0 if it was read exactly."""
    token: int
    """The token whose probabilities disagree most surely."""
    reference_probability: float
    port_probability: float
    passed: bool


@dataclass(frozen=True)
class Generation:
    steps: list[Step]
    searches: list[Search]
    distributions: list[Distribution]


@dataclass(frozen=True)
class ParameterGradient:
    """The gradient of one of the port's parameters against the reference's."""

    name: str
    reference_names: tuple[str, ...]
    status: Literal["agrees", "culprit", "affected", "zero", "frozen"]
    measurement: Measurement | None
    limit: Bound


@dataclass(frozen=True)
class Environment:
    """What really ran."""

    device: str
    dtype: str
    mode: str
    reference_device: str
    reference_dtype: str
    versions: dict[str, str]
    emulated: list[str] = field(default_factory=list)
    """The operators that parity computed in place of the device."""


@dataclass(frozen=True, repr=False)
class Result:
    name: str
    environment: Environment
    culprits: list[Culprit]
    layers: list[Layer]
    outputs: list[Output]
    unpaired: list[Unpaired]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    generation: Generation | None = None
    """Only in a result of `parity.compare_generation`."""
    gradients: list[ParameterGradient] = field(default_factory=list)
    """Only in a result of `parity.compare_gradients`."""

    @property
    def passed(self) -> bool:
        return not self.culprits and not self.problems

    @property
    def findings(self) -> list[Finding]:
        """The culprits, with those that have the same fault together."""
        groups: dict[tuple[object, ...], Finding] = {}
        types = {layer.path: layer.type for layer in self.layers if self.gradients}
        for culprit in self.culprits:
            is_known = culprit.evidence and culprit.cause != "unknown"
            same: object = culprit.evidence if is_known else pattern_of(culprit.path)
            if is_known and self.gradients:  # there, the evidence tells only the kind of fault
                same = same, culprit.file, culprit.line, types.get(culprit.path)
            finding = Finding(culprit.cause, culprit.evidence, culprit.fix, [])
            groups.setdefault((culprit.cause, same), finding).places.append(culprit)
        return list(groups.values())

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from parity.report.text import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Result {str(self).splitlines()[0]}>"

    def save_json(self, path: str | PathLike[str]) -> None:
        """Write the result atomically. `parity.load_results` reads it back."""
        from parity.report.storage import save_results

        save_results(path, [self])

    def save_html(self, path: str | PathLike[str]) -> None:
        """Write the report atomically, as one page that needs no network."""
        from parity.report.page import save_page
        from parity.report.run import Run

        save_page(path, Run([self]))

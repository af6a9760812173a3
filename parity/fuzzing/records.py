"""What a fuzz run found, and how it is told."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from parity import reproducing
from parity.emulation import ledger
from parity.fuzzing.space import Space, Values, key_of
from parity.report.words import count
from parity.result import Culprit, Result


@dataclass(frozen=True)
class Counterexample:
    values: Values
    """The smallest failing case: what it has that the declared one does not."""
    replay: str
    """A command that runs it."""
    result: Result | None = None
    """What `compare` says, unless the models could not be compared."""
    error: str = ""
    conditions: tuple[str, ...] | None = None
    """What every failing case had. Empty if they had nothing in common; None if not sought."""
    fields: tuple[str, ...] = ()
    """The fields in those conditions."""
    is_enough: bool = True
    """Most cases that met the conditions failed."""
    ignored: tuple[str, ...] = ()
    """The fields that change the reference and not the port."""
    broken: dict[str, str] = field(default_factory=dict)
    """The invariants that the reference keeps and the port does not."""
    origin: str = ""
    is_diagnosed_apart: bool = False
    """The result is that of a larger failing case, which shows the cause more clearly."""

    @property
    def culprits(self) -> list[Culprit]:
        return self.result.culprits if self.result is not None else []

    @property
    def when(self) -> str:
        if self.conditions is None:
            return self.origin
        if not self.conditions:
            return "in most cases tried" if self.is_enough else "in some cases, with no pattern"
        return (
            "only when " + " and ".join(self.conditions) + ", and not always" * (not self.is_enough)
        )

    def __str__(self) -> str:
        lines = [f"It fails {self.when}."]
        lines += [
            f"The port ignores {name}: it changes the reference, and not the port. Use it, raise "
            f"an error for it, or declare fuzz=parity.Fuzz(hold=[{name!r}])."
            for name in self.ignored
        ]
        lines += [line for told in self.broken.values() for line in told.splitlines()]
        if self.result is not None and not self.result.passed:
            told = str(self.result).splitlines()[1:]
            lines += [line[2:] for line in told if "ot compared" not in line]
            lines += [
                "That is from a larger case, which shows it better."
            ] * self.is_diagnosed_apart
        lines += [] if self.ignored else self.error.splitlines()
        if self.values:
            case = " ".join(f"{name}={key_of(value)}" for name, value in self.values.items())
            lines.append(f"{'Case' if self.conditions is None else 'Smallest case'}: {case}")
        return "\n".join(f"  {line}" for line in (*lines, f"Replay: {self.replay}"))


@dataclass(repr=False)
class FuzzResult:
    name: str
    seed: int
    counterexamples: list[Counterexample] = field(default_factory=list)
    cases: int = 0
    """How many were judged, the pinned ones among them, without those run for shrinking."""
    pinned: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    """Why the reference did not take a case, and how often."""
    refused: Counter[str] = field(default_factory=Counter)
    """The same for the port."""
    invariants: Counter[str] = field(default_factory=Counter)
    """In how many cases each was seen to hold."""
    varied: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.counterexamples and not self.problems

    @property
    def discarded(self) -> int:
        return self.rejected.total() + self.refused.total()

    @property
    def headline(self) -> str:
        found = len(self.counterexamples)
        verdict = f"{count(found, 'counterexample')} in " if found else ""
        counts = {
            "pinned": self.pinned,
            "more rejected by the reference": self.rejected.total(),
            "more refused by the port": self.refused.total(),
        }
        aside = "".join(f", {number} {words}" for words, number in counts.items() if number)
        return (
            f"{'PASSED' if self.passed else 'FAILED'} {self.name}: {verdict}"
            f"{count(self.cases, 'fuzz case')}{aside} (seed {self.seed}, {self.seconds:.1f}s)"
        )

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        remarks = [f"  {line}" for line in (*self.problems, *self.notes)]
        found = ["\n\n".join(map(str, self.counterexamples))] * bool(self.counterexamples)
        return "\n".join([self.headline, *found, *remarks])

    def __repr__(self) -> str:
        return f"<FuzzResult {self.headline}>"


def listing(space: Space) -> list[str]:
    """What each axis may be."""
    width, lines = max(map(len, space.axes)), []
    for name, axis in space.axes.items():
        options = [key_of(option) for option in axis.options]
        spelt = f"{options[0]} to {options[-1]}" if len(options) > 16 else ", ".join(options)
        lines.append(f"{name:{width}}  {spelt}{' (held)' * (len(options) == 1)}")
    return lines


def replay_command(spec: str, values: Values) -> str:
    options = ["--replay", key_of(values), *["--emulate"] * ledger.is_emulating()]
    return reproducing.command("fuzz", [spec], options)

"""The stages of a night, and which of them a plan takes. Importing this costs nothing."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from parity.errors import UsageError, suggest

BASELINES = Path("fixtures", "baselines")
TIMED_CASES = "length=256,1024 pattern=causal"


@dataclass(frozen=True)
class Stage:
    name: str
    kind: Literal["suites", "long", "timing", "extra"] = "suites"
    """A long one is the long form of the suite of its name, and has no baseline."""
    pretrained: bool = False
    dtype: str | None = None
    mode: str | None = None
    gigabytes: int = 2
    """What one worker may need."""
    command: tuple[str, ...] = ()
    """An extra stage's command, or the options that make a suite long."""


_SMALL = (
    Stage("smoke"),
    Stage("float16", dtype="float16"),
    Stage("bfloat16", dtype="bfloat16"),
    Stage("graph", mode="graph", gigabytes=4),
)
_PRETRAINED = tuple(
    replace(
        stage,
        name=f"pretrained-{stage.name}".removesuffix("-smoke"),
        pretrained=True,
        gigabytes=12 if stage.mode else 8,
    )
    for stage in _SMALL
)
_LONG = (
    Stage("fuzz", "long", command=("--parity-fuzz=nightly",)),
    Stage("training", "long", command=("-m", "nightly")),
)
TIMING = Stage("attention", "timing")
STAGES = (*_SMALL, *_PRETRAINED, *_LONG, TIMING)


@dataclass(frozen=True)
class Plan:
    """What was asked of a night."""

    reports: Path = Path("reports")
    baselines: Path = BASELINES
    device: str = "cpu"
    reference_device: str = "cpu"
    stages: Sequence[str] = ()
    skipped: Sequence[str] = ()
    extras: Sequence[str] = ()
    ports: Sequence[str] = ()
    suites: Sequence[str] = ()
    keyword: str = ""
    attention_terms: Sequence[str] = ()
    attention_kernels: Sequence[str] = ()
    passed_on: Sequence[str] = ()
    """More of the plugin's options, for every stage."""
    workers: int | None = None
    hosts: Sequence[str] = ()
    passes: int = 3
    minutes: float = 180

    @property
    def folder(self) -> Path:
        return self.reports / "nightly"

    def chosen(self, ports_are_configured: bool = False) -> list[Stage]:
        """Whoever selects ports or tests is asking about them, unless they name more."""
        stages = [*STAGES, *map(_extra, self.extras)]
        names = [stage.name for stage in stages]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"Two stages are named {twice!r}. Rename the extra one.")
        named, skipped = (_known(given, names, "stage") for given in (self.stages, self.skipped))
        is_narrow = bool(self.ports or self.suites or self.keyword)
        suites = self.suite_names()
        is_timed = not (is_narrow or ports_are_configured) or "attention" in suites

        def is_usual(stage: Stage) -> bool:
            return {
                "suites": True,
                "long": not suites or stage.name in suites,
                "timing": is_timed or bool(self.attention_terms or self.attention_kernels),
                "extra": not is_narrow,
            }[stage.kind]

        wanted = [stage for stage in stages if (stage.name in named if named else is_usual(stage))]
        return [stage for stage in wanted if stage.name not in skipped]

    def suite_names(self) -> list[str]:
        files = (Path(__file__).parents[1] / "suites").glob("test_*.py")
        return _known(self.suites, sorted(suite_of(file) for file in files), "suite")

    def timed_cases(self) -> list[str]:
        """The user's terms, and the default for each key that they leave out."""
        given = " ".join(self.attention_terms).split()
        keys = {term.partition("=")[0] for term in given}
        return sorted(given + [t for t in TIMED_CASES.split() if t.partition("=")[0] not in keys])


def suite_of(file: Path) -> str:
    return file.stem.removeprefix("test_")


def _known(given: Iterable[str], known: Sequence[str], what: str) -> list[str]:
    names = [name.strip().lower() for text in given for name in text.split(",")]
    for name in names:
        if name not in known:
            raise UsageError(
                f"No {what} is named {name!r}.{suggest(name, known)} "
                f"The {what}s are {', '.join(known)}."
            )
    return names


def _extra(text: str) -> Stage:
    name, _, line = text.partition("=")
    try:
        command = tuple(shlex.split(line))
    except ValueError:
        command = ()
    if not command or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise UsageError(
            f"{text!r} is no extra stage. Write NAME=COMMAND with a name in lower case and closed "
            "quotes, as in 'tests=pytest tests'."
        )
    return Stage(name, "extra", command=command)

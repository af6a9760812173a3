"""What a training check found."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from unicodedata import east_asian_width

from parity.report.run import Run
from parity.report.sections import Block, Fault, Passage, Section, Table
from parity.reproducing import this_process
from parity.result import Result
from parity.wording import numbered

_MOST_ROWS = 24


@dataclass(frozen=True)
class TrainingCulprit:
    path: str
    """A cell of the port, a batch's field, or one of ``optimizer``, ``schedule``, ``clipping``,
    ``loss``, ``loss scale`` and ``batches``."""
    cause: str
    evidence: str
    fix: str = ""
    step: int | None = None
    """The first step, counted from 1, at which it shows."""
    file: str | None = None
    """With ``line``, where to look in the port's code, if the culprit is a cell."""
    line: int | None = None
    code: tuple[tuple[int, str], ...] = field(default=(), compare=False, repr=False)

    @property
    def explanation(self) -> str:
        return f"{self.evidence}\nFix: {self.fix}" if self.fix else self.evidence


def culprits_of(result: Result, step: int | None = None) -> list[TrainingCulprit]:
    """Those of a layer-by-layer comparison, or its first problem if it has none."""
    found = [
        TrainingCulprit(
            c.path, c.cause, c.evidence or c.explanation, c.fix, step, c.file, c.line, c.code
        )
        for c in result.culprits
    ]
    return found or [
        TrainingCulprit("", "unknown", p.message, "", step) for p in result.problems[:1]
    ]


@dataclass(frozen=True, repr=False)
class TrainingResult:
    check: str
    """``optimizer``, ``training``, ``loss-logs``, ``mixed-precision`` or ``data``."""
    name: str
    summary: str
    """What was compared."""
    culprits: list[TrainingCulprit] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    """Its tables and charts."""
    notes: list[str] = field(default_factory=list)
    parted_at: int | None = None
    """The step at which the loss curves part, if they do."""
    matching: str | None = None
    """If the optimizers differ, the MindSpore one that was seen to update as the reference's."""

    @property
    def passed(self) -> bool:
        return not self.culprits

    @property
    def headline(self) -> str:
        count = len(self.culprits)
        found = f"{count} culprit{'s' * (count > 1)} in " if count else ""
        parted = "" if self.parted_at is None else f"; the runs part at step {self.parted_at}"
        return f"{found}{self.summary}{parted}"

    @property
    def tables(self) -> list[Table]:
        return [block for block in self.blocks if isinstance(block, Table)]

    @property
    def section(self) -> Section:
        """The result as a report shows it."""
        blocks = [*self.blocks, *map(Passage, self.notes)]
        faults = [Fault(**vars(culprit)) for culprit in self._merged()]
        return Section(
            self.check, self.name, self.passed, self.headline, blocks, "", faults, this_process()
        )

    def accepting(self, causes: Collection[str]) -> TrainingResult:
        """The same, with the culprits of these causes as notes."""
        accepted = {causes} if isinstance(causes, str) else set(causes)
        notes = [f"Accepted, {c.cause}: {c.evidence}" for c in self.culprits if c.cause in accepted]
        culprits = [culprit for culprit in self.culprits if culprit.cause not in accepted]
        return replace(self, culprits=culprits, notes=[*self.notes, *dict.fromkeys(notes)])

    def describe(self, every_table: bool = False) -> str:
        """The verdict and the culprits, then the tables that show something wrong, or all."""
        lines = list(self._findings())
        for table in self.tables:
            if every_table or (table.flagged and not self.passed):
                lines += _laid_out(table)
        verdict = "PASSED" if self.passed else "FAILED"
        body = (f"  {line}" for text in (*lines, *self.notes) for line in text.split("\n"))
        return "\n".join([f"{verdict} {self.name} ({self.check}): {self.headline}", *body])

    def save(self, folder: str | PathLike[str]) -> None:
        """Write ``results.json`` and ``index.html``."""
        from parity.report.saving import save_reports

        save_reports(Path(folder), Run(sections=[self.section]))

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        return f"<TrainingResult {self.describe().splitlines()[0]}>"

    def _merged(self) -> list[TrainingCulprit]:
        """Those that differ only in their paths are one."""
        alike: dict[tuple[str, str], list[TrainingCulprit]] = {}
        for culprit in self.culprits:
            alike.setdefault((culprit.cause, culprit.explanation), []).append(culprit)
        return [replace(same[0], path=numbered(c.path for c in same)) for same in alike.values()]

    def _findings(self) -> Iterator[str]:
        for culprit in self._merged():
            yield culprit.path
            told = f"{culprit.cause}: {culprit.explanation}"
            yield from (f"  {line}" for line in told.splitlines())


def _width(text: str) -> int:
    """In a terminal, where a Chinese character takes two places."""
    return sum(1 + (east_asian_width(character) in "WF") for character in text)


def _laid_out(table: Table) -> Iterator[str]:
    order = sorted(range(len(table.rows)), key=lambda index: index not in table.flagged)
    shown = sorted(order[:_MOST_ROWS])
    rows = [table.columns, *(table.rows[index] for index in shown)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    yield f"{table.title}:"
    for index, row in zip([-1, *shown], rows, strict=True):
        cells = "   ".join(
            c + " " * (width - _width(c)) for c, width in zip(row, widths, strict=True)
        )
        yield f"{'!' if index in table.flagged else ' '} {cells}".rstrip()
    if len(order) > _MOST_ROWS:
        yield f"  and {len(order) - _MOST_ROWS} more rows"

"""A run as Markdown, for a CI job's summary."""

from __future__ import annotations

import re
from collections.abc import Iterator

from parity.report import words
from parity.report.run import Run
from parity.report.views.faults import Card, cards_of, verdict_of
from parity.report.views.outline import Entry, Outline

_MOST_CARDS, _MOST_ROWS = 20, 200
_CELLS = {"passed": "✓", "failed": "**✕ failed**", "crashed": "**! crashed**", "skipped": "skipped"}


def summary(run: Run) -> str:
    """The verdict, each fault with its fix, and the overview. Users' texts stay text."""
    outline = Outline(run)
    cards = cards_of(outline)
    verdict = verdict_of(outline)
    parts = [f"## parity: {verdict.word}", _text(verdict.sentence)]
    if verdict.emulated:
        parts.append(
            f"Emulated, so not tested on the device: {_text(', '.join(verdict.emulated))}."
        )
    parts += [part for card in cards[:_MOST_CARDS] for part in _card(card)]
    if rest := cards[_MOST_CARDS:]:
        parts.append(f"And {len(rest)} more, which the HTML report lists.")
    if len(outline.entries) > 1:
        parts += ["### Overview", *_overview(outline)]
    return "\n\n".join(parts) + "\n"


def _card(card: Card) -> Iterator[str]:
    case = f"{card.entry.check.subject} · " * bool(card.culprit)
    yield f"### {_text(case + card.title)}: {_text(card.cause)}"
    yield from map(_text, filter(None, (card.lead, *card.details)))
    seen = "; ".join(_where(*each) for each in card.sightings.items())
    facts = {"Fix": card.fix, "Source": card.place, "Measured": card.figures, "Seen in": seen}
    yield "\n".join(f"- **{name}:** {_text(fact)}" for name, fact in facts.items() if fact)
    if card.log:
        yield _fenced(words.clipped(card.log, 1500), "text")
    if card.command:
        yield _fenced(card.command, "sh")


def _where(ran_on: str, entries: list[Entry]) -> str:
    return ", ".join(entry.check.suite for entry in entries) + f" ({ran_on})" * bool(ran_on)


def _overview(outline: Outline) -> Iterator[str]:
    rows = outline.rows
    table = [["port", "on", *map(_text, outline.suites)], ["---"] * (2 + len(outline.suites))]
    for row in rows[:_MOST_ROWS]:
        cells = (" ".join(_CELLS[entry.check.status] for entry in cell) for cell in row.cells)
        table.append([_text(row.subject), _text(row.ran_on), *cells])
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    if rows[_MOST_ROWS:]:
        yield f"And {words.count(len(rows) - _MOST_ROWS, 'more row')}."


def _text(text: str) -> str:
    """On one line, with nothing that Markdown or GitHub would act on."""
    line = " ".join(words.clipped(text, 2000).split())
    line = re.sub(r"[\\`*_\[\]<>&|~#$@]|:(?=[^\s\d])|(?<=www)\.", r"\\\g<0>", line)
    return re.sub(r"^(\d*)([-+=]|[.)](?= |$))", r"\1\\\2", line)


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

"""What is wrong, where, and how to fix it: one card for each fault, however often it showed."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from parity.report import words
from parity.report.sections import Fault, Passage, Table
from parity.report.views.outline import Entry, Outline
from parity.result import DIFFERENT_BEHAVIOUR, Culprit, Finding, Result
from parity.wording import numbered

_MOST_PROBLEMS, _MOST_NAMED, _MOST_LINES = 6, 5, 12
_NO_FIX = (
    "No known mistake gives these numbers, so there is no sure fix. Start at this line, and look "
    "at the pattern of the layer's error."
)


@dataclass(eq=False)
class Card:
    title: str
    """The culprit's path, or else the check."""
    cause: str
    seen: list[Entry]
    lead: str = ""
    details: list[str] = field(default_factory=list)
    log: str = ""
    fix: str = ""
    figures: str = ""
    place: str = ""
    code: list[tuple[int, str, bool]] = field(default_factory=list)
    """Each line's number and text, and whether it is the one meant."""
    command: str = ""
    culprit: Culprit | Fault | None = None

    @property
    def layer(self) -> Culprit | None:
        """Its culprit, if a tree of layers has that."""
        return self.culprit if isinstance(self.culprit, Culprit) else None

    @property
    def entry(self) -> Entry:
        return self.seen[0]

    @property
    def sightings(self) -> dict[str, list[Entry]]:
        """By what they ran on."""
        found = defaultdict(list)
        for entry in self.seen:
            found[entry.check.ran_on].append(entry)
        return found

    @property
    def lacks_a_declaration(self) -> bool:
        return self.entry.result is not None and not self.entry.check.command


@dataclass(frozen=True)
class Verdict:
    word: str
    status: str
    sentence: str
    emulated: list[str]


def cards_of(outline: Outline) -> list[Card]:
    """Culprits first. One that shows in several dtypes, modes or suites has one card."""
    wrong = [entry for entry in outline.entries if entry.is_wrong]
    wrong.sort(key=lambda entry: (outline.suites.index(entry.check.suite), _precision(entry)))
    culprits: dict[tuple[object, ...], Card] = {}
    others: dict[tuple[object, ...], Card] = {}
    layers: dict[tuple[object, ...], tuple[object, ...]] = {}  # each culprit, and its card's key
    for entry in wrong:
        findings = entry.result.findings if entry.result is not None else []
        for finding in findings:
            first = finding.places[0]
            key = entry.check.subject, first.path, first.cause, first.file, first.line
            _note(culprits, key, _culprit_card(finding, entry))
            layers |= {(key[0], c.path, c.cause, c.file, c.line): key for c in finding.places}
        teller = _teller(entry, wrong)
        for section in entry.sections:
            for fault in section.faults:
                told = entry.check.subject, fault.path, fault.cause, fault.fix or fault.evidence
                layer = entry.check.subject, fault.path, fault.cause, fault.file, fault.line
                command = teller.check.command or section.command
                _note(culprits, layers.get(layer, told), _fault_card(fault, entry, command))
        rest = _without_faults(entry, wrong) if teller is entry else None
        if rest and (card := _other_card(rest, bool(findings))):
            card.seen = [entry]
            _note(others, (entry.check.subject or entry, card.cause, card.lead, card.log), card)
    return [*culprits.values(), *others.values()]


def verdict_of(outline: Outline) -> Verdict:
    results = [entry.result for entry in outline.entries if entry.result is not None]
    emulated = sorted({name for result in results for name in result.environment.emulated})
    counts, total = outline.counts, len(outline.entries)
    wrong = [entry for entry in outline.entries if entry.is_wrong]
    if not wrong and "passed" not in counts:
        return Verdict("NOTHING RAN", "skipped", "No check passed or failed.", emulated)
    if total == 1:
        sentence = ": ".join(filter(None, (outline.entries[0].title, outline.entries[0].headline)))
    elif wrong:
        names = [*dict.fromkeys(entry.check.subject or entry.check.suite for entry in wrong)]
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        crashes = f", {counts.get('crashed')} by a crash" * ("crashed" in counts)
        sentence = f"{len(wrong)} of {total} checks failed{crashes}: "
        sentence += f"{', '.join(names[:_MOST_NAMED])}{more}."
    else:
        layers = words.count(sum(len(result.layers) for result in results), "layer")
        skipped = f", {counts.get('skipped')} skipped" * ("skipped" in counts)
        sentence = f"{words.count(counts['passed'], 'check')} passed{skipped}."
        sentence += f" {layers} compared." * bool(results)
    status = "failed" if wrong else "passed"
    return Verdict(status.upper(), status, sentence, emulated)


def _precision(entry: Entry) -> tuple[bool, bool]:
    """A fault is clearest in float32, uncompiled."""
    return entry.check.dtype != "float32", entry.check.mode != "pynative"


def _note(cards: dict[tuple[object, ...], Card], key: tuple[object, ...], card: Card) -> None:
    known = cards.setdefault(key, card)
    if card.entry not in known.seen:
        known.seen.append(card.entry)


def _culprit_card(finding: Finding, entry: Entry) -> Card:
    culprit = finding.worst
    told = culprit.explanation.removesuffix(f"Fix: {culprit.fix}")
    lead, *details = words.clipped(told).strip().split("\n")
    if len(finding.places) > 1:
        paths = numbered(place.path for place in finding.places)
        details.append(words.clipped(f"In {len(finding.places)} places: {paths}", 600))
    if culprit.reference_path:
        details.append(f"In the reference: {culprit.reference_path}")
    return Card(
        title=words.cell(culprit.path),
        cause=culprit.cause,
        seen=[entry],
        lead=lead,
        details=details,
        fix=culprit.fix or _NO_FIX * (culprit.cause == "unknown"),
        figures=_figures(culprit),
        place=words.place(culprit.file, culprit.line) if culprit.file else "",
        code=_listing(culprit.code, culprit.line),
        command=entry.check.command or culprit.command,
        culprit=culprit,
    )


def _fault_card(fault: Fault, entry: Entry, command: str) -> Card:
    lead, *details = words.clipped(fault.evidence).strip().split("\n")
    return Card(
        title=words.cell(fault.path),
        cause=fault.cause,
        seen=[entry],
        lead=lead,
        details=details,
        fix=fault.fix,
        figures="" if fault.step is None else f"from step {fault.step}",
        place=words.place(fault.file, fault.line) if fault.file else "",
        code=_listing(fault.code, fault.line),
        command=command,
        culprit=fault,
    )


def _listing(code: Sequence[tuple[int, str]], meant: int | None) -> list[tuple[int, str, bool]]:
    lines = textwrap.dedent("\n".join(text for _, text in code)).split("\n")
    return [(n, text, n == meant) for (n, _), text in zip(code, lines, strict=False)]


def _without_faults(entry: Entry, wrong: list[Entry]) -> Entry | None:
    """What is wrong with it besides the sections whose faults have cards, if anything is."""
    check, message = entry.check, entry.check.message
    alike = (e for e in wrong if (e.check.subject, e.check.ran_on) == (check.subject, check.ran_on))
    for section in (section for each in alike for section in each.sections if section.faults):
        quoted = rf"^FAILED .*{re.escape(section.headline)}$(\n(  |\[\.\.\.\]\n).*)*"
        message = re.sub(quoted, "", message, flags=re.MULTILINE)
    sections = [section for section in entry.sections if not section.faults]
    if message == check.message and len(sections) == len(entry.sections):
        return entry
    is_rest_right = check.status != "crashed" and all(section.passed for section in sections)
    if is_rest_right and not message.strip():
        return None
    return replace(entry, check=replace(check, message=message.strip()), sections=sections)


def _figures(culprit: Culprit) -> str:
    parts = []
    if culprit.error is not None:
        kind = "max-abs error" if culprit.limit.absolute else "error"
        parts.append(f"{kind} {culprit.error:.1e}, limit {words.limit(culprit.limit)}")
    if culprit.different_behaviour:
        parts.append("different behaviour, not rounding")
    elif culprit.passing_limit is not None and culprit.passing_limit < DIFFERENT_BEHAVIOUR:
        parts.append(f"{culprit.passing_limit:.1e} would have passed")
    if culprit.step is not None:
        parts.append(f"from step {culprit.step}")
    if culprit.rank is not None:
        parts.append(f"on rank {culprit.rank}")
    return "; ".join(parts)


def _other_card(entry: Entry, has_culprits: bool) -> Card | None:
    check = entry.check
    card = Card(entry.title, check.status, [entry], command=check.command)
    if entry.result is not None and not entry.result.passed:
        kinds, messages = _problems(entry.result)
        if not messages:
            return None
        card.cause, (card.lead, *card.details) = ", ".join(kinds), messages
        if {"weight", "structure"} & set(kinds):
            card.details.append("If that is on purpose, name it in parity.Excuses.")
        is_echo = has_culprits and set(kinds) <= {"logits", "accumulated"}
        return None if is_echo else card
    card.lead = entry.headline
    first, _, rest = check.message.strip().partition("\n")
    told = rest if first.endswith(card.lead) else check.message.strip()
    card.log = words.clipped(textwrap.dedent(told or _excerpt(entry)))
    return card


def _excerpt(entry: Entry) -> str:
    """How its failed sections begin: with words, or with flagged rows."""
    lines = []
    for block in (block for each in entry.sections if not each.passed for block in each.blocks):
        if isinstance(block, Table):
            lines += ["  ".join(block.rows[n]) for n in block.flagged if n < len(block.rows)]
        elif isinstance(block, Passage):
            lines += block.text.splitlines()
        if lines:
            break
    return "\n".join(lines[:_MOST_LINES] + ["..."] * (len(lines) > _MOST_LINES))


def _teller(entry: Entry, wrong: list[Entry]) -> Entry:
    """The test whose failure quotes this section of another name, or else the entry itself."""
    check, headline = entry.check, entry.headline
    if check.message or entry.result is not None or not headline:
        return entry
    alike = (e for e in wrong if (e.check.subject, e.check.ran_on) == (check.subject, check.ran_on))
    return next((other for other in alike if headline in other.check.message), entry)


def _problems(result: Result) -> tuple[list[str], list[str]]:
    told = "\n".join(culprit.explanation for culprit in result.culprits)
    problems = [problem for problem in result.problems if problem.message not in told]
    messages = [words.clipped(problem.message) for problem in problems[:_MOST_PROBLEMS]]
    if rest := len(problems) - len(messages):
        messages.append(f"And {words.count(rest, 'more problem')}.")
    return list(dict.fromkeys(problem.kind for problem in problems)), messages

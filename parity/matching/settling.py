"""Turn the best pass into a source for every weight, or into an error that lists the candidates."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from parity.errors import CheckpointError
from parity.matching.blocks import back_in_blocks
from parity.matching.course import Progress
from parity.matching.decisions import Decision
from parity.matching.dropping import dropped
from parity.matching.exchanges import undo_exchanges
from parity.matching.leftovers import CLEARLY_NEARER, Leftovers
from parity.matching.names import across_layers, is_same_name, projection, unlikeness
from parity.matching.roles import is_matrix, role_of
from parity.matching.shapes import fits, squeezed
from parity.matching.uses import Survey
from parity.matching.walk import Walk
from parity.migration.mapping import DIFFERS
from parity.migration.sources import KEEP, Source, Term
from parity.records import Entry
from parity.wording import sentences

_MOST_SHOWN = 8
_HEAD = re.compile(r"head|classifier|score|logits|pooler|outputs|prediction|(^|\.)(cls|fc)\.")


@dataclass(frozen=True)
class Finding:
    sources: dict[Entry, Source]
    agrees: bool = True
    notes: list[str] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)
    """What the user must hear of, and not only find in the notes."""
    is_guess: bool = False
    """Some sources were sought, and the port differs with them, or skips some that matter."""
    dropped: list[str] = field(default_factory=list)
    """The parameters that the reference uses and the port lacks, but for a task head."""


def settle(
    ours: Collection[Entry],
    theirs: Collection[Entry],
    survey: Survey,
    walk: Walk,
    forced: Mapping[Entry, Source],
    skipped: dict[Entry, Source],
    twins: Mapping[Entry, str],
) -> Finding:
    sources = walk.sources() | dict(forced)
    sources = skipped | sources
    unread = [entry for entry in ours if entry not in walk.loader.loads and entry not in forced]
    unsettled = Leftovers(ours, theirs, survey, sources).place()
    # TorchScript and custom kernels use their weights where no operator shows it.
    blank = {e: s for e, s in sources.items() if e.trainable and not s.names and e not in forced}
    sources = {entry: source for entry, source in sources.items() if entry not in blank}
    Leftovers(blank, theirs, survey, sources, unseen_only=True).place()
    was_run = not blank.keys() & sources.keys()
    sources = blank | sources
    sources |= _by_name_alone([e for e in blank if sources[e] == KEEP], theirs, sources)
    if walk.loader.progress.doubts:
        named = {entry for entry in twins if sources.get(entry, KEEP).names == (twins[entry],)}
        in_order = {entry: sources[entry] for entry in (*walk.loader.loads, *sources)}
        sources |= back_in_blocks(in_order, survey, walk.distances(), {*forced, *named})
    read = {name for source in sources.values() for name in source.names}
    spare = [entry for entry in theirs if entry.name not in read and entry.floating]
    head = _task_head(survey, walk, sources, forced)
    head += [
        e for e, ways in unsettled.items() if not ways and not walk.error and _HEAD.search(e.name)
    ]
    problems = {
        entry: _either(entry, map(str, ways)) if ways else _nothing_fits(entry, spare)
        for entry, ways in unsettled.items()
        if entry.trainable or ways
    }
    for entry in [e for e in ours if e.trainable and sources.get(e) == KEEP and e not in forced]:
        problems[entry] = _nothing_fits(entry, spare)
    for decision in _untested(walk):
        labels = [option.label for option in (decision.chosen, *decision.others)]
        problems.setdefault(decision.entry, _either(decision.entry, labels))
    if lines := [line for entry, line in problems.items() if entry not in head]:
        if walk.error:  # the others are only what the pass had not come to
            odd = [e for e in problems if not any(fits(o.shape, e.shape) for o in theirs)]
            lines = [problems[entry] for entry in odd if entry not in head]
        raise CheckpointError(_message(lines, walk)) from walk.error
    sources |= dict.fromkeys([*head, *unsettled], KEEP)
    mended = undo_exchanges(sources, theirs, forced)
    sources |= mended
    doubts = walk.loader.progress.doubts
    guessed = dict.fromkeys(d.entry.name for _, decisions in doubts for d in decisions)
    crossed = [
        f"{entry.name} takes {source.names[0]}"
        for entry, source in sources.items()
        if len(source.names) == 1 and entry not in forced and _contradicts(entry, source, twins)
    ]
    notes = {
        "The port never read {}; shapes and names placed them.": [
            entry.name for entry in unread if sources[entry].names
        ],
        "The port's code exchanges the projections in {}, unlike its other layers. They were "
        "loaded as the others were.": [entry.name for entry in mended],
    }
    surprises = {
        "No candidate for {} makes the port agree, so the closest was taken. compare() names the "
        "fault; find the mapping again once it is mended.": list(guessed),
        "The port's code uses some weights against their names: {}. They were loaded as the code "
        "needs them. If it has exchanged them by mistake, correct it.": crossed,
    }
    sources = {entry: sources[entry] for entry in ours}
    trouble = _first_trouble(walk) * was_run
    is_sought = any(sources[entry].names for entry in ours if entry not in forced)
    used = {use.entry.name for use in survey.uses if use.role == "matrix"}
    is_idle = any(used.intersection(sources[entry].names) for entry in unread)
    return Finding(
        sources,
        not trouble,
        trouble + sentences(notes),
        sentences(surprises),
        is_sought and bool(trouble or mended or is_idle),
        dropped(survey, sources),
    )


def _by_name_alone(
    ours: Iterable[Entry], theirs: Collection[Entry], sources: Mapping[Entry, Source]
) -> dict[Entry, Source]:
    """The port read these, and no layout of the search fits."""
    read = {name for source in sources.values() for name in source.names}
    return {
        entry: Source((Term(other.name),))
        for entry in ours
        for other in theirs
        if other.name not in read and other.shape == entry.shape
        if is_same_name(entry.name, other.name)
    }


def _first_trouble(walk: Walk) -> list[str]:
    if walk.error:
        return [str(walk.error).splitlines()[0]]
    cells = [place[0] for place, _ in walk.loader.progress.doubts[:1]]
    places = [f"the input of {cell.path}" if cell else "its outputs" for cell in cells]
    return [f"{DIFFERS}, first at {place}." for place in places]


def _task_head(
    survey: Survey, walk: Walk, sources: Mapping[Entry, Source], forced: Collection[Entry]
) -> list[Entry]:
    """What the port ran after the last of the reference's weights, unless it is one more layer."""
    tail: list[Entry] = []
    for entry in walk.loader.loads:
        tail = [] if sources[entry].names and is_matrix(entry) else [*tail, entry]
    tail = [entry for entry in tail if not sources[entry].names and entry not in forced]
    taken, kinds = walk.loader.progress.taken, across_layers(entry.name for entry in sources)
    loaded = {kinds[entry.name] for entry in sources if sources[entry].names}
    theirs = any(
        (use.role == "matrix" or (use.entry.trainable and len(squeezed(use.entry.shape)) > 2))
        and not use.bit & (taken.uses | taken.passed)
        for use in survey.uses
    )
    is_layer = any(
        kinds[entry.name] in loaded and kinds[entry.name].count(".") > 1 for entry in tail
    )
    return tail if loaded and any(map(is_matrix, tail)) and not (theirs or is_layer) else []


def _untested(walk: Walk) -> list[Decision]:
    """Those on which no tensor depended, and which neither another layer nor names settle."""
    progress = walk.loader.progress
    made = walk.loader.decisions.made.values()
    shown = {(d.kinds[0], d.chosen.kind) for d in made if not d.uses & ~progress.tested}
    return [
        decision
        for decision in progress.open
        if (decision.kinds[0], decision.chosen.kind) not in shown
        and (decision.key[1] != "source" or _has_rival(decision, progress))
    ]


def _has_rival(decision: Decision, progress: Progress) -> bool:
    chosen = decision.chosen
    return any(
        option.uses
        and option.cost < chosen.cost + 1.2
        and option.unlikeness < chosen.unlikeness + CLEARLY_NEARER
        and not (option.uses & progress.taken.uses and not option.uses & ~progress.tested)
        for option in decision.others
    )


def _contradicts(entry: Entry, source: Source, twins: Mapping[Entry, str]) -> bool:
    (name,) = source.names
    words = {projection(entry.name), projection(name)}
    is_crossed = None not in words and len(words) > 1 and role_of(entry) != "table"
    return is_crossed or twins.get(entry, name) != name


def _either(entry: Entry, candidates: Iterable[str]) -> str:
    first = list(candidates)
    first[_MOST_SHOWN:] = [f"{len(first) - _MOST_SHOWN} more"] * (len(first) > _MOST_SHOWN)
    return f"{entry.name} {entry.shape} could be: {'; '.join(first)}"


def _nothing_fits(entry: Entry, spare: list[Entry]) -> str:
    def distance(other: Entry) -> float:
        shared = len(set(entry.shape) & set(other.shape)) / max(len(set(entry.shape)), 1)
        return unlikeness(entry.name, other.name) + (len(other.shape) != len(entry.shape)) - shared

    nearest = [f"{other.name} {other.shape}" for other in sorted(spare, key=distance)[:3]]
    left = f"Nearest of those left: {', '.join(nearest)}" if nearest else "None is left"
    return f"{entry.name} {entry.shape} fits no weight of the reference. {left}"


def _message(lines: list[str], walk: Walk) -> str:
    shown = lines[:_MOST_SHOWN] + ["and more"] * (len(lines) > _MOST_SHOWN)
    advice = (
        "Check the port's sizes against the config. Where there are several candidates, give "
        "inputs that reach the weight, with sequences of several tokens, or force one with "
        'rules={"port name": "reference name"}. The rule "keep()" leaves a weight unloaded.'
    )
    head = f"{len(lines)} of the port's weights cannot be settled, so none was loaded:"
    if walk.error:
        return "\n  ".join([str(walk.error), *shown])
    return "\n  ".join([head, *shown]) + f"\n{advice}"

"""The reference's tensors from the port's, on demand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from parity.conversion.applying import Undone, made
from parity.conversion.tensors import Tensor, Tensors, main_dtype, numbers, rounded, same_bits
from parity.errors import CheckpointError
from parity.migration.operations import Part, Step
from parity.migration.reversal import Reversal
from parity.migration.sources import Source, Term

Piece = tuple[Term, tuple[Step, ...]]
"""How to cut a term out of a port weight, and the steps that the term has been through."""


def restored(sources: Mapping[str, Source], port: Tensors) -> dict[str, Tensor]:
    """Each reference weight that the sources read.

    Most rules turn into a rule for the way back, which streams. `Reversal` takes the others.
    """
    reversal = _reversal(sources, port)
    tensors = {}
    for name, holders in reversal.holders.items():
        pieces = [piece for holder in holders for piece in _pieces(name, holder, sources[holder])]
        dtype = main_dtype(port[holder] for holder in holders)
        if not any(isinstance(step, Part) for _, steps in pieces for step in steps):
            copies = [Source((cut.then(*_undone(steps)),)) for cut, steps in pieces]
            tensors[name] = _agreed(name, copies, port, dtype)
        elif join := _rejoined(pieces):
            tensors[name] = made(join, port, dtype)
        else:
            array = rounded(reversal.restore(name), dtype)
            tensors[name] = Tensor(dtype, array.shape, array.view)
    return tensors


def changed_fills(sources: Mapping[str, Source], port: Tensors) -> list[str]:
    return _reversal(sources, port).changed_fills()


def _reversal(sources: Mapping[str, Source], port: Tensors) -> Reversal:
    return Reversal(sources, lambda path: numbers(port[path].read(), port[path].dtype))


def _pieces(name: str, holder: str, source: Source) -> Iterator[Piece]:
    cuts = source.cuts()
    for part, cut in cuts:
        if isinstance(part, Term) and part.name == name:
            yield Term(holder, (*_undone(source.steps), cut) if cuts[1:] else ()), part.steps


def _undone(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    return tuple(map(Undone, reversed(steps)))


def _agreed(name: str, copies: list[Source], port: Tensors, dtype: str) -> Tensor:
    first, *others = (made(source, port, dtype) for source in copies)
    for source, other in zip(copies[1:], others, strict=True):
        if not same_bits(first.to(other.dtype, name), other):
            raise CheckpointError(
                f"{copies[0].names[0]} and {source.names[0]} both stand for {name}, but they "
                "differ. Untie it in the reference's config, or give one of them the rule keep() "
                "to drop it."
            )
    return first


def _rejoined(pieces: list[Piece]) -> Source | None:
    """The join that undoes a split, if the pieces are the parts of one split, each once."""
    splits, parts = set(), []
    for cut, steps in pieces:
        found = [(place, step) for place, step in enumerate(steps) if isinstance(step, Part)]
        if len(found) != 1:
            return None
        ((place, part),) = found
        splits.add((steps[:place], replace(part, index=0, span=1)))
        parts.append((part.index, part.span, cut.then(*_undone(steps[place + 1 :]))))
    starts, spans, terms = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
    before, split = splits.pop()
    ends = [start + span for start, span in zip(starts, spans, strict=True)]
    if splits or len(terms) < 2 or [0, *ends] != [*starts, split.of]:
        return None
    return Source(terms, split.groups, spans, _undone(before))

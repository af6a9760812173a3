"""The reference's tensors from the port's, on demand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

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
    tensors, held = {}, defaultdict(list)
    for holder, source in sources.items():
        for name, piece in _pieces(holder, source):
            held[name].append(piece)
    for name, holders in reversal.holders.items():
        pieces = held[name]
        dtype = main_dtype(port[holder] for holder in holders)
        if not any(isinstance(step, Part) for _, steps in pieces for step in steps):
            copies = [Source((cut.then(*_undone(steps)),)) for cut, steps in pieces]
            tensors[name] = _agreed(name, copies, port, dtype)
        elif joined := _rejoined(name, pieces, port, dtype):
            tensors[name] = joined
        else:
            array = rounded(reversal.restore(name), dtype)
            tensors[name] = Tensor(dtype, array.shape, array.view)
    return tensors


def changed_fills(sources: Mapping[str, Source], port: Tensors) -> list[str]:
    return _reversal(sources, port).changed_fills()


def _reversal(sources: Mapping[str, Source], port: Tensors) -> Reversal:
    return Reversal(sources, lambda path: numbers(port[path].read(), port[path].dtype))


def _pieces(holder: str, source: Source) -> Iterator[tuple[str, Piece]]:
    cuts, back = source.cuts(), _undone(source.steps)
    for part, cut in cuts:
        if isinstance(part, Term):
            yield part.name, (Term(holder, (*back, cut) if cuts[1:] else ()), part.steps)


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


def _rejoined(name: str, pieces: list[Piece], port: Tensors, dtype: str) -> Tensor | None:
    """If the pieces are the parts of one split, each once. A part may have been split again."""
    splits, shares = set(), defaultdict(list)
    for cut, steps in pieces:
        found = [(place, step) for place, step in enumerate(steps) if isinstance(step, Part)]
        if not found:
            return None
        place, part = found[0]
        splits.add((steps[:place], part.of, part.groups))
        shares[part.index, part.span].append((cut, steps[place + 1 :]))
    starts, spans = zip(*sorted(shares), strict=True)
    before, of, groups = splits.pop()
    if splits or len(shares) < 2 or [0, *accumulate(spans)] != [*starts, of]:
        return None
    terms, tensors = [], dict[str, Tensor]()
    for share, inner in sorted(shares.items()):
        (cut, steps), *others = inner
        if not others and not any(isinstance(step, Part) for step in steps):
            terms.append(cut.then(*_undone(steps)))
            tensors[cut.name] = port[cut.name]
        elif whole := _rejoined(name, inner, port, dtype):
            terms.append(Term(f"part {share[0]} of {name}"))
            tensors[terms[-1].name] = whole
        else:
            return None
    return made(Source(tuple(terms), groups, spans, _undone(before)), tensors, dtype)

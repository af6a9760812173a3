"""How a port weight may lay out the pieces that it holds: order, groups, rotary rows and axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from parity.matching.bundles import Bundle
from parity.matching.decisions import Key, Option
from parity.matching.shapes import fits, squeezed
from parity.matching.uses import Attention, Piece
from parity.migration.operations import (
    Groups,
    Part,
    RotaryHalves,
    RotaryPairs,
    Squeeze,
    Step,
    Transpose,
)
from parity.migration.sources import Fill, Source, Term
from parity.records import Entry, Shape, pattern_of

Decide = Callable[[Key, Sequence[Hashable], list[Option], int], Any]

_MOST_REORDERED = 4
_SHARDS = (2, 4, 8)
"""Tensor parallelism groups a fused matrix by rank, which the reference's shapes do not show."""


def arrange(
    entry: Entry, general: str, bundle: Bundle, is_standard: bool, decide: Decide
) -> Source:
    """``is_standard`` says that a cell of MindSpore's own uses the weight, in its usual layout."""

    def ask(aspect: str, options: list[Option], *wider: Hashable) -> Any:
        return decide(
            (entry, aspect),
            ((general, aspect, bundle.pieces[0].use.role), *wider),
            options,
            bundle.uses,
        )

    pieces = bundle.pieces
    terms = [piece.term.then(*_rotary(piece, general, decide)) for piece in pieces]
    source = Source((terms[0],))
    if len(pieces) > 1:
        theirs = tuple(pattern_of(piece.term.name) for piece in pieces)
        order = ask("order", _orders(pieces), ("order", theirs))
        rows = [pieces[place].shape[0] for place in order]
        shares = tuple(count // math.gcd(*rows) for count in rows)
        source = Source(
            tuple(terms[place] for place in order),
            ask("groups", _groups(pieces), ("groups", theirs)),
            shares if max(shares) > 1 else (),
        )
        source = _uncut(source, pieces[0].use.entry)
    ways = {fit.order: fit for fit in fits(bundle.shape, entry.shape)}
    uses = [piece.use for piece in pieces]
    if is_standard and "kept" in ways and not ways["kept"].reshaped and uses[0].oriented:
        ways = {"kept": ways["kept"]}
    options = [Option(0.7 * (name != "kept"), name, f"axes {name}") for name in ways]
    # One piece of code serves every cell of a class, and one author wrote them all.
    style = [(entry.owners[0].kind, entry.name.rpartition(".")[2]), ("axes", len(bundle.shape))]
    is_style = uses[0].role == "matrix" and not is_standard and len(squeezed(entry.shape)) > 1
    return followed_by(source, ways[ask("axes", options, *style * is_style)].steps)


def followed_by(source: Source, steps: Sequence[Step]) -> Source:
    if len(source.parts) > 1:
        return replace(source, steps=(*source.steps, *steps))
    (part,) = source.parts
    if isinstance(part, Fill):
        return source
    if part.steps[-1:] == tuple(steps[:1]) == (Transpose(),):
        return Source((Term(part.name, (*part.steps[:-1], *steps[1:])),))
    return Source((part.then(*steps),))


def bias_for(
    source: Source, biases: Mapping[str, Term], shapes: Mapping[str, Shape]
) -> Source | None:
    """The reference's biases, laid out as the matrix's rows are. None if it has none."""

    def follow(part: Term | Fill) -> Term | Fill:
        if not isinstance(part, Term) or part.name not in biases:
            return Fill("zeros")
        bias = biases[part.name]
        kinds = (Part, RotaryPairs, Squeeze) if len(shapes[bias.name]) > 1 else (Part, RotaryPairs)
        return bias.then(*(step for step in part.steps if isinstance(step, kinds)))

    bias = replace(source, parts=tuple(map(follow, source.parts)), steps=())
    return bias if bias.names else None


def _orders(pieces: tuple[Piece, ...]) -> list[Option]:
    usual = tuple(range(len(pieces)))
    orders = permutations(usual) if len(pieces) <= _MOST_REORDERED else [usual]
    return [
        Option(
            (order != usual) * (0.7 if len(usual) == 2 else 1.2),
            order,
            f"in the order {', '.join(str(pieces[place].term) for place in order)}",
        )
        for order in orders
    ]


def _groups(pieces: tuple[Piece, ...]) -> list[Option]:
    most = math.gcd(*(piece.shape[0] for piece in pieces))
    uses = [piece.use for piece in pieces]
    costs = dict.fromkeys(_SHARDS, 2.5)
    costs |= {length: 2 for use in uses for length in use.lengths}
    costs |= {most: 1.5 if any(use.attention for use in uses) else 1}
    costs |= {most // use.attention.head: 0.8 for use in uses if use.attention} | {1: 0}
    if len(set(uses)) == 1 and uses[0].groups != 1:
        costs |= {1: 0.5, most if uses[0].groups == "rows" else uses[0].groups: 0}
    options = []
    for count, cost in costs.items():
        groups: Groups = "rows" if count == most > 1 else count
        label = {1: "end to end", "rows": "row by row"}.get(groups, f"in {groups} groups")
        options += [Option(cost, groups, label)] if count and most % count == 0 else []
    return options


def _rotary(piece: Piece, general: str, decide: Decide) -> list[Step]:
    attention = piece.use.attention
    if not (piece.turns and attention and attention.turned) or piece.shape[0] % attention.head:
        return []
    kinds = ((general, "rotary"), "rotary")
    order = decide((attention, "rotary"), kinds, _rotary_orders(attention), attention.scored)
    return [order[0](piece.shape[0] // attention.head, order[1])] if order else []


def _rotary_orders(attention: Attention) -> list[Option]:
    options = [Option(0, (), "rotary rows as they are")]
    for rank, rows in enumerate(sorted(attention.turned)):
        for cost, step in ((0.9, RotaryPairs), (1.1, RotaryHalves)):
            options.append(Option(cost + rank, (step, rows / attention.head), step.name))
    return options


def _uncut(source: Source, whole: Entry) -> Source:
    """The weight itself, if its parts were joined just as they were cut."""
    first = source.parts[0]
    if set(source.names) != {whole.name} or not isinstance(first, Term):
        return source
    turned = first.steps[:1] == (Transpose(),)
    rows = np.arange(whole.shape[-turned])
    rows = rows.reshape((1, -1) if turned else (-1, *[1] * (len(whole.shape) - 1)))
    if np.array_equal(source.make(lambda _: rows).ravel(), rows.ravel()):
        uncut = Source((Term(whole.name, first.steps[: int(turned)]),))
        shapes = {whole.name: whole.shape}
        return uncut if uncut.shape(shapes) == source.shape(shapes) else source
    return source

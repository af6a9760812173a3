"""What is wrong with the weights that the ranks hold, whatever they compute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.ranks.joints import Holding, Joint, Pairing, is_matrix
from parity.ranks.mistakes import FUSED_SHARD
from parity.ranks.shards import Piece, spans
from parity.ranks.subject import Subject
from parity.ranks.verdict import Cause
from parity.records import Array, Node, Weight

_CUT = "Give each rank its own part, as np.array_split(weight, ranks, axis)[rank] does."
OUT_OF_PLACE = Cause(
    "wrong-shard",
    "It holds another part of the weight than the layers around it expect.",
    _CUT,
    True,
)
UNCOVERED = Cause("wrong-shard", "The ranks' shards do not make up the whole weight.", _CUT, True)
GARBLED = Cause(
    "wrong-shard",
    "Its shard has the weight's numbers, but not as whole rows or columns.",
    "Slice the weight along an axis. A reshape does not.",
    True,
)
OTHER_BIAS = Cause(
    "wrong-shard",
    "Its bias is not the part that goes with its weight.",
    "Cut the bias as the weight is cut.",
    True,
)
NOT_LOADED = Cause(
    "weight-not-loaded",
    "Its weight has none of the reference's numbers.",
    "Load it on every rank that has it.",
    True,
)

Flaw = tuple[Node, int, Cause, str]
"""A cell, its rank, the cause, and the particulars."""


def foreign(pairing: Pairing, subject: Subject) -> Iterator[Flaw]:
    """The cells with a matrix that is no part of any of the reference's."""
    for rank, tape in enumerate(pairing.tapes):
        for node in tape.root.walk():
            for weight in node.weights:
                if not (weight.required and is_matrix(weight)) or pairing.pieces.get(weight, True):
                    continue
                if not subject.excuses("weights", weight.name):
                    source = pairing.index.holds_numbers_of(weight)
                    origin = f", from {source.name}" if source else ""
                    cause = GARBLED if source else NOT_LOADED
                    yield node, rank, cause, f"See {weight.name}{origin}."


def coverage(pairing: Pairing, subject: Subject) -> tuple[list[Flaw], list[Weight]]:
    """The shards that leave a part of a weight out, and the weights that no rank has any of."""
    marks = pairing.index.marks
    held: dict[Any, list[tuple[Node, int, Piece]]] = defaultdict(list)
    for rank, tape in enumerate(pairing.tapes):
        for node in tape.root.walk():
            for piece in (p for w in node.weights for p in pairing.pieces.get(w, ())):
                held[marks[piece.source].digest].append((node, rank, piece))
    biases = {w for use in pairing.uses if any(map(is_matrix, use.weights)) for w in use.weights}
    flaws: list[Flaw] = []
    absent = []
    for weight, mark in {m.digest: (w, m) for w, m in marks.items() if w.required}.values():
        is_judged = mark.constant is None and (mark.is_matrix or weight not in biases)
        if not is_judged or subject.excuses("weights", weight.name):
            continue
        if not (holders := held[mark.digest]):
            absent.append(weight)
            continue
        gaps = {}
        for noun, lines in zip(_nouns(mark.is_matrix), mark.lines, strict=True):
            if places := [piece.theirs for _, _, piece in holders if piece.noun == noun]:
                gaps[noun] = np.setdiff1d(np.flatnonzero(lines), np.concatenate(places))
        if all(gap.size for gap in gaps.values()):
            noun, gap = next(iter(gaps.items()))
            ranks = len(pairing.tapes)
            node, rank, piece = min(holders[::-1], key=lambda h: h[2].is_due(h[1], ranks))
            flaws.append(
                (node, rank, UNCOVERED, f"It has {piece}; no rank has {noun} {spans(gap)}.")
            )
    return flaws, absent


def _nouns(of_matrix: bool) -> tuple[str, ...]:
    return ("rows", "columns") if of_matrix else ("elements",)


def out_of_place(joints: list[Joint], ranks: int) -> Flaw | None:
    """The first shard of these that is not its rank's, unless they are all cut alike."""
    shards = [(h, p) for joint in joints for h in joint.holdings.values() for p in _cuts(h)]
    odd = [(holding, piece) for holding, piece in shards if not piece.is_due(holding.rank, ranks)]
    for joint in joints:  # of fused projections, a rank may have been given none of one
        cells = {h.take.node.path for h in joint.holdings.values()}
        has_others = any(
            h.take.node.path in cells and h.rank not in joint.holdings for h, _ in shards
        )
        odd += [(h, h.pieces[0]) for h in joint.holdings.values() if has_others and h.pieces]
    cuts = {(h.rank, p.their_count, np.sort(p.theirs).tobytes()) for h, p in shards}
    if not odd or (len(odd) == len(shards) > ranks and len(cuts) == ranks < len(joints)):
        return None
    # Where two layers disagree, the numbers cannot tell which is right. Rank order does.
    holding, _ = odd[0]
    alike = [h for joint in joints for h in joint.holdings.values() if h.take is holding.take]
    pieces = [piece for each in alike for piece in _cuts(each) or each.pieces[:1]]
    told = " and ".join(dict.fromkeys(map(str, pieces)))
    is_fused = len({piece.source for piece in pieces}) > 1 and any(p.is_whole for p in pieces)
    cause = FUSED_SHARD if is_fused else OUT_OF_PLACE
    return holding.take.node, holding.rank, cause, f"It has {told}."


def _cuts(holding: Holding) -> list[Piece]:
    return holding.pieces if holding.is_shard else []


def other_bias(joint: Joint) -> Flaw | None:
    """A bias of the shard's length that does not follow the shard."""
    bias: Array | None = joint.use.bias if joint.use else None
    for holding in joint.holdings.values() if bias is not None else ():
        vectors = [w for w in holding.take.node.weights if w.required and len(w.shape) == 1]
        for piece in _cuts(holding):
            fits = len(vectors) == 1 and vectors[0].size == piece.our_count
            if bias is None or not fits or len(bias) != piece.their_count:
                continue
            own = vectors[0].read()[piece.ours]
            if not np.array_equal(own, bias[piece.theirs]) and np.isin(own, bias).all():
                return holding.take.node, holding.rank, OTHER_BIAS, f"Its weight is {piece}."
    return None

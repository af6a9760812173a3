"""Greedy search, sampling and beam search: the one decoding logic, for any model of either side."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from parity.generation.sampling import Options, distribution, log_softmax, penalised
from parity.records import Array


class Steps(Protocol):
    """A model that has been given a prompt."""

    @property
    def tokens(self) -> Array:
        """All so far, as (rows, length), with -1 for padding."""

    def logits(self) -> Array:
        """For each row's next token."""

    def append(self, tokens: Array) -> None: ...

    def keep(self, rows: Array) -> None:
        """Go on with these rows, in this order."""


@dataclass
class Decoded:
    tokens: list[list[int]]
    """Each sample's new tokens, up to and including its end token."""
    margins: list[float] = field(default_factory=list)
    """For each sample of a beam search, the smallest difference of scores that decided anything."""


def decode(steps: Steps, options: Options) -> Decoded:
    return _beam_search(steps, options) if options.num_beams > 1 else _one_path(steps, options)


def _one_path(steps: Steps, options: Options) -> Decoded:
    rng = np.random.default_rng(options.seed)
    made: list[list[int]] = [[] for _ in steps.tokens]
    running = np.ones(len(made), bool)
    for _ in range(options.max_new_tokens):
        if options.do_sample:
            rows = distribution(steps.logits(), steps.tokens, options)
            chosen = np.array([rng.choice(len(row), p=row) for row in rows])
        else:
            chosen = penalised(steps.logits(), steps.tokens, options.repetition_penalty).argmax(-1)
        for row in np.flatnonzero(running):
            made[row].append(int(chosen[row]))
        steps.append(np.where(running, chosen, options.filler)[:, None])
        running &= ~np.isin(chosen, options.ends)
        if not running.any():
            break
    return Decoded(made)


def _beam_search(steps: Steps, options: Options) -> Decoded:
    width = options.num_beams
    samples = [_Beams(options) for _ in steps.tokens]
    steps.keep(np.repeat(np.arange(len(samples)), width))
    for _ in range(options.max_new_tokens):
        scores = log_softmax(steps.logits().astype(np.float64))
        scores = penalised(scores, steps.tokens, options.repetition_penalty)
        moves = [
            (number * width + beam, token)
            for number, sample in enumerate(samples)
            for beam, token in sample.advance(scores[number * width : (number + 1) * width])
        ]
        if all(sample.is_done for sample in samples):
            break
        rows, tokens = np.array(moves).T
        steps.keep(rows)
        steps.append(tokens[:, None])
    return Decoded([sample.best() for sample in samples], [sample.margin for sample in samples])


class _Beams:
    """The hypotheses of one sample."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._width = options.num_beams
        self._running: list[tuple[float, list[int]]] = [(0.0, [])]
        self._ended: list[tuple[float, list[int]]] = []
        self.is_done = False
        self.margin = np.inf

    def advance(self, scores: Array) -> list[tuple[int, int]]:
        """For each beam, the one that it continues and its next token."""
        options, width = self._options, self._width
        moves: list[tuple[int, int]] = []
        if not self.is_done:
            length = len(self._running[0][1]) + 1
            weight = length**options.length_penalty
            is_last = length == options.max_new_tokens
            candidates, running = self._ranked(scores), []
            for rank, (score, beam, token) in enumerate(candidates):
                tokens = [*self._running[beam][1], token]
                if is_last or token in options.ends:
                    # An ending counts only among the best few.
                    self._ended += [(score / weight, tokens)] * (rank < width)
                else:
                    running.append((score, tokens))
                    moves.append((beam, token))
            if any(token in options.ends for _, _, token in candidates[width - 1 : width + 1]):
                self._decide([score for score, _, _ in candidates], width)
            self._decide([score for score, _ in running], width)
            self._running = running[:width]
            self._ended.sort(key=lambda hypothesis: -hypothesis[0])
            self.is_done = not running
            if running and len(self._ended) >= width:
                lead = running[0][0] / weight - self._ended[width - 1][0]
                self.is_done, self.margin = lead <= 0, min(self.margin, abs(lead))
        return (moves + [(0, options.filler)] * width)[:width]

    def best(self) -> list[int]:
        self._decide([score for score, _ in self._ended], 1)
        return self._ended[0][1]

    def _ranked(self, scores: Array) -> list[tuple[float, int, int]]:
        """The best continuations, enough to fill the beams whichever of them end."""
        so_far = np.array([score for score, _ in self._running])
        totals = (so_far[:, None] + scores[: len(so_far)]).ravel()
        count = min((1 + len(self._options.ends)) * self._width + 1, totals.size)
        best = np.sort(np.argpartition(-totals, count - 1)[:count])
        best = best[np.argsort(-totals[best], kind="stable")]
        return [(float(totals[at]), *divmod(int(at), scores.shape[1])) for at in best]

    def _decide(self, ranked: list[float], kept: int) -> None:
        if len(ranked) > kept:
            self.margin = min(self.margin, ranked[kept - 1] - ranked[kept])

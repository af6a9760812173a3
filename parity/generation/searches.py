"""Greedy and beam search must give the reference's tokens, unless rounding decides a near tie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from parity.generation.generators import Builtin, Own
from parity.generation.logits import Report
from parity.generation.prompts import Prompt
from parity.generation.sampling import Options, penalised
from parity.result import Parting, Problem, Search

_BEAMS = 3
_PENALTY = 1.5


class SearchCheck:
    def __init__(self, reference: Builtin, port: Builtin, prompt: Prompt, report: Report) -> None:
        self._reference, self._port, self._prompt, self._report = reference, port, prompt, report
        self._oracle = Builtin(reference.stepper)

    def run(self, steps: int, eos: int | None, pad: int | None) -> list[Search]:
        """``eos`` is the model's end token, at which a ``generate`` may stop without being told."""
        port = self._port
        own_end = port.default_end() if isinstance(port, Own) else None
        self._usual_end = eos if own_end is None else own_end
        plain = Options(max_new_tokens=steps, pad_token_id=pad)
        ending = replace(plain, eos_token_id=self._usual_end)
        plain = ending if port.takes(ending) else plain
        searches = []
        for beams in (1, _BEAMS):
            options = replace(plain, num_beams=beams)
            searches += self._compared(options)
            if searches[-1].decoder == "port" and searches[-1].passed:
                for further in self._further(options, searches[-1].reference_tokens[0]):
                    searches += self._compared(further)
        for search in searches:
            for parting in search.partings[:1] if search.passed else ():
                self._report.notes.append(_sentence(search, parting))
            for parting in [p for p in search.partings if not p.near_tie][:1]:
                self._report.problems.append(Problem("tokens", _sentence(search, parting)))
        return searches

    def _further(self, options: Options, tokens: list[int]) -> Iterator[Options]:
        """Options that only a port's own logic can get wrong."""
        # Ending on a token that the first sample is about to give leaves the others running.
        fresh = [token for at, token in enumerate(tokens[:-2]) if token not in tokens[:at]]
        pad = options.pad_token_id
        for end in [token for token in fresh if token != pad][1:3][-1:] or fresh[:1]:
            ending = replace(options, eos_token_id=end, pad_token_id=end if pad is None else pad)
            yield ending
            if options.num_beams > 1:
                yield from (replace(ending, length_penalty=power) for power in (0.0, 2.0))
            else:
                yield replace(ending, foreign={"min_new_tokens": tokens.index(end) + 1})
        if options.num_beams == 1:
            yield replace(options, repetition_penalty=_PENALTY)
            yield replace(options, foreign={"no_repeat_ngram_size": 2})

    def _compared(self, options: Options) -> list[Search]:
        port, prompt = self._port, self._prompt
        title = _title(options.chosen(), self._usual_end)
        is_refused = (
            port.takes(options) and title != "greedy search" and port.refuses(prompt, options)
        )
        self._report.notes += [f"The port's generate refuses {title}."] * is_refused
        if is_refused or not port.takes(options):
            if title != "beam search":
                return []
            port = Builtin(port.stepper)
        reference = self._reference if self._reference.takes(options) else self._oracle
        if not reference.takes(options):
            return []
        if not (port.takes_padding and reference.takes_padding):
            prompt = prompt.unpadded()
        theirs, ours = reference.tokens(prompt, options), port.tokens(prompt, options)
        partings = self._partings(prompt, options, theirs, ours)
        if partings and not options.ends and self._usual_end is not None:
            # The port's generate may have the end token written into it.
            ending = replace(options, eos_token_id=self._usual_end)
            due = (reference if reference.takes(ending) else self._oracle).tokens(prompt, ending)
            if not self._partings(prompt, ending, due, ours):
                theirs, partings = due, []
        if partings and not isinstance(port, Own) and reference is not self._oracle:
            # Our decoding is not the port's fault, where the reference's own is another.
            plain = self._oracle.tokens(prompt, options)
            if not all(p.near_tie for p in self._partings(prompt, options, theirs, plain)):
                self._report.notes.append(
                    f"The reference's generate is no plain {_title(options.chosen())}, so "
                    "parity.generate decoded on both sides."
                )
                theirs, partings = plain, self._partings(prompt, options, plain, ours)
        return [Search(options.chosen(), port.decoder, theirs, ours, partings)]

    def _partings(
        self, prompt: Prompt, options: Options, theirs: list[list[int]], ours: list[list[int]]
    ) -> list[Parting]:
        partings: list[Parting] = []
        margins: list[float] = []
        for sample, rows in enumerate(zip(theirs, ours, strict=True)):
            due, found = (self._trimmed(row, options) for row in rows)
            if self._has_unknown_end() and found and found == due[: len(found)]:
                continue
            pairs = enumerate(zip_longest(due, found))
            for step, (wanted, given) in [(n, pair) for n, pair in pairs if pair[0] != pair[1]][:1]:
                noise = 2 * self._report.noise * options.repetition_penalty
                if options.num_beams > 1:
                    margins = margins or self._oracle.stepper.decoded(prompt, options).margins
                    margin, noise = margins[sample], noise * options.max_new_tokens
                else:
                    start = prompt.rows([sample]).then(np.array([due[:step]], np.int64))
                    margin = self._lead(start, options, wanted, given)
                partings.append(Parting(sample, step, wanted, given, margin, noise))
        return partings

    def _has_unknown_end(self) -> bool:
        """Neither side says which token ends a sample, so the port may stop when it sees fit."""
        return self._usual_end is None and not self._port.takes(Options(eos_token_id=0))

    def _trimmed(self, row: list[int], options: Options) -> list[int]:
        """Up to the end token. Padding may follow it, and nothing else."""
        end = next((at + 1 for at, token in enumerate(row) if token in options.ends), len(row))
        is_told = not isinstance(self._port, Own) or self._port.fills_with_pad()
        fillers = {options.filler, *options.ends} if is_told else set(row[-1:])
        return row[:end] if set(row[end:]) <= fillers else row

    def _lead(
        self, start: Prompt, options: Options, wanted: int | None, given: int | None
    ) -> float:
        logits = self._oracle.stepper.full(start, 1)[:, 0]
        scores = penalised(logits, start.seen, options.repetition_penalty)[0]
        if wanted is None or given is None or not 0 <= given < len(scores):
            return np.inf
        return abs(float(scores[wanted] - scores[given]))


def _title(options: dict[str, int | float], usual_end: int | None = None) -> str:
    hidden = ["max_new_tokens", "pad_token_id", "num_beams"]
    hidden += ["eos_token_id"] * (options.get("eos_token_id") == usual_end)
    settings = ", ".join(f"{name}={value}" for name, value in options.items() if name not in hidden)
    name = "beam search" if "num_beams" in options else "greedy search"
    return f"{name} with {settings}" if settings else name


def _sentence(search: Search, parting: Parting) -> str:
    def does(token: int | None) -> str:
        return "has stopped" if token is None else f"gives token {token}"

    sentence = (
        f"In {_title(search.options)}, sample {parting.sample} parts at step {parting.step}: the "
        f"reference {does(parting.reference_token)}, and the port {does(parting.port_token)}."
    )
    figures = f"{parting.margin:.1e}, and rounding moves it by up to {parting.noise:.1e}"
    if parting.near_tie:
        return f"{sentence} That is a near tie, and no fault: the margin is {figures}."
    if np.isfinite(parting.margin):
        sentence += f" That is no near tie: the margin is {figures}."
    if search.decoder == "port":
        sentence += " The logits agree, so look in the port's generate."
    return sentence

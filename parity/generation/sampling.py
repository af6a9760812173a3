"""From logits to the distribution of the next token, with transformers' meaning of each option."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from parity.errors import UsageError, suggest
from parity.records import Array

_RANGES: dict[str, tuple[Any, float, float, str]] = {
    "max_new_tokens": (Integral, 1, math.inf, "a whole number from 1"),
    "num_beams": (Integral, 1, math.inf, "a whole number from 1"),
    "top_k": (Integral, 0, math.inf, "a whole number, or 0 for no limit"),
    "temperature": (Real, 1e-30, 1e30, "above 0; for greedy search leave out do_sample"),
    "top_p": (Real, 0, 1, "from 0 to 1"),
    "repetition_penalty": (Real, 1e-30, 1e30, "above 0"),
    "length_penalty": (Real, -1e3, 1e3, "a number such as 1.0"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int = 20
    num_beams: int = 1
    length_penalty: float = 1.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    seed: int | None = None
    foreign: Mapping[str, int] = field(default_factory=dict)
    """Options of a model's own ``generate`` that parity's decoding does not have."""

    def __post_init__(self) -> None:
        for name, (kind, least, most, wanted) in _RANGES.items():
            given = getattr(self, name)
            if not (isinstance(given, kind) and least <= given <= most):
                raise UsageError(f"{name} must be {wanted}. It is {given!r}.")
        for name in ("eos_token_id", "pad_token_id", "seed"):
            numbers = np.ravel(0 if (given := getattr(self, name)) is None else given)
            if numbers.dtype.kind not in "iu" or numbers.min() < 0:
                raise UsageError(f"{name} must be a whole number from 0. It is {given!r}.")
        if self.do_sample and self.num_beams > 1:
            raise UsageError("Beam search does not sample. Leave out do_sample or num_beams.")

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        """None stands for an option's default."""
        known = [option.name for option in fields(cls) if option.name != "foreign"]
        for name in given.keys() - known:
            raise UsageError(
                f"There is no option {name!r}.{suggest(name, known)} There are: {', '.join(known)}."
            )
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def ends(self) -> list[int]:
        return [] if self.eos_token_id is None else np.ravel(self.eos_token_id).tolist()

    @property
    def filler(self) -> int:
        """What follows the end of a sample."""
        return next(iter(self.ends), 0) if self.pad_token_id is None else self.pad_token_id

    def chosen(self) -> dict[str, int | float]:
        """The numbers that are not at their defaults."""
        given = ((option, getattr(self, option.name)) for option in fields(self))
        changed = {o.name: v for o, v in given if v != o.default and type(v) in (int, float)}
        return {**changed, **self.foreign}


def log_softmax(scores: Array) -> Array:
    shifted: Array = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))  # type: ignore[no-any-return]


def penalised(scores: Array, tokens: Array, penalty: float) -> Array:
    """Lower the score of each token that its row of ``tokens`` holds, however often. -1 is none."""
    if penalty == 1:
        return scores
    scores = scores.copy()
    rows, places = np.nonzero((tokens >= 0) & (tokens < scores.shape[-1]))
    seen = scores[rows, tokens[rows, places]]
    scores[rows, tokens[rows, places]] = np.where(seen < 0, seen * penalty, seen / penalty)
    return scores


def distribution(logits: Array, tokens: Array, options: Options) -> Array:
    """The penalty comes first, then the temperature, ``top_k`` and ``top_p``."""
    scores = penalised(logits.astype(np.float64), tokens, options.repetition_penalty)
    scores = scores / options.temperature
    if 0 < options.top_k < scores.shape[-1]:
        least = np.partition(scores, -options.top_k, -1)[:, -options.top_k, None]
        scores = np.where(scores < least, -np.inf, scores)
    probabilities: Array = np.exp(log_softmax(scores))
    if options.top_p < 1:
        order = np.argsort(-probabilities, -1, kind="stable")
        ranked = np.take_along_axis(probabilities, order, -1)
        # The token that reaches top_p is the last to stay, and the best one always does.
        ranked[:, 1:][ranked.cumsum(-1)[:, :-1] >= options.top_p] = 0
        np.put_along_axis(probabilities, order, ranked / ranked.sum(-1, keepdims=True), -1)
    return probabilities

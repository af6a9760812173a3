"""Each sampling option must give the reference's distribution of the next token.

Where ``generate`` shows its scores, they are compared. Otherwise each token's share of many draws
is tested against its probability. Two random samples are never held to be equal.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity import trees
from parity.errors import ModelError
from parity.frameworks.adapter import Adapter, Arguments, Replay
from parity.generation.generators import Builtin, Own
from parity.generation.logits import Report
from parity.generation.prompts import Prompt
from parity.generation.sampling import Options, distribution, penalised
from parity.records import Array, Node
from parity.result import Distribution, Problem

_DRAWS, _FEWEST_DRAWS = 2048, 512
_CALLS = 32
"""With small batches, drawing stops after this many calls, once there are the fewest draws."""
_MOST_LOGITS = 1 << 22
"""How many logits one call of ``generate`` is made to sample from."""
_FURTHEST = 0.05
"""In half precision: the most probability that rounding inside a sampler may move."""
_SURPRISE = 25.0
"""A right sampler exceeds it for one token with a chance below e to the minus this (Chernoff)."""


def check_distributions(
    reference: Builtin, port: Builtin, prompt: Prompt, report: Report, is_half: bool = False
) -> list[Distribution]:
    """``prompt`` is one row without padding.

    In half precision the logits' rounding, which has been judged, moves much probability at a low
    temperature. So the port may instead sample as it should from its own logits.
    """
    oracle, builtin = Builtin(reference.stepper), Builtin(port.stepper)
    logits = (builtin if is_half else oracle).logits(prompt).astype(np.float64)
    found = []
    for options in _trials(logits, prompt.tokens):
        ours = port if port.takes(options) else builtin
        if ours.refuses(prompt, options):
            ours = builtin
            report.notes.append(f"The port's generate refuses to sample with {_named(options)}.")
        theirs = reference if reference.takes(options) else oracle
        due, ours_exact = theirs.distribution(prompt, options), ours.distribution(prompt, options)
        if due is None:
            due = distribution(logits, prompt.tokens, options)[0]
        dues = [distribution(logits, prompt.tokens, options)[0]] * is_half + [due]
        if ours_exact is not None:
            limit = report.noise * options.repetition_penalty / options.temperature + 1e-6
            limit = min(limit, _FURTHEST) if is_half else limit
            found.append(_best(_read(options, ours, one, ours_exact, limit) for one in dues))
        else:
            counts = _drawn(ours, prompt, options, len(due))
            found.append(_best(_tested(options, counts, one) for one in dues))
            if not found[-1].passed and theirs.distribution(prompt, options) is None:
                # The reference's own sampler may not mean by these options what transformers does.
                found[-1] = _tested(options, counts, due, _drawn(theirs, prompt, options, len(due)))
    report.problems += [Problem("distribution", _sentence(d)) for d in found if not d.passed]
    return found


def _best(found: Iterable[Distribution]) -> Distribution:
    return max(found, key=lambda one: one.passed)


def _trials(logits: Array, tokens: Array) -> Iterator[Options]:
    """Options under which a usual mistake moves much of the probability, and rounding none."""
    base = Options(do_sample=True, max_new_tokens=1)

    def shares(options: Options) -> Array:
        return np.sort(distribution(logits, tokens, options)[0])[::-1]

    def temperature(best: float) -> float:
        """One that leaves the best token about that share."""
        choices = [t for t in np.geomspace(0.02, 8, 27).round(2).tolist() if abs(t - 1) > 0.25]
        return min(choices, key=lambda t: abs(shares(replace(base, temperature=t))[0] - best))  # type: ignore[no-any-return]

    def clear_cut(options: Options, least: int) -> int:
        """How many tokens to keep so that the next is no near tie."""
        scores = np.sort(penalised(logits, tokens, options.repetition_penalty)[0])[::-1]
        gaps = -np.diff(scores[least - 1 : least + 2])
        return least + int(gaps.argmax()) if gaps.size else 1

    def top_k(options: Options, least: int = 2) -> Options:
        return replace(options, top_k=clear_cut(options, least))

    def top_p(options: Options) -> Options:
        kept = clear_cut(options, 2)
        totals = np.cumsum([0, *shares(options)[:kept]])
        is_clear = totals[-1] - totals[-2] > 1e-4 * totals[-1]  # or one token has it all
        return replace(options, top_p=float(f"{totals[-2:].mean():.5g}") if is_clear else 0.5)

    cold = replace(base, temperature=temperature(0.5))
    hot = replace(base, temperature=max(temperature(0.05), 2.0))
    yield from (cold, top_k(base), top_p(base), replace(base, repetition_penalty=20.0))
    # Together, they show the order in which they are applied.
    yield from (top_k(hot), top_p(cold), top_p(hot))
    yield top_p(top_k(replace(hot, repetition_penalty=1.3), 6))


def _read(options: Options, port: Builtin, due: Array, found: Array, limit: float) -> Distribution:
    gaps = np.abs(found - due)
    token, distance = int(gaps.argmax()), float(gaps.sum() / 2)
    shares = float(due[token]), float(found[token])
    return Distribution(
        _named(options), port.decoder, distance, 0, token, *shares, distance <= limit
    )


def _tested(
    options: Options, counts: Array, due: Array, theirs: Array | None = None
) -> Distribution:
    """The draws against the probabilities or, if given, against the reference's draws."""
    draws = int(counts.sum())
    found = counts / draws
    if theirs is None:
        surprise = draws * _divergence(found, due)
        # Many unlikely tokens may each be drawn a little too often.
        rare = due < 1 / (50 * draws)
        surprise[rare] = np.maximum(
            surprise[rare],
            (counts[rare] > 0) * draws * _divergence(found[rare].sum(), due[rare].sum()),
        )
    else:
        due, both = theirs / theirs.sum(), (counts + theirs) / (draws + theirs.sum())
        surprise = draws * _divergence(found, both) + theirs.sum() * _divergence(due, both)
    token = int(surprise.argmax())
    distance, shares = (
        float(np.abs(found - due).sum() / 2),
        (float(due[token]), float(found[token])),
    )
    passed = bool(surprise[token] <= _SURPRISE + np.log(len(due)))
    return Distribution(_named(options), "port", distance, draws, token, *shares, passed)


def _divergence(found: Array, due: Array) -> Array:
    """Kullback and Leibler's, between two coins."""
    found, due = (np.clip(share, 1e-15, 1 - 1e-15) for share in (found, due))
    return found * np.log(found / due) + (1 - found) * np.log((1 - found) / (1 - due))  # type: ignore[no-any-return]


def _drawn(side: Builtin, prompt: Prompt, options: Options, vocabulary: int) -> Array:
    """How often each token was drawn, in batches as large as the model takes."""
    assert isinstance(side, Own)
    rows = int(np.clip(_MOST_LOGITS // (vocabulary * prompt.length), 1, _DRAWS // 8))
    sizes = sorted({min(rows, n) for n in (rows, 16, len(side.stepper.form.prompt.tokens), 1)})[
        ::-1
    ]
    batches: list[list[int]] = []
    memory = _Memory(side.stepper.model)
    while len(batches) * sizes[0] < np.clip(_CALLS * sizes[0], _FEWEST_DRAWS, _DRAWS):
        try:
            many, seeded = prompt.rows([0] * sizes[0]), replace(options, seed=len(batches))
            batches.append([row[0] for row in side.batch(many, seeded, memory) if row])
        except ModelError:
            if batches or len(sizes) == 1:
                raise
            sizes, memory = sizes[1:], _Memory(side.stepper.model)
    # A sampler that seeds itself alike in every call has made one batch of draws, not many.
    is_one = sizes[0] >= _DRAWS // 8 and all(batch == batches[0] for batch in batches)
    drawn = batches[0] if is_one else np.concatenate(batches)
    return np.bincount(np.clip(drawn, 0, vocabulary - 1), minlength=vocabulary)


class _Memory:
    """Runs the model once, and answers each later call on the same prompt with that result."""

    def __init__(self, model: Adapter) -> None:
        self._model = model
        self._results: dict[bytes, Any] = {}
        self._key = b""

    def enter(self, node: Node, arguments: Arguments) -> Arguments | Replay:
        model = self._model
        if node is not model.root:
            return arguments
        tensors = trees.leaves(arguments, model.tensor_type)
        self._key = b"".join(model.to_numpy(tensor).tobytes() for _, tensor in tensors)
        return (
            Replay(self._copy(self._results[self._key]))
            if self._key in self._results
            else arguments
        )

    def leave(self, node: Node, result: Any) -> Any:
        if node is self._model.root:
            self._results[self._key] = self._copy(result)
        return result

    def abandon(self) -> None:
        """Nothing is open but the top call."""

    def _copy(self, result: Any) -> Any:
        """A sampler may write into the logits."""
        model = self._model

        def copy(slot: trees.Slot, leaf: Any) -> Any:
            is_top = isinstance(leaf, model.tensor_type) and len(slot) < 2
            return model.from_numpy(model.to_numpy(leaf), model.dtype_of(leaf)) if is_top else leaf

        return trees.rebuild(result, copy)


def _named(options: Options) -> dict[str, int | float]:
    return {name: value for name, value in options.chosen().items() if name != "max_new_tokens"}


def _sentence(found: Distribution) -> str:
    options = ", ".join(f"{name}={value}" for name, value in found.options.items())
    ours = f"{found.port_probability:.3g}" + (f" of {found.draws} draws" if found.draws else "")
    sentence = (
        f"With {options}, the port samples from another distribution: token {found.token} has "
        f"probability {found.reference_probability:.3g} in the reference, and {ours} in the port."
    )
    return sentence + " The logits agree, so look in the port's generate." * (
        found.decoder == "port"
    )

"""Call one instance on several inputs, to find what it keeps from one call and misuses in the next.

A wrong result is put down to state only if the port is right on the same input without that state.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from parity.errors import ModelError, ParityError
from parity.frameworks import mindspore_side
from parity.frameworks.adapter import Adapter
from parity.frameworks.attributes import Snapshot
from parity.fuzzing.refusals import is_refusal
from parity.fuzzing.screening import Outputs, outputs_of
from parity.fuzzing.space import BATCH, INPUT, PADDING, SEED, Space, Values, key_of
from parity.fuzzing.stores import stores_of
from parity.fuzzing.trials import Outcome, Trial, Trials
from parity.wording import some

REUSE = "reuse"

_MOST_STORES = 8
_FIX = "Fix: Compute it in every call, or again whenever anything that it depends on has changed."


@dataclass(frozen=True)
class _Call:
    words: str
    inputs: Values
    given: Outputs | ModelError
    kept: list[str]
    """The instance's attributes and buffers that earlier calls have changed."""


def reused(trials: Trials, values: Values) -> Outcome:
    """It breaks if state is shown to spoil a call. Other faults are for other cases to show."""
    with mindspore_side.fresh_state("pynative"), np.errstate(all="ignore"):
        trial = Trial(trials, values)
        try:
            trial.build_reference()
            trial.build_port()
        except Exception:  # judging the case says why
            return Outcome("agrees")
        with suppress(ParityError):
            trial.load(False)
        calls, wrong = _called(trial)
        for call in wrong:
            if told := _blamed(trial, call):
                return Outcome("breaks", error=math.inf, broken={REUSE: told})
    return Outcome("agrees", checked=[REUSE] * (calls > 1 and not wrong))


def _called(trial: Trial) -> tuple[int, list[_Call]]:
    """How many calls were made, and those that went wrong. Both models keep their buffers."""
    ours, calls, wrong = trial.ours, 0, []
    with trial.theirs.held(), ours.held(), ours.uncompiled():
        fresh, buffers = Snapshot(ours), _buffers(ours)
        for words, inputs in _turns(trial):
            try:
                expected = trial.expect(inputs)
            except Exception:  # the reference does not take them
                continue
            kept = [f"{node.path}.{name}".lstrip(".") for node, name in fresh.changes()]
            kept += [name for name, held in _buffers(ours).items() if held != buffers[name]]
            given = _given(trial)
            calls += 1
            if _error(trial, expected, given) > trial.trials.doubt and not (
                isinstance(given, ModelError) and is_refusal(given, {})
            ):
                wrong.append(_Call(words, inputs, given, kept))
    return calls, wrong


def _turns(trial: Trial) -> Iterator[tuple[str, Values]]:
    space, values = trial.subject.space, trial.values
    yield "its first input", values
    yield "a second input of the same shape", _same_shape(trial)
    sizes = [
        axis.name
        for axis in space.varying
        if axis.is_size and (axis.name.startswith(INPUT) or axis.sense == "image_size")
    ]
    lengths = [name for name in sizes if name != BATCH]
    others = {
        "a later batch of another size": _resized(space, values, {BATCH} & {*sizes}, 0),
        "a later, larger input": _resized(space, values, lengths, 1),
        "a later, smaller input": _resized(space, values, lengths, -1),
    }
    for turn, (words, changes) in enumerate(others.items()):
        if changes:
            spelt = " ".join(f"{name}={key_of(value)}" for name, value in changes.items())
            yield f"{words} ({spelt})", values | changes | {SEED: values[SEED] + 10 + turn}


def _same_shape(trial: Trial) -> Values:
    """Other numbers, and padding in other places."""
    subject, values = trial.subject, trial.values
    first = trial.hidden
    if values.get(PADDING) == "none":
        values = values | {PADDING: subject.space.axes[PADDING].options[:2][-1]}
    for step in range(1, 10):
        other = values | {SEED: values[SEED] + step}
        hidden = subject.feed(trial.config, trial.theirs, other)[1]
        if not first or any((hidden[role] != first[role]).any() for role in first):
            break
    return other


def _resized(space: Space, values: Values, names: list[str] | set[str], way: int) -> Values:
    """The greatest sizes (1), the middle ones of the smaller (-1), or the nearest others (0)."""
    changes: Values = {}
    for name in names:
        if type(size := values[name]) is int:
            fitting = [n for n in space.fitting(name, values) if type(n) is int]
            below, above = [n for n in fitting if n < size], [n for n in fitting if n > size]
            chosen = {1: above[-1:], -1: below[len(below) // 2 :], 0: above or below[-1:]}[way]
            changes |= {name: chosen[0]} if chosen else {}
    return changes


def _blamed(used: Trial, call: _Call) -> str:
    """Each side is built anew, since a reference may have state too, as dynamic rotary has."""

    def anew() -> float:
        """The used instance's error, if a new one does far better. Otherwise 0."""
        trial = Trial(used.trials, used.values)
        try:
            trial.build_reference()
            expected = trial.expect(call.inputs)
            trial.build_port()
            trial.load(False)
        except Exception:  # as when a store that is emptied was a constant
            return 0.0
        with trial.ours.uncompiled():
            new, old = (_error(trial, expected, given) for given in (_given(trial), call.given))
        return old if old > used.trials.doubt and new < old / 10 and new < 0.1 else 0.0

    def told(error: float, rest: str) -> str:
        what = f"is off by {error:.1e}" if math.isfinite(error) else "gives other shapes, or NaN"
        if isinstance(call.given, ModelError):
            what = "raises"
            rest += "".join(f"\n  {line}" for line in str(call.given).splitlines()[:1])
        return f"On {call.words}, the port {what}. {rest}\n{_FIX}"

    if call.inputs is not used.values and (error := anew()):
        kept = f" What earlier calls changed in this one: {some(call.kept)}." * bool(call.kept)
        return told(error, f"A new instance is right on it.{kept}")
    stores = stores_of(used.ours)[:_MOST_STORES]
    for chosen in [[store] for store in stores] + [stores] * (len(stores) > 1):
        with ExitStack() as undo:
            for store in chosen:
                undo.enter_context(store.emptied())
            if (error := anew()) and all(store.is_filled(used.ours) for store in chosen):
                names = ", ".join(map(str, chosen))
                return told(error, f"It is right without what earlier calls left in {names}.")
    return ""


def _given(trial: Trial) -> Outputs | ModelError:
    try:
        return outputs_of(trial.ours, trial.feed)
    except ModelError as error:
        return error


def _error(trial: Trial, expected: Outputs, given: Outputs | ModelError) -> float:
    return math.inf if isinstance(given, ModelError) else trial.error(expected, given)[0]


def _buffers(port: Adapter) -> dict[str, bytes]:
    fixed = (entry for entry in port.entries if not entry.trainable)
    return {entry.name: port.to_numpy(port.entries[entry]).tobytes() for entry in fixed}

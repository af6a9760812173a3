"""Run one case: a cheap look at the final outputs, and `compare` only where that is in doubt."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np

from parity import trees
from parity.capture.masks import Padding
from parity.comparison import compare
from parity.errors import ModelError, ParityError, origin, summarise
from parity.frameworks import mindspore_side, torch_side
from parity.frameworks.adapter import Adapter
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.frameworks.torch_side import TorchAdapter
from parity.fuzzing.invariants import INVARIANTS, disturbances, movement
from parity.fuzzing.refusals import is_refusal
from parity.fuzzing.screening import Outputs, final_error, options_for, outputs_of
from parity.fuzzing.space import INPUT, SEED, Values, key_of
from parity.fuzzing.subject import Subject, with_arrays
from parity.fuzzing.weights import Mappings
from parity.harness.cases import Settings
from parity.harness.loading import load_declared
from parity.loading import Transfer
from parity.migration.mapping import WeightMapping
from parity.records import Array
from parity.result import OWN_LIMIT, Result

GROSS = 1e-3
"""No rounding of float32 comes to this in a case as small as these."""

Status = Literal["agrees", "rejected", "refused", "differs", "breaks", "raises", "unloadable"]

_REDRAWS = 3
_HEAD_SENSES = ("num_attention_heads", "num_key_value_heads", "stage_heads")


@dataclass
class Outcome:
    """``rejected`` by the reference or ``refused`` by the port; ``breaks`` an invariant."""

    status: Status
    reason: str = ""
    error: float = 0.0
    """At the final outputs."""
    result: Result | None = None
    broken: dict[str, str] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    """The invariants that held."""
    prints: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    """For each side, checksums of its weights' shapes and, if it ran, of its outputs."""

    @property
    def discarded(self) -> bool:
        return self.status in ("rejected", "refused")

    @property
    def failed(self) -> bool:
        return not self.discarded and self.status != "agrees"


class Trials:
    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.subject, self.settings, self.mappings = subject, settings, Mappings()
        self.doubt = OWN_LIMIT
        """Up to this error at the final outputs, a case passes without `compare`."""

    def judge(self, values: Values, invariants: Collection[str] = ()) -> Outcome:
        """A slight failure counts only if other numbers show it too, as they do not rounding."""
        outcome = self.screen(values, invariants)
        if outcome.status == "differs":
            outcome = self.examine(values, invariants)
        if outcome.status in ("differs", "breaks") and outcome.error < max(GROSS, 10 * self.doubt):
            for turn in range(1, _REDRAWS + 1):
                other = values | {SEED: values[SEED] + turn}
                again = self.screen(other, invariants)
                if not (again.failed and (again.broken or self.examine(other).failed)):
                    return replace(outcome, status="agrees", reason="rounding", broken={})
        return outcome

    def screen(self, values: Values, invariants: Collection[str] = ()) -> Outcome:
        return self._run(values, invariants, False, False)

    def takes(self, values: Values, like: Outcome) -> bool:
        """Whether the side that declined another case takes this one."""
        if like.status == "refused":
            return not self.screen(values).discarded
        with suppress(Exception), np.errstate(all="ignore"):
            trial = Trial(self, values)
            trial.build_reference()
            trial.expect(values)
            return True
        return False

    def examine(self, values: Values, invariants: Collection[str] = ()) -> Outcome:
        """The verdict of `compare`. Before it fails a case, the mapping is found afresh."""
        outcome = self._run(values, invariants, True, False)
        if outcome.failed and self.subject.declared.weights is not None:
            afresh = self._run(values, invariants, False, True)
            if afresh.status == "agrees" and outcome.error > self.doubt:
                return afresh
            if afresh.status == "differs" and afresh.error < outcome.error / 100:
                return self._run(values, invariants, True, True)
        return outcome

    def _run(
        self, values: Values, invariants: Collection[str], whole: bool, afresh: bool
    ) -> Outcome:
        with mindspore_side.fresh_state("pynative"), np.errstate(all="ignore"):
            trial = Trial(self, values)
            outcome = trial.run(invariants, whole, afresh)
        outcome.prints = trial.prints
        if outcome.status == "agrees" and trial.found:
            self.mappings.learn(trial.found, trial.heads)
        return outcome


class Trial:
    """The two models of one case."""

    theirs: TorchAdapter
    ours: MindSporeAdapter

    def __init__(self, trials: Trials, values: Values) -> None:
        self.trials, self.values, self.subject = trials, values, trials.subject
        self.declared = self.subject.declared
        space = self.subject.space
        self.heads = key_of([values[n] for sense in _HEAD_SENSES for n in space.meaning(sense)])
        self.found: WeightMapping | None = None
        self.hidden: dict[str, Array] = {}
        self.prints: dict[str, tuple[int, int | None]] = {}

    def run(self, invariants: Collection[str], whole: bool, afresh: bool) -> Outcome:
        subject, values = self.subject, self.values
        try:
            self.build_reference()
            expected = self.expect(values)
        except Exception as error:
            return Outcome("rejected", _spelt(error))
        # Only now: on a card, one index out of range would fail every later case of the process.
        if (device := self.trials.settings.reference_device).kind != "cpu":
            self.theirs = TorchAdapter(self.theirs.model.to(torch_side.find_device(device)))
            expected = outputs_of(self.theirs, self.feed)
        self._note(self.theirs, expected)
        try:
            self.build_port()
            try:
                self.load(afresh)
            except ModelError:
                raise
            except ParityError as error:
                return Outcome("unloadable", str(error), math.inf)
            with self.ours.uncompiled():
                return self._judged(expected, invariants, whole)
        except Exception as error:
            declared = subject.space.declared
            changed = {n: v for n, v in values.items() if v != declared[n] and INPUT not in n}
            if is_refusal(error, changed):
                return Outcome("refused", _spelt(error))
            place = origin(error)
            crash = f"Building the port raised {summarise(error)}\n{place}".strip()
            if not isinstance(error, ModelError) and hasattr(self, "ours"):
                raise
            return Outcome("raises", str(error) if hasattr(self, "ours") else crash, math.inf)

    def build_reference(self) -> None:
        self.config = self.subject.config(self.values)
        self.theirs = self.subject.reference(copy.deepcopy(self.config), self.values[SEED])

    def build_port(self) -> None:
        self.ours = self.subject.port(self.config)
        self._note(self.ours)

    def expect(self, values: Values) -> Outputs:
        """The reference's outputs on the inputs of these values, which become the trial's."""
        is_alike = all(values[n] == self.values[n] for n in values if not n.startswith(INPUT))
        config = self.config if is_alike else self.subject.config(values)
        self.feed, self.hidden = self.subject.feed(config, self.theirs, values)
        channels = {length for weight in self.theirs.tensors for length in weight.shape}
        self.padding = Padding(self.feed.named_arrays(self.theirs), channels)
        expected = outputs_of(self.theirs, self.feed)
        if any(np.isnan(a[self._visible(a)]).any() for a in expected.arrays.values()):
            raise FloatingPointError("The reference gives NaN.")
        return expected

    def error(
        self, expected: Outputs, given: Outputs
    ) -> tuple[float, dict[trees.Slot, trees.Slot]]:
        excused = self.declared.excuse.outputs if self.declared.excuse else ()
        return final_error(
            expected, given, self.padding, lambda name: any(fnmatchcase(name, e) for e in excused)
        )

    def _judged(self, expected: Outputs, invariants: Collection[str], whole: bool) -> Outcome:
        given = outputs_of(self.ours, self.feed)
        self._note(self.ours, given)
        error, pairs = self.error(expected, given)
        outcome = Outcome("differs" if error > self.trials.doubt else "agrees")
        outcome.error = error
        if whole:
            outcome.result = self._compare()
            outcome.status = "differs" if _is_fault(outcome.result) else "agrees"
        if invariants and math.isfinite(error):
            self._check(invariants, expected, given, pairs, outcome)
        return outcome

    def load(self, afresh: bool) -> None:
        declared, models = self.declared, (self.theirs.model, self.ours.model)
        if declared.weights is None:
            return
        if callable(declared.weights) and not afresh:
            with suppress(Exception):  # it may have been written for the declared sizes alone
                load_declared(declared, *models, ())
                return
        if not afresh and self.trials.mappings.load(self.theirs, self.ours, self.heads):
            return
        # On one token, nothing tells a query from a key.
        telling = self.subject.telling(self.values)
        feed: Any = self.subject.feed(self.config, self.theirs, telling)[0]
        rules = None if afresh or callable(declared.weights) else declared.weights
        try:
            transfer = Transfer(*models, feed, rules, keep_names=True)
        except ParityError:
            if not rules:
                raise
            transfer = Transfer(*models, feed, None, keep_names=True)
        transfer.load()
        self.found = transfer.mapping

    def _compare(self) -> Result:
        options = options_for(self.declared, self.trials.settings.limits, self.theirs, self.ours)
        return compare(self.theirs.model, self.ours.model, self.feed, **options)

    def _check(
        self,
        invariants: Collection[str],
        expected: Outputs,
        given: Outputs,
        pairs: dict[trees.Slot, trees.Slot],
        outcome: Outcome,
    ) -> None:
        """The reference runs again only if the port has moved."""
        arrays, limit = self.feed.named_arrays(self.theirs), self.trials.doubt
        for change in disturbances(self.subject.layout, arrays, self.hidden, self.values):
            if change.invariant not in invariants:
                continue
            feed, again = with_arrays(self.feed, change.arrays), None
            try:
                after = outputs_of(self.ours, feed)
            except ModelError:
                continue  # whether such inputs are valid is for a case of their own to show
            holds = False
            for theirs, ours in pairs.items():
                before = given.arrays[ours]
                if (kept := change.kept(before.shape)) is None or not kept.any():
                    continue
                kept &= self._visible(before)
                if (moved := movement(before, after.arrays[ours], kept)) <= limit:
                    holds = True
                    continue
                again = again or outputs_of(self.theirs, feed)
                if movement(expected.arrays[theirs], again.arrays[theirs], kept) <= OWN_LIMIT / 10:
                    outcome.broken[change.invariant] = (
                        f"{INVARIANTS[change.invariant]} of the port's output "
                        f"{trees.spell(theirs) or '0'!r} by {moved:.1e}, and not the reference's."
                    )
                    outcome.error = max(outcome.error, moved)
            outcome.checked += [change.invariant] * (
                holds and change.invariant not in outcome.broken
            )
        if outcome.broken and outcome.status == "agrees":
            outcome.status = "breaks"

    def _visible(self, array: Array) -> Array:
        hidden = self.padding.hidden(array.shape, array.dtype.kind == "f")
        return np.broadcast_to(True if hidden is None else ~hidden, array.shape)

    def _note(self, model: Adapter, outputs: Outputs | None = None) -> None:
        shapes = hash(tuple(entry.shape for entry in model.entries))
        arrays = outputs.arrays.values() if outputs else ()
        numbers = hash(tuple(zlib.crc32(array.tobytes()) for array in arrays))
        self.prints[model.side] = (shapes, numbers if outputs else None)


def _is_fault(result: Result) -> bool:
    """A config may give the reference a weight that it never uses. The port needs none for it."""
    only_weights = all(problem.kind == "weight" for problem in result.problems)
    return bool(result.culprits) or not only_weights or not all(o.passed for o in result.outputs)


def _spelt(error: BaseException) -> str:
    return summarise(error.__cause__ or error)[:200]

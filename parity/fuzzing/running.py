"""`fuzz`: the pinned cases, then each field by itself, then drawn cases."""

from __future__ import annotations

import gc
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import cycle
from os import PathLike
from pathlib import Path
from typing import Any

from parity.configs.reading import is_config, quietly
from parity.errors import UsageError
from parity.frameworks import mindspore_side, torch_side
from parity.fuzzing.counterexamples import as_found, investigate
from parity.fuzzing.drawing import drawn
from parity.fuzzing.explaining import Explanation, ignores
from parity.fuzzing.invariants import INVARIANTS
from parity.fuzzing.pins import Pin, folder_of, pins_in
from parity.fuzzing.records import FuzzResult
from parity.fuzzing.space import INPUT, Axis, Values, key_of
from parity.fuzzing.subject import Subject
from parity.fuzzing.sweeping import groups, telling
from parity.fuzzing.trials import Outcome, Trials
from parity.harness.cases import Settings
from parity.harness.port import Port
from parity.options import FUZZ_CASES, check_profile
from parity.result import OWN_LIMIT

_MOST_SHRUNK = 3
_FEWEST = 10
"""So many draws are made before a run is given up for discarding most."""


def fuzz(
    port: Port,
    profile: str = "quick",
    *,
    cases: int | None = None,
    seed: int | None = None,
    pins: str | PathLike[str] | None = None,
    spec: str | None = None,
    settings: Settings | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> FuzzResult:
    """Compare a declared port with its reference on many configs and inputs.

    Args:
        profile: ``"quick"``, ``"nightly"``, or ``"off"`` for the pinned cases alone.
        cases: How many to draw, in place of the profile's number.
        seed: By default 0, and in the nightly profile a new one each time.
        pins: The folder of pinned cases, in place of the declared one.
        spec: How replay commands name the port, such as ``my_port.py:PORT``.
    """
    if not isinstance(port, Port):
        raise UsageError(f"fuzz takes a parity.Port, not a {type(port).__name__}. Declare one.")
    profile = check_profile(profile)
    if cases is not None and (type(cases) is not int or cases < 1):
        raise UsageError(f"The number of cases must be 1 or more, not {cases!r}.")
    if seed is None:
        seed = secrets.randbelow(10**6) if profile == "nightly" else 0
    pinned = pins_in(Path(pins) if pins else folder_of(port, Path.cwd()), port.name)
    with _session(port, seed, spec, settings, progress) as run:
        run.pinned(pinned)
        if profile != "off" and run.declared():
            run.sweep()
            run.search(cases or FUZZ_CASES[profile])
    return run.result


def replay(port: Port, case: Pin, spec: str | None, settings: Settings | None) -> FuzzResult:
    with _session(port, 0, spec, settings, lambda step: None) as run:
        run.pinned([case], "on this case")
    return replace(run.result, pinned=0)


@contextmanager
def _session(
    port: Port,
    seed: int,
    spec: str | None,
    settings: Settings | None,
    progress: Callable[[str], None],
) -> Iterator[_Run]:
    started = time.perf_counter()
    settings = settings or Settings.parse("cpu", "cpu", ())
    with ExitStack() as undo:
        undo.enter_context(torch_side.one_thread())
        undo.enter_context(quietly() if is_config(port.config) else nullcontext())
        if not gc.get_freeze_count():  # or the cases' garbage sets off collections of everything
            gc.freeze()
            undo.callback(gc.unfreeze)
        with mindspore_side.fresh_state("pynative"):
            trials = Trials(Subject(port, seed), settings)
        run = _Run(trials, FuzzResult(port.name, seed), spec or port.name, progress)
        yield run
    run.result.seconds = time.perf_counter() - started


class _Run:
    def __init__(
        self, trials: Trials, result: FuzzResult, spec: str, progress: Callable[[str], None]
    ) -> None:
        self.trials, self.result, self.spec, self.progress = trials, result, spec, progress
        self.space = trials.subject.space
        self._explained: list[Explanation] = []
        self._usual: Outcome | None = None

    def pinned(self, pins: Sequence[Pin], origin: str = "") -> None:
        for pin in pins:
            values = self.trials.subject.whole(pin.values, pin.source)
            outcome = self._judge(values, INVARIANTS)
            self.result.pinned += not outcome.discarded
            if outcome.failed:
                where = origin or f"on the pinned case {pin.source}"
                found = as_found(self.trials, values, outcome, self.spec, where)
                self.result.counterexamples.append(found)
            elif outcome.discarded:
                side = "reference" if outcome.status == "rejected" else "port"
                self.result.problems.append(
                    f"The {side} does not take the case of {pin.source}, so it tests nothing. "
                    f"Correct or remove it. {outcome.reason}"
                )

    def declared(self) -> bool:
        """Whether the declared config passes. A port with more rounding sets the screen by it."""
        values = self.space.declared
        self._usual = outcome = self._judge(values, INVARIANTS)
        if outcome.discarded:
            self.result.problems.append(
                "Nothing was drawn, because the declared config does not run on inputs of the "
                f"declared shapes with other numbers. {outcome.reason} Declare fuzz=False if its "
                "inputs cannot be drawn."
            )
        elif outcome.failed:
            found = as_found(self.trials, values, outcome, self.spec, "on the declared config")
            self.result.counterexamples.append(found)
        elif outcome.result is not None and outcome.result.environment.dtype != "float32":
            self.trials.doubt = max(OWN_LIMIT, 2 * outcome.error)
        return outcome.status == "agrees"

    def sweep(self) -> None:
        """Every choice and the ends of every size, many at once, and singly where that fails.

        It shows the fields that the port ignores, and what not to draw.
        """
        self.progress("trying each field's values")
        singly: dict[str, list[Any]] = {}
        failures = []
        for changes in groups(self.space):
            values = self.space.changed(self.space.declared, changes)
            outcome = self.trials.judge(values) if values else None
            if outcome and outcome.status == "agrees":
                self.result.cases += 1
                continue
            failures += [(values, outcome)] if outcome and outcome.failed else []
            for name, value in changes.items():
                singly.setdefault(name, []).append(value)
        for name, options in singly.items():
            self._sweep_singly(self.space.axes[name], options)
        for values, outcome in failures[:1] if not self.result.counterexamples else ():
            self.result.cases += 1
            self._report(values, outcome)
        self.result.varied = [axis.name for axis in self.space.varying]

    def _sweep_singly(self, axis: Axis, options: list[Any]) -> None:
        tried, unfit = [], []
        for value in options:
            if not (values := self.space.changed(self.space.declared, {axis.name: value})):
                continue
            tried.append(outcome := self._judge(values, ()))
            if outcome.discarded:
                unfit.append((value, outcome))
            elif outcome.failed:
                self._report(values, outcome, axis, tried)
                break
        self._leave_out(axis, unfit, len(unfit) == len(telling(axis)))

    def search(self, count: int) -> None:
        if not self.space.varying and not self.result.counterexamples:
            self.result.notes.append("Neither the config nor the inputs have anything to vary.")
        if self.result.counterexamples or not self.space.varying:
            return
        self.progress(f"drawing {count} cases")
        judged, lost = 0, Counter[str]()
        turns = cycle(turn for name in INVARIANTS for turn in ((name,), ()))
        for values, invariants in zip(drawn(self.space, self.result.seed), turns, strict=False):
            outcome = self._judge(values, invariants) if values else None
            if outcome and outcome.failed:
                return self._report(values, outcome)
            if outcome is None or outcome.discarded:
                lost[outcome.reason if outcome else "No values fit those that are held."] += 1
            else:
                judged += 1
                if not judged % 200:
                    self.progress(f"{judged} cases agree")
            if judged >= count or lost.total() > max(count, _FEWEST):
                break
        if lost.total() > judged and lost.total() + judged >= _FEWEST:
            self.result.problems.append(
                f"{lost.total()} of {lost.total() + judged} drawn cases were discarded, most often "
                f"for this: {lost.most_common(1)[0][0]} Narrow what is drawn with parity.Fuzz."
            )
        return None

    def _judge(self, values: Values, invariants: Collection[str]) -> Outcome:
        outcome, result = self.trials.judge(values, invariants), self.result
        if outcome.discarded:
            (result.rejected if outcome.status == "rejected" else result.refused)[
                outcome.reason
            ] += 1
        result.cases += not outcome.discarded
        result.invariants.update(outcome.checked)
        return outcome

    def _report(
        self,
        values: Values,
        outcome: Outcome,
        axis: Axis | None = None,
        tried: Sequence[Outcome] = (),
    ) -> None:
        is_ignored = bool(axis and self._usual and ignores([self._usual, *tried]))
        ignored = (axis.name,) if axis and is_ignored and INPUT not in axis.name else ()
        told = {name for found in self.result.counterexamples for name in found.ignored}
        is_known = any(all(c.holds(values) for c in e.conditions) for e in self._explained)
        if is_known and told.issuperset(ignored):
            return
        if axis and len(self._explained) >= _MOST_SHRUNK:
            where = f"when {axis.name} is {key_of(values[axis.name])}"
            found = replace(
                as_found(self.trials, values, outcome, self.spec, where), ignored=ignored
            )
        else:
            self.progress("shrinking a case that fails")
            found, explanation = investigate(
                self.trials, values, outcome, self.spec, self.result.seed
            )
            self._explained.append(explanation)
        if all(found.values != earlier.values for earlier in self.result.counterexamples):
            self.result.counterexamples.append(found)

    def _leave_out(self, axis: Axis, unfit: list[tuple[Any, Outcome]], is_all: bool) -> None:
        """Values that a model declines with all else as declared are not drawn."""
        if not unfit:
            return
        values = [value for value, _ in unfit]
        options = [option for option in axis.options if option not in values]
        if is_all and axis.declared in axis.options:
            options = [axis.declared]
        elif axis.is_size and axis.options[-1] in values and axis.declared in axis.options:
            options = [o for o in options if type(o) is not int or o <= (axis.declared or 0)]
        self.space.axes[axis.name] = replace(axis, options=options or axis.options)
        for value, outcome in unfit:
            if outcome.status == "refused":
                refusal = f"The port refuses {axis.name}={key_of(value)}: {outcome.reason}"
                self.result.notes.append(refusal)

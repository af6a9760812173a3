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

from parity.configs.reading import is_config, quietly
from parity.emulation.emulating import emulating_if
from parity.errors import UsageError
from parity.frameworks import mindspore_side, torch_side
from parity.fuzzing.counterexamples import as_found, investigate
from parity.fuzzing.drawing import drawn
from parity.fuzzing.explaining import Explanation
from parity.fuzzing.invariants import INVARIANTS
from parity.fuzzing.pins import Pin, folder_of, pins_in
from parity.fuzzing.records import FuzzResult
from parity.fuzzing.reusing import reused
from parity.fuzzing.space import Values, key_of
from parity.fuzzing.steering import Steering
from parity.fuzzing.subject import Subject
from parity.fuzzing.sweeping import Fault, Sweep
from parity.fuzzing.trials import Outcome, Trials
from parity.harness.cases import Settings
from parity.harness.port import Port
from parity.options import FUZZ_CASES, check_profile
from parity.report.words import count as counted
from parity.result import OWN_LIMIT

_MOST_SHRUNK = 2
_FEWEST = 10
"""So many draws are made before a run is given up for discarding most."""
_REUSED = 12
"""One in so many drawn cases is also called on further inputs."""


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
        undo.enter_context(emulating_if(settings.emulate))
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
            if not outcome.discarded and self._is_stale(values):
                continue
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
                f"declared shapes with other numbers. {outcome.reason.rstrip('.')}. Declare "
                "fuzz=False if its inputs cannot be drawn."
            )
            return False
        is_half = outcome.result is not None and outcome.result.environment.dtype != "float32"
        if is_half and not outcome.failed:
            self.trials.doubt = max(OWN_LIMIT, 2 * outcome.error)
        if self._is_stale(values):
            return False
        if outcome.failed:
            found = as_found(self.trials, values, outcome, self.spec, "on the declared config")
            self.result.counterexamples.append(found)
        return not outcome.failed

    def sweep(self) -> None:
        self.progress("trying each field's values")
        assert self._usual
        sweep = Sweep(self.trials, self._usual, self._count)
        faults = sorted(sweep.run(), key=lambda fault: fault.is_ignored)
        self.result.notes += sweep.notes
        self.result.varied = [axis.name for axis in self.space.varying]
        for fault in faults:
            # Other faults would get in the way of shrinking and explaining this one.
            others = [f.axis for f in faults if f is not fault and f.is_apart and f.axis]
            before = dict(self.space.axes)
            self.space.axes.update({axis.name: axis.held() for axis in others})
            self._report(fault)
            self.space.axes.update(before)

    def search(self, count: int) -> None:
        if not self.space.varying and not self.result.counterexamples:
            self.result.notes.append("Neither the config nor the inputs have anything to vary.")
        if self.result.counterexamples or not self.space.varying:
            return
        self.progress(f"drawing {count} cases")
        judged, mended, lost = 0, 0, Counter[str]()
        steering, refused = Steering(self.trials, self.result.seed), self.result.refused.copy()
        turns = cycle(turn for name in INVARIANTS for turn in ((name,), ()))
        for values, invariants in zip(drawn(self.space, self.result.seed), turns, strict=False):
            outcome = self._judge(values, invariants) if values else None
            for side in ("rejected", "refused"):
                if outcome and outcome.status == side:
                    if not (near := steering.mended(values, outcome)):
                        break
                    values, outcome = near, self._judge(near, invariants)
                    mended += not outcome.discarded
            if outcome and outcome.failed:
                return self._report(Fault(values, outcome))
            if outcome is None or outcome.discarded:
                lost[outcome.reason if outcome else "No values fit those that are held."] += 1
            else:
                judged += 1
                if not judged % _REUSED and self._is_stale(values):
                    return None
                if not judged % 200:
                    self.progress(f"{judged} cases agree")
            if judged >= count or lost.total() > max(count, _FEWEST):
                break
        for reason, cases in (self.result.refused - refused).most_common(3):
            self.result.notes.append(f"The port refuses {counted(cases, 'drawn case')}: {reason}")
        if mended:
            fields = ", ".join(name for name, _ in steering.blamed.most_common(4))
            self.result.notes.append(
                f"{counted(mended, 'drawn case')} ran only with other values of {fields}."
            )
        if lost.total() > judged and lost.total() + judged >= _FEWEST:
            self.result.problems.append(
                f"{lost.total()} of {lost.total() + judged} drawn cases were discarded, most often "
                f"for this: {lost.most_common(1)[0][0].rstrip('.')}. Narrow what is drawn with "
                "parity.Fuzz: `parity fuzz PORT --list` shows the fields."
            )
        return None

    def _is_stale(self, values: Values) -> bool:
        """Whether state from one call spoils a later one, which is then a counterexample."""
        outcome = reused(self.trials, values)
        self.result.invariants.update(outcome.checked)
        known = self.result.counterexamples
        if outcome.failed and not any(outcome.broken.keys() & found.broken for found in known):
            known.append(as_found(self.trials, values, outcome, self.spec, "after an earlier call"))
        return outcome.failed

    def _judge(self, values: Values, invariants: Collection[str]) -> Outcome:
        return self._count(self.trials.judge(values, invariants))

    def _count(self, outcome: Outcome) -> Outcome:
        result = self.result
        if outcome.discarded:
            reasons = result.rejected if outcome.status == "rejected" else result.refused
            reasons[outcome.reason] += 1
        result.cases += not outcome.discarded
        result.invariants.update(outcome.checked)
        return outcome

    def _report(self, fault: Fault) -> None:
        """Shrinking takes some seconds, so of many faults the later ones are only named."""
        values, outcome, axis = fault.values, fault.outcome, fault.axis
        known = self.result.counterexamples
        is_explained = any(
            e.conditions and all(c.holds(values) for c in e.conditions) for e in self._explained
        )
        is_told = axis and any(axis.name in found.ignored for found in known)
        if is_told or (is_explained and not fault.is_ignored):
            return
        if axis and len(self._explained) >= (1 if fault.is_ignored else _MOST_SHRUNK):
            where = f"when {axis.name} is {key_of(values[axis.name])}"
            found = as_found(self.trials, values, outcome, self.spec, where)
            found = replace(found, ignored=(axis.name,) * fault.is_ignored, fields=(axis.name,))
        else:
            self.progress("shrinking a case that fails")
            if outcome.status == "differs" and outcome.result is None:
                outcome = self.trials.judge(values)
            if not outcome.failed:  # the port's limits admit it
                return
            found, explanation = investigate(
                self.trials, values, outcome, self.spec, self.result.seed
            )
            self._explained.append(explanation)
        if all(found.values != earlier.values for earlier in known):
            known.append(found)

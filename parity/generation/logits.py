"""Feed both sides the same tokens, and compare each step's logits, with the cache and without."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from parity.errors import ModelError
from parity.frameworks.adapter import Arguments
from parity.generation.generators import Own
from parity.generation.prompts import Prompt, scores_in
from parity.generation.sampling import Options
from parity.generation.schedules import Schedule
from parity.generation.stepping import Runner, Stepper
from parity.generation.tracing import Tracer, tapes
from parity.judging.culprits import Charge, Finding, culprit_of
from parity.judging.limits import LimitTable
from parity.judging.measure import measure
from parity.records import Array, Node, Value
from parity.result import Bound, Culprit, Problem, Step
from parity.runs.inexact import allowance, is_inexact, kernel_note
from parity.runs.treatments import ExactKernels

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_COMPILED_STEPS = 2
"""Each step has shapes of its own, and so costs a compilation."""


@dataclass
class Report:
    """What the checks of one comparison have found so far."""

    steps: list[Step] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.culprits and not self.problems

    @property
    def noise(self) -> float:
        """How far the port's logits may be from the reference's where they were not measured."""
        found = [step.measurement for step in self.steps]
        return 4 * max(max(m.max_abs, float(np.finfo(np.float32).eps) * m.scale) for m in found)


class LogitCheck:
    def __init__(
        self,
        reference: Stepper,
        port: Stepper,
        adapter: MindSporeAdapter,
        schedules: list[Schedule],
        limits: LimitTable,
    ) -> None:
        self.limit = limits.accumulated(adapter.root)
        self.is_half = limits.is_half
        self.report = Report()
        self.is_like_full = True
        """Whether the reference's cached steps are those of its full pass."""
        self._reference, self._port, self._adapter = reference, port, adapter
        self._schedules, self._limits = schedules, limits
        self._due: list[list[Array]] = []

    def full(self) -> Prompt | None:
        """The tokens on which the full passes differ, if they do."""
        self._due = [schedule.full(self._reference) for schedule in self._schedules]
        self.report.steps.clear()
        for schedule, due in zip(self._schedules, self._due, strict=True):
            steps = self._measured("full", schedule, schedule.full(self._port), due)
            self.report.steps += steps
            if not all(step.passed for step in steps):
                return schedule.whole
        return None

    def is_kernels_doing(self) -> bool:
        """Whether the full passes agree on exact kernels. The limit then allows for real ones."""
        port, usual = self._adapter, self.limit
        if not self._limits.is_default(port.root, accumulated=True):
            return False
        exact = ExactKernels(port)
        with exact.applied():
            is_cured = not self.full()
        if not is_cured or not exact.worst or not is_inexact(exact.worst):
            self.full()
            return False
        self.limit = Bound(math.inf)
        self.full()
        worst = max(step.measurement.error for step in self.report.steps)
        self.limit = max(usual, allowance(worst, exact.worst, port.device), key=lambda b: b.value)
        self.report.notes.append(kernel_note(exact.worst, port.device, "the model"))
        return not self.full()

    def cached(self) -> None:
        """The second schedule runs on whatever the first has left in the port."""
        first, second = self._schedules
        found: list[tuple[list[Array], ModelError | None]] = []
        with self._port.kept():
            last = tapes(self._adapter, lambda run: found.append(self._attempt(first, [run])))
            found.append(self._attempt(second))
        for number, attempt in enumerate(found):
            if self.report.passed:
                self._judge(number, *attempt)
        if self.report.passed and self.is_like_full:
            step = [s for s in self.report.steps if s.way == "cached"][len(first.feeds)]
            advice = f"That is {_when(step)}, with the cache, though the logits hardly show it."
            tracer = Tracer(self._adapter, self._port, [first], self._limits)
            self._charge(step, lambda: tracer.slight(last[0], advice))

    def compiled(self) -> None:
        schedule = self._schedules[0]
        schedule = schedule.until(min(_COMPILED_STEPS, len(schedule.feeds)))
        with self._port.kept():
            scores, error = self._attempt(schedule)
        steps = self._measured("compiled", schedule, scores, self._due[0])
        self.report.steps += steps
        if wrong := next((step for step in steps if not step.passed), None):
            tracer = Tracer(self._adapter, self._port, [schedule.until(wrong.number)], self._limits)
            advice = f"That is {_when(wrong)}, compiled and with the cache. Uncompiled it agrees."
            self._charge(wrong, lambda: tracer.compiled(advice))
        elif error:
            message = f"Step {len(scores)} of decoding raises only when it is compiled. {error}"
            self.report.problems.append(Problem("exception", message))

    def generated(self, prompt: Prompt, generator: Own, steps: int) -> None:
        """The logits that the port's own loop decodes from, where they can be seen.

        A loop that mishandles the mask, positions or cache may still hit on the right tokens.
        """
        seen = _Scores(self._port)
        try:
            rows = generator.batch(prompt, Options(max_new_tokens=steps), seen)
        except ModelError:  # it takes one sample at a time
            prompt, seen = prompt.rows([0]).unpadded(), _Scores(self._port)
            rows = generator.batch(prompt, Options(max_new_tokens=steps), seen)
        chosen = [scores[:, 0].argmax(-1).tolist() for scores in seen.found]
        if (
            not self._reference.skips_padding
            or [list(row) for row in zip(*chosen, strict=False)] != rows
        ):
            return
        schedule = Schedule(prompt.then(np.array(rows)[:, :-1]), (1,) * (len(chosen) - 1))
        found = self._measured("generate", schedule, seen.found, schedule.full(self._reference))
        self.report.steps += found
        for wrong in [step for step in found if not step.passed][:1]:
            message = (
                f"In the port's generate, the logits are off by {wrong.measurement.error:.1e} "
                f"{_when(wrong)}. Called step by step the port agrees, so look at the tokens, "
                "mask, positions and cache that generate gives it."
            )
            self.report.problems.append(Problem("logits", message))

    def _judge(self, number: int, scores: list[Array], error: ModelError | None) -> None:
        schedule = self._schedules[number]
        steps = self._measured("cached", schedule, scores, self._due[number])
        is_like_full = all(step.passed for step in steps) or not self._adopt_cached(number)
        if not is_like_full:
            self.is_like_full = False
            steps = self._measured("cached", schedule, scores, self._due[number])
        self.report.steps += steps
        if wrong := next((step for step in steps if not step.passed), None):
            advice = f"That is {_when(wrong)}, with the cache. Without one it agrees."
            if wrong.number and wrong.tokens > 1:
                advice += " If it is made for one token at a time, say Decoder(one_token=True)."
            if number and self._agrees_afresh(number):
                advice += " So does a first sequence: something is left of the one before."
            history = [*self._schedules[:number], schedule.until(wrong.number)]
            tracer = Tracer(self._adapter, self._port, history, self._limits)
            self._charge(wrong, lambda: tracer.cached(advice) if is_like_full else [])
        elif error and scores and schedule.feeds[len(scores) - 1] > 1:
            self.report.notes.append("The cache takes only one token at a time.")
        elif error:
            raise ModelError(
                f"At step {len(scores)} of decoding with its cache: {error} If the cache has "
                "another convention, declare it as parity.Decoder(step=...).",
                error.side,
                error.path,
            ) from error.__cause__

    def _attempt(
        self, schedule: Schedule, runs: Sequence[Runner] = ()
    ) -> tuple[list[Array], ModelError | None]:
        scores = []
        try:
            for step in schedule.cached(self._port, runs):
                scores.append(step)
        except ModelError as error:
            return scores, error
        return scores, None

    def _adopt_cached(self, number: int) -> bool:
        """Hold the port to the reference's cached steps, if they are not those of its full pass."""
        reference, schedule = self._reference, self._schedules[number]
        if not reference.has_cache:
            return False
        with reference.kept():
            cached = list(schedule.cached(reference))
        if all(
            step.passed for step in self._measured("cached", schedule, cached, self._due[number])
        ):
            return False
        self._due[number] = cached
        note = "The reference's cached steps differ from its full pass, and the port's follow them."
        self.report.notes += [note] * (note not in self.report.notes)
        return True

    def _agrees_afresh(self, number: int) -> bool:
        schedule = self._schedules[number]
        with self._port.kept():
            scores, _ = self._attempt(schedule)
        return all(s.passed for s in self._measured("cached", schedule, scores, self._due[number]))

    def _charge(self, wrong: Step, trace: Callable[[], list[tuple[Node, Finding]]]) -> None:
        try:
            findings = trace()
        except ModelError:  # the port does not bear its tensors being replaced
            findings = []
        is_own = wrong.way == "compiled" or wrong.passed
        limit = self._limits.own if is_own else self._limits.accumulated
        charges: dict[Node, Charge] = {}
        for node, finding in findings:
            charges.setdefault(node, Charge()).findings.append(finding)
        for node, charge in charges.items():
            culprit = culprit_of(node, charge, None, limit(node))
            self.report.culprits.append(replace(culprit, step=wrong.number))
        if wrong.passed:
            return
        error = wrong.limit.judged(wrong.measurement)
        message = (
            f"The {wrong.way} logits are off by {error:.1e} {_when(wrong)}, over the limit of "
            f"{wrong.limit.value:.0e}."
        )
        self.report.problems.append(Problem("logits", message))

    def _measured(
        self,
        way: Literal["full", "cached", "compiled", "generate"],
        schedule: Schedule,
        found: list[Array],
        due: list[Array],
    ) -> list[Step]:
        def steps() -> Iterator[Step]:
            counts = [schedule.ends[0], *schedule.feeds]
            for number, (ours, theirs, count) in enumerate(zip(found, due, counts, strict=False)):
                theirs = np.ascontiguousarray(theirs[:, -ours.shape[1] :])
                if ours.shape != theirs.shape:
                    raise ModelError(
                        f"At step {number} the port's logits have shape {ours.shape}, and the "
                        f"reference's {theirs.shape}. Run parity.compare to see where they part.",
                        "port",
                    )
                value = Value(theirs.view, theirs.shape, True, None, 0, -1)
                yield Step(way, counts[0], number, count, measure(ours, value), self.limit)

        return list(steps())


class _Scores:
    """Keeps the last position's scores of each call of the model."""

    def __init__(self, stepper: Stepper) -> None:
        self.found: list[Array] = []
        self._stepper = stepper

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        if node.parent is None and (scores := scores_in(result, self._stepper.model)) is not None:
            self.found.append(self._stepper.laid_out(scores)[:, -1:].copy())
        return result

    def abandon(self) -> None:
        """Nothing is kept of an open call."""


def _when(step: Step) -> str:
    if not step.number:
        return f"at step 0, on a prompt of {step.prompt_length} tokens"
    several = f", which is fed {step.tokens} tokens at once," if step.tokens > 1 else ""
    return f"at step {step.number}{several} after a prompt of {step.prompt_length}"

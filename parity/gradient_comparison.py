"""`compare_gradients`: pair the models by their forward passes, then judge the backward ones."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from parity.capture.inputs import Feed, Inputs
from parity.comparison import compare, require_models, resolve_excuses
from parity.environment import environment_of, listing_emulated
from parity.errors import ModelError, ParityError, UsageError
from parity.frameworks.attributes import Snapshot
from parity.gradients import padding, waking
from parity.gradients.blame import find_faults
from parity.gradients.drift import read_free
from parity.gradients.expectations import Expectations
from parity.gradients.objective import Objective, variables_of
from parity.gradients.parameters import Parameters
from parity.gradients.passes import Rig
from parity.gradients.reruns import Reruns
from parity.gradients.tolerance import Tolerance
from parity.gradients.trials import Trials
from parity.gradients.verdict import Verdict
from parity.gradients.waking import Waking
from parity.judging.limits import Excuses, Limits, LimitTable, load_limits
from parity.judging.verdict import judge
from parity.memory import collector_paused
from parity.pairing.explicit import PathMapping, resolve
from parity.records import Weight
from parity.result import Result
from parity.runs.bench import Bench
from parity.runs.free import FreeRun, measure_finals
from parity.runs.inexact import kernel_notes
from parity.runs.trace import Plan
from parity.runs.trials import isolate
from parity.training.declaration import Loss

if TYPE_CHECKING:
    from parity.frameworks.mindspore_gradients import GradientAdapter
    from parity.frameworks.torch_gradients import TapedAdapter

_FORWARD_FIRST = "The forward pass differs, so no gradient was compared."
_MOST_WAKINGS = 3
"""Weights at 0 may lie behind one another, as a DiT's gates do behind its last layer."""


class NotComparableError(UsageError):
    """These models have no gradients that can be compared, though their forward passes can."""


@dataclass(frozen=True)
class _Look:
    """One comparison and, if it passed, what might still show a fault."""

    result: Result
    lifting: Waking = field(default_factory=Waking)
    padded: Feed | None = None


class _ForwardError(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


@listing_emulated
@collector_paused()
def compare_gradients(
    reference: Any,
    port: Any,
    inputs: Inputs,
    *,
    loss: Loss | tuple[Loss, Loss] | None = None,
    limits: Limits = (),
    mapping: PathMapping | None = None,
    excuse: Excuses | None = None,
    name: str | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Result:
    """Compare every parameter's gradient, and every layer's backward pass in isolation.

    Args:
        reference: The torch module.
        port: The MindSpore cell, which holds the same weights.
        inputs: As for `compare`, and so are ``mapping``, ``excuse``, ``name`` and ``progress``.
        loss: A function from a model's result to a scalar, or the reference's and the port's. By
            default, a seeded random projection of the outputs at their visible positions.
        limits: As for `compare`. A rule holds for the gradients too where it is the looser.

    Raises:
        ParityError: The models could not be compared. A port that differs raises nothing.
    """
    from parity.frameworks.mindspore_gradients import GradientAdapter
    from parity.frameworks.torch_gradients import TapedAdapter

    started = time.perf_counter()
    require_models(reference, port)
    theirs, ours = TapedAdapter(reference), GradientAdapter(port)
    feed = Feed.of(inputs, (theirs, ours))
    _require_support(theirs, ours, feed)
    name, objective = name or type(port).__name__, Objective(loss, theirs, ours)
    options: dict[str, Any] = {"limits": limits, "mapping": mapping, "excuse": excuse, "name": name}

    def look(feed: Feed) -> _Look:
        def require_forward() -> Result:
            """The full comparison, for a forward pass that does not agree at first sight."""
            if not (found := compare(reference, port, feed, progress=progress, **options)).passed:
                raise _ForwardError(found)
            return found

        try:
            with ExitStack() as undo:
                return _examine(
                    theirs, ours, feed, objective, require_forward, undo, progress, **options
                )
        except _ForwardError as error:
            return _Look(_noted(error.result, _FORWARD_FIRST))

    first = look(feed)
    result = _awake(first, partial(look, feed), theirs, ours)
    if result.passed and first.padded:
        result = _with_padding(result, partial(look, first.padded))
    return replace(result, seconds=time.perf_counter() - started)


def _awake(
    first: _Look, look: Callable[[], _Look], theirs: TapedAdapter, ours: GradientAdapter
) -> Result:
    """A port that agrees while some factors are 0 must also agree once they are not."""
    result, lifting = first.result, first.lifting
    lifted: list[Weight] = []
    with ExitStack() as undo:
        for _ in range(_MOST_WAKINGS):
            if not lifting.ours:
                break
            lifted += lifting.ours
            undo.enter_context(lifting.applied(theirs, ours))
            try:
                again = look()
            except ParityError as error:
                told = f"nothing could be compared. {str(error).splitlines()[0]}"
                return _noted(result, waking.note(lifted, told))
            if not again.result.passed:
                return _noted(again.result, waking.note(lifted, "the port differs as shown."))
            lifting = again.lifting
    return _noted(result, waking.note(lifted, "the port agrees too.")) if lifted else result


def _with_padding(result: Result, look: Callable[[], _Look]) -> Result:
    """Those inputs are not the user's, so no other difference on them counts."""
    try:
        again = look().result
    except ParityError:
        return result
    learns = any(culprit.cause == "padding-row" for culprit in again.culprits)
    return _noted(again, padding.NOTE) if learns else result


def _noted(result: Result, *notes: str) -> Result:
    return replace(result, notes=[*result.notes, *notes])


def _examine(
    theirs: TapedAdapter,
    ours: GradientAdapter,
    feed: Feed,
    objective: Objective,
    require_forward: Callable[[], Result],
    undo: ExitStack,
    progress: Callable[[str], None],
    limits: Limits,
    mapping: PathMapping | None,
    excuse: Excuses | None,
    name: str,
) -> _Look:
    from parity.frameworks.compiling import graphs_forgotten
    from parity.frameworks.mindspore_side import forget_operators
    from parity.live import Live

    def forget() -> None:
        forget_operators()
        undo.callback(forget_operators)

    if ours.is_recording():  # an earlier exception has left it so
        forget()
    live, variables = Live(theirs, feed), variables_of(feed, theirs)
    excused = resolve_excuses(excuse or Excuses(), theirs.tensors, ours)
    table = LimitTable(load_limits(limits), ours.root, "float32", ours.device)
    bench = Bench(ours, feed, live.padding, table, live.links(ours.tensors, None))
    reset = undo.callback(Snapshot(ours))

    progress("recording the reference")
    with theirs.taping(variables) as tape:
        bench.load(live.record())
    undo.callback(bench.unload)
    # The backward pass of a softmax over one element would spoil the user's next ones.
    if any(1 in value.shape[1:] for value in bench.recording.values if not value.is_mask):
        undo.callback(forget_operators)
    progress("pairing the layers")
    pins = resolve(mapping or {}, ours.root, theirs.root, bench.anchors.calls_of)
    parts = (*theirs.parts, *ours.parts)
    lacking = {n for n in parts if any(weight.name in excused.weights for weight in n.weights)}
    trace = isolate(bench, Plan(pins=pins), lacking, live.record)
    forward = require_forward() if trace.failures or trace.error else None

    progress("differentiating the port freely")
    if ours.mode == "jit":  # a compilation that fails would leave its dump in the working folder
        undo.enter_context(graphs_forgotten(list(ours.parts.values())))
    free = FreeRun()

    def of_port(result: Any) -> Any:
        return objective.of_port(bench.recording.result, result)

    def measured(result: Any) -> Any:
        nonlocal free
        free = measure_finals(bench, result)
        return of_port(result)

    environment = environment_of(theirs, ours, ours.dtype or "float32")
    reset()
    try:
        our_loss, gradients = ours.differentiate(feed.for_model(ours), measured)
    except ModelError as error:
        if isinstance(error.__cause__, UsageError):
            raise error.__cause__ from error.__cause__.__cause__
        require_forward()
        raise
    if forward is None:
        forward = judge(name, environment, bench, trace, free, None, excused)
        forward.notes.extend(kernel_notes(trace, None, forward))
    if not forward.passed:
        forward = require_forward()

    progress("differentiating the reference")
    their_loss, flows = tape.backward(objective.of_reference)
    expectations = Expectations(bench, flows, objective.is_given)
    rig = Rig(bench, ours, trace, expectations, Tolerance(table), of_port, variables)
    parameters = Parameters(bench, trace, theirs, flows, expectations.twins, excused.weights)
    reruns = Reruns(bench, theirs, flows, objective, variables)
    trials = Trials(rig, parameters, reruns, reset, forget)
    progress("differentiating the port isolated")
    isolated = trials.isolate()
    faults = find_faults(trials, isolated)
    readings, notes = read_free(trials, gradients, isolated, bool(faults))
    result = Verdict(trials, isolated, readings, faults).result(forward, excused.empty_capture)
    if any(culprit.cause == "loss" for culprit in result.culprits):
        notes.append(f"The reference's loss is {their_loss:.6g}, and the port's {our_loss:.6g}.")
    if not result.passed:
        return _Look(_noted(result, *notes))
    reset()
    padded = padding.telling_feed(bench, ours, parameters)
    return _Look(_noted(result, *notes), Waking.of(flows, parameters, isolated), padded)


def _require_support(theirs: TapedAdapter, ours: GradientAdapter, feed: Feed) -> None:
    if ours.mode == "graph":
        raise NotComparableError(
            "compare_gradients stands between the cells on the way back, which graph mode does "
            "not allow. Call it in PyNative mode; functions under jit may stay."
        )
    for model in (theirs, ours):
        if (dtype := model.dtype or feed.dtype or "").endswith("float16"):
            raise NotComparableError(
                f"The {model.side} is in {dtype}, and gradients are compared in float32. Build "
                "both models in float32."
            )
    if any(w.required for w in theirs.tensors) and not any(
        map(theirs.is_trainable, theirs.tensors)
    ):
        raise NotComparableError(
            "Every parameter of the reference is frozen, so it has no gradients to compare with. "
            "Call reference.requires_grad_(True) first."
        )

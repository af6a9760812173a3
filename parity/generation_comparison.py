"""`compare_generation`: hold a port's decoding to its reference's."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.capture.inputs import Feed, Inputs
from parity.comparison import compare, require_models
from parity.environment import environment_of, listing_emulated
from parity.generation.declaration import Decoder
from parity.generation.distributions import check_distributions
from parity.generation.generators import Builtin, Own, generator_of
from parity.generation.logits import LogitCheck
from parity.generation.prompts import Form
from parity.generation.reading import NoDecoderError, read
from parity.generation.schedules import Schedule, schedules_for
from parity.generation.searches import SearchCheck
from parity.generation.stepping import Stepper
from parity.judging.limits import Excuses, Limits, LimitTable, load_limits
from parity.pairing.explicit import PathMapping
from parity.precision.decoding import noise_of_results
from parity.precision.working import working_in
from parity.result import Generation, Problem, Result


@listing_emulated
def compare_generation(
    reference: Any,
    port: Any,
    inputs: Inputs,
    *,
    decoder: Decoder | None = None,
    limits: Limits = (),
    mapping: PathMapping | None = None,
    excuse: Excuses | None = None,
    mode: str | None = None,
    dtype: object = None,
    name: str | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Result:
    """Compare how a port decodes with how its reference does: logits, cache, tokens and sampling.

    The arguments are those of `compare`. The prompts are made from the inputs' tokens.

    Raises:
        ParityError: The reference is no decoder, or the models could not be run.
    """
    from parity.frameworks import compiling, torch_side
    from parity.frameworks.mindspore_side import MindSporeAdapter

    started = time.perf_counter()
    require_models(reference, port)
    declared, name = Decoder.of(decoder), name or f"{type(port).__name__}-generation"
    theirs, ours = torch_side.TorchAdapter(reference), MindSporeAdapter(port)
    feed, rules = Feed.of(inputs, (theirs, ours)), load_limits(limits)
    precision = working_in(dtype, theirs, ours, feed)
    with compiling.in_mode(mode), torch_side.seeded(0), precision as working:
        table = LimitTable(rules, ours.root, working.dtype, ours.device)
        options: dict[str, Any] = {"limits": rules, "mapping": mapping, "excuse": excuse}
        half = working.dtype if working.is_half else None
        forward = partial(compare, reference, port, dtype=half, **options)
        reading = read(theirs, feed, declared.ids)
        # Only transformers' caches are known to follow a convention.
        known = Decoder(cache=None if hasattr(reference, "can_generate") else False)
        sides = Stepper(theirs, reading.form, known), Stepper(ours, reading.form, declared)
        if not (reading.vocabulary or sides[1].has_cache):
            raise NoDecoderError("The port has neither a head nor a cache, so it decodes nothing.")
        with ours.uncompiled():
            generators = [generator_of(side, reading.vocabulary or 0) for side in sides]
            schedules = _schedules(reading.form, declared, sides, generators[1])
            if half:
                progress(f"measuring the reference's error in {half}")
                wholes = [sides[0].arguments(schedule.whole) for schedule in schedules]
                table = table.above(noise_of_results(theirs, wholes, half))
            check = LogitCheck(*sides, ours, schedules, table)
            report = check.report
            progress("feeding both sides the same tokens")
            if (failed := _full_passes(check, sides, forward)) is not None:
                return replace(failed, name=name, generation=Generation(report.steps, [], []))
            if sides[1].has_cache:
                check.cached()
            else:
                report.notes.append(
                    "No parameter of the port is named like a cache, so each step was a full pass. "
                    "If it has one, declare it as parity.Decoder(step=...)."
                )
            found = Generation(report.steps, [], [])
            if reading.vocabulary and report.passed:
                progress("searching and sampling")
                found = _decoded(generators, schedules[0], check)
        environment = environment_of(theirs, ours, working.dtype)
        if environment.mode != "pynative" and report.passed:
            progress("compiling the first steps")
            with compiling.graphs_forgotten(ours.parts.values()):
                check.compiled()
            report.notes.append("The prompt and two steps ran compiled, and the rest uncompiled.")
    return Result(
        name=name,
        environment=environment,
        culprits=report.culprits,
        layers=[],
        outputs=[],
        unpaired=[],
        problems=report.problems,
        notes=[*report.notes, *working.notes],
        seconds=time.perf_counter() - started,
        generation=found,
    )


def _special(reference: Any, name: str) -> int | None:
    """A token that the reference's configs name."""
    for holder in ("generation_config", "config"):
        if (token := getattr(getattr(reference, holder, None), name, None)) is not None:
            return int(np.ravel(token)[0])
    return None


def _schedules(
    form: Form, declared: Decoder, sides: tuple[Stepper, Stepper], port: Builtin
) -> list[Schedule]:
    start = _special(sides[0].model.model, "decoder_start_token_id")
    if start is None and form.has_encoder:
        first = form.prompt.cut(stop=1)
        start = port.start_token(first) if isinstance(port, Own) else None
        start = int(first.tokens[0, 0]) if start is None else start
    pads = form.mask is not None and not form.has_encoder
    schedules = schedules_for(form, declared.steps, start, declared.one_token, pads)
    for side in sides:
        side.capacity = max(schedule.whole.length for schedule in schedules) + 1
    return schedules


def _full_passes(
    check: LogitCheck, sides: tuple[Stepper, Stepper], forward: Callable[[Feed], Result]
) -> Result | None:
    """The comparison of layers on the tokens for which the full passes differ, if they do."""
    reference, port = sides
    is_told = [side.key_of("positions") is not None for side in sides]
    port.skips_padding = is_told[0]
    if (wrong := check.full()) and is_told[0] and not is_told[1] and not wrong.visible.all():
        reference.skips_padding = False
        if not (wrong := check.full()):
            check.report.notes.append(
                "The port takes no position_ids and counts left padding as positions, which the "
                "reference's generate does not. Give it prompts of one length."
            )
    if not wrong:
        return None
    theirs, ours = (side.arguments(wrong) for side in sides)
    result = forward(Feed.of_arguments({key: theirs[key] for key in theirs if key in ours}, []))
    if result.passed and check.is_kernels_doing():
        return None
    if result.passed and result.outputs:  # a limit of the head's own holds for the logits
        check.limit = max((output.limit for output in result.outputs), key=lambda b: b.value)
        if not check.full():
            return None
    step = next(step for step in check.report.steps if not step.passed)
    padded = "left-padded " * (not wrong.visible.all())
    message = (
        f"The logits are off by {step.limit.judged(step.measurement):.1e} even without a cache, at "
        f"step {step.number} after a {padded}prompt of {step.prompt_length}."
    )
    return replace(result, problems=[Problem("logits", message), *result.problems])


def _decoded(generators: list[Builtin], schedule: Schedule, check: LogitCheck) -> Generation:
    (reference, port), report = generators, check.report
    model, prompt = reference.stepper.model.model, schedule.prompt
    if not reference.stepper.skips_padding and not (isinstance(port, Own) and port.takes_padding):
        prompt = prompt.unpadded()
    ends = _special(model, "eos_token_id"), _special(model, "pad_token_id")
    searches = SearchCheck(reference, port, prompt, report).run(len(schedule.feeds), *ends)
    if isinstance(port, Own) and report.passed and check.is_like_full:
        check.generated(
            prompt if port.takes_padding else prompt.unpadded(), port, len(schedule.feeds)
        )
    sample = schedule.prompt if reference.stepper.form.has_encoder else schedule.whole.unpadded()
    sample = sample.rows([0]).cut(stop=12)
    distributions = check_distributions(reference, port, sample, report, check.is_half)
    return Generation(report.steps, searches, distributions)

"""The passes of one comparison, in their order, from the recording to the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from parity.diagnosis.registry import Diagnoser
from parity.errors import ModelError
from parity.judging.conditioning import rounding_limits
from parity.judging.verdict import Excused, judge
from parity.pairing.anchors import Pins
from parity.records import Recording
from parity.result import Environment, Result
from parity.runs.bench import Bench
from parity.runs.compiled import run_compiled
from parity.runs.free import FreeRun, run_free
from parity.runs.trace import Plan
from parity.runs.trials import isolate

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter


@dataclass
class Examination:
    bench: Bench
    reference: TorchAdapter
    record: Callable[..., Recording]
    """Records the reference again, with a close-up if it is given one."""
    excused: Excused
    diagnosers: Sequence[Diagnoser]
    progress: Callable[[str], None]

    def run(
        self, name: str, pins: Pins, describe: Callable[[], Environment], reset: Callable[[], None]
    ) -> Result:
        bench, theirs, excused = self.bench, self.reference, self.excused
        lacking = {
            node
            for node in (*theirs.parts, *bench.port.parts)
            if any(weight.name in excused.weights for weight in node.weights)
        }
        self.progress("running the port isolated")
        trace = isolate(bench, Plan(pins=pins), lacking, self.record)
        if trace.error:
            raise _raised_in(trace.error, run_free(bench, trace))
        environment, compiled = describe(), None
        if environment.mode != "pynative":
            self.progress("compiling the port")
            compiled = run_compiled(bench, trace, reset)
        self.progress("running the port freely")
        free = (compiled and compiled.free) or run_free(bench, trace)
        verdict = partial(judge, name, environment, bench, trace, free, compiled, excused)
        result = verdict()
        if rules := rounding_limits(result, trace, theirs, bench.recording, self.record):
            bench.limits = bench.limits.preceded_by(rules)
            result = verdict()
        error = free.error or (compiled and compiled.final.error)
        if error and not any(culprit.cause == "shape" for culprit in result.culprits):
            raise error
        return result


def _raised_in(isolated: ModelError, free: FreeRun) -> ModelError:
    error = free.error or ModelError(
        f"{isolated}\nIt raised only while its tensors were being replaced with the reference's. "
        "Check that it keeps no state between calls, or pin that layer's counterpart with "
        "mapping=.",
        isolated.side,
        isolated.path,
    )
    error.__cause__ = (free.error or isolated).__cause__
    return error

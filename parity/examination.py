"""The passes of one comparison, in their order, from the recording to the result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from parity.diagnosis.registry import Diagnoser
from parity.errors import ModelError
from parity.frameworks.attributes import Snapshot
from parity.judging.blind_spots import blind_spots
from parity.judging.conditioning import rounding_limits
from parity.judging.culprits import Finding, how_far
from parity.judging.rates import rate_findings
from parity.judging.source import locate
from parity.judging.verdict import Excused, judge
from parity.pairing.anchors import Pins
from parity.precision.narrowing import Narrowing
from parity.records import Node, Recording
from parity.result import Environment, Result
from parity.runs.bench import Bench
from parity.runs.compiled import run_compiled
from parity.runs.free import FreeRun, run_free
from parity.runs.inexact import clear_inexact, drift_limits, kernel_notes
from parity.runs.oracle import Oracle
from parity.runs.overwriting import overwriting_findings
from parity.runs.probing import Probe, failed_probes
from parity.runs.probing_inline import failed_inline_probes
from parity.runs.stale import kept_samples, stale_findings
from parity.runs.trace import Plan, Trace
from parity.runs.trials import isolate, isolate_again


@dataclass
class Examination:
    bench: Bench
    reference: Oracle
    record: Callable[..., Recording]
    """Records the reference again, with a close-up if it is given one."""
    excused: Excused
    diagnosers: Callable[[], list[Diagnoser]]
    progress: Callable[[str], None]

    def run(
        self, name: str, pins: Pins, describe: Callable[[], Environment], reset: Snapshot
    ) -> Result:
        bench, theirs, excused = self.bench, self.reference, self.excused
        lacking = {
            node
            for node in (*theirs.root.walk(), *bench.port.parts)
            if any(weight.name in excused.weights for weight in node.weights)
        }
        self.progress("running the port isolated")
        trace = isolate(bench, Plan(pins=pins), lacking, self.record)
        if trace.error:
            raise _raised_in(trace.error, run_free(bench, trace))
        environment, compiled, kept = describe(), None, kept_samples(bench, reset)
        if environment.mode != "pynative":
            self.progress("compiling the port")
            compiled = run_compiled(bench, trace, reset)
        self.progress("running the port freely")
        narrowing = Narrowing(bench.port)
        with narrowing.applied() if bench.limits.is_half else nullcontext():
            free = (compiled and compiled.free) or run_free(bench, trace)
        narrowed, notes = narrowing.judged(theirs, bench.limits.dtype)
        probes, probed = self._probe(trace)
        probed += narrowed + overwriting_findings(trace)
        verdict = partial(judge, name, environment, bench, trace, free, compiled, excused, probed)
        result = verdict()
        if rules := rounding_limits(result, trace, theirs, bench.recording):
            bench.limits = bench.limits.preceded_by(rules)
            clear_inexact(bench, trace)
            result = verdict()
        drifting = None
        if _only_drifts(result):
            plain = run_free(bench, trace) if compiled else free
            rules, drifting = drift_limits(bench, trace, plain, result)
            bench.limits = bench.limits.preceded_by(rules)
            result = verdict()
        if _only_drifts(result) and not compiled and (second := isolate_again(bench, trace)):
            trace, free = second, run_free(bench, second)
            verdict = partial(judge, name, environment, bench, trace, free, None, excused, probed)
            result = verdict()
        if result.passed and not compiled and (stale := stale_findings(bench, reset, kept)):
            probed += stale
            result = verdict()
        if result.culprits:
            from parity.diagnosis.causes import Causes

            self.progress("finding the causes")
            causes = Causes(bench, trace, theirs, self.diagnosers(), probes)
            result = verdict(causes.diagnose)
            if trace.origins:
                result = verdict(causes.diagnose)
        result.notes.extend(notes + kernel_notes(trace, drifting, result))
        result.notes.extend(
            blind_spots(bench, theirs.inputs, result.outputs) if result.passed else ()
        )
        error = free.error or (compiled and compiled.final.error)
        if error and not any(culprit.cause == "shape" for culprit in result.culprits):
            raise error
        return result

    def _probe(self, trace: Trace) -> tuple[dict[Node, Probe], list[tuple[Node, Finding]]]:
        """What the input may hide."""
        port, probes = self.bench.port, {}
        with port.held(0), port.uncompiled(), self.reference.answering(), np.errstate(all="ignore"):
            rates = rate_findings(self.bench, trace, self.reference)
            findings = [
                (node, found) for node, found in rates if node.path not in self.excused.dropout
            ]
            kinds = failed_probes, failed_inline_probes
            for probe, found in chain(*(of(self.bench, trace, self.reference) for of in kinds)):
                node = probe.frame.node
                if found.non_finite and node.path in self.excused.non_finite:
                    continue
                probes[node] = probe
                sentence = (
                    f"On random input of spread {probe.spread:g}, its {probe.what} {how_far(found)}"
                )
                cause = "non-finite" if found.non_finite else "unknown"
                place = locate(node, probe.frame, None, False)
                findings.append((node, Finding(cause, sentence, found, place)))
        return probes, findings


def _only_drifts(result: Result) -> bool:
    return not result.culprits and any(problem.kind == "accumulated" for problem in result.problems)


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

"""What the compiled passes add to the verdict."""

from __future__ import annotations

from collections.abc import Iterator

from parity.judging.culprits import Finding, finding_of, how_far
from parity.judging.limits import LimitTable
from parity.judging.source import locate
from parity.pairing.layouts import value_of
from parity.records import Node
from parity.result import Problem
from parity.runs.compiled import CompiledRun, DisturbedError
from parity.runs.trace import Trace
from parity.wording import some

CAUSE = "compilation"
_COARSEST = 5e-3
_SEMANTICS = (
    "That happens only when it is compiled. Look for what a graph does not repeat: Python side "
    "effects, updates in place, and values that are fixed at compile time."
)
_UNTAPPED = (
    "That happens only when it is compiled, and not in a new graph that shows its parts. Either "
    "its graph was compiled before a weight or attribute changed, or the compiler fuses it wrongly."
)


def adopt_own_errors(compiled: CompiledRun, trace: Trace, limits: LimitTable) -> set[Node]:
    """Put the graph's own errors in place of the uncompiled ones.

    The result is the cells that hand over something wrong uncompiled, and nothing wrong compiled.
    """
    suppliers = {difference.supplier.node for difference in compiled.differences}
    is_sound, healed = not trace.failures, set()
    for site, found in compiled.own.items():
        item = site.item
        admitted = (item.limit or limits.own(item.cell, value=value_of(site.view))).admits(found)
        if site.failure and admitted:
            item.view, item.own, site.failure = item.view or site.failure.expected, found, None
            healed.add(site.supplier.node)
        elif not site.failure and item.born == site.index:
            # After a fault of both modes the graph may show echoes, which it cannot be rid of.
            item.own = found if admitted or is_sound or item.cell in suppliers else item.own
    return healed


def compiled_findings(
    compiled: CompiledRun, trace: Trace, limits: LimitTable, healed: set[Node]
) -> Iterator[tuple[Node, Finding]]:
    mended = {part for node in healed for part in node.walk()}
    # Where the port rounds coarsely in both modes, as in float16, the two round differently too.
    errors = (site.error.error for site in trace.failures if site.error)
    rounding = 4 * max((error for error in errors if error < _COARSEST), default=0.0)
    for differences, advice in (
        (compiled.differences, _SEMANTICS),
        (compiled.only_untapped, _UNTAPPED),
    ):
        for difference in differences:
            is_rounding = difference.measurement and difference.measurement.error <= rounding
            if difference.supplier.node not in mended and not is_rounding:
                yield difference.supplier.node, finding_of(difference, CAUSE, advice)
    if compiled.differences or trace.failures:
        return
    # Each mode is within the limit of the other, and only the graph is over it from the reference.
    for site, found in compiled.own.items():
        if not (site.item.limit or limits.own(site.item.cell, value=value_of(site.view))).admits(
            found
        ):
            frame = site.supplier
            sentence = f"Compiled, a tensor that it makes {how_far(found)}"
            yield (
                frame.node,
                Finding(CAUSE, sentence, found, locate(frame.node, frame, None, False)),
            )


def compiled_remarks(
    compiled: CompiledRun, healed: set[Node], excused: bool
) -> tuple[list[Problem], list[str]]:
    """The problems and notes that say what was not measured inside a graph."""
    notes = []
    uncompiled = "The layers were compared uncompiled, and only the final outputs compiled."
    if compiled.obstacle:
        message = f"The graph cannot be run with its layers tapped. {compiled.obstacle}"
        if not (excused or isinstance(compiled.obstacle, DisturbedError)):
            advice = "To compare without that, pass Excuses(empty_capture=True)."
            return [Problem("empty", f"{message}\n{advice}")], []
        notes.append(f"{message} {uncompiled}")
    elif compiled.is_overheard:
        notes.append(
            "The graph's tensors can be read but not replaced, so own errors are the uncompiled "
            "port's, and accumulated errors the graph's."
        )
    if paths := dict.fromkeys(frame.node.path for frame in compiled.unheard):
        notes.append(f"Compared uncompiled, since no tap reaches them: {some(paths, 4)}.")
    if paths := dict.fromkeys(sorted(node.path or "the top cell" for node in healed)):
        notes.append(f"Uncompiled, the port differs in {some(paths, 4)}. Compiled, it does not.")
    return [], notes

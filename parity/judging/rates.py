"""Compare dropout rates, which evaluation mode hides, without a pass in training mode."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from parity.frameworks.adapter import Adapter
from parity.judging.culprits import Diagnosis, Finding
from parity.judging.source import locate
from parity.records import Array, Call, Node
from parity.runs.bench import Bench
from parity.runs.oracle import Oracle
from parity.runs.trace import Frame, Trace

_SAME = 2e-3
_RARE = 0.1
"""Under this rate, a dropout of whole samples may keep all of them by chance."""
_SHAPE = (256, 4, 2, 2, 2)


class Rates:
    """What each part of a model drops in training mode, measured once for parts that are alike."""

    def __init__(self, model: Adapter) -> None:
        self._model = model
        self._known: dict[Any, float | None] = {}

    def of(self, node: Node, rank: int = 3) -> float | None:
        """None for a part that is no dropout."""
        if node.children or node.weights or not _heeds_mode(node.kind, self._model.method):
            return None
        key = (node.kind, *self.numbers(node).items())
        if key not in self._known:
            self._known[key] = self._measured(node, rank)
        return self._known[key]

    def numbers(self, node: Node) -> dict[str, float]:
        attributes = vars(self._model.parts[node])
        own = sorted(attributes.keys() - self._model.framework_attributes())
        return {name: attributes[name] for name in own if type(attributes[name]) in (int, float)}

    def stated(self, nodes: Iterable[Node]) -> set[float]:
        """The rates that these parts keep in attributes, for a function to use."""
        found = (item for node in nodes for item in self.numbers(node).items())
        return {rate for name, rate in found if "drop" in name and "layerdrop" not in name}

    def _measured(self, node: Node, rank: int) -> float | None:
        model, part = self._model, self._model.parts[node]

        def response(training: bool) -> Array:
            part.training = training
            return model.to_numpy(part(model.from_numpy(np.ones(_SHAPE[:rank], np.float32))))

        before = part.training
        try:
            kept = response(True)
            usual = 1.0 if node.builtin else float(response(False).max())  # as of an activation
        except Exception:  # it takes more than one tensor, or this device lacks its kernel
            rate = vars(part).get("p")
            return rate if isinstance(rate, float) else None
        finally:
            part.training = before
        peak = float(kept.max())
        if not usual or not np.isin(kept, (0, peak)).all():
            return None
        rate = 1 - usual / peak if peak else 1.0
        return rate if (0 <= rate < _RARE if kept.all() else rate > 0) else None


@cache
def _heeds_mode(kind: type, method: str) -> bool:
    code = getattr(getattr(kind, method, None), "__code__", None)
    return "drop" in kind.__name__.lower() or "training" in getattr(code, "co_names", ())


def rate_findings(bench: Bench, trace: Trace, theirs: Oracle) -> Iterator[tuple[Node, Finding]]:
    """One that the port leaves out is for the training checks: it may be meant for inference."""
    ours = Rates(bench.port)
    called = bench.anchors.calls_of
    on_value: dict[int, list[tuple[Frame, float]]] = defaultdict(list)
    for frame in trace.frames:
        site = frame.inputs[0] if frame.inputs else None
        rate = ours.of(frame.node, len(site.item.shape)) if site else None
        if site and site.view and rate is not None:
            content = site.view.value.content
            if any(
                theirs.rate_of(c.node) is not None for c in bench.anchors.consumers.get(content, ())
            ):
                on_value[content].append((frame, rate))
                continue
        node = frame.node
        if rate is not None:
            is_sound = site and not site.failure
            unpaired = [rate] if is_sound else []
        elif node.builtin:
            is_alone = frame.counterparts and all(ours.of(part) is None for part in node.children)
            unpaired = list(ours.stated([node])) if is_alone else []
        else:
            # Code often passes 0 outside training, so that counts only if it is all the cell holds.
            heard = trace.rates.get(id(bench.port.parts[node]), [])
            unpaired = [given for given in heard if given or ours.stated([node]) == {0}]
        takes_scores = node.builtin and (rate is None or (site and len(site.item.shape) == 4))
        due = _rates_around(frame, theirs, called, bool(takes_scores)) if unpaired else set()
        for rate in unpaired if due else ():
            if not any(same_rate(rate, other) for other in due) and (rate or len(due) == 1):
                _, nearest = min((min(abs(r - rate), abs(1 - r - rate)), r) for r in due)
                yield node, _finding(frame, rate, nearest, ours)
                break
    for content, group in on_value.items():
        yield from _on_one_value(group, bench.anchors.consumers[content], theirs, ours)


def _rates_around(
    frame: Frame, theirs: Oracle, called: Mapping[Node, list[Call]], takes_scores: bool
) -> set[float]:
    """What the rate may be, where no module of the reference takes the same tensor."""
    paired = [f.counterparts[0].node for f in frame.lineage() if f.span and f.counterparts]
    for outer in [*paired, theirs.root]:
        nodes = list(outer.walk())
        rates = {node: rate for node in nodes if (rate := theirs.rate_of(node)) is not None}
        calls = (call for node in nodes if node not in rates for call in called.get(node, ()))
        unseen = theirs.rates_stated(nodes) | {rate for call in calls for rate in call.rates}
        unseen |= {rate for node, rate in rates.items() if not called.get(node)}
        if takes_scores:  # a fused attention is given its rate, and calls no module
            return unseen
        if every := unseen | set(rates.values()):
            return every if any(every) else set()
    return set()


def _on_one_value(
    group: list[tuple[Frame, float]], takers: list[Call], theirs: Oracle, ours: Rates
) -> Iterator[tuple[Node, Finding]]:
    due = [rate for call in takers if (rate := theirs.rate_of(call.node)) is not None]
    beside = [rate for call in takers if call.parent for rate in call.parent.rates]
    kept = [math.prod(1 - rate for rate in rates) for rates in ([r for _, r in group], due)]
    if not same_rate(*kept):
        for frame, rate in group:
            is_spare = not rate and len(group) > len(due)
            if not is_spare and not any(same_rate(rate, other) for other in due + beside):
                yield frame.node, _finding(frame, rate, max(due), ours)


def same_rate(one: float, other: float) -> bool:
    return abs(one - other) <= _SAME


def other_rate(rate: float, due: float) -> tuple[str, str]:
    """The evidence and the fix."""
    evidence = f"In training mode it drops {rate * 100:.3g}%; the reference drops {due * 100:.3g}%."
    fix = f"Use a rate of {due:.3g}, as in nn.Dropout(p={due:.3g})."
    if same_rate(1 - due, rate):
        fix += " Without p=, the first argument is the share to keep."
    return evidence, fix


def _finding(frame: Frame, rate: float, due: float, ours: Rates) -> Finding:
    place = locate(frame.node, frame, None, not frame.children)
    evidence, fix = other_rate(rate, due)
    held = [name for name, number in ours.numbers(frame.node).items() if same_rate(number, due)]
    if held and not rate and not frame.node.builtin:
        fix = f"It holds that rate in {held[0]}, and never uses it. Call nn.Dropout(p={due:.3g})."
    return Finding("dropout", "", None, place, Diagnosis("dropout", evidence, fix))

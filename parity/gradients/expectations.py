"""Which of the reference's gradients belongs at each site of the port.

At an input, it is what comes back through that call. At an output, it is what comes back from all
that follows. Where the reference has no call with the same boundary, none need belong there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from parity.gradients.flows import Flows, TapKey, Term
from parity.gradients.tolerance import Due
from parity.records import Array, Call, Value
from parity.runs.bench import Bench
from parity.runs.trace import Side, Site
from parity.trees import Slot

_MOST_RIVALS = 4
_SIDES: tuple[Side, Side] = ("input", "output")


@dataclass(frozen=True)
class Expectation:
    bound: Due | None
    """What the gradient must be, if anything."""
    rivals: Sequence[Due] = ()
    """Others that show all before it to be right."""
    is_cut: bool = False
    """The reference's tensor takes no gradient here, though the same numbers do elsewhere."""


class Expectations:
    def __init__(self, bench: Bench, flows: Flows, checks_loss: bool) -> None:
        self._bench, self._flows, self._checks_loss = bench, flows, checks_loss
        self._known: dict[Site, Expectation] = {}
        self._dues: dict[object, Due] = {}
        self._holders: dict[int, dict[int, TapKey]] = defaultdict(dict)
        """By content, a tap of each tensor that holds it and takes a gradient."""
        self._makers: dict[int, list[Call]] = defaultdict(list)
        self._turned: set[int] = set()
        """Contents that a custom function hands on, so that they have two gradients."""
        for call in (call for call in bench.recording.calls if not call.operator):
            for side in _SIDES:
                for slot, value in _values(call, side).items():
                    tap = flows.taps.get(key := (call.index, side, slot))
                    if tap and tap.tensor is not None:
                        self._holders[value.content].setdefault(tap.tensor, key)
            for value in list(call.outputs.values())[:1] if call.weights else ():
                self._makers[value.content].append(call)
            if call.index in flows.customs:
                self._turned |= _contents(call.inputs) & _contents(call.outputs)

    def __getitem__(self, site: Site) -> Expectation:
        if site not in self._known:
            self._known[site] = self._expect(site)
        return self._known[site]

    def twins(self, call: Call) -> list[Call]:
        """Modules that the forward pass cannot tell from this one, such as a second fresh norm."""
        results = list(call.outputs.values())[:1]
        return [
            other
            for value in results
            for other in self._makers.get(value.content, ())
            if other.node is not call.node and other.node.kind is call.node.kind
        ]

    def takes_gradient(self, value: Value) -> bool:
        """Whether any reaches these numbers in the reference."""
        keys = (k for part in value.parts or (value,) for k in self._holders[part.content].values())
        return any(share.any() for share in self._flows.shares_of((key, True) for key in keys))

    def _expect(self, site: Site) -> Expectation:
        value = site.view.value if site.view else None
        if not value or not value.floating or _is_spread(value):
            return Expectation(None)
        parts = value.parts or (value,)
        calls = self._calls_like(site)
        local = [self._terms(calls, site.side, part) for part in parts]
        taps = [self._flows.taps[key] for terms in local for key, _ in terms]
        is_cut = bool(taps) and all(tap.tensor is None for tap in taps)
        holders = [list(self._holders[part.content].values()) for part in parts]
        most = 1 if value.content in self._turned else _MOST_RIVALS
        wholes = [
            self._due(value, [[(key, True)] for key in keys])
            for keys in list(zip(*holders, strict=False))[:most]
        ]
        if is_cut and not (site.side == "output" and all(tap.is_dark for tap in taps)):
            return Expectation(None, (), is_cut=True)
        if all(local) and self._is_only_way(site) and any(len(c.outputs) > 1 for c in calls):
            # The reference's call may make its other results of this one, as a router does.
            local = [[(key, True) for key, _ in terms] for terms in local]
        if all(local):
            rivals = self._rivals(site, calls[0], value) if len(calls) == len(parts) == 1 else []
            return Expectation(self._due(value, local), rivals, is_cut)
        if wholes and self._is_only_way(site):
            return Expectation(wholes[0], wholes[1:])
        return Expectation(None, wholes)

    def _rivals(self, site: Site, call: Call, value: Value) -> list[Due]:
        """Those of the call's twins, and of results that may differ from its own by rounding."""
        options = [self._terms([twin], site.side, value) for twin in self.twins(call)]
        for other in site.frame.counterparts if site.side == "output" else ():
            alike = (v for v in other.outputs.values() if v.shape == value.shape)
            options += [self._terms([other], "output", v) for v in alike if other is not call]
        rivals = [self._due(value, [terms]) for terms in options[:_MOST_RIVALS] if terms]
        return [*self._without_padding(site, call, value), *rivals]

    def _without_padding(self, site: Site, call: Call, value: Value) -> list[Due]:
        """A port stops the padding's gradient after the lookup, and torch inside it."""
        row = self._flows.padding_rows.get(call.node) if site.side == "output" else None
        ids = None if row is None else next(iter(call.inputs.values()), None)
        if not ids or ids.shape != value.shape[:-1]:
            return []
        whole = self._due(value, [self._terms([call], "output", value)])
        return [Due(self._flows, lambda flows: whole.make(flows) * (ids.load() != row)[..., None])]

    def _calls_like(self, site: Site) -> list[Call]:
        """The reference's calls that together have the boundary of the site's call."""
        frame = site.frame
        if frame.parent is None:
            return self._bench.recording.calls[: site.side == "input" or self._checks_loss]
        results = [s.view.value for s in frame.outputs if s.view and s.item.floating]
        if frame.anchor and frame.anchor.binding:
            calls = [call for call in frame.anchor.calls if not call.operator]
            theirs = [v for call in calls for v in list(call.outputs.values())[:1]]
            is_all = bool(results) and results[0].size == sum(value.size for value in theirs)
            return calls if is_all or site.side == "output" else []
        if frame.children and site.view and site.view.value.content in self._turned:
            return []
        made = {value.content for value in results[:1]}
        return [
            call
            for call in frame.counterparts
            if made & _contents(call.outputs) and not call.operator and not self._hands_on(call)
        ][:1]

    def _hands_on(self, call: Call) -> bool:
        """It returns the very tensor that it was given, as an idle dropout does."""
        taps = self._flows.taps
        given, made = (
            {
                tap.tensor
                for slot in _values(call, side)
                if (tap := taps.get((call.index, side, slot)))
            }
            for side in _SIDES
        )
        return made <= given and made != {None}

    def _terms(self, calls: Iterable[Call], side: Side, value: Value) -> list[Term]:
        return [
            (key, False)
            for call in calls
            for slot, other in _values(call, side).items()
            if other.content == value.content
            and (key := (call.index, side, slot)) in self._flows.taps
        ]

    def _is_only_way(self, site: Site) -> bool:
        """The call has made the tensor, and returns nothing else that may be made of it."""
        frame = site.frame
        if site.side != "output" or frame.parent is None or not site.item.is_data:
            return False
        is_new = all(given.item is not site.item for given in frame.inputs)
        return is_new and sum(s.item.is_data for s in frame.outputs) == 1

    def _due(self, value: Value, terms: list[list[Term]]) -> Due:
        """Sites that must have the same sum share one record of it."""
        shares = tuple(tuple(map(id, self._flows.shares_of(part))) for part in terms)
        key = (value if value.parts else (value.content, value.shape), shares)
        if key not in self._dues or not all(shares):
            self._dues[key] = Due(self._flows, partial(_assembled, value, terms))
        return self._dues[key]


def _assembled(value: Value, terms: list[list[Term]], flows: Flows) -> Array:
    parts = zip(terms, value.parts or (value,), strict=True)
    arrays = [flows.gradient(each, part.shape) for each, part in parts]
    return value.assemble(arrays) if value.assemble else arrays[0]


def _values(call: Call, side: Side) -> dict[Slot, Value]:
    return call.inputs if side == "input" else call.outputs


def _contents(values: dict[Slot, Value]) -> set[int]:
    return {value.content for value in values.values()}


def _is_spread(value: Value) -> bool:
    """One side has it once and the other for each sample, so that their gradients differ."""
    if len(value.parts) != 1:
        return False
    (whole,) = value.parts
    if whole.parts or len(whole.shape) != len(value.shape):
        return True
    return any(a != b and 1 in (a, b) for a, b in zip(whole.shape, value.shape, strict=True))

"""The part of the port's graph that made a gradient: all between it and the next right ones."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from parity.gradients.passes import Backward, Suspect, Target, scope_of
from parity.runs.trace import Frame, Site


@dataclass
class Region:
    target: Target
    gates: list[Site] = field(default_factory=list)
    """Those inside it, whose gradients could not be checked."""
    frames: dict[Frame, int] = field(default_factory=dict)
    """The calls whose code lies in it, each with how doubtful its operators are."""
    suspects: list[Suspect] = field(default_factory=list)


class Graph:
    """Of a pass that was a survey."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward
        self._downstream: dict[Target, dict[Site | Suspect, int]] = defaultdict(dict)
        for source, targets in backward.upstream.items():
            for target, doubt in targets.items():
                self._downstream[target][source] = doubt

    def region(self, target: Target) -> Region:
        region, waiting = Region(target), [target]
        while waiting:
            here = waiting.pop(0)
            if isinstance(here, Site) and (scope := scope_of(here)):
                region.frames.setdefault(scope, 0)
            for source, doubt in self._downstream[here].items():
                if isinstance(source, Suspect):
                    region.suspects += [source] * (source not in region.suspects)
                    continue
                region.frames[source.supplier] = max(doubt, region.frames.get(source.supplier, 0))
                if not self._backward.is_settled(source) and source not in region.gates:
                    region.gates.append(source)
                    waiting.append(source)
        return region

    def beyond(self, site: Site, backward: Backward) -> set[Target]:
        """All that the gradient from here reaches in that pass, up to the right ones."""
        found: set[Target] = set()
        waiting = [site]
        while waiting:
            for target in self._backward.upstream.get(waiting.pop(), {}).keys() - found:
                found.add(target)
                if isinstance(target, Site) and not backward.is_settled(target):
                    waiting.append(target)
        return found

"""The isolated backward pass, and the further ones that test what it finds wrong.

A wrong gradient has four innocent explanations: rounding that the reference suffers too, a kink, an
inexact kernel, and a tensor that the two models use in different but equivalent ways. A port that
agrees everywhere needs no trial, and a trial that raises shows nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from parity.errors import ModelError, ParityError, summarise
from parity.gradients.kinks import SameKinks
from parity.gradients.parameters import Parameters
from parity.gradients.passes import Backward, Course, Rig, Suspect, Target, scope_of
from parity.gradients.regions import Graph
from parity.gradients.reruns import Reruns
from parity.gradients.tolerance import Reading, Tolerance
from parity.records import Array, Node, Weight
from parity.runs.trace import Frame, Launch, Site

_ROUNDS = 5
_MOST_CURES = 6


@dataclass(frozen=True)
class KernelEffect:
    frame: Frame
    kernel: Launch
    reading: Reading | None
    """What was wrong before the kernel was made exact."""


@dataclass
class Trials:
    rig: Rig
    parameters: Parameters
    reruns: Reruns
    reset: Callable[[], None]
    """Undoes what a pass has left in the port's attributes."""
    forget: Callable[[], None]
    """Drops MindSpore's cached backward graphs, which may have been built for other shapes."""
    kernels: list[KernelEffect] = field(default_factory=list)

    def isolate(self) -> Backward:
        """The pass whose failures are all real."""
        inexact = {site.item.maker for site, _ in self.rig.trace.inexact if site.item.maker}
        found = (self._attempt(Course(exact=inexact)) if inexact else None) or self._plainly()
        self.parameters.pair(found.parameters)
        found.readings |= self.read(found.parameters, self.rig.tolerance)
        self.kernels += [KernelEffect(f, k, None) for f, k in found.kernels.items() if f]
        if found.failures:
            self._allow_for_noise(found)
        if found.failures:
            self.forget()
            silent = {site for site in found.gates if site in found.readings} - found.reached
            if not (survey := self.run(replace(found.course, forced=silent, surveys=True))):
                return found
            found = survey
        if found.failures:
            found = self._with_same_kinks(found)
        if found.failures:
            found = self._with_exact_kernels(found)
        return self._drop_harmless(found)

    def run(self, course: Course) -> Backward | None:
        """None if the port raises under this treatment."""
        found = self._attempt(course)
        if found and course.isolates:
            found.readings |= self.read(found.parameters, self.rig.tolerance)
        return found

    def run_freely(self) -> dict[Weight, Array] | None:
        """Once more, and from a clean state."""
        self.reset()
        self.forget()
        port = self.rig.port
        with suppress(ModelError):
            return port.differentiate(self.rig.bench.feed.for_model(port), self.rig.objective)[1]
        return None

    def read(self, gradients: dict[Weight, Array], tolerance: Tolerance) -> dict[Target, Reading]:
        return {
            each.weight: tolerance.read(
                each.due, each.judged(gradients[each.weight]), each.owners[0]
            )
            for each in self.parameters.trainable
            if each.due
        }

    def cures(self, found: Backward) -> dict[Target, list[Suspect]]:
        """The suspects without which each failure is gone. One pass tries many regions."""
        graph = Graph(found)
        untried = {target: _choices(graph.region(target).suspects) for target in found.failures}
        cured: dict[Target, list[Suspect]] = {}
        for _ in range(_MOST_CURES):
            chosen = _compatible({t: c for t, c in untried.items() if c and t not in cured})
            if not chosen:
                break
            lifted = {suspect for choice in chosen.values() for suspect in choice}
            trial = self.run(replace(found.course, lifted=lifted)) or found
            for target, choice in chosen.items():
                untried[target].remove(choice)
                if target in trial.readings and not trial.readings[target].is_wrong:
                    cured[target] = choice
        return cured

    def _attempt(self, course: Course) -> Backward | None:
        self.reset()
        try:
            return self.rig.run(course)
        except ModelError:
            self.forget()
            return None

    def _plainly(self) -> Backward:
        self.reset()
        try:
            return self.rig.run(Course())
        except ModelError as error:
            raise ParityError(
                "parity could not isolate the backward passes. The port differentiates by itself, "
                "but not with a gate between its cells, or not twice in a row: "
                f"{summarise(error.__cause__ or error)}\nUse compare_training, which sets no gates."
            ) from error

    def _allow_for_noise(self, found: Backward) -> None:
        tolerance = self.rig.tolerance
        tolerance.shaken = self.reruns.shaken(isolated=True)
        for target in found.failures:
            reading = found.readings[target]
            assert reading.found is not None
            found.readings[target] = tolerance.read(
                reading.due, reading.found, self.cell_of(target)
            )

    def cell_of(self, target: Target) -> Node | None:
        """The one whose limit holds for it."""
        if isinstance(target, Site):
            return scope.node if (scope := scope_of(target)) else None
        return self.parameters.of[target].owners[0]

    def _with_same_kinks(self, found: Backward) -> Backward:
        try:
            kinks = SameKinks(self.rig.bench, self.reruns.reference)
        except ModelError:
            return found
        if not kinks.operands:
            return found
        trial = self.run(replace(found.course, kinks=kinks)) or found
        return trial if len(trial.failures) <= len(found.failures) else found

    def _with_exact_kernels(self, found: Backward) -> Backward:
        graph = Graph(found)
        regions = [graph.region(target) for target in found.failures]
        frames = {frame for region in regions for frame in region.frames}
        trial = self.run(replace(found.course, exact={*found.course.exact, *frames})) or found
        failures = set(trial.failures)
        cured = [region for region in regions if region.target not in failures]
        for region in cured:
            effects = [
                KernelEffect(frame, kernel, found.readings[region.target])
                for frame in region.frames
                for key in (frame, *[None] * self.rig.port.parts[frame.node].has_bprop)
                if (kernel := trial.kernels.get(key))
            ]
            self.kernels += sorted(effects, key=lambda effect: effect.kernel.figure)[-1:]
        return trial if cured else found

    def _drop_harmless(self, found: Backward) -> Backward:
        """Let wrong gradients through. One is harmless if all that it reaches is the better for it.

        A real fault spoils all before it, so each round confirms the last ones in the model, and
        the next round replaces those.
        """
        doubtful = [target for target in found.failures if _is_inner(target)]
        graph, real, harmless = Graph(found), set[object](), set[Target]()
        for _ in range(_ROUNDS):
            doubtful = [site for site in doubtful if _pattern(site) not in real]
            if not doubtful:
                break
            left = {site for site in found.gates if _is_inner(site) and _pattern(site) not in real}
            if not (trial := self.run(replace(found.course, leaves=left))):
                break
            reach = {s: graph.beyond(s, trial) for s in doubtful if isinstance(s, Site)}
            failures = set(trial.failures)
            for site, reached in reach.items():
                if all(_is_nearer(trial, found, target) for target in reached & failures):
                    harmless |= {site, *(t for t in reached if _is_left(t, trial))}
            doubtful = [site for site in reach if site not in harmless]
            spoilt = {target for site in reach if site not in harmless for target in reach[site]}
            real |= {_pattern(site) for site in doubtful if site not in spoilt}
        if not harmless:
            return found
        return self.run(replace(found.course, leaves=harmless)) or found


def _is_inner(target: Target) -> bool:
    """Rather than a parameter or an input, whose gradients are what counts in the end."""
    return isinstance(target, Site) and not (target.side == "input" and not target.frame.parent)


def _is_nearer(trial: Backward, found: Backward, target: Target) -> bool:
    """It is wrong for another reason as well, and the replacement only made it worse."""
    return target in found.readings and trial.readings[target].gap < found.readings[target].gap


def _is_left(target: Target, trial: Backward) -> bool:
    return _is_inner(target) and target in trial.readings and trial.readings[target].is_wrong


def _pattern(site: Target) -> object:
    assert isinstance(site, Site)
    return site.frame.node.pattern, site.frame.node.name, site.side, site.slot


def _choices(suspects: list[Suspect]) -> list[list[Suspect]]:
    """Each alone, then those of one line or one class, those of one call, and all."""
    suspects = [suspect for suspect in suspects if suspect.device != "copy"]
    groups: dict[object, list[Suspect]] = {}
    for suspect in suspects:
        groups.setdefault((suspect.frame.node.kind, suspect.place), []).append(suspect)
    for suspect in suspects:
        groups.setdefault(suspect.frame, []).append(suspect)
    choices = [*([suspect] for suspect in suspects[: _MOST_CURES - 2]), *groups.values(), suspects]
    return [list(choice) for choice in dict.fromkeys(map(tuple, choices)) if choice]


def _compatible(untried: dict[Target, list[list[Suspect]]]) -> dict[Target, list[Suspect]]:
    """A choice for as many failures as can be tried in one pass, with nothing else lifted there."""
    chosen: dict[Target, list[Suspect]] = {}
    verdicts: dict[Suspect, bool] = {}
    for target, choices in untried.items():
        for choice in choices:
            wanted = {suspect: suspect in choice for other in choices for suspect in other}
            if all(verdicts.get(suspect, lifted) == lifted for suspect, lifted in wanted.items()):
                chosen[target] = choice
                verdicts |= wanted
                break
    return chosen

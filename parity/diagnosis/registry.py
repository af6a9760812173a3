"""The diagnosers to try: the caller's, those that packages register, then parity's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from parity.diagnosis.scene import Mistake, Scene
from parity.errors import UsageError, origin, summarise

Diagnoser = Callable[[Scene], Iterable[Mistake]]

_SPILLING = ("head-layout", "axis")
GROUP = "parity.diagnosers"


def with_installed(given: Sequence[Diagnoser]) -> Callable[[], list[Diagnoser]]:
    """Checks the caller's now. The others are loaded when a comparison first fails."""
    if not isinstance(given, list | tuple) or not all(map(callable, given)):
        raise UsageError(
            "diagnosers must be a list of functions, each of which takes a parity.Scene and yields "
            f"parity.Mistake objects; this is {given!r}."
        )
    return lambda: [*given, *_installed()]


@cache
def _installed() -> list[Diagnoser]:
    from parity.diagnosis.mistakes import DIAGNOSERS

    return [*map(_loading, entry_points(group=GROUP)), *DIAGNOSERS]


def _loading(point: EntryPoint) -> Diagnoser:
    """One that cannot be imported fails as one that raises does, and costs no result."""

    def diagnoser(scene: Scene) -> Iterator[Mistake]:
        yield from point.load()(scene)

    diagnoser.__name__ = point.name
    return diagnoser


class Search:
    """Tries each diagnoser, and first what was right for the same layer of another block."""

    def __init__(self, diagnosers: Sequence[Diagnoser]) -> None:
        self.notes: list[str] = []
        self._diagnosers = diagnosers
        self._found: dict[str, tuple[Diagnoser, str, list[float]]] = {}

    def reproduced(self, scene: Scene, layer: str, in_full: bool) -> Mistake | None:
        if layer in self._found:
            diagnoser, evidence, constants = self._found[layer]
            scene.constants[:] = constants
            if mistake := self._first(scene, diagnoser, evidence):
                return mistake
            scene.constants.clear()
        for diagnoser in self._diagnosers if in_full else ():
            if mistake := self._first(scene, diagnoser):
                self._found[layer] = diagnoser, mistake.evidence, scene.constants[-1:]
                return mistake
        return None

    def _first(
        self, scene: Scene, diagnoser: Diagnoser, evidence: str | None = None
    ) -> Mistake | None:
        try:
            for mistake in diagnoser(scene) or ():
                if not isinstance(mistake, Mistake):
                    raise UsageError(f"It must yield parity.Mistake objects, not {mistake!r}.")
                is_due, spills = (
                    evidence in (None, mistake.evidence),
                    mistake.cause in _SPILLING,
                )
                if is_due and scene.reproduces(mistake.changes, spills):
                    return mistake
        except Exception as error:
            name = getattr(diagnoser, "__name__", repr(diagnoser))
            raised = f"{summarise(error)} {origin(error)}".strip()
            self.notes.append(f"The diagnoser {name} was left out, as it raised {raised}")
        return None

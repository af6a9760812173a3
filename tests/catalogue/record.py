"""What the catalogue holds about a fault."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field

from tests.catalogue.subjects import Bundled, Zoo, compare


@dataclass(frozen=True)
class Fault:
    name: str
    subject: Bundled | Zoo
    """The correct port."""
    seed: Callable | dict
    """A function of the port and an ``ExitStack`` for undoing, or the switches of a zoo port."""
    where: str | list[str]
    cause: str
    _: KW_ONLY
    words: tuple[str, ...] = ()
    """What the explanation must contain."""
    also: Mapping[str, str] = field(default_factory=dict)
    """Other causes that are right, each with why the numbers cannot tell it from ``cause``."""
    dtype: str = "float32"
    """``float16`` for a fault that a float32 run does not have."""

    @property
    def culprits(self):
        return sorted([self.where] if isinstance(self.where, str) else self.where)

    @property
    def causes(self):
        return {self.cause, *self.also}

    @contextmanager
    def seeded(self):
        """The reference, a fresh port with the fault, and their inputs."""
        if isinstance(self.seed, dict):
            yield self.subject.build(self.seed)
            return
        reference, port, inputs = self.subject.build()
        with ExitStack() as undo:
            self.seed(port, undo)
            yield reference, port, inputs

    def compare(self, dtype=None):
        with self.seeded() as models:
            return compare(self.subject, models, dtype or self.dtype)

    def missing_words(self, culprit):
        return [word for word in self.words if word.lower() not in culprit.explanation.lower()]


def switched(name, family, switch, blocks, cause, **more):
    """A fault that a zoo port has built in. ``blocks`` is None for one outside the blocks."""
    paths = (family.TOP_CULPRITS if blocks is None else family.CULPRITS)[switch]
    paths, blocks = [paths] if isinstance(paths, str) else paths, blocks or ["top"]
    where = [path.replace("#", str(block)) for path in paths for block in blocks]
    return Fault(name, Zoo(family), {switch: blocks}, where, cause, **more)


def both(pattern):
    """A path in each block of a bundled port's small config."""
    return [pattern.replace("#", str(block)) for block in range(2)]

"""Draw cases with Hypothesis, the same ones for the same seed, and with nothing written."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import hypothesis
from hypothesis import configuration
from hypothesis import strategies as st

from parity.errors import UsageError
from parity.fuzzing.inputs import usual_lengths
from parity.fuzzing.space import Axis, Space, Values

_AT_ONCE = 10
_COIN = st.booleans()


def cases_in(space: Space, given: Values | None = None) -> st.SearchStrategy[Values]:
    """A case is empty where the rules leave none."""

    @st.composite
    def cases(draw: st.DrawFn) -> Values:
        def choose(axis: Axis, options: list[Any], settled: Values) -> Any:
            if axis.favoured:
                if draw(_COIN) and draw(_COIN):
                    options = sorted({*axis.favoured(settled)} & {*options}) or options
                elif not (draw(_COIN) and draw(_COIN) and draw(_COIN)):
                    options = usual_lengths(options)
            # Hypothesis mixes constants from the imported modules into its integers, so with those
            # a seed would give other cases under pytest than on the command line.
            while len(options) > 1:
                half = (len(options) + 1) // 2
                options = options[half:] if draw(_COIN) else options[:half]
            return options[0]

        return space.complete(given or {}, choose)

    return cases()


def drawn(space: Space, seed: int, given: Values | None = None) -> Iterator[Values]:
    """Cases without end. Each of Hypothesis's examples holds several.

    Most examples of a longer run are slight changes of the one before, and a case is too dear for
    that. The first example is always the simplest.
    """
    several = st.tuples(*[cases_in(space, given)] * _AT_ONCE)
    for turn in count():
        yield from examples(several, 2, f"{seed}/{turn}")[-1]


def examples(strategy: st.SearchStrategy[Any], most: int, seed: object) -> list[Any]:
    found: list[Any] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=most,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(example: Any) -> None:
        found.append(example)

    try:
        with _away_from_home():
            collect()
    except hypothesis.errors.HypothesisException as error:
        raise UsageError(f"A strategy in Fuzz(vary=) gives no values: {error} Widen it.") from error
    return found


@contextmanager
def _away_from_home() -> Iterator[None]:
    """Even without a database, Hypothesis keeps caches in the working directory."""
    before = vars(configuration).get("__hypothesis_home_directory")
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(before)

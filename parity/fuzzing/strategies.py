"""Hypothesis strategies: for `parity.Fuzz`, and for tests of your own."""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from parity.errors import UsageError
from parity.fuzzing.configs import Form
from parity.fuzzing.drawing import cases_in
from parity.fuzzing.fields import ACTIVATIONS, EPSILONS, ROPE_SCALINGS, add_config_axes
from parity.fuzzing.inputs import PADDINGS
from parity.fuzzing.space import Space, Values

__all__ = ["activations", "configs", "epsilons", "paddings", "rope_scalings"]


def configs(config: Any) -> st.SearchStrategy[Any]:
    """Small configs of the same class, as the fuzz suite draws them."""
    space, form = Space(), Form(config)
    add_config_axes(space, form)

    def build(values: Values) -> Any:
        try:
            return form.build(values) if values or not space.axes else None
        except Exception:  # the class does not take them
            return None

    return cases_in(space).map(build).filter(lambda built: built is not None)


def activations(*more: str) -> st.SearchStrategy[str]:
    return st.sampled_from((*ACTIVATIONS, *more))


def epsilons(*more: float) -> st.SearchStrategy[float]:
    return st.sampled_from((*EPSILONS, *more))


def paddings() -> st.SearchStrategy[str]:
    return st.sampled_from(PADDINGS)


def rope_scalings(*kinds: str) -> st.SearchStrategy[dict[str, Any] | None]:
    """No scaling, or one of these kinds: by default linear, dynamic, yarn and llama3."""
    known = {table["rope_type"]: table for table in ROPE_SCALINGS if table}
    for kind in set(kinds) - known.keys():
        raise UsageError(
            f"{kind!r} is none of {', '.join(known)}. Give its dict in a list instead."
        )
    return st.sampled_from([None, *(known[kind] for kind in kinds or known)])

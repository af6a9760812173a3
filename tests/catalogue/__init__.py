"""Seeded faults, each with its true culprits and cause. They are model-written and model-labelled.

A label says what is true of the fault, whatever parity makes of it. A fault whose cause is
``unknown`` is one that no known mistake describes.
"""

from tests.catalogue import (
    activations,
    attention,
    exotic,
    flow,
    masks,
    norms,
    numerics,
    operations,
    padding,
    positions,
    randomness,
    weights,
)

_THEMES = (
    weights,
    activations,
    norms,
    attention,
    masks,
    positions,
    padding,
    flow,
    operations,
    randomness,
    numerics,
    exotic,
)
FAULTS = [fault for theme in _THEMES for fault in theme.FAULTS]
assert len({fault.name for fault in FAULTS}) == len(FAULTS), "two faults have one name"

"""Every operator and default that is measured."""

from parity.frameworks import (
    operator_defaults,
    operator_elementwise,
    operator_layers,
    operator_reductions,
)

OPERATORS = (
    *operator_layers.OPERATORS,
    *operator_reductions.OPERATORS,
    *operator_elementwise.OPERATORS,
)
DEFAULTS = operator_defaults.DEFAULTS

"""Give a declared port its reference's weights, or find how it would get them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from parity.capture.inputs import Inputs
from parity.configs.reading import is_config
from parity.errors import ParityError, UsageError
from parity.harness.port import Port
from parity.migration.loading import Transfer
from parity.migration.mapping import WeightMapping


def load_declared(
    declared: Port, reference: Any, port: Any, inputs: Inputs
) -> WeightMapping | None:
    """The result is None if the declaration loads the port without a mapping."""
    from parity.frameworks import mindspore_side, torch_side

    if declared.weights is None:
        return None
    if not callable(declared.weights):
        transfer = _transfer(declared, reference, port, inputs)
        transfer.load()
        return transfer.mapping
    state = declared.weights(torch_side.TorchAdapter(reference).state())
    if not isinstance(state, Mapping):
        raise UsageError(
            f"Port {declared.name!r}: the weights function returned {state!r:.40}. "
            "Return a dict from the port's parameter names to arrays."
        )
    mindspore_side.load_state(port, state)
    return None


def mapping_for(declared: Port, config: Any) -> WeightMapping:
    """The mapping at this config. It is sought on a small model, and checked on the real shapes."""
    from parity.configs.shrinking import shrink
    from parity.harness.cases import Case

    def find(config: Any) -> WeightMapping:
        return _transfer(declared, *Case(replace(declared, config=config)).build_unloaded()).mapping

    if is_config(config):
        with suppress(ParityError):  # the real size then gives the error, or a mapping after all
            small, real = (
                find(shrink(config, keep_heads=True)),
                Case(replace(declared, config=config)),
            )
            checked = Transfer(real.build_reference(), real.build_port(), None, small).mapping
            if all(name in small.unused or small.expects_unused(name) for name in checked.unused):
                return replace(checked, notes=small.notes)
    return find(config)


def _transfer(declared: Port, reference: Any, port: Any, inputs: Inputs) -> Transfer:
    rules = None if callable(declared.weights) else declared.weights
    return Transfer(reference, port, inputs, rules, keep_names=True)

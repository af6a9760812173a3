"""Give a declared port its reference's weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from parity.capture.inputs import Inputs
from parity.errors import UsageError
from parity.harness.port import Port
from parity.loading import Transfer
from parity.migration.mapping import WeightMapping
from parity.records import Array


def load_declared(
    declared: Port, reference: Any, port: Any, inputs: Inputs
) -> WeightMapping | None:
    """The result is None if the declaration loads the port without a mapping."""
    from parity.frameworks import torch_side

    if declared.weights is None:
        return None
    if not callable(declared.weights):
        transfer = transfer_for(declared, reference, port, inputs)
        transfer.load()
        return transfer.mapping
    load_function(declared, port, torch_side.TorchAdapter(reference).state())
    return None


def load_function(declared: Port, port: Any, theirs: dict[str, Array]) -> None:
    """Load the port with what its weights function makes of the reference's state dict."""
    from parity.frameworks import mindspore_side

    assert callable(declared.weights)
    state = declared.weights(theirs)
    if not isinstance(state, Mapping):
        raise UsageError(
            f"Port {declared.name!r}: the weights function returned {state!r:.40}. "
            "Return a dict from the port's parameter names to arrays."
        )
    mindspore_side.load_state(port, state)


def transfer_for(declared: Port, reference: Any, port: Any, inputs: Inputs) -> Transfer:
    rules = None if callable(declared.weights) else declared.weights
    return Transfer(reference, port, inputs, rules, keep_names=True)

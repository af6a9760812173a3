"""Give a declared port its reference's weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from parity.capture.inputs import Inputs
from parity.errors import UsageError
from parity.harness.port import Port


def load_declared(declared: Port, reference: Any, port: Any, inputs: Inputs) -> None:
    from parity.frameworks import mindspore_side, torch_side

    if declared.weights is None:
        return
    state = declared.weights(torch_side.TorchAdapter(reference).state())
    if not isinstance(state, Mapping):
        raise UsageError(
            f"Port {declared.name!r}: the weights function returned {state!r:.40}. "
            "Return a dict from the port's parameter names to arrays."
        )
    mindspore_side.load_state(port, state)

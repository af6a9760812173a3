"""The noise floor of a recording.

A live comparison runs the reference in half precision with just those tensors replaced that the
port shows. A recording was made before any port was seen, so it has one such run, in which the
tensors around each layer with weights were replaced.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from parity.precision.noise import DRAWS
from parity.recordings.index import Half
from parity.records import Call, Node, Recording, Shape
from parity.runs.probing import spreads_for, synthetic

if TYPE_CHECKING:
    from parity.live import Live


def half_of(
    reference: Live,
    dtype: str,
    recording: Recording,
    probed: Mapping[tuple[Node, Shape], Call],
    modules: Mapping[Node, int],
) -> Half:
    anchors = {
        value.content
        for call in recording.calls
        if any(weight.required for weight in call.weights)
        for value in (*call.inputs.values(), *call.outputs.values())
    }
    probes = []
    with reference.answering():
        for (node, shape), call in probed.items():
            for spread in spreads_for(call):
                with suppress(Exception):  # it takes only its real shape
                    error = reference.half_error(node, synthetic(shape, spread), spread, dtype)
                    probes.append((modules[node], spread, error))
    return Half(
        reference.errors_in(dtype, recording, None, DRAWS),
        reference.errors_in(dtype, recording, anchors, DRAWS),
        sorted(anchors),
        sorted(reference.narrow_in(dtype)),
        probes,
    )


def own_errors(half: Half, recording: Recording, replaced: Collection[int]) -> dict[int, float]:
    """A tensor is also allowed the errors of those before it that the port does not show."""
    errors: dict[int, float] = {}
    anchors, carried = set(half.anchors), 0.0
    for content in dict.fromkeys(value.content for value in recording.values):
        if (own := half.isolated.get(content)) is not None:
            errors[content] = min(math.hypot(own, carried), max(own, half.free.get(content, own)))
            if content in anchors:
                carried = 0.0 if content in replaced else errors[content]
    return errors

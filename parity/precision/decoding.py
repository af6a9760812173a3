"""The noise floor of a decoder's logits."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.capture.recorder import record
from parity.frameworks.adapter import Arguments
from parity.precision.gauging import errors_in_half
from parity.precision.noise import NoiseFloor
from parity.records import Noise, Value

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter


def noise_of_results(reference: TorchAdapter, calls: Iterable[Arguments], dtype: str) -> Noise:
    """Over these full passes: the largest error of a result, and for own errors of any tensor.

    One step has too few logits for its own noise to be a steady figure, so all steps share this.
    """
    channels = {length for weight in reference.tensors for length in weight.shape}
    inner = last = 0.0
    for arguments in calls:
        feed = Feed.of_arguments(arguments, [reference])
        recording = record(reference, feed, Padding(feed.named_arrays(reference), channels))
        try:
            floor = NoiseFloor(partial(errors_in_half, reference, feed), dtype)
            floor.measure_free(recording)
        finally:
            recording.release()
        results = (value.noise for _, value in trees.leaves(recording.result, Value))
        last = max([last, *(noise.accumulated for noise in results if noise)])
        inner = max(inner, floor.largest.accumulated)
    return Noise(dtype, inner, last)

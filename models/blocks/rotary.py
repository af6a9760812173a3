"""Rotary positions, and the ways to stretch them over a longer context.

The frequencies are rounded to float32 at each step, as the reference's are: a position multiplies
their last bit into the angle.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Settings = Mapping[str, Any]


def rotate(x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    """Turn channel i of each head with channel i + width / 2."""
    cos, sin = rotation
    first, second = ops.chunk(x, 2, -1)
    turned = ops.cat((-second, first), -1)
    return x * cos[:, None].astype(x.dtype) + turned * sin[:, None].astype(x.dtype)


def _plain(periods: Floats, rope: Settings, config: Any) -> tuple[Floats, float]:
    return 1 / periods, 1.0


def _linear(periods: Floats, rope: Settings, config: Any) -> tuple[Floats, float]:
    return 1 / periods / rope["factor"], 1.0


def _llama3(periods: Floats, rope: Settings, config: Any) -> tuple[Floats, float]:
    """A channel that turned seldom in the trained context is slowed, and a fast one is kept."""
    frequencies, low, high = 1 / periods, rope["low_freq_factor"], rope["high_freq_factor"]
    wavelengths = 1 / frequencies * (2 * math.pi)
    turns = 1 / wavelengths * np.float32(rope["original_max_position_embeddings"])
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 - kept) * frequencies / rope["factor"] + kept * frequencies, 1.0


def _yarn(periods: Floats, rope: Settings, config: Any) -> tuple[Floats, float]:
    """The same idea, with a ramp over the channels' indices, and larger cosines and sines."""
    trained = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    factor = rope.get("factor") or config.max_position_embeddings / trained
    half = len(periods)
    start, end = (
        half * math.log(trained / (2 * math.pi * turns), _base(rope, config))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * half - 1)
    kept = 1 - np.clip((np.arange(half, dtype=np.float32) - start) / (end - start or 1e-3), 0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    over, under = rope.get("mscale"), rope.get("mscale_all_dim")
    gain = rope.get("attention_factor")
    if gain is None:
        gain = (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept, gain


SCALINGS: dict[str, Callable[[Floats, Settings, Any], tuple[Floats, float]]] = {
    "default": _plain,
    "linear": _linear,
    "dynamic": _plain,  # until the input is too long
    "yarn": _yarn,
    "llama3": _llama3,
}
"""From each channel's positions per radian to its frequency, and a gain for cosines and sines."""


def _base(rope: Settings, config: Any) -> float:
    return float(rope.get("rope_theta") or config.rope_theta)


class Rotary(nn.Cell):
    """From (batch, length) positions to cosines and sines, each (batch, length, head width)."""

    def __init__(self, config: Any, head_width: int) -> None:
        super().__init__()
        # transformers 4 has rope_scaling, with rope_theta beside it.
        rope = getattr(config, "rope_parameters", getattr(config, "rope_scaling", None)) or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind not in SCALINGS:
            raise ValueError(f"The rope type {kind!r} is none of {', '.join(SCALINGS)}.")
        self.base = _base(rope, config)
        exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
        periods = (self.base ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, self.gain = SCALINGS[kind](periods, rope, config)
        self.frequencies = Tensor(frequencies, ms.float32)
        self.dynamic = kind == "dynamic"
        if self.dynamic:
            self.factor, self.trained = float(rope["factor"]), config.max_position_embeddings
            self.exponents, self.power = Tensor(exponents), head_width / (head_width - 2)

    def stretched(self, positions: Tensor) -> Tensor:
        """Past the trained length, the base grows with the furthest position of this call."""
        length = ops.maximum(positions.max() + 1, float(self.trained))
        stretch = self.factor * length / self.trained - (self.factor - 1)
        return 1 / ops.pow(self.base * ops.pow(stretch, self.power), self.exponents)

    def construct(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = position_ids.astype(ms.float32)
        frequencies = self.stretched(positions) if self.dynamic else self.frequencies
        angles = positions[:, :, None] * frequencies
        angles = ops.cat((angles, angles), -1)
        return ops.cos(angles) * self.gain, ops.sin(angles) * self.gain

"""Interpolation, one axis after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
}
_SHARPNESS = -0.75


def _cubic(gap: Any) -> Any:
    near = ((_SHARPNESS + 2) * gap - _SHARPNESS - 3) * gap**2 + 1
    return np.where(gap <= 1, near, _SHARPNESS * (((gap - 5) * gap + 8) * gap - 4))


def _along(array: Any, axis: int, count: int, step: float, mode: str, corners: bool) -> Any:
    """``step`` is how far apart the new elements lie among the old."""
    old = array.shape[axis]
    if mode.startswith("nearest"):
        places = (np.arange(count) + (mode != "nearest") / 2).astype(np.float32) * np.float32(step)
        return array.take(places.astype(np.intp), axis, mode="clip")
    places = np.linspace(0, old - 1, count) if corners else (np.arange(count) + 0.5) * step - 0.5
    total, is_cubic = 0, mode == "bicubic"
    for offset in range(-1, 3) if is_cubic else range(2):
        taps = np.floor(places).astype(np.intp) + offset
        gap = np.abs(places - taps).reshape(-1, *[1] * (array.ndim - 1 - axis))
        total += array.take(taps, axis, mode="clip") * (_cubic(gap) if is_cubic else 1 - gap)
    return total


def _interpolation(mode: str) -> Callable[..., Any]:
    def operator(
        input: Any,
        output_size: Sequence[int] | None,
        scale_factors: Sequence[float] | None,
        align_corners: bool = False,
    ) -> Any:
        for axis, old in enumerate(input.shape[2:]):
            if scale_factors:
                count, step = int(old * scale_factors[axis]), 1 / scale_factors[axis]
            else:
                assert output_size
                count, step = output_size[axis], old / output_size[axis]
            input = _along(input, axis + 2, count, step, mode, align_corners)
        return input

    return operator


OPERATORS = {name: _interpolation(mode) for name, mode in MODES.items()}

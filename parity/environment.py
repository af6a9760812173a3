"""Name what really ran."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING

import numpy as np

import parity
from parity.emulation.ledger import noted
from parity.result import Environment, Result

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter
    from parity.frameworks.torch_side import TorchAdapter


def versions(*packages: str) -> dict[str, str]:
    """Of parity, Python, NumPy, and those of the packages that have been imported."""
    return {
        "parity": parity.__version__,
        "python": sys.version.split()[0],
        "numpy": np.__version__,
        **{name: str(module.__version__) for name in packages if (module := sys.modules.get(name))},
    }


def environment_of(theirs: TorchAdapter, ours: MindSporeAdapter, dtype: str) -> Environment:
    return Environment(
        device=ours.device,
        dtype=dtype,
        mode=ours.mode,
        reference_device=theirs.device,
        reference_dtype=theirs.dtype or "float32",
        versions=versions("torch", "mindspore", "transformers"),
    )


def listing_emulated[**P](comparison: Callable[P, Result]) -> Callable[P, Result]:
    """Make its result list the operators that were emulated during the call."""

    @wraps(comparison)
    def compare(*arguments: P.args, **options: P.kwargs) -> Result:
        with noted() as names:
            result = comparison(*arguments, **options)
        return replace(result, environment=replace(result.environment, emulated=sorted(names)))

    return compare

"""`Training`: how a declared port is trained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Loss = Callable[[Any], Any]
"""From a model's result to a scalar tensor."""


@dataclass(frozen=True, kw_only=True)
class Training:
    loss: Loss | tuple[Loss, Loss] | None = None
    """One function for both sides, or the reference's and the port's."""

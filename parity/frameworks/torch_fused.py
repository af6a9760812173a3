"""Open up torch's fused attention, which shows none of the tensors that a port's cells may."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode


def opened(mode: TorchFunctionMode, function: Any, args: Any, kwargs: Any) -> Any:
    """Call one of ``nn.functional``'s Python functions so that the mode sees what it calls."""
    with mode, patch.object(torch.nn.functional, "has_torch_function", lambda tensors: False):
        return function(*args, **kwargs)


class Attention(NamedTuple):
    """The arguments of ``scaled_dot_product_attention``."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def on_host(self) -> Attention:
        """With all that `probabilities` takes."""
        mask = None if self.attn_mask is None else self.attn_mask.cpu()
        return self._replace(query=self.query.cpu(), key=self.key.cpu(), attn_mask=mask)

    def for_each_head(self, shared: Any) -> Any:
        if not self.enable_gqa:
            return shared
        return shared.repeat_interleave(self.query.shape[-3] // shared.shape[-3], -3)

    def probabilities(self, step: Callable[[str, Any], Any]) -> Any:
        """``step`` gets each result on the way with its name, and gives what to go on with."""
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = step("products", self.query @ self.for_each_head(self.key).transpose(-1, -2))
        scores, mask = step("scores", scores * scale), self.attn_mask
        if self.is_causal:
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if mask is not None:
            keeps = mask.dtype == torch.bool
            masked = scores.masked_fill(~mask, -math.inf) if keeps else scores + mask
            scores = step("masked scores", masked)
        return step("probabilities", scores.softmax(-1).nan_to_num())

"""Ascend's fused attention operators, as MindSpore documents them.

The limits on sizes and dtypes are not enforced, so that a port can run on a small config.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from parity.errors import DeviceError

_UNLIMITED = 2**31 - 1
_DEFAULT, _WHOLE_MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX = range(6)
_COMPRESSED = 2048
_COPIES = 8
"""The softmax's maximum and sum come in this many copies."""


@dataclass(frozen=True)
class _Rules:
    """What is added to the scores, and which of them are discarded."""

    scale: float
    mask: Any = None
    shift: Any = None
    mode: int = _WHOLE_MASK
    before: int = _UNLIMITED
    after: int = _UNLIMITED
    keep: float = 1.0

    def hidden(self, queries: int, keys: int) -> Any:
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        if self.mode in (_TOP_LEFT, _BOTTOM_RIGHT, _BAND):
            self._require_triangle()
            ahead -= (keys - queries) * (self.mode != _TOP_LEFT)
            return self._outside(ahead) if self.mode == _BAND else ahead > 0
        if self.mode not in (_DEFAULT, _WHOLE_MASK, _PREFIX):
            raise ValueError(f"sparse_mode {self.mode} is not implemented on Ascend.")
        if self.mask is None:
            return torch.zeros(queries, keys, dtype=torch.bool)
        mask = (self.mask[:, None] if self.mask.ndim == 3 else self.mask).bool()
        if mask.shape[-2] < queries or mask.shape[-1] < keys:
            raise ValueError(f"attn_mask is {tuple(mask.shape)}, for {queries} by {keys} scores.")
        mask = mask[..., :queries, :keys]
        return mask | self._outside(ahead) if self.mode == _DEFAULT else mask

    def _outside(self, ahead: Any) -> Any:
        return (ahead > self.after) | (-ahead > self.before)

    def _require_triangle(self) -> None:
        shape = _COMPRESSED, _COMPRESSED
        fits = self.mask is not None and self.mask.shape[-2:] == shape
        if not fits or (self.mask.bool() != torch.ones(shape, dtype=torch.bool).triu(1)).any():
            raise ValueError(
                f"With sparse_mode {self.mode}, attn_mask must be {shape}, and true just above "
                "its diagonal."
            )

    def of_sample(self, index: int) -> _Rules:
        def part(tensor: Any) -> Any:
            is_batched = tensor is not None and tensor.ndim > 2 and len(tensor) > 1
            return tensor[index : index + 1] if is_batched else tensor

        return replace(self, mask=part(self.mask), shift=part(self.shift))


def _attend(query: Any, key: Any, value: Any, rules: _Rules) -> tuple[Any, Any]:
    """The output and the scores. Tensors are (batch, heads, positions, head size)."""
    wide = torch.promote_types(query.dtype, torch.float32)
    group = query.shape[1] // key.shape[1]
    key, value = (tensor.to(wide).repeat_interleave(group, 1) for tensor in (key, value))
    scores = query.to(wide) @ key.mT * rules.scale
    queries, keys = scores.shape[-2:]
    if rules.shift is not None:
        scores = scores + rules.shift[..., :queries, :keys]
    scores = scores.masked_fill(rules.hidden(queries, keys), torch.finfo(wide).min)
    weights = torch.dropout(scores.softmax(-1), 1 - rules.keep, rules.keep < 1)
    return (weights @ value).to(query.dtype), scores


def _by_head(query: Any, key: Any, value: Any, layout: str, heads: int, key_heads: int) -> Any:
    """The three as (batch, heads, positions, head size), and the way back for the output."""
    tensors = [query, key, value]
    if layout in ("BSH", "SBH"):
        size = query.shape[-1] // heads
        groups = key.shape[-1] // size
        tensors = [
            t.unflatten(-1, (n, -1)) for t, n in zip(tensors, (heads, groups, groups), strict=True)
        ]
    order = {"BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}.get(layout, (0, 2, 1, 3))
    tensors = [(t[None] if layout == "TND" else t).permute(order) for t in tensors]
    found = tensors[0].shape[1], tensors[1].shape[1]
    if found != (heads, key_heads or found[1]) or heads % found[1]:
        raise ValueError(f"It was told of {heads} and {key_heads} heads, and given {found}.")

    def back(output: Any) -> Any:
        output = output.permute(torch.tensor(order).argsort().tolist())
        if layout == "TND":
            return output.squeeze(0)
        return output.flatten(-2) if layout in ("BSH", "SBH") else output

    return *tensors, back


def _refuse_rest(given: dict[str, Any]) -> None:
    """Quantisation, paging and the like."""
    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            raise DeviceError(
                f"The emulated flash attention does not take {name}. Switch that feature off, or "
                "run on Ascend."
            )


def _training(query: Any, key: Any, value: Any, rules: _Rules, given: dict[str, Any]) -> Any:
    """The softmax's maximum and sum, an output that is reserved, and the attention."""
    layout, ends = given["input_layout"], (given["actual_seq_qlen"], given["actual_seq_kvlen"])
    _refuse_rest(given)
    query, key, value, back = _by_head(query, key, value, layout, given["head_num"], 0)
    if layout != "TND":
        ends = [query.shape[2]], [key.shape[2]]
    outputs, peaks, sums = [], [], []
    for rows, columns in zip(*(pairwise([0, *end]) for end in ends), strict=True):
        seen = slice(None), slice(None), slice(*columns)
        output, scores = _attend(query[:, :, slice(*rows)], key[seen], value[seen], rules)
        outputs.append(output)
        peaks.append(scores.detach().amax(-1, keepdim=True))
        sums.append((scores.detach() - peaks[-1]).exp().sum(-1, keepdim=True))
    statistics = [torch.cat(part, 2).float().expand(-1, -1, -1, _COPIES) for part in (peaks, sums)]
    statistics = [back(part) if layout == "TND" else part for part in statistics]
    return *statistics, query.new_zeros(()), back(torch.cat(outputs, 2))


def _sparse(given: dict[str, Any]) -> tuple[int, int, int]:
    return given["sparse_mode"], given["pre_tokens"], given["next_tokens"]


def _flash(query: Any, key: Any, value: Any, attn_mask: Any, real_shift: Any, **given: Any) -> Any:
    rules = _Rules(given["scale_value"], attn_mask, real_shift, *_sparse(given), given["keep_prob"])
    return _training(query, key, value, rules, given)


def _speed(query: Any, key: Any, value: Any, atten_mask: Any, pse: Any, **given: Any) -> Any:
    if given["pse_type"] > 1 or given["q_start_idx"] or given["kv_start_idx"]:
        raise DeviceError(
            "The emulated flash attention generates no position bias. Pass it as pse."
        )
    if pse is not None and given["pse_type"] == 1:
        pse = pse.float() * given["scale"]
    rules = _Rules(given["scale"], atten_mask, pse, *_sparse(given), given["keep_prob"])
    *statistics, output = _training(query, key, value, rules, given)
    return output, *statistics, *torch.zeros(3, dtype=torch.int64)


def _inference(
    query: Any, key: Any, value: Any, rules: _Rules, lengths: tuple[Any, Any], given: dict[str, Any]
) -> tuple[Any, Any]:
    """The attention, and the log of the softmax's sum. Queries past their length give zeros."""
    _refuse_rest(given)
    heads = given["num_heads"], given["num_key_value_heads"] or given["num_heads"]
    key, value = (torch.cat(t) if isinstance(t, tuple | list) else t for t in (key, value))
    query, key, value, back = _by_head(query, key, value, given["input_layout"], *heads)
    output = query.new_zeros(*query.shape[:3], value.shape[3])
    log_sum = torch.zeros(*query.shape[:3], 1)
    for index in range(len(query)):
        rows, columns = (
            (slice(index, index + 1), slice(None), slice(_length(of, index))) for of in lengths
        )
        output[rows], scores = _attend(
            query[rows], key[columns], value[columns], rules.of_sample(index)
        )
        log_sum[rows] = scores.logsumexp(-1, keepdim=True)
    return back(output), log_sum


def _length(lengths: Any, index: int) -> int | None:
    return None if lengths is None else int(lengths[index if len(lengths) > 1 else 0])


def _full(query: Any, key: Any, value: Any, attn_mask: Any, pse_shift: Any, **given: Any) -> Any:
    lengths = given.pop("actual_seq_lengths"), given.pop("actual_seq_lengths_kv")
    rules = _Rules(given["scale_value"], attn_mask, pse_shift, *_sparse(given))
    return _inference(query, key, value, rules, lengths, given)


def _step(query: Any, key: Any, value: Any, attn_mask: Any, pse_shift: Any, **given: Any) -> Any:
    mask = None if attn_mask is None else attn_mask.reshape(len(attn_mask), 1, 1, -1)
    lengths = None, given.pop("actual_seq_lengths")
    return _inference(
        query, key, value, _Rules(given["scale_value"], mask, pse_shift), lengths, given
    )


def _fused(query: Any, **given: Any) -> Any:
    """It decodes if there is one query, and prefills otherwise."""
    if query.shape[2 if given["input_layout"] == "BNSD" else 1] == 1:
        given["actual_seq_lengths"] = given.pop("actual_seq_lengths_kv")
        output, log_sum = _step(query, **given)
    else:
        output, log_sum = _full(query, **given)
    return output, log_sum if given["softmax_lse_flag"] else torch.zeros(1)


FORMULAS: dict[str, Callable[..., Any]] = {
    "FlashAttentionScore": _flash,
    "FusedInferAttentionScore": _fused,
    "IncreFlashAttention": lambda **given: _step(**given)[0],
    "PromptFlashAttention": lambda **given: _full(**given)[0],
    "SpeedFusionAttention": _speed,
}

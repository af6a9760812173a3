"""Operators along an axis: softmax, cross entropy and the reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mindspore import mint, nn, ops
from torch.nn import functional as F

from parity.operators.inputs import MASKED_PROBES, Draw
from parity.operators.records import Function, Operator, Remedy
from parity.records import Array


def _scores(d: Draw) -> Sequence[Array]:
    return [d.data(2, 3, 8, d.length(13))]


def _rows(d: Draw) -> Sequence[Array]:
    return [d.data(12, d.length(771))]


def _untied(d: Draw) -> Sequence[Array]:
    return [d.distinct(12, d.length(37))]


def _labelled(d: Draw) -> Sequence[Array]:
    classes = d.length(101)
    labels = d.ids(classes, 12)
    labels[-1] = -100
    return d.data(12, classes), labels


def _shifted(x: Any) -> Any:
    return x - ops.stop_gradient(x.amax(-1, keepdims=True))


def _softmax(x: Any) -> Any:
    powers = ops.exp(_shifted(x))
    return powers / powers.sum(-1, keepdims=True)


def _log_softmax(x: Any) -> Any:
    shifted = _shifted(x)
    return shifted - ops.log(ops.exp(shifted).sum(-1, keepdims=True))


def _variance(x: Any) -> Any:
    return ops.square(x - x.mean(-1, True)).mean(-1)


def _floored(x: Any) -> Any:
    return ops.masked_fill(x, x == -torch.inf, -6e4)


def _logsumexp(x: Any) -> Any:
    largest = x.amax(-1)
    finite = ops.masked_fill(x, ops.isinf(largest)[..., None], 0.0)
    return ops.where(ops.isinf(largest), largest, ops.logsumexp(finite, -1))


def _nan_first(x: Any) -> Any:
    return ops.masked_fill(x, ops.isnan(x), torch.inf)


def _top(x: Any) -> int:
    return int(min(4, x.shape[-1]))


def _on_scores(name: str, reference: Function, port: Function, *remedies: Remedy) -> Operator:
    finite = Remedy(_FINITE, lambda x: port(_floored(x)))
    return Operator(name, _scores, reference, port, (finite, *remedies), MASKED_PROBES)


_FINITE = "mask once with a finite value, not with -inf"
_RANKED = "rank ops.masked_fill(x, ops.isnan(x), inf) instead"
_WRITTEN_OUT = Remedy("write it out: e = exp(x - x.amax(-1, True)); e / e.sum(-1, True)", _softmax)
_VARIANCE = Remedy("write it out: square(x - x.mean(-1, True)).mean(-1)", _variance)

OPERATORS = (
    _on_scores("ops.softmax", lambda x: x.softmax(-1), ops.softmax, _WRITTEN_OUT),
    _on_scores(
        "mint.softmax", lambda x: x.softmax(-1), lambda x: mint.softmax(x, -1), _WRITTEN_OUT
    ),
    _on_scores(
        "ops.log_softmax",
        lambda x: x.log_softmax(-1),
        ops.log_softmax,
        Remedy(
            "write it out: s = x - x.amax(-1, True); s - log(exp(s).sum(-1, True))", _log_softmax
        ),
    ),
    _on_scores(
        "ops.logsumexp",
        lambda x: x.logsumexp(-1),
        lambda x: ops.logsumexp(x, -1),
        Remedy("take x.amax(-1) for the rows where that is infinite", _logsumexp),
    ),
    Operator(
        "ops.cross_entropy",
        _labelled,
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
        lambda x, labels: ops.cross_entropy(x, labels, reduction="none"),
        [
            Remedy(
                _FINITE, lambda x, labels: ops.cross_entropy(_floored(x), labels, reduction="none")
            )
        ],
    ),
    Operator(
        "nn.CrossEntropyLoss",
        _labelled,
        lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
        lambda x, labels: nn.CrossEntropyLoss(label_smoothing=0.1)(x, labels),
    ),
    Operator("ops.sum", _rows, lambda x: x.sum(-1), lambda x: ops.sum(x, -1)),
    Operator(
        "ops.sum(dim=0)",
        lambda d: [d.data(d.length(4096), 5)],
        lambda x: x.sum(0),
        lambda x: ops.sum(x, 0),
    ),
    Operator("ops.mean", _rows, lambda x: x.mean(-1), lambda x: ops.mean(x, -1)),
    Operator(
        "ops.var",
        _rows,
        lambda x: x.var(-1, correction=0),
        lambda x: ops.var(x, -1),
        [_VARIANCE],
    ),
    Operator(
        "mint.var",
        _rows,
        lambda x: x.var(-1, correction=0),
        lambda x: mint.var(x, -1, correction=0),
        [Remedy("ops.var", lambda x: ops.var(x, -1)), _VARIANCE],
    ),
    Operator(
        "ops.cumsum",
        lambda d: [d.data(3, d.length(8192))],
        lambda x: x.cumsum(-1),
        lambda x: ops.cumsum(x, -1),
    ),
    Operator(
        "ops.amax",
        _untied,
        lambda x: x.amax(-1),
        lambda x: ops.amax(x, -1),
        [
            Remedy(
                "ops.masked_fill(result, ops.isnan(x).any(-1), nan)",
                lambda x: ops.masked_fill(ops.amax(x, -1), ops.isnan(x).any(-1), torch.nan),
            )
        ],
    ),
    Operator(
        "ops.argmax",
        _untied,
        lambda x: x.argmax(-1),
        lambda x: ops.argmax(x, -1),
        [Remedy(_RANKED, lambda x: ops.argmax(_nan_first(x), -1))],
        gradients=0,
    ),
    Operator(
        "ops.topk",
        _untied,
        lambda x: torch.topk(x, _top(x))[0],
        lambda x: ops.topk(x, _top(x))[0],
        [Remedy(_RANKED, lambda x: ops.gather_elements(x, 1, ops.topk(_nan_first(x), _top(x))[1]))],
    ),
)

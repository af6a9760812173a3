"""Why two losses differ although the logits agree: recompute them under each known mistake."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import logsumexp, softmax

from parity.records import Array
from parity.training.outcome import TrainingCulprit

_IGNORED = -100
_SAME = 4e-6
_MOST_LOGITS = 1 << 27
_REDUCTIONS = {
    "mean": "averages over the labels that count",
    "all": "averages over all positions, ignored ones too",
    "sum": "sums over the labels",
    "samples": "averages within each sample first",
    "batch": "divides the sum by the batch size",
}


@dataclass(frozen=True)
class _Form:
    shifted: bool = False
    padding: int = _IGNORED
    """The label that is ignored, besides -100."""
    smoothing: float = 0.0
    reduction: str = "mean"
    squashed: bool = False
    clamped: bool = False
    """-100 is taken for class 0."""


class _CrossEntropy:
    def __init__(self, logits: Array, labels: Array) -> None:
        self._logits = logits.reshape(len(labels), -1, logits.shape[-1])
        self._labels = labels.reshape(len(labels), -1)
        self._known: dict[bool, tuple[Array, Array, Array]] = {}

    def __call__(self, form: _Form) -> float:
        if form.squashed not in self._known:
            logits = softmax(self._logits, -1) if form.squashed else self._logits
            self._known[form.squashed] = logits, logsumexp(logits, -1), logits.mean(-1)
        logits, total, mean = self._known[form.squashed]
        labels = np.maximum(self._labels, 0) if form.clamped else self._labels
        if form.shifted:
            logits, total, mean, labels = logits[:, :-1], total[:, :-1], mean[:, :-1], labels[:, 1:]
        counts = (labels >= 0) & (labels != form.padding)
        chosen = np.take_along_axis(logits, np.where(counts, labels, 0)[..., None], -1)[..., 0]
        losses = (total - (1 - form.smoothing) * chosen - form.smoothing * mean) * counts
        if form.reduction == "samples":
            return float(np.mean(losses.sum(1) / np.maximum(counts.sum(1), 1)))
        divisors = {"mean": counts.sum(), "all": counts.size, "sum": 1, "batch": len(labels)}
        return float(losses.sum(dtype=np.float64) / max(divisors[form.reduction], 1))


def loss_culprit(
    due: float, found: float, outputs: list[Array], labels: Array | None
) -> TrainingCulprit | None:
    """``outputs`` are the reference's, on the batch that gave these two losses."""
    seen = f"The first loss is {found:.6g}; the reference's is {due:.6g}."
    for logits in (
        outputs if labels is not None and labels.dtype.kind in "iu" and labels.ndim else ()
    ):
        assert labels is not None
        if logits.shape[:-1] != labels.shape and logits.ndim > 2:
            logits = np.moveaxis(logits, 1, -1)
        if (
            logits.shape[:-1] == labels.shape
            and logits.size <= _MOST_LOGITS
            and labels.max() < logits.shape[-1]
        ):
            for cause, evidence, fix in _mistakes(
                _CrossEntropy(logits, labels), labels, due, found
            ):
                return TrainingCulprit("loss", cause, f"{evidence} {seen}", fix, 1)
    counts = {
        2,
        *(count for o in outputs if o.ndim for count in (o.size, len(o), o.size // len(o))),
    }
    for count in sorted(counts - {1}):
        for factor, spelt in ((count, f"{count} times"), (1 / count, f"1/{count} of")):
            if np.isclose(found, due * factor, 10 * _SAME, 0):
                evidence = f"The port's loss is {spelt} the reference's. {seen}"
                fix = (
                    "Reduce it as the reference does: reduction='mean' or 'sum', over the same "
                    "axes."
                )
                return TrainingCulprit("loss", "loss-reduction", evidence, fix, 1)
    return None


def _mistakes(
    loss: _CrossEntropy, labels: Array, due: float, found: float
) -> Iterator[tuple[str, str, str]]:
    last = labels.reshape(len(labels), -1)[:, -1]
    values, counts = np.unique(last, return_counts=True)
    paddings = dict.fromkeys([_IGNORED, 0, int(values[counts.argmax()])])
    forms = (_Form(*form) for form in product((False, True), paddings, (0.0, 0.1), ("mean", "sum")))
    if (theirs := next((f for f in forms if np.isclose(loss(f), due, _SAME, 0)), None)) is None:
        return
    ignore = f"Use ignore_index={theirs.padding}, and average over the other labels only."
    known = [
        *(
            (
                replace(theirs, padding=padding),
                "loss-padding",
                f"The port's loss ignores the label {padding}; the reference's ignores "
                f"{theirs.padding}.",
                ignore,
            )
            for padding in paddings
        ),
        (
            replace(theirs, clamped=True),
            "loss-padding",
            "The port's loss takes the label -100 for class 0; the reference's ignores it.",
            ignore,
        ),
        *(
            (
                replace(theirs, reduction=kind),
                "loss-padding" if kind == "all" else "loss-reduction",
                f"The port's loss {words}; the reference's {_REDUCTIONS[theirs.reduction]}.",
                f"Use ops.cross_entropy(logits, labels, ignore_index={theirs.padding}, "
                f"reduction={theirs.reduction!r}) on all positions at once.",
            )
            for kind, words in _REDUCTIONS.items()
        ),
        (
            replace(theirs, shifted=not theirs.shifted),
            "label-shift",
            f"Only the {'reference' if theirs.shifted else 'port'} scores each position against "
            "the next label.",
            "Use logits[:, :-1] and labels[:, 1:]."
            if theirs.shifted
            else "Do not shift the labels.",
        ),
        *(
            (
                replace(theirs, smoothing=share),
                "label-smoothing",
                f"The port smooths its labels by {share:g}; the reference by {theirs.smoothing:g}.",
                f"Use label_smoothing={theirs.smoothing}.",
            )
            for share in (0.0, 0.05, 0.1, 0.2)
        ),
        (
            replace(theirs, squashed=True),
            "double-softmax",
            "The port takes the cross-entropy of probabilities, so the softmax is applied twice.",
            "Give the loss the logits.",
        ),
    ]
    for form, *words in known:
        if form != theirs and np.isclose(loss(form), found, _SAME, 0):
            yield words[0], words[1], words[2]

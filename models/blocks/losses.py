"""The losses of the task heads."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

IGNORED = -100
"""A label that adds nothing to the loss, and does not count towards its mean."""

_PROBLEMS = ("regression", "single_label_classification", "multi_label_classification")


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over all labels. The classes are on the last axis."""
    rows = logits.reshape(-1, logits.shape[-1]).astype(ms.float32)
    targets = labels.reshape(-1).astype(ms.int32)  # MindSpore refuses int64
    return ops.cross_entropy(rows, targets, ignore_index=IGNORED)


class ClassificationLoss(nn.Cell):
    """The loss for ``config.problem_type``. Without one, the labels' number and dtype decide."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.problem = config.problem_type or ("regression" if config.num_labels == 1 else None)
        if self.problem not in (None, *_PROBLEMS):
            raise ValueError(f"The problem {self.problem!r} is none of {', '.join(_PROBLEMS)}.")

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.problem == "single_label_classification" or (
            self.problem is None and labels.dtype in (ms.int32, ms.int64)
        ):
            return cross_entropy(logits, labels)
        logits, targets = logits.astype(ms.float32), labels.astype(ms.float32).reshape(logits.shape)
        if self.problem == "regression":
            return ops.mse_loss(logits, targets)
        return ops.binary_cross_entropy_with_logits(logits, targets)

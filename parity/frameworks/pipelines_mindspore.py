"""Batches for MindSpore."""

from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
from mindspore import dataset

from parity.records import Array


def tensor_of(array: Array) -> Any:
    return ms.Tensor(array)


def dataset_of(rows: Callable[[], Iterator[tuple[Array, ...]]], columns: list[str]) -> Any:
    return dataset.GeneratorDataset(rows, columns, shuffle=False)

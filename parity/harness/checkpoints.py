"""The reference's weights: seeded ones, or a pretrained checkpoint."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import CheckpointError, summarise
from parity.frameworks.torch_side import TorchAdapter
from parity.harness.port import Port


def seed_weights(reference: TorchAdapter) -> None:
    """Give every weight distinct values of a size that makes each layer matter.

    A fresh model's norms are 1 and its biases 0, which hides a lost or swapped one, and its small
    matrices make attention nearly uniform, which hides a wrong scale.
    """
    rng = np.random.default_rng(0)
    for weight in reference.tensors:
        if not weight.required and not weight.name.endswith(("running_mean", "running_var")):
            continue
        noise = rng.standard_normal(weight.shape, np.float32)
        lengths = [length for length in weight.shape if length > 1]
        if len(lengths) > 1:
            values = noise / math.sqrt(weight.size / lengths[0])
        elif (current := weight.read()).all():
            values = current * np.exp(0.2 * noise)
        else:
            values = current + 0.2 * noise
        reference.overwrite(weight, np.asarray(values, np.float32))


def load_pretrained(port: Port) -> Any:
    with _fetching(port, "weights"):
        return port.reference.from_pretrained(port.pretrained, dtype="float32")  # type: ignore[attr-defined]


def load_tokenizer(port: Port) -> Any:
    from transformers import AutoTokenizer

    with _fetching(port, "tokenizer"):
        return AutoTokenizer.from_pretrained(str(port.pretrained))


@contextmanager
def _fetching(port: Port, what: str) -> Iterator[None]:
    from transformers.utils import logging

    name = port.pretrained
    is_path = not isinstance(name, str) or name.startswith(".") or Path(name).is_absolute()
    if name and is_path and not Path(name).is_dir():
        raise CheckpointError(
            f"The reference of {port.name!r} cannot load its checkpoint: there is no folder "
            f"{Path(name).resolve()}. Correct pretrained= in the declaration."
        )
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"The reference of {port.name!r} cannot load the {what} of {str(port.pretrained)!r}: "
            f"{summarise(error)}\nCheck the name and the network. On a machine without one, copy "
            "the checkpoint there and give its folder as pretrained=, or leave out that option."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()

"""The reference's weights: seeded ones, or a pretrained checkpoint."""

from __future__ import annotations

import math
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from parity.configs.reading import config_of, is_config, is_config_class, quietly, read_fields
from parity.errors import CheckpointError, summarise
from parity.frameworks.torch_side import TorchAdapter
from parity.harness.port import Port
from parity.harness.references import as_class
from parity.wording import some

_IN_LAYER = re.compile(r"\.\d+\.[^.]+\.")
_TOKENIZER_FILES = ("*token*", "vocab*", "*.model")


def seed_weights(reference: TorchAdapter, by_name: int | None = None) -> None:
    """Give every weight distinct values of a size that makes each layer matter.

    A fresh model's norms are 1 and its biases 0, which hides a lost or swapped one, and its small
    matrices make attention nearly uniform, which hides a wrong scale.

    With a seed as ``by_name``, a weight's values do not depend on which other weights there are.
    """
    rng = np.random.default_rng(0)
    for weight in reference.tensors:
        if not weight.required and not weight.name.endswith(("running_mean", "running_var")):
            continue
        if by_name is not None:
            rng = np.random.default_rng((by_name, zlib.crc32(weight.name.encode())))
        noise = rng.standard_normal(weight.shape, np.float32)
        lengths = [length for length in weight.shape if length > 1]
        if len(lengths) > 1:
            values = noise / math.sqrt(weight.size / lengths[0])
        elif (current := weight.read()).all():
            values = current * np.exp(0.2 * noise)
        else:
            values = current + 0.2 * noise
        reference.overwrite(weight, np.asarray(values, np.float32))


def load_config(port: Port) -> Any:
    """The checkpoint's config, in the reference's class. None if that is not transformers'."""
    kind: Any = getattr(port.reference, "config_class", None)
    if not is_config_class(kind):
        return None
    with _fetching(port, "config"):
        written = read_fields(port.pretrained or "")
    config = config_of(written, str(port.pretrained))
    if config.model_type == kind.model_type and not isinstance(config, kind):
        return config_of(written, str(port.pretrained), kind)
    return as_class(config, kind)


def load_pretrained(port: Port, config: Any = None) -> Any:
    load = port.reference.from_pretrained  # type: ignore[attr-defined]
    with _fetching(port, "weights"):
        if config is None:
            return load(port.pretrained, dtype="float32")
        model, found = load(
            port.pretrained, config=config, dtype="float32", output_loading_info=True
        )
    missing = sorted(found["missing_keys"])
    # A head or a pooler may well be absent, but not a part of a layer.
    if 2 * len(missing) > len(model.state_dict()) or any(map(_IN_LAYER.search, missing)):
        raise CheckpointError(
            f"{str(port.pretrained)!r} is no whole checkpoint of {type(model).__name__}: it lacks "
            f"{some(missing)}. Check that it is complete and that the port's reference fits it, or "
            "check the config alone with --smoke."
        )
    if missing:
        print(f"{port.pretrained} lacks {some(missing)}, which are random.", file=sys.stderr)
    return model


def load_tokenizer(port: Port, config: Any = None) -> Any:
    """None for a folder that was saved without one."""
    from transformers import AutoTokenizer

    folder = Path(port.pretrained or "")
    if folder.is_dir() and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES):
        print(f"{folder} has no tokenizer, so the token ids are seeded.", file=sys.stderr)
        return None
    known = {"config": config} if is_config(config) else {}
    with _fetching(port, "tokenizer"):
        return AutoTokenizer.from_pretrained(str(port.pretrained), trust_remote_code=False, **known)


@contextmanager
def _fetching(port: Port, what: str) -> Iterator[None]:
    name = port.pretrained
    is_path = not isinstance(name, str) or name.startswith(".") or Path(name).is_absolute()
    if name and is_path and not Path(name).is_dir():
        raise CheckpointError(
            f"The reference of {port.name!r} cannot load its checkpoint: there is no folder "
            f"{Path(name).resolve()}. Correct pretrained= in the declaration."
        )
    try:
        with quietly(bars=sys.stderr.isatty()):
            yield
    except Exception as error:
        raise CheckpointError(
            f"The reference of {port.name!r} cannot load the {what} of {str(port.pretrained)!r}: "
            f"{summarise(error)}\nCheck the name and the network. On a machine without one, copy "
            "the checkpoint there and give its folder. A smoke run needs only its config.json."
        ) from error

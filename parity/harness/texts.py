"""Inputs for text models."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

import numpy as np

from parity.configs.rotary import tables_of, type_of
from parity.errors import UsageError
from parity.files import read_text
from parity.harness.port import Text
from parity.records import Array

_SEEDED_LENGTHS = (19, 13, 6)
_MOST_SAMPLES = 64
_MOST_TOKENS = 512


def seeded_tokens(text: Text, config: Any) -> dict[str, Array]:
    if not getattr(config, "vocab_size", None):
        raise UsageError(
            "The port declares no inputs, and token ids need a config with a vocab_size. Give "
            "parity.Port its inputs=."
        )
    lengths = np.minimum(_SEEDED_LENGTHS, _position_limit(config))
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    if text.padding_side == "left":
        mask = mask[:, ::-1]
    rng = np.random.default_rng(0)
    ids = rng.integers(0, config.vocab_size, mask.shape)
    return {"input_ids": ids, "attention_mask": mask}


def tokenized(text: Text, config: Any, tokenizer: Any) -> dict[str, Array]:
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = text.padding_side
    batch = tokenizer(
        _samples(text),
        padding=True,
        truncation=True,
        max_length=_position_limit(config),
        return_tensors="np",
    )
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def _position_limit(config: Any) -> int:
    tables = tables_of(getattr(config, "__dict__", {}))
    if any(type_of(table) == "dynamic" for table in tables):  # it acts only beyond the limit
        return _MOST_TOKENS
    limit = getattr(config, "max_position_embeddings", None) or 0
    return min(limit, _MOST_TOKENS) if limit > 0 else _MOST_TOKENS


def _samples(text: Text) -> list[str]:
    source = text.file or str(files("parity_fixtures") / "texts.txt")
    lines = read_text(source, "texts", megabytes=1).split("\n")
    samples = [line.strip() for line in lines if line.strip()]
    if not 0 < len(samples) <= _MOST_SAMPLES:
        raise UsageError(
            f"{source} has {len(samples)} lines of text. They run as one batch: give it 1 to "
            f"{_MOST_SAMPLES}."
        )
    return samples

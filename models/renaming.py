"""Renaming a state dict's keys."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def rename(state: Mapping[str, T], rules: Mapping[str, str]) -> dict[str, T]:
    """Apply each regular expression to each name, in order, then use MindSpore's own names."""
    rules = {
        **rules,
        r"norm\.weight$": "norm.gamma",
        r"norm\.bias$": "norm.beta",
        r"embeddings\.weight$": "embeddings.embedding_table",
    }
    renamed = {}
    for name, value in state.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = value
    return renamed

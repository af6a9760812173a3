"""Whether a checkpoint's shapes are plainly its config's, so that no model need be built."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from parity.configs.names import spelling
from parity.conversion.tensors import Tensors


def plainly_fit(tensors: Tensors, config: Mapping[str, Any]) -> bool:
    """It knows the usual transformer. False is no verdict: transformers then has to tell."""
    numbers = {name: value for name, value in config.items() if type(value) is int}

    def number(meaning: str) -> int:
        return numbers.get(spelling(numbers, meaning) or "", 0)

    width, heads = number("hidden_size"), number("num_attention_heads")
    groups, inner = number("num_key_value_heads") or heads, number("intermediate_size") or 4 * width
    if min(width, heads) < 1 or heads % groups or (width % heads and not number("head_dim")):
        return False
    size = number("head_dim") or width // heads
    queries, keys = heads * size, groups * size
    roles = {
        r"word_embeddings|embed_(tokens|in|out)|wte|shared|lm_head": number("vocab_size"),
        r"position_embeddings|embed_positions|wpe": number("max_position_embeddings"),
        r"token_type_embeddings": number("type_vocab_size"),
        r"q_proj|query|q": queries,
        r"[kv]_proj|key|value|[kv]": keys,
        r"c_attn|qkv_proj|query_key_value": queries + 2 * keys,
        r"[qk]_norm": size,
        r"o|o_proj|out_proj|(\w*attn|attention)\.(c_proj|dense|output\.dense)": queries,
        r"gate_up_proj": 2 * inner,
        r"mlp|intermediate|fc[12]|DenseReluDense|output\.dense": inner,
    }
    patterns = {re.compile(rf"(^|\.)({words})\."): length for words, length in roles.items()}
    for name, tensor in tensors.items():
        length = next((n for pattern, n in patterns.items() if pattern.search(name)), width)
        shapes = [(length,), (width,), (length, width), (width, length)]
        if ".relative_attention_bias." in name:
            shapes = [(numbers.get("relative_attention_num_buckets", 0), heads)]
        if tensor.shape not in shapes:
            return False
    return True

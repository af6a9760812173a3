"""Qwen2: Llama with biases on query, key and value, and a sliding window in some layers."""

from typing import Any

from ..blocks import CausalLM
from ..llama.model import Decoder


class Qwen2(CausalLM):
    def __init__(self, config: Any) -> None:
        window = {"full_attention": None, "sliding_attention": config.sliding_window}
        windows = [window[kind] for kind in config.layer_types]
        super().__init__(Decoder(config, windows, qkv_bias=True), config.tie_word_embeddings)

"""Mistral: Llama with one sliding window for every layer, and never a bias."""

from typing import Any

from ..blocks import CausalLM
from ..llama.model import Decoder


class Mistral(CausalLM):
    def __init__(self, config: Any) -> None:
        windows = [config.sliding_window] * config.num_hidden_layers
        super().__init__(Decoder(config, windows), config.tie_word_embeddings)

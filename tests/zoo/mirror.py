"""A library with transformers' class names: right ports, wrong ones, and two that never end."""

import os
import time
from pathlib import Path

from parity_models.llama.model import Llama
from parity_models.mistral.model import Mistral
from parity_models.qwen2.model import Qwen2

LlamaForCausalLM = Llama


class Qwen2ForCausalLM(Qwen2):
    def __init__(self, config):
        config.hidden_act = "relu"
        super().__init__(config)


class MistralForCausalLM(Mistral):
    def __init__(self, config):
        super().__init__(config)
        if config.use_cache:
            self.decoder.construct = lambda *given: {}["cache"]


def BertModel(config):
    Path("stray.log").touch()
    os.write(2, b"last words")
    os.abort()


def T5Model(config):
    time.sleep(600)


BertConfig = dict

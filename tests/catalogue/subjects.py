"""The correct ports that faults are seeded in. Each build gives a fresh port, so nothing leaks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType

import numpy as np
import torch

import parity
from parity.frameworks import mindspore_side, torch_side
from parity.harness.cases import Case
from parity_models import bert, gpt2, llama, mistral, qwen2, t5, translation, vit
from tests.catalogue import sentences
from tests.zoo import decoder, rotary


@dataclass(eq=False)
class Bundled:
    declared: parity.Port
    adjust: Callable | None = None
    """Changes the reference's weights before the port gets them."""
    pretrained: bool = False
    suits_float16 = True

    @property
    def name(self):
        return Case(self.declared, self.pretrained).name

    @property
    def excuse(self):
        return self.declared.excuse

    @cached_property
    def prepared(self):
        """The reference, the inputs and the weight mapping, which every build shares."""
        case = Case(self.declared)
        with torch_side.one_thread():
            reference, port, inputs = case.build_unloaded()
            mapping = case.load(reference, port, inputs)
        if self.adjust:
            with torch.no_grad():
                self.adjust(reference)
        return reference.eval(), inputs, mapping

    def port_for(self, reference):
        port = Case(self.declared).build_port()
        parity.load_weights(reference, port, rules=self.prepared[2])
        return port

    def build(self):
        if self.pretrained:
            with torch_side.one_thread(), torch_side.seeded(0):
                return Case(self.declared, pretrained=True).build()
        reference, inputs, _ = self.prepared
        return reference, self.port_for(reference), inputs


@dataclass(frozen=True)
class Zoo:
    family: ModuleType
    excuse = None
    pretrained = False

    @property
    def name(self):
        return "zoo-" + self.family.__name__.rpartition(".")[2]

    @property
    def suits_float16(self):
        """The decoder's mask overflows, and the rotary port's norms are not raised to float32."""
        return self.family not in (decoder, rotary)

    def build(self, switches=None):
        with torch_side.seeded(0):
            return self.family.build(switches)


def compare(subject, models, dtype="float32"):
    """With the default limits alone."""
    options = {} if dtype == "float32" else {"dtype": dtype}
    with mindspore_side.fresh_state(), torch_side.one_thread():
        return parity.compare(*models, excuse=subject.excuse, name=subject.name, **options)


def loud(factor):
    """Large embeddings, like the outliers in a trained model's residual stream."""
    return lambda reference: reference.get_input_embeddings().weight.mul_(factor)


def _padded_right(config):
    mask = (np.arange(19) < np.array([[19], [13], [6]])).astype(np.int64)
    ids = np.random.default_rng(0).integers(1, config.vocab_size, mask.shape)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": np.array([4, 1, 2])}


def _variant(declared, name, config):
    return Bundled(replace(declared, name=f"{declared.name}-{name}", config=config))


BERT = Bundled(bert.PORT)
BERT_LM = Bundled(bert.MASKED_LM)
BERT_CLASSIFIER = Bundled(bert.CLASSIFIER)
GPT2 = Bundled(gpt2.PORT)
GPT2_LM = Bundled(gpt2.LM)
GPT2_CLASSIFIER = Bundled(gpt2.CLASSIFIER)
LLAMA = Bundled(llama.PORT)
MISTRAL = Bundled(mistral.PORT)
QWEN2 = Bundled(qwen2.PORT)
T5 = Bundled(t5.PORT)
FLAN = Bundled(t5.FLAN)
VIT = Bundled(vit.PORT)
TRANSLATION = Bundled(translation.PORT)
BUNDLED = [subject for subject in list(globals().values()) if isinstance(subject, Bundled)]

BERT_REGRESSOR = _variant(
    bert.CLASSIFIER, "regression", bert.BertConfig(**bert.SMALL, problem_type="regression")
)
GPT2_BY_DEPTH = _variant(
    gpt2.PORT, "by-depth", gpt2.GPT2Config(**gpt2.SMALL, scale_attn_by_inverse_layer_idx=True)
)
PRE_NORM_TRANSLATION = _variant(
    translation.PORT,
    "pre-norm",
    replace(translation.PORT.config, batch_first=True, norm_first=True),
)
LOUD_GPT2 = Bundled(replace(gpt2.PORT, name="gpt2-loud"), loud(50))
LOUD_MISTRAL = Bundled(replace(mistral.PORT, name="mistral-loud"), loud(3000))
PRETRAINED_GPT2 = Bundled(gpt2.PORT, pretrained=True)
RIGHT_PADDED_CLASSIFIER = Bundled(
    replace(gpt2.CLASSIFIER, name="gpt2-classifier-right", inputs=_padded_right)
)
SENTENCES = Bundled(sentences.PORT)

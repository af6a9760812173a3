"""Shrink the default config of every model type that transformers has, then build and run it."""

import os
import sys
import warnings
from collections import Counter

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.models.auto import modeling_auto

import parity
from parity.harness.samples import stock_inputs

MOST_PARAMETERS = 20e6


def outcome(model_type: str) -> str:
    names = modeling_auto.MODEL_MAPPING_NAMES[model_type]
    stage = "cannot be shrunk or built"
    try:
        kind = getattr(transformers, names if isinstance(names, str) else names[0])
        small = parity.shrink(transformers.AutoConfig.for_model(model_type))
        with torch.device("meta"):
            if kind(small).num_parameters() >= MOST_PARAMETERS:
                return "stays too large"
        model, stage = kind(small).eval(), "builds, but does not run on stock inputs"
        inputs = stock_inputs(parity.Text(), small, model)
        with torch.no_grad():
            model(**{name: torch.tensor(array.copy()) for name, array in inputs.items()})
        return "runs"
    except Exception:
        try:
            with torch.device("meta"):
                kind(transformers.AutoConfig.for_model(model_type))
        except Exception:
            return "does not build at full size either"
        return stage


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    outcomes = {name: outcome(name) for name in sys.argv[1:] or modeling_auto.MODEL_MAPPING_NAMES}
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for result, count in Counter(outcomes.values()).most_common():
        names = [name for name in causal if outcomes.get(name) == result]
        print(f"{count:4} in all, {len(names):4} causal language models: {result}")

"""The inputs of a case: the declared ones, or stock ones for a transformers model."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from parity.harness.port import Text
from parity.harness.texts import seeded_tokens, tokenized
from parity.records import Array

_BATCH = 3
_DECODER_LENGTH = 11


def stock_inputs(
    text: Text, config: Any, reference: Any, port: Any = None, tokenizer: Any = None
) -> dict[str, Array]:
    """Text, and the image, sound or decoder ids that the reference asks for, seeded."""
    rng = np.random.default_rng(1)
    main = getattr(reference, "main_input_name", "input_ids")
    inputs: dict[str, Array] = {}
    if takes_text(config, reference):
        words = getattr(config, "text_config", None) if not hasattr(config, "vocab_size") else None
        words = words or config
        inputs = tokenized(text, words, tokenizer) if tokenizer else seeded_tokens(text, words)
    batch = len(inputs["input_ids"]) if inputs else _BATCH
    if main == "pixel_values" or _is_two_towers(config):
        inputs["pixel_values"] = rng.standard_normal((batch, *_image_shape(config)), np.float32)
    elif main == "input_features" and not inputs:
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        inputs[main] = rng.standard_normal(shape, np.float32)
    elif main == "input_values":
        inputs[main] = rng.standard_normal((batch, 6400), np.float32)
    if getattr(config, "is_encoder_decoder", False) and all(
        _names(model, method, "decoder_input_ids")
        for model, method in ((reference, "forward"), (port, "construct"))
        if model is not None
    ):
        decoder = getattr(config, "decoder", config)
        if size := getattr(decoder, "vocab_size", None):
            inputs["decoder_input_ids"] = rng.integers(0, size, (batch, _DECODER_LENGTH))
    return inputs


def takes_text(config: Any, reference: Any) -> bool:
    main = getattr(reference, "main_input_name", "input_ids")
    if main == "input_features":
        return not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"))
    return main not in ("pixel_values", "input_values") or _is_two_towers(config)


def _is_two_towers(config: Any) -> bool:
    """CLIP's kind, where the image is not spliced into the text."""
    spliced = any(hasattr(config, f"image_token_{word}") for word in ("id", "index"))
    return hasattr(config, "text_config") and hasattr(config, "vision_config") and not spliced


def _image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", None) or 64
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    return (getattr(vision, "num_channels", 3), *sides)


def _names(model: Any, method: str, argument: str) -> bool:
    return argument in inspect.signature(getattr(model, method)).parameters

"""The inputs of a case: the declared ones, or stock ones for a transformers model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from parity.errors import UsageError
from parity.harness.port import Text
from parity.harness.texts import seeded_tokens, tokenized
from parity.records import Array

IGNORED = -100

_BATCH = 3
_DECODER_LENGTH = 11
_MAIN = ("input_ids", "pixel_values", "input_values")


def stock_inputs(
    text: Text, config: Any, reference: Any, port: Any = None, tokenizer: Any = None
) -> dict[str, Array]:
    """Text, and the image, sound or decoder ids that the reference asks for, seeded."""
    rng = np.random.default_rng(1)
    main = _main_input(reference)
    inputs: dict[str, Array] = {}
    if takes_text(config, reference):
        words = getattr(config, "text_config", None) if not hasattr(config, "vocab_size") else None
        words = words or config
        inputs = tokenized(text, words, tokenizer) if tokenizer else seeded_tokens(text, words)
        if not _takes(reference, "attention_mask"):
            del inputs["attention_mask"]
    batch = len(inputs["input_ids"]) if inputs else _BATCH
    if main == "pixel_values" or _is_two_towers(config):
        frames = [config.num_frames] if hasattr(config, "num_frames") and not inputs else []
        shape = (batch, *frames, *_image_shape(config))
        inputs["pixel_values"] = rng.standard_normal(shape, np.float32)
    elif main == "input_features" and not inputs:
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        inputs[main] = rng.standard_normal(shape, np.float32)
    elif main == "input_values" and _frames(config):
        shape = (batch, _frames(config), config.num_mel_bins)
        inputs[main] = rng.standard_normal(shape, np.float32)
    elif main == "input_values":
        channels = [config.audio_channels] if hasattr(config, "audio_channels") else []
        inputs[main] = rng.standard_normal((batch, *channels, 6400), np.float32)
    if getattr(config, "is_encoder_decoder", False) and all(
        _names(model, method, "decoder_input_ids")
        for model, method in ((reference, "forward"), (port, "construct"))
        if model is not None
    ):
        decoder = getattr(config, "decoder", config)
        if size := getattr(decoder, "vocab_size", None):
            inputs["decoder_input_ids"] = rng.integers(0, size, (batch, _DECODER_LENGTH))
    if text.labels:
        inputs["labels"] = labels_for(config, reference, inputs, batch)
    return inputs


def _main_input(reference: Any) -> str:
    """The towers of some models inherit the name from the whole, and do not take it."""
    named = str(getattr(reference, "main_input_name", "input_ids"))
    parameters = _parameters(reference)
    return named if named in parameters else next((n for n in _MAIN if n in parameters), named)


def _takes(reference: Any, name: str) -> bool:
    parameters = _parameters(reference).values()
    return not parameters or any(p.name == name or p.kind is p.VAR_KEYWORD for p in parameters)


def _parameters(reference: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(reference.forward).parameters
    except (AttributeError, TypeError, ValueError):  # TorchScript methods have no signature
        return {}


def takes_text(config: Any, reference: Any) -> bool:
    main = _main_input(reference)
    ids = _parameters(reference).get("input_ids")
    if ids and ids.default is ids.empty:
        return True
    if main == "input_features":
        return not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"))
    return main not in ("pixel_values", "input_values") or _is_two_towers(config)


def labels_for(config: Any, reference: Any, inputs: dict[str, Array], batch: int) -> Array:
    """One for each token if the reference's head judges tokens, and otherwise for each sample."""
    rng = np.random.default_rng(2)
    head = getattr(reference, "get_output_embeddings", lambda: None)()
    tags = any(kind.__name__.endswith("TokenClassification") for kind in type(reference).__mro__)
    if head is None and not tags and hasattr(config, "num_labels"):
        return _sample_labels(config, batch, rng)
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if ids is None:
        raise UsageError(
            "parity.Text(labels=True) cannot tell which labels the reference takes: it reads no "
            "token ids, and its config has no num_labels. Give parity.Port a function as inputs=."
        )
    labels = rng.integers(0, config.num_labels, ids.shape) if tags else ids.astype(np.int64)
    if "decoder_input_ids" in inputs:
        labels = np.roll(labels, -1, axis=1)
    elif (padding := inputs.get("attention_mask", np.ones(1)) == 0).any():
        labels[padding] = IGNORED
        labels[:, 1:][padding[:, :-1]] = IGNORED  # a causal model predicts these from padding
    labels[:, 3::4] = IGNORED
    return labels


def _sample_labels(config: Any, batch: int, rng: np.random.Generator) -> Array:
    classes, problem = config.num_labels, getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        return rng.integers(0, 2, (batch, classes)).astype(np.float32)
    if problem == "regression" or classes == 1:
        return rng.standard_normal((batch, classes) if classes > 1 else batch, np.float32)
    labels = rng.integers(0, classes, batch)
    labels[2::3] = IGNORED
    return labels


def _is_two_towers(config: Any) -> bool:
    """CLIP's kind, where the image is not spliced into the text."""
    spliced = any(hasattr(config, f"image_token_{word}") for word in ("id", "index"))
    return hasattr(config, "text_config") and hasattr(config, "vision_config") and not spliced


def _image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", None) or 64
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    return (getattr(vision, "num_channels", 3), *sides)


def _frames(config: Any) -> int:
    """Of a model that reads a spectrogram as an image."""
    return int(config.max_length) if hasattr(config, "time_stride") else 0


def _names(model: Any, method: str, argument: str) -> bool:
    """A port may also take it among its ``**kwargs``."""
    parameters = inspect.signature(getattr(model, method)).parameters
    is_open = method == "construct" and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return is_open or argument in parameters

"""What is known of a field without running a model. Everything else is measured."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from parity.configs.names import group, meaning, value_of
from parity.configs.rotary import tables_of, type_of

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda self: "unknown"})()

FEATURES: dict[str, Any] = {
    "sliding_window": None,
    "attention_chunk_size": None,
    "rope_scaling": None,
    "partial_rotary_factor": 1.0,
    "position_embedding_type": "absolute",
    "alibi": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "pruned_heads": {},
    "quantization_config": None,
}
"""Fields that change the numbers, each with the value that switches it off.

They count even where the installed transformers ignores them, as version 5 does BERT's
``position_embedding_type``: the checkpoint was trained with them.
"""

LATENT = ("sliding_window", "attention_chunk_size", "rope_scaling")
"""Features that a short input may not show, so a passing suite does not prove them."""

_OFF = {
    "attention_bias": False,
    "mlp_bias": False,
    "add_cross_attention": False,
    "use_sliding_window": False,
}

_HARMLESS = {
    r"^_?(attn|experts)_implementation|^(use_)?flash_att|^(reorder_and_upcast_attn|pretraining_tp"
    r"|chunk_size_feed_forward|gradient_checkpointing|torchscript)$": "it only chooses how the "
    "same numbers are computed",
    r"^dtype$": "it is the checkpoint's precision, and both models run in float32",
    r"dropout|pdrop|layerdrop|drop_path|aux_loss": "it acts only in training",
    r"^(output_(attentions|hidden_states|router_logits)|return_dict)$": "it only chooses what is "
    "returned",
    r"^_name_or_path$|_version$|^(name_or_path|_commit_hash|_from_model_config|architectures|auto_map"
    r"|id2label|label2id|problem_type|finetuning_task|tokenizer_class|n_ctx|is_llama_config"
    r"|js_config|unsloth_.*|_num_labels)$": "it only describes the checkpoint",
}


def harmless(name: str) -> str | None:
    """Why a field cannot change the forward pass, whatever its value."""
    if group(name) == "generation" and meaning(name) not in ("temperature", "top_k"):
        return "it acts only in generation"
    if meaning(name) in ("initializer_range", "initializer_factor"):
        return "it only draws fresh weights, which loading replaces"
    return next((why for words, why in _HARMLESS.items() if re.search(words, meaning(name))), None)


def implied(name: str, level: Mapping[str, Any]) -> Any:
    """What a transformers model does when this field is absent or null."""
    hidden, heads = value_of(level, "hidden_size"), value_of(level, "num_attention_heads")
    sized = type(hidden) is int and type(heads) is int and heads > 0
    match meaning(name):
        case "head_dim" if sized:
            return hidden // heads
        case "num_key_value_heads" if sized:
            return 1 if level.get("multi_query") else heads
        case "intermediate_size" if sized and "n_inner" in level:
            return 4 * hidden
        case "dtype":
            return "float32"
        case "position_embedding_type" | "alibi":  # rotary models have neither field
            return UNKNOWN
    return FEATURES.get(meaning(name), UNKNOWN)


def neutral(name: str, level: Mapping[str, Any]) -> Any:
    """The value at which a port that has never heard of this field is right."""
    if meaning(name) == "intermediate_size":
        return UNKNOWN
    return {**FEATURES, **_OFF}.get(meaning(name), implied(name, level))


def is_idle(name: str, level: Mapping[str, Any]) -> bool:
    """Whether the rest of the config leaves this field with nothing to do."""
    kinds, value = level.get("layer_types"), level[name]
    match meaning(name):
        case "sliding_window":
            length = value_of(level, "max_position_embeddings")
            return (
                not value
                or level.get("use_sliding_window") is False
                or (bool(kinds) and set(kinds or ()) == {"full_attention"})
                or (type(value) is int and type(length) is int and value >= length > 0)
            )
        case "rope_scaling":
            return not value or value == {"rope_type": "linear", "factor": 1}
        case "head_dim" | "num_key_value_heads":
            return value is None
        case "layer_types":
            return not kinds or set(kinds) in ({"full_attention"}, {"sliding_attention"})
        case "tie_word_embeddings":  # the port's head is loaded with a copy of the embeddings
            return value is True
    return False


def active_latent(level: Mapping[str, Any]) -> list[str]:
    scaled = ["rope_parameters"] * any(type_of(table) != "default" for table in tables_of(level))
    on = [n for n in level if meaning(n) in LATENT and level[n] and not is_idle(n, level)]
    return on if "rope_scaling" in level else on + scaled


def nudges(value: Any) -> list[Any]:
    """Other values of the same type, near and far, to see whether anything depends on a field."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value or 1, 3 if value == 2 else 2]
    if isinstance(value, float):
        return [2 * value or 1.0, value / 1000 + 0.002]
    return []

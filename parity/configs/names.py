"""What config fields are called in different code bases, and the group of each."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

GROUPS = (
    "structure",
    "initialisation",
    "position",
    "attention",
    "vocabulary",
    "generation",
    "other",
)

_SPELLINGS = {
    "hidden_size": "n_embd n_embed d_model dim model_dim embed_dim emb_dim width hidden_dim hidden",
    "num_hidden_layers": "n_layer n_layers num_layers layers depth num_blocks n_blocks",
    "num_attention_heads": "n_head n_heads num_heads num_head heads attention_heads",
    "num_key_value_heads": "n_kv_heads num_kv_heads n_kv_head kv_heads n_head_kv num_query_groups "
    "multi_query_group_num",
    "head_dim": "d_kv d_head dim_head head_size kv_channels attention_head_dim attention_head_size",
    "intermediate_size": "ffn_hidden_size n_inner d_ff d_inner ffn_dim ffn_size ff_dim mlp_dim "
    "dim_feedforward mlp_hidden_size inner_dim",
    "hidden_act": "activation_function hidden_activation activation activation_fn act act_fn "
    "dense_act_fn",
    "layer_norm_eps": "layer_norm_epsilon rms_norm_eps rms_norm_epsilon norm_eps norm_epsilon "
    "layernorm_epsilon layernorm_eps ln_eps eps epsilon",
    "max_position_embeddings": "n_positions max_position_embedding max_positions max_seq_len "
    "max_seq_length max_sequence_length seq_length seq_len context_length",
    "rope_theta": "theta rotary_base rotary_emb_base rope_base rotary_embedding_base",
    "partial_rotary_factor": "rotary_pct rotary_percent rotary_percentage",
    "sliding_window": "sliding_window_size window",
    "vocab_size": "n_vocab vocab vocabulary_size",
    "type_vocab_size": "num_token_types n_segments",
    "tie_word_embeddings": "tie_embeddings tie_weights share_embeddings_and_output_weights",
    "attention_bias": "attn_bias qkv_bias qkv_has_bias add_qkv_bias",
    "attention_dropout": "attn_pdrop attention_probs_dropout_prob attention_dropout_rate "
    "attn_dropout",
    "hidden_dropout": "resid_pdrop hidden_dropout_prob hidden_dropout_rate dropout dropout_rate",
    "embedding_dropout": "embd_pdrop embedding_dropout_prob",
    "initializer_range": "init_std init_method_std",
    "num_local_experts": "num_experts n_routed_experts moe_num_experts expert_num n_experts",
    "num_experts_per_tok": "num_experts_per_token num_experts_chosen moe_topk moe_top_k moe_k",
    "image_size": "img_size",
    "num_channels": "in_channels in_chans",
    "num_labels": "num_classes",
    "dtype": "torch_dtype mindspore_dtype compute_dtype compute_type param_init_type params_dtype "
    "layernorm_compute_type softmax_compute_type rotary_dtype embedding_init_type",
}
_MEANINGS = {name: meaning for meaning, names in _SPELLINGS.items() for name in names.split()}

_PATTERNS = {
    "other": r"^_|_version$|^(architectures|auto_map|model_type|dtype|id2label|label2id)$"
    r"|^(output_(attentions|hidden_states)|return_dict|problem_type|quantization_config)$",
    "generation": r"^(use_cache|cache_implementation|do_sample|temperature|top_[kp]|typical_p"
    r"|(max|min)_(length|new_tokens)|num_beam.*|num_return_sequences|early_stopping|.*_penalty"
    r"|.*no_repeat_ngram_size|bad_words_ids|forced_.*|.*suppress_tokens|task_specific_params"
    r"|output_scores|return_dict_in_generate|remove_invalid_values|prefix)$",
    "initialisation": r"(^|_)init(_|$)|initiali[sz]",
    "vocabulary": r"vocab|_token_(id|index)s?$|tie_word|tokenizer",
    "position": r"position|rope|rotary|alibi|relative_|^n_ctx$",
    "attention": r"attn|attention|head|window|layer_types|qkv?_|^is_(decoder|causal)$|kv_",
}


def meaning(name: str) -> str:
    """The usual transformers name for a field. Anything before the last dot is left out."""
    last = name.rpartition(".")[2]
    return _MEANINGS.get(last, last)


def is_known(name: str) -> bool:
    """Whether it is a usual name of one of the usual fields."""
    return meaning(name) in _SPELLINGS


def meanings(names: Collection[str]) -> dict[str, str]:
    """The meaning of each field of one config."""
    found = {name: meaning(name) for name in names}
    if "hidden_dim" in found and "dim" in found:  # as in DistilBERT and Meta's Llama
        found["hidden_dim"] = "intermediate_size"
    if "num_blocks" in found and [*found.values()].count("num_hidden_layers") > 1:
        found["num_blocks"] = "num_blocks"  # those of a paged cache
    return found


def spelling(fields: Mapping[str, Any], wanted: str) -> str | None:
    """The name under which these fields hold a meaning."""
    names = (wanted, *_SPELLINGS.get(wanted, "").split())
    return next((name for name in names if name in fields), None)


def value_of(fields: Mapping[str, Any], wanted: str) -> Any:
    return fields.get(spelling(fields, wanted) or wanted)


def group(name: str) -> str:
    found = (title for title, pattern in _PATTERNS.items() if re.search(pattern, meaning(name)))
    return next(found, "structure")

"""A shrunk config is small, runs, and keeps its character."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel

import parity
from parity.harness.samples import stock_inputs
from tests.zoo import seeded

SCALINGS = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    {
        "rope_type": "longrope",
        "original_max_position_embeddings": 4096,
        "short_factor": [1.0] * 64,
        "long_factor": [1.0 + i for i in range(64)],
        "attention_factor": 1.0,
    },
]


def run(config, inputs_of=None):
    model = seeded(AutoModel.from_config(config))
    inputs = stock_inputs(parity.Text(), inputs_of or config, model)
    with torch.no_grad():
        return model, model(**{name: torch.tensor(array) for name, array in inputs.items()})[0]


@pytest.mark.parametrize(
    "model_type",
    [
        *[
            "llama",
            "mistral",
            "qwen2",
            "gemma2",
            "gemma3_text",
            "phi3",
            "gpt_neox",
            "gptj",
            "falcon",
        ],
        *["mixtral", "deepseek_v3", "jamba", "mamba2", "t5", "bart", "whisper", "vit", "swin"],
        *["resnet", "clip", "llava"],
    ],
)
def test_full_size_configs_become_small_and_run(model_type):
    full = AutoConfig.for_model(model_type)
    before = copy.deepcopy(full)
    model, output = run(parity.shrink(full))
    assert full == before
    assert model.num_parameters() < 4e6
    assert output.isfinite().all()


def test_heads_keep_their_grouping_and_sizes_do_not_coincide():
    small = parity.shrink(transformers.MistralConfig(eos_token_id=[31998, 31999]))
    assert small.num_attention_heads == 4 * small.num_key_value_heads > 4
    sizes = ["hidden_size", "intermediate_size", "head_dim", "num_attention_heads", "vocab_size"]
    assert len({getattr(small, name) for name in sizes}) == len(sizes)
    assert len(set(small.eos_token_id)) == 2 and max(small.eos_token_id) < small.vocab_size
    assert parity.shrink(transformers.LlamaConfig(num_key_value_heads=1)).num_key_value_heads == 1
    gemma = parity.shrink(transformers.GemmaConfig())
    assert gemma.head_dim * gemma.num_attention_heads > gemma.hidden_size


def test_keep_heads_keeps_heads_groups_and_experts():
    small = parity.shrink(transformers.MixtralConfig(num_local_experts=12), keep_heads=True)
    assert (small.num_attention_heads, small.num_key_value_heads) == (32, 8)
    assert (small.num_local_experts, small.hidden_size) == (12, 32 * 16)
    assert run(small)[0].num_parameters() < 5e6


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rotary_scaling_acts_on_the_smoke_input(scaling):
    sizes = {"max_position_embeddings": 131072, "rope_theta": 5e5}
    small = parity.shrink(transformers.LlamaConfig(rope_scaling=dict(scaling), **sizes))
    scaled, plain = run(small)[1], run(parity.shrink(transformers.LlamaConfig(**sizes)))[1]
    assert scaled.shape[1] == 19
    assert (scaled - plain).abs().max() > 0.05


def test_windows_act_on_the_smoke_input_and_layers_keep_their_pattern():
    small = parity.shrink(transformers.MistralConfig())
    unlimited = parity.shrink(transformers.MistralConfig(sliding_window=None))
    assert (run(small)[1] - run(unlimited)[1]).abs().max() > 0.05
    kinds = parity.shrink(transformers.Gemma3TextConfig()).layer_types
    assert kinds[:6] == ["sliding_attention"] * 5 + ["full_attention"]
    qwen = parity.shrink(transformers.Qwen2Config(use_sliding_window=True))
    assert (qwen.layer_types, qwen.max_window_layers) == (
        ["full_attention", "sliding_attention"],
        1,
    )
    assert parity.shrink(transformers.Qwen2Config()).sliding_window is None


def test_the_share_of_a_head_that_rotates_is_kept():
    small = parity.shrink(transformers.GPTJConfig())
    assert 4 * small.rotary_dim == small.n_embd // small.n_head


def test_nested_sizes_stay_equal_or_apart():
    vision, text = (
        transformers.ViTConfig(),
        transformers.TrOCRConfig(cross_attention_hidden_size=768),
    )
    pair = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(vision, text)
    small = parity.shrink(pair)
    assert small.decoder.cross_attention_hidden_size == small.encoder.hidden_size < 100
    assert small.decoder.d_model != small.encoder.hidden_size


def test_what_is_no_config_is_refused():
    with pytest.raises(parity.ConfigError, match="shrink takes a transformers config"):
        parity.shrink({"hidden_size": 8})

"""mindformers' Llama, which has a config, names and fused layouts of its own."""

from importlib.util import find_spec

import mindspore as ms
import numpy as np
import pytest

import parity
from parity.harness.references import port_config_of

pytestmark = [
    pytest.mark.nightly,
    pytest.mark.skipif(not find_spec("mindformers"), reason="mindformers is not installed"),
]

INPUTS = {"input_ids": np.random.default_rng(0).integers(1, 101, (2, 32))}
EXCUSE = parity.Excuses(outputs=["2"])
"""It also returns which tokens are not padding."""


def declared(fused):
    import transformers
    from mindformers.models import llama

    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=48,
        intermediate_size=88,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=32,
        rope_theta=500.0,
        initializer_range=0.2,
    )
    return parity.Port(
        "mindformers-llama",
        reference=transformers.LlamaForCausalLM,
        port=llama.LlamaForCausalLM,
        config=config,
        port_config=llama.LlamaConfig,
        fixed={"qkv_concat": fused},
        inputs=INPUTS,
        excuse=EXCUSE,
        model_types=(),
    )


def test_the_config_translates():
    port = declared(False)
    own = port_config_of(port, port.config)
    assert (own.num_layers, own.num_heads, own.n_kv_heads, own.seq_length) == (2, 6, 2, 32)
    assert (own.theta, own.rms_norm_eps, own.compute_dtype) == (500, 1e-6, ms.float32)
    assert own.num_blocks == type(own)().num_blocks


@pytest.mark.parametrize("fused", [False, True])
def test_a_checkpoint_converts_loads_with_mindspore_and_agrees(fused, tmp_path):
    port = declared(fused)
    reference = port.reference(port.config)
    reference.save_pretrained(tmp_path / "llama")
    with parity.emulate_missing_kernels():
        parity.convert(tmp_path / "llama", tmp_path / "llama.ckpt", port=port)
        cell = port.port(port_config_of(port, port.config))
        weights = ms.load_checkpoint(str(tmp_path / "llama.ckpt"))
        assert ms.load_param_into_net(cell, weights) == ([], [])
        result = parity.assert_parity(reference, cell, INPUTS, excuse=EXCUSE)
    assert any(name.endswith("w_qkv.weight") for name in weights) == fused
    assert any(name.endswith("w_gate_hidden.weight") for name in weights) == fused
    assert "RmsNorm" in result.environment.emulated

"""Two Llama ports for the config tests: one takes LlamaConfig, and one has a config of its own."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import transformers
from mindspore import nn, ops
from transformers import LlamaConfig, LlamaModel

import parity
from parity.harness.cases import Case, Settings

ON_CPU = Settings.parse("cpu", "cpu", [])


@dataclass
class FormersConfig:
    """mindformers' names and defaults."""

    vocab_size: int
    hidden_size: int = 4096
    num_layers: int = 32
    num_heads: int = 32
    n_kv_heads: int | None = None
    ffn_hidden_size: int = 11008
    seq_length: int = 2048
    max_position_embedding: int | None = None
    theta: float = 10000.0
    rms_norm_eps: float = 1e-5
    compute_dtype: str = "float16"
    qkv_concat: bool = False


@dataclass
class WindowedConfig(FormersConfig):
    sliding_window: int | None = None
    rope_scaling: dict | None = None


class Norm(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.epsilon = config.rms_norm_eps
        self.weight = ms.Parameter(ops.ones(config.hidden_size, getattr(ms, config.compute_dtype)))

    def construct(self, x):
        return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + self.epsilon) * self.weight


class Attention(nn.Cell):
    def __init__(self, config):
        super().__init__()
        width, self.size = config.hidden_size, config.hidden_size // config.num_heads
        self.sharing = config.num_heads // config.n_kv_heads
        self.q_proj = nn.Dense(width, width, has_bias=False)
        self.k_proj = nn.Dense(width, width // self.sharing, has_bias=False)
        self.v_proj = nn.Dense(width, width // self.sharing, has_bias=False)
        self.o_proj = nn.Dense(width, width, has_bias=False)

    def construct(self, x, cos, sin, bias):
        q, k, v = (
            cell(x).reshape(*x.shape[:2], -1, self.size).swapaxes(1, 2)
            for cell in (self.q_proj, self.k_proj, self.v_proj)
        )
        half = self.size // 2
        q, k = (t * cos + ops.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        groups = ops.arange(q.shape[1]) // self.sharing
        k, v = ops.gather(k, groups, 1), ops.gather(v, groups, 1)
        scores = ops.matmul(q, k.swapaxes(-1, -2)) * self.size**-0.5 + bias
        return self.o_proj(ops.matmul(ops.softmax(scores, -1), v).swapaxes(1, 2).reshape(x.shape))


class Gated(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.gate_proj = nn.Dense(config.hidden_size, config.ffn_hidden_size, has_bias=False)
        self.up_proj = nn.Dense(config.hidden_size, config.ffn_hidden_size, has_bias=False)
        self.down_proj = nn.Dense(config.ffn_hidden_size, config.hidden_size, has_bias=False)

    def construct(self, x):
        return self.down_proj(ops.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = Norm(config), Gated(config)

    def construct(self, x, cos, sin, bias):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, bias)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.CellList([Layer(config) for _ in range(config.num_layers)])
        self.norm = Norm(config)
        size = config.hidden_size // config.num_heads
        self.speeds = config.theta ** (-np.arange(0, size, 2) / size)
        self.longest = config.seq_length
        if scaling := getattr(config, "rope_scaling", None):
            if scaling["type"] != "linear":
                raise NotImplementedError("only linear scaling")
            self.speeds /= scaling["factor"]

    def window(self):
        return getattr(self.config, "sliding_window", None)

    def construct(self, input_ids, attention_mask):
        length = input_ids.shape[1]
        angles = np.tile(np.arange(length)[:, None] * self.speeds, 2)
        cos, sin = (ms.Tensor(f(angles), ms.float32) for f in (np.cos, np.sin))
        seen = np.tri(length) - np.tri(length, k=-(self.window() or length))
        seen = ms.Tensor(seen, ms.float32) * attention_mask.astype(ms.float32)[:, None, None, :]
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, cos, sin, (1 - seen) * -1e9)
        return self.norm(x)


class Forgetful(Llama):
    """It reads the window and does nothing with it."""

    def window(self):
        return super().window() and None


def from_transformers(config):
    rope = getattr(config, "rope_parameters", None)
    return Llama(
        SimpleNamespace(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            n_kv_heads=config.num_key_value_heads,
            ffn_hidden_size=config.intermediate_size,
            seq_length=None,
            theta=rope["rope_theta"] if rope else config.rope_theta,
            rms_norm_eps=config.rms_norm_eps,
            compute_dtype="float32",
        )
    )


def weights(state):
    return {k.replace("tokens.weight", "tokens.embedding_table"): v for k, v in state.items()}


PLAIN = parity.Port(
    "plain",
    reference=LlamaModel,
    port=from_transformers,
    config=parity.shrink(LlamaConfig(num_key_value_heads=8)),
    weights=weights,
    inputs=parity.Text(padding_side="left"),
)
FORMERS = replace(PLAIN, name="formers", port=Llama, port_config=FormersConfig)
WINDOWED = replace(FORMERS, name="windowed", port_config=WindowedConfig)
FORGETFUL = replace(WINDOWED, name="forgetful", port=Forgetful)


@pytest.mark.parametrize("port", [PLAIN, FORMERS], ids=lambda port: port.name)
def test_a_port_agrees_whichever_config_class_it_takes(port):
    result = Case(port).compare(ON_CPU)
    assert result.passed, result


def test_a_port_is_built_at_full_size_from_the_translated_config():
    cell = Case(replace(FORMERS, config=LlamaConfig(num_hidden_layers=3))).build_port()
    assert cell.config == FormersConfig(
        32000, 4096, 3, 32, 32, 11008, 2048, 2048, 1e4, 1e-6, "float32"
    )
    assert cell.layers[2].mlp.up_proj.weight.shape == (11008, 4096)


def test_a_port_without_a_config_gets_a_shrunk_one_and_asks_nothing_of_the_network(tmp_path):
    bare = replace(FORMERS, config=None, pretrained=tmp_path)
    assert bare.config == parity.shrink(LlamaConfig())
    LlamaConfig(num_key_value_heads=4, rms_norm_eps=1e-3).save_pretrained(tmp_path)
    local = replace(bare, config=None)
    assert local.config.rms_norm_eps == 1e-3
    assert local.config.num_attention_heads == 8 * local.config.num_key_value_heads
    assert Case(local).compare(ON_CPU).passed


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"port_config": FormersConfig(1)}, "must be a class"),
        ({"port_config": None, "fixed": {"a": 1}}, "Name that class as port_config"),
        ({"config": 32}, "config must be a LlamaConfig"),
        ({"config": 32, "reference": lambda n: None}, "filled from a transformers config"),
        ({"fixed": {"qkv_conkat": True}}, "does not take. Did you mean 'qkv_concat'"),
        ({"renames": {"hiden_size": "hidden_size"}}, "Did you mean 'hidden_size'"),
        ({"fixed": {"theta": lambda config: config.nothing}}, "'theta' raised AttributeError"),
    ],
)
def test_a_wrong_declaration_says_what_is_wrong(change, words):
    with pytest.raises(parity.UsageError, match=words):
        Case(replace(FORMERS, **change)).build_port()


def test_a_config_of_another_family_is_not_to_be_vouched_for():
    with pytest.raises(parity.ConfigError, match="of the family 'gpt2'") as raised:
        config = transformers.GPT2Config(scale_attn_by_inverse_layer_idx=True)
        parity.translate_config(config, "bert").require_supported()
    assert "vouch" not in str(raised.value)


def test_fields_that_only_describe_the_checkpoint_are_shown_as_not_needed():
    text = str(parity.translate_config(transformers.BertConfig(architectures=["A"]), "bert"))
    assert "not needed: it only describes the checkpoint" in text
    assert "unsupported" not in text


def test_a_port_s_file_is_no_config():
    with pytest.raises(parity.ConfigError, match=r"is Python code.*--port"):
        parity.read_config(__file__)

"""Reading configs, and what a port makes of each field."""

import json
from dataclasses import dataclass, field, replace

import mindspore as ms
import pytest
import transformers
from mindspore import nn

import parity
from parity.cli import main
from parity_models import bert, gpt2
from tests.test_configs_ports import FORMERS, PLAIN, WINDOWED, FormersConfig, Llama

PORTS = "tests.test_configs_ports"
LLAMA = {
    "_name_or_path": "someone/llama",
    "attn_implementation": "eager",
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.01,
    "rope_theta": 500000.0,
    "rope_scaling": None,
    "temperature": 0.6,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "eos_token_id": [128001, 128009],
}
LINEAR = {"type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 2048,
}


@pytest.fixture
def saved(tmp_path):
    def save(fields, **changes):
        (tmp_path / "config.json").write_text(json.dumps({**fields, **changes}))
        return tmp_path / "config.json"

    return save


def errors(source, port):
    return [finding.name for finding in parity.translate_config(source, port).errors]


def by_name(source, port):
    return {finding.name: finding for finding in parity.translate_config(source, port).fields}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps({**LLAMA, "note": "模型"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    config = parity.read_config(tmp_path)
    assert (type(config), config.num_key_value_heads) == (transformers.LlamaConfig, 8)
    assert config.note == "模型"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"model_type": "bert",\n"a": 1,\n}', "not valid JSON.* line [34]"),
        ('{"model_type": "be', "not valid JSON: Unterminated string"),
        ("", "is empty"),
        ("[1]", r"holds \[1\], not a JSON object"),
        ('{"n_head": 4, "n_head": 8}', "n_head is given twice"),
        ('{"model_type": 3}', "model_type is 3"),
        ('{"model_type": "bert", "hidden_size": 770}', r"\(770\), is not divisible by .* \(12\)"),
        (
            '{"model_type": "gpt2", "n_head": 7}',
            r"n_embd \(768\), is not divisible by n_head \(7\)",
        ),
        ('{"model_type": "mistral", "hidden_size": 100}', "not divisible by num_attention_heads"),
        ('{"model_type": "llama", "hidden_size": 10, "num_attention_heads": 3}', "not divisible"),
        ('{"model_type": "llama", "num_key_value_heads": 5}', "not divisible by num_key_value"),
        ('{"model_type": "bert", "num_attention_heads": 0}', "num_attention_heads is 0"),
        (
            '{"model_type": "clip", "text_config": {"hidden_size": 9}}',
            r"hidden.size \(9\),? is not",
        ),
        ('{"model_type": "mine", "dim": 10, "n_heads": 4}', "not divisible"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(parity.ConfigError, match=words):
        parity.read_config(tmp_path / "config.json")


def test_heads_with_a_size_of_their_own_need_not_divide_the_hidden_size(saved):
    config = parity.read_config(saved({"model_type": "mistral", "hidden_size": 100, "head_dim": 8}))
    assert config.head_dim == 8


def test_code_that_a_config_names_is_never_run(tmp_path, saved):
    (tmp_path / "remote.py").write_text("raise SystemExit('ran')")
    path = saved(LLAMA, model_type="remote", auto_map={"AutoConfig": "remote.Config"})
    assert parity.read_config(path.parent).model_type == "remote"
    assert errors(path.parent, PLAIN) == []


@pytest.mark.parametrize("port", [PLAIN, FORMERS], ids=lambda port: port.name)
def test_every_field_of_the_file_is_accounted_for(saved, port):
    found = by_name(saved(LLAMA), port)
    assert set(found) >= set(LLAMA)
    assert not any(finding.error for finding in found.values())
    for name in ("_name_or_path", "attn_implementation", "temperature", "rope_scaling"):
        assert found[name].status == "unsupported"


def test_a_port_s_own_names_and_defaults(saved):
    translated = parity.translate_config(saved(LLAMA), FORMERS)
    assert FormersConfig(**translated.values) == FormersConfig(
        128256, 4096, 32, 32, 8, 14336, 8192, 8192, 5e5, 1e-6, "bfloat16"
    )
    found = {f.name: (f.group, f.status, *f.targets) for f in translated.fields}
    assert found["hidden_size"] == ("structure", "kept")
    assert found["intermediate_size"] == ("structure", "renamed", "ffn_hidden_size")
    assert found["rope_theta"] == ("position", "renamed", "theta")
    assert found["num_key_value_heads"] == ("attention", "renamed", "n_kv_heads")
    assert found["rms_norm_eps"] == ("structure", "defaulted differently", "rms_norm_eps")
    assert found["initializer_range"] == ("initialisation", "unsupported")
    assert found["vocab_size"] == ("vocabulary", "kept")
    assert found["temperature"] == ("generation", "unsupported")
    assert found["qkv_concat"][1] == "port only"


def test_both_spellings_of_rotary_settings_give_the_same_config(saved):
    old = parity.translate_config(saved(LLAMA, rope_scaling=LINEAR), WINDOWED)
    fields = {name: value for name, value in LLAMA.items() if "rope" not in name}
    table = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
    new = parity.translate_config(saved(fields, rope_parameters=table), WINDOWED)
    assert old.values == new.values
    assert (new.values["theta"], new.values["rope_scaling"]["factor"]) == (5e5, 4.0)
    assert not old.errors + new.errors


@pytest.mark.parametrize("port", [PLAIN, FORMERS], ids=lambda port: port.name)
@pytest.mark.parametrize(
    ("changes", "wrong"),
    [
        ({"rope_scaling": LLAMA3}, ["rope_scaling"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, ["rope_scaling"]),
        ({"hidden_act": "gelu"}, ["hidden_act"]),
        ({"hidden_act": "swish"}, []),
        ({"attention_bias": True}, ["attention_bias"]),
        ({"head_dim": 64}, ["head_dim"]),
        ({"head_dim": 128, "attention_dropout": 0.1, "pad_token_id": 128004, "colour": "red"}, []),
        ({"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ({"model_type": "mistral"}, ["sliding_window"]),
        ({"model_type": "mistral", "sliding_window": None}, []),
        ({"model_type": "mistral", "sliding_window": 8192}, []),
        (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False},
            ["model_type"],
        ),
        ({"model_type": "olmo2"}, ["model_type"]),
        ({"model_type": "phi3", "pad_token_id": 0}, []),
        (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True},
            ["layer_types", "sliding_window"],
        ),
        (
            {"model_type": "granite", "residual_multiplier": 0.2},
            ["attention_multiplier", "embedding_multiplier", "residual_multiplier"],
        ),
        ({"model_type": "mine", "scale_depth": 1.4, "fused": False}, ["scale_depth"]),
    ],
)
def test_only_what_changes_the_numbers_is_an_error(saved, port, changes, wrong):
    found = errors(saved(LLAMA, **changes), port)
    assert sorted(name for name in found if name != "max_position_embeddings" or not wrong) == wrong


@pytest.mark.parametrize(
    ("port", "changes", "wrong"),
    [
        (bert.PORT, {"position_embedding_type": "absolute", "pad_token_id": 7}, []),
        (bert.PORT, {"position_embedding_type": "relative_key"}, ["position_embedding_type"]),
        (bert.PORT, {"is_decoder": True}, ["is_decoder"]),
        (bert.PORT, {"hidden_act": "relu", "layer_norm_eps": 1e-3}, []),
        (bert.PORT, {"hidden_act": "mish"}, ["hidden_act"]),
        (bert.PORT, {"model_type": "roberta", "pad_token_id": 1}, ["model_type"]),
        (gpt2.PORT, {"reorder_and_upcast_attn": True, "scale_attn_weights": False}, []),
        (gpt2.PORT, {"add_cross_attention": True}, ["add_cross_attention"]),
        (gpt2.PORT, {"sliding_window": 64}, ["sliding_window"]),
        (gpt2.PORT, {"rope_scaling": LINEAR}, ["rope_scaling"]),
    ],
)
def test_the_bundled_ports(saved, port, changes, wrong):
    assert errors(saved({"model_type": port.name}, **changes), port) == wrong


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "distilbert/distilgpt2", "google-bert/bert-base-uncased"]
)
def test_real_configs_are_clean(name):
    assert errors(name, None) == []


def test_scaling_that_the_port_refuses_or_reads_only_in_part(saved):
    (refused,) = parity.translate_config(saved(LLAMA, rope_scaling=LLAMA3), WINDOWED).errors
    assert refused.name == "rope_scaling"
    assert "only linear scaling" in refused.remark

    def careless(config):
        factor = config.rope_scaling and config.rope_scaling["factor"]
        return Llama(replace(config, rope_scaling=factor and {"type": "linear", "factor": factor}))

    port = replace(WINDOWED, port=careless)
    (partly,) = parity.translate_config(saved(LLAMA, rope_scaling=LLAMA3), port).errors
    assert "low_freq_factor" in partly.remark


@pytest.mark.skipif(transformers.__version__ < "5", reason="it has no rope_parameters")
def test_scaling_by_type_of_layer_that_the_port_leaves_unread():
    def build(config):
        widths = [table["rope_theta"] for table in config.rope_parameters.values()]
        return nn.Dense(len(widths), 1)

    port = parity.Port("gemma", reference=transformers.Gemma3TextModel, port=build)
    assert "rope_parameters" not in errors(transformers.Gemma3TextConfig(), port)
    scaled = transformers.Gemma3TextConfig(rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert "full_attention.factor" in by_name(scaled, port)["rope_parameters"].remark


def test_a_field_that_the_port_s_config_holds_and_the_port_never_reads(saved):
    @dataclass
    class Config(FormersConfig):
        hidden_act: str = "silu"

    port = replace(FORMERS, port_config=Config)
    assert errors(saved(LLAMA, hidden_act="gelu"), port) == ["hidden_act"]


def test_a_port_that_copies_the_config_whole_and_one_that_ignores_it(saved):
    whole = replace(PLAIN, port=lambda config: nn.Dense(config.to_dict()["hidden_size"], 1))
    assert errors(saved(LLAMA, rope_scaling=LINEAR), whole) == ["rope_scaling"]
    assert "hidden_size" in errors(saved(LLAMA), replace(PLAIN, port=lambda config: nn.Tanh()))


class KeywordConfig:
    def __init__(self, dim, n_heads, base, hidden_dim, dtype=ms.float16, spare=0, **kwargs):
        self.hidden_size, self.num_heads, self.theta = dim, n_heads, base
        self.base, self.ffn_hidden_size, self.dtype, self.spare = base, hidden_dim, dtype, spare
        self.vocab_size, self.num_layers, self.n_kv_heads, self.seq_length = 499, 2, 2, 64
        self.rms_norm_eps, self.compute_dtype = 1e-6, "float32"


def test_renames_fixed_values_and_vouching(saved, tmp_path):
    port = replace(FORMERS, port_config=KeywordConfig)
    with pytest.raises(parity.ConfigError, match="KeywordConfig needs 'base'"):
        errors(saved(LLAMA), port)
    port = replace(port, renames={"rope_theta": "base"}, fixed={"spare": lambda c: c.vocab_size})
    source = saved(LLAMA, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=2)
    assert errors(source, port) == ["vocab_size"]  # the class has built it in
    port = replace(port, vouch="vocab_size")
    parity.translate_config(source, port).save(tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == {
        "dim": 4096,
        "n_heads": 8,
        "base": 5e5,
        "hidden_dim": 14336,
        "dtype": "bfloat16",
        "spare": 128256,
    }
    source = saved(LLAMA, rms_norm_eps=1e-5)
    assert errors(source, replace(FORMERS, fixed={"rms_norm_eps": 1e-6})) == ["rms_norm_eps"]
    source = saved(LLAMA, hidden_act="gelu")
    assert errors(source, replace(FORMERS, vouch=["hidden_act"])) == []
    assert errors(source, replace(FORMERS, vouch={"hidden_act": "relu"})) == ["hidden_act"]


def test_nested_configs(saved):
    @dataclass
    class Tower:
        width: int = 1
        heads: int = 1
        depth: int = 1
        mlp_dim: int = 1

    @dataclass
    class Towers:
        text: Tower = field(default_factory=Tower)
        vision: Tower = field(default_factory=Tower)
        vision_patch_size: int = 1

    def build(config):
        sizes = [(t.width, t.heads, t.depth, t.mlp_dim) for t in (config.text, config.vision)]
        return nn.Dense(sum(map(sum, sizes)), config.vision_patch_size)

    port = parity.Port("clip", reference=transformers.CLIPModel, port=build, port_config=Towers)
    fields = {
        "model_type": "clip",
        "text_config": {"hidden_size": 256, "hidden_act": "gelu"},
        "vision_config": {"num_hidden_layers": 5, "patch_size": 16},
    }
    translated = parity.translate_config(saved(fields), port)
    assert translated.values == {
        "text": {"width": 256, "heads": 8, "depth": 12, "mlp_dim": 2048},
        "vision": {"width": 768, "heads": 12, "depth": 5, "mlp_dim": 3072},
        "vision_patch_size": 16,
    }
    assert "text_config.hidden_act" in [error.name for error in translated.errors]
    assert "vision_config.hidden_act" not in [error.name for error in translated.errors]

    part = replace(port, reference=transformers.CLIPTextModel, config=None, port_config=Tower)
    part = replace(part, port=lambda tower: nn.Dense(tower.width, tower.depth))
    found = by_name(saved(fields), part)
    assert found["text_config.hidden_size"].targets == ("width",)
    assert "covers only text_config" in found["vision_config"].remark


def test_the_command_writes_a_config_that_transformers_reads_back(saved, tmp_path, capsys):
    source = saved({"model_type": "gpt2", "n_layer": 3, "activation_function": "relu"})
    assert main(["config", str(source), "-o", str(tmp_path / "out" / "config.json")]) == 0
    assert "0 errors" in capsys.readouterr().out
    written = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (written.n_layer, written.activation_function, written.n_embd) == (3, "relu", 768)


def test_the_command_shrinks_with_a_port_or_without(saved, tmp_path):
    source, out = str(saved(LLAMA)), tmp_path / "small.json"
    assert main(["config", source, "--smoke", "-o", str(out), "--port", f"{PORTS}:FORMERS"]) == 0
    small = FormersConfig(**json.loads(out.read_text()))
    assert (small.num_layers, small.num_heads // small.n_kv_heads) == (2, 4)
    assert main(["config", source, "--smoke", "--overwrite", "-o", str(out)]) == 0
    assert parity.read_config(out).hidden_size == small.hidden_size


def test_the_command_writes_nothing_on_an_error_and_never_over_its_input(saved, tmp_path, capsys):
    source, out = saved({"model_type": "bert", "is_decoder": True}), tmp_path / "out.json"
    before = source.read_bytes()
    assert main(["config", str(source), "-o", str(out)]) == 1
    assert "is_decoder = true" in capsys.readouterr().err
    assert not out.exists()
    assert main(["config", str(tmp_path), "-o", str(source), "--vouch", "is_decoder"]) == 2
    assert source.read_bytes() == before
    assert main(["config", str(source), "-o", str(out), "--vouch", "is_decoder"]) == 0

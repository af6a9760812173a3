"""A mapping or a config that is not the checkpoint's must never convert it wrongly."""

import json
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import nn
from safetensors.torch import load_file, save_file

import parity
from parity.cli import main
from parity.conversion.heads import Heads
from parity.conversion.sizes import plainly_fit
from parity.conversion.tensors import Tensor
from parity.harness.counterparts import Counterparts
from parity.harness.weights import compare_checkpoints
from parity_models import bert, gpt2

LLAMA = {
    "vocab_size": 50,
    "hidden_size": 72,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def llama(**changes):
    """Saves hf/, and returns a mapping for the config without the changes."""
    config = transformers.LlamaConfig(**{**LLAMA, **changes})
    transformers.LlamaForCausalLM(config).save_pretrained("hf")
    layer = "model.layers.{n}."
    plain = ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj", "mlp.down_proj")
    q, k, v = (f"{layer}self_attn.{name}_proj.weight" for name in "qkv")
    fused = [f"{q} | rotary_pairs(heads=9)", f"{k} | rotary_pairs(heads=3)", v]
    gated = [f"{layer}mlp.{name}_proj.weight" for name in ("up", "gate")]
    rules = {
        "table": "model.embed_tokens.weight",
        "norm": "model.norm.weight",
        "{n}.qkv": {"join": fused, "groups": 3, "shares": [3, 1, 1]},
        "{n}.gated": {"join": gated, "groups": "rows"},
        **{f"{{n}}.{name}": f"{layer}{name}.weight" for name in plain},
    }
    return parity.WeightMapping.of(rules)


def change_config(**changes):
    file = Path("hf/config.json")
    fields = {**json.loads(file.read_text()), **changes}
    file.write_text(json.dumps({name: v for name, v in fields.items() if v is not None}))


def as_trained(name):
    """What MindSpore saves keeps no mapping and no config."""
    ms.save_checkpoint(ms.load_checkpoint(name), "trained.ckpt")


def test_a_mapping_for_other_heads_is_refused_in_both_directions():
    mapping = llama()
    parity.convert("hf", "a.ckpt", mapping=mapping)
    as_trained("a.ckpt")
    change_config(num_attention_heads=3, num_key_value_heads=1, head_dim=24)
    with pytest.raises(parity.CheckpointError, match=r"other heads.*heads=9.*--port"):
        parity.convert("hf", "b.ckpt", mapping=mapping)
    with pytest.raises(parity.CheckpointError, match="other heads"):
        parity.convert("trained.ckpt", "back", mapping=mapping, config="hf")
    assert main(["weights", "hf", "a.ckpt"]) == 2


@pytest.mark.parametrize(
    ("rule", "rows", "fits"),
    [
        ("w | rotary_pairs(heads=12)", 96, True),
        ("w | rotary_pairs(heads=6)", 96, False),
        ("w | rotary_pairs(heads=6, share=0.5)", 96, False),
        ("w | rotary_pairs(heads=12, share=0.5)", 192, True),
        ("w | rotary_halves(heads=1)", 8, True),
        ("w | rotary_halves(heads=1)", 48, False),
        ("w | rotary_pairs(heads=18)", 144, True),
        ("w | part(index=0, of=4, span=2, groups=6)", 192, True),
        ("w | part(index=0, of=3)", 192, False),
        ("w | part(index=0, of=2, groups=3)", 60, False),
        ({"join": ["w", "w"], "groups": 8}, 96, True),
        ({"join": ["w", "w"], "groups": 3}, 96, False),
        ({"join": ["w", "w"], "then": "rotary_pairs(heads=12)"}, 96, False),
    ],
)
def test_which_counts_belong_to_a_config(rule, rows, fits):
    heads = Heads.of({"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 6})
    rules = parity.WeightMapping.of({"p": rule}).rules
    assert (not heads.misfits(rules, {"w": (rows, 4)})) == fits


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(8, 12, bias=False) for _ in range(2))

    def forward(self, x):
        return self.gate(x).relu() * self.up(x)


class Fused(nn.Cell):
    def __init__(self, offset):
        super().__init__()
        self.both, self.offset = nn.Dense(8, 24, has_bias=False), offset

    def construct(self, x):
        both = self.both(x).reshape(-1, 2, 2, 6)
        return (ms.ops.relu(both[:, :, 0]) * both[:, :, 1]).reshape(-1, 12) + self.offset


def gated(offset=0):
    save_file(Gated().state_dict(), "ref.safetensors")
    inputs = (np.random.default_rng(0).normal(size=(4, 8)).astype("float32"),)
    return parity.Port("gated", reference=Gated, port=lambda: Fused(offset), inputs=inputs)


def joined(groups, step=""):
    return {"both.weight": {"join": [f"gate.weight{step}", "up.weight"], "groups": groups}}


def test_a_port_refuses_rules_that_make_it_wrong_and_takes_others_that_do_not():
    port = gated()
    with pytest.raises(parity.CheckpointError, match=r"mapping is wrong.*should be.*groups=2"):
        parity.convert("ref.safetensors", "a.ckpt", port=port, mapping=joined(4))
    same = joined(2, " | transpose | transpose")
    assert not parity.convert("ref.safetensors", "a.ckpt", port=port, mapping=same).notes


def test_a_faulty_port_converts_with_the_given_rules():
    done = parity.convert("ref.safetensors", "a.ckpt", port=gated(1), mapping=joined(4))
    assert done.mapping.rules["both.weight"].groups == 4
    assert "did not confirm" in str(done)


def test_a_wrong_rule_for_a_layer_that_the_small_model_lacks_is_refused():
    config = transformers.GPT2Config(vocab_size=60, n_embd=16, n_layer=9, n_head=2, eos_token_id=0)
    transformers.GPT2Model(config).save_pretrained("hf")
    found = parity.convert("hf", "a.ckpt").mapping
    key = "blocks.8.attention.key.weight"
    rules = {**found.rules, key: f"{found.for_port([key])[key]} | transpose"}
    with pytest.raises(parity.CheckpointError, match=r"mapping is wrong.*blocks\.8"):
        parity.convert("hf", "b.ckpt", port=gpt2.PORT, mapping=rules)


def test_with_a_port_the_mapping_in_the_checkpoint_is_not_trusted():
    port = gated()
    parity.convert("ref.safetensors", "a.ckpt", mapping=joined(4))
    found = compare_checkpoints(Counterparts(port), "ref.safetensors", "a.ckpt")
    assert found.names("values") == ["both.weight"]
    with pytest.raises(parity.CheckpointError, match="mapping is wrong"):
        compare_checkpoints(Counterparts(port, joined(4)), "ref.safetensors", "a.ckpt")


def test_a_rule_that_gives_no_tensor_is_an_error():
    with pytest.raises(parity.CheckpointError, match=r"rule for other\.weight gives no tensor"):
        rules = {**joined(2), "other.weight": "up.weight"}
        parity.convert("ref.safetensors", "a.ckpt", port=gated(), mapping=rules)


@pytest.mark.parametrize("model_type", ["llama", "homemade"])
@pytest.mark.parametrize(
    ("changes", "unused"),
    [
        ({"tie_word_embeddings": False}, ["lm_head.weight"]),
        ({"attention_bias": True}, [f"model.layers.{{n}}.self_attn.{x}_proj.bias" for x in "qkvo"]),
    ],
)
def test_a_weight_that_the_model_uses_is_left_out_only_if_it_is_listed(model_type, changes, unused):
    mapping = llama(**changes)
    change_config(model_type=model_type)
    with pytest.raises(parity.CheckpointError, match=r"No rule reads .*unused"):
        parity.convert("hf", "a.ckpt", mapping=mapping)
    assert parity.convert("hf", "a.ckpt", mapping=replace(mapping, unused=tuple(unused))).left_out


@pytest.mark.parametrize(
    "changes",
    [
        {"intermediate_size": 72},
        {"vocab_size": 40},
        {"hidden_size": 144},
        {"num_key_value_heads": 9},
        {"num_attention_heads": 15, "head_dim": None},
    ],
    ids=str,
)
def test_shapes_are_checked_against_the_config_without_a_port(changes):
    mapping = llama()
    stored = load_file("hf/model.safetensors")
    shapes = {key: Tensor("float32", tuple(t.shape), t.numpy) for key, t in stored.items()}
    assert plainly_fit(shapes, LLAMA)
    change_config(**changes)
    with pytest.raises(parity.ParityError, match=r"does not fit its config|not divisible"):
        parity.convert("hf", "a.ckpt", mapping=mapping)


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_a_t5_plainly_fits_its_own_sizes_and_no_others(activation):
    sizes = {"vocab_size": 50, "d_model": 24, "d_kv": 5, "d_ff": 40, "num_heads": 4}
    sizes["relative_attention_num_buckets"] = 8
    config = transformers.T5Config(**sizes, num_layers=1, feed_forward_proj=activation)
    stored = transformers.T5ForConditionalGeneration(config).state_dict()
    shapes = {key: Tensor("float32", tuple(t.shape), t.numpy) for key, t in stored.items()}
    assert plainly_fit(shapes, sizes)
    assert not any(plainly_fit(shapes, {**sizes, name: 2 * size}) for name, size in sizes.items())


def test_the_way_back_needs_a_config_that_from_pretrained_can_load_it_with():
    mapping = llama()
    parity.convert("hf", "a.ckpt", mapping=mapping)
    as_trained("a.ckpt")
    Path("own.json").write_text(json.dumps(LLAMA))
    for port in (None, "gpt2"):
        with pytest.raises(parity.UsageError, match="has no model_type"):
            parity.convert("trained.ckpt", "back", port=port, mapping=mapping, config="own.json")
    with pytest.raises(parity.CheckpointError, match="config is that of a BertModel"):
        parity.convert("trained.ckpt", "back", mapping=mapping, config=bert.PORT.config)
    change_config(attention_bias=True)
    with pytest.raises(parity.CheckpointError, match=r"No rule gives .*q_proj\.bias"):
        parity.convert("trained.ckpt", "back", mapping=mapping, config="hf")
    Path("hf/config.json").unlink()
    parity.convert("hf", "b.ckpt", mapping=mapping)
    assert "has no config.json" in str(parity.convert("b.ckpt", "back"))


def test_the_advice_for_a_missing_pooler_works(capsys):
    transformers.BertForMaskedLM(bert.PORT.config).save_pretrained("hf")
    assert main(["convert", "hf", "a.ckpt", "--save-mapping", "rules.toml"]) == 2
    assert "--save-mapping rules.toml" in capsys.readouterr().err
    lines = Path("rules.toml").read_text().splitlines()
    kept = [f'{x.partition("=")[0]}= "keep()"' if '= "pooler' in x else x for x in lines]
    Path("rules.toml").write_text("\n".join(kept))
    for port in ([], ["--port", "bert"]):
        assert (
            main(["convert", "hf", "a.ckpt", "--mapping", "rules.toml", "--overwrite", *port]) == 0
        )
        assert "keeps its initial values" in capsys.readouterr().out


def test_a_task_head_beside_the_base_model_is_left_out_without_asking_transformers(monkeypatch):
    transformers.BertForPreTraining(bert.PORT.config).save_pretrained("hf")
    mapping = parity.convert("hf", "a.ckpt").mapping
    monkeypatch.delattr("parity.frameworks.transformers_weights.candidates")
    assert "cls.seq_relationship.bias" in parity.convert("hf", "b.ckpt", mapping=mapping).left_out


def test_another_dtype_than_the_port_s_is_noted():
    port = gated()
    save_file(Gated().bfloat16().state_dict(), "ref.safetensors")
    assert "--dtype float32" in str(parity.convert("ref.safetensors", "a.ckpt", port=port))
    assert not parity.convert("ref.safetensors", "b.ckpt", port=port, dtype="float32").notes

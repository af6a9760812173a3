"""`parity convert`, judged by ``load_checkpoint`` and ``from_pretrained`` themselves."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import nn

import parity
from parity.cli import main
from parity.conversion import origin
from parity.harness.cases import Case
from parity_models import bert, gpt2
from tests import converting
from tests.converting import (
    CONFIG,
    assert_same_bits,
    convert,
    loaded_port,
    only,
    rewrite,
    scrambled,
    stored,
    without,
)

model, original = converting.model, converting.original


def test_with_no_options_the_port_computes_what_the_reference_does_and_comes_back(model, capsys):
    cell = loaded_port(gpt2.PORT, CONFIG, "found.ckpt")
    parity.assert_parity(model.transformer, cell, {"input_ids": np.arange(12)[None]})
    assert main(["convert", "found.ckpt", "back"]) == 0
    printed = capsys.readouterr()
    assert "Wrote back: 40 tensors" in printed.out
    assert "100%" in printed.err
    assert_same_bits(stored("back"), stored("hf"))
    assert Path("back/config.json").read_text() == Path("hf/config.json").read_text()
    again = transformers.AutoModelForCausalLM.from_pretrained("back")
    assert_same_bits(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("suffix", ["ckpt", "safetensors"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(model, suffix, dtype):
    assert convert("hf", f"half.{suffix}", "--dtype", dtype) == 0
    parameters = ms.load_checkpoint(f"half.{suffix}", format=suffix)
    assert {parameter.dtype for parameter in parameters.values()} == {getattr(ms, dtype)}
    parity.convert(f"half.{suffix}", "half")
    halved = {name: tensor.to(getattr(torch, dtype)) for name, tensor in stored("hf").items()}
    assert_same_bits(stored("half"), halved)
    assert transformers.AutoModel.from_pretrained("half", dtype="auto").dtype == getattr(
        torch, dtype
    )
    parity.convert("half", f"wide.{suffix}", mapping="rules.toml", dtype=ms.float32)
    parity.convert(f"wide.{suffix}", "again", dtype=getattr(torch, dtype))
    assert_same_bits(stored("again"), halved)


def test_a_checkpoint_that_was_trained_goes_back_with_its_config(model, capsys):
    cell = loaded_port(gpt2.PORT, CONFIG, "found.ckpt")
    wrapped = nn.WithLossCell(
        cell,
        nn.MSELoss(),
    )
    step = nn.TrainOneStepCell(wrapped, nn.Adam(cell.trainable_params(), 0.01))
    ids = np.arange(12)[None]
    step(ms.Tensor(ids), ms.ops.ones((1, 12, 32)))
    ms.save_checkpoint(step, "trained.ckpt", append_dict={"epoch_num": 3, "note": "words"})
    assert convert("trained.ckpt", "back") == 2
    assert "--config" in capsys.readouterr().err
    assert convert("trained.ckpt", "back", "--config", "hf") == 0
    assert "Left out, because the reference has no place for them" in capsys.readouterr().out
    trained = transformers.GPT2Model.from_pretrained("back")
    assert not trained.wpe.weight.equal(model.transformer.wpe.weight)
    parity.assert_parity(trained, cell, {"input_ids": ids})


def test_a_wrapper_s_prefix_is_removed_and_a_missing_weight_or_a_wrong_config_is_an_error(model):
    parameters = ms.load_checkpoint("found.ckpt")
    both = {f"{p}.{k}": v * (p == "net") for p in ("net", "moment1") for k, v in parameters.items()}
    ms.save_checkpoint([{"name": k, "data": v} for k, v in both.items()], "wrapped.ckpt")
    parity.convert("wrapped.ckpt", "back", mapping="rules.toml", config=CONFIG)
    assert_same_bits(stored("back"), model.transformer.state_dict())
    for change, words in (
        ({"n_layer": 4}, "lacks"),
        ({"n_layer": 2}, "no place"),
        ({"n_inner": 8}, "shape"),
    ):
        config = transformers.GPT2Config(**{**CONFIG.to_dict(), **change})
        with pytest.raises(parity.CheckpointError, match=words):
            parity.convert("found.ckpt", "wrong", config=config)
    del parameters["blocks.1.attention.key.weight"]
    ms.save_checkpoint(parameters, "less.ckpt")
    with pytest.raises(parity.CheckpointError, match=r"lacks blocks\.1\.attention\.key\.weight"):
        parity.convert("less.ckpt", "wrong", mapping="rules.toml", config="hf")


@pytest.mark.parametrize("port", [None, "gpt2"])
def test_a_torch_file_with_old_buffers_and_a_tied_weight_under_both_names(model, port):
    state = {**model.state_dict(), "transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}
    rewrite(lambda _: state, "pytorch_model.bin", torch.save)
    done = parity.convert("hf", "a.ckpt", mapping="rules.toml", port=port)
    assert set(done.left_out) == {"lm_head.weight", "transformer.h.0.attn.masked_bias"}
    assert "masked_bias" in str(done)
    parity.convert("a.ckpt", "back")
    assert_same_bits(stored("back"), state)


def test_a_tied_weight_under_its_other_name(model):
    rules = {"table": "transformer.wte.weight", "norm.{n}": "transformer.h.{n}.ln_1.weight"}
    rewrite(lambda t: {k.replace("transformer.wte", "lm_head"): v for k, v in t.items()})
    with pytest.raises(parity.CheckpointError, match="which GPT2LMHeadModel uses"):
        parity.convert("hf", "a.ckpt", mapping=rules)
    parity.convert("hf", "a.ckpt", mapping=only(rules))
    assert np.array_equal(
        ms.load_checkpoint("a.ckpt")["table"].asnumpy(), stored("hf")["lm_head.weight"]
    )


@pytest.mark.parametrize("way", [{"port": "bert"}, {"mapping": "rules.toml"}], ids=str)
def test_bert_s_old_names_and_heads(tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    model = scrambled(transformers.BertForPreTraining(bert.PORT.config))
    model.save_pretrained("hf")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    rewrite(
        lambda t: {
            next((k.replace(a, b) for a, b in old.items() if a in k), k): v for k, v in t.items()
        }
    )
    inputs = {"input_ids": np.arange(12)[None]}
    expected = Case(bert.PORT).build_port()
    mapping = parity.load_weights(model.bert, expected, inputs)
    mapping.save("rules.toml")
    done = parity.convert("hf", "a.safetensors", **way)
    assert set(done.left_out) == {key for key in stored("hf") if key.startswith("cls.")}
    cell = loaded_port(bert.PORT, model.config, "a.safetensors")
    assert parity.compare_weights(model.bert, cell, mapping).passed
    parity.convert("a.safetensors", "back")
    assert_same_bits(stored("back"), stored("hf"))
    monkeypatch.setattr(origin, "_SPARE_BYTES", 10_000)
    parity.convert("hf", "b.ckpt", mapping=mapping)
    assert "Not in the folder" in str(parity.convert("b.ckpt", "less"))
    assert_same_bits(stored("less"), without("cls.predictions.transform.dense")(stored("hf")))


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("ViTForImageClassification", {**SMALL, "image_size": 8, "patch_size": 4}),
        ("MixtralForCausalLM", {**SMALL, "vocab_size": 30, "num_key_value_heads": 1}),
        (
            "T5ForConditionalGeneration",
            {"d_model": 16, "d_ff": 24, "num_layers": 2, "vocab_size": 30},
        ),
        ("ResNetModel", {"hidden_sizes": [8, 16], "depths": [2, 3], "embedding_size": 4}),
    ],
)
def test_what_from_pretrained_would_load_is_what_is_converted(tmp_path, kind, fields):
    kind = getattr(transformers, kind)
    model = scrambled(kind(kind.config_class(**fields)))
    model.save_pretrained(tmp_path / "hf")
    state = {**dict(model.named_parameters()), **without("inv_freq")(dict(model.named_buffers()))}
    rules = parity.WeightMapping.of({f"net.{name}": name for name in state}).rules
    mapping = parity.WeightMapping.summarising(rules, state)
    assert not parity.convert(tmp_path / "hf", tmp_path / "a.ckpt", mapping=mapping).left_out
    loaded = ms.load_checkpoint(str(tmp_path / "a.ckpt"))
    assert_same_bits({k[4:]: torch.tensor(v.asnumpy()) for k, v in loaded.items()}, state)
    parity.convert(tmp_path / "a.ckpt", tmp_path / "back")
    assert_same_bits(kind.from_pretrained(tmp_path / "back").state_dict(), model.state_dict())


class Named(nn.Cell):
    def __init__(self):
        super().__init__(auto_prefix=False)
        self.matrix = ms.Parameter(ms.ops.zeros((3, 5)), name="kernel")

    def construct(self, x):
        return x @ self.matrix


def test_a_plain_torch_model_whose_port_names_its_parameter(tmp_path):
    port = parity.Port(
        "named",
        reference=lambda: torch.nn.Linear(3, 5, bias=False),
        port=Named,
        inputs=(np.random.default_rng(0).normal(size=(4, 3)),),
    )
    weight = torch.randn(5, 3)
    torch.save({"epoch": 1, "state_dict": {"module.weight": weight}}, tmp_path / "a.pt")
    parity.convert(tmp_path / "a.pt", tmp_path / "a.ckpt", port=port)
    cell = Named()
    assert ms.load_param_into_net(cell, ms.load_checkpoint(str(tmp_path / "a.ckpt"))) == ([], [])
    assert np.array_equal(cell.matrix.asnumpy(), weight.T)
    parity.convert(tmp_path / "a.ckpt", tmp_path / "back")
    assert_same_bits(stored(tmp_path / "back"), {"module.weight": weight})


def test_rules_for_other_heads_are_refused_and_fills_that_were_trained_are_noted(model):
    rules = only({"w": {"join": ["wpe.weight", "zeros()"], "groups": 3}}, "")
    with pytest.raises(parity.CheckpointError, match=r"other heads.*groups = 3.*--port"):
        parity.convert("hf", "a.ckpt", mapping=rules)
    rules = only({"w": {"join": ["wpe.weight", "zeros()"], "groups": 4}}, "")
    parity.convert("hf", "a.ckpt", mapping=rules)
    ms.save_checkpoint([{"name": "w", "data": ms.load_checkpoint("a.ckpt")["w"] + 1}], "b.ckpt")
    assert "have changed" in str(parity.convert("b.ckpt", "back", mapping=rules, config="hf"))


@pytest.mark.slow
def test_gpt2_from_the_hub(tmp_path):
    done = parity.convert(gpt2.PORT.pretrained, tmp_path / "gpt2.safetensors")
    assert done.left_out and all(key.endswith(".attn.bias") for key in done.left_out)
    parity.convert(done.target, tmp_path / "back")
    first, second = map(
        transformers.GPT2LMHeadModel.from_pretrained, (gpt2.PORT.pretrained, tmp_path / "back")
    )
    assert_same_bits(first.state_dict(), second.state_dict())

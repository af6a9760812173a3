"""`parity convert`, judged by ``load_checkpoint`` and ``from_pretrained`` themselves."""

import json
import os
import shutil
import signal
import subprocess
import sys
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
from parity.conversion import origin
from parity.harness.cases import Case
from parity.harness.routing import with_config
from parity_models import bert, gpt2

CONFIG = transformers.GPT2Config(
    vocab_size=60, n_embd=32, n_layer=3, n_head=2, n_positions=24, bos_token_id=0, eos_token_id=0
)
INDEX = "model.safetensors.index.json"


def scrambled(model):
    for weight in model.parameters():
        weight.detach().normal_(0, 0.2)
    return model.eval()


def stored(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert tensor.equal(second[name]), name


def loaded_port(declared, config, path):
    cell = Case(with_config(declared, config)).build_port()
    parameters = ms.load_checkpoint(str(path), format=Path(path).suffix[1:])
    assert ms.load_param_into_net(cell, parameters, strict_load=True) == ([], [])
    return cell


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A sharded GPT-2 with a head, and the mapping that a conversion finds for it."""
    home = tmp_path_factory.mktemp("original")
    model = scrambled(transformers.GPT2LMHeadModel(CONFIG))
    model.save_pretrained(home / "hf", max_shard_size="40KB")
    parity.convert(home / "hf", home / "found.ckpt", save_mapping=home / "rules.toml")
    return model, home


@pytest.fixture
def model(original, tmp_path, monkeypatch):
    """The working folder gets a copy of the checkpoint as hf/, of found.ckpt and of rules.toml."""
    shutil.copytree(original[1], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return original[0]


def convert(*arguments):
    return main(["convert", *arguments, "--mapping", "rules.toml"])


def rewrite(change, name="model.safetensors", save=save_file):
    """Replace the shards with one file of changed tensors."""
    tensors = change({name: tensor.clone() for name, tensor in stored("hf").items()})
    for file in Path("hf").glob("model*"):
        file.unlink()
    save(tensors, f"hf/{name}")


def only(rules, prefix="transformer."):
    """A mapping of a few rules, which calls the rest of GPT-2 unused."""
    names = [key.removeprefix("transformer.") for key in stored("hf")]
    return replace(parity.WeightMapping.of(rules), unused=tuple(prefix + name for name in names))


def without(*parts):
    return lambda tensors: {k: v for k, v in tensors.items() if not any(p in k for p in parts)}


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


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def shard():
    return sorted(Path("hf").glob("model-*"))[1]


def cut(path):
    os.truncate(path, Path(path).stat().st_size - 100)


def index(text):
    return lambda: Path("hf", INDEX).write_text(text)


def torch_file(state):
    return lambda: rewrite(lambda _: state, "pytorch_model.bin", torch.save)


def changed(name, tensor):
    return lambda: rewrite(lambda tensors: {**tensors, f"transformer.{name}": tensor})


DAMAGE = {
    "truncated shard": (lambda: cut(shard()), "safetensors (", "is truncated or corrupt"),
    "empty shard": (lambda: shard().write_bytes(b""), "(0 bytes) is truncated or corrupt"),
    "pointer": (lambda: shard().write_text("version https://git-lfs"), "Git LFS pointer"),
    "missing shard": (lambda: shard().unlink(), "Shards are missing", "model-00002-of"),
    "other shard": (lambda: save_file({"x": torch.ones(1)}, shard()), "but it does not"),
    "index cut short": (index('{"weight_map": {"a"'), f"{INDEX} is not valid JSON"),
    "index of nothing": (index("[]"), "has no weight_map"),
    "index of numbers": (index('{"weight_map": {"a": 1}}'), "puts a in 1"),
    "index of elsewhere": (index('{"weight_map": {"a": "../found.ckpt"}}'), "no file in its"),
    "no index": (lambda: Path("hf", INDEX).unlink(), "None of model.safetensors"),
    "config": (lambda: Path("hf/config.json").write_text("{,}"), "config.json is not valid JSON"),
    "pickled code": (torch_file({"x": Runs()}), "could run code"),
    "no state": (torch_file([1, 2]), "holds no state dict"),
    "truncated torch file": (
        lambda: (torch_file({"x": torch.ones(99)})(), cut("hf/pytorch_model.bin")),
        "is truncated or corrupt",
    ),
    "lost weight": (lambda: rewrite(without("h.1.ln_2.bias")), "lacks h.1.ln_2.bias,"),
    "lost kind": (lambda: rewrite(without("ln_2.bias")), "lacks h.0.ln_2.bias and 2 like it"),
    "lost layer": (lambda: rewrite(without("h.2.")), "lacks h.2."),
    "odd shape": (changed("h.0.attn.c_attn.bias", torch.ones(97)), "attn.bias has the shape (97,)"),
    "quantised": (changed("ln_f.bias", torch.ones(32).to(torch.float8_e4m3fn)), "F8_E4M3"),
    "overflow": (changed("ln_f.bias", torch.full((32,), 1e5)), "norm.beta holds 100000"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_a_clear_error_and_the_old_target_stays(model, capsys, damage):
    harm, *words = DAMAGE[damage]
    harm()
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    assert convert("hf", "found.ckpt", "--overwrite", "--dtype", "fp16") == 2
    printed = capsys.readouterr().err
    assert all(part in printed for part in words) and "Traceback" not in printed, printed
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hf", "found.ckpt"], "already exists. Give --overwrite"),
        (["found.ckpt", "hf"], "already exists. Give --overwrite"),
        (["hf", "a.ckpt", "--save-mapping", "hf/config.json"], "already exists"),
        (["hf", "a.ckpt", "--save-mapping", "a.ckpt"], "is the checkpoint's name"),
        (["found.ckpt", "rules.toml", "--overwrite"], "is a file"),
        (["hf", "folder"], "hf is no MindSpore checkpoint"),
        (["found.ckpt", "a.safetensors"], "is a MindSpore checkpoint already"),
        (["found.ckpt", "a.bin"], "writes no .bin file"),
        (["absent.ckpt", "back"], "There is no file or folder"),
        (["hf", "rules.toml/a.ckpt"], "Cannot write"),
        (["hf", "a.ckpt", "--dtype", "int8"], "is not one of float32"),
        (["hf", "a.ckpt", "--port", "gtp2"], "Did you mean 'gpt2'"),
    ],
)
def test_misuse(model, capsys, arguments, words):
    assert convert(*arguments) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["gpt2", "homemade"])
def test_a_rule_that_matches_no_layer_is_an_error(model, model_type):
    Path("config.json").write_text(json.dumps({**CONFIG.to_dict(), "model_type": model_type}))
    rules = {"table": "wte.weight", "{n}.gain": "h.{n}.ln_3.weight"}
    with pytest.raises(parity.CheckpointError, match=r"lacks h\.\{n\}\.ln_3\.weight"):
        parity.convert("hf", "a.ckpt", mapping=rules, config="config.json")


def test_a_mapping_is_checked_against_the_port(model):
    mapping = parity.WeightMapping.load("rules.toml")
    less = {key: rule for key, rule in mapping.rules.items() if key != "norm.beta"}
    with pytest.raises(parity.CheckpointError, match=r"no rule for the port's norm\.beta"):
        parity.convert("hf", "a.ckpt", port="gpt2", mapping=less)
    with pytest.raises(parity.CheckpointError, match=r"norm\.beta has the shape \(32,\)"):
        parity.convert("hf", "a.ckpt", port="gpt2", mapping={**less, "norm.beta": "wpe.weight"})
    kept = parity.WeightMapping.of({**less, "norm.beta": "keep()"})
    with pytest.raises(parity.CheckpointError, match=r"No rule reads transformer\.ln_f\.bias"):
        parity.convert("hf", "a.ckpt", port="gpt2", mapping=kept)
    done = parity.convert("hf", "a.ckpt", port="gpt2", mapping=replace(kept, unused=("ln_f.bias",)))
    assert "keeps its initial values: norm.beta" in str(done)


def test_overwriting_a_folder_replaces_only_the_checkpoint_and_never_the_source(model):
    Path("hf/notes.txt").write_text("mine")
    assert convert("hf", str(shard()), "--overwrite") == 2
    original = {name: tensor.clone() for name, tensor in stored("hf").items()}
    assert convert("found.ckpt", "hf", "--overwrite") == 0
    names = {path.name for path in Path("hf").iterdir()}
    assert names == {"model.safetensors", "config.json", "generation_config.json", "notes.txt"}
    assert_same_bits(stored("hf"), original)
    assert convert("hf", "port/model.safetensors") == 0
    with pytest.raises(parity.UsageError, match="would replace its own source"):
        parity.convert("port/model.safetensors", "port", overwrite=True)


KILLED_HALF_WAY = """
import os, signal, sys, parity
from parity.conversion import writing

def progress(step):
    assert not {"torch", "mindspore", "transformers"} & set(sys.modules)
    if "%" in step and int(step.partition("%")[0]) >= 50:
        os.kill(os.getpid(), signal.SIGKILL)

writing._REPORT_EVERY = 1
parity.convert(*sys.argv[1:], mapping="rules.toml", progress=progress)
"""


@pytest.mark.parametrize("names", [("hf", "a.safetensors"), ("found.ckpt", "back")])
def test_a_saved_mapping_needs_no_framework_and_a_kill_leaves_nothing_that_loads(model, names):
    before = set(Path().iterdir())
    done = subprocess.run([sys.executable, "-c", KILLED_HALF_WAY, *names], capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    (left,) = set(Path().iterdir()) - before
    assert all(path.name.endswith(".partial") for path in (left, *left.iterdir()))
    assert convert(*names) == 0
    assert set(Path().iterdir()) - before == {Path(names[1])}


PEAK_MEMORY = """
import re, pathlib, parity

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

convert, before = parity.convert, peak()
convert(".", "port.safetensors", mapping={"w": {"join": ["a", "b"], "then": "transpose"}})
convert("port.safetensors", "back")
print((peak() - before) * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_weight_fused_from_two_shards_takes_less_memory_than_one(tmp_path):
    part = torch.arange(2**25, dtype=torch.int32).view(-1, 2048)
    for name in "ab":
        save_file({name: part}, tmp_path / f"{name}.safetensors")
    places = {name: f"{name}.safetensors" for name in "ab"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY], cwd=tmp_path)
    assert int(peak) < part.nbytes
    assert_same_bits(stored(tmp_path / "back"), dict.fromkeys("ab", part))
    shutil.rmtree(tmp_path)


def test_what_a_later_version_keeps_in_the_checkpoint_is_refused(model):
    save_file({"x": torch.ones(1)}, "a.safetensors", {"parity": json.dumps({"version": 2})})
    with pytest.raises(parity.CheckpointError, match="Upgrade parity"):
        parity.convert("a.safetensors", "back")


@pytest.mark.slow
def test_gpt2_from_the_hub(tmp_path):
    done = parity.convert(gpt2.PORT.pretrained, tmp_path / "gpt2.safetensors")
    assert done.left_out and all(key.endswith(".attn.bias") for key in done.left_out)
    parity.convert(done.target, tmp_path / "back")
    first, second = map(
        transformers.GPT2LMHeadModel.from_pretrained, (gpt2.PORT.pretrained, tmp_path / "back")
    )
    assert_same_bits(first.state_dict(), second.state_dict())

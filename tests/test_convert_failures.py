"""`parity convert` on damaged checkpoints, misuse and a kill: what it says, and what it leaves."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import parity
from tests import converting
from tests.converting import (
    CONFIG,
    INDEX,
    assert_same_bits,
    convert,
    rewrite,
    stored,
    without,
)

model, original = converting.model, converting.original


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

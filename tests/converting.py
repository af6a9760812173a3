"""What the tests of `parity convert` share."""

import shutil
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import pytest
import transformers
from safetensors.torch import load_file, save_file

import parity
from parity.cli import main
from parity.harness.cases import Case
from parity.harness.routing import with_config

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

"""Files as people save them give the clean result, or a message with the cause and the remedy."""

import json
import os
from types import SimpleNamespace

import pytest

import parity
from parity.cli import main
from parity.harness.texts import _samples
from parity.judging.limits import load_limits
from parity.training.log_files import read_log
from tests.zoo.quick import X, mlp

READERS = {
    "config": (parity.read_config, '{\n"model_type": "llama"\n}\n'),
    "limits": (load_limits, '[[limit]]\npath = "a"\nown = 1e-3\n'),
    "mapping": (parity.WeightMapping.load, '[weights]\n"a.{n}" = "b.{n}"\n'),
    "log": (lambda path: read_log(path).curve.losses, "step,loss\n1,0.5\n2,0.25\n"),
    "texts": (lambda path: _samples(SimpleNamespace(file=path)), "One.\nTwo.\n"),
}


@pytest.fixture
def read(tmp_path):
    def run(kind, content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return READERS[kind][0](tmp_path / "file")

    return run


def llama(**fields):
    return json.dumps({"model_type": "llama", **fields})


@pytest.mark.parametrize("kind", READERS)
def test_what_holds_for_every_kind(kind, read, tmp_path):
    text = READERS[kind][1]
    clean = read(kind, text)
    for end in ("\r\n", "\r"):
        assert read(kind, "\ufeff" + text.replace("\n", end)) == clean
    for encoding in ("utf-16", "utf-16-le"):
        if kind == "config":
            assert read(kind, text.encode(encoding)) == clean
        else:
            with pytest.raises(parity.UsageError, match="Save it as UTF-8"):
                read(kind, text.encode(encoding))
    with pytest.raises(parity.UsageError, match="as UTF-8"):
        read(kind, (text + "café").encode("cp1252"))
    os.truncate(tmp_path / "file", 300 << 20)
    with pytest.raises(parity.UsageError, match=r"is over \d+ MB"):
        READERS[kind][0](tmp_path / "file")


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("config", "", "is empty"),
        ("config", "{“model_type”: 1}", "left double quotation mark"),
        ("config", '{"a": 1,\n}', "Remove the comma"),
        ("config", '// mine\n{"a": 1}', "Remove the comment"),
        ("config", '```json\n{"a": 1}\n```', "code fence"),
        ("config", '{"a": True}', "lower case"),
        ("config", '{"a": "C:\\models"}', "backslash twice"),
        pytest.param("config", "[" * 100_000, "not a JSON config", id="deep"),
        ("config", llama(model_type="LLaMA "), 'Write it as "llama"'),
        ("config", llama(rope_theta="1e4"), "rope_theta is the text"),
        ("config", llama(rope_theta=float("nan")), "rope_theta is NaN"),
        ("config", llama(rope_scaling={"type": "linear", "factor": "2"}), "factor is the text"),
        ("config", llama(model_type="mine", tie_word_embeddings="false"), "without quotes"),
        ("limits", "[[limit]]\npath = “a”\n", "line 2.*left double quotation mark"),
        ("limits", "[[limit]]\nown =\xa01\n", "no-break space"),
        ("limits", "[[limit]]\nown = 1\nabsolute = True\n", "lower case"),
        ("limits", "[[limit]]\nown = 1\nown = 2", "overwrite.*own = 2"),
        ("mapping", 'version = "1"', "without quotes"),
        ("mapping", '[weights]\n"a.w" = "b"\na.w = "c"', "two rules for a.w"),
        ("mapping", '[weights]\n"a.{n}" = "b.{n}"\n"a.{i}" = "c.{i}"', "two rules for a.{n}"),
        ("mapping", '[weights]\na = {Join = ["b", "c"]}', "Join: Extra inputs"),
        ("mapping", '[weights]\na = ""', "must start with a reference weight's name"),
        ("mapping", "[weights]\na = {}", "A rule is a name"),
        ("log", '{\n"log_history": [{"loss": 1},]\n}', "line 2.*Remove the comma"),
        ("log", '{"log_history": [{"loss": 1}, {"loss": "x"}]}', "entry 2: loss is 'x'"),
        ("log", '{"log_history": null}', "no column"),
        ("log", "{'loss': 1.0}\n{'loss': 0.5}\n", "trainer_state.json"),
    ],
)
def test_a_slip_is_named(kind, text, words, read):
    with pytest.raises(parity.UsageError, match=words):
        read(kind, text)


@pytest.mark.parametrize("name", ["rope_thetta", "Rope-Theta"])
def test_a_misspelt_field_does_not_leave_the_default_unnoticed(name, read, tmp_path, capsys):
    with pytest.warns(UserWarning, match="rope_theta stays at its default"):
        read("config", llama(**{name: 5e5}, num_hidden_layers=2))
    assert main(["config", str(tmp_path / "file")]) == 1
    assert "rope_theta stays at its default" in capsys.readouterr().err
    assert main(["config", str(tmp_path / "file"), "--vouch", name]) == 0


@pytest.mark.filterwarnings("error")
def test_fields_that_are_only_alike_are_no_slips(read):
    leftovers = {"layer_norm_eps": 0.1, "sep_token_id": 7, "attention_dropout_prob": 0.5}
    assert read("config", llama(**leftovers, version="1.0")).rms_norm_eps == 1e-6


def test_a_cell_may_be_called_join(read):
    assert list(read("mapping", '[weights]\na.join.weight = "b"').rules) == ["a.join.weight"]


@pytest.mark.parametrize(
    "text",
    [
        "step,tag,value\n1,train/loss,0.5\n1,lr,0.1\n1000,train/loss,0.25\n1000,lr,0.1\n",
        "Step;Loss\n1;0,5\n1\N{NARROW NO-BREAK SPACE}000;0,25\n",
        "Epoch:[ 1/ 2], step:[ 1/ 2000], loss: 0.5, per_step_time: 9ms\n"
        "Epoch:[ 1/ 2], step:[ 1000/ 2000], loss: \x1b[32m0.25\x1b[0m, per_step_time: 9ms\n"
        "Epoch:[ 1/ 2], step:[ 1000/ 2000], eval loss: 7\n",
    ],
    ids=["by tag", "French", "mindformers"],
)
def test_further_forms_of_a_log(text, read):
    assert read("log", text) == {1: 0.5, 1000: 0.25}


@pytest.mark.parametrize("mapping", ["layers.toml", {0: "0"}, {"0": None}, {"0": [0]}], ids=str)
def test_a_layer_mapping_in_another_form(mapping):
    with pytest.raises(parity.UsageError, match=r"must be a dict|a path in quotes"):
        parity.compare(*mlp(), X, mapping=mapping)


def test_the_narrowest_pair_of_a_layer_mapping_holds():
    assert not parity.compare(*mlp(2), X, mapping={"0": "3", "*": "*"}).passed

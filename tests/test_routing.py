"""From a checkpoint or a config to its port."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers

import parity
from parity.cli import main
from parity.harness.cases import Case
from parity.harness.ownership import check_claims
from parity.harness.routing import route, with_config
from parity.harness.selection import select_cases
from parity_models import bert, gpt2
from tests.test_configs_ports import ON_CPU, PLAIN, WINDOWED

PORTS = "tests.test_configs_ports"
HOUSE = replace(PLAIN, model_types=["olmo"])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def check(capsys, *arguments):
    code = main(["check", *map(str, arguments)])
    return code, "".join(capsys.readouterr())


def retype(folder, model_type):
    fields = json.loads((folder / "config.json").read_text())
    text = json.dumps({**fields, "model_type": model_type})
    (folder / "config.json").write_text(text, "utf-8-sig")


def test_a_folder_is_checked_on_its_weights_and_an_unknown_type_can_be_routed(tmp_path, capsys):
    config = transformers.GPT2Config(n_embd=24, n_head=3, n_layer=3, vocab_size=70)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    code, printed = check(capsys, "tiny")
    assert code == 0 and "PASSED gpt2[tiny]" in printed and "no tokenizer" in printed

    retype(tmp_path / "tiny", "house_model")
    code, printed = check(capsys, "tiny")
    assert code == 2 and "--port gpt2" in printed
    assert check(capsys, "tiny", "--port", "gpt2")[0] == 0


def test_weights_of_another_model_do_not_pass_as_random_ones(tmp_path, capsys):
    transformers.GPT2Model(gpt2.PORT.config).save_pretrained("mixed")
    bert.PORT.config.save_pretrained("mixed")
    code, printed = check(capsys, "mixed")
    assert code == 2 and "is no whole checkpoint of BertModel" in printed


@pytest.mark.slow
def test_a_hub_name(capsys):
    code, printed = check(capsys, "openai-community/gpt2")
    assert code == 0 and "PASSED gpt2[openai-community/gpt2]" in printed


def test_a_7b_architecture_is_checked_without_weights(tmp_path, capsys):
    transformers.MistralConfig().save_pretrained("7b")
    code, printed = check(capsys, "7b", "--port", f"{PORTS}:WINDOWED")
    assert code == 2 and "Add --smoke" in printed
    assert check(capsys, "7b", "--smoke", "--port", f"{PORTS}:WINDOWED")[0] == 0
    assert check(capsys, "7b/config.json", "--port", f"{PORTS}:FORGETFUL")[0] == 1
    code, printed = check(capsys, "7b", "--smoke", "--port", f"{PORTS}:PLAIN")
    assert code == 2 and "sliding_window = 4096" in printed


def test_a_window_longer_than_the_real_input_is_still_tried(capsys):
    config = parity.shrink(transformers.MistralConfig())
    config.sliding_window = 40
    transformers.MistralModel(config).save_pretrained("long")
    assert check(capsys, "long", "--port", f"{PORTS}:FORGETFUL")[0] == 1
    assert [result.passed for result in parity.load_results("reports/results.json")] == [
        False,
        True,
    ]


def test_a_declared_checkpoint_s_config_is_checked_before_its_weights_load(tmp_path):
    transformers.LlamaConfig(rope_scaling={"type": "dynamic", "factor": 2.0}).save_pretrained("a")
    with pytest.raises(parity.ConfigError, match="rope_scaling"):
        Case(replace(PLAIN, pretrained=tmp_path / "a"), pretrained=True).build()


def test_another_family_is_judged_by_its_own_class():
    """Qwen2 has biases, of which its config says nothing."""
    config = parity.shrink(transformers.Qwen2Config())
    with pytest.raises(parity.ConfigError, match=r"Qwen2Model has other weights, such as .*bias"):
        with_config(WINDOWED, config)
    routed = with_config(replace(WINDOWED, model_types=["llama", "qwen2"]), config)
    assert routed.reference is transformers.Qwen2Model
    with pytest.raises(parity.ParityError, match="bias"):
        Case(routed).compare(ON_CPU)


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        (transformers.RobertaConfig(), "bert"),
        (transformers.GPTJConfig(), "gpt2"),
        (transformers.Qwen3Config(), "qwen2"),
        (transformers.DeiTConfig(), "vit"),
        (transformers.PretrainedConfig(model_type="gtp2"), "gpt2"),
    ],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_an_unknown_type_lists_the_nearest_ports(config, nearest):
    with pytest.raises(parity.ConfigError, match=f"nearest ports:\n  {nearest}:"):
        route(config, own=[PLAIN])


def test_a_second_port_of_the_same_model_runs_and_goes_before_the_installed_one():
    mine, yours = replace(bert.PORT, name="mine"), replace(bert.PORT, name="yours")
    check_claims([bert.PORT, mine])
    assert route(bert.PORT.config).name == "bert"
    assert route(bert.PORT.config, own=[mine]) is mine
    with pytest.raises(parity.ConfigError, match=r"'mine', 'yours'.*--port.*prefixed.*directly"):
        route(bert.PORT.config, own=[mine, yours])
    assert route(bert.PORT.config, own=[mine, replace(yours, model_types=())]) is mine
    with pytest.raises(parity.ConfigError, match="more than one port"):
        check_claims([replace(port, model_types=["bert"]) for port in (mine, yours)])


def test_a_type_that_transformers_owns_is_caught_in_the_declaration(tmp_path, capsys):
    class Mine(transformers.PretrainedConfig):
        model_type = "llama"

    with pytest.raises(parity.ConfigError, match=r"already owns.*prefixed.*directly"):
        replace(PLAIN, config=Mine(), model_types=["llama"])
    with pytest.warns(UserWarning, match="already owns"):
        replace(PLAIN, config=Mine())
    with pytest.warns(UserWarning, match="already owns"):
        replace(bert.PORT, port_config=Mine)
    (tmp_path / "taken.py").write_text(
        "import transformers as t\n"
        "class Mine(t.PretrainedConfig): model_type = 'llama'\n"
        "t.AutoConfig.register('llama', Mine)"
    )
    code, printed = check(capsys, "taken.py")
    assert code == 2 and "prefixed model_type" in printed


def test_a_port_that_a_package_registers_is_routed_to(tmp_path):
    record = tmp_path / "house-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: house\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        f"[parity.ports]\nplain = {__name__}:HOUSE\nbroken = nowhere:PORT\n"
    )
    sys.path.append(str(tmp_path))
    assert route(transformers.OlmoConfig()) is HOUSE
    with pytest.raises(parity.ConfigError, match="'broken' was left out"):
        route(transformers.WhisperConfig())


def test_the_manual_s_example(tmp_path, capsys):
    page = (Path(__file__).parents[1] / "docs" / "configs.md").read_text()
    declaration = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "manual.py").write_text(f"from {PORTS} import Llama as MyLlama\n{declaration}")
    transformers.LlamaConfig(num_key_value_heads=8).save_pretrained("7b")
    assert main(["config", "7b", "--port", "manual.py", "-o", "mine.json"]) == 0
    assert json.loads((tmp_path / "mine.json").read_text())["n_kv_heads"] == 8


def test_pytest_s_selection_takes_sources_too(tmp_path):
    transformers.LlamaConfig().save_pretrained("7b")
    (case,) = select_cases(["7b/config.json"], [f"{PORTS}:FORMERS"], tmp_path, pretrained=False)
    assert case.name == "formers[7b/config.json]-smoke"
    assert case.compare(ON_CPU).passed


def test_a_checkpoint_that_lacks_a_layer_does_not_pass(tmp_path, capsys):
    reference = Case(bert.PORT).build_unloaded()[0]
    state = {name: t for name, t in reference.state_dict().items() if "layer.1.output" not in name}
    reference.save_pretrained(tmp_path / "holed", state_dict=state)
    code, printed = check(capsys, str(tmp_path / "holed"))
    assert (code, "lacks encoder.layer.1.output" in printed) == (2, True)


def test_a_misspelt_vouch_and_an_existing_output(tmp_path, capsys):
    bert.PORT.config.save_pretrained(tmp_path)
    (tmp_path / "mine.json").write_text("mine")
    assert main(["config", str(tmp_path), "--vouch", "hiden_act"]) == 2
    assert "Did you mean 'hidden_act'" in capsys.readouterr().err
    command = ["config", str(tmp_path), "-o", str(tmp_path / "mine.json")]
    assert (main(command), (tmp_path / "mine.json").read_text()) == (2, "mine")
    assert main([*command, "--overwrite"]) == 0


def test_declared_inputs_that_do_not_fit_a_shrunk_model_raise_no_false_alarm():
    declared = replace(gpt2.PORT, inputs={"input_ids": np.full((1, 200), 40_000)})
    assert not parity.translate_config(transformers.GPT2Config(), declared).errors


@pytest.mark.parametrize("name", ["llama", "theirs"])
def test_a_bundled_port_gives_way_to_an_installed_one(name, tmp_path, monkeypatch):
    package = tmp_path / "other-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: other\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[parity.ports]\n{name} = other_{name}:PORT\n")
    (tmp_path / f"other_{name}.py").write_text(
        "import dataclasses, parity_models.llama as bundled\n"
        f"PORT = dataclasses.replace(bundled.PORT, name={name!r}, pretrained='theirs')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert route(transformers.LlamaConfig()).pretrained == "theirs"

"""A user's project: its pytest configuration, its own tests, and slips in its declarations."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import parity
from parity.cli import main
from parity.harness.cases import Case
from parity.harness.project import configured_ports
from parity_models import bert

PORTS = """
from dataclasses import replace
from parity_models import bert
PORT = replace(bert.PORT, name="own", pretrained=None)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "own_ports.py").write_text(PORTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nparity_ports = own_ports.py\n")
    (tmp_path / "test_of_the_project.py").write_text("def test_mine(): assert False")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("own_ports", "test_of_the_project"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "pytest.ini",
            "\ufeff[pytest]\r\naddopts = -k 5%\r\nparity_ports =\r\n  a.py\r\n  'b c.py'",
        ),
        ("tox.ini", "[tox]\n[pytest]\nparity_ports = a.py 'b c.py'"),
        ("setup.cfg", "[tool:pytest]\nparity_ports = a.py 'b c.py'"),
        ("pyproject.toml", "[tool.pytest.ini_options]\nparity_ports = \"a.py 'b c.py'\""),
        ("pyproject.toml", "[tool.pytest]\nparity_ports = ['a.py', 'b c.py']"),
        ("pytest.toml", "[pytest]\nparity_ports = ['a.py', 'b c.py']"),
    ],
)
def test_each_of_pytest_s_files_is_read_from_a_folder_below(tmp_path, monkeypatch, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "below").mkdir()
    (tmp_path / "below" / "pyproject.toml").write_text("[project]\ndependencies = ['pytest']")
    monkeypatch.chdir(tmp_path / "below")
    assert configured_ports() == (["a.py", "b c.py"], tmp_path)


def test_commands_know_the_project_s_ports_by_name_and_by_model_type(project, capsys):
    (project / "own").mkdir()
    bert.PORT.config.to_json_file("config.json")
    assert main(["check", "own", "config.json"]) == 0
    names = [result.name for result in parity.load_results("reports/results.json")]
    assert names == ["own", "own[config.json]-smoke"]
    assert main(["fuzz", "own", "--list"]) == 0
    assert main(["check", "owm"]) == main(["check", "own_port.py"]) == 2
    said = capsys.readouterr().err
    assert "Did you mean 'own'" in said and "Did you mean 'own_ports.py'" in said


def test_recording_with_no_port_named_takes_the_project_s(project):
    assert main(["record"]) == 0
    assert [path.name for path in (project / "recordings").iterdir()] == ["own"]


def test_a_config_of_another_family_is_called_that(project, capsys):
    transformers.GPT2Config(activation_function="relu").to_json_file("config.json")
    assert main(["check", "config.json", "--port", "own"]) == 2
    assert "is a 'gpt2' model, and port 'own' is for 'bert'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("paths", "addopts", "ran"),
    [
        ([], "", "1 failed, 1 passed"),
        (["test_of_the_project.py"], "", " 1 failed in"),
        ([], "--pyargs parity", "own tests were not collected"),
    ],
)
def test_a_plain_pytest_runs_the_suites_and_the_project_s_tests(
    project, capsys, paths, addopts, ran
):
    options = ["-k", "mine or layers_agree", "-p", "no:cacheprovider", "-W", "ignore"]
    with (project / "pytest.ini").open("a") as settings:
        settings.write(f"addopts = {addopts}\n")
    assert pytest.main([*paths, *options]) == (0 if addopts else 1)
    assert ran in capsys.readouterr().out


@pytest.mark.nightly
def test_so_it_does_under_xdist_with_the_environment_inside_the_project(project, monkeypatch):
    packages = project / ".venv" / "site-packages"
    shutil.copytree(Path(parity.__file__).parent, packages / "parity")
    (packages / "test_of_a_library.py").write_text("def test_mine(): assert False")
    monkeypatch.setenv("PYTHONPATH", str(packages))
    command = [sys.executable, "-m", "pytest", "-v", "-n1", "-k", "mine or layers_agree"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in printed and "PASSED .venv/site-packages/parity/" in printed
    assert [result.name for result in parity.load_results("reports/results.json")] == ["own"]


def declare(**changes):
    fields = {"reference": transformers.BertModel, "port": bert.PORT.port} | changes
    return parity.Port("own", **fields)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reference": bert.PORT.port, "port": transformers.BertModel}, "are swapped"),
        ({"reference": transformers.AutoModel}, "the model's own class"),
        ({"config": {"hidden_size": 8}}, "a BertConfig object, not a dict"),
        ({"config": transformers.BertConfig}, "a BertConfig object, not a class"),
        ({"inputs": parity.Text}, "with the call"),
    ],
)
def test_a_slip_in_a_declaration_is_named(changes, words):
    with pytest.raises(parity.UsageError, match=words):
        declare(**changes)


def test_an_auto_class_stands_for_the_one_that_it_chooses(tmp_path):
    bert.PORT.config.save_pretrained(tmp_path)
    auto = transformers.AutoModelForMaskedLM
    for given in ({"config": bert.PORT.config}, {"pretrained": tmp_path}):
        assert declare(reference=auto, **given).reference is transformers.BertForMaskedLM


def test_an_error_inside_transformers_is_placed_at_the_user_s_line():
    with pytest.raises(parity.ModelError, match=r"came from \S*test_project.py:\d+"):
        Case(declare(port=lambda config: config.num_layer)).build_port()

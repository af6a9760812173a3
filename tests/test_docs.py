"""The examples in the documentation run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import parity
from parity.cli import main

CHECKOUT = Path(__file__).parents[1]


def example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)[1]


def test_the_readme_s_comparison(capsys):
    exec(example("README.md"), {})
    head, culprit, *_ = capsys.readouterr().out.splitlines()
    assert head.startswith("FAILED SequentialCell: 1 culprit")
    assert "<string>:" in culprit


def test_the_generation_example(capsys):
    exec(example("docs/generation.md"), {})
    assert capsys.readouterr().out.count("[") == 3


def test_the_diagnoser_example():
    names = {}
    exec(example("docs/causes.md"), names)
    assert names["culprit"].cause == "clipped"


def test_the_recording_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("docs/recordings.md"), {})
    assert (tmp_path / "run" / "manifest.json").is_file()


def test_the_declared_port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_port.py").write_text(example("docs/ports.md"))
    assert main(["check", "my_port.py:PORT"]) == 0


def test_loading_weights_and_the_mapping_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = example("docs/weights.md")
    exec(code, {})
    assert re.search(r'# ("both.*)', code)[1] in (tmp_path / "mapping.toml").read_text()
    (tmp_path / "shown.toml").write_text(example("docs/weights.md", "toml"))
    assert len(parity.WeightMapping.load("shown.toml").rules) == 4


@pytest.fixture
def guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "distil.py").write_text(example("docs/guide.md"))
    yield tmp_path
    sys.modules.pop("distil", None)


def test_the_guide_reaches_a_green_pytest_in_under_20_lines(guide, monkeypatch):
    code, settings = example("docs/guide.md"), example("docs/guide.md", "ini")
    assert len([line for line in (code + settings).splitlines() if line.strip()]) < 20
    (guide / "pytest.ini").write_text(settings)
    (guide / "test_own.py").write_text("def test_own(): assert 1 + 1 == 2")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True)
    assert (done.returncode, " 7 passed" in done.stdout) == (0, True), done.stdout
    assert "collected 7 items" in done.stdout


def test_the_guide_s_fault(guide, capsys):
    (guide / "distil.py").write_text(
        example("docs/guide.md").replace("epsilon=1e-12", "epsilon=1e-2")
    )
    assert main(["check", "distil.py"]) == 1
    assert "FAILED distil: 1 culprit" in capsys.readouterr().out


@pytest.mark.slow
def test_the_guide_s_commands_on_the_real_checkpoint(guide):
    commands = re.findall(
        r"^parity (\w+ distilbert/.*)", (CHECKOUT / "docs/guide.md").read_text(), re.M
    )
    assert [main(command.split()) for command in commands] == [0, 0, 0]
    assert (guide / "distil.ckpt").stat().st_size > 250e6

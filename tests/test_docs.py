"""The examples in the documentation run."""

import re
from pathlib import Path

from parity.cli import main

CHECKOUT = Path(__file__).parents[1]


def example(page):
    return re.search(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)[1]


def test_the_readme_s_comparison(capsys):
    exec(example("README.md"), {})
    head, culprit, *_ = capsys.readouterr().out.splitlines()
    assert head.startswith("FAILED SequentialCell: 1 culprit")
    assert "<string>:" in culprit


def test_the_declared_port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_port.py").write_text(example("docs/ports.md"))
    assert main(["check", "my_port.py:PORT"]) == 0

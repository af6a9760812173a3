"""Each side where the other framework is absent.

PYTHON_WITHOUT_MINDSPORE may name another interpreter, such as one that MindSpore has no build for.
"""

import os
import subprocess
import sys

import parity
from parity.cli import main
from tests.catalogue.subjects import BERT


def without(package, code, folder):
    """Run the code in a Python that cannot import that package."""
    blocked = f"import sys; sys.modules[{package!r}] = None\n{code}"
    python = os.environ.get(f"PYTHON_WITHOUT_{package.upper()}", sys.executable)
    done = subprocess.run([python, "-c", blocked], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_side_runs_where_the_other_framework_is_absent(tmp_path):
    recording = """
import torch, parity
parity.record(torch.nn.GELU(), (torch.randn(4, 8),), "gelu")
"""
    replaying = """
import pytest, parity
from mindspore import nn
from parity.cli import main
print(parity.compare("gelu", nn.GELU()))
assert main(["check", "gpt2-lm"]) == 2
assert main(["check", "gpt2-lm", "--recordings=recordings"]) == 0
options = ["--parity-recordings=recordings", "--parity-port=translation", "-p", "no:cacheprovider"]
sys.exit(pytest.main(["--pyargs", "parity.suites", *options]))
"""
    without("mindspore", recording, tmp_path)
    assert main(["record", "gpt2-lm", "translation", "-o", str(tmp_path / "recordings")]) == 0
    said = without("torch", replaying, tmp_path)
    assert "activation: It computes the tanh approximation of GELU" in said
    assert "PASSED gpt2-lm" in said and "1 passed" in said


def test_a_model_of_transformers_is_recorded_without_mindspore(tmp_path):
    recording = """
import torch, transformers, parity
model = transformers.BertModel.from_pretrained("saved")
ids = torch.arange(1, 25).reshape(2, 12)
parity.record(model, {"input_ids": ids, "attention_mask": (ids < 21).long()}, "run")
"""
    reference, port, _ = BERT.build()
    reference.save_pretrained(tmp_path / "saved")
    without("mindspore", recording, tmp_path)
    result = parity.compare(tmp_path / "run", port)
    assert result.passed and len(result.layers) > 30


def test_what_needs_mindspore_says_where_to_get_it(tmp_path):
    code = """
import contextlib, parity, pytest
from parity.cli import main
pytest.raises(parity.UsageError, parity.use_device, "cpu").match("Python 3.12")
open("mine.py", "w").write("import mindspore")
with contextlib.redirect_stderr(sys.stdout):
    for words in ("check bert", "doctor", "weights mine.py:PORT"):
        assert main(words.split()) == 2
    print("Under pytest:")
    assert pytest.main(["--pyargs", "parity.suites", "-p", "no:cacheprovider"]) in (2, 4)
"""
    commands, under_pytest = without("mindspore", code, tmp_path).split("Under pytest:")
    remedy = "in an environment of Python 3.12"
    assert commands.count(remedy) == 3 and remedy in under_pytest
    assert "Traceback" not in commands and "INTERNALERROR" not in under_pytest

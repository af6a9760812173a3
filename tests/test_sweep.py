"""``parity sweep`` on a small library that mirrors transformers' class names."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from mindspore import Parameter, nn, ops

from parity.cli import main
from parity.errors import ConfigError, UsageError
from parity.harness.cases import Settings
from parity.report.run import NotRun
from parity.report.storage import load_run
from parity.sweeping import summary
from parity.sweeping.architectures import Architecture, declare, find_architectures
from parity.sweeping.worker import Job, compare_one
from tests.zoo import mirror


def test_without_names_it_finds_each_base_model_and_takes_any_spelling_of_one():
    found = find_architectures(mirror, [])
    assert [(each.name, each.class_name) for each in found] == [
        ("bert", "BertModel"),
        ("t5", "T5Model"),
    ]
    named = find_architectures(mirror, ["GPT-2", "gpt2", "llamaforcausallm"])
    assert [each.class_name for each in named] == ["GPT2Model", "LlamaForCausalLM"]


def test_a_wrong_name_or_library_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'llama'"):
        find_architectures(mirror, ["lama"])
    with pytest.raises(UsageError, match="no class with the name"):
        find_architectures(sys, [])


@pytest.mark.parametrize(
    "name, verdict, detail",
    [
        ("LlamaForCausalLM", "agrees", "layers, outputs within"),
        ("Qwen2ForCausalLM", "diverges", ": activation"),
        ("MistralForCausalLM", "agrees", "; runs only with use_cache=False"),
        ("vit", "unable to run", "has no ViTModel"),
        ("BertConfig", "unable to run", "is not a model"),
    ],
)
def test_each_architecture_gets_a_verdict_and_its_reason(name, verdict, detail, tmp_path):
    job = Job("", tmp_path, Settings.parse("cpu", "cpu", ()))
    outcome = compare_one(mirror, *find_architectures(mirror, [name]), job)
    assert summary.verdict_of(outcome) == verdict and detail in summary.detail_of(outcome)


def test_a_reference_with_layers_that_no_checkpoint_holds_is_not_compared(monkeypatch):
    class Listing(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.aliases, self.extra = [self.pooler], [torch.nn.Linear(2, 2)]

    monkeypatch.setattr(sys.modules["transformers"], "BertModel", Listing)
    with pytest.raises(ConfigError, match="plain list or dict, extra, so"):
        declare(mirror, Architecture("bert", "BertModel"))


def test_a_reason_that_opens_a_list_is_shown_with_its_first_entry():
    outcome = NotRun("x", "2 weights cannot be settled:\n  a fits none\n  b fits none")
    assert summary.detail_of(outcome) == "2 weights cannot be settled: a fits none"


def test_a_weight_that_a_weight_norm_computes_needs_no_counterpart():
    class Normed(nn.Cell):
        def __init__(self, config):
            super().__init__()
            self.inner = nn.Dense(3, 4)
            self.weight_g, self.weight_v = Parameter(ops.ones((4, 1))), Parameter(ops.ones((4, 3)))

    declared = declare(SimpleNamespace(GPT2Model=Normed), Architecture("gpt2", "GPT2Model"))
    port = declared.port(declared.config)
    frozen = [name for name, weight in port.parameters_and_names() if not weight.requires_grad]
    assert frozen == ["inner.weight"]


@pytest.mark.nightly
def test_it_outlives_a_crash_and_a_hang_and_leaves_only_its_report(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    names = ["bert", "t5", "LlamaForCausalLM"]
    assert main(["sweep", mirror.__file__, *names, "--timeout", "20"]) == 2
    run = load_run(tmp_path / "reports" / "results.json")
    assert [(result.name, result.passed) for result in run.results] == [(names[2], True)]
    crash, hang = (case.message for case in run.not_run)
    assert "signal 6" in crash and "last words" in crash and "took over 20 s" in hang
    assert [path.name for path in tmp_path.iterdir()] == ["reports"]
    assert "1 of 3 architectures agree, 0 diverge and 2 are unable" in capfd.readouterr().out

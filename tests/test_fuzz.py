"""Fuzzing a user's own small ports: what is drawn, discarded, found, replayed and pinned."""

import json
import shlex
import sys
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st
from mindspore import nn, ops

import parity
from parity.cli import main
from parity.fuzzing import pins, strategies
from parity.fuzzing.drawing import drawn, examples
from parity.fuzzing.inputs import Layout
from parity.fuzzing.subject import Subject
from parity.fuzzing.trials import Trials
from parity.harness.cases import Settings
from parity_models import llama, qwen2, translation

ON_CPU = Settings.parse("cpu", "cpu", ())


@dataclass
class Config:
    width: int = 16
    activation: str = "relu"
    epsilon: float = 1e-5
    leak: int = 0


class Reference(torch.nn.Module):
    """Each token gets a sum over those up to it."""

    def __init__(self, config):
        super().__init__()
        self.dense = torch.nn.Linear(config.width, config.width)
        self.act = {"relu": torch.nn.ReLU, "silu": torch.nn.SiLU}[config.activation]()
        self.norm = torch.nn.LayerNorm(config.width, config.epsilon)

    def forward(self, x, attention_mask):
        real = attention_mask[..., None]
        return self.norm(self.act(self.dense(x * real)).cumsum(1) + x * real)


class Mine(nn.Cell):
    def __init__(self, config):
        super().__init__()
        self.dense = nn.Dense(config.width, config.width)
        self.act = {"relu": nn.ReLU, "silu": nn.SiLU}[config.activation]()
        self.norm = nn.LayerNorm((config.width,), epsilon=config.epsilon)

    def construct(self, x, attention_mask):
        real = attention_mask[..., None].astype(x.dtype)
        return self.norm(ops.cumsum(self.act(self.dense(x * real)), 1) + x * real) + self.leak(x)

    def leak(self, x):
        return 0.0


def inputs(config):
    mask = (np.arange(7) < np.array([[7], [4], [2]])).astype(np.int64)
    return {"x": np.random.default_rng(0).normal(size=(3, 7, config.width)), "attention_mask": mask}


def declare(port=Mine, **more):
    return parity.Port(
        "mine", reference=Reference, port=port, config=Config(), inputs=inputs, **more
    )


def fixed_epsilon(config):
    return Mine(replace(config, epsilon=1e-5))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_a_right_port_passes_and_nothing_is_written(project):
    result = parity.fuzz(declare())
    assert result.passed, result
    assert result.varied == [
        *("width", "activation", "epsilon"),
        *("input.batch", "input.length", "input.padding"),
    ]
    assert result.cases > 16
    assert set(result.rejected) == {"KeyError: 'gelu'", "KeyError: 'gelu_new'"}
    assert set(result.invariants) == {"padding", "independence", "causality", "reuse"}
    assert not list(project.iterdir())


def test_an_ignored_field_is_named_and_holding_or_vouching_for_it_passes():
    (found,) = parity.fuzz(declare(fixed_epsilon)).counterexamples
    assert (found.ignored, found.fields) == (("epsilon",), ("epsilon",))
    assert [(culprit.path, culprit.cause) for culprit in found.culprits] == [
        ("norm", "norm-epsilon")
    ]
    assert found.values["input.length"] == found.values["input.batch"] == 1
    assert "The port ignores epsilon" in str(found)
    for way in ({"fuzz": parity.Fuzz(hold=["eps*"])}, {"vouch": ["epsilon"]}):
        result = parity.fuzz(declare(fixed_epsilon, **way), cases=2)
        assert result.passed and "epsilon" not in result.varied


def test_a_port_may_refuse_a_value_and_may_not_crash_on_one():
    def refusing(config):
        if config.activation != "relu":
            raise NotImplementedError("only ReLU")
        return Mine(config)

    class Crashing(Mine):
        def leak(self, x):
            return 0 * x.reshape(3, 7, -1).sum()

    result = parity.fuzz(declare(refusing), cases=3)
    assert result.passed and result.refused.total() == 1
    assert 'refuses activation="silu"' in str(result)
    narrow = parity.Fuzz(hold=["width", "activation", "epsilon", "input.padding"])
    result = parity.fuzz(declare(Crashing, fuzz=narrow))
    assert "The port raised" in result.counterexamples[0].error


def test_a_run_steers_clear_of_rejections_and_fails_where_it_cannot():
    class Choosy(Reference):
        def forward(self, x, attention_mask):
            assert x.shape[1] in (1, 7, 70), "no such length"
            return super().forward(x, attention_mask)

    port = replace(declare(), reference=Choosy)
    steered = parity.fuzz(port, cases=6)
    assert steered.passed and "ran only with other values of input.length." in str(steered)
    result = parity.fuzz(replace(port, fuzz=parity.Fuzz(vary={"input.length": range(8, 71)})))
    assert not result.passed and not result.counterexamples
    assert "discarded" in result.problems[0] and "no such length" in result.problems[0]


@pytest.mark.parametrize(
    ("invariant", "leak"),
    [
        ("padding", lambda x: x[:, -1:]),
        ("independence", lambda x: x[:1]),
        ("causality", lambda x: x[:, -1:]),
    ],
)
def test_an_invariant_shows_a_leak_that_the_limits_admit(invariant, leak):
    leaking = type("Leaking", (Mine,), {"leak": lambda self, x: 1e-3 * leak(x)})
    port = declare(leaking, limits=parity.Limit(own=1e-2, accumulated=1e-2))
    (found,) = parity.fuzz(port).counterexamples
    assert found.result.passed and invariant in found.broken


def test_an_invariant_that_the_reference_lacks_is_not_asked_of_the_port():
    class Backwards(torch.nn.Module):
        def forward(self, x):
            return x.flip(0, 1).sin()

    class Same(nn.Cell):
        def construct(self, x):
            return ops.sin(ops.flip(x, (0, 1)))

    given = (np.random.default_rng(0).normal(size=(3, 6, 8)),)
    result = parity.fuzz(parity.Port("bare", reference=Backwards, port=Same, inputs=given), cases=6)
    assert result.passed and result.varied == ["input.batch", "input.length"]
    assert not result.invariants["causality"]


def test_a_strategy_extends_what_is_drawn():
    def leaking(config):
        return type("Leaking", (Mine,), {"leak": lambda self, x: x * (config.leak > 6)})(config)

    wider = parity.Fuzz(vary={"leak": st.integers(0, 9)}, hold=["activation", "epsilon"])
    (found,) = parity.fuzz(declare(leaking, fuzz=wider)).counterexamples
    assert (found.values["leak"], found.when) == (7, "only when leak is at least 7")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: parity.Fuzz(vary={"width": 3}), "Hypothesis strategy"),
        (lambda: declare(fuzz=True), "parity.Fuzz, or False"),
        (lambda: Subject(declare(fuzz=parity.Fuzz(hold=["epsilom"]))), "Did you mean 'epsilon'"),
        (lambda: Subject(declare(fuzz=parity.Fuzz(vary={"input.lenght": [1]}))), "'input.length'"),
        (lambda: Subject(declare(fuzz=parity.Fuzz(vary={"input.batch": [0]}))), "cannot be 0"),
        (lambda: Subject(declare(fuzz=parity.Fuzz(vary={"width": st.nothing()}))), "no values"),
        (lambda: Subject(declare(fuzz=parity.Fuzz(vary={"width": [int]}))), "written down"),
        (lambda: parity.fuzz(declare(), "weekly"), "not a fuzz profile"),
        (lambda: parity.fuzz(declare(), cases=0), "1 or more"),
        (lambda: strategies.rope_scalings("yarm"), "none of"),
    ],
)
def test_misuse_names_its_cause(make, words):
    with pytest.raises(parity.UsageError, match=words):
        make()


def test_the_printed_command_replays_and_a_pin_runs_every_time(project, capsys):
    source = project / "it's $(mine).py"
    source.write_text(
        "from tests.test_fuzz import Mine, declare, fixed_epsilon\nBAD = declare(fixed_epsilon)\n"
    )
    (project / "cured.py").write_text("from tests.test_fuzz import declare\nGOOD = declare()\n")
    assert main(["fuzz", source.name, "--pin"]) == 1
    command = shlex.split(capsys.readouterr().out.split("Replay: ")[1].splitlines()[0])
    assert command[:3] == ["parity", "fuzz", f"{source.name}:BAD"]
    assert main(command[1:]) == 1
    assert "norm-epsilon" in capsys.readouterr().out

    (pin,) = (project / pins.FOLDER).iterdir()
    pin.write_bytes(b"\xef\xbb\xbf" + pin.read_bytes().replace(b"\n", b"\r\n"))
    assert main(["fuzz", source.name, "--profile", "off"]) == 1
    assert f"on the pinned case {pin}" in capsys.readouterr().out
    assert main(["fuzz", "cured.py", "--profile", "off"]) == 0
    assert "1 pinned" in capsys.readouterr().out
    assert main(["fuzz", "cured.py", "--replay", '{"activation": "gelu"}']) == 2
    assert main(["fuzz", "cured.py", "--list"]) == 0
    assert "input.length   1 to 70" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade parity"),
        ({"format": "other"}, "not a pinned case"),
        ({"values": []}, "an object as values"),
        ({"values": {"widht": 8}}, "Did you mean 'width'"),
        ({"values": {"input.padding": "middle"}}, "cannot be"),
    ],
)
def test_a_bad_pin_is_an_error(project, change, words):
    path = pins.write_pin(project / "pins", "mine", {}, "")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(parity.UsageError, match=words):
        parity.fuzz(declare(fuzz=parity.Fuzz(pins="pins")), "off")


def test_a_case_s_state_does_not_reach_the_next(monkeypatch):
    from parity.frameworks import mindspore_side

    events, fresh = [], mindspore_side.fresh_state

    def noting(config):
        events.append("built")
        return Mine(config)

    monkeypatch.setattr(mindspore_side, "fresh_state", lambda m: events.append("fresh") or fresh(m))
    assert parity.fuzz(declare(noting), cases=2).passed
    assert events[:4] == ["fresh", "built"] * 2 and "built built" not in " ".join(events)


def test_rounding_in_one_output_is_no_fault():
    """One output that cancels to nearly nothing has a large relative error in a right port."""

    class Sum(torch.nn.Module):
        def forward(self, x):
            return x.sum(-1, keepdim=True)

    class Rounded(nn.Cell):
        def construct(self, x):
            return x.sum(-1, keepdims=True) + 5e-6

    given = (np.random.default_rng(0).normal(size=(1, 40)),)
    port = parity.Port("sum", reference=Sum, port=Rounded, inputs=given)
    trials = Trials(Subject(port), ON_CPU)
    cases = [{"input.batch": 1, "input.seed": seed} for seed in range(150)]
    unlucky = next(case for case in cases if trials.screen(case).failed)
    assert trials.examine(unlucky).failed and not trials.judge(unlucky).failed


def test_a_transformers_config_gives_valid_and_varied_cases_for_one_seed():
    subject = Subject(qwen2.PORT)
    cases = list(islice(drawn(subject.space, 0), 60))
    assert cases[:10] == list(islice(drawn(subject.space, 0), 10))
    assert cases[:10] != list(islice(drawn(subject.space, 1), 10))
    configs = list(map(subject.config, cases))
    assert all(len(config.layer_types) == config.num_hidden_layers for config in configs)
    assert {"sliding_attention", "full_attention"} == {k for c in configs for k in c.layer_types}
    windowed = [case for case in cases if case["sliding_window"]]
    assert {case["input.length"] > case["sliding_window"] for case in windowed} == {True, False}
    assert any(case["input.length"] == case["max_position_embeddings"] for case in cases)
    assert len({case["input.padding"] for case in cases}) == 4


def test_the_public_strategy_gives_configs_of_the_same_class():
    for config in (llama.PORT.config, translation.PORT.config, transformers.BartConfig()):
        found = examples(strategies.configs(config), 8, 0)
        assert {type(each) for each in found} == {type(config)}
        assert len({repr(each) for each in found}) > 3


def test_inputs_keep_the_pattern_of_the_declared_ones():
    declared = {
        "src": np.arange(14).reshape(2, 7) + 5,
        "src_key_padding_mask": np.arange(7) >= np.array([[7], [3]]),
        "tgt": np.arange(10).reshape(2, 5) + 5,
        "tgt_mask": np.tri(5, dtype=bool),
        "position_ids": np.tile(np.arange(7), (2, 1)),
    }
    sizes = {"batch": 4, "length": 9, "target_length": 8, "padding": "left", "seed": 0}
    values = {f"input.{name}": size for name, size in sizes.items()}
    made, _ = Layout(declared, False).make(declared, values, None, None)
    assert (made["src"].shape, made["tgt"].shape) == ((4, 9), (4, 8))
    assert made["src"].min() >= 5 and (made["position_ids"] == np.arange(9)).all()
    assert (made["tgt_mask"] == np.tri(8, dtype=bool)).all()
    padding = made["src_key_padding_mask"]
    assert padding[:, 0].sum() == 3 and not padding[:, -1].any()


def test_the_manual_s_declaration_narrows_and_extends():
    page = (Path(__file__).parents[1] / "docs" / "fuzzing.md").read_text()
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    axes = Subject(names["PORT"]).space.axes
    assert axes["mlp_bias"].options == [False]
    assert axes["input.batch"].options == list(range(1, 10))
    assert [table and table["rope_type"] for table in axes["rope_scaling"].options] == [
        None,
        "linear",
    ]


def test_a_fault_that_either_side_of_an_image_shows():
    port = parity.Port(
        "same",
        reference=lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1)),
        port=lambda: nn.SequentialCell(nn.Conv2d(3, 8, 3, 2, has_bias=True)),
        inputs=(np.random.default_rng(0).normal(size=(2, 3, 9, 9)),),
    )
    (found,) = parity.fuzz(port).counterexamples
    assert found.when == "only when a side of the image is even"
    assert [culprit.cause for culprit in found.culprits] == ["padding"]

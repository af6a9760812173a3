"""What a diagnosis promises beyond the catalogue: its interface, its restraint and its cost."""

from importlib.metadata import EntryPoint

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from parity.diagnosis import registry
from parity.wording import numbered
from tests.zoo import copy, culprits
from tests.zoo.quick import X, cell, dense, mlp, module


def sandwich(theirs, ours):
    """Two dense layers with a function between them on each side."""
    reference = module(lambda s, x: s.b(theirs(s.a(x))), a=tnn.Linear(16, 16), b=tnn.Linear(16, 8))
    port = cell(lambda s, x: s.b(ours(s.a(x))), a=dense(reference.a), b=dense(reference.b))
    return reference, port, (X,)


def only(result):
    (culprit,) = result.culprits
    return culprit


def test_the_same_fault_in_32_blocks_is_one_finding_with_32_places():
    result = parity.compare(*mlp(depth=32, norms=True, approximate=True), (X,))
    (finding,) = result.findings
    assert [place.path for place in finding.places] == [str(4 * n + 1) for n in range(32)]
    assert finding.cause == "activation"
    assert "tanh approximation of GELU; the reference computes the exact GELU" in finding.evidence
    text = str(result)
    assert text.count("Fix: Use nn.GELU(approximate=False)") == 1
    assert "32 culprits in 129 layers, with 1 fault" in text
    assert "In 32 places: {1,5,9," in text


def test_different_faults_in_one_layer_of_two_blocks_are_two_findings():
    reference, port = mlp(depth=2, approximate=True)
    port[4] = nn.ReLU()
    first, second = parity.compare(reference, port, (X,)).findings
    assert "tanh approximation" in first.evidence
    assert "computes ReLU" in second.evidence


def test_places_are_spelt_as_ranges():
    paths = [f"blocks.{n}.fc1" for n in (0, 1, 2, 3, 7)] + ["head", "", "stage1.2"]
    assert numbered(paths) == "blocks.{0-3,7}.fc1, head, (top level), stage1.2"


def rolled(scene):
    for step in scene.named("relu"):
        changes = {step: np.roll(step.value, 1, -1) + 1}
        yield parity.Mistake("rolled", "It rolls the channels.", "Do not.", changes)


def cubed(scene):
    for step in scene.named("relu"):

        def changes(power, step=step):
            return {step: step.value**power}

        power = scene.fit(changes, [1.0, 2.0])
        yield parity.Mistake("power", f"It takes the power {power:g}.", "Do not.", changes(power))


def rolling(x):
    return ops.relu(ops.cat([x[..., -1:], x[..., :-1]], -1)) + 1


def test_a_users_diagnoser_names_what_was_unknown():
    models = sandwich(torch.relu, rolling)
    assert only(parity.compare(*models)).cause == "unknown"
    found = only(parity.compare(*models, diagnosers=[cubed, rolled]))
    assert (found.cause, found.evidence, found.fix) == (
        "rolled",
        "It rolls the channels.",
        "Do not.",
    )


def test_a_users_diagnoser_fits_its_constant():
    result = parity.compare(*sandwich(torch.relu, lambda x: ops.relu(x) ** 2.5), diagnosers=[cubed])
    assert only(result).evidence == "It takes the power 2.5."


def test_a_mistake_that_gives_other_numbers_is_not_reported():
    result = parity.compare(*sandwich(torch.relu, ops.silu), diagnosers=[rolled])
    assert only(result).cause == "activation"


def test_a_diagnoser_that_raises_costs_a_note_and_no_result():
    def broken(scene):
        raise KeyError("oops")

    result = parity.compare(*sandwich(torch.relu, ops.silu), diagnosers=[broken])
    assert only(result).cause == "activation"
    assert "diagnoser broken was left out" in result.notes[0]
    assert "oops" in result.notes[0]


@pytest.mark.parametrize(
    ("diagnoser", "words"),
    [
        (lambda scene: scene.named("weight")[0].value.fill(0), "read-only"),
        (lambda scene: scene.port.fill(0), "read-only"),
        (lambda scene: ["a guess"], "must yield parity.Mistake objects"),
        (lambda scene: [parity.Mistake("x", 1, "", {})], "must be text"),
        (lambda scene: [parity.Mistake("x", "", "", {"relu": X})], "must map steps"),
    ],
)
def test_a_careless_diagnoser_harms_nothing(diagnoser, words):
    reference = module(lambda s, x: s.a(x), a=tnn.Linear(16, 16))
    before = reference.a.weight.clone()
    port = cell(lambda s, x: s.a(x), a=copy(nn.Dense(16, 16), reference.a, transpose=True))
    result = parity.compare(reference, port, (X,), diagnosers=[diagnoser])
    assert only(result).cause == "weight-transposed"
    assert words in result.notes[0]
    assert torch.equal(before, reference.a.weight)


def test_an_installed_diagnoser_is_tried(monkeypatch):
    points = [
        EntryPoint("absent", "no_such_module:diagnoser", registry.GROUP),
        EntryPoint("rolled", f"{__name__}:rolled", registry.GROUP),
    ]
    monkeypatch.setattr(registry, "entry_points", lambda group: points)
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    result = parity.compare(*sandwich(torch.relu, rolling))
    assert only(result).cause == "rolled"
    assert "no_such_module" in result.notes[0]


@pytest.mark.parametrize("given", [rolled, ["rolled"]])
def test_diagnosers_of_another_type_are_refused(given):
    with pytest.raises(parity.UsageError, match="list of functions"):
        parity.compare(*mlp(), (X,), diagnosers=given)


def test_a_port_that_agrees_is_not_diagnosed():
    steps, calls = [], []
    reference, port = mlp(norms=True)
    reference.register_forward_hook(lambda *_: calls.append(1))
    assert parity.compare(reference, port, (X,), progress=steps.append, diagnosers=[pytest.fail])
    assert "finding the causes" not in steps
    assert len(calls) == 1


def test_diagnosis_leaves_the_reference_able_to_train():
    reference, port = mlp(norms=True, approximate=True)
    before = [weight.clone() for weight in reference.train().parameters()]
    assert not parity.compare(reference, port, (X,))
    assert reference.training
    reference(torch.tensor(X)).sum().backward()
    assert all(map(torch.equal, before, reference.parameters()))


def test_diagnosis_leaves_mindspore_able_to_train():
    reference, port, inputs = sandwich(torch.relu, ops.silu)
    port.set_grad()
    assert only(parity.compare(reference, port, inputs)).cause == "activation"
    weight = ms.Parameter(ops.ones(1), name="w")
    nn.AdamWeightDecay([weight], 0.1)((ops.ones(1),))
    assert weight.item() < 0.9


def in_place(x):
    y = x.clone()
    y[..., :8] = torch.nn.functional.gelu(y[..., :8])
    return y.mul_(2)


def test_a_mistake_is_followed_through_writes_to_a_slice():
    def ours(x):
        return ops.cat([ops.silu(x[..., :8]), x[..., 8:]], -1) * 2

    found = only(parity.compare(*sandwich(in_place, ours)))
    assert found.evidence == "It computes SiLU; the reference computes the exact GELU."


POSITION = (np.arange(7) >= 5)[:, None].astype(np.float32)
CHANNEL = (np.arange(16) % 4 == 1).astype(np.float32)


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (lambda x: x + ms.Tensor(POSITION) * x * x, "only in positions 5 to 6 of 7."),
        (lambda x: x + ms.Tensor(CHANNEL) * x * x, "only in channels 1, 5, ... 13 of 16."),
        (lambda x: x + 0.25, "the reference's plus 0.25."),
        (lambda x: x * ms.Tensor(1 + POSITION), "the reference's times 2."),
        (
            lambda x: x * ms.Tensor(np.linspace(2, 3, 16, dtype="f")),
            "a factor for each of the channels",
        ),
    ],
)
def test_an_unknown_cause_comes_with_the_errors_pattern(ours, words):
    found = only(parity.compare(*sandwich(lambda x: x * 3, lambda x: ours(x * 3))))
    assert (found.cause, found.fix) == ("unknown", "")
    assert words in found.evidence
    assert found.evidence in found.explanation


def test_nan_is_traced_to_the_operator_and_line_that_first_made_it():
    def ours(x):
        root = ops.sqrt(x)
        return root * 2

    found = only(parity.compare(*sandwich(lambda x: x.abs().sqrt() * 2, ours)))
    assert found.cause == "non-finite"
    assert "first comes from Sqrt" in found.evidence
    assert (found.file, found.line) == (__file__, ours.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("seed", range(6))
def test_noise_is_never_taken_for_a_known_mistake(seed):
    rng = np.random.default_rng(seed + 1)
    noise = ms.Tensor(rng.normal(size=X.shape).astype("f") * 10.0 ** -(seed % 5))
    result = parity.compare(*sandwich(torch.nn.functional.gelu, lambda x: ops.gelu(x) + noise))
    assert only(result).cause == "unknown"
    assert not result.notes


@pytest.mark.parametrize("wrong_calls", [{0}, {1, 2, 3, 4, 5, 6, 7, 8, 9}], ids=["first", "later"])
def test_a_port_with_two_answers_fails_whichever_comes_first(wrong_calls):
    calls = []

    def ours(x):
        calls.append(1)
        return x * (1.001 if len(calls) - 1 in wrong_calls else 1)

    found = only(parity.compare(*sandwich(lambda x: x * 1, ours)))
    assert (found.path, found.cause) == ("", "unrepeatable")


def test_a_fault_in_a_cell_that_also_does_the_next_step_is_one_culprit():
    reference = module(lambda s, x: s.f(s.a(x)), a=tnn.Linear(16, 16), f=tnn.Tanh())
    ours = copy(nn.Dense(16, 16, activation="tanh"), reference.a, transpose=True)
    found = only(parity.compare(reference, cell(lambda s, x: s.a(x), a=ours), (X / 4,)))
    assert (found.path, found.cause) == ("a", "weight-transposed")


def test_one_float16_cell_is_the_only_culprit():
    reference = module(
        lambda s, x: s.b(s.f(s.a(x))), a=tnn.Linear(16, 16), f=tnn.SiLU(), b=tnn.Linear(16, 8)
    )
    port = cell(
        lambda s, x: s.b(s.f(s.a(x)).float()),
        a=dense(reference.a).to_float(ms.float16),
        f=nn.SiLU(),
        b=dense(reference.b),
    )
    result = parity.compare(reference, port, (X,))
    assert culprits(result) == ["a"]
    assert only(result).cause == "precision"
    assert "MatMul in float16" in only(result).evidence


TURNS = np.outer(np.arange(7), 100.0 ** -np.arange(0, 1, 0.25)).astype(np.float32)


def attention(turn, weigh, scale=8**-0.5):
    def attend(x):
        query, key, value = (x.reshape(3, 7, 2, 8).swapaxes(1, 2) * n for n in (1, -0.5, 2))
        scores = turn(query) @ turn(key + 1).swapaxes(-1, -2) * scale
        return (weigh(scores) @ value).swapaxes(1, 2).reshape(3, 7, 16)

    return attend


def complex_turn(x):
    pairs = torch.view_as_complex(x.reshape(3, 2, 7, 4, 2).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones(7, 4), torch.tensor(TURNS))).flatten(3)


def turned(first, second, join):
    cos, sin = ms.Tensor(np.cos(TURNS)), ms.Tensor(np.sin(TURNS))
    return join([first * cos - second * sin, second * cos + first * sin], -1).reshape(3, 2, 7, 8)


def in_pairs(x):
    return turned(x[..., ::2], x[..., 1::2], ops.stack)


def written_softmax(scores):
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def written_dropout(scores):
    return ops.softmax(scores) * (ops.rand(scores.shape) > 0.1) / 0.9


WRITTEN = attention(complex_turn, written_softmax)
LATER = np.triu(np.full((7, 7), -1e9, np.float32), 1)


@pytest.mark.parametrize(
    ("theirs", "ours", "cause", "words"),
    [
        (WRITTEN, attention(in_pairs, ops.softmax, 0.25), "attention-scale", "by 1/4, the"),
        (
            WRITTEN,
            attention(lambda x: turned(x[..., :4], x[..., 4:], ops.cat), ops.softmax),
            "rotary",
            "the reference turns channel 2i with 2i + 1",
        ),
        (
            WRITTEN,
            attention(in_pairs, lambda scores: ops.softmax(scores + ms.Tensor(LATER))),
            "attention-mask",
            "the reference is not causal",
        ),
        (WRITTEN, attention(in_pairs, written_dropout), "dropout", "drops 10%"),
        (lambda x: 2 * torch.tanh(x / 2), lambda x: x * 1, "activation", "softly at 2"),
        (
            lambda x: torch.nn.functional.glu(x).repeat(1, 1, 2),
            lambda x: ops.tile(x[..., ::2] * ops.sigmoid(x[..., 1::2]), (1, 1, 2)),
            "weight-swapped",
            "every second channel",
        ),
        (
            lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
            lambda x: (x - x.mean(-1, True)) / ops.sqrt(x.var(-1, keepdims=True) + 1e-6),
            "norm-form",
            "sqrt(unbiased variance) + epsilon",
        ),
        (
            lambda x: torch.maximum(x.sqrt(), torch.tensor(0.0)).nan_to_num(1),
            lambda x: ops.nan_to_num(ops.maximum(ops.sqrt(x), 0), 1.0),
            "kernel",
            "Maximum",
        ),
    ],
)
def test_a_reference_that_writes_its_steps_out_is_read_too(theirs, ours, cause, words):
    found = only(parity.compare(*sandwich(theirs, ours)))
    assert found.cause == cause, found.explanation
    assert words in found.evidence


def test_a_pattern_names_the_axes_of_a_signal_whose_channels_come_first():
    bump = np.zeros((16, 7), np.float32)
    bump[3:6, 2] = 1, -2, 4
    reference = module(lambda s, x: s.a(x).transpose(1, 2), a=tnn.Linear(16, 16))
    port = cell(lambda s, x: s.a(x).swapaxes(1, 2) + ms.Tensor(bump), a=dense(reference.a))
    evidence = only(parity.compare(reference, port, (X,))).evidence
    assert "channels 3 to 5 of 16 and positions 2 of 7" in evidence

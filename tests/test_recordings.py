"""Record here, replay there."""

import errno
import json
import os
import shutil
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from parity.cli import main
from parity.harness.cases import Case, Settings
from parity.harness.recorded import record_case
from parity.recordings import folder, journal, making
from parity_models import bert, llama
from tests.catalogue import FAULTS
from tests.catalogue.subjects import BERT, compare
from tests.zoo import copy, culprits, plain, seeded
from tests.zoo.quick import cell, module

DATA = Path(__file__).parent / "data"
X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)


@pytest.fixture
def as_if_large(monkeypatch):
    """Then the matrices are kept as fingerprints alone, and no half precision is measured."""
    monkeypatch.setattr(making, "_SMALL_WEIGHTS", 0)
    monkeypatch.setattr(making, "_LARGEST_MATRIX", 0)


def small(activation=tnn.GELU, epsilon=1e-5):
    layers = tnn.Linear(8, 8), activation(), tnn.LayerNorm(8), tnn.Linear(8, 3)
    reference = seeded(tnn.Sequential(*layers))
    cells = nn.Dense(8, 8), nn.GELU(False), nn.LayerNorm((8,), epsilon=epsilon), nn.Dense(8, 3)
    return reference, nn.SequentialCell(list(map(copy, cells, layers)))


@pytest.fixture
def recorded(tmp_path):
    reference, port = small()
    return parity.record(reference, (X,), tmp_path / "run"), port


def verdict(result):
    return [(c.path, c.reference_path, c.cause, c.evidence, c.fix) for c in result.culprits]


def test_a_replay_measures_what_a_live_comparison_does(tmp_path):
    reference, port, inputs = BERT.build()
    live = parity.compare(reference, port, inputs)
    replay = parity.compare(parity.record(reference, inputs, tmp_path / "bert"), port)
    assert replay.passed and len(replay.layers) > 30
    assert (replay.layers, replay.outputs) == (live.layers, live.outputs)
    assert (replay.unpaired, replay.environment) == (live.unpaired, live.environment)
    assert str(tmp_path / "bert") in str(replay)


QUICK = (
    "square Conv1D weights not transposed",
    "part of a fused weight transposed",
    "kernel height and width exchanged",
    "key and value weights exchanged",
    "same padding in a strided convolution",
    "key groups tiled",
    "rotary turns neighbouring",
)
NEED_WEIGHTS_THE_PORT_LACKS = ("decoder given the encoder's position", "weight stored as float16")


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(f, id=f.name, marks=[pytest.mark.nightly] * (not f.name.startswith(QUICK)))
        for f in FAULTS
        if f.dtype == "float32" and not f.subject.pretrained
    ],
)
def test_a_fault_has_the_same_culprits_and_cause(fault, tmp_path, request):
    if not fault.name.startswith(NEED_WEIGHTS_THE_PORT_LACKS):
        request.getfixturevalue("as_if_large")
    with fault.seeded() as (reference, port, inputs):
        path = parity.record(reference, inputs, tmp_path / "run")
        result = compare(fault.subject, (path, port, None))
    assert sorted(culprits(result)) == fault.culprits, str(result)
    assert {culprit.cause for culprit in result.culprits} <= fault.causes, str(result)


def test_a_probe_finds_an_epsilon_that_the_input_hides(tmp_path):
    reference, port = small(epsilon=1e-7)
    path = parity.record(reference, (100 * X,), tmp_path / "run")
    result = parity.compare(path, port)
    assert all(layer.own.error < 1e-5 for layer in result.layers)
    assert verdict(result) == verdict(parity.compare(reference, port, (100 * X,)))
    assert [(c.path, c.cause) for c in result.culprits] == [("2", "norm-epsilon")]


def test_dropout_rates_are_compared(tmp_path):
    reference = seeded(tnn.Sequential(tnn.Linear(8, 8), tnn.Dropout(0.1)))
    port = nn.SequentialCell(copy(nn.Dense(8, 8), reference[0]), nn.Dropout(p=0.3))
    result = parity.compare(parity.record(reference, (X,), tmp_path / "run"), port)
    assert [(c.path, c.cause) for c in result.culprits] == [("1", "dropout")]


def test_float16_is_judged_by_the_recorded_noise(tmp_path):
    reference, right, inputs = plain.build(depth=2)
    path = parity.record(reference, inputs, tmp_path / "run")
    assert parity.compare(path, right, dtype="float16").passed
    wrong = plain.Plain(reference, {"scale": [1]})
    assert culprits(parity.compare(path, wrong, dtype="float16")) == ["steps.1.gaze"]


def test_a_large_recording_has_only_the_half_precision_asked_for(tmp_path, as_if_large):
    reference, port = small()
    path = parity.record(reference, (X,), tmp_path / "run")
    with pytest.raises(parity.ParityError, match=r"dtypes=\['float16'\]"):
        parity.compare(path, port, dtype="float16")
    parity.record(reference, (X,), path, dtypes="fp16")
    assert parity.compare(path, port, dtype="float16").passed


def test_a_reference_in_half_precision_is_left_as_it_was(tmp_path, as_if_large):
    reference, port = small()
    path = parity.record(reference.half(), (X,), tmp_path / "run")
    assert reference[0].weight.dtype == torch.float16
    assert parity.compare(path, port, dtype="float16").passed


def test_a_table_that_a_cast_has_rounded_is_named(tmp_path):
    class Scaled(tnn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", torch.tensor(X[0, 0]), persistent=False)

        def forward(self, x):
            return x * self.rates

    port = cell(lambda s, x: x * ms.Tensor(X[0, 0]))
    exact, cast = (
        parity.compare(parity.record(reference, (X,), tmp_path / "run"), port, dtype="float32")
        for reference in (Scaled(), Scaled().bfloat16())
    )
    assert exact.passed and "digits" not in str(exact)
    assert "lacks the digits of rates that a cast to bfloat16 has dropped" in str(cast)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_rotary_table_of_a_cast_model_of_transformers_is_made_again(dtype, tmp_path):
    with Case(llama.PORT).built(Settings.parse("cpu", "cpu", (), None)) as built:
        reference, port, inputs = built.arguments
        parity.load_weights(reference.to(dtype), port, inputs)
        path = parity.record(reference, inputs, tmp_path / "run")
        assert reference.model.rotary_emb.inv_freq.dtype == dtype
        result = parity.compare(path, port)
        assert result.passed and "digits" not in str(result)


class Odd(tnn.Module):
    def forward(self, x):
        return torch.special.i0e(x)


def test_the_result_says_what_the_recording_could_not_give(tmp_path):
    reference, port = small(Odd)
    result = parity.compare(parity.record(reference, (X,), tmp_path / "run"), port)
    assert culprits(result) == ["1"]
    assert "special_i0e without torch, so 1 could not be probed" in str(result)


def test_tensors_that_were_too_large_to_keep_are_named(tmp_path, monkeypatch):
    class Curve(tnn.Module):
        def forward(self, x):
            return (2 * x).tanh() * x

    class Ported(nn.Cell):
        def __init__(self):
            super().__init__()
            self.bend = nn.Sigmoid()

        def construct(self, x):
            return self.bend(2 * x) * x

    monkeypatch.setattr(journal, "_ALLOWANCE", 0)
    result = parity.compare(parity.record(Curve(), (X,), tmp_path / "run"), Ported())
    assert not result.passed and "lacks the largest tensors inside the model" in str(result)


def test_nested_and_plain_inputs_and_complex_results_cross(tmp_path):
    Pair = namedtuple("Pair", "left right")

    class Reference(tnn.Module):
        def forward(self, pair, more, gain, unused):
            x = (pair.left + pair.right + more["rows"][0]) * gain
            return {"z": torch.complex(x, -x), "sum": x.sum(), "gain": gain}

    class Ported(nn.Cell):
        def construct(self, pair, more, gain, unused):
            x = (pair.left + pair.right + more["rows"][0]) * gain
            return {"z": ops.Complex()(x, -x), "sum": x.sum(), "gain": gain}

    inputs = Pair(torch.tensor(X), ms.Tensor(2 * X)), {"rows": [X[0]]}, 0.5, None
    path = parity.record(Reference(), inputs, tmp_path / "run")
    result = parity.compare(path, Ported(), inputs)
    assert result.passed and [output.name for output in result.outputs] == ["z", "sum"]
    with pytest.raises(parity.UsageError, match="'3' is a range, which a recording cannot hold"):
        parity.record(Reference(), (*inputs[:3], range(2)), path)
    assert parity.compare(path, Ported()).passed


@pytest.mark.parametrize("noise", [torch.rand_like, lambda x: torch.tensor(np.random.rand())])
def test_a_random_reference_is_refused_and_no_port_is_blamed(tmp_path, noise):
    reference = module(lambda s, x: x + noise(x))
    with pytest.raises(parity.UsageError, match="draws random numbers"):
        parity.compare(reference, nn.Identity(), (X,))
    with pytest.raises(parity.UsageError, match="draws random numbers"):
        parity.record(reference, (X,), tmp_path / "run")
    assert parity.compare(module(lambda s, x: x + 0 * noise(x)), nn.Identity(), (X,)).passed


def test_other_inputs_and_other_weights_are_refused(recorded):
    path, port = recorded
    with pytest.raises(parity.ParityError, match="made with another input '0'"):
        parity.compare(path, port, (X + 1,))
    for parameter in port.trainable_params():
        parameter.set_data(parameter * 1.01)
    with pytest.raises(parity.ParityError, match=r"other weights: the port holds 0 of the .* 6"):
        parity.compare(path, port)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def edited(change):
    def edit(file):
        manifest = json.loads(file.read_text())
        change(manifest)
        file.write_text(json.dumps(manifest))

    return edit


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("tensors-*", lambda file: os.truncate(file, 200), "truncated: tensors-.* has 200 of"),
        ("tensors-*", flip_a_bit, "altered: tensors-.* does not match its checksum"),
        ("tensors-*", Path.unlink, "incomplete: it lacks tensors-"),
        ("index.json", flip_a_bit, "altered: index.json"),
        ("manifest.json", Path.unlink, "no recording, or not a whole one"),
        ("manifest.json", lambda file: os.truncate(file, 50), "truncated or altered"),
        ("manifest.json", edited(lambda m: m.update(version=2)), "version 2.*Upgrade parity"),
        ("manifest.json", edited(lambda m: m["files"].popitem()), "does not list all its tensors"),
        ("manifest.json", edited(lambda m: m["files"].update({"../x.json": {}})), "altered"),
    ],
)
def test_a_damaged_recording_is_refused_with_the_reason(recorded, name, damage, reason):
    path, port = recorded
    damage(next(path.glob(name)))
    with pytest.raises(parity.ParityError, match=reason):
        parity.compare(path, port)


def test_a_manifest_that_an_editor_saved_still_opens(recorded):
    path, port = recorded
    manifest = path / "manifest.json"
    manifest.write_bytes(manifest.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert parity.compare(manifest, port).passed


def test_a_full_disk_leaves_the_earlier_recording_and_nothing_else(recorded, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path, port = recorded
    monkeypatch.setattr(folder, "_SHARD", 1000)
    monkeypatch.setattr(folder.os, "fsync", full)
    with pytest.raises(parity.ParityError, match=r"Cannot write the recording .* No space left"):
        parity.record(small()[0], (np.tile(X, (9, 1, 1)),), path)
    assert [*path.parent.iterdir()] == [path] and parity.compare(path, port, (X,)).passed


def test_what_a_kill_leaves_is_no_recording_and_goes_with_the_next(tmp_path, monkeypatch):
    def snapshot(step):
        if "weights" in step:
            shutil.copytree(tmp_path / "live", tmp_path / "killed")

    reference, port = small()
    monkeypatch.setattr(folder, "_SHARD", 100)
    parity.record(reference, (X,), tmp_path / "live" / "run", progress=snapshot)
    (left,) = (tmp_path / "killed").iterdir()
    assert left.name.startswith(".") and any(left.glob("tensors-*"))
    with pytest.raises(parity.ParityError, match="not a whole one"):
        parity.compare(left, port)
    parity.record(reference, (X,), tmp_path / "killed" / "run")
    assert [place.name for place in (tmp_path / "killed").iterdir()] == ["run"]


def test_a_folder_with_other_files_is_never_replaced(recorded):
    path, _ = recorded
    (path / "notes.txt").write_text("mine")
    for place in (path, path.parent, path / "notes.txt"):
        with pytest.raises(parity.ParityError, match=r"no part of a recording|is a file"):
            parity.record(small()[0], (X,), place)
    assert (path / "notes.txt").read_text() == "mine"


def test_a_recording_of_format_version_1_still_opens():
    port = nn.SequentialCell(nn.Dense(8, 8), nn.GELU(), nn.LayerNorm((8,)), nn.Dense(8, 3))
    rng = np.random.default_rng(0)
    for parameter in port.trainable_params():
        parameter.set_data(ms.Tensor(rng.integers(-99, 99, parameter.shape) / 128, ms.float32))
    result = parity.compare(DATA / "recording-v1", port)
    assert [(c.path, c.cause) for c in result.culprits] == [
        ("1", "activation"),
        ("2", "norm-epsilon"),
    ]


def test_a_declared_port_is_loaded_from_its_checkpoint_and_its_recording(tmp_path):
    config = bert.BertConfig(**{**bert.SMALL, "vocab_size": 600})
    reference = seeded(bert.BertModel(config))
    reference.save_pretrained(tmp_path / "checkpoint")
    case = Case(replace(bert.PORT, pretrained=tmp_path / "checkpoint"), pretrained=True)
    settings = Settings.parse("cpu", "cpu", (), recordings=str(tmp_path))
    record_case(case, tmp_path, replace(settings, recordings=None), (), False, lambda step: None)
    assert case.compare(settings).passed
    with torch.no_grad():
        reference.get_input_embeddings().weight[5] += 1
    reference.save_pretrained(tmp_path / "checkpoint")
    with pytest.raises(parity.ParityError, match=r"other weights: embeddings.word_embeddings"):
        case.compare(settings)


def test_a_changed_declaration_is_told_to_record_again(tmp_path, capsys):
    assert main(["record", "bert", "-o", str(tmp_path)]) == 0
    assert "--recordings=" in capsys.readouterr().out
    settings = Settings.parse("cpu", "cpu", (), recordings=str(tmp_path))
    changed = replace(bert.PORT, config=bert.BertConfig(**bert.SMALL, layer_norm_eps=1e-3))
    with pytest.raises(parity.ParityError, match="another config: layer_norm_eps"):
        Case(changed).compare(settings)
    with pytest.raises(parity.ParityError, match="no recording of 'other'"):
        Case(replace(bert.PORT, name="other")).compare(settings)

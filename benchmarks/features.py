"""Each feature on a small and a large subject: its floor, and how each interface calls it."""

import csv
import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import fuzz
import generation
import gradients
import mindspore as ms
import numpy as np
import torch
from common import Pair, seconds
from mindspore.experimental import optim
from safetensors.numpy import load_file, save_file

import parity
from parity.frameworks import mindspore_side
from parity.harness.cases import Case
from parity_models import qwen2, t5

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.reported import deep

STEPS = 3


class Subject:
    """Qwen2 on its smoke config, or pretrained T5-small. Files go to the working folder."""

    def __init__(self, is_large):
        self.is_large = is_large
        self.case = Case(t5.PORT if is_large else qwen2.PORT, is_large)
        self.name = self.case.port.name
        self.source = self.case.port.pretrained if is_large else self.name
        self.named = f"{self.name}{' --pretrained' * is_large}"
        self.fuzz_cases = 100 if is_large else 10

    def built(self):
        reference, port, inputs = self.case.build_unloaded()
        parity.load_weights(reference, port, rules="mapping.toml")
        return Pair(reference.eval(), port, copied(inputs), self.case.port.limits)

    @cached_property
    def pair(self):
        return self.built()

    def call(self, function, pair=None, **options):
        pair = pair or self.pair
        models = pair.reference, pair.port, pair.inputs
        result = function(*models, excuse=self.case.port.excuse, **options)
        assert result.passed, str(result)

    def write_files(self):
        reference, port, inputs = self.case.build_unloaded()
        parity.load_weights(reference, port, inputs).save("mapping.toml")
        reference.save_pretrained("checkpoint")
        deep(10_000 if self.is_large else 100).save_json("results.json")
        steps = range(200_000 if self.is_large else 1_000)
        Path("loss.csv").write_text(
            "step,loss\n" + "".join(f"{n + 1},{1 + 5 * math.exp(-n / 300):.6f}\n" for n in steps)
        )


@dataclass(frozen=True)
class Feature:
    floor: Callable
    """Gives the seconds of the work that no tool could spare."""
    library: Callable | None = None
    command: Callable | None = None
    tests: Callable | None = None
    """A suite's file, and more arguments."""
    start: str = "models"
    """What a process needs first: `models`, `frameworks` or `numpy`."""
    with_command: tuple[str, ...] = ()
    """The other features that the command runs too."""
    has_large: bool = True


def copied(inputs):
    return {name: np.array(array) for name, array in inputs.items()}


def timed(work):
    return lambda subject: seconds(lambda: work(subject))


def half_passes(subject):
    pair = subject.built()
    floor = seconds(pair.run_reference)
    pair.reference.half()
    pair.port.to(dtype=ms.float16)
    with mindspore_side.fresh_state():
        mindspore_side.forget_operators()
        return floor + seconds(pair.bare)


def compilation(subject):
    pair = subject.built()
    with mindspore_side.fresh_state("graph"):
        return seconds(pair.bare)


def inside_the_models(subject):
    pair, spent = subject.built(), Counter()
    generation.clock(pair.port, "construct", spent)
    generation.clock(pair.reference, "forward", spent)
    if pair.reference.config.is_encoder_decoder:
        generation.clock(pair.reference.encoder, "forward", spent)
    subject.call(parity.compare_generation, pair)
    return spent["seconds"]


def steps_of_training(subject):
    pair = subject.built()
    theirs = torch.optim.AdamW(pair.reference.parameters())
    ours = optim.AdamW(pair.port.trainable_params())
    inputs = {name: ms.Tensor(x) for name, x in pair.inputs.items()}
    differentiate = ms.grad(lambda: pair.port(**inputs)[0], None, ours.parameters)

    def step():
        theirs.zero_grad()
        pair.reference(**{name: torch.tensor(x) for name, x in pair.inputs.items()}).loss.backward()
        theirs.step()
        ours(differentiate())
        ours.parameters[0].asnumpy()

    return sum(seconds(step) for _ in range(STEPS))


def loading(subject):
    parity.load_weights(subject.pair.reference, subject.pair.port, rules="mapping.toml")
    subject.pair.bare(port_passes=1)


def rewriting(subject):
    save_file(load_file("checkpoint/model.safetensors"), "copy.safetensors")


def recording(subject):
    """One pass, and writing as many bytes as the recording has."""
    size = sum(file.stat().st_size for file in Path("recording").iterdir())
    subject.pair.run_reference()
    Path("bytes").write_bytes(bytes(size))


def replaying(subject):
    for file in Path("recording").iterdir():
        file.read_bytes()
    subject.pair.run_port()
    subject.pair.run_port()


def replay(subject):
    assert parity.compare("recording", subject.pair.port, excuse=subject.case.port.excuse).passed


def fuzz_passes(subject):
    declared = subject.case.port
    inputs = copied(Case(declared).build_unloaded()[2])
    count = fuzzed(subject).cases
    return sum(seconds(lambda: fuzz.bare(declared, declared.config, inputs)) for _ in range(count))


def fuzzed(subject):
    return parity.fuzz(subject.case.port, cases=subject.fuzz_cases if subject.is_large else None)


def reading_logs(subject):
    for _ in range(2):
        with Path("loss.csv").open() as file:
            [float(row["loss"]) for row in csv.DictReader(file)]


def suite(file, options="", only=""):
    def arguments(subject):
        words = " and ".join(filter(None, [only, "pretrained" * subject.is_large]))
        return f"{file} --parity-port={subject.name} {options}" + (
            f"{' --parity-pretrained' * subject.is_large} -k '{words}'"
        )

    return arguments


CONVERT = "convert checkpoint out.safetensors --mapping=mapping.toml --overwrite"
FEATURES = {
    "compare": Feature(
        timed(lambda s: s.pair.bare()),
        lambda s: s.call(parity.compare),
        lambda s: f"check {s.source}",
        suite("test_forward"),
        with_command=("generation",),
    ),
    "float16": Feature(
        half_passes,
        lambda s: s.call(parity.compare, dtype="float16"),
        tests=suite("test_forward", "--parity-dtype=float16"),
    ),
    "graph mode": Feature(
        compilation,
        lambda s: s.call(parity.compare, mode="graph"),
        tests=suite("test_forward", "--parity-mode=graph"),
    ),
    "generation": Feature(
        inside_the_models,
        lambda s: s.call(parity.compare_generation),
        tests=suite("test_generation"),
    ),
    "gradients": Feature(
        timed(lambda s: gradients.bare(s.pair)),
        lambda s: s.call(parity.compare_gradients),
        tests=suite("test_gradients"),
    ),
    "training": Feature(
        steps_of_training,
        lambda s: s.call(parity.compare_training, steps=STEPS),
        lambda s: f"train {s.named} --steps={STEPS}",
        suite("test_training"),
        with_command=("gradients", "mixed precision"),
    ),
    "mixed precision": Feature(
        timed(lambda s: gradients.bare(s.pair)),
        lambda s: s.call(parity.compare_mixed_precision),
    ),
    "ranks": Feature(
        timed(lambda s: gradients.bare(s.pair)),
        command=lambda s: f"ranks {s.named}",
        tests=suite("test_ranks", "--parity-ranks=2"),
    ),
    "weights": Feature(
        timed(loading),
        lambda s: parity.load_weights(s.pair.reference, s.pair.port, s.pair.inputs),
        lambda s: f"weights {s.named}",
        suite("test_weights", only="are_the_reference"),
    ),
    "convert": Feature(
        timed(rewriting),
        lambda s: parity.convert(
            "checkpoint", "out.safetensors", mapping="mapping.toml", overwrite=True
        ),
        lambda s: CONVERT,
        start="numpy",
    ),
    "config": Feature(
        timed(lambda s: Case(s.case.port).build_unloaded()),
        lambda s: parity.translate_config("checkpoint"),
        lambda s: "config checkpoint",
    ),
    "record": Feature(
        timed(recording),
        lambda s: parity.record(s.pair.reference, s.pair.inputs, "recording"),
        lambda s: f"record {s.named} --with-weights",
        with_command=("weights", "convert"),
    ),
    "replay": Feature(
        timed(replaying),
        replay,
        lambda s: f"check {s.named} --recordings=recordings",
        suite("test_forward", "--parity-recordings=recordings"),
    ),
    "fuzz": Feature(
        fuzz_passes,
        fuzzed,
        lambda s: f"fuzz {s.name}{f' --cases={s.fuzz_cases}' * s.is_large}",
        lambda s: None if s.is_large else f"test_fuzz --parity-port={s.name}",
    ),
    "report": Feature(
        timed(lambda s: json.dumps(json.loads(Path("results.json").read_text()))),
        lambda s: parity.load_results("results.json")[0].save_html("report.html"),
        lambda s: "report results.json -o report.html",
        start="numpy",
    ),
    "loss logs": Feature(
        timed(reading_logs),
        lambda s: parity.compare_loss_logs("loss.csv", "loss.csv"),
        lambda s: "losses loss.csv loss.csv",
        start="numpy",
    ),
    "doctor": Feature(
        lambda s: 0.0,
        command=lambda s: "doctor",
        tests=lambda s: "test_operators",
        start="frameworks",
        has_large=False,
    ),
    "attention checks": Feature(
        lambda s: 0.0,
        command=lambda s: "attention",
        tests=lambda s: "test_attention",
        start="frameworks",
        has_large=False,
    ),
}

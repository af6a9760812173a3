"""Show that unchanged code raises no regression, and that seeded ones are raised.

    python benchmarks/nightly.py

It runs the real `parity nightly` in a new project, on a selection: the forward suite of one small
port, and one MindSpore attention kernel on one case. It accepts the first run, repeats it five
times, and then edits the project twice. It exits with 1 unless every run ends as it should.
On a busy machine the timings are not judged, so it needs an idle one.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROJECT = """
import numpy as np
import torch
from mindspore import nn, ops

import parity

GAIN, REPEATS = {gain!r}, {repeats!r}


class Norm(nn.LayerNorm):
    def construct(self, x):
        return super().construct(x) * GAIN


def reference():
    n = torch.nn
    return n.Sequential(
        n.Linear(64, 256), n.GELU(), n.Linear(256, 64), n.LayerNorm(64), n.Linear(64, 32)
    )


def port():
    return nn.SequentialCell(
        nn.Dense(64, 256), nn.GELU(False), nn.Dense(256, 64), Norm((64,), epsilon=1e-5),
        nn.Dense(64, 32),
    )


def build(case):
    def attend(query, key, value):
        for _ in range(REPEATS):
            scores = ops.bmm(query, key.swapaxes(2, 3)) * case.scale
            result = ops.bmm(ops.softmax(scores, -1), value)
        return result

    return attend


inputs = (np.random.default_rng(0).normal(size=(4, 16, 64)).astype("f"),)
PORT = parity.Port("mine", reference=reference, port=port, inputs=inputs)
KERNEL = parity.AttentionKernel("mine", build)
"""
CASE = "kernel=mine dtype=float32 phase=prefill pattern=full pass=forward heads=4 length=128"
SELECTION = ["--port=mine.py", "--suite=forward", "--workers=0"]
SELECTION += ["--attention-kernel=mine.py", f"--attention-select={CASE}"]


def parity(folder, *arguments):
    command = [sys.executable, "-B", "-m", "parity", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return done


def night(folder, title, stages="smoke,attention", gain=1.0, repeats=1, expected=""):
    """The norm's own error, and whether the run raised just what was expected."""
    (folder / "mine.py").write_text(PROJECT.format(gain=gain, repeats=repeats))
    started = time.perf_counter()
    done = parity(folder, "nightly", f"--stage={stages}", *SELECTION)
    saved = json.loads((folder / "reports/nightly/night.json").read_text())
    seen = [each["snapshot"] for stage in saved["stages"] for each in stage["observations"]]
    errors = [s["results"]["mine"]["layers"]["3"][0] for s in seen if s["results"]]
    figures = [f"own error {error:.1e}" for error in errors]
    figures += [f"{timing['ratio']} x SDPA" for s in seen for timing in s["timings"].values()]
    raised = [line for line in done.stdout.splitlines() if "REGRESSION" in line]
    stages_passed = "failed" not in done.stderr and "crashed" not in done.stderr
    met = stages_passed and done.returncode == len(raised) == bool(expected)
    met = met and all(expected in line for line in raised) and "Not judged" not in done.stdout
    print(
        f"{title:12} {', '.join(figures):34} regressions: {len(raised)}"
        f"   {time.perf_counter() - started:3.0f} s   {'as it should' if met else 'NOT MET'}",
        *(line for line in done.stdout.splitlines() if "REGRESSION" in line or "Note:" in line),
        sep="\n",
        flush=True,
    )
    return max(errors, default=None), met


def main():
    with tempfile.TemporaryDirectory(prefix="parity-") as name:
        folder = Path(name)
        runs = [night(folder, "baseline")]
        parity(folder, "accept")
        runs += [night(folder, f"unchanged {number}") for number in range(1, 6)]
        gain = 1 + 9.5 * runs[0][0]  # the layer's rounding adds the rest
        runs.append(night(folder, "10 x error", "smoke", gain=gain, expected="own error of 3 "))
        runs.append(night(folder, "2 x time", "attention", repeats=2, expected="mine prefill"))
    return int(not all(met for _, met in runs))


if __name__ == "__main__":
    sys.exit(main())

"""Recordings: their size and time, their memory on a long run, and how their verdicts compare.

python benchmarks/recordings.py size        BERT-base at 4 x 128
python benchmarks/recordings.py memory      over 10 GB of activations, under a budget of 4 GB; Linux
python benchmarks/recordings.py verdicts    replayed against live, on the catalogue's faults
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import Pair, seconds
from memory import peak_megabytes
from mindspore import nn

import parity
from parity.recordings import making

sys.path.insert(0, str(Path(__file__).parents[1]))


def megabytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def size(folder, arguments):
    pair = Pair.of("bert", 4, 128, pretrained=True)
    assert pair.compare().passed
    bare, live = seconds(pair.bare), seconds(pair.compare)
    recording = seconds(lambda: parity.record(pair.reference, pair.inputs, folder))
    replay = seconds(lambda: parity.assert_parity(folder, pair.port, limits=pair.limits))
    print(f"{megabytes(folder):.0f} MB; three bare passes take {bare:.2f} s")
    for name, spent in {"live": live, "record": recording, "replay": replay}.items():
        print(f"{name:7} {spent / bare:.2f} times those")


def memory(folder, arguments):
    """Norms and ReLUs, since they make much and compute little. One norm is wrong."""
    from tests.zoo import copy, seeded

    given = np.random.default_rng(0).standard_normal((16, 1024, 512), np.float32)
    for depth in (arguments.depth // 10, arguments.depth):
        layers = [m for _ in range(depth) for m in (torch.nn.LayerNorm(512), torch.nn.ReLU())]
        cells = [
            cell
            for epsilon in [1e-5] * (depth - 1) + [1e-3]
            for cell in (nn.LayerNorm((512,), epsilon=epsilon), nn.ReLU())
        ]
        reference = seeded(torch.nn.Sequential(*layers))
        port = nn.SequentialCell(list(map(copy, cells, layers)))
        print(f"{2 * depth} layers, {2 * depth * given.nbytes / 1e9:.1f} GB of activations")
        for name, function, *operands in (
            ("record", parity.record, reference, (given,), folder),
            ("replay", parity.compare, folder, port),
            ("live", parity.compare, reference, port, (given,)),
        ):
            print(f"  {name:7}", _with_peak(function, operands), flush=True)


def _with_peak(function, operands):
    made = []
    peak = peak_megabytes(lambda: made.append(function(*operands))) * 2**20 / 1e9
    found = [(culprit.path, culprit.cause) for culprit in getattr(made[0], "culprits", ())]
    return f"the process peaks at {peak:.2f} GB {found or ''}"


def verdicts(folder, arguments):
    """The matrices are kept as fingerprints alone, as a large model's are."""
    from tests.catalogue import FAULTS
    from tests.catalogue.subjects import compare

    making._SMALL_WEIGHTS = making._LARGEST_MATRIX = 0
    dtype, counts = arguments.dtype, np.zeros(4, int)
    faults = [f for f in FAULTS if not f.subject.pretrained and f.dtype in ("float32", dtype)]
    for fault in faults[:: arguments.every]:
        with fault.seeded() as models:
            both = [compare(fault.subject, models, dtype)]
        with fault.seeded() as (reference, port, inputs):  # afresh, since a port may keep state
            parity.record(reference, inputs, folder, dtypes=dtype)
            both.append(compare(fault.subject, (folder, port, None), dtype))
        live, replay = (
            (r.passed, [c.path for c in r.culprits], [c.cause for c in r.culprits]) for r in both
        )
        counts += [1, *(ours == theirs for ours, theirs in zip(live, replay, strict=True))]
        if live != replay:
            print(f"{fault.name}: live {live}, replayed {replay}", flush=True)
    print("Of {} faults: the same verdict {}, culprits {}, causes {}".format(*counts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["size", "memory", "verdicts"])
    parser.add_argument("--depth", type=int, default=160)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--every", type=int, default=1, help="take only every nth fault")
    options = parser.parse_args()
    parity.use_device("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        globals()[options.figure](Path(scratch, "recording"), options)

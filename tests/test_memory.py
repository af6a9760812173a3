"""Recordings stream, and a live comparison keeps to its memory budget."""

import tracemalloc

import numpy as np
import pytest
from mindspore import nn
from torch import nn as tnn

import parity
from parity.recordings import folder, making
from tests.zoo import copy, seeded
from tests.zoo.quick import X, mlp


def deep(depth):
    layers = [layer for _ in range(depth) for layer in (tnn.LayerNorm(64), tnn.ReLU())]
    cells = [c for _ in range(depth) for c in (nn.LayerNorm((64,), epsilon=1e-5), nn.ReLU())]
    reference = seeded(tnn.Sequential(*layers))
    inputs = (np.random.default_rng(0).normal(size=(4096, 64)).astype(np.float32),)
    return reference, nn.SequentialCell(list(map(copy, cells, layers))), inputs


def peak_of(work):
    """Of NumPy's memory, where activations are kept."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_activations_stream_and_are_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "_SMALL_WEIGHTS", 0)  # or half precision is measured too
    monkeypatch.setattr(folder, "_SHARD", 2 << 20)
    reference, port, inputs = deep(16)
    activations = 33 * inputs[0].nbytes
    live = parity.compare(reference, port, inputs)
    path, recording = peak_of(lambda: parity.record(reference, inputs, tmp_path / "run"))
    replay, replaying = peak_of(lambda: parity.compare(path, port))
    spilled, spilling = peak_of(lambda: parity.compare(reference, port, inputs, memory="4MB"))
    assert live.passed and replay.layers == live.layers == spilled.layers
    assert max(recording, replaying, spilling) < activations / 2
    assert sum(file.stat().st_size for file in path.iterdir()) < 1.02 * activations


def test_a_budget_must_be_a_size_and_a_spill_needs_room(tmp_path, monkeypatch):
    reference, port = mlp()
    with pytest.raises(parity.UsageError, match="'lots' is not a memory budget"):
        parity.compare(reference, port, (X,), memory="lots")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(parity.ParityError, match=r"over the memory budget.*Point TMPDIR"):
        parity.compare(reference, port, (X,), memory=1)

"""The figures in a layer's record, against plain float64 arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.judging.measure import measure
from parity.pairing.layouts import View, layouts
from parity.records import Value
from tests.zoo import encoder
from tests.zoo.quick import X, cell, module

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 9), min_size=1, max_size=4).map(tuple)


def recorded(array, hidden=None):
    return Value(lambda: array, array.shape, True, None, 0, 0, hidden=hidden)


def check_against_float64(port, reference, hidden):
    found = measure(port, recorded(reference, hidden))
    visible = np.ones(port.shape[:-1], bool) if hidden is None else ~hidden[..., 0]
    ours, theirs = (x.astype(np.float64)[visible] for x in (port, reference))
    rms = np.sqrt((theirs**2).mean() + (ours**2).mean())
    assert found.max_abs == pytest.approx(np.abs(ours - theirs).max(), rel=1e-5)
    at = found.max_abs_at
    assert abs(float(port[at]) - float(reference[at])) == pytest.approx(found.max_abs, rel=1e-5)
    assert found.scale == np.abs(theirs).max()
    assert found.port_mean == pytest.approx(ours.mean(), abs=1e-5 * rms)
    assert found.reference_mean == pytest.approx(theirs.mean(), abs=1e-5 * rms)
    assert found.port_variance == pytest.approx(ours.var(), abs=1e-5 * rms**2)
    assert found.reference_variance == pytest.approx(theirs.var(), rel=1e-3, abs=1e-12 * rms**2)
    cosine = (ours * theirs).sum() / np.linalg.norm(ours) / np.linalg.norm(theirs)
    assert found.cosine == pytest.approx(cosine, abs=1e-4)
    norms = np.linalg.norm(theirs, axis=-1)
    floor = np.sort(norms)[(len(norms) - 1) // 2]
    rows = np.linalg.norm(ours - theirs, axis=-1) / np.maximum(norms, floor)
    assert found.row_error == pytest.approx(rows.max(), rel=1e-4)
    assert found.port_sample == ours[:10, :4].tolist()
    assert found.reference_sample == theirs[:10, :4].tolist()


@seeded
@given(
    shapes,
    st.sampled_from([1e-30, 1e-3, 1, 1e25]),
    st.sampled_from([1e-5, 0.3]),
    st.integers(0, 99),
)
def test_figures(shape, scale, noise, seed):
    rng = np.random.default_rng(seed)
    reference = ((rng.normal(size=shape) + rng.choice([0, 200])) * scale).astype("f")
    port = (reference * (1 + noise * rng.normal(size=shape))).astype("f")
    hidden = rng.random((*shape[:-1], 1)) < 0.3
    check_against_float64(port, reference, hidden if len(shape) > 1 and not hidden.all() else None)


def test_figures_of_a_tensor_in_many_chunks():
    rng = np.random.default_rng(0)
    reference = rng.standard_normal((4, 300, 500), np.float32)
    port = reference + rng.standard_normal(reference.shape, np.float32) * np.float32(1e-3)
    check_against_float64(port, reference, rng.random((4, 300, 1)) < 0.3)
    padded = np.arange(300)[:, None] >= np.array([300, 200, 100, 1])[:, None, None]
    check_against_float64(port, reference, padded)
    check_against_float64(port, reference, padded[:, ::-1])


def test_a_few_huge_activations_do_not_hide_the_other_rows():
    reference = X.copy()
    reference[:, 0] *= 3e4
    port = reference.copy()
    port[1, 4] *= 1.001
    found = measure(port, recorded(reference))
    assert found.row_at == (1, 4)
    assert 5e-4 < found.error < 1.01e-3


@seeded
@given(shapes, st.randoms(use_true_random=False))
def test_every_transposition_is_a_layout_that_can_be_undone(shape, random):
    reference = np.arange(np.prod(shape)).reshape(shape)
    port = np.ascontiguousarray(reference.transpose(random.sample(range(len(shape)), len(shape))))
    views = [View(recorded(reference), way) for way in layouts(port.shape, shape)]
    view = next(view for view in views if np.array_equal(view.align(port), reference))
    assert np.array_equal(view.restore(reference), port)
    places = view.layout.flat_indices(np.arange(reference.size))
    assert np.array_equal(port.ravel()[places], reference.ravel())


def test_own_error_stays_with_the_culprit_and_accumulated_error_travels():
    result = parity.compare(*encoder.build({"scale": [0]}))
    layers = {layer.path: layer for layer in result.layers}
    before, culprit, after = layers["entry"], layers["tower.0.inner.mixer"], layers["gist"]
    assert [layer.status for layer in (before, culprit, after)] == ["agrees", "culprit", "affected"]
    assert culprit.own.error > 0.1
    assert after.own.error < 1e-5 < 1e-2 < after.accumulated.error
    assert after.reference_path == "pooler.dense"
    assert not result.outputs[0].passed


@pytest.mark.parametrize(("factor", "different"), [(1.09, False), (1.11, True)])
def test_a_tenth_is_different_behaviour(factor, different):
    result = parity.compare(module(lambda s, x: x * 1), cell(lambda s, x: x * factor), (X,))
    assert result.layers[0].different_behaviour is different
    assert ("different behaviour" in str(result)) is different

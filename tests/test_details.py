"""Heat maps, histograms and worst elements."""

from dataclasses import replace

import numpy as np
import pytest

import parity
from parity import details
from parity.judging.measure import detail, measure
from parity.records import Value
from parity.result import SHADES, Element
from tests.reported import deep, faulty, sound
from tests.zoo.quick import X, mlp


def value_of(array, hidden=None):
    return Value(lambda: array, array.shape, array.dtype.kind in "fc", None, 0, 0, hidden=hidden)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def sampled(port, value):
    layer = replace(sound().layers[0], own=measure(port, value))
    return details.with_details(replace(sound(), layers=[layer])).layers[0].own.detail


def cell_of(found, row, channel):
    line = np.searchsorted(found.rows, row, "right") - 1
    return found.heat[line][np.searchsorted(found.channels, channel, "right") - 1]


@pytest.mark.parametrize("shape", [(2, 5, 7), (3, 130, 700)])
def test_each_wrong_element_shows_in_its_cell_and_in_order(shape):
    reference = normal(*shape)
    port = reference.copy()
    port[1, 3, 6] += 10
    port[0, 0, 0] -= 0.1
    found = detail(port, value_of(reference))
    assert [element.at for element in found.worst] == [(1, 3, 6), (0, 0, 0)]
    assert found.worst[0] == Element((1, 3, 6), reference[1, 3, 6], port[1, 3, 6])
    assert found.peak == pytest.approx(10)
    assert (cell_of(found, shape[1] + 3, 6), cell_of(found, 0, 0)) == (SHADES[0], SHADES[20])
    assert len("".join(found.heat).replace(".", "")) == 2


def test_the_histograms_are_numpy_s():
    reference = normal(40, 50)
    found = detail(2 * reference + 1, value_of(reference))
    for counts, side in (
        (found.reference_counts, reference),
        (found.port_counts, 2 * reference + 1),
    ):
        assert counts == np.histogram(side, len(counts), (found.low, found.high))[0].tolist()


@pytest.mark.parametrize("look", [detail, sampled])
def test_hidden_masked_and_non_finite_elements(look):
    reference = normal(4, 6)
    reference[1, 5], reference[2, 0] = -1e9, np.nan
    port = reference.copy()
    port[0, 2], port[1, 5], port[3] = np.nan, -1e4, 99
    hidden = np.zeros((4, 6), bool)
    hidden[3, 1:] = port[3, 0] = reference[3, 0] = 1
    found = look(port, value_of(reference, hidden))
    assert (found.heat[0], found.heat[1], found.heat[3]) == ("..!...", ".....-", ".-----")
    assert [element.at for element in found.worst] == [(0, 2)]
    assert -5 < found.low < found.high < 5


@pytest.mark.parametrize("look", [detail, sampled])
@pytest.mark.parametrize(
    "reference",
    [np.float32(2), np.arange(5), np.full((3, 1), 3e38, np.float32), np.ones(3, np.complex64)],
    ids=["scalar", "integers", "huge", "complex"],
)
def test_odd_tensors(look, reference):
    found = look(np.asarray(-reference), value_of(np.asarray(reference)))
    assert found.worst[0].port == -found.worst[0].reference != 0
    assert found.reference_counts[-1] and found.port_counts[0]


def test_a_sample_holds_the_worst_element_and_only_true_ones():
    reference = normal(3, 100, 256)
    port = reference + 1e-3 * normal(3, 100, 256)[::-1]
    port[2, 98, 101] += 5
    hidden = np.arange(100)[:, None] < np.array([0, 50, 0])[:, None, None]
    found = sampled(port, value_of(reference, hidden))
    assert found.is_sample and found.worst[0].at == (2, 98, 101) and len(found.worst) == 8
    assert all((e.reference, e.port) == (reference[e.at], port[e.at]) for e in found.worst)
    assert not any(100 <= row < 150 for row in found.rows)


def test_a_culprit_s_tensor_is_looked_at_whole_even_if_it_is_a_part_s_input():
    passed_on, output = (culprit.measurement for culprit in faulty().culprits)
    assert passed_on.detail.tensor == "What it passes to tower.0.inner.mixer.merge"
    assert output.detail.tensor == "Its output"
    for found in (passed_on, output):
        assert not found.detail.is_sample
        assert found.detail.peak == found.max_abs
        assert found.detail.worst[0].at == found.max_abs_at
    assert [x.own.detail for x in faulty().layers if x.status == "culprit"] == [
        passed_on.detail,
        output.detail,
    ]


def test_a_passing_comparison_draws_nothing_until_it_is_saved(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(details, "_gaps", None)
        result = parity.assert_parity(*mlp(), (X,))
    result.save_json(tmp_path / "result.json")
    (loaded,) = parity.load_results(tmp_path / "result.json")
    assert all(layer.accumulated.detail.is_sample for layer in loaded.layers)
    assert "swatch" not in (tmp_path / "result.json").read_text()


def test_of_many_layers_the_culprits_and_the_worst_get_a_detail(monkeypatch):
    monkeypatch.setattr(details, "MOST_DETAILED", 20)
    layers = details.with_details(deep(200)).layers
    assert all(layer.own.detail for layer in layers if layer.status == "culprit")
    errors = {False: [], True: []}
    for layer in layers:
        if layer.status != "culprit":
            errors[layer.accumulated.detail is not None].append(layer.accumulated.error)
    assert 0 < len(errors[True]) <= 20 and min(errors[True]) >= max(errors[False])

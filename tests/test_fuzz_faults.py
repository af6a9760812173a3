"""The quick profile finds, shrinks and explains faults that the smoke config cannot see."""

import pytest

import parity
from parity.harness.cases import Case, Settings
from tests.fuzz_faults import FAULTS

IN_CI = {"window-one-too-wide": "only when the length exceeds sliding_window"}
MOST = {"input.batch": 2, "hidden_size": 16, "n_embd": 16, "d_model": 16, "width": 16}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.nightly] * (name not in IN_CI)) for name in FAULTS],
)
def test_a_hidden_fault_is_found_and_shrunk(name):
    fault = FAULTS[name]
    with fault.seeded() as port:
        assert Case(port).compare(Settings.parse("cpu", "cpu", ())).passed
        result = parity.fuzz(port)
    found = result.counterexamples[0]
    assert fault.needs <= set(found.fields), result
    assert found.when == IN_CI.get(name, found.when)
    assert found.ignored == ((fault.ignored,) if fault.ignored else ()), result
    assert any(culprit.path.endswith(fault.culprit) for culprit in found.culprits), result
    sizes = {field: found.values[field] for field in MOST if field in found.values}
    assert len(sizes) == 2 and all(size <= MOST[field] for field, size in sizes.items()), result

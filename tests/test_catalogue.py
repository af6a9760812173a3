"""Each seeded fault gives its true culprits, and its true cause."""

import pytest

from tests.catalogue import FAULTS
from tests.catalogue.subjects import Zoo, compare
from tests.zoo import culprits, latent, pyramid, scanning, tokens

CASES = [
    pytest.param(fault, id=fault.name, marks=[pytest.mark.slow] * fault.subject.pretrained)
    for fault in FAULTS
    if fault.dtype == "float32"
]


@pytest.mark.parametrize("fault", CASES)
def test_a_fault_is_named_with_its_cause(fault):
    result = fault.compare()
    assert sorted(culprits(result)) == fault.culprits, str(result)
    for culprit in result.culprits:
        assert culprit.cause in fault.causes, str(result)
        assert not fault.missing_words(culprit), str(result)


@pytest.mark.parametrize("family", [latent, pyramid, scanning], ids=lambda family: family.__name__)
def test_a_port_without_its_faults_passes(family):
    result = compare(Zoo(family), family.build())
    assert result.passed, str(result)


LONG = ("key groups tiled", "rotary turns neighbouring", "window too wide", "scale that ignores")


@pytest.mark.parametrize(
    "fault",
    [fault for fault in FAULTS if fault.name.startswith(LONG)],
    ids=lambda fault: fault.name,
)
def test_a_long_input_gives_the_same_cause(fault):
    with fault.seeded() as (reference, port, _):
        inputs = tokens("left", lengths=(130, 101))
        result = compare(fault.subject, (reference, port, inputs), "float32")
    assert sorted(culprits(result)) == fault.culprits, str(result)
    assert {culprit.cause for culprit in result.culprits} == {fault.cause}, str(result)

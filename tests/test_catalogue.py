"""Each seeded fault gives its true culprits, and its true cause."""

import pytest

from tests.catalogue import FAULTS
from tests.zoo import culprits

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

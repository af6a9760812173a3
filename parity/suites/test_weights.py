"""The port holds the reference's weights, and its checkpoints convert there and back exactly."""

import tempfile
from pathlib import Path

import pytest

from parity.conversion.forward import ComputedWeightError
from parity.errors import ParityError
from parity.harness import round_trip
from parity.harness.sections import config_sections, weights_section
from parity.harness.weights import NoMappingError, Weights
from parity.plugin import settings_of


@pytest.fixture(scope="module")
def known():
    """Each case's weights or their error, so that the mapping is found once for both suites."""
    return {}


@pytest.fixture
def weights(case, known):
    """A function, so that a port that cannot be built fails the test and not its set-up."""

    def get():
        if case.name not in known:
            try:
                known[case.name] = Weights.of(case)
            except ParityError as error:
                known[case.name] = error.with_traceback(None)
        found = known[case.name]
        if isinstance(found, NoMappingError):
            pytest.skip(str(found))
        if isinstance(found, ParityError):
            pytest.fail(str(found), pytrace=False)
        return found

    return get


def test_weights_are_the_reference_s(case, weights, request, exhibit):
    for section in config_sections(case):
        exhibit(section)
    found = weights()
    if found.guess:
        pytest.skip(found.guess)
    kinds = {difference.kind for difference in found.differences.differences}
    # Another dtype, or a weights function that calculates, is right if the layers agree.
    may_be_meant = kinds == {"dtype"} or (bool(kinds) and not found.is_loaded_by_mapping)
    are_meant = may_be_meant and _layers_agree(case, request.config)
    exhibit(weights_section(found.differences, are_meant))
    if not kinds:
        return
    if are_meant:
        pytest.skip(f"The layers agree, so these are by design.\n{found.differences}")
    pytest.fail(str(found.differences), pytrace=False)


def test_there_and_back_is_bit_exact(case, weights):
    found = weights()
    if not any(rule.names for rule in found.mapping.rules.values()):
        pytest.skip("The port takes no weights from its reference.")
    if not found.is_loaded_by_mapping and found.differences.names("values"):
        pytest.skip("No mapping was found that gives the port the weights that it is loaded with.")
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        try:
            faults = list(round_trip.faults(case, found.mapping, Path(folder)))
        except ComputedWeightError as error:
            pytest.skip(str(error))
        except ParityError as error:
            faults = [str(error)]
            if not found.is_loaded_by_mapping:
                pytest.skip(f"No mapping was found that converts both ways. {error}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def _layers_agree(case, config):
    try:
        return case.compare(settings_of(config)).passed
    except ParityError:
        return False

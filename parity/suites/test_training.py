"""The port trains as its reference does. ``-m nightly`` selects the long form."""

import pytest

from parity.errors import ParityError
from parity.plugin import TRAINED, settings_of


def pytest_generate_tests(metafunc):
    config = metafunc.config
    if "nightly" in config.option.markexpr:
        config.addinivalue_line("markers", "nightly: left out unless -m names it")
        long = pytest.param(True, id="long", marks=pytest.mark.nightly)
        metafunc.parametrize("is_long", [pytest.param(False, id="short"), long], indirect=True)


@pytest.fixture
def is_long(request):
    return getattr(request, "param", False)


def test_training_agrees(case, is_long, exhibit, request):
    from parity.training.declared import CANNOT_TRAIN, checks_of

    settings, failures = settings_of(request.config), []
    try:
        for result in checks_of(case, settings, is_long):
            exhibit(result.section)
            line = result.describe().splitlines()[0]
            request.node.user_properties.append((TRAINED, line))
            failures += [str(result)] * (not result.passed)
    except ParityError as error:
        if isinstance(error, CANNOT_TRAIN) and not failures:
            pytest.skip(str(error))
        failures.append(str(error))
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)

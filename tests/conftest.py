import pytest

import parity
from parity.frameworks import mindspore_side, torch_side

parity.use_device("cpu")


@pytest.fixture(autouse=True)
def clean_frameworks():
    with mindspore_side.fresh_state(), torch_side.one_thread(), torch_side.seeded(0):
        yield


def pytest_collection_modifyitems(config, items):
    nightly = [item for item in items if item.get_closest_marker("nightly")]
    if nightly and "nightly" not in config.option.markexpr:
        config.hook.pytest_deselected(items=nightly)
        items[:] = [item for item in items if not item.get_closest_marker("nightly")]

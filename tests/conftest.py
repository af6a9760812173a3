import pytest

import parity
from parity.frameworks import mindspore_side, torch_side

parity.use_device("cpu")


@pytest.fixture(autouse=True)
def clean_frameworks():
    with mindspore_side.fresh_state(), torch_side.one_thread(), torch_side.seeded(0):
        yield

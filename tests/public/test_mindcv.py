"""mindcv's ResNet-50 on the weights of microsoft/resnet-50, with which it shares no names."""

from importlib.util import find_spec

import numpy as np
import pytest
from mindspore import nn

import parity

pytestmark = [
    pytest.mark.nightly,
    pytest.mark.skipif(not find_spec("mindcv"), reason="mindcv is not installed"),
]


def test_the_pooling_is_the_only_culprit_and_with_torchs_padding_it_agrees():
    import mindcv
    from transformers import AutoModelForImageClassification

    reference = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    port = mindcv.create_model("resnet50")
    inputs = (np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32),)
    parity.load_weights(reference, port, inputs)
    result = parity.compare(reference, port, inputs)
    assert [(c.path, c.cause) for c in result.culprits] == [("max_pool", "padding")]

    port.max_pool = nn.MaxPool2d(3, 2, pad_mode="pad", padding=1)
    parity.assert_parity(reference, port, inputs)

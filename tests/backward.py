"""What the tests of `compare_gradients` share."""

from mindspore import nn
from torch import nn as tnn

import parity
from tests.zoo.quick import X, cell, dense, module


def blamed(models, **options):
    result = parity.compare_gradients(*models, **options)
    assert not result.problems, str(result)
    return [(culprit.path, culprit.cause) for culprit in result.culprits]


def around(theirs, ours, size=1.0):
    """A function between two layers."""
    reference = module(
        lambda self, x: self.b(theirs(self.a(x) * size)), a=tnn.Linear(16, 16), b=tnn.Linear(16, 16)
    )
    port = cell(
        lambda self, x: self.b(self.middle(self.a(x) * size)),
        a=dense(reference.a),
        middle=ours if isinstance(ours, nn.Cell) else cell(lambda self, x: ours(x)),
        b=dense(reference.b),
    )
    return reference, port, (X,)

"""Each parameter's gradient and each layer's backward pass agree with the reference's."""

import pytest

import parity
from parity.plugin import OUTCOME


def test_gradients_agree(case, check, request):
    from parity.gradient_comparison import NotComparableError

    name, training = f"{case.name}-gradients", case.port.training

    def compare(settings):
        with case.built(settings) as built:
            options = {key: built.options[key] for key in ("limits", "mapping", "excuse")}
            loss = training.loss if training else None
            try:
                return parity.compare_gradients(*built.arguments, loss=loss, name=name, **options)
            except NotComparableError as error:
                del request.node.stash[OUTCOME]
                pytest.skip(str(error))

    check(compare, name)

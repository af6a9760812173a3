"""Each parameter's gradient and each layer's backward pass agree with the reference's."""

import pytest

from parity.plugin import OUTCOME


def test_gradients_agree(case, check, request):
    from parity.gradient_comparison import NotComparableError
    from parity.training.declared import gradients_of

    def compare(settings):
        try:
            return gradients_of(case, settings)
        except NotComparableError as error:
            del request.node.stash[OUTCOME]
            pytest.skip(str(error))

    check(compare, f"{case.name}-gradients")

"""Each parameter's gradient and each layer's backward pass agree with the reference's."""

import pytest

import parity
from parity.plugin import OUTCOME, settings_of


def test_gradients_agree(case, check, request):
    from parity.gradient_comparison import NotComparableError

    name, training, settings = (
        f"{case.name}-gradients",
        case.port.training,
        settings_of(request.config),
    )
    if training is False:
        pytest.skip("The port declares training=False.")
    if settings.recordings or settings.mode == "graph" or settings.dtype not in (None, "float32"):
        pytest.skip("Gradients are compared in float32 and PyNative, with a live reference.")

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

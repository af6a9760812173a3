"""Each parameter's gradient and each layer's backward pass agree with the reference's."""

import parity


def test_gradients_agree(case, check):
    name, training = f"{case.name}-gradients", case.port.training

    def compare(settings):
        with case.built(settings) as built:
            options = {key: built.options[key] for key in ("limits", "mapping", "excuse")}
            loss = training.loss if training else None
            return parity.compare_gradients(*built.arguments, loss=loss, name=name, **options)

    check(compare, name)

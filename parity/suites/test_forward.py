"""The forward pass agrees with the reference's, layer by layer."""


def test_layers_agree(case, check):
    check(case.compare)

"""A decoder's logits, cache, searches and sampling agree with the reference's."""


def test_generation_agrees(case, check):
    check(case.compare_generation, case.generation_name)

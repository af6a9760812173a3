"""One fault gives one culprit, in ports whose names and nesting are not the reference's."""

import itertools
import random

import pytest

import parity
from tests.zoo import convolutional, culprits, decoder, encoder, plain, rotary

FAMILIES = [encoder, decoder, rotary, convolutional, plain]


def name_of(value):
    return getattr(value, "__name__", str(value)).rpartition(".")[2]


def expected(family, faults):
    paths = []
    for fault, blocks in faults.items():
        found = {**family.CULPRITS, **family.TOP_CULPRITS}[fault]
        for path, block in itertools.product([found] if isinstance(found, str) else found, blocks):
            paths.append(path.replace("#", str(block)))
    return sorted(set(paths))


def check(family, faults, **options):
    result = parity.compare(*family.build(faults, **options))
    assert sorted(culprits(result)) == expected(family, faults), str(result)
    assert not result.passed
    return result


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_a_right_port_passes(family, attention):
    result = parity.compare(*family.build(attention=attention))
    assert result.passed, str(result)
    assert all(layer.passed for layer in result.layers)


@pytest.mark.parametrize(
    ("blocks", "depth", "attention"),
    [([1], 3, "sdpa"), ([0], 2, "eager"), ([0, 1], 2, "sdpa"), ([0], 1, "eager")],
    ids=["middle", "first", "every", "only"],
)
@pytest.mark.parametrize(
    ("family", "fault"), [(f, fault) for f in FAMILIES for fault in f.CULPRITS], ids=name_of
)
def test_a_fault_in_a_block(family, fault, blocks, depth, attention):
    check(family, {fault: blocks}, depth=depth, attention=attention)


@pytest.mark.parametrize(
    ("family", "fault"), [(f, fault) for f in FAMILIES for fault in f.TOP_CULPRITS], ids=name_of
)
def test_a_fault_outside_the_blocks(family, fault):
    check(family, {fault: ["top"]})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_three_faults_give_three_culprits(family, seed):
    faults = random.Random(seed).sample(sorted(family.CULPRITS), 3)
    check(family, {fault: [block] for block, fault in enumerate(faults)})


def test_faults_in_one_block_come_in_the_order_they_ran():
    result = check(encoder, {"residual": [1], "gelu": [1], "scale": [1], "transposed": [1]})
    inner = ["mixer", "mixer.merge", "widen.1", "second"]
    assert culprits(result) == [f"tower.1.inner.{name}" for name in inner]

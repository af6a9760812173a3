import pytest

import parity
from parity import Limit
from tests.zoo import culprits, decoder, rotary
from tests.zoo.quick import X, cell, mlp, module

LOOSE = {"own": 1e-2, "accumulated": 1e-2}


def run(limits):
    """Two blocks, whose activations ``1`` and ``4`` are both a little off."""
    return parity.compare(*mlp(depth=2, approximate=True), (X,), limits=limits)


@pytest.mark.parametrize(
    ("rules", "wrong"),
    [
        ([], ["1", "4"]),
        ([Limit(path="1", **LOOSE)], ["4"]),
        ([Limit(path="[14]", **LOOSE)], []),
        ([Limit(type="GELU", **LOOSE)], []),
        ([Limit(type="Dense", **LOOSE)], ["1", "4"]),
        ([Limit(type="GELU", dtype="float32", device="CPU", **LOOSE)], []),
        ([Limit(type="GELU", dtype="float16", **LOOSE)], ["1", "4"]),
        ([Limit(type="GELU", device="ascend", **LOOSE)], ["1", "4"]),
        ([Limit(**LOOSE), Limit(path="4", own=1e-5)], ["4"]),
        ([Limit(path="4", own=1e-5), Limit(**LOOSE)], []),
    ],
)
def test_rules_select_layers_and_later_ones_override(rules, wrong):
    assert culprits(run(rules)) == wrong


def test_the_limit_that_a_failure_names_does_pass_and_no_smaller_one():
    for family, fault in ((decoder, "gelu"), (rotary, "rotary"), (rotary, "epsilon")):
        models = family.build({fault: [1]})
        (culprit,) = parity.compare(*models).culprits
        for own, wrong in ((culprit.passing_limit, []), (culprit.error * 0.99, [culprit.path])):
            rules = [Limit(accumulated=10), Limit(path=culprit.path, own=own)]
            result = parity.compare(*models, limits=rules)
            assert (culprits(result), result.passed) == (wrong, not wrong)


def test_a_limit_can_be_tighter():
    assert culprits(parity.compare(*mlp(), (X,), limits=Limit(path="1", own=1e-12))) == ["1"]


def test_an_absolute_limit():
    models = module(lambda s, x: x * 1e3), cell(lambda s, x: x * 1e3 + 1e-3)
    assert parity.compare(*models, (X,)).passed
    result = parity.compare(*models, (X,), limits=Limit(own=1e-4, absolute=True))
    assert result.culprits[0].error == pytest.approx(1e-3, rel=0.3)
    assert "max-abs error" in str(result)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (Limit(path="7", own=1), "path '7' matches no cell"),
        (Limit(type="GeLU", device="ascend", own=1), "Did you mean 'GELU'"),
        (Limit(path="0", type="GELU", own=1), "path '0' and type 'GELU' matches no cell"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(rule, words):
    with pytest.raises(parity.UsageError, match=words):
        run(rule)


RULE = '[[limit]]\ntype = "[GD]*"\nown = 1e-2\naccumulated = 1e-2\nreason = "近似"\n'


@pytest.mark.parametrize("text", [RULE, "\ufeff# title\r\n\r\n" + RULE.replace("\n", "\r\n")])
def test_limits_from_a_file(tmp_path, text):
    (tmp_path / "limits.toml").write_bytes(text.encode())
    result = run(tmp_path / "limits.toml")
    assert result.passed
    assert result.layers[1].own_limit.reason == "近似"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read the limits"),
        (b"[[limit]\n", "not valid TOML"),
        (RULE.encode("utf-16"), "Save it as UTF-8"),
        (b"[limit]\nown = 1\n", r"Start each rule with a line \[\[limit\]\]"),
        (b"[[limits]]\nown = 1\n", "holds 'limits'"),
        (b"[[limit]]\nOwn = 1\n", "limit 1: unknown key 'Own'. Did you mean 'own'"),
        (b"[[limit]]\nown = '1e-3'\n", "without quotes"),
        (b"[[limit]]\nown = nan\n", "finite number"),
        (b"[[limit]]\npath = '1'\n", "must set own"),
        (b"[[limit]]\nown = 1\ndtype = 'half'\n", "not a dtype"),
        (b"[[limit]]\nown = 1\ndevice = 'tpu'\n", "not a device"),
        (b"#" * (2 << 20), "over 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(tmp_path, content, words):
    if content:
        (tmp_path / "limits.toml").write_bytes(content)
    with pytest.raises(parity.UsageError, match=words):
        run(str(tmp_path / "limits.toml"))

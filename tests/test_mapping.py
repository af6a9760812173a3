"""Weight mappings: their steps, their rules for many layers, and their file."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.migration.reversal import Reversal
from parity.migration.sources import Source

RELEASED = Path(__file__).parent / "data" / "mapping-v1.toml"
ROWS = np.arange(12)


def make(rule, **arrays):
    return Source.parse(rule).make(arrays.__getitem__).tolist()


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        ("w | part(1, of=3)", [4, 5, 6, 7]),
        ("w | part(1, of=3, groups=2)", [2, 3, 8, 9]),
        ("w | part(0, of=3, span=2, groups=rows)", [0, 1, 3, 4, 6, 7, 9, 10]),
        ("w | rotary_pairs(heads=2)", [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]),
        ("w | rotary_halves(heads=1, share=0.5)", [0, 2, 4, 1, 3, 5, 6, 7, 8, 9, 10, 11]),
        (
            {"join": ["w | part(0, 3, 2)", "zeros()"], "shares": [2, 1], "groups": 2},
            [0, 1, 2, 3, 0, 0, 4, 5, 6, 7, 0, 0],
        ),
    ],
)
def test_what_the_steps_do(rule, rows):
    assert make(rule, w=ROWS) == rows


TURNS = ["rotary_pairs(2)", "rotary_halves(3, 0.5)", "transpose", "unsqueeze([0]) | squeeze([0])"]
TURNS += ["reshape([24, 24], [2, 12, 24]) | transpose([2, 0, 1]) | reshape([24, 2, 12], [24, 24])"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    steps=st.lists(st.sampled_from(TURNS), max_size=3),
    cut=st.sampled_from([1, 2, 4, "rows"]),
    joined=st.sampled_from([1, 2, 4, "rows"]),
    then=st.sampled_from(["", "transpose"]),
    order=st.permutations(range(3)),
)
def test_every_mapping_can_be_undone(steps, cut, joined, then, order):
    weight = np.random.default_rng(0).normal(size=(24, 24))
    parts = [" | ".join(["w", *steps, f"part({index}, 3, groups={cut})"]) for index in order]
    rules = {"a": parts[0], "b": {"join": parts[1:], "groups": joined, "then": then}}
    sources = parity.WeightMapping.of(rules).for_port("ab")
    ported = {name: source.make(lambda _: weight) for name, source in sources.items()}
    assert np.array_equal(Reversal(sources, ported.__getitem__).restore("w"), weight)
    assert all(Source.parse(source.to_plain()) == source for source in sources.values())


@pytest.mark.parametrize(
    ("rules", "words"),
    [({"a": "w | part(0, 2)"}, "holds only 50%"), ({"a": "w", "b": "w"}, "but they differ")],
)
def test_what_cannot_be_undone(rules, words):
    sources = parity.WeightMapping.of(rules).for_port(rules)
    with pytest.raises(parity.CheckpointError, match=words):
        Reversal(sources, {"a": ROWS, "b": ROWS + 1}.__getitem__).restore("w")


@pytest.mark.parametrize(
    ("pairs", "rules"),
    [
        ([("b.0.fc.w", "l.0.up.w")], {"b.{n}.fc.w": "l.{n}.up.w"}),
        (
            [(f"stage{i + 1}.{j}.c1.w", f"s.{i}.b.{j}.0.w") for i in range(2) for j in range(3)],
            {"stage{n+1}.{m}.c1.w": "s.{n}.b.{m}.0.w"},
        ),
        (
            [(f"flat.{2 * i + j}.n.g", f"l.{i}.norm{j + 1}.w") for i in range(3) for j in range(2)],
            {"flat.{2*n}.n.g": "l.{n}.norm1.w", "flat.{2*n+1}.n.g": "l.{n}.norm2.w"},
        ),
        (
            [(f"b.{i}.fc.w", f"l.{i}.{'odd' if i == 1 else 'up'}.w") for i in range(4)],
            {"b.{n}.fc.w": "l.{n}.up.w", "b.1.fc.w": "l.1.odd.w"},
        ),
    ],
)
def test_one_rule_serves_all_layers(pairs, rules):
    sources = {ours: Source.parse(theirs) for ours, theirs in pairs}
    theirs = [name for _, name in pairs]
    mapping = parity.WeightMapping.summarising(sources, theirs)
    assert {name: str(source) for name, source in mapping.rules.items()} == rules
    assert mapping.for_port(sources) == mapping.for_reference(theirs) == sources


def test_a_rule_does_not_reach_layers_that_the_port_lacks():
    sources = {f"b.{i}.fc.w": Source.parse(f"l.{i}.up.w") for i in range(2)}
    theirs = [f"l.{i}.up.w" for i in range(3)]
    assert parity.WeightMapping.summarising(sources, theirs).for_reference(theirs) == sources


def test_a_file_of_format_version_1_opens_whole(tmp_path):
    mapping = parity.WeightMapping.load(RELEASED)
    assert (len(mapping.rules), mapping.missing) == (7, ("head.weight",))
    assert mapping.expects_unused("cls.2.bias")
    assert mapping.checkpoint_names(["blocks.3.norm.beta"]) == {"blocks.3.norm.beta": "3.norm.beta"}
    shapes = {"h.3.q.weight": (16, 5), "h.3.kv.weight": (5, 16)}
    assert mapping.for_port(["blocks.3.qkv.weight"])["blocks.3.qkv.weight"].shape(shapes) == (5, 32)
    mapping.save(tmp_path / "again.toml")
    assert parity.WeightMapping.load(tmp_path / "again.toml") == mapping


def test_a_file_as_people_save_it(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b'\xef\xbb\xbf\r\n[weights]\r\n\r\nfc.weight = "a.weight|Transpose "  # x\r\n')
    assert parity.WeightMapping.load(path) == parity.WeightMapping.of(
        {"fc.weight": "a.weight | transpose"}
    )


def test_odd_names_and_notes_stay_text(tmp_path):
    rules = parity.WeightMapping.of({'a"b\\.权重': "c'#d"}).rules
    mapping = parity.WeightMapping(rules, notes=('x\n[weights]\n"y" = "z"',))
    mapping.save(tmp_path / "odd.toml")
    assert parity.WeightMapping.load(tmp_path / "odd.toml") == mapping


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[weights", "not valid TOML"),
        ("version = 2", "Upgrade parity"),
        ('format = "parity-results"', "not a parity mapping"),
        ('"a.w" = "b.w"', r"Rules go below a line \[weights\]"),
        ('[weights]\na = "b | transpoze"', "Did you mean 'transpose'"),
        ('[weights]\na = "b | part(3, 3)"', "index counts from 0"),
        ('[weights]\na = "b | part(index=0)"', "of: Field required"),
        ("[weights]\na = \"b | part(__import__('os').getpid(), 2)\"", "is no step"),
        ('[weights]\n"a.*.w" = "b.*.w"', "Write a layer's number as {n}"),
        ('[weights]\n"a.{n}" = "b.{m}"', "must also be on the other"),
        ('[weights]\n"a.{n}" = "b.0"', "must also be on the other"),
        ('[weights]\na = {join = ["b", "c"], shares = [1]}', "one share for each part"),
        ('[weights]\na = {join = ["b", "c"], group = 2}', "group: Extra inputs"),
        ("[weights]\na = 3", "A rule is a name"),
    ],
)
def test_a_wrong_file_says_what_is_wrong(tmp_path, text, words):
    (tmp_path / "wrong.toml").write_text(text)
    with pytest.raises(parity.UsageError, match=words):
        parity.WeightMapping.load(tmp_path / "wrong.toml")

"""A fault in the port misplaces no weight, and a mapping that is a guess converts nothing."""

import json
from dataclasses import replace
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from safetensors.torch import save_file
from torch import nn as tnn

import parity
from parity.cli import main
from parity.conversion.origin import Origin
from parity.conversion.reading import open_checkpoint
from parity.harness.cases import Case
from parity.harness.counterparts import Counterparts
from parity.harness.weights import Weights, compare_checkpoints
from tests.zoo import seeded
from tests.zoo.loading import bare, drawn
from tests.zoo.quick import X, cell, module

pytestmark = pytest.mark.filterwarnings("ignore::parity.WeightWarning")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reference(norm_first=False):
    """Two stages of two blocks, each with a table that depends on nothing, and a head."""

    def forward(s, x):
        def mix(y):
            return s.out((s.inner(y) + s.table).tanh())

        return x + mix(s.norm(x)) if norm_first else s.norm(x + mix(x))

    def block():
        made = module(
            forward, inner=tnn.Linear(16, 24), out=tnn.Linear(24, 16), norm=tnn.LayerNorm(16)
        )
        made.table = drawn(7, 24)
        return made

    return module(
        lambda s, x: s.head(s.last(s.stages(x))),
        stages=tnn.Sequential(*(tnn.Sequential(block(), block()) for _ in range(2))),
        last=tnn.LayerNorm(16),
        head=tnn.Linear(16, 3),
    )


def norm():
    return nn.LayerNorm((16,), epsilon=1e-5)


def port(norm_first=False, table=lambda t: t, act=ops.tanh, depth=4, ends=2):
    def construct(s, x):
        def mix(y):
            return s.down(act(s.up(y) + table(s.offsets)))

        return x + mix(s.level(x)) if norm_first else s.level(x + mix(x))

    def block():
        down = nn.Dense(24, 16)
        return cell(construct, up=nn.Dense(16, 24), down=down, level=norm(), offsets=bare(7, 24))

    return cell(
        lambda s, x: s.top(s.body(x)),
        body=nn.SequentialCell([block() for _ in range(depth)]),
        top=nn.SequentialCell([norm(), nn.Dense(16, 3)][:ends]),
    )


def sources(theirs, ours):
    mapping = parity.load_weights(theirs, ours, X)
    return mapping.for_port(dict(ours.parameters_and_names()))


@pytest.mark.parametrize(
    ("norm_first", "fault"),
    [
        (False, {"norm_first": True}),
        (True, {"norm_first": False}),
        (False, {"table": lambda t: ops.flip(t, (0,))}),
        (True, {"table": lambda t: t.reshape(24, 7).T}),
        (True, {"table": lambda t: 0 * t}),
    ],
    ids=["norm early", "norm late", "table mirrored", "table reshaped", "table lost"],
)
def test_a_faulty_port_gets_the_mended_one_s_mapping(norm_first, fault):
    theirs = seeded(reference(norm_first))
    found = sources(theirs, port(**{"norm_first": norm_first, **fault}))
    assert found == sources(theirs, port(norm_first))


@pytest.mark.parametrize("shape", [(16,), (7, 24)])
def test_a_weight_that_neither_model_reads_keeps_its_namesake_despite_a_fault(shape):
    theirs, ours = seeded(reference()), port(norm_first=True)
    theirs.blank, ours.blank = drawn(*shape), bare(*shape)
    assert str(sources(theirs, ours)["blank"]) == "blank"


def test_sublayers_that_are_exchanged_stay_in_their_block():
    def theirs():
        a, b = (tnn.Sequential(tnn.Linear(16, n), tnn.Tanh(), tnn.Linear(n, 16)) for n in (8, 24))
        return module(lambda s, x: (y := x + s.a(x)) + s.b(y), a=a, b=b)

    def ours():
        p, q = (nn.SequentialCell(nn.Dense(16, n), nn.Tanh(), nn.Dense(n, 16)) for n in (8, 24))
        return cell(lambda s, x: (y := x + s.q(x)) + s.p(y), p=p, q=q)

    found = sources(
        tnn.Sequential(*(theirs() for _ in range(3))), nn.SequentialCell([ours() for _ in range(3)])
    )
    assert all(source.names[0][0] == name[0] for name, source in found.items())


def test_a_port_whose_blocks_hold_the_next_one_s_norm_keeps_them_despite_a_fault():
    def construct(s, x, y):
        x = x + s.down(ops.relu(s.up(y) + s.offsets))
        return x, s.level(x)

    def run(s, x):
        y = s.first(x)
        for block in s.body:
            x, y = block(x, y)
        return s.top(y)

    def block():
        parts = {"up": nn.Dense(16, 24), "down": nn.Dense(24, 16), "offsets": bare(7, 24)}
        return cell(construct, level=norm(), **parts)

    body = nn.CellList([block() for _ in range(4)])
    found = sources(
        seeded(reference(True)), cell(run, first=norm(), body=body, top=nn.Dense(16, 3))
    )
    assert str(found["first.gamma"]) == "stages.0.0.norm.weight"
    assert str(found["body.1.level.gamma"]) == "stages.1.0.norm.weight"


def test_a_port_that_writes_to_a_weight_spoils_no_other():
    def construct(s, x):
        ops.assign(s.p.weight, s.p.weight * ms.Tensor(np.tri(16), ms.float32))
        return s.q(s.p(x))

    theirs = module(
        lambda s, x: s.b(x @ s.a.weight.tril().T + s.a.bias),
        a=tnn.Linear(16, 16),
        b=tnn.Linear(16, 16),
    )
    theirs.a.weight.requires_grad_(False)
    before = theirs.a.weight.clone()
    parity.load_weights(theirs, cell(construct, p=nn.Dense(16, 16), q=nn.Dense(16, 16)), X)
    assert theirs.a.weight.equal(before)


def declared(**changes):
    save_file(seeded(reference()).state_dict(), "ref.safetensors")
    return parity.Port("mine", reference=reference, port=lambda: port(**changes), inputs=(X,))


def convert(mine, **options):
    return parity.convert("ref.safetensors", "a.ckpt", port=mine, **options)


def test_a_guess_converts_nothing_until_it_is_given():
    faulty = declared(act=ops.relu)
    with pytest.raises(parity.CheckpointError, match=r"is a guess.*body\.0\.down.*--mapping"):
        convert(faulty, save_mapping="rules.toml")
    assert not Path("a.ckpt").exists()
    assert convert(faulty, mapping="rules.toml").tensors == 32
    assert compare_checkpoints(Counterparts(), "ref.safetensors", "a.ckpt").passed
    with pytest.raises(parity.CheckpointError, match="is a guess"):
        compare_checkpoints(Counterparts(faulty), "ref.safetensors", "a.ckpt")
    assert convert(replace(faulty, weights="rules.toml"), overwrite=True).tensors == 32


def test_a_layer_that_the_port_holds_and_skips_makes_a_guess():
    def skipping():
        return cell(lambda s, x: s.body[2](s.body[1](s.body[0](x))), body=port().body)

    with pytest.raises(parity.CheckpointError, match=r"is a guess.*never read body\.3"):
        convert(replace(declared(), port=skipping, excuse=parity.Excuses(weights="last.*")))


def test_a_port_that_passes_its_own_limits_is_no_guess():
    rough = declared(act=lambda x: ops.tanh(1.02 * x))
    assert "is a guess" in Weights.of(Case(rough)).guess
    assert convert(replace(rough, limits=parity.Limit(own=0.2, accumulated=0.2))).tensors == 32


@pytest.mark.parametrize(
    ("changes", "lacks"),
    [({"depth": 3, "ends": 0}, "stages.1.1"), ({"depth": 1, "ends": 0}, "stages.0.1")],
)
def test_layers_that_the_port_lacks_must_be_excused(changes, lacks):
    short = declared(**changes)
    with pytest.raises(parity.CheckpointError, match=rf"no place for {lacks}.*excuse"):
        convert(short)
    assert not Path("a.ckpt").exists()
    assert convert(replace(short, excuse=parity.Excuses(weights=["stages.*"]))).left_out


def test_a_head_may_be_lacking_and_a_final_norm_may_not():
    assert sorted(convert(declared(ends=1)).left_out) == ["head.bias", "head.weight"]
    theirs = tnn.Sequential(tnn.Linear(16, 16), tnn.LayerNorm(16))
    assert parity.load_weights(theirs, nn.Dense(16, 16), X).dropped == ("1.weight", "1.bias")


def test_a_checkpoint_that_keeps_a_guess_does_not_pass(capsys):
    faulty = declared(act=ops.relu)
    guess = parity.load_weights(reference(), faulty.port(), torch.tensor(X))
    parity.convert("ref.safetensors", "a.ckpt", mapping=guess)
    assert main(["weights", "ref.safetensors", "a.ckpt"]) == 2
    assert "found on a faulty port" in capsys.readouterr().err
    earlier = json.loads(str(open_checkpoint("a.ckpt").origin))
    del earlier["mapping"]["guess"]
    assert Origin.parse(json.dumps(earlier), Path("a.ckpt")).mapping.is_guess

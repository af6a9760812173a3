"""Mixtures of experts load and convert, however each side holds them."""

import warnings
from itertools import product

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from parity.conversion.applying import made
from parity.conversion.inverting import restored
from parity.conversion.tensors import same_bits
from parity.frameworks import torch_weights, transformers_weights
from parity.loading import Transfer
from parity.matching import search
from tests.zoo import mixtures, seeded
from tests.zoo.quick import X, cell, module

pytestmark = pytest.mark.skipif(not mixtures.ARE_STACKED, reason="transformers 4 has no stacks.")

MANY = np.random.default_rng(1).normal(size=(1, 300, mixtures.WIDTH)).astype(np.float32)
"""Enough tokens to reach the experts that the search's did not."""
REFERENCES = [
    ("mixtral", "eager"),
    ("mixtral", "apart"),
    ("qwen", "grouped_mm"),
    ("oss", "eager"),
    ("oss", "batched_mm"),
    ("oss", "grouped_mm"),
    ("llama4", "eager"),
]
PAIRS = [
    pytest.param(*reference, style, marks=[pytest.mark.nightly] * bool((row + column) % 3))
    for (row, reference), (column, style) in product(*map(enumerate, (REFERENCES, mixtures.STYLES)))
]


def loaded(reference, port, inputs, rules=None):
    with warnings.catch_warnings():
        warnings.simplefilter("error", parity.WeightWarning)
        mapping = parity.load_weights(reference, port, inputs, rules)
    expected = reference(torch.from_numpy(MANY)).detach().numpy()
    np.testing.assert_allclose(port(ms.Tensor(MANY)).asnumpy(), expected, atol=1e-4)
    assert not mapping.notes
    return mapping


@pytest.mark.parametrize(("family", "kernel", "style"), PAIRS)
def test_each_layout_is_found_saved_and_undone(family, kernel, style, tmp_path):
    reference, port, inputs = mixtures.blocks(family, style, kernel=kernel)
    loaded(reference, port, inputs).save(tmp_path / "mapping.toml")
    port = mixtures.blocks(family, style, kernel=kernel)[1]
    mapping = loaded(reference, port, None, tmp_path / "mapping.toml")
    sources = mapping.for_port(dict(port.parameters_and_names()))
    theirs = torch_weights.inventory(reference).tensors
    back = restored(sources, {path: made(s, theirs, "float32") for path, s in sources.items()})
    assert back.keys() == theirs.keys()
    assert all(same_bits(back[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize("style", ["gathering", "turned stacks"])
def test_square_experts_beside_a_shared_one_of_their_size(style):
    loaded(*mixtures.blocks("qwen", style, inner=mixtures.WIDTH))


@pytest.mark.parametrize("style", ["gathering", "interleaved", "fused stacks"])
def test_a_faulty_router_does_not_spoil_the_experts(style):
    reference, port, inputs = mixtures.blocks("qwen", style)
    right = loaded(reference, port, inputs)
    port.normalises = True
    with pytest.warns(parity.WeightWarning, match="closest"):
        found = parity.load_weights(reference, port, inputs)
    assert found.is_guess and found == right


def test_more_experts_take_no_more_passes(monkeypatch):
    passes, walk = [], search.Walk
    monkeypatch.setattr(search, "Walk", lambda *given: passes.append(1) or walk(*given))
    counts = []
    for count in (4, 128):
        loaded(*mixtures.blocks("mixtral", "fused", count))
        counts.append(len(passes) - sum(counts))
    assert 1 < counts[1] <= counts[0]


@pytest.mark.parametrize(
    ("count", "inner", "style"), [(8, 20, "gathering"), (8, 20, "three stacks"), (8, 7, "fused")]
)
def test_experts_that_do_not_fit_are_no_task_head(count, inner, style):
    reference, _, inputs = mixtures.blocks("mixtral", style)
    port = mixtures.blocks("mixtral", style, count, inner)[1]
    with pytest.raises(parity.CheckpointError, match="fits no weight of the reference"):
        parity.load_weights(reference, port, inputs)


def test_experts_of_an_unknown_layout_are_no_task_head():
    reference = module(
        lambda s, x: torch.einsum("bti,oei,bte->bto", x, s.pile, s.router(x).softmax(-1)),
        router=tnn.Linear(16, 3),
    )
    reference.pile = tnn.Parameter(torch.randn(8, 3, 16))

    def construct(s, x):
        shares = ops.softmax(s.router(x), -1)
        return sum(shares[..., n, None] * each(x) for n, each in enumerate(s.crew))

    crew = nn.CellList([nn.Dense(16, 8, has_bias=False) for _ in range(3)])
    with pytest.raises(parity.CheckpointError, match=r"crew\.0\.weight"):
        parity.load_weights(reference, cell(construct, router=nn.Dense(16, 3), crew=crew), (X,))


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "apart"])
def test_rules_for_some_experts_or_for_all_hold(kernel):
    reference, port, inputs = mixtures.blocks("mixtral", "every token", kernel=kernel)
    mapping = loaded(reference, port, inputs)
    assert loaded(reference, port, inputs, mapping) == mapping
    rule = mapping.for_port(["mix.crew.0.w2.weight"])
    assert loaded(reference, port, inputs, rule) == mapping
    kept = Transfer(reference, port, inputs, {"mix.crew.5.w2.weight": "keep()"}).mapping
    assert "mix.crew.5.w2.weight" in kept.missing


@pytest.mark.parametrize(
    ("family", "kernel", "style"),
    [
        ("mixtral", "eager", "gathering"),
        ("mixtral", "apart", "fused stacks"),
        ("oss", "eager", "fused"),
        ("llama4", "eager", "three stacks"),
        ("llama4", "eager", "interleaved stacks"),
    ],
)
def test_gradients_pair_where_numbers_repeat(family, kernel, style):
    reference, port, _ = mixtures.blocks(family, style, 4, kernel=kernel)
    reference, inputs = reference.bfloat16().float(), (MANY[:, :20],)
    parity.load_weights(reference, port, inputs)
    result = parity.compare_gradients(reference, port, inputs)
    assert result.passed, str(result)


@pytest.mark.parametrize("declared", [mixtures.MIXTRAL, mixtures.QWEN], ids=["mixtral", "qwen"])
def test_a_saved_checkpoint_converts_there_and_back(declared, tmp_path, monkeypatch):
    stacked, make = [], transformers_weights._converted
    monkeypatch.setattr(
        transformers_weights, "_converted", lambda *given: stacked.append(given[1]) or make(*given)
    )
    reference = seeded(declared.reference(declared.config)).bfloat16()
    reference.save_pretrained(tmp_path / "saved")
    parity.convert(tmp_path / "saved", tmp_path / "port.ckpt", port=declared)
    assert len(stacked) == len(set(stacked)) == 4  # and not once for each expert
    parity.convert(tmp_path / "port.ckpt", tmp_path / "back")
    returned = declared.reference.from_pretrained(tmp_path / "back", dtype="auto").state_dict()
    assert all(torch.equal(returned[name], own) for name, own in reference.state_dict().items())
    parity.convert(tmp_path / "saved", tmp_path / "wide.ckpt", port=declared, dtype="float32")
    port = declared.port(declared.config)
    assert ms.load_param_into_net(port, ms.load_checkpoint(str(tmp_path / "wide.ckpt"))) == ([], [])
    reference = declared.reference.from_pretrained(tmp_path / "saved", dtype=torch.float32)
    result = parity.compare(reference, port, {"input_ids": np.arange(3, 43).reshape(2, 20)})
    assert result.passed, str(result)

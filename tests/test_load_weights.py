"""Finding the mapping, for right ports and for faulty ones."""

from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import nn, ops
from torch import nn as tnn

import parity
from parity.harness.cases import Case
from parity_models.bert.model import Bert
from parity_models.gpt2.model import GPT2
from tests.zoo import convolutional, culprits, decoder, encoder, fused, plain, rotary, seeded
from tests.zoo.fused import Layout
from tests.zoo.loading import bare, drawn, same, scrambled, values
from tests.zoo.quick import X, cell, module

pytestmark = pytest.mark.filterwarnings("error::parity.WeightWarning", "ignore:No candidate")

LAYOUTS = {
    "split": Layout(),
    "split in another order": Layout(groups=6, order="vkq", gated_order="ug"),
    "end to end": Layout(qkv=1, gated=1),
    "end to end in another order": Layout(groups=6, qkv=1, order="kvq", gated=1, gated_order="ug"),
    "by head": Layout(groups=6, qkv=6),
    "by key group": Layout(qkv=2, gated="rows"),
    "one key head": Layout(groups=1, qkv=1, pairs=True),
    "row by row": Layout(groups=6, qkv="rows", gated="rows", gated_order="ug"),
    "by rank": Layout(groups=6, qkv=2, gated=2),
    "rotary pairs": Layout(pairs=True),
    "columns": Layout(groups=6, columns=True),
    "everything": Layout(groups=3, qkv=3, order="kqv", gated="rows", pairs=True, columns=True),
}


def agrees(reference, port, inputs, **options):
    """Whether it loads and then compares. The result is the mapping."""
    mapping = parity.load_weights(reference, port, inputs)
    parity.assert_parity(reference, port, inputs, **options)
    assert not mapping.notes
    return mapping


@pytest.mark.parametrize("fused_reference", [False, True], ids=["llama", "phi3"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_a_mapping_found_on_fresh_weights_holds_for_telling_ones(layout, fused_reference, tmp_path):
    reference, port, inputs = fused.build(layout, fused_reference)
    parity.load_weights(reference, port, inputs).save(tmp_path / "mapping.toml")
    mapping = parity.load_weights(seeded(reference), port, rules=tmp_path / "mapping.toml")
    parity.assert_parity(reference, port, inputs)
    assert not [name for name in mapping.rules if "storeys" in name and "{n}" not in name]


@pytest.mark.parametrize("zoo", [convolutional, decoder, encoder, plain, rotary])
def test_it_gives_what_a_careful_porter_loads(zoo):
    reference, port, inputs = zoo.build()
    wanted, before = values(port), {n: t.clone() for n, t in reference.state_dict().items()}
    assert not parity.load_weights(reference, scrambled(port), inputs).notes
    assert same(values(port), wanted)
    assert all(tensor.equal(before[name]) for name, tensor in reference.state_dict().items())


@pytest.mark.parametrize("faulty", [(0,), (0, 1, 2)], ids=["first", "all"])
@pytest.mark.parametrize("fault", ["scale", "mask", "heads", "residual", "activation", "epsilon"])
def test_a_faulty_port_gets_the_weights_that_the_mended_one_would(fault, faulty):
    layout = Layout(qkv=2, gated="rows", gated_order="ug", pairs=True)
    reference, mended, inputs = fused.build(layout)
    port = fused.Building(replace(layout, fault=fault, faulty=faulty))
    parity.load_weights(seeded(reference), mended, inputs)
    parity.load_weights(reference, port, inputs)
    assert same(values(port), values(mended))
    cells = [f"storeys.{number}{'.early' * (fault == 'epsilon')}" for number in faulty]
    assert culprits(parity.compare(reference, port, inputs)) == cells


@pytest.mark.parametrize(
    ("zoo", "faults"),
    [
        (encoder, {"block skipped": ["top"]}),
        (encoder, {"swapped": [1]}),
        (decoder, {"swapped": [0]}),
        (decoder, {"final norm": ["top"]}),
        (rotary, {"gain unused": [0, 1, 2]}),
        (rotary, {"gate swapped": [2]}),
        (convolutional, {"residual": [0, 1, 2]}),
    ],
)
def test_the_mapping_does_not_cover_up_a_fault(zoo, faults):
    reference, port, inputs = zoo.build(faults)
    wanted = values(port)
    assert parity.load_weights(reference, scrambled(port), inputs).notes
    assert same(values(port), wanted)
    assert not parity.compare(reference, port, inputs).passed


def test_a_guess_gives_a_warning():
    reference, port, inputs = fused.build(Layout(qkv=1, fault="mask", faulty=(1,)))
    with pytest.warns(parity.WeightWarning, match="No candidate for storeys.1.fan.a.weight"):
        mapping = parity.load_weights(reference, port, inputs)
    assert "first at the input of storeys.1.gather" in mapping.notes[0]


@pytest.mark.parametrize("last", [lambda s, x: x, lambda s, x: s.z(x)], ids=["output", "layer"])
def test_like_branches_that_are_joined_in_another_order(last):
    parts = {"a": tnn.Linear(16, 8), "b": tnn.Linear(16, 8), "z": tnn.Linear(16, 4)}
    reference = module(lambda s, x: last(s, torch.cat([s.a(x), s.b(x)], -1)), **parts)
    cells = {"p": nn.Dense(16, 8), "q": nn.Dense(16, 8), "z": nn.Dense(16, 4)}
    port = cell(lambda s, x: last(s, ops.cat([s.p(x), s.q(x)][::-1], -1)), **cells)
    assert str(parity.load_weights(reference, port, X).rules["p.bias"]) == "b.bias"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_dummy_ids_hide_nothing(attention):
    reference, port, inputs = fused.build(Layout(groups=6, qkv=6, pairs=True))
    reference.set_attn_implementation(attention)
    parity.load_weights(seeded(reference), port, dict.fromkeys(inputs, np.ones((2, 9), int)))
    parity.assert_parity(reference, port, inputs)


def test_a_mapping_for_other_heads_is_refused():
    mapping = parity.load_weights(*fused.build(Layout(groups=3, qkv=3)))
    reference, port, _ = fused.build(Layout(groups=3, qkv=3))
    reference.config.num_attention_heads, reference.config.num_key_value_heads = 2, 1
    with pytest.raises(parity.CheckpointError, match="groups = 3, which does not suit the heads"):
        parity.load_weights(reference, port, rules=mapping)


def two_ways():
    reference = module(
        lambda s, x: s.key(x).tanh() + s.value(x), key=tnn.Linear(16, 8), value=tnn.Linear(16, 8)
    )
    port = cell(
        lambda s, x: s.key(x) + 2 * ops.sigmoid(2 * s.value(x)) - 1,
        key=nn.Dense(16, 8),
        value=nn.Dense(16, 8),
    )
    return reference, port


def test_code_outweighs_names_with_a_warning():
    reference, port = two_ways()
    with pytest.warns(parity.WeightWarning, match="key.weight takes value.weight"):
        parity.load_weights(reference, port, X)
    parity.assert_parity(reference, port, X)


def test_a_declared_port_that_keeps_every_name_is_loaded_by_name():
    declared = parity.Port(
        "crossed", reference=lambda: two_ways()[0], port=lambda: two_ways()[1], inputs=(X,)
    )
    assert not parity.compare(*Case(declared).build()).passed


def test_a_vision_transformer_s_bare_parameters_and_patches_as_a_product():
    def forward(s, images):
        x = s.patch(images).flatten(2).transpose(1, 2)
        x = torch.cat([s.cls.expand(2, 1, -1), x], 1) + s.positions
        return x + s.scale * s.mix(s.norm(x))

    def construct(s, images):
        patches = images.reshape(2, 3, 2, 4, 2, 4).transpose(0, 2, 4, 3, 5, 1).reshape(2, 4, -1)
        x = s.b + ops.cat([ops.broadcast_to(s.c, (2, 1, 16)), s.cut(patches)], 1)
        return x + s.a * s.blend(s.level(x))

    reference = module(
        forward, patch=tnn.Conv2d(3, 16, 4, 4), norm=tnn.LayerNorm(16), mix=tnn.Linear(16, 16)
    )
    reference.cls, reference.positions = drawn(1, 1, 16), drawn(1, 5, 16)
    reference.scale = drawn(16)
    port = cell(
        construct,
        a=bare(16),
        b=bare(5, 16),
        c=bare(16),
        blend=nn.Dense(16, 16),
        level=nn.LayerNorm((16,), epsilon=1e-5),
        cut=nn.Dense(48, 16),
    )
    agrees(reference, port, torch.randn(2, 3, 8, 8))


def test_one_cell_of_bare_square_matrices_in_both_orientations():
    def construct(s, x):
        p, q, r, t = s.all
        return ops.dense(ops.relu(x @ r + p), t, q)

    reference = seeded(tnn.Sequential(tnn.Linear(16, 16), tnn.ReLU(), tnn.Linear(16, 16)))
    shapes = {"p": (16,), "q": (16,), "r": (16, 16), "t": (16, 16)}
    held = ms.ParameterTuple([bare(*shape, name=name) for name, shape in shapes.items()])
    agrees(reference, cell(construct, all=held), X)


def test_mindspore_s_own_transformer_and_recurrent_layers():
    sizes = {"num_encoder_layers": 1, "num_decoder_layers": 2, "dim_feedforward": 24}
    reference = module(
        lambda s, x, y: s.rnn(s.core(x, y))[0],
        core=tnn.Transformer(16, 4, batch_first=True, **sizes),
        rnn=tnn.LSTM(16, 16, batch_first=True),
    )
    port = cell(
        lambda s, x, y: s.b(s.a(x, y))[0],
        a=nn.Transformer(16, 4, batch_first=True, **sizes),
        b=nn.LSTM(16, 16, batch_first=True),
    )
    parity.load_weights(seeded(reference), port, (X, X[:, :5]))
    theirs = reference(torch.tensor(X), torch.tensor(X[:, :5])).detach().numpy()
    assert np.allclose(port(ms.Tensor(X), ms.Tensor(X[:, :5])).asnumpy(), theirs, atol=1e-4)


def test_buffers_are_loaded_and_what_the_port_computes_is_kept():
    reference = module(
        lambda s, x: s.conv((x * s.spread * s.visible)[..., s.order] + s.table),
        conv=tnn.Conv1d(7, 5, 3),
    )
    reference.register_buffer("spread", torch.rand(16))
    reference.register_buffer("order", torch.randperm(16))
    reference.register_buffer("visible", torch.ones(7, 16).tril())
    reference.register_buffer("table", torch.arange(16.0), persistent=False)
    port = cell(
        lambda s, x: s.c(ops.gather(x * s.a * (1 - s.hidden), s.b, 2) + s.steps),
        a=bare(16, requires_grad=False),
        b=ms.Parameter(ms.Tensor(np.zeros(16, np.int32)), requires_grad=False),
        hidden=ms.Parameter(ms.Tensor(1 - np.tri(7, 16), ms.float32), requires_grad=False),
        steps=ms.Parameter(ops.arange(16.0), requires_grad=False),
        c=nn.Conv1d(7, 5, 3, pad_mode="valid", has_bias=True),
    )
    with pytest.warns(parity.WeightWarning, match="no place for visible"):
        assert agrees(reference, port, X).missing == ("hidden", "steps")


def test_a_tied_reference_fills_an_untied_port():
    reference, port, inputs = decoder.build({"head untied": ["top"]})
    mapping = agrees(reference, scrambled(port), inputs)
    assert mapping.rules["guess.weight"] == mapping.rules["lexicon.embedding_table"]


def test_a_fused_bias_is_zero_where_the_reference_has_none():
    reference = module(
        lambda s, x: s.a(x) * s.b(x).relu(), a=tnn.Linear(16, 8), b=tnn.Linear(16, 8, bias=False)
    )
    port = cell(lambda s, x: (y := s.ab(x))[..., 8:] * ops.relu(y[..., :8]), ab=nn.Dense(16, 16))
    assert str(agrees(reference, port, X).rules["ab.bias"]) == "join(zeros(), a.bias)"


def small_bert(kind):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(vocab_size=90, num_hidden_layers=2, **sizes)
    return seeded(kind(config)), encoder.tokens()


def test_a_head_that_only_the_reference_has():
    reference, inputs = small_bert(transformers.BertForSequenceClassification)
    port = Bert(reference.config)
    with pytest.warns(parity.WeightWarning, match="no place for classifier.weight"):
        mapping = parity.load_weights(reference, port, inputs)
    assert mapping.unused == ("classifier.weight", "classifier.bias")
    parity.assert_parity(reference.bert, port, inputs, limits=parity.Limit(own=1e-4))
    parity.load_weights(reference, port, rules=mapping)  # which expects them, and so is quiet


def test_a_head_that_only_the_port_has():
    reference, inputs = small_bert(transformers.BertModel)
    port = cell(
        lambda s, input_ids, attention_mask: s.last(s.body(input_ids, attention_mask)[1]),
        last=nn.SequentialCell(nn.Dense(16, 16), nn.LayerNorm((16,)), nn.Dense(16, 3)),
        body=Bert(reference.config),
    )
    head = values(scrambled(port.last))
    with pytest.warns(parity.WeightWarning, match="nothing for last.0.weight.*initial values"):
        mapping = parity.load_weights(reference, port, inputs)
    assert "last.1.gamma" in mapping.missing
    assert not mapping.notes
    assert same(values(port.last), head)
    parity.assert_parity(reference, port.body, inputs, limits=parity.Limit(own=1e-4))


def test_a_bias_too_many_is_zeroed_and_then_named():
    reference = seeded(tnn.Sequential(tnn.Linear(16, 8, bias=False), tnn.Linear(8, 8)))
    port = scrambled(nn.SequentialCell(nn.Dense(16, 8), nn.Dense(8, 8)))
    with pytest.warns(parity.WeightWarning, match="nothing for 0.bias"):
        parity.load_weights(reference, port, X)
    assert culprits(parity.compare(reference, port, X)) == ["0"]


@pytest.mark.parametrize("ours", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("theirs", ["float64", "float16", "bfloat16"])
def test_dtypes_change(theirs, ours):
    reference = module(
        lambda s, x: s.a(x).relu() * s.b(x), a=tnn.Linear(16, 8), b=tnn.Linear(16, 8)
    )
    reference.to(getattr(torch, theirs))
    port = cell(
        lambda s, x: (y := s.ab(x))[..., 0::2] * ops.relu(y[..., 1::2]),
        ab=nn.Dense(16, 16, dtype=getattr(ms, ours)),
    )
    parity.load_weights(reference, port, X)
    assert (port.ab.weight.dtype, reference.a.weight.dtype) == (
        getattr(ms, ours),
        getattr(torch, theirs),
    )
    rounded = reference.a.weight.detach().to(getattr(torch, ours)).float().numpy()
    assert np.array_equal(port.ab.weight.float().asnumpy()[1::2], rounded)


def test_no_memory_is_shared():
    reference, port = seeded(tnn.Linear(16, 8)), nn.Dense(16, 8)
    parity.load_weights(reference, port, X)
    assert not np.shares_memory(port.weight.asnumpy(), reference.weight.detach().numpy())


@pytest.mark.parametrize("shares", [False, True], ids=["own memory", "torch's memory"])
def test_a_port_that_jit_has_already_compiled(shares):
    class Compiled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Dense(16, 16), nn.Dense(16, 16)

        @ms.jit
        def construct(self, x):
            return self.a(ops.relu(self.b(x)))

    reference, port = tnn.Sequential(tnn.Linear(16, 16), tnn.ReLU(), tnn.Linear(16, 16)), Compiled()
    first = reference[0].weight.clone()
    if shares:
        port.a.weight.set_data(ms.Tensor.from_numpy(reference[0].weight.detach().numpy()))
    else:
        port(ms.Tensor(X))
    agrees(reference, port, X)
    assert reference[0].weight.equal(first)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda build: torch.jit._script.script(build()),
        torch.inference_mode()(lambda build: build()),
    ],
    ids=["script", "inference"],
)
def test_a_reference_that_hides_its_work(wrap):
    reference = wrap(lambda: tnn.Sequential(tnn.Linear(16, 16), tnn.Linear(16, 16)))
    agrees(reference, nn.SequentialCell(nn.Dense(16, 16), nn.Dense(16, 16)), X)


def test_a_port_in_training_mode_under_graph_mode_and_without_initial_values():
    with ms.nn.utils.no_init_parameters():
        port = nn.SequentialCell(nn.Dense(16, 16), nn.Dropout(p=0.5), nn.BatchNorm1d(7))
    reference = seeded(tnn.Sequential(tnn.Linear(16, 16), tnn.BatchNorm1d(7))).train()
    ms.set_context(mode=ms.GRAPH_MODE)
    assert not parity.load_weights(reference, port.set_train(), X).notes
    assert (port.training, reference.training) == (True, True)
    assert np.array_equal(port[2].moving_variance.asnumpy(), reference[1].running_var.numpy())


def test_a_cell_that_leaves_more_behind_than_its_result():
    def remember(s, x):
        s.last = s.dense(x)
        return x

    reference = module(
        lambda s, x: s.z(x) + s.a(x).relu() * s.b(x), **{name: tnn.Linear(16, 8) for name in "abz"}
    )
    port = cell(
        lambda s, x: s.p(s.memo(x)) * ops.relu(s.q(x)) + s.memo.last,
        memo=cell(remember, dense=nn.Dense(16, 8)),
        p=nn.Dense(16, 8),
        q=nn.Dense(16, 8),
    )
    parity.load_weights(reference, port, X)
    assert not hasattr(port.memo, "last")
    parity.assert_parity(reference, port, X)


@pytest.mark.slow
def test_the_pretrained_checkpoint_of_a_language_model_into_a_bare_port():
    reference = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    with ms.nn.utils.no_init_parameters():
        port = GPT2(reference.config)
    inputs = decoder.tokens("left")
    assert len(parity.load_weights(reference, port, inputs).rules) == 20
    parity.assert_parity(reference.transformer, port, inputs)


def test_a_cache_of_a_weight_s_size_does_not_take_it():
    class Caching(nn.Cell):
        def __init__(self):
            super().__init__()
            self.key, self.up = nn.Dense(8, 8), nn.Dense(8, 24)
            self.keys = ms.Parameter(ops.zeros((2, 12, 8)), requires_grad=False)

        def construct(self, x):
            self.keys[:, :5] = self.key(x)
            return self.up(self.keys[:, :5])

    reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 24))
    models = reference, Caching(), (torch.randn(2, 5, 8),)
    parity.load_weights(*models)
    assert parity.compare(*models).passed

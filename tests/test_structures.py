"""Right ports pass however they draw their layers' boundaries, and wrong ones still fail."""

import dataclasses
from collections import namedtuple

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn
from torch.nn import functional

import parity
from tests.zoo import copy, culprits, decoder, encoder, plain, put, seeded
from tests.zoo.quick import X, cell, dense, mlp, module, norm


def agree(reference, port, inputs=(X,), **options):
    result = parity.compare(reference, port, inputs, **options)
    assert result.passed, str(result)
    return result


def blamed(reference, port, inputs=(X,), **options):
    return culprits(parity.compare(reference, port, inputs, **options))


def test_a_single_layer_is_a_model():
    reference = seeded(tnn.Linear(16, 16))
    assert [layer.path for layer in agree(reference, dense(reference)).layers] == [""]
    assert blamed(reference, copy(nn.Dense(16, 16), reference, transpose=True)) == [""]


def test_models_without_weights():
    reference = tnn.Sequential(tnn.GELU(), tnn.Softmax(-1), tnn.SiLU())
    agree(reference, nn.SequentialCell(nn.GELU(approximate=False), nn.Softmax(), nn.SiLU()))
    assert blamed(reference, nn.SequentialCell(nn.GELU(), nn.Softmax(1), nn.SiLU())) == ["0", "1"]


@pytest.mark.parametrize(("approximate", "wrong"), [(False, []), (True, ["act"])])
def test_a_cell_against_a_function_in_a_gate(approximate, wrong):
    reference = module(
        lambda s, x: s.c(functional.gelu(s.a(x)) * s.b(x)),
        a=tnn.Linear(16, 24),
        b=tnn.Linear(16, 24),
        c=tnn.Linear(24, 16),
    )
    port = cell(
        lambda s, x: s.z(s.y(x) * s.act(s.x(x))),
        x=dense(reference.a),
        y=dense(reference.b),
        z=dense(reference.c),
        act=nn.GELU(approximate),
    )
    assert blamed(reference, port) == wrong


def test_a_cell_called_twice_is_two_layers_and_one_culprit():
    reference = module(lambda s, x: s.f(s.f(x).relu()), f=tnn.Linear(16, 16))
    port = cell(lambda s, x: s.g(ops.relu(s.g(x))), g=dense(reference.f))
    assert [(layer.path, layer.call) for layer in agree(reference, port).layers][:2] == [
        ("g", 0),
        ("g", 1),
    ]
    put(port.g.weight, reference.f.weight.T)
    assert blamed(reference, port) == ["g"]


def test_one_module_called_twice_against_two_cells():
    reference = module(lambda s, x: s.f(s.f(x).relu()), f=tnn.Linear(16, 16))
    port = nn.SequentialCell(dense(reference.f), nn.ReLU(), dense(reference.f))
    agree(reference, port)
    put(port[2].bias, reference.f.bias * 2)
    assert blamed(reference, port) == ["2"]


def test_branches_in_another_order():
    left, right = (mlp(depth=40, norms=True) for _ in range(2))
    reference = module(lambda s, x: s.a(x) - s.b(x * 2), a=left[0], b=right[0])
    agree(reference, cell(lambda s, x: -s.b(x * 2) + s.a(x), a=left[1], b=right[1]))


def test_in_place_operations_on_both_sides():
    def forward(s, x):
        y = s.a(x.mul_(2))
        y[:, 0] = 1
        s.act(y)
        return s.b(y)

    def construct(s, x, value=1):
        y = s.a(x * 2) * 1
        s.mark(y, value)
        return s.b(ops.relu(y))

    def mark(s, y, value):
        y[:, 0] = value

    reference = module(forward, a=tnn.Linear(16, 16), act=tnn.ReLU(True), b=tnn.Linear(16, 4))
    parts = {"a": dense(reference.a), "mark": cell(mark), "b": dense(reference.b)}
    given = torch.tensor(X)
    agree(reference, cell(construct, **parts), (given,))
    assert np.array_equal(given.numpy(), X)
    assert len(blamed(reference, cell(lambda s, x: construct(s, x, 2), **parts))) == 1


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    first: object
    second: object


@pytest.mark.parametrize(
    "pack",
    [Pair, Box, lambda a, b: {"first": a, "second": b}, lambda a, b: [a, None, (b,)]],
    ids=["namedtuple", "dataclass", "dict", "list"],
)
def test_results_in_containers(pack):
    reference = module(lambda s, x: {"first": s.a(x), "second": x * 2}, a=tnn.Linear(16, 16))
    inner = cell(lambda s, x, scale: pack(s.a(x) * 1.0, x * scale), a=dense(reference.a))
    agree(reference, cell(lambda s, x: s.inner(x=x, scale=2), inner=inner))
    assert blamed(reference, cell(lambda s, x: s.inner(x=x, scale=2.01), inner=inner)) == ["inner"]


def weighted(construct, source, **more):
    weights = {name: ms.Parameter(w.detach().numpy()) for name, w in source.named_parameters()}
    return cell(construct, **weights, **more)


def linear(s, x):
    return ops.dense(x, s.weight, s.bias)


BOUNDARIES = {
    "activation inside": (lambda s, x: ops.silu(linear(s, x)), linear, lambda s, y: y * 3),
    "scale inside": (lambda s, x: ops.silu(linear(s, x)) * 3, linear, lambda s, y: y),
    "activation in the next": (linear, lambda s, x: linear(s, ops.silu(x) * 3), lambda s, y: y),
    "bias outside": (
        lambda s, x: ops.dense(x, s.weight),
        linear,
        lambda s, y: ops.silu(y + s.a.bias) * 3,
    ),
    "scale folded through": (linear, lambda s, x: linear(s, x * 3), lambda s, y: ops.silu(y)),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_layer_may_do_more_or_less_than_its_counterpart(name):
    first, second, between = BOUNDARIES[name]
    reference = module(
        lambda s, x: s.n(s.b(functional.silu(s.a(x)) * 3)),
        a=tnn.Linear(16, 24),
        b=tnn.Linear(24, 16),
        n=tnn.LayerNorm(16),
    )

    def port(epsilon):
        return cell(
            lambda s, x: s.n(s.b(between(s, s.a(x)))),
            a=weighted(first, reference.a),
            b=weighted(second, reference.b),
            n=norm(reference.n, epsilon),
        )

    agree(reference, port(1e-5))
    assert blamed(reference, port(1e-1)) == ["n"]


def test_a_norm_that_adds_the_residual_itself():
    reference = module(lambda s, x: s.n(x + s.a(x)), a=tnn.Linear(16, 16), n=tnn.LayerNorm(16))

    def port(share):
        def construct(s, x, skip):
            return ops.LayerNorm(-1, -1, 1e-5)(x + share * skip, s.weight, s.bias)[0]

        return cell(
            lambda s, x: s.n(s.a(x), x), a=dense(reference.a), n=weighted(construct, reference.n)
        )

    agree(reference, port(1))
    assert blamed(reference, port(0.5)) == ["n"]


def test_relu_on_the_other_side_of_a_boundary():
    class Rectified(tnn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    reference = seeded(tnn.Sequential(Rectified(16, 16), tnn.Linear(16, 4)))
    a, b = dense(reference[0]), dense(reference[1])
    agree(reference, nn.SequentialCell(a, nn.ReLU(), b))
    assert blamed(reference, nn.SequentialCell(a, b))


def test_bare_parameters_against_modules():
    reference, _ = mlp()

    def port(activation):
        weights = {
            f"w{i}": ms.Parameter(w.detach().numpy()) for i, w in enumerate(reference.parameters())
        }
        whole = cell(
            lambda s, x: ops.dense(activation(ops.dense(x, s.w0, s.w1)), s.w2, s.w3), **weights
        )
        return nn.SequentialCell(whole)

    agree(reference, port(ops.gelu))
    assert blamed(reference, port(ops.relu)) == ["0"]


def test_channels_last_and_a_convolution_as_a_dense_layer():
    reference = module(
        lambda s, x: s.n(s.c(x).flatten(2).transpose(1, 2)),
        c=tnn.Conv2d(3, 10, 2, 2),
        n=tnn.LayerNorm(10),
    )
    patch = nn.Dense(12, 10)
    put(patch.weight, reference.c.weight.permute(0, 2, 3, 1).flatten(1))
    put(patch.bias, reference.c.bias)
    port = cell(
        lambda s, x: s.n(
            s.p(x.reshape(2, 3, 4, 2, 3, 2).transpose(0, 2, 4, 3, 5, 1).reshape(2, 12, 12))
        ),
        p=patch,
        n=norm(reference.n),
    )
    images = np.random.default_rng(0).normal(size=(2, 3, 8, 6))
    assert {
        layer.path: layer.reference_path for layer in agree(reference, port, (images,)).layers
    } == {
        "p": "c",
        "n": "n",
        "": "",
    }


def test_mindspore_s_own_encoder_layer():
    layer = tnn.TransformerEncoderLayer(16, 4, 24, batch_first=True, norm_first=True)
    reference = seeded(tnn.TransformerEncoder(layer, 2, enable_nested_tensor=False))

    def port(**changes):
        layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, norm_first=True, **changes)
        built = nn.TransformerEncoder(layer, 2)
        state = {name.replace("linear", "dense"): w for name, w in reference.named_parameters()}
        for name, parameter in built.parameters_and_names():
            put(parameter, state[name.replace("gamma", "weight").replace("beta", "bias")])
        return built

    agree(reference, port())
    norms = [f"layers.{i}.norm{k}" for i in (0, 1) for k in (1, 2)]
    assert blamed(reference, port(layer_norm_eps=1e-2)) == norms
    unbiased = port()
    for layer in unbiased.layers:
        put(layer.self_attn.out_proj.bias, np.zeros(16, "f"))
    assert blamed(reference, unbiased) == [f"layers.{i}.self_attn.out_proj" for i in (0, 1)]


@pytest.mark.parametrize(
    ("faults", "wrong"), [({}, []), ({"gelu": [1]}, ["steps.1.wide.activation"])]
)
def test_fresh_weights_that_are_the_same_in_every_block(faults, wrong):
    assert blamed(*plain.build(faults, seed=lambda reference: reference)) == wrong


def test_weights_that_were_once_bfloat16():
    reference, _, inputs = encoder.build(depth=12)
    reference = reference.bfloat16().float()
    agree(reference, encoder.Encoder(reference, {}), inputs)


def test_calls_that_framework_hooks_would_miss():
    class Custom(nn.Dense):
        def bprop(self, x, out, gradient):
            return (gradient,)

    reference = module(lambda s, x: s.b.forward(s.a(x)), a=tnn.Linear(16, 16), b=tnn.Linear(16, 16))
    port = cell(
        lambda s, x: s.b.construct(s.a(x)),
        a=copy(Custom(16, 16), reference.a, transpose=True),
        b=copy(nn.Dense(16, 16), reference.b, transpose=True),
    )
    assert blamed(reference, port) == ["a", "b"]


def test_a_fault_counts_even_where_little_of_it_reaches_the_output():
    reference = module(lambda s, x: x + 1e-9 * s.a(x), a=tnn.Linear(16, 16))
    port = cell(lambda s, x: x + 1e-9 * s.a(x), a=copy(nn.Dense(16, 16), reference.a, True))
    assert blamed(reference, port) == ["a"]


def test_an_explicit_mapping_overrides_the_evidence():
    reference = module(lambda s, x: s.a(x) + s.b(x), a=tnn.Linear(16, 16), b=tnn.Linear(16, 16))
    port = cell(lambda s, x: s.p(x) + s.q(x), p=dense(reference.a), q=dense(reference.b))
    agree(reference, port, mapping={"p": "a"})
    assert blamed(reference, port, mapping={"p": "b", "q": "a"}) == ["p", "q"]
    with pytest.raises(parity.UsageError, match="'r' matches no cell"):
        parity.compare(reference, port, (X,), mapping={"r": "a"})
    with pytest.raises(parity.UsageError, match="calls no such module"):
        parity.compare(reference, port, (X,), mapping={"p": "c"})


def test_a_mapping_with_patterns_and_a_fused_cell():
    parts = [f"encoder.layer.*.attention.self.{name}" for name in ("query", "key", "value")]
    result = agree(*encoder.build(), mapping={"tower.*.inner.mixer.fan": parts})
    fused = next(layer for layer in result.layers if layer.path == "tower.2.inner.mixer.fan")
    assert fused.reference_paths == tuple(part.replace("*", "2") for part in parts)


def test_a_port_that_runs_one_sample_at_a_time_passes_and_says_what_it_could_not_compare():
    reference, whole, inputs = decoder.build()

    def construct(s, input_ids, attention_mask):
        rows = [s.whole(input_ids[i : i + 1], attention_mask[i : i + 1]) for i in range(3)]
        return ops.cat([row["logits"] for row in rows])

    result = agree(reference, cell(construct, whole=whole), inputs)
    assert "whole.floors.0.look.body.wk" in [layer.path for layer in result.unpaired]
    whole.floors[1].look.body.core.faults.names.add("scale")
    assert not parity.compare(reference, cell(construct, whole=whole), inputs).passed


@pytest.mark.parametrize(
    ("faults", "wrong"), [({}, []), ({"transposed": [0]}, ["step.gaze.parts.0"])]
)
def test_one_block_run_three_times(faults, wrong):
    source, port, inputs = plain.build(faults, depth=1)

    def forward(s, src, src_key_padding_mask):
        for _ in range(3):
            src = s.layer(src, src_key_padding_mask=src_key_padding_mask)
        return src

    def construct(s, src, src_key_padding_mask):
        for _ in range(3):
            src = s.step(src, src_key_padding_mask)
        return src

    reference = module(forward, layer=source.layers[0])
    assert blamed(reference, cell(construct, step=port.steps[0]), inputs) == wrong


@pytest.mark.parametrize("faulty", [0, 1])
def test_a_cell_for_each_head(faulty):
    def forward(s, x):
        q, k, v = s.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return s.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    class Head(nn.Cell):
        def __init__(self, number):
            super().__init__()
            self.scale = 1 if number == faulty else 8**-0.5
            self.all = nn.Dense(16, 24)
            for name, weight in reference.qkv.named_parameters():
                put(
                    getattr(self.all, name), weight.unflatten(0, (3, 2, 8))[:, number].flatten(0, 1)
                )

        def construct(self, x):
            q, k, v = ops.split(self.all(x), 8, -1)
            return ops.softmax(q @ k.swapaxes(1, 2) * self.scale, -1) @ v

    reference = module(forward, qkv=tnn.Linear(16, 48), out=tnn.Linear(16, 16))
    port = cell(
        lambda s, x: s.out(ops.cat([head(x) for head in s.heads], -1)),
        heads=nn.CellList([Head(0), Head(1)]),
        out=dense(reference.out),
    )
    assert blamed(reference, port) == [f"heads.{faulty}"]


def test_a_lost_residual_before_a_cell_without_weights():
    reference = tnn.Sequential(
        module(lambda s, x: x + s.a(x), a=tnn.Linear(16, 16)),
        module(lambda s, x: s.b(x.mean(1)), b=tnn.Linear(16, 4)),
    )
    block = cell(lambda s, x: s.a(x), a=dense(reference[0].a))
    port = nn.SequentialCell(block, cell(lambda s, x: x.mean(1)), dense(reference[1].b))
    assert blamed(reference, port) == ["0"]


def test_wrong_indices_for_a_right_table_blame_whoever_made_them():
    class Shifted(tnn.Embedding):
        def forward(self, ids):
            return super().forward(torch.arange(ids.shape[1])[None] + 2)

    reference = module(lambda self, ids: self.places(ids), places=Shifted(12, 8))
    table = copy(nn.Embedding(12, 8), reference.places)
    places = cell(lambda self, ids: self.table(ops.arange(ids.shape[1])[None]), table=table)
    port = cell(lambda self, ids: self.places(ids), places=places)
    assert culprits(parity.compare(reference, port, (np.ones((2, 7), int),))) == ["places"]


def test_a_cache_that_a_cell_returns_is_no_suspect():
    def forward(self, x):
        return x + self.mix(x) + self.other(self.norm(x))

    def construct(self, x):
        mixed, _ = self.mix(x)
        return x + mixed + self.other(self.norm(x + mixed))

    parts = {"mix": tnn.Linear(16, 16), "other": tnn.Linear(16, 16), "norm": tnn.LayerNorm(16)}
    reference = module(forward, **parts)
    mix = cell(lambda self, x: (self.out(x), ops.stack([x, 2 * x])), out=dense(parts["mix"]))
    port = cell(construct, mix=mix, other=dense(parts["other"]), norm=norm(parts["norm"]))
    assert culprits(parity.compare(reference, port, (X,))) == [""]


def test_a_stock_cell_is_not_blamed_for_the_residual_that_its_caller_left_out():
    reference = module(
        lambda s, x: s.b(s.act(x + s.a(x))),
        a=tnn.Linear(16, 16),
        act=tnn.ReLU(),
        b=tnn.Linear(16, 4),
    )
    unit = cell(lambda s, x: s.out(s.a(x)), a=dense(reference.a), out=nn.ReLU())
    result = parity.compare(reference, nn.SequentialCell(unit, dense(reference.b)), (X,))
    assert [(c.path, c.cause) for c in result.culprits] == [("0", "residual")]


def test_a_slight_error_that_is_larger_in_the_padded_sample_is_no_lost_mask():
    reference = module(
        lambda s, x, key_padding_mask: s.b(functional.gelu(s.a(x))),
        a=tnn.Linear(16, 16),
        b=tnn.Linear(16, 4),
    )
    port = cell(
        lambda s, x, mask: s.b(s.act(s.a(x))),
        a=dense(reference.a),
        act=nn.GELU(),
        b=dense(reference.b),
    )
    mask = np.arange(5) >= np.array([[5], [3]])
    for gain in np.linspace(0.5, 2, 7, dtype=np.float32):
        assert blamed(reference, port, (gain * np.stack([0.8 * X[0], X[1]]), mask)) == ["act"]

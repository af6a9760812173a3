"""Dropout that a port leaves out, adds or moves fails in training, and nowhere else."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops
from torch import nn as tnn
from torch.nn import functional

import parity
from parity.harness.cases import Case
from parity_models import bert, gpt2, t5
from tests.zoo import seeded
from tests.zoo.quick import X, cell, dense, module, norm


def trained(reference, port, inputs=(X,), **options):
    return parity.compare_training(reference, port, inputs, steps=1, **options)


def blamed(*models, **options):
    result = trained(*models, **options)
    assert "Dropout was not compared" not in str(result), result
    assert {culprit.cause for culprit in result.culprits} <= {"dropout"}, result
    return [culprit.path for culprit in result.culprits]


def blocks(theirs, ours, their_parts=None, our_parts=None):
    """A residual block on each side, whose branch ``theirs`` and ``ours`` finish."""
    block = module(
        lambda s, x: s.norm(theirs(s, x, s.a(x))),
        a=tnn.Linear(16, 16),
        norm=tnn.LayerNorm(16),
        **their_parts or {},
    )
    reference = module(lambda s, x: s.head(s.block(x)), block=block, head=tnn.Linear(16, 4))
    stage = cell(
        lambda s, x: s.tidy(ours(s, x, s.mix(x))),
        mix=dense(block.a),
        tidy=norm(block.norm),
        **our_parts or {},
    )
    return reference, cell(lambda s, x: s.out(s.stage(x)), stage=stage, out=dense(reference.head))


def plain(s, x, y):
    return x + y


def by_part(s, x, y):
    return x + s.drop(y)


def their_function(s, x, y):
    return x + functional.dropout(y, 0.1, s.training)


def our_function(s, x, y):
    return x + ops.dropout(y, 0.1, s.training)


def only_in_training(s, x, y):
    return x + (ops.dropout(y, 0.1) if s.training else y)


def by_hand(s, x, y):
    return x + (y * (ops.rand(*y.shape) > 0.1) / 0.9 if s.training else y)


def after_the_residual(s, x, y):
    return s.drop(x + y)


def in_two_halves(s, x, y):
    return x + ops.cat([s.drop(half) for half in y.chunk(2, -1)], -1)


THEIRS = {"module": by_part, "function": their_function, "none": plain}


@pytest.mark.parametrize(
    ("theirs", "ours", "due"),
    [
        ("module", by_part, []),
        ("function", by_part, []),
        ("module", only_in_training, []),
        ("module", by_hand, []),
        ("module", in_two_halves, []),
        ("module", plain, ["stage"]),
        ("function", plain, ["stage"]),
        ("none", by_part, ["stage.drop"]),
        ("none", our_function, ["stage"]),
        ("none", only_in_training, ["stage"]),
        ("none", by_hand, ["stage"]),
        ("module", after_the_residual, ["stage.drop"]),
    ],
)
def test_a_cell_or_a_function_on_either_side(theirs, ours, due):
    their_parts = {"drop": tnn.Dropout(0.1)} if theirs == "module" else {}
    models = blocks(THEIRS[theirs], ours, their_parts, {"drop": nn.Dropout(p=0.1)})
    assert blamed(*models) == due


def test_a_port_for_inference_passes_compare_and_can_be_excused():
    models = blocks(by_part, plain, {"drop": tnn.Dropout(0.1)})
    assert parity.compare(*models, (X,))
    (culprit,) = trained(*models).culprits
    assert "the reference's block.drop drops 10%" in culprit.evidence and culprit.file == __file__
    assert trained(*models, excuse=parity.Excuses(dropout=["stage"]))
    assert trained(*models, accept=["dropout"])
    assert not any(model.training for model in models)


def test_the_line_of_an_added_function_is_given():
    (culprit,) = trained(*blocks(plain, our_function)).culprits
    assert (culprit.file, culprit.line) == (__file__, our_function.__code__.co_firstlineno + 1)


def test_a_dropout_that_never_wakes_or_has_another_rate_is_one_culprit():
    asleep = cell(lambda s, x: ops.dropout(x, 0.1, training=False))
    type(asleep).__name__ = "Dropout"
    for ours in (asleep, nn.Dropout(p=0.2)):
        models = blocks(by_part, by_part, {"drop": tnn.Dropout(0.1)}, {"drop": ours})
        assert blamed(*models) == ["stage.drop"]


def test_before_or_after_a_relu_is_the_same():
    def before(s, x, y):
        return x + s.drop(y).relu()

    def after(s, x, y):
        return x + s.drop(ops.relu(y))

    parts = {"drop": tnn.Dropout(0.5)}, {"drop": nn.Dropout(p=0.5)}
    assert blamed(*blocks(before, after, *parts)) == []


def test_a_dropout_whose_result_is_not_used():
    def idle(s, x, y):
        s.drop(y)
        return x + y

    assert blamed(*blocks(idle, plain, {"drop": tnn.Dropout(0.1)})) == []


def test_neither_a_norm_nor_a_factor_of_zero_hides_one():
    for theirs, ours in (
        (lambda s, x, y: s.drop(y), lambda s, x, y: y),
        (lambda s, x, y: x + y + 0 * s.drop(y), plain),
    ):
        assert blamed(*blocks(theirs, ours, {"drop": tnn.Dropout(0.1)})) == ["stage"]


def test_channels_are_not_single_numbers():
    for ours, due in ((nn.Dropout1d(0.1), []), (nn.Dropout(p=0.1), ["stage.drop"])):
        assert (
            blamed(*blocks(by_part, by_part, {"drop": tnn.Dropout1d(0.1)}, {"drop": ours})) == due
        )


class StochasticDepth(tnn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1).bernoulli_(0.8) / 0.8 if self.training else x


def test_whole_samples_by_hand_and_by_a_mask():
    def masked(s, x, y):
        return x + y * s.drop(ops.ones((len(y), 1, 1)))

    for ours, due in ((masked, []), (plain, ["stage"])):
        models = blocks(by_part, ours, {"drop": StochasticDepth()}, {"drop": nn.Dropout(p=0.2)})
        assert blamed(*models) == due


def test_a_draw_that_may_skip_a_layer_hides_no_dropout():
    def skipping(s, x, y):
        return x if s.training and torch.rand([]) < 0.0 else x + y

    assert blamed(*blocks(skipping, plain)) == []
    assert blamed(*blocks(skipping, our_function)) == ["stage"]


@pytest.mark.parametrize(
    ("theirs", "where", "due"),
    [
        (0.1, "weights", []),
        (0.1, "", ["stage"]),
        (0, "weights", ["stage.drop"]),
        (0.1, "result", ["stage.drop"]),
    ],
)
def test_fused_attention_against_a_written_one(theirs, where, due):
    def fused(s, x, y):
        return functional.scaled_dot_product_attention(x, y, y, dropout_p=theirs * s.training)

    def written(s, x, y):
        weights = ops.softmax(x @ y.swapaxes(1, 2) / 4, -1)
        result = (s.drop(weights) if where == "weights" else weights) @ y
        return s.drop(result) if where == "result" else result

    assert blamed(*blocks(fused, written, {}, {"drop": nn.Dropout(p=0.1)})) == due


@pytest.mark.parametrize(("rate", "due"), [(0.1, []), (0.0, ["f"])])
def test_the_frameworks_own_attention(rate, due):
    theirs = seeded(tnn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True))
    reference = module(lambda s, x: s.f(x, x, x)[0], f=theirs)
    ours = nn.MultiheadAttention(16, 2, dropout=rate, batch_first=True)
    port = cell(lambda s, x: s.f(x, x, x)[0], f=ours)
    parity.load_weights(reference, port, (X,))
    assert blamed(reference, port) == due


@pytest.mark.nightly
@pytest.mark.parametrize(("rate", "due"), [(0.3, []), (0.0, ["f"])])
def test_between_recurrent_layers(rate, due):
    reference = module(lambda s, x: s.f(x)[0], f=tnn.GRU(16, 4, 2, batch_first=True, dropout=0.3))
    port = cell(lambda s, x: s.f(x)[0], f=nn.GRU(16, 4, 2, batch_first=True, dropout=rate))
    parity.load_weights(reference, port, (X,))
    assert blamed(reference, port) == due


@pytest.mark.parametrize(("theirs", "due"), [(their_function, []), (plain, ["stage"])])
def test_the_dropout_of_mint(theirs, due):
    def ours(s, x, y):
        return x + mint.nn.functional.dropout(y, 0.1, s.training)

    with parity.emulate_missing_kernels():
        assert blamed(*blocks(theirs, ours)) == due


@pytest.mark.parametrize(("keep", "due"), [(0.9, []), (1.0, ["stage"]), (0.1, ["stage"])])
def test_the_dropout_of_flash_attention(keep, due):
    def theirs(s, x, y):
        return functional.scaled_dot_product_attention(x, y, y, dropout_p=0.1 * s.training)

    def ours(s, x, y):
        kept = keep if s.training else 1.0
        return ops.flash_attention_score(x, y, y, 1, keep_prob=kept, scalar_value=0.25)

    with parity.emulate_missing_kernels():
        assert blamed(*blocks(theirs, ours)) == due


def test_an_activation_with_a_dropout_has_the_dropouts_rate():
    ours = cell(lambda s, x: ops.dropout(ops.gelu(x), 0.5, s.training))
    theirs = tnn.Sequential(tnn.GELU(), tnn.Dropout(0.5))
    models = blocks(by_part, by_part, {"drop": theirs}, {"drop": ours})
    assert parity.compare(*models, (X,)) and blamed(*models) == []


def test_a_flat_reference_still_names_the_ports_block():
    linears = [tnn.Linear(16, 16) for _ in range(3)]
    reference = seeded(tnn.Sequential(*linears[:2], tnn.Dropout(0.1), linears[2]))
    tail = cell(lambda s, x: s.b(s.a(x)), a=dense(linears[1]), b=dense(linears[2]))
    assert blamed(reference, nn.SequentialCell(dense(linears[0]), tail)) == ["1"]


def test_chance_that_cannot_be_heard_is_told_and_fails_nothing():
    def ours(s, x, y):
        kept = ms.Tensor(np.random.default_rng().random(y.shape, "f") > 0.1)
        return x + (y * kept / 0.9 if s.training else y)

    result = trained(*blocks(their_function, ours))
    assert result.passed and "Dropout was not compared" in str(result), result


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("declared", "path"),
    [
        (bert.PORT, "embeddings"),
        (bert.PORT, "blocks.1"),
        (bert.PORT, "blocks.0.attention"),
        (gpt2.LM, "decoder"),
        (t5.PORT, "decoder"),
        (t5.PORT, "decoder.blocks.1.cross_attention"),
    ],
)
def test_a_dropout_taken_from_a_bundled_port(declared, path):
    reference, port, inputs = Case(declared).build()
    dict(port.cells_and_names())[path].dropout = nn.Identity()
    assert blamed(reference, port, inputs, excuse=declared.excuse) == [path]

"""A pass must mean something."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from torch import nn as tnn

import parity
from parity import Excuses
from tests.zoo import convolutional, copy, culprits, decoder, encoder, put
from tests.zoo.quick import X, cell, dense, mlp, module


def kinds(result):
    return {problem.kind for problem in result.problems}


def two_outputs(arrange):
    reference = module(lambda s, x: {"all": s.a(x), "first": s.a(x)[:1]}, a=tnn.Linear(16, 16))
    return reference, cell(lambda s, x: arrange(s.a(x)), a=dense(reference.a)), (X,)


@pytest.mark.parametrize(
    ("arrange", "words"),
    [
        (lambda y: y, "'first' of the reference is missing"),
        (lambda y: (y, None), "'first' of the reference is missing"),
        (lambda y: (y, y[:1], y), "'2' of the port is not in the reference"),
        (lambda y: (y, y[0]), "has shape (7, 16); the reference's has (1, 7, 16)"),
        (lambda y: (y[:1], y), "has shape (1, 7, 16); the reference's has (3, 7, 16)"),
        (lambda y: (y, 0.5), "is a tensor in the reference and not in the port"),
    ],
)
def test_structure_and_shape_come_first(arrange, words):
    result = parity.compare(*two_outputs(arrange))
    assert kinds(result) == {"structure"}
    assert culprits(result) == [""]
    assert words in str(result)


def test_outputs_pair_by_key_before_order():
    assert parity.compare(*two_outputs(lambda y: {"first": y[:1], "all": y})).passed


def test_a_missing_output_can_be_excused_by_name():
    result = parity.compare(*two_outputs(lambda y: y), excuse=Excuses(outputs=["first"]))
    assert result.passed
    assert "Output 'first' was excused." in result.notes
    with pytest.raises(parity.UsageError, match=r"'frist' matches no final output.*'first'"):
        parity.compare(*two_outputs(lambda y: y), excuse=Excuses(outputs=["frist"]))


def test_integer_outputs_must_be_equal():
    reference = module(lambda s, x: (x * 0).long() + 10**7)
    assert parity.compare(reference, cell(lambda s, x: (x * 0).long() + 10**7), (X,)).passed
    assert not parity.compare(reference, cell(lambda s, x: (x * 0).long() + 10**7 + 1), (X,)).passed


def test_nothing_to_compare_fails_unless_excused():
    models = module(lambda s, x: None), cell(lambda s, x: None)
    assert kinds(parity.compare(*models, (X,))) == {"empty"}
    assert parity.compare(*models, (X,), excuse=Excuses(empty_capture=True)).passed


def test_nan_that_the_reference_lacks():
    reference, port = mlp()
    port[1] = cell(lambda s, x: ops.gelu(x) + 0 * ops.log(x + 1.5))
    result = parity.compare(reference, port, (X,))
    assert [(culprit.path, culprit.cause) for culprit in result.culprits] == [("1", "non-finite")]
    assert parity.compare(reference, port, (X,), excuse=Excuses(non_finite=["1"])).passed


def test_nan_that_both_have_agrees_and_hides_nothing():
    reference = module(lambda s, x: x.sqrt())
    assert parity.compare(reference, cell(lambda s, x: ops.sqrt(x)), (X,)).passed
    assert not parity.compare(reference, cell(lambda s, x: ops.sqrt(x) * 1.001), (X,)).passed
    assert not parity.compare(reference, cell(lambda s, x: ops.sqrt(x.abs())), (X,)).passed


def test_masked_logits_do_not_set_the_scale():
    reference = module(lambda s, x: x.masked_fill(x < 0, torch.finfo().min))
    assert parity.compare(reference, cell(lambda s, x: x.masked_fill(x < 0, -1e9)), (X,)).passed
    wrong = cell(lambda s, x: (x * 1.001).masked_fill(x < 0, -1e9))
    assert not parity.compare(reference, wrong, (X,)).passed


def test_a_weight_that_the_input_never_reaches():
    reference, port, inputs = encoder.build()
    table = reference.embeddings.word_embeddings.weight.detach().clone()
    table[0] += 1
    put(port.lexicon.embedding_table, table)
    result = parity.compare(reference, port, inputs)
    assert culprits(result) == ["lexicon"]
    assert "for 1 of its 90 rows" in result.culprits[0].explanation


def test_weights_of_one_side_only_fail_unless_excused():
    reference, port = mlp()
    reference.register_parameter("head", tnn.Parameter(torch.randn(4, 4)))
    port[0].spare = nn.Dense(3, 3)
    result = parity.compare(reference, port, (X,))
    assert culprits(result) == ["0.spare"]
    assert "The reference's weight head has no counterpart" in str(result)
    excuse = Excuses(weights=["head", "0.spare.*"])
    result = parity.compare(reference, port, (X,), excuse=excuse)
    assert result.passed
    assert [(layer.side, layer.path) for layer in result.unpaired] == [("port", "0.spare")]
    assert "0.spare" not in [layer.path for layer in result.layers]
    with pytest.raises(parity.UsageError, match="'tail' matches no weight"):
        parity.compare(reference, port, (X,), excuse=Excuses(weights=["tail"]))


def test_a_lost_bias_is_found_while_it_is_still_zero():
    reference, port = mlp()
    tnn.init.zeros_(reference[2].bias)
    port[2] = copy(nn.Dense(24, 16, has_bias=False), reference[2])
    assert culprits(parity.compare(reference, port, (X,))) == ["2"]


def test_a_port_with_no_weights_loaded():
    reference, port, inputs = decoder.build(depth=2)
    rng = np.random.default_rng(5)
    for parameter in port.get_parameters():
        put(parameter, rng.normal(0, 0.2, parameter.shape).astype("f"))
    result = parity.compare(reference, port, inputs)
    holders = {name for name, part in port.cells_and_names() if part._params}
    assert set(culprits(result)) == holders
    assert {culprit.cause for culprit in result.culprits} == {"weight-not-loaded"}


MASK = (np.arange(7) < np.array([[7], [5], [2]])).astype(np.int64)


def masked_pair(spoil, pool):
    """Both sides pool over the real positions. The port first spoils the hidden ones."""

    def forward(s, x, attention_mask):
        y = s.a(x)
        return y, s.b((y * attention_mask[..., None]).sum(1))

    def construct(s, x, attention_mask):
        keep = attention_mask[..., None].astype(ms.float32)
        y = s.spoil(s.a(x), keep)
        return y, s.b(pool(y, keep).sum(1))

    reference = module(forward, a=tnn.Linear(16, 16), b=tnn.Linear(16, 4))
    port = cell(construct, a=dense(reference.a), spoil=cell(spoil), b=dense(reference.b))
    return reference, port, {"x": X, "attention_mask": MASK}


def test_hidden_positions_are_not_judged():
    noisy = masked_pair(lambda s, y, keep: y + 5 * (1 - keep), lambda y, keep: y * keep)
    assert parity.compare(*noisy).passed
    counts_on_zeros = masked_pair(lambda s, y, keep: y * keep, lambda y, keep: y)
    assert parity.compare(*counts_on_zeros).passed


def test_hidden_positions_that_leak_are():
    assert not parity.compare(*masked_pair(lambda s, y, keep: y * 1, lambda y, keep: y)).passed


def test_nan_at_hidden_positions_counts_once_it_leaks():
    def spoil(s, y, keep):
        return y * keep / keep

    contained = masked_pair(spoil, lambda y, keep: ops.where(keep > 0, y, ops.zeros_like(y)))
    assert parity.compare(*contained).passed
    result = parity.compare(*masked_pair(spoil, lambda y, keep: y * keep))
    assert [(c.path, c.cause) for c in result.culprits] == [("spoil", "non-finite")]


def test_channels_are_not_taken_for_positions():
    mask = (np.arange(16) < np.array([[16], [3], [3]])).astype(np.int64)
    reference = module(lambda s, x, attention_mask: s.a(x), a=tnn.Linear(16, 16))
    port = cell(lambda s, x, attention_mask: s.a(x) * attention_mask, a=dense(reference.a))
    assert not parity.compare(reference, port, {"x": X[:, 0], "attention_mask": mask}).passed


def test_a_mask_that_hides_everything_is_refused():
    reference, port, inputs = encoder.build()
    with pytest.raises(parity.UsageError, match="hides every position"):
        parity.compare(reference, port, {**inputs, "attention_mask": 0 * inputs["attention_mask"]})


def test_errors_under_the_own_limit_that_add_up_fail():
    reference = tnn.Sequential(tnn.Softsign())
    reference.extend(module(lambda s, x: x * 1.1) for _ in range(30))
    steps = [cell(lambda s, x: x * 1.1000088) for _ in range(30)]
    result = parity.compare(reference, nn.SequentialCell(nn.Softsign(), *steps), (X,))
    assert kinds(result) == {"accumulated"}
    assert "An accumulated limit of 2.5e-04 would have passed" in str(result)


def state_of(reference, port):
    return (
        [(part.training, sorted(vars(part))) for part in reference.modules()],
        [
            (part.training, part.phase, "construct" in vars(part))
            for _, part in port.cells_and_names()
        ],
        [tensor.numpy().tobytes() for tensor in reference.state_dict().values()],
        [parameter.asnumpy().tobytes() for parameter in port.get_parameters()],
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.cudnn.allow_tf32,
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("faults", [{}, {"batch statistics": [0], "residual": [1]}])
def test_it_runs_in_evaluation_mode_and_leaves_both_models_as_they_were(faults):
    reference, port, inputs = convolutional.build(faults)
    reference.train().layers[0].eval()
    port.set_train().units[1].set_train(False)
    before = state_of(reference, port)
    assert parity.compare(reference, port, inputs).passed == (not faults)
    assert state_of(reference, port) == before


def test_also_after_an_exception():
    reference, port, inputs = convolutional.build()
    port.units[1].main[2] = cell(lambda s, x: 1 / 0)
    reference.train()
    port.set_train()
    before = state_of(reference, port)
    with pytest.raises(parity.ModelError):
        parity.compare(reference, port, inputs)
    assert state_of(reference, port) == before


def test_a_table_that_the_port_keeps_is_not_corrected_for_good():
    reference = module(lambda s, x: x + s.a(torch.ones(7, 16).cumsum(0)), a=tnn.Linear(16, 16))
    port = cell(lambda s, x: x + s.a(s.table), a=dense(reference.a))
    port.table = ms.Tensor(np.full((7, 16), 3, "f"))
    for _ in range(2):
        assert culprits(parity.compare(reference, port, (X,))) == [""]
    assert (port.table.asnumpy() == 3).all()


def test_the_users_hooks_stay_and_count():
    reference, port = mlp()
    port[1].register_forward_hook(lambda cell, inputs, output: output * 2)
    assert not parity.compare(reference, port, (X,)).passed
    reference[1].register_forward_hook(lambda module, inputs, output: output * 2)
    assert parity.compare(reference, port, (X,)).passed


@pytest.mark.parametrize("mode", ["ast", "trace"])
@pytest.mark.parametrize(("approximate", "wrong"), [(False, []), (True, ["inner.1"])])
def test_a_compiled_port_is_still_seen_layer_by_layer(approximate, wrong, mode):
    class Compiled(nn.Cell):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        @ms.jit(capture_mode=mode)
        def construct(self, x):
            return self.inner(x)

    reference, port = mlp(approximate=approximate)
    result = parity.compare(reference, Compiled(port), (X,))
    assert result.passed == (not wrong)
    assert culprits(result) == wrong
    assert result.environment.mode == "jit"
    assert len(result.layers) == 5


def test_graph_mode_is_named_and_left_on():
    reference, port = mlp()
    ms.set_context(mode=ms.GRAPH_MODE)
    result = parity.compare(reference, port, (X,))
    assert (result.passed, result.environment.mode, len(result.layers)) == (True, "graph", 4)
    assert ms.get_context("mode") == ms.GRAPH_MODE


def test_the_result_names_what_ran():
    reference, port = mlp()
    port.to(dtype=ms.float16)
    result = parity.compare(reference, port, (X,))
    ran = result.environment
    assert (ran.device, ran.dtype, ran.reference_dtype) == ("cpu", "float16", "float32")
    assert ran.versions["mindspore"] == ms.__version__
    assert result.passed


def test_a_source_s_padding_does_not_hide_a_target_of_the_same_length():
    def forward(s, src, tgt, tgt_mask, src_key_padding_mask):
        return tgt * 2

    inputs = {
        "src": X,
        "tgt": X,
        "tgt_mask": ~np.tri(7, dtype=bool),
        "src_key_padding_mask": np.arange(7) >= np.array([[6], [5], [2]]),
    }
    late = cell(lambda s, **given: forward(s, **given) * ms.Tensor([[1.0]] * 6 + [[0.5]]))
    assert parity.compare(module(forward), cell(forward), inputs).passed
    assert not parity.compare(module(forward), late, inputs).passed


@pytest.mark.parametrize("transposed", [False, True])
def test_one_wrong_element_deep_in_a_large_table(transposed):
    reference = module(lambda s, ids: s.table(ids), table=tnn.Embedding(3000, 64))
    table = reference.table.weight.detach().numpy().copy()

    def port():
        weight = ms.Parameter(np.ascontiguousarray(table.T) if transposed else table)
        return cell(lambda s, ids: (s.w.T if transposed else s.w)[ids], w=weight)

    assert parity.compare(reference, port(), (np.arange(5),)).passed
    table[2000, 30] = np.nextafter(table[2000, 30], np.float32(1))
    assert [c.cause for c in parity.compare(reference, port(), (np.arange(5),)).culprits] == [
        "weight-not-loaded"
    ]


def test_a_step_that_the_reference_does_once_is_not_done_again():
    def forward(self, x):
        if not self.is_scaled:
            self.a.weight.data /= 2
            self.a.register_forward_hook(lambda *_: None)
            self.is_scaled = True
        return self.a(x)

    reference = module(forward, a=tnn.Linear(16, 8))
    reference.is_scaled = False
    weight = reference.a.weight.detach().clone()
    port = cell(lambda s, x: s.a(x), a=dense(reference.a))
    for _ in range(2):
        parity.compare(reference, port, (X,))
    assert torch.equal(reference.a.weight, weight / 2) and len(reference.a._forward_hooks) == 1

"""What emulation replaces, what it refuses, and what it leaves behind."""

import re

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops
from mindspore.mint.nn.functional import gelu

import parity
from parity.emulation import ledger
from parity.errors import lacking_kernel, origin
from parity.frameworks import mindspore_side
from parity.frameworks.kernels import Interception


def numbers():
    return np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def ones(*shape):
    return ms.Tensor(np.ones(shape, np.float32))


def test_only_what_the_device_lacks_is_emulated_and_listed():
    with parity.emulate_missing_kernels() as emulated:
        gelu(mint.matmul(ones(2, 2), ones(2, 2)) + 1)
        with ledger.noted() as later:
            mint.nn.LayerNorm(2)(ones(2, 2))
    assert later == {"LayerNormExt"} and emulated == {"GeluExt", "LayerNormExt"}


def test_mindspores_own_defaults_and_meanings_stay():
    x = ms.Tensor(numbers())
    plain = [nn.GELU()(x), x.var(), ops.std(x)]
    with parity.emulate_missing_kernels():
        for before, now in zip(plain, [nn.GELU()(x), x.var(), ops.std(x)], strict=True):
            assert np.array_equal(before.asnumpy(), now.asnumpy())
        small = x * 1e-3
        normed, factor = ops.rms_norm(small, ones(4) * 2)
    expected = 1 / np.sqrt(np.square(small.asnumpy()).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(factor.asnumpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(normed.asnumpy(), 2 * small.asnumpy() * expected, rtol=1e-6)


@pytest.mark.parametrize(("mode", "turned"), [(0, [-3, -4, 1, 2]), (1, [-2, 1, -4, 3])])
def test_the_rotary_operator_turns_halves_or_neighbours_by_its_mode(mode, turned):
    x = ms.Tensor(np.arange(1, 5, dtype=np.float32).reshape(1, 1, 1, 4))
    with parity.emulate_missing_kernels():
        found = ops.rotary_position_embedding(x, x * 0, ones(1, 1, 1, 4), mode)
    assert found.asnumpy().ravel().tolist() == turned


def is_undone():
    tensor = ones(2)
    tensor.add_(1)
    with pytest.raises(RuntimeError, match="GeluExt unregistered"):
        gelu(tensor).asnumpy()
    with pytest.raises(NotImplementedError):
        mint.einsum("i->", tensor)
    return tensor.asnumpy().tolist() == [1, 1] and not ledger.is_emulating()


def test_it_undoes_itself_when_nested_and_after_an_exception():
    methods = dict(vars(ms.Tensor))
    with pytest.raises(ZeroDivisionError), parity.emulate_missing_kernels() as outer:
        with parity.emulate_missing_kernels() as inner:
            gelu(ones(2))
        assert ones(2).add_(1).asnumpy().tolist() == [2, 2]
        _ = 1 / 0
    assert inner == {"GeluExt"} and outer == {"GeluExt", "InplaceAddsExt"}
    assert is_undone() and dict(vars(ms.Tensor)) == methods


@pytest.mark.parametrize(
    "statement",
    [
        "x.add_(1); x.mul_(x); x.sub_(x[0] * 2, alpha=3); x.div_(2)",
        "y = x; y += 1; y *= 3; y /= 2; y %= 2",
        "x[0].zero_()",
        "x[1].copy_(x[2])",
        "x[:, 1].fill_(7)",
        "x[:, 1:].mul_(2)",
        "x.T.copy_(x.T * 3)",
        "x[:, 0] += 1",
        "x.view(-1)[2:4].add_(1)",
    ],
)
@pytest.mark.parametrize("make", [ms.Tensor, lambda array: ms.Parameter(ms.Tensor(array))])
def test_in_place_operators_write_through_views(statement, make):
    ours, theirs = make(numbers()[0]), torch.tensor(numbers()[0])
    exec(statement, {"x": theirs})
    with parity.emulate_missing_kernels():
        exec(statement, {"x": ours})
    np.testing.assert_allclose(ours.asnumpy(), theirs, atol=1e-6)


def test_an_augmented_assignment_to_a_slice_passes_its_gradient():
    def square_the_first_column(x):
        y = x * 1
        y[:, 0] *= x[:, 0]
        return y.sum()

    with parity.emulate_missing_kernels():
        gradient = ms.grad(square_the_first_column)(ones(2, 2) * 3)
    assert gradient.asnumpy().tolist() == [[6, 1], [6, 1]]


def test_running_statistics_are_updated():
    x = numbers()
    theirs = torch.nn.BatchNorm1d(3)
    theirs(torch.tensor(x))
    with parity.emulate_missing_kernels():
        ours = mint.nn.BatchNorm1d(3).set_train()
        ms.grad(lambda x: ours(x).sum())(ms.Tensor(x))
    np.testing.assert_allclose(ours.running_var.asnumpy(), theirs.running_var, rtol=1e-6)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_mints_optimizers_step_as_torchs(name):
    start, gradient = numbers()
    theirs, ours = torch.tensor(start, requires_grad=True), ms.Parameter(ms.Tensor(start), "w")
    optimizer = getattr(torch.optim, name)([theirs], lr=0.1, weight_decay=0.2)
    with parity.emulate_missing_kernels():
        step = getattr(mint.optim, name)([ours], lr=0.1, weight_decay=0.2)
        for scale in (1, -2, 3):
            theirs.grad = torch.tensor(gradient * scale)
            optimizer.step()
            step((ms.Tensor(gradient * scale),))
    np.testing.assert_allclose(ours.asnumpy(), theirs.detach(), atol=1e-5)


def test_random_operators_follow_mindspores_seed_and_leave_torchs():
    def draw(seed):
        ms.manual_seed(seed)
        return np.stack([ones(500).normal_(2, 0.1).asnumpy() for _ in range(2)])

    state = torch.get_rng_state()
    with parity.emulate_missing_kernels():
        first, again, other = draw(1), draw(1), draw(2)
    assert np.array_equal(first, again) and torch.equal(state, torch.get_rng_state())
    assert not np.array_equal(first, other) and not np.array_equal(*first)
    assert abs(first.mean() - 2) < 0.02 and abs(first.std() - 0.1) < 0.02


def test_a_row_of_minus_infinity_spoils_no_other_row():
    scores = np.zeros((8, 4), np.float32)
    scores[0] = -np.inf
    with parity.emulate_missing_kernels():
        assert (mint.softmax(ms.Tensor(scores), -1).asnumpy()[1:] == 0.25).all()


def test_exp_log_and_tanh_are_replaced_where_they_are_inexact():
    x = np.linspace(1, 6, 50, dtype=np.float32)
    with parity.emulate_missing_kernels() as emulated:
        mint.exp(ones(2) * 0)
        assert not emulated
        for name in ("exp", "log", "tanh"):
            exact = getattr(np, name)(x.astype(float))
            np.testing.assert_allclose(getattr(mint, name)(ms.Tensor(x)).asnumpy(), exact, 5e-7)
    assert "Tanh" in emulated


def test_an_initialiser_may_set_a_parameters_data():
    with parity.emulate_missing_kernels():
        layer = mindspore_side.built_lazily(lambda: mint.nn.Linear(2, 2))
        layer.bias.data.set_data(ones(2))
    assert layer.bias.asnumpy().tolist() == [1, 1] and not hasattr(layer.bias.data, "set_data")


def test_a_compiled_function_still_compiles_and_says_where_emulation_ends():
    @ms.jit
    def plain(x):
        x += 1
        return x.sum(0).exp()

    with parity.emulate_missing_kernels():
        np.testing.assert_allclose(plain(ones(2, 1) * 0).asnumpy(), [np.exp(2)], 1e-5)
        assert "MS_JIT=0" in origin(RuntimeError("Unsupported op [GeluExt] on CPU"))


def test_a_batched_product_broadcasts_as_on_ascend():
    with parity.emulate_missing_kernels() as emulated:
        product = ops.BatchMatMul(transpose_b=True)(ones(2, 3, 4, 5), ones(6, 5))
    assert product.shape == (2, 3, 4, 6) and (product == 5).all() and emulated == {"BatchMatMul"}


def test_gradients_that_cannot_be_right_are_refused():
    def strided(x):
        y = x * 2
        y[:, 1:].mul_(x[:, 1:])
        return y.sum()

    with parity.emulate_missing_kernels():
        with pytest.raises(parity.DeviceError, match="GeluExt has first derivatives only"):
            ms.grad(ms.grad(gelu))(ones(1))
        ms.graph.api._pynative_executor.clear_res()
        with pytest.raises(parity.DeviceError, match="in-place write to a slice"):
            ms.grad(strided)(ones(2, 3))


def test_a_listener_may_cast_and_launch_again_inside_the_block():
    def handle(kernel):
        x, *rest = kernel.arguments
        return [kernel.launch([x.astype(kind), *rest]) for kind in (ms.float16, ms.float32)][-1]

    with parity.emulate_missing_kernels(), Interception(handle).on():
        found = gelu(ones(1))
    np.testing.assert_allclose(found.asnumpy(), 0.8413447, 1e-6)


def test_what_torch_has_no_operator_for_is_refused_by_name():
    with parity.emulate_missing_kernels(), pytest.raises(parity.DeviceError, match="FFNExt"):
        ops.auto_generate.FFNExt()(*(ones(2, 2).half() for _ in range(3)))


def test_mixed_dtypes_are_still_an_error():
    with parity.emulate_missing_kernels(), pytest.raises((TypeError, RuntimeError)):
        mint.matmul(ones(2, 2).bfloat16(), ones(2, 2)).asnumpy()


class Reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, 8)
        self.norm = torch.nn.LayerNorm(8)
        self.up, self.act, self.down = (
            torch.nn.Linear(8, 12),
            torch.nn.GELU(),
            torch.nn.Linear(12, 8),
        )

    def forward(self, ids):
        hidden = self.table(ids)
        return hidden + self.down(self.act(self.up(self.norm(hidden))))


class ForAscend(nn.Cell):
    def __init__(self, approximate="none", eps=1e-5):
        super().__init__()
        self.words = mint.nn.Embedding(20, 8)
        self.words.weight.data.normal_(0, 0.02)
        self.norm = mint.nn.LayerNorm(8, eps)
        self.block = nn.SequentialCell(
            mint.nn.Linear(8, 12), mint.nn.GELU(approximate), mint.nn.Linear(12, 8)
        )

    def construct(self, ids):
        hidden = self.words(ids)
        hidden.add_(self.block(self.norm(hidden)))
        return hidden


IDS = (np.arange(12).reshape(2, 6),)


@pytest.mark.parametrize(
    "fault, culprits",
    [
        ({}, []),
        ({"approximate": "tanh"}, [("block.1", "activation")]),
        ({"eps": 1e-2}, [("norm", "norm-epsilon")]),
    ],
)
def test_an_ascend_port_loads_compares_and_is_diagnosed(fault, culprits):
    with parity.emulate_missing_kernels():
        reference, port = Reference(), ForAscend(**fault)
        parity.load_weights(reference, port, IDS)
        result = parity.compare(reference, port, IDS)
    assert [(culprit.path, culprit.cause) for culprit in result.culprits] == culprits
    assert result.passed == (not culprits)
    assert {"Embedding", "GeluExt", "InplaceAddExt"} <= set(result.environment.emulated)


def test_gradients_are_compared_where_the_port_overwrites_a_cells_result():
    with parity.emulate_missing_kernels():
        reference, port = Reference(), ForAscend()
        parity.load_weights(reference, port, IDS)
        assert parity.compare_gradients(reference, port, IDS).passed


def test_without_it_the_error_names_the_operator_the_layer_and_the_option():
    with parity.emulate_missing_kernels():
        reference, port = Reference(), ForAscend()
    with pytest.raises(parity.ModelError) as raised:
        parity.compare(reference, port, IDS)
    assert re.search("'words'.*no kernel for Embedding.*--emulate", str(raised.value), re.DOTALL)


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda x: mint.einsum("ij->i", x), "einsum"),
        (lambda x: x.repeat(2, 1), "repeat"),
        (lambda x: x.new_full((1,), 1), "new_full"),
        (lambda x: x.exponential_(), "InplaceExponential"),
        (lambda x: mint.nn.functional.max_pool2d(x[None], 2), "FuncMaxPool2D"),
    ],
)
def test_each_way_of_lacking_a_kernel_is_recognised(call, name):
    with pytest.raises(Exception) as raised:
        call(ones(2, 2)).asnumpy()
    assert lacking_kernel(raised.value) == name

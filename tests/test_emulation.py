"""Emulated operators against torch's public functions, and what emulation leaves behind."""

import re
from types import SimpleNamespace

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
from tests import documented

CALLS = """
F.gelu(x)
F.gelu(x, approximate="tanh")
F.layer_norm(x, (4,), v, v * 2, 1e-3)
F.layer_norm(x, (3, 4))
F.group_norm(x, 3, v[:3], v[1:])
F.batch_norm(x, m.zeros(3), m.ones(3), None, None, True)
F.embedding(ids, x[0], padding_idx=1)
F.conv1d(x, x[:, :, :2], v[:2], 2, 1)
F.conv1d(x, x[:, :, :3], padding="same")
F.conv2d(image, image[:, :, :2, :2], v[:1], (2, 1), (1, 0))
F.conv2d(image, image[:, :, :3, :3], padding="same", dilation=2)
F.conv3d(image[None], image[None, :, :, :2, :2])
F.conv_transpose2d(image, image.reshape(2, 1, 3, 4), stride=2)
F.max_pool2d(image, 2, 1, 1)
F.avg_pool2d(image, 2, padding=1, count_include_pad=False)
F.adaptive_avg_pool2d(image, (None, 2))
F.interpolate(image, size=(5, 7), mode="bicubic")
F.interpolate(image, size=(5, 7), mode="bilinear", align_corners=True)
F.interpolate(image, scale_factor=2.0, mode="nearest")
F.pad(x, (1, -1), value=3.0)
F.pad(x, (2, 1), mode="reflect")
F.unfold(image, 2)
F.log_softmax(x, 1)
F.softmax(x, 1)
F.cross_entropy(x[0], ids[0], ignore_index=1)
F.cross_entropy(x[0], ids[0], m.arange(1.0, 5.0), reduction="none", label_smoothing=0.1)
F.mse_loss(x, x.flip((0,)), reduction="sum")
F.one_hot(ids, 4)
F.normalize(x, dim=-1)
F.dropout(x, 0.3, training=False)
F.leaky_relu(x, 0.3)
F.softplus(x)
F.logsigmoid(x)
m.einsum("abc,adc->abd", x, x)
m.einsum("abc,c->ba", x, v)
m.arange(1, 8, 2)
m.arange(0.0, 1.0, 0.25)
m.arange(3, dtype=m.float16)
m.linspace(0, 1, 5)
m.full((2,), 3)
m.full((2,), 0.5)
m.full((2,), True)
m.full_like(ids, 2)
m.zeros_like(x, dtype=m.int32)
m.tril(x, -1)
m.var(x, 1)
m.std(x, dim=(0, 1), correction=2, keepdim=True)
m.var_mean(x, 2, correction=0)
m.cumsum(ids > 0, 1)
m.cumsum(x, 1)
m.repeat_interleave(x, ids[0], 1)
m.topk(x, 2)
m.sort(x, dim=1, descending=True)
m.argmax(x, 1)
m.median(x, 1)
m.nonzero(ids[None], as_tuple=True)
m.unique(ids, return_counts=True)
m.index_select(x, 1, ids[1])
m.roll(x, (1, 2), (1, 2))
m.outer(v, v)
m.baddbmm(x[:, :, :3], x, x.permute(0, 2, 1), beta=0.5, alpha=2)
m.linalg.norm(x, dim=-1)
m.round(x, decimals=1)
m.erfinv(x.tanh() * 0 + 0.3)
m.div(ids * 7, 2, rounding_mode="trunc")
x[0].scatter(1, ids, 2.0)
x.clone()
x.var(dim=1)
x.repeat(2, 1, 2)
x.new_full((2,), 3.0)
v.dot(v)
x.clone().add_(v, alpha=2)
x.clone().mul_(x).sub_(1).div_(v.abs() + 1)
x.clone().masked_fill_(x > 0, 2.0)
F.linear(x, x[0]).mul_(x[..., :3]).add_(1)
F.relu(x * 2, inplace=True) * x
F.gelu(x.permute(2, 1, 0)[1:])
x.clone().clamp_(-0.5, 0.5)
x.clone().index_add_(1, ids[0], x)
x[0].clone().scatter_(1, ids, x[1, :2, :3])
m.matmul(x.bfloat16(), x[0].bfloat16().T)
F.linear(x.bfloat16(), x[0].bfloat16())
""".strip().splitlines()


def arrays():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((2, 3, 4), (4,))]


def evaluate(call, space, functional, tensor, x, v):
    ids, image = tensor(np.array([[0, 1, 2], [2, 0, 1]])), x.reshape(1, 2, 3, 4)
    result = eval(call, {"m": space, "F": functional, "x": x, "v": v, "ids": ids, "image": image})
    return list(result) if isinstance(result, tuple) else [result]


def weighted(results, tensor):
    floats = [result.float() for result in results if "float" in str(result.dtype).lower()]
    weights = [np.cos(np.arange(np.prod(r.shape), dtype="f")).reshape(r.shape) for r in floats]
    return sum((result * tensor(w)).sum() for result, w in zip(floats, weights, strict=True))


MINT = SimpleNamespace(**vars(mint), float16=ms.float16, int32=ms.int32)


@pytest.mark.parametrize("call", CALLS)
def test_values_dtypes_and_gradients_are_torchs(call):
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays()]
    expected = evaluate(call, torch, torch.nn.functional, torch.tensor, *theirs)
    ours = list(map(ms.Tensor, arrays()))
    close = {"rtol": 2e-2, "atol": 2e-2} if "bfloat16" in call else {"rtol": 2e-5, "atol": 2e-5}

    def run(*tensors):
        return evaluate(call, MINT, mint.nn.functional, ms.Tensor, *tensors)

    with parity.emulate_missing_kernels():
        for got, wanted in zip(run(*ours), expected, strict=True):
            assert (f"torch.{got.dtype}".lower(), got.shape) == (str(wanted.dtype), wanted.shape)
            np.testing.assert_allclose(got.float().asnumpy(), wanted.detach().float(), **close)
        if any(result.requires_grad for result in expected):
            found = ms.grad(lambda *t: weighted(run(*t), ms.Tensor), (0, 1))(*ours)
            loss = weighted(expected, torch.tensor)
            true = torch.autograd.grad(loss, theirs, materialize_grads=True)
            for got, wanted in zip(found, true, strict=True):
                np.testing.assert_allclose(got.asnumpy(), wanted, **close)
    for tensor, array in zip(ours, arrays(), strict=True):
        assert np.array_equal(tensor.asnumpy(), array)


def ones(*shape):
    return ms.Tensor(np.ones(shape, np.float32))


def test_only_what_the_device_lacks_is_emulated_and_listed():
    with parity.emulate_missing_kernels() as emulated:
        gelu(mint.matmul(ones(2, 2), ones(2, 2)) + 1)
        with ledger.noted() as later:
            mint.nn.LayerNorm(2)(ones(2, 2))
    assert later == {"LayerNormExt"} and emulated == {"GeluExt", "LayerNormExt"}


def test_mindspores_own_defaults_and_meanings_stay():
    x = ms.Tensor(arrays()[0])
    plain = [nn.GELU()(x), x.var(), ops.std(x)]
    with parity.emulate_missing_kernels():
        for before, now in zip(plain, [nn.GELU()(x), x.var(), ops.std(x)], strict=True):
            assert np.array_equal(before.asnumpy(), now.asnumpy())
        small = x * 1e-3
        normed, factor = ops.rms_norm(small, ones(4) * 2)
    expected = 1 / np.sqrt(np.square(small.asnumpy()).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(factor.asnumpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(normed.asnumpy(), 2 * small.asnumpy() * expected, rtol=1e-6)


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
    ours, theirs = make(arrays()[0][0]), torch.tensor(arrays()[0][0])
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
    x = arrays()[0]
    theirs = torch.nn.BatchNorm1d(3)
    theirs(torch.tensor(x))
    with parity.emulate_missing_kernels():
        ours = mint.nn.BatchNorm1d(3).set_train()
        ms.grad(lambda x: ours(x).sum())(ms.Tensor(x))
    np.testing.assert_allclose(ours.running_var.asnumpy(), theirs.running_var, rtol=1e-6)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_mints_optimizers_step_as_torchs(name):
    start, gradient = arrays()[0]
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


@pytest.mark.nightly
def test_mindspores_documented_examples_give_their_results():
    outcomes = {name: documented.run(name, examples) for name, examples in documented.documented()}
    emulating = {name: outcome for name, outcome in outcomes.items() if outcome[0]}
    random = {"InplaceNormal", "MultinomialExt", "Embedding"}
    wrong = {name for name, (used, fault) in emulating.items() if fault and not used & random}
    # These print two results in one place, call no valid overload, and leave mint.
    assert wrong == {"Tensor.repeat_interleave", "Tensor.count_nonzero", "mint.linalg.vector_norm"}
    assert len(emulating) > 190

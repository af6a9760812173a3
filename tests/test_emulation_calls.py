"""Emulated operators against torch's public functions and MindSpore's own examples."""

from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint

import parity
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
m.div(x * 9, 2, rounding_mode="floor")
m.div(x * 9, 2, rounding_mode="trunc")
tuple(part.transpose(1, 2) for part in m.split(x, [1, 2], 1))
tuple(part.reshape(-1) for part in m.split(x, 3, -1))
m.unbind(x, 1)
m.select(x, 1, -1)
(ids[:0] > 0).sum()
(ids[:0] > 0).any()
(ids[:0] > 0).all()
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


@pytest.mark.nightly
def test_mindspores_documented_examples_give_their_results():
    outcomes = {name: documented.run(name, examples) for name, examples in documented.documented()}
    emulating = {name: outcome for name, outcome in outcomes.items() if outcome[0]}
    random = {"InplaceNormal", "MultinomialExt", "Embedding"}
    wrong = {name for name, (used, fault) in emulating.items() if fault and not used & random}
    # These print two results in one place, call no valid overload, and leave mint.
    assert wrong == {"Tensor.repeat_interleave", "Tensor.count_nonzero", "mint.linalg.vector_norm"}
    assert len(emulating) > 190

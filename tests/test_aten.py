"""The NumPy operators give what torch's do, on the arguments that torch really passes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from parity import aten
from parity.diagnosis.tracing import steps_of
from parity.frameworks.torch_side import TorchAdapter
from parity.recordings.transcribing import plain_argument

IDS = torch.tensor([[2, 0, 1], [1, 1, -100]])
UNARY = (
    "abs exp exp2 expm1 square sin cos tan tanh floor ceil trunc round sign neg reciprocal erf "
    "erfc sigmoid isnan isinf isfinite tril triu"
)
LAYERS = (
    "ReLU ReLU6 SiLU Mish SELU CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU Softplus "
    "LogSigmoid Softsign Tanhshrink Hardshrink Softshrink GLU PReLU Dropout Dropout2d"
)


def written(x):
    y = x.new_zeros(x.shape)
    y[..., ::2] = x[..., 1::2]
    y[:, 1] += 2
    y[x > 1] = 0.5
    return y.mul_(3)


def turned(x):
    angles = torch.outer(torch.arange(7.0), torch.arange(1, 8, 2) / 7)
    pairs = torch.view_as_complex(x.reshape(2, 4, 7, 4, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


CASES = {
    **{name: getattr(torch, name) for name in UNARY.split()},
    "logarithms": lambda x: sum(f(x.abs()) for f in (torch.log, torch.log2, torch.log1p)),
    "roots": lambda x: x.abs().sqrt() + x.abs().rsqrt() + x.abs() ** 0.3 + 2**x,
    "arithmetic": lambda x: (1 - x).add(x, alpha=2).sub(x, alpha=3) / (x // 0.7 + 99) % 0.3,
    "rounded division": lambda x: x.div(0.3, rounding_mode="trunc") + x.fmod(0.4),
    "comparisons": lambda x: ((x > 0) & (x <= 1) | ~(x != 2) | (x < -1) | (x >= 3)).float(),
    "choices": lambda x: torch.where(x > 0, x, 3.0).masked_fill(x > 2, -1).clamp(0.1, 2.5),
    "extremes": lambda x: torch.max(x, -x) + x.max(-1, keepdim=True)[0] + x.min() + x.amax(1, True),
    "places": lambda x: x.argmax(-1) + x.min(-1)[1] + x.topk(3)[1].sum(-1) + x.sort()[1][..., 0],
    "sums": lambda x: x.mean((0, 2), keepdim=True) + x.sum() + x.cumsum(1) + x.logsumexp(1, True),
    "variances": lambda x: x.var(-1, unbiased=False) + x.std(-1) + torch.var_mean(x, -1)[1],
    "norms": lambda x: F.normalize(x, dim=1) + x.norm(1, -1, keepdim=True),
    "softmaxes": lambda x: x.softmax(1) + x.log_softmax(-1),
    "tanh GELU": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.2, -3) + F.softplus(x, 2, 1),
    "moves": lambda x: x.permute(3, 1, 0, 2).transpose(0, -1).movedim(1, 3).mT.flatten(1, 2),
    "axes": lambda x: x[:1].squeeze(0).unsqueeze(-2).unflatten(-1, (2, -1)).squeeze().view(4, -1).T,
    "copies": lambda x: x[:1].expand(3, -1, -1, -1).repeat(1, 2, 1, 1).repeat_interleave(2, 1),
    "cuts": lambda x: torch.cat([*x.chunk(3, 2)[::-1], *x.split([2, 5], 2), x.split(3, 2)[2]], 2),
    "picks": lambda x: torch.stack([x.unbind(1)[2], x[:, -1], x.narrow(1, -2, 1)[:, 0]], -1),
    "turns": lambda x: x.flip(1, 2).roll((1, -2), (2, 3))[..., 1:-1:2],
    "indices": lambda x: x[:, IDS[0]].index_select(2, IDS[0]).gather(3, IDS[None, None, :, :2]),
    "added rows": lambda x: x.index_add(1, IDS[0] // 2, x[:, 1:], alpha=2),
    "nearest": lambda x: (
        F.interpolate(x, (10, 13)) + F.interpolate(x, (10, 13), mode="nearest-exact")
    ),
    "bilinear": lambda x: F.interpolate(x, scale_factor=(1.5, 0.7), mode="bilinear"),
    "linear corners": lambda x: F.interpolate(x[0], 11, mode="linear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, (12, 5), mode="bicubic"),
    "embedding": lambda x: F.embedding(IDS[0], x[0, 0]),
    "pads": lambda x: F.pad(F.pad(x, (1, -2, 0, 3), value=2), (2, 1, 1, 0), "reflect"),
    "edge pads": lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "replicate"), (2, 1, 1, 0), "circular"),
    "written": written,
    "complex": turned,
    "products": lambda x: torch.einsum("bhqd,bhkd->bqk", x, x) @ x[:, 0],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "1-D convolution": lambda x: F.conv1d(x[0], x[1, :3, :, :3], stride=2, padding=1),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "plain pools": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "unpadded average": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "cross-entropy": lambda x: F.cross_entropy(x[:, :, 0, :3], IDS, label_smoothing=0.1),
    "weighted loss": lambda x: F.nll_loss(x[:, :, 0, :3], IDS, x[0, :, 0, 0].abs()),
    "squared error": lambda x: F.mse_loss(x, x.flip(0), reduction="sum"),
}
MODULES = {
    **{name: getattr(nn, name) for name in LAYERS.split()},
    "linear": lambda: nn.Linear(8, 5),
    "layer norm": lambda: nn.LayerNorm((7, 8), 1e-2),
    "RMS norm": lambda: nn.RMSNorm(8),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "batch statistics": lambda: nn.BatchNorm2d(4, track_running_stats=False),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "convolution": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
    "same convolution": lambda: nn.Conv2d(4, 3, (2, 4), padding="same", bias=False),
}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*CASES, *MODULES])
def test_each_step_gives_torch_s_numbers(name):
    module = Applying(MODULES[name]() if name in MODULES else CASES[name])
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    adapter = TorchAdapter(module)
    given = np.random.default_rng(0).normal(0, 2, (2, 4, 7, 8)).astype(np.float32)

    def plain(argument):
        return plain_argument(argument, lambda step: step.value)

    steps = [step for step in steps_of(adapter, adapter.root, given).upstream() if step.run]
    assert steps or "Dropout" in name
    for step in steps:
        assert aten.supports(step.name, step.arguments), step.arguments
        arguments = {key: plain(argument) for key, argument in step.arguments.items()}
        found = aten.compute(step.name, arguments, step.part)
        assert found.shape == step.shape, step
        np.testing.assert_allclose(found.astype(step.value.dtype), step.value, 1e-5, 2e-5)


def test_an_unknown_operator_or_argument_is_not_guessed_at():
    x = np.ones(3, np.float32)
    for name, arguments in (("from_file", {}), ("relu", {"self": x, "inverse": True})):
        with pytest.raises(NotImplementedError, match=name):
            aten.compute(name, arguments)

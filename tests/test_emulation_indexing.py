"""Indexing under emulation, against torch, whose meaning Ascend's has."""

import mindspore as ms
import numpy as np
import pytest
import torch

import parity

INDICES = [
    "1, none",
    ":, none",
    "grid, :",
    "grid, 1:",
    "grid",
    "1, :, rows",
    "rows, :, rows",
    "rows[:, None], rows",
    "None, rows",
    "empty",
    "[0, 2], [1, 3]",
    ":, [True, False, True, True]",
    ":, one:, rows",
    ":, -1:0",
    ":, :-9, 1:3",
]


def arrays():
    rng = np.random.default_rng(0)
    return {
        "x": rng.standard_normal((3, 4, 5), np.float32),
        "none": np.zeros(4, bool),
        "grid": rng.random((3, 4)) > 0.5,
        "rows": np.array([2, 0]),
        "empty": np.zeros(0, np.int64),
        "one": np.array(1),
    }


def run(code, tensor, **given):
    names = {name: tensor(array) for name, array in arrays().items()} | given
    exec(code, names)
    return names["y"]


def check(code):
    with parity.emulate_missing_kernels():
        found = run(code, ms.Tensor).asnumpy()
    np.testing.assert_array_equal(found, run(code, torch.tensor).numpy(), strict=True)


@pytest.mark.parametrize("form", ["y = x[{0}]", "x[{0}] = 3; y = x", "x[{0}] += 1.0; y = x"])
@pytest.mark.parametrize("index", INDICES)
def test_reading_and_writing(index, form):
    check(form.format(index))


@pytest.mark.parametrize(
    "code",
    [
        "y = x[1]; x[1, rows] = 2.0",
        "x.transpose(0, 1)[rows] = 3.0; y = x",
        "x[:, ::2][rows] = 3.0; y = x",
        "picked = x[rows]; picked[0] = 3.0; y = x",
        "x[1].copy_(x[0]); y = x",
    ],
)
def test_a_view_shares_a_write_and_a_selection_does_not(code):
    check(code)


@pytest.mark.parametrize(
    "code",
    [
        "y = x[grid, :]",
        "y = x * 2; y[grid, :] = x[grid, :] ** 2",
        "y = x * 2; y[0][rows] = x[1, 1]",
    ],
)
def test_gradients_pass(code):
    x = torch.tensor(arrays()["x"], requires_grad=True)
    (run(code, torch.tensor, x=x) ** 2).sum().backward()
    with parity.emulate_missing_kernels():
        differentiate = ms.grad(lambda x: (run(code, ms.Tensor, x=x) ** 2).sum())
        found = differentiate(ms.Tensor(arrays()["x"]))
    np.testing.assert_allclose(found.asnumpy(), x.grad, rtol=1e-5)


def test_only_what_the_device_gets_wrong_is_listed():
    with parity.emulate_missing_kernels() as emulated:
        run("y = x[rows][:, 1:]", ms.Tensor)
        assert not emulated
        run("y = x[grid, :]", ms.Tensor)
    assert emulated == {"Index"}

"""Ways to read a setting off what a layer does. Each works alike on either framework."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from parity.records import Array

Run = Callable[..., Array]


def gelu_form(run: Run) -> str:
    x = np.linspace(-3, 3, 61)
    forms = {
        "erf": x / 2 * (1 + np.array([math.erf(value / 2**0.5) for value in x])),
        "tanh": x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    }
    found = run(x)
    return next((name for name, y in forms.items() if np.abs(found - y).max() < 5e-5), "other")


def epsilon(run: Run) -> str:
    """A norm takes values of +-s to s / sqrt(s**2 + epsilon)."""
    size = 2.0**-11
    found = run(np.resize([size, -size], (1, 4, 1, 4))).flat[0]
    return f"{(size / found) ** 2 - size**2:.0e}"


def drop_rate(run: Run) -> str:
    """The survivors' scale gives the rate with no sampling error."""
    found = run(np.ones((64, 64)))
    return f"{1 - 1 / found.max():.0%}" if found.any() else "100%"


def slope(run: Run) -> str:
    return f"{-run(-np.ones((1, 1))).item():.3g}"


def size_from_8(run: Run) -> str:
    return "x".join(map(str, run(np.ones((1, 1, 8, 8))).shape[2:]))


def bias(run: Run) -> str:
    return "yes" if run(np.zeros((1, 1, 8, 8))).any() else "no"


def divisor(power: int) -> Callable[[Run], str]:
    """For a variance with ``power=1``, and for a standard deviation with 2."""

    def read(run: Run) -> str:
        lost = 4 - round(4 / run(np.array([1.0, -1, 1, -1])).item() ** power)
        return f"n - {lost}" if lost else "n"

    return read


def batch_share(run: Run) -> str:
    """``run`` gives the running mean, which starts at 0, after a batch."""
    return f"{run(np.ones((2, 1, 2, 2))).item():.3g}"


def padding_gradient(run: Run) -> str:
    """``run`` gives the table's gradient."""
    return f"{run(np.arange(3, dtype=np.int32))[0].max():.3g}"


def spread(run: Run) -> str:
    """``run`` gives thousands of fresh weights."""
    return f"{10 ** round(math.log10(run().std())):g}"


def ramp(run: Run) -> str:
    """What becomes of the values 0 and 1."""
    return " ".join(f"{value:.2g}" for value in run(np.array([[[0.0, 1]]])).flat)

"""Ways to put a fault in a port. Each gives a function of the port and an ``ExitStack``."""

from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import ops


def cells_at(port, paths):
    cells = dict(port.cells_and_names())
    return [cells[path] for path in ([paths] if isinstance(paths, str) else paths)]


def setting(paths, **values):
    """Change attributes of cells. A function makes the value from the cell."""

    def seed(port, undo):
        for cell in cells_at(port, paths):
            for name, value in values.items():
                assert hasattr(cell, name), f"{type(cell).__name__} has no {name}"
                setattr(cell, name, value(cell) if callable(value) else value)

    return seed


def patching(owner, name, value):
    """Replace something in a module or a class, for every cell that uses it."""
    return lambda port, undo: undo.enter_context(mock.patch.object(owner, name, value))


def rewriting(paths, **methods):
    """Give cells other methods. ``self.sound`` is the ``construct`` that they had."""

    def seed(port, undo):
        cells = cells_at(port, paths)
        kind = type(cells[0])
        assert all(hasattr(kind, name) for name in methods), f"{kind.__name__} lacks a method"
        faulty = type(kind.__name__, (kind,), {"sound": kind.construct, **methods})
        for cell in cells:
            cell.__class__ = faulty

    return seed


def storing(names, make):
    """Change the values of parameters. ``make`` gets the array that each holds."""

    def seed(port, undo):
        parameters = dict(port.parameters_and_names())
        for name in [names] if isinstance(names, str) else names:
            _put(parameters[name], make(parameters[name].asnumpy().copy()))

    return seed


def exchanging(first, second, both_ways=True):
    """The first parameter gets the second's values, and the second the first's."""

    def seed(port, undo):
        parameters = dict(port.parameters_and_names())
        ours, theirs = (parameters[name].asnumpy().copy() for name in (first, second))
        _put(parameters[first], theirs)
        if both_ways:
            _put(parameters[second], ours)

    return seed


def together(*seeds):
    def seed(port, undo):
        for one in seeds:
            one(port, undo)

    return seed


def attending(paths, **steps):
    """Give bundled attentions an ``attend`` in which some steps are other than the right ones."""
    step = {
        "scaled": lambda self, scores: scores * self.scale,
        "masked": lambda scores, bias: scores + bias.astype(ms.float32),
        "weighed": lambda scores: ops.softmax(scores, -1),
        "merged": lambda context: context.transpose(0, 2, 1, 3),
    }
    assert steps.keys() <= step.keys()
    step |= steps

    def attend(self, query, key, value, bias):
        scores = ops.matmul(query, self.for_each_head(key).swapaxes(-1, -2))
        scores = step["scaled"](self, scores).astype(ms.float32)
        if bias is not None:
            scores = step["masked"](scores, bias)
        weights = self.dropout(step["weighed"](scores).astype(value.dtype))
        context = ops.matmul(weights, self.for_each_head(value))
        batch, _, length, _ = context.shape
        return self.output(step["merged"](context).reshape(batch, length, -1))

    return rewriting(paths, attend=attend)


def initial(values):
    """Random values, as a cell has before it is loaded."""
    return np.random.default_rng(7).normal(0, 0.02, values.shape)


def _put(parameter, values):
    assert tuple(parameter.shape) == values.shape
    parameter.set_data(ms.Tensor(np.ascontiguousarray(values, np.float32)))

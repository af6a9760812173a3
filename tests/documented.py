"""Run the examples in MindSpore's docstrings, whose printed results come from an Ascend card."""

import contextlib
import doctest
import io
import re

import mindspore as ms
import numpy as np
from mindspore import mint, ops

import parity

_NUMBER = re.compile(r"(?<![A-Za-z_\d])(?:-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf|nan)|True|False)")
_ELSEWHERE = re.compile(r"set_device|set_context|distributed|communication|GRAPH_MODE|jit|'Ascend'")


def documented():
    """Each name of mint's interface and each Tensor method, with its examples."""
    spaces = {
        "mint": mint,
        "mint.nn": mint.nn,
        "mint.nn.functional": mint.nn.functional,
        "mint.linalg": mint.linalg,
        "mint.special": mint.special,
        "mint.optim": mint.optim,
        "Tensor": ms.Tensor,
    }
    for prefix, space in spaces.items():
        for name in sorted(getattr(space, "__all__", None) or dir(space)):
            text = getattr(getattr(space, name, None), "__doc__", None)
            if not name.startswith("_") and isinstance(text, str) and ">>>" in text:
                with contextlib.suppress(ValueError):  # unevenly indented
                    examples = doctest.DocTestParser().get_examples(text)
                    if not any(_ELSEWHERE.search(example.source) for example in examples):
                        yield f"{prefix}.{name}", examples


def numbers(text):
    return np.array([{"True": 1, "False": 0}.get(n, n) for n in _NUMBER.findall(text)], float)


def run(name, examples):
    """The emulated operators, and what went wrong, if anything."""
    # Many examples call the function by the name that it has inside MindSpore.
    inner = re.compile(
        rf"(mindspore\.|ms\.)?(?<!mint\.)\b(ops|nn)(\.\w+)*\.{name.split('.')[-1]}(_ext|Ext)?\("
    )
    spelt = "\\g<0>" if name.startswith("Tensor") else f"{name}("
    scope = {"np": np, "mindspore": ms, "ms": ms, "mint": mint, "ops": ops, "Tensor": ms.Tensor}
    with parity.emulate_missing_kernels() as emulated:
        for example in examples:
            printed = io.StringIO()
            try:
                with contextlib.redirect_stdout(printed):
                    exec(compile(inner.sub(spelt, example.source), "example", "single"), scope)
            except Exception as error:
                return emulated, f"raised {parity.errors.summarise(error)}"
            ours, theirs = numbers(printed.getvalue()), numbers(example.want)
            if theirs.size and not (
                ours.shape == theirs.shape and np.allclose(ours, theirs, 2e-3, 2e-3, equal_nan=True)
            ):
                return emulated, f"printed {printed.getvalue()!r}, not {example.want!r}"
    return emulated, None

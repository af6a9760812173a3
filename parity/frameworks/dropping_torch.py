"""Run the reference in training mode, with each dropout heard and none carried out."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from parity.frameworks.intercepting_torch import FunctionCall, Intercepting
from parity.frameworks.torch_side import to_numpy
from parity.training.drops import Hear, Manner

_DROPOUT = re.compile(r"(native_|feature_)?(alpha_)?dropout([123]d)?")
_UNIFORM = ("bernoulli", "rand", "rand_like", "uniform")
_NOISE = re.compile(r"rand(n|int|perm).*|normal|exponential|multinomial|gumbel_softmax|rrelu")
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")


def dropping_nothing(hear: Hear) -> AbstractContextManager[Any]:
    return Intercepting(partial(_handle, hear))


def _handle(hear: Hear, call: FunctionCall) -> Any:
    if _DROPOUT.fullmatch(call.name):
        return _dropout(hear, call)
    if call.name == "scaled_dot_product_attention" and (rate := call.argument(4, "dropout_p")):
        return call.make_with(4, "dropout_p", 0.0) * hear("attention", rate, None)
    if call.name in _RECURRENT:
        return _recurrent(hear, call)
    result = call.make()
    if call.name in ("rand", "uniform") and result.shape in ((), (1,)):  # whether to skip a layer
        return result.fill_(0.5)
    if call.name in _UNIFORM or _NOISE.fullmatch(call.name):
        hear("drawn" if call.name in _UNIFORM else "noise", None, None)
    return result


def _dropout(hear: Hear, call: FunctionCall) -> Any:
    given, rate = call.argument(0, "input"), call.argument(1, "p")
    if not rate or not call.argument(2, "training", "train", default=True):
        return call.make()
    is_whole = re.search(r"feature|\dd", call.name) and given.shape[2:].numel() > 1
    manner: Manner = "alpha" if "alpha" in call.name else "channels" if is_whole else "elements"
    factor = hear(manner, rate, to_numpy(given))
    in_place = call.function.__name__.endswith("_") or call.argument(3, "inplace")
    result = given.mul_(factor) if in_place else given * factor
    return (result, torch.ones_like(given).bool()) if "native" in call.name else result


def _recurrent(hear: Hear, call: FunctionCall) -> Any:
    """The number of layers, the rate and the mode stand side by side, wherever that is."""
    for position, rate in enumerate(call.args):
        if isinstance(rate, float) and rate and call.args[position + 1]:
            for _ in range(call.args[position - 1] - 1):
                hear("recurrent", rate, None)
            return call.make_with(position, "dropout", 0.0)
    return call.make()

"""Train the port, with an optimizer of any of MindSpore's families."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from mindspore.experimental import optim

from parity.errors import UsageError, summarise
from parity.frameworks import compiling
from parity.frameworks.adapter import Arguments, invoke
from parity.frameworks.attributes import Snapshot
from parity.frameworks.dropping_mindspore import dropping_nothing
from parity.frameworks.kernels import overwrite
from parity.frameworks.mindspore_side import MindSporeAdapter, to_numpy
from parity.frameworks.trainer import DEFAULT_RATE, Trainer, Undo, Updater
from parity.records import Array
from parity.training.declaration import Recipe
from parity.training.drops import Hear

_EXECUTOR = ms.common.api._pynative_executor
_RUNS = count()
_LARGE = 1 << 22
_LONG = 15
"""The steps from which compiling AdamW saves time."""
_HOMES = {"experimental.optim": optim, "mint.optim": mint.optim, "nn": nn}
_SETTINGS = {
    **{name: name for name in ("beta1", "beta2", "eps", "momentum", "dampening", "nesterov")},
    **{name: name for name in ("centered", "rho", "loss_scale")},
    "epsilon": "eps",
    "use_nesterov": "nesterov",
    "use_amsgrad": "amsgrad",
    "decay": "alpha",
}
"""The attributes of the optimizers in ``nn``, with torch's names for them."""
_KEYWORDS = {**_SETTINGS, "accum": "initial_accumulator_value"}
"""The same for their parameters."""


class AdamW(optim.AdamW):
    """The same, uncompiled: its graph takes long to build, and holds ten copies of all weights."""

    def construct(self, gradients: Any) -> Any:
        with compiling.uncompiled():
            return super().construct(gradients)


class MindSporeUpdater(Updater):
    def __init__(self, recipe: Recipe, is_flag_on: bool = False) -> None:
        self.is_flag_on = is_flag_on
        """An exception inside ``grad`` has left the gradient flag on. Updates run with it so."""
        if not isinstance(recipe.optimizer, nn.Optimizer | optim.Optimizer):
            raise UsageError(
                f"The port's optimizer is a {type(recipe.optimizer).__name__}. Give one that "
                "derives from nn.Optimizer or experimental.optim.Optimizer."
            )
        self._is_grouped = isinstance(recipe.optimizer, optim.Optimizer)
        super().__init__(recipe)

    @property
    def name(self) -> str:
        kind = optim.AdamW if type(self.optimizer) is AdamW else type(self.optimizer)
        homes = (name for name, home in _HOMES.items() if getattr(home, kind.__name__, 0) is kind)
        return ".".join([*homes, kind.__name__][-2:])

    @property
    def length(self) -> int | None:
        cells = (cell for _, cell in self.optimizer.cells_and_names())
        tables = [c.learning_rate for c in cells if type(c).__name__ == "_IteratorLearningRate"]
        return min((int(table.size) for table in tables), default=None)

    def keyword(self, setting: str) -> str | None:
        """The parameter of its class for what torch calls ``setting``, if it has one."""
        taken: set[str] = set()
        for kind in type(self.optimizer).__mro__:
            if "__init__" in vars(kind):
                own = inspect.signature(vars(kind)["__init__"]).parameters
                taken |= own.keys()
                if all(each.kind != each.VAR_KEYWORD for each in own.values()):
                    break
                if kind.__module__.startswith("mindspore."):  # a decorator hides the signature
                    taken |= getattr(self.optimizer, "init_args", {}).keys()
                    break
        names = [setting, *(name for name, theirs in _KEYWORDS.items() if theirs == setting)]
        names += ["betas"] * (setting in ("beta1", "beta2"))
        return next((name for name in names if name in taken), None)

    def heeds(self, switch: str) -> bool:
        """Whether this keyword changes anything. A kernel behind one in ``nn`` may ignore it."""
        kind, ends = type(self.optimizer), []
        if not kind.__module__.startswith("mindspore.nn."):
            return True
        given = {"learning_rate": 0.1} | ({"momentum": 0.9} if self.keyword("momentum") else {})
        for is_on in (False, True):
            weight = ms.Parameter(ops.ones(1), name="weight")
            try:
                optimizer = kind([weight], **given, **{switch: is_on})
                for size in (1.0, 0.0, 0.0):
                    optimizer((ms.Tensor([size]),))
            except RuntimeError:  # it has no kernel
                return False
            ends.append(_number(weight))
        return ends[0] != ends[1]

    def spares(self, name: str) -> bool:
        """Whether its ``weight_decay=`` passes over a parameter of this name."""
        return not self._is_grouped and ("gamma" in name or "beta" in name)

    def _groups(self) -> list[tuple[list[Any], dict[str, float]]]:
        optimizer = self.optimizer
        if self._is_grouped:
            return [(group["params"], self.settings_in(group)) for group in optimizer.param_groups]
        given = {
            name: getattr(optimizer, held, None)
            for held, name in _SETTINGS.items()
            if hasattr(optimizer, held)
        }
        common = {name: _number(value) for name, value in given.items() if _is_number(value)}
        for kind, sums in ((nn.Adagrad, "accum"), (nn.RMSProp, "ms")):
            if isinstance(optimizer, kind) and not _number(optimizer.global_step):
                common["initial_accumulator_value"] = _number(getattr(optimizer, sums)[0])
        decays = optimizer.get_weight_decay()
        decays = decays if isinstance(decays, tuple) else [decays] * len(optimizer.parameters)
        return [
            ([tensor], {**common, "weight_decay": _number(decay) * flag / optimizer.loss_scale})
            for tensor, decay, flag in zip(
                optimizer.parameters, decays, optimizer.decay_flags, strict=True
            )
        ]

    def rates(self) -> list[float]:
        optimizer = self.optimizer
        if self._is_grouped:
            return [_number(group["lr"]) for group in optimizer.param_groups]
        held = optimizer.learning_rate
        held = list(held) if optimizer.is_group_lr else [held] * len(self.groups)
        known = {
            key: _number(rate(optimizer.global_step) if isinstance(rate, nn.Cell) else rate)
            for key, rate in {id(rate): rate for rate in held}.items()
        }
        return [known[id(rate)] for rate in held]

    def clip(self, gradients: Sequence[Any]) -> Sequence[Any]:
        clip = self.recipe.clip
        if clip is None:
            return gradients
        if not callable(clip):
            return tuple(ops.clip_by_global_norm(tuple(gradients), float(clip)))
        clipped = clip(tuple(gradients))
        if not isinstance(clipped, tuple | list) or len(clipped) != len(gradients):
            raise TypeError(f"clip must return the {len(gradients)} gradients that it is given")
        return clipped

    def update(self, gradients: Sequence[Any]) -> None:
        _EXECUTOR.set_grad_flag(self.is_flag_on)
        try:
            self.optimizer(tuple(gradients))
        except RuntimeError as error:  # or the compiler's traceback is taken for the model's
            raise RuntimeError(summarise(error).partition(": ")[2]) from error
        finally:
            _EXECUTOR.set_grad_flag(False)
        if self.recipe.scheduler is not None:
            self.recipe.scheduler.step()

    def skip(self) -> None:
        if not self._is_grouped:
            ops.assign_add(self.optimizer.global_step, self.optimizer.global_step_increase_tensor)
        if self.recipe.scheduler is not None:
            self.recipe.scheduler.step()


class MindSporeTrainer(Trainer):
    optimizer_type = nn.Cell
    label_dtype = "int32"
    adapter: MindSporeAdapter

    def __init__(self, adapter: MindSporeAdapter) -> None:
        super().__init__(adapter)
        self.mode = adapter.mode
        self._call = _compiled(self.model) if self.mode == "graph" else self.model
        self._suffix = f"trained{next(_RUNS)}"
        self._is_flag_on = False

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """In graph mode the model's passes are compiled, and the loss runs in PyNative."""
        parts = list(self.adapter.parts.values())
        with ExitStack() as undo:
            self._is_flag_on = bool(_EXECUTOR.grad_flag())
            undo.callback(_EXECUTOR.set_grad_flag, self._is_flag_on)
            _EXECUTOR.clear_res()  # a backward graph cached for other shapes may be wrong
            undo.enter_context(compiling.in_mode("pynative"))
            undo.enter_context(compiling.graphs_forgotten(parts))
            undo.enter_context(_without_own_warnings())
            undo.enter_context(self.adapter.held(0))
            for part in parts:
                undo.callback(setattr, part, "_phase", part._phase)
            undo.callback(self._train, False, parts)
            self._undo.append(Snapshot(self.adapter))
            for part in parts:
                self._undo.append(partial(part._buffers.update, dict(part._buffers)))
            for tensor in self.adapter.entries.values():
                self._undo.append(self._saved(tensor))
                if isinstance(tensor, ms.Parameter):
                    undo.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
            undo.callback(self._undo.clear)
            undo.callback(self.reset)
            yield

    def _saved(self, tensor: Any) -> Undo:
        values = to_numpy(tensor)
        if not values.any():  # as all of a new optimizer's state is
            return partial(self.write, tensor, np.broadcast_to(values.dtype.type(0), values.shape))
        return partial(self.write, tensor, values.copy())

    def _train(self, training: bool, resting: Iterable[Any]) -> None:
        self.model.set_train(training)
        for part in resting:
            part.add_flags(training=False)
        for part in self.adapter.parts.values():  # so that no earlier graph is taken for this mode
            part._phase = f"{'train' if training else 'predict'}_{self._suffix}"

    def _default_optimizer(self, steps: int) -> Any:
        weights = list(self.trainable().values())
        is_large = sum(tensor.size for tensor in weights) > _LARGE
        return (AdamW if is_large or steps < _LONG else optim.AdamW)(weights, DEFAULT_RATE)

    def _updater(self, recipe: Recipe) -> Updater:
        return MindSporeUpdater(recipe, self._is_flag_on)

    def trainable(self) -> dict[str, Any]:
        return {name: p for name, p in self.model.parameters_and_names() if p.requires_grad}

    def forward(self, arguments: Arguments) -> Any:
        with self.adapter.uncompiled():
            return super().forward(arguments)

    def gradients(
        self, arguments: Arguments, loss: Callable[[Any], Any], weights: Sequence[Any], scale: float
    ) -> tuple[float, Sequence[Any]]:
        losses = []

        def scaled() -> Any:
            losses.append(loss(invoke(self._call, arguments)))
            return losses[0] if scale == 1 else losses[0] * scale

        def work() -> Any:
            try:
                return ms.grad(scaled, None, list(weights))()
            except BaseException:
                _EXECUTOR.clear_res()
                raise

        found = self.adapter.perform(work, what="its loss or backward pass")
        return _number(losses[0]), found if isinstance(found, tuple) else (found,)

    def dropping_nothing(self, hear: Hear) -> AbstractContextManager[Any]:
        return dropping_nothing(hear)

    def call_site(self) -> tuple[str, int] | None:
        return self.adapter.call_site()

    def pick(self, tensor: Any, places: Array) -> Any:
        return ops.gather(tensor.reshape(-1), ms.Tensor(places), 0).astype(ms.float32)

    def write(self, tensor: Any, array: Array) -> None:
        if not np.array_equal(to_numpy(tensor), array):
            values = ms.Tensor.from_numpy(np.array(array, order="C")).astype(tensor.dtype)
            if isinstance(tensor, ms.Parameter):
                ops.assign(tensor, values)
            else:
                overwrite(tensor, values)


def adds_in_place() -> bool:
    weight = ms.Parameter(ops.zeros(1), name="weight")
    weight.add_(ops.ones(1))
    return bool(_number(weight))


def candidates(
    kinds: Iterable[str], arguments: Mapping[str, Any], start: Array, gradients: Array
) -> Iterator[tuple[str, Array]]:
    """Each optimizer of these names that runs here, with the weights after each of its steps."""
    for kind in kinds:
        for home in ("experimental.optim", "mint.optim"):
            if (build := getattr(_HOMES[home], kind, None)) is None:
                continue
            taken = inspect.signature(build.__init__).parameters
            given = {k: v for k, v in arguments.items() if k in taken and v != taken[k].default}
            given = {k: float(v) if type(v) is int else v for k, v in given.items()}
            weight, path = ms.Parameter(ms.Tensor(start), name="weight"), []
            try:
                optimizer = build([weight], **given)
                for gradient in gradients:
                    optimizer((ms.Tensor(gradient),))
                    path.append(weight.asnumpy().copy())
            except (RuntimeError, TypeError, ValueError):  # it has no kernel, or not this setting
                continue
            spelt = ", ".join(["params", *(f"{name}={value!r}" for name, value in given.items())])
            yield f"mindspore.{home}.{kind}({spelt})", np.array(path)


def _compiled(cell: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return cell(*args, **kwargs)

    return ms.jit(call)


@contextmanager
def _without_own_warnings() -> Iterator[None]:
    """MindSpore warns of its own optimizers' code, for each parameter or with all gradients."""

    def is_news(record: logging.LogRecord) -> bool:
        return not re.search("is deprecated from version|^Constant value", record.getMessage())

    logger = ms.log._get_logger()
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, ms.Tensor) and value.size == 1)


def _number(value: Any) -> float:
    return float(to_numpy(value).flat[0] if isinstance(value, ms.Tensor) else value)

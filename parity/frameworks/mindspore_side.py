"""The MindSpore adapter."""

from __future__ import annotations

import inspect
import logging
import os
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial, partialmethod
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.nn.utils import no_init_parameters

from parity import trees
from parity.errors import CheckpointError, DeviceError, ModelError, summarise
from parity.frameworks import compiling
from parity.frameworks.adapter import Adapter, Observer
from parity.frameworks.devices import Device
from parity.frameworks.kernels import overwrite
from parity.records import Array, Entry, Node, Weight

VERSION = str(ms.__version__)

_PLUMBING = (compiling.SOURCE, f"{Path(__file__).parents[1]}{os.sep}", inspect.getfile(ExitStack))
_EXECUTOR = ms.common.api._pynative_executor
_NO_VALUES = re.compile(r"is uninitialized|has no device|device_address\] is null")
_CASTS = {"to", "astype", "type", "float", "half", "bfloat16", "double"}
_CASTS |= {"bool", "byte", "short", "int", "long"}
_SLICE_FAULT = (
    "MindSpore's StridedSliceGrad failed in the port's backward pass. On the CPU it does so for an "
    "empty slice, and for one with a start and a step on any axis but the last, as in x[:, 1::2]. "
    "The port may be right. Take those rows with ops.gather, or reshape and then index."
)
_TARGETS = {"cpu": "CPU", "gpu": "GPU", "ascend": "Ascend"}
_NEEDS = {
    "gpu": "an NVIDIA card, its driver, and CUDA 11.1 or 11.6 with cuDNN 8",
    "ascend": "an Ascend card, its driver, and the CANN toolkit with its set_env.sh sourced",
}


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, nn.Cell)


def dtype_named(name: str) -> Any:
    return getattr(ms, name)


def to_numpy(tensor: Any) -> Array:
    if tensor.dtype == ms.bfloat16:
        tensor = tensor.float()
    array: Array = tensor.asnumpy()
    return array.astype(np.float32) if array.dtype == np.float16 else array


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).lower()


def current_device() -> str:
    kind = str(ms.get_context("device_target")).lower()
    return kind if kind == "cpu" else f"{kind}:{ms.get_context('device_id')}"


def require_device(device: Device) -> None:
    """Raise unless this machine has the device."""
    if device.kind == "cpu":
        return
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # MindSpore would warn of what the error below says
    try:
        count = getattr(ms.device_context, device.kind).device_count()
    except RuntimeError:
        count = 0
    finally:
        logging.disable(silenced)
    if (device.index or 0) >= count:
        raise DeviceError(
            f"The port cannot run on {device}: MindSpore {VERSION} finds {count} such devices. "
            f"That takes {_NEEDS[device.kind]}. Otherwise choose the device cpu."
        )


def use_device(device: Device, deterministic: bool = True) -> None:
    """Select the device for this process, with exact and repeatable float32 arithmetic."""
    require_device(device)
    target = _TARGETS[device.kind]
    try:
        if device.kind != "cpu" or ms.get_context("device_target") != target:
            ms.set_device(target, *([] if device.index is None else [device.index]))
        if device.kind == "cpu":
            # Asynchronous dispatch is many times slower here. After the first operator has run,
            # this call does nothing.
            ms.runtime.launch_blocking()
        elif device.kind == "ascend":
            ms.device_context.ascend.op_precision.matmul_allow_hf32(False)
            ms.device_context.ascend.op_precision.conv_allow_hf32(False)
        elif device.kind == "gpu":
            ms.device_context.gpu.op_precision.matmul_allow_tf32(False)
            ms.device_context.gpu.op_precision.conv_allow_tf32(False)
    except RuntimeError as error:
        raise DeviceError(
            f"MindSpore cannot be set up for {device}: {summarise(error)} Its device and precision "
            "are chosen once in a process, so select them before anything else uses MindSpore."
        ) from error
    with suppress(RuntimeError):  # it can be set only once, and an earlier choice stands
        ms.set_deterministic(deterministic)


@contextmanager
def fresh_state(mode: str | None = None) -> Iterator[None]:
    """Keep the mode, cached backward graphs and a stuck gradient flag from outliving a test."""
    try:
        with compiling.in_mode(mode):
            yield
    finally:
        _EXECUTOR.clear_res()


def forget_operators() -> None:
    """An operator that has seen a parameter keeps that dtype for it, even after ``Cell.to``."""
    _EXECUTOR.sync()
    _EXECUTOR.clear_res()


@contextmanager
def uninitialised() -> Iterator[None]:
    """Build cells without drawing the random weights that loading would replace.

    A parameter gets its values once its ``data`` is asked for, or what is written there is lost.
    So it does before a cast, which would end the process.
    """

    def prepared(parameter: Any, read: Callable[[], Any]) -> Any:
        parameter.init_data()
        return read()

    def cast(method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        for tensor in (*given, *named.values()):
            if isinstance(tensor, ms.Tensor) and tensor.has_init:
                tensor.init_data()
        return method(*given, **named)

    casts: dict[str, Any] = {
        name: partialmethod(partial(cast, getattr(ms.Tensor, name))) for name in _CASTS
    }
    with (
        no_init_parameters(),
        patch.object(ms.Parameter, "data", data_through(prepared)),
        patch.multiple(ms.Tensor, **casts),
    ):
        yield


def built_lazily(build: Callable[[], Any]) -> Any:
    """A cell that is `uninitialised`, unless its constructor works on its weights."""
    try:
        with uninitialised():
            return build()
    except RuntimeError as error:
        if not _NO_VALUES.search(str(error)):  # a full-size model must not be drawn in vain
            raise
    with patch.object(ms.Parameter, "init_param", True, create=True):
        return build()


def _initialise_rest(cell: Any) -> None:
    """``init_parameters_data`` trips over a parameter that has been set to None."""
    if any(parameter.has_init for parameter in cell.get_parameters()):
        cell.init_parameters_data()


def data_through(give: Callable[[Any, Callable[[], Any]], Any]) -> property:
    """A stand-in for ``Parameter.data``. ``give`` gets the parameter, and the way to read it."""
    data = inspect.getattr_static(ms.Parameter, "data")
    return property(lambda held: give(held, partial(data.__get__, held)), data.__set__)


def load_state(cell: Any, state: Mapping[str, Array]) -> None:
    """Copy arrays into the cell's parameters. Nothing is loaded unless everything fits."""
    parameters = dict(cell.parameters_and_names())
    aliases = cell.state_dict()
    unknown = [name for name in state if name not in aliases]
    surplus = [
        f"{name} is not a parameter of the port"
        for name in unknown
        if state[name].dtype.kind == "f"  # torch's integer buffers are counters and positions
    ]
    given = {id(aliases[name]) for name in state if name in aliases}
    unfilled = [
        f"{name} gets no value"
        for name, parameter in parameters.items()
        if parameter.requires_grad and id(parameter) not in given
    ]
    misshapen = [
        f"{name} has shape {tuple(aliases[name].shape)} and its value has {array.shape}"
        for name, array in state.items()
        if name in aliases and tuple(aliases[name].shape) != array.shape
    ]
    if lines := [line for group in (surplus, unfilled, misshapen) for line in _first_few(group)]:
        raise CheckpointError(
            "\n  ".join(["The weights do not fit the port:", *lines])
            + "\nCorrect the declaration's weights function, which renames and reshapes the "
            "reference's weights."
        )
    for name in state.keys() - unknown:
        _store(aliases[name], state[name])
    _initialise_rest(cell)


def _end_mixed_precision(error: BaseException | None) -> None:
    """An exception inside a cell with ``to_float`` leaves every later operator in that dtype."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        is_call = frame.f_code.co_name == "_complex_call"
        if is_call and (kind := getattr(frame.f_locals.get("self"), "mixed_precision_type", None)):
            _EXECUTOR.set_mixed_precision_type(type(kind).NOTSET, False)


def _is_in(kind: type, file: str, line: int) -> bool:
    """Whether that line belongs to one of the class's methods."""
    methods = (
        inspect.unwrap(m)
        for base in kind.__mro__
        for m in vars(base).values()
        if inspect.isfunction(m)
    )
    codes = (method.__code__ for method in methods if method.__code__.co_filename == file)
    return any(line == number for code in codes for _, _, number in code.co_lines())


def _is_nest(tree: Any) -> bool:
    return type(tree) is tuple and all(isinstance(t, ms.Tensor) or _is_nest(t) for t in tree)


def _first_few(lines: list[str]) -> list[str]:
    return lines[:5] + [f"and {len(lines) - 5} more like these"] * (len(lines) > 5)


def _store(tensor: Any, array: Array) -> None:
    value = ms.Tensor.from_numpy(np.array(array, order="C")).astype(tensor.dtype)
    if isinstance(tensor, ms.Parameter):
        tensor.set_data(value)
    else:
        tensor.assign_value(value)


class _Lent:
    """NumPy asks for a method that MindSpore's tensors have under another name."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, *, stream: None = None) -> Any:
        return self._tensor.to_dlpack()


class MindSporeAdapter(Adapter):
    side = "port"
    package = "mindspore"
    method = "construct"
    tensor_type = ms.Tensor

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._rebound: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._calls_jit = False
        self._is_on_host = current_device() == "cpu"

    @property
    def device(self) -> str:
        return current_device()

    @property
    def mode(self) -> str:
        """``graph``, ``jit`` (PyNative with compiled functions) or ``pynative``.

        A compiled function that is no method of a cell counts once a watched pass has called it.
        """
        if compiling.in_graph_mode():
            return "graph"
        has_jit = self._calls_jit or any(map(compiling.compiled_methods, self._one_of_each_kind()))
        return "jit" if has_jit and not compiling.is_switched_off() else "pynative"

    def _one_of_each_kind(self) -> Iterable[Any]:
        parts = self.parts.values()
        return {id(p) if self.method in vars(p) else type(p): p for p in parts}.values()

    def to_numpy(self, tensor: Any) -> Array:
        return to_numpy(tensor)

    def glance(self, tensor: Any) -> Array:
        """``asnumpy`` copies a view, and the result of every ``Dense`` on a sequence is one."""
        is_plain = type(tensor) is ms.Tensor and tensor.dtype == ms.float32 and not tensor.has_init
        if not (is_plain and self._is_on_host and tensor.shape and all(tensor.shape)):
            return to_numpy(tensor)
        self.wait()
        return np.from_dlpack(_Lent(tensor))

    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        tensor = ms.Tensor.from_numpy(np.array(array, order="C"))
        if dtype is None or dtype == _name_of(array.dtype):
            return tensor
        return tensor.astype(getattr(ms, "bool_" if dtype == "bool" else dtype))

    def dtype_of(self, tensor: Any) -> str:
        return _name_of(tensor.dtype)

    def overwrite(self, weight: Weight, array: Array) -> None:
        _store(self.tensors[weight], array)

    def own_values(self, entry: Entry) -> Array:
        tensor = self.entries[entry]
        return to_numpy(tensor.init_data() if tensor.has_init else tensor)

    def checkpoint_name(self, entry: Entry) -> str:
        """What ``save_checkpoint`` and ``load_param_into_net`` call it."""
        tensor = self.entries[entry]
        return str(tensor.name) if isinstance(tensor, ms.Parameter) else entry.name

    def load(self, arrays: Iterable[tuple[Entry, Array]], foreign: Collection[range]) -> None:
        """Copy the arrays in, and initialise whatever else has no values yet.

        ``foreign`` holds the addresses that must not be written, though a parameter may lie there.
        """
        is_compiled = self.mode == "jit"
        for entry, array in arrays:
            tensor = self.entries[entry]
            # A function that jit has compiled keeps reading the memory that set_data replaces.
            if is_compiled and not tensor.has_init:
                address = tensor.data_ptr()
                if address and not any(address in memory for memory in foreign):
                    overwrite(tensor, self.from_numpy(array, entry.dtype))
                    continue
            _store(tensor, array)
        _initialise_rest(self.model)

    def unregistered(self) -> Iterator[tuple[Node, str]]:
        """The attributes that hold cells with weights in a container that is not MindSpore's."""
        known, inherited = set(map(id, self.parts.values())), self.framework_attributes()
        for node, part in self.parts.items():
            for name in (name for name in vars(part) if name not in inherited):
                cells = (cell for _, cell in trees.leaves(vars(part)[name], nn.Cell))
                if any(id(cell) not in known and cell.trainable_params() for cell in cells):
                    yield node, name

    def call_site(self) -> tuple[str, int] | None:
        """The line of the user's code that is calling a cell now."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename.startswith(_PLUMBING):
            if frame.f_globals.get("__name__") in ("parity.harness.cases", "parity.fuzzing.trials"):
                return None  # beyond it lies only pytest or the command line
            frame = frame.f_back
        return frame and (frame.f_code.co_filename, frame.f_lineno)

    def rebind(self, tensor: Any, value: Any) -> bool:
        """Make ``tensor`` show ``value`` to everyone who holds it, until the pass ends.

        Its memory is not written, so a parameter that it is a view of stays as it is.
        """
        if isinstance(tensor, ms.Parameter):
            return False
        key = id(tensor)
        if key not in self._rebound:
            forget = weakref.ref(tensor, lambda _: self._rebound.pop(key, None))
            self._rebound[key] = (forget, ops.stop_gradient(tensor))
        tensor.assign_value(value)
        return True

    def perform(
        self, work: Callable[[], Any], observer: Observer | None = None, what: str = ""
    ) -> Any:
        with ExitStack() as undo:
            undo.callback(self._restore_rebound)
            # Python cannot watch a compiled graph.
            undo.enter_context(self.uncompiled() if observer else compiling.traces_guarded())
            try:
                return super().perform(work, observer, what)
            except BaseException as error:
                _end_mixed_precision(error.__cause__ if isinstance(error, ModelError) else error)
                raise

    def _failure(self, node: Node, error: Exception, what: str) -> ModelError:
        """Python's traceback does not reach into a graph, but the compiler's does."""
        if "StridedSliceGrad" in str(error) and "out of bounds" in str(error):
            return ModelError(_SLICE_FAULT, self.side, node.path)
        if "The Traceback of Net Construct Code" not in str(error):
            return super()._failure(node, error, what)
        lines = compiling.compiled_lines(error)
        node = next((n for line in lines for n in node.walk() if _is_in(n.kind, *line)), node)
        place = f"layer {node.path!r}" if node.path else "its top-level construct()"
        source = "It came from {}:{}. ".format(*lines[0]) if lines else ""
        return ModelError(
            f"The port cannot be compiled in {place} ({node.kind.__name__}): {summarise(error)}\n"
            f"{source}Fix that code, or compare in PyNative.",
            self.side,
            node.path,
        )

    def variable(self, tree: Any) -> Any:
        return ms.mutable(tree) if compiling.in_graph_mode() and _is_nest(tree) else tree

    def uncompiled(self) -> AbstractContextManager[None]:
        return compiling.uncompiled(partial(setattr, self, "_calls_jit", True))

    def _restore_rebound(self) -> None:
        while self._rebound:
            reference, before = self._rebound.popitem()[1]
            if (tensor := reference()) is not None:
                tensor.assign_value(before)

    def wait(self) -> None:
        _EXECUTOR.sync()

    @staticmethod
    @cache
    def framework_attributes() -> frozenset[str]:
        return frozenset(vars(nn.Cell()))

    def _children(self, part: Any) -> Iterable[tuple[str, Any]]:
        return part._cells.items()  # type: ignore[no-any-return]

    def _state(self, part: Any) -> Iterable[tuple[str, Any, bool]]:
        for name, parameter in part.parameters_and_names(expand=False):
            yield name, parameter, bool(parameter.requires_grad)
        yield from ((name, tensor, False) for name, tensor in part._buffers.items())

    def _saved(self, part: Any) -> Iterable[tuple[str, Any]]:
        fleeting = part._non_persistent_buffers_set
        return [(name, tensor) for name, tensor, _ in self._state(part) if name not in fleeting]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        training = [(part, part._phase) for part in self.parts.values() if part.training]
        try:
            for part, _ in training:
                part.add_flags(training=False)
                part._phase = "predict"
            yield
        finally:
            for part, phase in training:
                part.add_flags(training=True)
                part._phase = phase

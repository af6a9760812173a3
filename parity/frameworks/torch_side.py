"""The torch adapter."""

from __future__ import annotations

import importlib.util
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import chain, product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from parity.chunks import CHUNK
from parity.errors import DeviceError, ModelError
from parity.frameworks.adapter import Adapter, Observer
from parity.frameworks.attributes import Snapshot
from parity.frameworks.devices import Device
from parity.frameworks.torch_float32 import exact_float32
from parity.frameworks.torch_fused import Attention, opened
from parity.records import Array, Entry, Node, Weight

VERSION = str(torch.__version__)
_CARDS = ("cuda", "npu")

OperatorListener = Callable[[str, list[Any], Any], None]
"""Takes an operator's name, its arguments and its result."""


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, torch.nn.Module)


def to_numpy(tensor: Any) -> Array:
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def find_device(device: Device) -> torch.device:
    """The torch device of that name, if this machine has it."""
    if device.kind == "cpu":
        return torch.device("cpu")
    backend = "cuda" if device.kind == "gpu" else "npu"
    if backend == "npu" and importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    count = getattr(torch, backend).device_count() if hasattr(torch, backend) else 0
    if (device.index or 0) >= count:
        needs = "a CUDA build of torch" if backend == "cuda" else "the torch_npu package"
        raise DeviceError(
            f"The reference cannot run on {device}: torch {VERSION} finds {count} such devices. "
            f"That takes the card, its driver and {needs}. Otherwise run the reference on cpu."
        )
    return torch.device(backend, device.index or 0)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch's spinning worker threads from slowing MindSpore on a shared CPU."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The generators of the CPU and of any cards in use. Afterwards they go on as before."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(seed)
        for kind in _CARDS:
            if (cards := vars(torch).get(kind)) and cards.is_initialized():
                each = range(cards.device_count())
                undo.enter_context(torch.random.fork_rng(each, device_type=kind))
                cards.manual_seed_all(seed)
        yield


class TorchAdapter(Adapter):
    side = "reference"
    package = "torch"
    method = "forward"
    tensor_type = torch.Tensor

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        held = (tensor for weight, tensor in self.tensors.items() if weight.required)
        buffers = torch.nn.Module.buffers(model)
        places = (tensor.device for tensor in chain(held, buffers, self.tensors.values()))
        self._device = next(places, torch.device("cpu"))
        self._weights = {id(tensor): weight for weight, tensor in self.tensors.items()}
        self.rounded_tables: dict[Weight, str] = {}
        """The buffers that were raised to float32, with the dtype that had rounded them."""
        self.arithmetic: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Makes the context in which each pass runs."""

    @property
    def device(self) -> str:
        return str(self._device)

    @contextmanager
    def beside(self, node: Node) -> Iterator[None]:
        """Make tensors where this part's weights are. A model may lie on several devices."""
        before = self._device
        places = (self.tensors[weight].device for part in node.walk() for weight in part.weights)
        self._device = next(places, before)
        try:
            yield
        finally:
            self._device = before

    def unloaded(self) -> list[str]:
        """The weights that have no values, as those that are offloaded or were never loaded."""
        return [weight.name for weight, tensor in self.tensors.items() if tensor.is_meta]

    def to_numpy(self, tensor: Any) -> Array:
        return to_numpy(tensor)

    def from_numpy(self, array: Array, dtype: str | None = None) -> Any:
        return torch.from_numpy(np.array(array, order="C")).to(
            self._device, getattr(torch, dtype) if dtype else None
        )

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def overwrite(self, weight: Weight, array: Array) -> None:
        self.tensors[weight].detach().copy_(torch.from_numpy(array))

    def perform(
        self, work: Callable[[], Any], observer: Observer | None = None, what: str = ""
    ) -> Any:
        def within() -> Any:
            with self.arithmetic():
                return work()

        return super().perform(within, observer, what)

    @contextmanager
    def held(self, most: float = math.inf) -> Iterator[None]:
        try:
            with super().held(most):
                yield
        except RuntimeError as error:  # once a kernel has failed, a card refuses the tidying too
            if isinstance(first := error.__context__, ModelError):
                raise first from first.__cause__
            raise

    def chance(self) -> object:
        """Changes when a random number is drawn from a generator that all code shares."""
        states = [torch.get_rng_state()]
        if self._device.type in _CARDS:
            states.append(getattr(torch, self._device.type).get_rng_state(self._device))
        _, key, *rest = np.random.get_state()
        return [s.numpy().tobytes() for s in states], bytes(key), rest, random.getstate()  # type: ignore[arg-type]

    def state(self) -> dict[str, Array]:
        """The state dict, as arrays that may share the model's memory."""
        state = self.model.state_dict().items()
        return {name: to_numpy(tensor) for name, tensor in state if torch.is_tensor(tensor)}

    def stamp(self, tensor: Any) -> object:
        """Changes when the tensor does. None where that cannot be told without reading it all."""
        if tensor.numel() < CHUNK or tensor.is_inference() or not tensor.is_contiguous():
            return None
        # Writes through .data or NumPy go uncounted, so a few elements are read as well.
        return tensor._version, tensor.shape, tensor.view(-1)[:: tensor.numel() // 61].tolist()

    def weight_in(self, tensor: Any) -> Weight | None:
        """The weight that this tensor is, or is a slice of."""
        if id(tensor) in self._weights:
            return self._weights[id(tensor)]
        whole = self._weights.get(id(tensor._base))
        return whole and Weight(whole.name, tuple(tensor.shape), False, partial(to_numpy, tensor))

    def rearranges(self, source: Any, result: Any) -> bool:
        """Whether ``result`` is a view of all of ``source``."""
        whole = source if source._base is None else source._base
        return result is not source and result._base is whole and result.numel() == source.numel()

    def operators(self, listener: OperatorListener, attributes: bool = False) -> TorchFunctionMode:
        """A context in which the listener hears of every operator, and if asked of ``x.T`` too."""
        return _Operators(listener, attributes)

    @contextmanager
    def hearing_dropout(self, heard: Callable[[float], None]) -> Iterator[None]:
        """Tell of the rate of each call of a dropout function, however it was imported."""

        def hearing(function: Any, given: Any, rate: float, *rest: Any) -> Any:
            heard(rate)
            return function(given, rate, *rest)

        with ExitStack() as undo:
            for name in ("dropout", "dropout_", "feature_dropout", "feature_dropout_"):
                function = partial(hearing, getattr(torch._VF, name))
                undo.enter_context(patch.object(torch._VF, name, function))
            yield

    def memory(self) -> list[range]:
        """The addresses of the weights."""
        storages = (tensor.untyped_storage() for tensor in self.entries.values())
        return [range(held.data_ptr(), held.data_ptr() + held.nbytes()) for held in storages]

    def is_parameter(self, entry: Entry) -> bool:
        return isinstance(self.entries[entry], torch.nn.Parameter)

    def place_in(self, view: Any, whole: Any) -> tuple[int, tuple[int, ...]] | None:
        """The offset and strides of a view of ``whole``, or None for a copy."""
        if view.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
            return None
        return view.storage_offset() - whole.storage_offset(), tuple(view.stride())

    @contextmanager
    def holding(self, arrays: Mapping[Entry, Array]) -> Iterator[TorchAdapter]:
        """The model in float32, on these weights in place of its own. Neither is copied."""
        given = {id(self.entries[entry]): array for entry, array in arrays.items()}
        with ExitStack() as undo:
            for tensor in {id(tensor): tensor for tensor in self.tensors.values()}.values():
                undo.callback(setattr, tensor, "data", tensor.data)
                array = given.get(id(tensor))
                values = tensor.data if array is None else torch.from_numpy(array)
                with torch.inference_mode(is_frozen := tensor.is_inference()):
                    tensor.data = values.to(tensor.device, torch.float32, copy=is_frozen)
            yield TorchAdapter(self.model)

    def unheard(self) -> Any:
        """A context in which that listener hears nothing."""
        return torch._C.DisableTorchFunction()

    def wait(self) -> None:
        if self._device.type in _CARDS:
            getattr(torch, self._device.type).synchronize(self._device)

    @staticmethod
    @cache
    def framework_attributes() -> frozenset[str]:
        return frozenset(vars(torch.nn.Module())) - {"_buffers"}  # a pass may register others

    def _children(self, part: Any) -> Iterable[tuple[str, Any]]:
        return part._modules.items()  # type: ignore[no-any-return]

    def _state(self, part: Any) -> Iterable[tuple[str, Any, bool]]:
        yield from ((name, tensor, True) for name, tensor in part._parameters.items())
        yield from ((name, tensor, False) for name, tensor in part._buffers.items())

    def _saved(self, part: Any) -> Iterable[tuple[str, Any]]:
        fleeting = getattr(part, "_non_persistent_buffers_set", ())
        return [(name, tensor) for name, tensor, _ in self._state(part) if name not in fleeting]

    def _watchable(self, part: Any) -> bool:
        return part is self.model or not isinstance(part, torch.jit.ScriptModule)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        backends: Any = torch.backends
        with ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            # Such as the longest input that a rotary table has seen.
            undo.callback(Snapshot(self).unless_set_up)
            for part in self.parts.values():
                if part.training:
                    undo.callback(setattr, part, "training", True)
                    part.training = False
            for holder, name in product((torch, torch.Tensor), ("sort", "argsort")):
                undo.enter_context(patch.object(holder, name, _stable(getattr(holder, name))))
            # The fused encoder layer calls none of its submodules.
            undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
            backends.mha.set_fastpath_enabled(False)
            if self._device.type != "cpu":  # inputs go to the card, but packing wants these here
                name = "_pack_padded_sequence"
                packing = partial(_with_lengths_on_host, getattr(torch._VF, name))
                undo.enter_context(patch.object(torch._VF, name, packing))
            if "torch._dynamo" in sys.modules:  # or it would compile the watching too
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(exact_float32(self._device.type))
            yield


def _with_lengths_on_host(pack: Any, padded: Any, lengths: Any, batch_first: bool) -> Any:
    return pack(padded, lengths.cpu(), batch_first)


def _stable(sort: Any) -> Any:
    """torch leaves the order of ties open, so a router may send tokens in any order."""

    def stable(input: Any, dim: int = -1, descending: bool = False, **rest: Any) -> Any:
        dim = rest.pop("axis", dim)
        return sort(input, dim=dim, descending=descending, **{**rest, "stable": True})

    return stable


class _Operators(TorchFunctionMode):
    def __init__(self, listener: OperatorListener, attributes: bool) -> None:
        super().__init__()
        self._attributes = attributes
        self._listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._are_functorch_transforms_active():  # under vmap a tensor has no values
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if name == "multi_head_attention_forward":
            return opened(self, func, args, kwargs)
        if name == "scaled_dot_product_attention":
            # On the host, where a diagnosis computes them again and must meet the same numbers.
            Attention(*args, **kwargs).on_host().probabilities(partial(self._heard, list(args[:2])))
        result = func(*args, **kwargs)
        if name != "get" or self._attributes:
            self._listener(name, [*args, *kwargs.values()], result)
        return result

    def _heard(self, arguments: list[Any], name: str, result: Any) -> Any:
        self._listener(name, arguments, result)
        return result

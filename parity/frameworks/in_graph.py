"""The code that is compiled into a tapped graph, and the Python that it calls back.

The compiler drops a hook's Python side effects. It keeps an operator that is marked as having one,
and a call that it leaves to the interpreter, in the order of the source.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from parity.frameworks.listening import Gate, Listening, Tap
from parity.records import Array, Node
from parity.trees import Field


class Session:
    def __init__(self, tapped: Mapping[Node, set[Gate]], tap: Tap) -> None:
        self.tap = tap
        self.nodes = {str(number): node for number, node in enumerate(tapped)}
        self.gates = {
            _spelt(number, *gate): gate
            for number, node in self.nodes.items()
            for gate in tapped[node]
            if not any(isinstance(key, Field) for key in gate)
        }
        self.ways = {name[:at] for name in self.gates for at, c in enumerate(name) if c == "/"}
        """The containers that hold a gate."""
        self.observer: Listening | None = None
        self.errors: list[BaseException] = []

    def hear(self, place: str, given: Any) -> Any:
        """A cell's place alone begins its call, and the empty place ends one."""
        assert self.observer
        listener = self.observer.listener
        if place not in self.gates:
            listener.begin(self.nodes[place]) if place else listener.end()
            return given
        if not isinstance(given, np.ndarray):
            return self.observer.heard(self.gates[place], given)
        array = listener.tensor(self.gates[place], given)
        return given if array is None else np.ascontiguousarray(array, given.dtype)


def _spelt(*keys: Any) -> str:
    """A place is a string, since the compiler may turn a constant number into a variable."""
    return "/".join(map(str, keys))


class _Ear:
    """What the graphs call, on a thread of MindSpore's, where an exception would break them."""

    session: Session | None = None

    def hear(self, place: str, tensor: Any) -> Any:
        if (session := self.session) and not session.errors:
            try:
                return session.hear(place, tensor)
            except BaseException as error:
                session.errors.append(error)
        return tensor


EAR = _Ear()
_NUMBERED: list[tuple[str, bool]] = []
"""The places that the operator can name by a number, each with whether its tensor is a scalar."""


def _call_back(number: Array, array: Array) -> Array:
    place, is_scalar = _NUMBERED[number[0]]
    heard: Array = EAR.hear(place, array.reshape(()) if is_scalar else array)
    return heard.reshape(array.shape)


def _static(_: Any, shape: Any) -> Any:
    """MindSpore would fail on a dynamic shape only as it runs the graph, and may abort then."""
    if min(shape, default=0) < 0:
        raise ValueError("A tensor's shape is not known before the graph runs.")
    return shape


_OPERATOR = ops.Custom(_call_back, _static, lambda _, dtype: dtype, "pyfunc")
_OPERATOR.add_prim_attr("side_effect_io", True)  # on a card too, MindSpore runs it on the host

# From here on, MindSpore's compiler reads the code, and the comments that begin with @.


@ms.constexpr  # type: ignore[untyped-decorator]
def _within(place: str, key: Any) -> str:
    return _spelt(place, key)


@ms.constexpr  # type: ignore[untyped-decorator]
def _number(place: str, is_scalar: bool) -> Any:
    _NUMBERED.append((place, is_scalar))
    return ms.Tensor([len(_NUMBERED) - 1], ms.int32)


@ms.constexpr(reuse_result=False, check=False)  # type: ignore[untyped-decorator]
def _way(place: str, kind: Any) -> int:
    """The number in `_WAYS` of the function that takes a value of this type through this place.

    To branch here, and not in the graph, makes compiling several times faster.
    """
    assert EAR.session
    session, name = EAR.session, type(kind).__name__
    way: Callable[..., Any] = _pass
    if kind is None:
        way = _mark if session.tap == "operator" else _announce
    elif name == "TensorType" and place in session.gates:
        way = {"operator": _operate, "interpreter": _interpret, "overhearing": _overhear}[
            session.tap
        ]
    elif name in ("Tuple", "List", "Dict") and place in session.ways:
        way = {"Tuple": _tuple, "List": _list, "Dict": _dict}[name]
    return _WAYS.index(way)


def _through(tree: Any, place: str) -> Any:
    return _WAYS[_way(place, ops.typeof(tree))](tree, place)


def _pass(tree: Any, place: str) -> Any:
    return tree


def _mark(_: None, place: str) -> Any:
    number = _number(place, False)
    return _OPERATOR(number, number)


@ms.constexpr(check=False)  # type: ignore[untyped-decorator]
def _care(shape: Any, dtype: Any) -> int:
    is_plain = shape and 0 not in shape and dtype != ms.bfloat16
    return _WAYS.index(_operate_plainly if is_plain else _operate_with_care)


def _announce(_: None, place: str) -> Any:
    heard = EAR.hear(place, None)  # @jit.typing: side_effect
    return heard


def _operate(tensor: Any, place: str) -> Any:
    return _WAYS[_care(tensor.shape, tensor.dtype)](tensor, place)


def _operate_plainly(tensor: Any, place: str) -> Any:
    return _OPERATOR(_number(place, False), tensor)


def _operate_with_care(tensor: Any, place: str) -> Any:
    """The callback fails on an empty tensor, gets a number for a scalar, and has no bfloat16."""
    if 0 in tensor.shape:
        return tensor
    shown = tensor.reshape(1) if tensor.ndim == 0 else tensor
    shown = shown.astype(ms.float32) if tensor.dtype == ms.bfloat16 else shown
    given = _OPERATOR(_number(place, tensor.ndim == 0), shown)
    return given.astype(tensor.dtype).reshape(tensor.shape)


def _interpret(tensor: Any, place: str) -> Any:
    """The compiler is told the dtype and shape, so that it treats what follows as it would have."""
    given = EAR.hear(place, tensor)  # @jit.typing: side_effect
    if not ops.isconstant(tensor.dtype):
        return given
    return ms.tensor(given, tensor.dtype).reshape(tensor.shape)


def _overhear(tensor: Any, place: str) -> Any:
    EAR.hear(place, tensor)  # @jit.typing: side_effect
    return tensor


def _tuple(tree: Any, place: str) -> Any:
    taken: tuple[Any, ...] = ()
    for index, member in enumerate(tree):
        taken += (_through(member, _within(place, index)),)
    return taken


def _list(tree: Any, place: str) -> Any:
    return list(_tuple(tree, place))


def _dict(tree: Any, place: str) -> Any:
    return {key: _through(tree[key], _within(place, key)) for key in tree}


_WAYS = (
    _pass,
    _mark,
    _announce,
    _operate,
    _operate_plainly,
    _operate_with_care,
    _interpret,
    _overhear,
    _tuple,
    _list,
    _dict,
)


def tapped_construct(self: Any, *args: Any, **kwargs: Any) -> Any:
    place = self._parity_place
    _WAYS[_way(place, None)](None, place)
    given = _through(args, _within(place, "input"))
    named = _through(kwargs, _within(place, "input"))
    result = _through(self._parity_construct(*given, **named), _within(place, "output"))
    _WAYS[_way("", None)](None, "")
    return result

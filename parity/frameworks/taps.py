"""Hear a port's tensors from inside its compiled graphs, and replace them there.

The compiler drops a hook's Python side effects. It keeps an operator that is marked as having one,
and keeps such operators in the order of the source. So each cell's ``construct`` is shadowed with
one that passes its tensors through an operator that calls back into Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from types import MethodType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from parity.frameworks import compiling
from parity.frameworks.adapter import invoke
from parity.frameworks.listening import Gate, Listener, Listening
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.records import Array, Node
from parity.trees import Field

_Event = tuple[Any, ...]
_EVENTS: dict[_Event, int] = {}
"""The number by which a graph names each event."""


class _Session:
    def __init__(self, tapped: Mapping[Node, set[Gate]]) -> None:
        self.nodes = list(tapped)
        self.gates = {
            _spelt(cell, *gate): gate
            for cell, node in enumerate(self.nodes)
            for gate in tapped[node]
            if not any(isinstance(key, Field) for key in gate)
        }
        self.ways = {name[:at] for name in self.gates for at, c in enumerate(name) if c == "/"}
        """The containers that hold a gate."""
        self.listener: Listener | None = None
        self.events: list[_Event] = []
        self.errors: list[BaseException] = []

    def hear(self, event: _Event, array: Array) -> Array:
        assert self.listener
        if event[0] == "begin":
            self.listener.begin(self.nodes[event[1]])
        elif event[0] == "end":
            self.listener.end()
        else:
            place, is_scalar = event
            shown = array.reshape(()) if is_scalar else array
            if (given := self.listener.tensor(self.gates[place], shown)) is not None:
                return np.ascontiguousarray(given, array.dtype).reshape(array.shape)
        return array


def _spelt(*keys: Any) -> str:
    """A place is a string, since the compiler may turn a constant number into a variable."""
    return "/".join(map(str, keys))


_sessions: list[_Session] = []


def _call_back(number: Array, array: Array) -> Array:
    """Runs on a thread of MindSpore's runtime, where an exception would lose its traceback."""
    if not _sessions or not (session := _sessions[-1]).listener or session.errors:
        return array
    if len(session.events) < len(_EVENTS):
        session.events = list(_EVENTS)
    try:
        return session.hear(session.events[number[0]], array)
    except BaseException as error:
        session.errors.append(error)
        return array


def _static(_: Any, shape: Any) -> Any:
    """MindSpore would fail on a dynamic shape only as it runs the graph, and may abort then."""
    if min(shape, default=0) < 0:
        raise ValueError("A tensor's shape is not known before the graph runs.")
    return shape


@cache
def _operator() -> Any:
    """It runs on the host, whichever device the graph is on."""
    operator = ops.Custom(_call_back, _static, lambda _, dtype: dtype, "pyfunc")
    return operator.add_prim_attr("side_effect_io", True).set_device("CPU")


class _Ear:
    """The compiler hands a call of an object that it does not know to the Python interpreter."""

    def hear(self, number: Any, tensor: Any) -> None:
        _call_back(number.asnumpy(), tensor.asnumpy())


_EAR = _Ear()


# From here to `_tapped`, MindSpore's compiler reads the code. The constexprs run as it does so.


@ms.constexpr  # type: ignore[untyped-decorator]
def _number(event: _Event) -> Any:
    return ms.Tensor([_EVENTS.setdefault(event, len(_EVENTS))], ms.int32)


@ms.constexpr  # type: ignore[untyped-decorator]
def _within(place: str, key: Any) -> str:
    return _spelt(place, key)


@ms.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def _holds(place: str) -> tuple[bool, bool]:
    """Whether a tensor here is tapped, and whether one further in is."""
    return place in _sessions[-1].gates, place in _sessions[-1].ways


def _overhear(number: Any, tensor: Any) -> Any:
    _EAR.hear(number, tensor)  # @jit.typing: side_effect
    return tensor


def _through(tree: Any, tap: Any, place: str) -> Any:
    is_gate, is_way = _holds(place)
    if is_gate and isinstance(tree, ms.Tensor) and not isinstance(tree, ms.Parameter):
        if 0 in tree.shape:
            return tree
        # The callback would get a Python number for a scalar, and NumPy has no bfloat16.
        shown = tree.reshape(1) if tree.ndim == 0 else tree
        shown = shown.astype(ms.float32) if tree.dtype == ms.bfloat16 else shown
        given = tap(_number((place, tree.ndim == 0)), shown)
        given = given.astype(ms.bfloat16) if tree.dtype == ms.bfloat16 else given
        return given.reshape(()) if tree.ndim == 0 else given
    if is_way and isinstance(tree, dict):
        return {key: _through(tree[key], tap, _within(place, key)) for key in tree}
    if is_way and isinstance(tree, (tuple, list)):
        members = [_through(tree[i], tap, _within(place, i)) for i in range(len(tree))]
        return tuple(members) if isinstance(tree, tuple) else members
    return tree


def _tapped(self: Any, *args: Any, **kwargs: Any) -> Any:
    tap, cell = self._parity_tap, self._parity_cell
    tap(_number(("begin", cell)), _number(("end",)))
    given = _through(args, tap, _within(cell, "input"))
    named = _through(kwargs, tap, _within(cell, "input"))
    result = _through(self._parity_construct(*given, **named), tap, _within(cell, "output"))
    tap(_number(("end",)), _number(("end",)))
    return result


@contextmanager
def tapping(
    port: MindSporeAdapter, tapped: Mapping[Node, set[Gate]], anew: bool, replacing: bool = True
) -> Iterator[Callable[[Callable[[], Any], Listener], Any]]:
    """Gives a function that does some work, one call of the compiled port, for a listener.

    Args:
        tapped: For each cell, the tensors that the listener hears.
        anew: Compile again, with the taps inside. Otherwise the graphs that exist stay closed, and
            only the cells that Python calls are heard.
        replacing: Otherwise the listener's answers are dropped, and no tensor is copied. That also
            works in a graph with dynamic shapes or interpreted statements.
    """
    session, tap = _Session(tapped), _operator() if replacing else _overhear
    observers: list[Listening] = []

    def run(work: Callable[[], Any], listener: Listener) -> Any:
        observer = Listening(port, listener, tapped, replacing)
        session.listener, observers[:] = listener, [observer]
        listener.begin(port.root)  # in graph mode, Python never calls the top cell's construct
        with compiling.hushed():
            result = port.perform(work)
        if session.errors:
            raise session.errors.pop()
        return observer.leave(port.root, result)

    with ExitStack() as undo:
        undo.enter_context(port.evaluating())
        if anew:
            undo.enter_context(compiling.compiled_anew(port.parts.values()))
        _sessions.append(session)
        undo.callback(_sessions.pop)
        sealed = {
            inner
            for node in tapped
            if compiling.is_sealed(port.parts[node])
            for child in node.children
            for inner in child.walk()
        }
        for number, node in enumerate(session.nodes):
            if node is not port.root and node not in sealed:
                undo.enter_context(_shadowed(port, node, number, observers, tap))
        yield run


@contextmanager
def _shadowed(
    port: MindSporeAdapter, node: Node, number: int, observers: list[Listening], tap: Any
) -> Iterator[None]:
    cell = port.parts[node]
    attributes, method = vars(cell), cell.construct
    own = {name: attributes[name] for name in ("construct",) if name in attributes}

    def watched(_: Any, *args: Any, **kwargs: Any) -> Any:
        port.wait()
        arguments = observers[0].enter(node, {**dict(enumerate(args)), **kwargs})
        attributes["construct"] = method  # if jit compiles it, the cell is not heard twice
        try:
            result = invoke(method, arguments)
        finally:
            attributes["construct"] = shadow
        port.wait()
        return observers[0].leave(node, result)

    # Python calls `watched`. The compiler unwraps it, as it does a jit function, and reads this.
    watched.__wrapped__ = _tapped  # type: ignore[attr-defined]
    shadow = MethodType(watched, cell)
    added = {
        "construct": shadow,
        "_parity_construct": method,
        "_parity_cell": number,
        "_parity_tap": tap,
    }
    attributes.update(added)
    try:
        yield
    finally:
        for name in added:
            del attributes[name]
        attributes.update(own)

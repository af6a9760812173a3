"""Hear a port's tensors from inside its compiled graphs, and replace them there.

The compiler drops a hook's Python side effects. But it leaves a call of an object that it does not
know to the interpreter, and makes such calls in the order of the source. So each cell's
``construct`` is shadowed with one that passes its tensors through such a call.

``ops.Custom`` can call Python too, but in a graph with dynamic shapes it aborts the process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import mindspore as ms
from mindspore import ops

from parity.frameworks import compiling
from parity.frameworks.adapter import invoke
from parity.frameworks.listening import Gate, Listener, Listening
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.records import Node
from parity.trees import Field


class _Session:
    def __init__(self, port: MindSporeAdapter, tapped: Mapping[Node, set[Gate]]) -> None:
        self.port = port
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

    def hear(self, place: str, tensor: Any) -> Any:
        """A cell's place alone begins its call, and the empty place ends one."""
        assert self.observer
        listener = self.observer.listener
        if tensor is not None:
            return self.observer.heard(self.gates[place], tensor)
        return listener.begin(self.nodes[place]) if place else listener.end()


def _spelt(*keys: Any) -> str:
    """A place is a string, since the compiler may turn a constant number into a variable."""
    return "/".join(map(str, keys))


class _Ear:
    """What the graphs call, on a thread of MindSpore's, where an exception would break them."""

    session: _Session | None = None

    def hear(self, place: str, tensor: Any = None) -> Any:
        if (session := self.session) and not session.errors:
            try:
                return session.hear(place, tensor)
            except BaseException as error:
                session.errors.append(error)
        return tensor


_EAR = _Ear()

# From here to `_tapped`, MindSpore's compiler reads the code, and the comments that begin with @.


@ms.constexpr  # type: ignore[untyped-decorator]
def _within(place: str, key: Any) -> str:
    return _spelt(place, key)


@ms.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def _holds(place: str) -> tuple[bool, bool]:
    """Whether a tensor here is tapped, and whether one further in is."""
    assert _EAR.session
    return place in _EAR.session.gates, place in _EAR.session.ways


def _overhear(place: str, tensor: Any) -> Any:
    _EAR.hear(place, tensor)  # @jit.typing: side_effect
    return tensor


def _replace(place: str, tensor: Any) -> Any:
    """The compiler is told the dtype and shape, so that it treats what follows as it would have."""
    given = _EAR.hear(place, tensor)  # @jit.typing: side_effect
    if not ops.isconstant(tensor.dtype):
        return given
    return ms.tensor(given, tensor.dtype).reshape(tensor.shape)


def _through(tree: Any, tap: Any, place: str) -> Any:
    is_gate, is_way = _holds(place)
    if is_gate and isinstance(tree, ms.Tensor) and not isinstance(tree, ms.Parameter):
        return tap(place, tree)
    if is_way and isinstance(tree, dict):
        return {key: _through(tree[key], tap, _within(place, key)) for key in tree}
    if is_way and isinstance(tree, (tuple, list)):
        members = [_through(tree[i], tap, _within(place, i)) for i in range(len(tree))]
        return tuple(members) if isinstance(tree, tuple) else members
    return tree


def _tapped(self: Any, *args: Any, **kwargs: Any) -> Any:
    tap, place = self._parity_tap, self._parity_place
    _EAR.hear(place)  # @jit.typing: side_effect
    given = _through(args, tap, _within(place, "input"))
    named = _through(kwargs, tap, _within(place, "input"))
    result = _through(self._parity_construct(*given, **named), tap, _within(place, "output"))
    _EAR.hear("")  # @jit.typing: side_effect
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
        replacing: Otherwise the listener's answers are dropped, and no tensor is copied.
    """
    session = _Session(port, tapped)

    def run(work: Callable[[], Any], listener: Listener) -> Any:
        session.observer = Listening(port, listener, tapped, replacing)
        listener.begin(port.root)  # in graph mode, Python never calls the top cell's construct
        with compiling.hushed():
            result = port.perform(work)
        if session.errors:
            raise session.errors.pop()
        return session.observer.leave(port.root, result)

    with ExitStack() as undo:
        undo.enter_context(port.evaluating())
        if anew:
            undo.enter_context(compiling.compiled_anew(port.parts.values()))
        undo.callback(setattr, _EAR, "session", _EAR.session)
        _EAR.session = session
        holders = (node for node in tapped if compiling.is_sealed(port.parts[node]))
        sealed = {inner for node in holders for inner in node.walk() if inner is not node}
        for place, node in session.nodes.items():
            if node is not port.root and node not in sealed:
                undo.enter_context(_shadowed(session, place, _replace if replacing else _overhear))
        yield run


@contextmanager
def _shadowed(session: _Session, place: str, tap: Any) -> Iterator[None]:
    port, node = session.port, session.nodes[place]
    cell = port.parts[node]
    attributes, method = vars(cell), cell.construct
    own = {name: attributes[name] for name in ("construct",) if name in attributes}

    def watched(_: Any, *args: Any, **kwargs: Any) -> Any:
        assert session.observer
        port.wait()
        arguments = session.observer.enter(node, {**dict(enumerate(args)), **kwargs})
        attributes["construct"] = method  # if jit compiles it, the cell is not heard twice
        try:
            result = invoke(method, arguments)
        finally:
            attributes["construct"] = shadow
        port.wait()
        return session.observer.leave(node, result)

    # Python calls `watched`. The compiler unwraps it, as it does a jit function, and reads this.
    watched.__wrapped__ = _tapped  # type: ignore[attr-defined]
    shadow = MethodType(watched, cell)
    added = {
        "construct": shadow,
        "_parity_construct": method,
        "_parity_place": place,
        "_parity_tap": tap,
    }
    attributes.update(added)
    try:
        yield
    finally:
        for name in added:
            del attributes[name]
        attributes.update(own)

"""Hear a port's tensors from inside its compiled graphs, and replace them there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from parity.frameworks import compiling
from parity.frameworks.adapter import invoke
from parity.frameworks.in_graph import EAR, Session, tapped_construct
from parity.frameworks.listening import Gate, Listener, Listening, Tap
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.records import Node


@contextmanager
def tapping(
    port: MindSporeAdapter, tapped: Mapping[Node, set[Gate]], anew: bool, kind: Tap
) -> Iterator[Callable[[Callable[[], Any], Listener], Any]]:
    """Gives a function that does some work, one call of the compiled port, for a listener.

    Args:
        tapped: For each cell, the tensors that the listener hears.
        anew: Compile again, with the taps inside. Otherwise the graphs that exist stay closed, and
            only the cells that Python calls are heard.
    """
    session = Session(tapped, kind)

    def run(work: Callable[[], Any], listener: Listener) -> Any:
        session.observer = Listening(port, listener, tapped, kind != "overhearing")
        listener.begin(port.root)  # in graph mode, Python never calls the top cell's construct
        with compiling.hushed():
            result = port.perform(work)
        if session.errors:
            raise session.errors.pop()
        return session.observer.leave(port.root, result)

    with ExitStack() as undo:
        undo.enter_context(port.evaluating())
        if anew:
            undo.enter_context(compiling.compiled_anew(port.parts.values(), kind == "operator"))
        undo.callback(setattr, EAR, "session", EAR.session)
        EAR.session = session
        holders = (node for node in tapped if compiling.is_sealed(port.parts[node]))
        sealed = {inner for node in holders for inner in node.walk() if inner is not node}
        for place, node in session.nodes.items():
            if node is not port.root and node not in sealed:
                undo.enter_context(_shadowed(port, session, place))
        yield run


@contextmanager
def _shadowed(port: MindSporeAdapter, session: Session, place: str) -> Iterator[None]:
    node = session.nodes[place]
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
    watched.__wrapped__ = tapped_construct  # type: ignore[attr-defined]
    shadow = MethodType(watched, cell)
    added = {
        "construct": shadow,
        "_parity_construct": method,
        "_parity_place": place,
    }
    attributes.update(added)
    try:
        yield
    finally:
        for name in added:
            del attributes[name]
        attributes.update(own)

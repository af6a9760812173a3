"""Switch MindSpore's compiler on and off, and leave none of its work behind."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mindspore as ms

from parity.options import check_mode

SOURCE = f"{Path(ms.__file__).parent}{os.sep}"

_COMPILES = count()
_JIT = ms.jit(lambda: None).__globals__
"""The module that runs compiled functions. Its name differs between releases."""
_TRACE: Any = sys.modules[_JIT["_jit_trace"].__module__]
"""The module of jit's trace mode."""


def is_switched_off() -> bool:
    return os.environ.get("MS_JIT") == "0"


def in_graph_mode() -> bool:
    return bool(ms.get_context("mode") == ms.GRAPH_MODE) and not is_switched_off()


def is_compiled(member: Any) -> bool:
    """Whether ``mindspore.jit`` made this function: it then runs MindSpore's code, not its own."""
    code = getattr(member, "__code__", None)
    return hasattr(member, "__wrapped__") and bool(code and code.co_filename.startswith(SOURCE))


def compiled_methods(cell: Any) -> list[Any]:
    spaces = [vars(k) for k in type(cell).__mro__ if not k.__module__.startswith("mindspore.")]
    members = [member for space in spaces for member in space.values()]
    return list(filter(is_compiled, [*members, vars(cell).get("construct")]))


def is_sealed(cell: Any) -> bool:
    """jit's trace mode does not read the source, so no tap gets inside it."""
    return any(method.__globals__ is not _JIT for method in compiled_methods(cell))


@contextmanager
def in_mode(mode: str | None) -> Iterator[None]:
    """``graph`` or ``pynative`` for a while. None leaves the mode as it is."""
    before = ms.get_context("mode")
    wanted = {"graph": ms.GRAPH_MODE, "pynative": ms.PYNATIVE_MODE, None: before}[check_mode(mode)]
    try:
        if wanted != before:
            ms.set_context(mode=wanted)
        yield
    finally:
        if ms.get_context("mode") != before:
            ms.set_context(mode=before)


@contextmanager
def uncompiled(listener: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Run everything in Python. The listener hears of each call of a user's ``jit`` function."""

    def plain(function: Any, *_: Any) -> Any:
        if not function.__code__.co_filename.startswith(SOURCE):
            listener()
        return function

    def tracing_already() -> bool:
        listener()
        return True

    with ExitStack() as undo:
        # MS_JIT is MindSpore's own switch. It tells of no call, and only ast mode heeds it.
        undo.enter_context(_variable("MS_JIT", "0") if in_graph_mode() else nullcontext())
        for owner, name, stand_in in (
            (sys.modules[_JIT["__name__"]], "_JitExecutor", plain),
            (_TRACE, "jit_context", tracing_already),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield


@contextmanager
def traces_guarded() -> Iterator[None]:
    """Keep two faults of jit's trace mode from failing a right port, or the process.

    It raises on a caller that has no source, as under ``python -m`` or xdist. And a trace that
    raises stays open, so that a later operator crashes.
    """
    was_open = _TRACE._using_trace
    try:
        with patch.object(_TRACE, "_get_caller_lines", _caller_lines):
            yield
    finally:
        if _TRACE._using_trace and not was_open:
            _TRACE._trace_compile_cache.discard(_TRACE._trace_jit_context.phase)
            with patch.multiple(_TRACE, _compile_only=True, _get_caller_lines=_caller_lines):
                _TRACE._jit_trace_end(ms.Tensor(0.0))


def _caller_lines() -> tuple[list[str], list[int]]:
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
    places = [place for place in places if not place[0].startswith(SOURCE)]
    return [file for file, _ in places], [line for _, line in places]


@contextmanager
def graphs_forgotten(cells: Collection[Any]) -> Iterator[Callable[[], None]]:
    """Drop the graphs that are compiled meanwhile, and the dump of a compilation that fails.

    A graph keeps the constants and flags of its first call, so it would change later calls. The
    function that this gives drops them sooner.
    """
    functions = _JIT["ms_compile_cache"]
    caches = [(held, set(held)) for held in (functions, *(cell.compile_cache for cell in cells))]
    traces = set(_TRACE._trace_compile_cache)

    def forget() -> None:
        _TRACE._trace_compile_cache &= traces
        for held, before in caches:
            if new := held - before:
                held -= new
                _JIT["_cell_graph_executor"].del_net_res(None, new)
                if held is functions:
                    _JIT["JitExecutor_"].get_instance().del_net_res(None, new)

    with ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="parity-"))
        undo.enter_context(_variable("MS_OM_PATH", os.environ.get("MS_OM_PATH", folder)))
        undo.callback(forget)
        yield forget


def compiled_lines(error: BaseException) -> list[tuple[str, int]]:
    """The lines of the user's code that the compiler's own traceback names, innermost first."""
    places = re.findall(r"In file (.+?\.py):(\d+)", str(error))
    ours = (SOURCE, str(Path(__file__).parent))
    return [(file, int(line)) for file, line in reversed(places) if not file.startswith(ours)]


@contextmanager
def compiled_anew(cells: Collection[Any], strictly: bool) -> Iterator[None]:
    """Keep the cells from finding their earlier graphs, which are filed under their phase.

    ``strictly``: refuse whatever would be left to the interpreter.
    """
    level = str(ms.STRICT if strictly else ms.LAX)
    with set_aside(cells), _variable("MS_DEV_JIT_SYNTAX_LEVEL", level):
        yield


@contextmanager
def set_aside(cells: Collection[Any]) -> Iterator[None]:
    """The cells' earlier graphs are not found meanwhile, nor the new ones afterwards."""
    phases, suffix = [(cell, cell._phase) for cell in cells], f"tapped{next(_COMPILES)}"
    try:
        for cell, phase in phases:
            cell._phase = f"{phase}_{suffix}"
        yield
    finally:
        for cell, phase in phases:
            cell._phase = phase


@contextmanager
def hushed() -> Iterator[None]:
    """Drop the compiler's warnings, which it writes from C++ and has no switch for once loaded."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before

"""A recording as the oracle of a comparison. Nothing here needs torch."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import aten, trees
from parity.capture.assembly import CloseUp
from parity.capture.contents import Content
from parity.capture.inputs import Feed, Given
from parity.diagnosis.joining import assembled, contents_of
from parity.environment import versions
from parity.errors import StorageError
from parity.judging.measure import measure
from parity.pairing.fingerprints import Fingerprint, Links
from parity.precision.formats import UNITS, format_of
from parity.precision.working import Working, port_working_in
from parity.recordings import nesting
from parity.recordings.folder import Folder
from parity.recordings.graph import Steps
from parity.recordings.halves import own_errors
from parity.recordings.index import Index, Stored
from parity.recordings.journal import Player
from parity.recordings.prints import RecordedLinks, RecordedPrint
from parity.records import Array, Node, NotKeptError, Recording, Rounding, Value, Weight
from parity.result import Environment
from parity.runs.oracle import Oracle
from parity.steps import Step
from parity.wording import some

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_FEWEST_SHARED = 0.25
"""A port with less of the recorded weights has other weights, and not some wrong ones."""
_EXACT = 1e-4


class Recorded(Oracle):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Folder(path)
        index = self.index = Index.of(self.folder)
        self._weights = [
            Weight(held.name, held.shape, held.required, partial(self._read_weight, number))
            for number, held in enumerate(index.weights)
        ]
        self._held = dict(zip(self._weights, index.weights, strict=True))
        self._nodes = self._listed()
        self._modules = dict(zip(self._nodes, index.modules, strict=True))
        arguments = nesting.decode(index.inputs, lambda at: Given(self.read(at[0]).copy(), at[1]))
        arrays = (given.array for _, given in trees.leaves(arguments, Given))
        named = dict(zip(index.input_names, arrays, strict=True))
        super().__init__(self._nodes[0], Feed(arguments), named)
        self._steps = Steps(index.graph.steps, self._nodes, self._weights, self.read)
        self._functions = {(self._nodes[f.module], f.shape): f for f in index.graph.functions}
        self._links: Links | None = None
        self._lacks: dict[str, dict[str, None]] = {}

    @classmethod
    def of(cls, given: Any) -> Recorded:
        """A path, or a recording that is open already."""
        return given if isinstance(given, Recorded) else cls(given)

    def read(self, stored: Stored) -> Array:
        return self.folder.arrays[stored[0]]().reshape(stored[1])

    def require_inputs(self, inputs: Any, port: MindSporeAdapter) -> None:
        """The port must take the recorded inputs, and any that the caller gives must be those."""
        Feed.of(self.feed, [port])
        if inputs is None:
            return
        given = Feed.of(inputs, [port]).arrays()
        ours, theirs = (
            dict(trees.leaves(tree, np.ndarray)) for tree in (given, self.feed.arrays())
        )
        for slot in {**theirs, **ours}:
            if slot not in ours or not np.array_equal(ours[slot], theirs.get(slot, ()), True):
                raise StorageError(
                    f"The recording {self.folder.path} was made with another input "
                    f"{trees.spell(slot)!r}. Leave out the inputs, or record again with these."
                )

    def require_weights(self, links: Links, excused: Collection[str]) -> None:
        sides = [
            [m for m in marks if m.weight.required and m.constant is None]
            for marks in (links.reference, links.port)
        ]
        theirs, ours = ([m for m in marks if m.weight.name not in excused] for marks in sides)
        digests = {mark.digest for mark in ours}

        def is_shared(mark: Fingerprint) -> bool:
            held = self._held.get(mark.weight)
            is_rounded = held and any(found.digest in digests for found in held.prints.values())
            return bool(links.partners.get(mark.digest) or is_rounded)

        counts = [(sum(map(is_shared, marks)), len(marks)) for marks in (theirs, ours)]
        if theirs and not any(shared >= _FEWEST_SHARED * total > 0 for shared, total in counts):
            raise StorageError(
                f"The recording {self.folder.path} was made with other weights: the port holds "
                f"{counts[0][0]} of the reference's {len(theirs)}. Load the port from the "
                "checkpoint that the reference had, in the same dtype, or record again."
            )

    def require_repeatable(self, recording: Recording) -> None:
        """That was checked in recording."""

    def working_in(self, dtype: object, port: MindSporeAdapter) -> AbstractContextManager[Working]:
        def prepare(working: Working, lost_to: str | None) -> AbstractContextManager[None]:
            if working.is_half and working.dtype not in self.index.halves:
                raise StorageError(
                    f"The port computes in {working.dtype}, and the recording {self.folder.path} "
                    "lacks the reference's error in that dtype. Record again with "
                    f"dtypes=[{working.dtype!r}] or --dtype={working.dtype}."
                )
            if lost_to and lost_to != self.index.dtype:
                raise StorageError(
                    f"The port's weights are stored in {lost_to}, so in {working.dtype} it needs a "
                    f"reference whose weights are rounded alike. Record one in {lost_to}, or "
                    "compare in the port's own dtype."
                )
            for weight in self._rounded_tables() if not working.is_half else ():
                lack = (
                    f"the digits of {{}} that a cast to {self.index.dtype} has dropped, so a port "
                    "with exact tables differs. Record a reference that was loaded in that dtype, "
                    "and not cast"
                )
                self._lacks.setdefault(lack, {})[weight.name] = None
            return nullcontext()

        return port_working_in(dtype, self.index.dtype, port, self.feed, prepare)

    def environment(self, port: MindSporeAdapter, dtype: str) -> Environment:
        index = self.index
        return Environment(
            device=port.device,
            dtype=dtype,
            mode=port.mode,
            reference_device=index.device,
            reference_dtype="float32" if index.dtype in UNITS else index.dtype,
            versions={**index.versions, **versions("mindspore")},
        )

    def links(self, port: Iterable[Weight], dtype: str | None) -> Links:
        self._links = RecordedLinks(port, self.weights, dtype, self.fingerprint)
        return self._links

    def fingerprint(self, weight: Weight, dtype: str | None) -> RecordedPrint | None:
        held = self._held.get(weight)
        found = held and held.prints.get(dtype or "float32")
        return RecordedPrint(weight, found, self.read) if found else None

    def record(self, close_up: CloseUp | None = None) -> Recording:
        index, arrays = self.index, self.folder.arrays
        floating, masks = set(index.floating), set(index.masks)
        contents = [
            Content(number, arrays[number], shape, number in floating, number in masks)
            for number, shape in enumerate(index.shapes)
        ]
        lack = "the largest tensors inside {}, so a fault there may be blamed on an outer cell"
        player = Player(
            index.events, index.result, self._nodes, self._weights, contents, self.padding
        )
        return player.play(close_up, partial(self._lack, lack))

    def errors_in(
        self, dtype: str, recording: Recording, replaced: Collection[int] | None, draws: int
    ) -> dict[int, float]:
        half = self.index.halves[dtype]
        return half.free if replaced is None else own_errors(half, recording, replaced)

    def narrow_in(self, dtype: str) -> set[str]:
        return set(self.index.halves[dtype].narrow)

    def rounding(self, recording: Recording) -> Rounding:
        return Rounding(self.index.spreads, self.index.angles, self.index.drift)

    def rate_of(self, node: Node) -> float | None:
        return self._modules[node].rate

    def rates_stated(self, nodes: Iterable[Node]) -> set[float]:
        return {rate for node in nodes for rate in self._modules[node].rates_stated}

    def respond(self, node: Node, array: Array) -> Array:
        try:
            if not (last := self.steps_of(node, array)):
                raise NotKeptError("the module's steps")
            return last.value
        except (NotKeptError, NotImplementedError) as error:
            self._lack(f"{_missing(error)}, so {{}} could not be probed", node)
            raise

    def half_error(self, node: Node, array: Array, spread: float, dtype: str) -> float:
        probes = self.index.halves[dtype].probes if dtype in self.index.halves else []
        errors = [error for n, tried, error in probes if (self._nodes[n], tried) == (node, spread)]
        if not errors:
            self._lack(f"the error in {dtype} of {{}}, which could not be probed", node)
        return max(errors)

    def steps_of(self, node: Node, array: Array) -> Step | None:
        function = self._functions.get((node, array.shape))
        return self._steps.applying(function, array) if function else None

    def steps_to(
        self, wanted: Collection[Value], known: Collection[int], recording: Recording
    ) -> dict[Value, Step]:
        makers, due = self.index.graph.makers, contents_of(wanted)
        lasts = {content: makers[content] for content in due & makers.keys()}
        shown = {v.content: v for v in reversed(recording.values) if v.content in known}
        built = self._steps.leading_to(lasts.values(), shown)
        is_sound, found = cache(self._is_sound), {}
        for content, value in {v.content: v for v in recording.values if v.content in due}.items():
            node = value.maker.node if value.maker else self.root
            try:
                if content not in lasts and self.index.graph.failure:
                    raise NotKeptError(f"its steps ({self.index.graph.failure})")
                for step in built[lasts[content]].upstream() if content in lasts else ():
                    if not is_sound(step):
                        raise NotImplementedError(step.name)
                    if step.is_data and step.run and not aten.supports(step.name, step.arguments):
                        lack = _missing(NotImplementedError(step.name))
                        self._lack(f"{lack}, so in {{}} no mistake before it was tried", node)
                    found[content] = step
            except (NotKeptError, NotImplementedError) as error:
                self._lack(f"{_missing(error)}, so no known mistake was tried in {{}}", node)
                found.pop(content, None)
        return assembled(wanted, found)

    def remarks(self) -> list[str]:
        made = f"The reference is the recording {self.folder.path}, made on {self.index.created}."
        lacks = (text.replace("{}", some(paths)) for text, paths in self._lacks.items())
        return [made, *(f"The recording lacks {lack}." for lack in lacks)]

    def _rounded_tables(self) -> list[Weight]:
        """``half()`` rounds even the tables that no checkpoint holds, such as rotary ones."""
        return [
            weight
            for weight in self.weights
            if self.index.dtype in UNITS and self._held[weight].array is not None
            if not weight.required and "running_" not in weight.name
            if format_of(weight.read()) in UNITS
        ]

    def _is_sound(self, step: Step) -> bool:
        """Whether NumPy gives what torch gave. Otherwise an idle mistake might seem to fit."""
        due = step.value
        if not (step.read and step.run and aten.supports(step.name, step.arguments)):
            return True
        dtype = self._links.dtype if self._links else None
        value = Value.of(due)
        value.hidden = self.padding.hidden(due.shape, due.dtype.kind in "fc")
        try:
            again = np.asarray(step.again(), order="C")
        except (IndexError, ValueError):
            return False
        limit = 20 * UNITS[dtype] if dtype else _EXACT
        return again.shape == due.shape and (not due.size or measure(again, value).error <= limit)

    def _lack(self, text: str, node: Node) -> None:
        self._lacks.setdefault(text, {})[node.path or "the model"] = None

    def _read_weight(self, number: int) -> Array:
        held, links = self.index.weights[number], self._links
        if held.array is not None:
            return self.read((held.array, held.shape))
        assert links
        mark = self.fingerprint(self._weights[number], links.dtype)
        assert mark
        return mark.recovered(links)

    def _listed(self) -> list[Node]:
        nodes: list[Node] = []
        kinds: dict[str, type] = {}
        for module in self.index.modules:
            kind = kinds.setdefault(module.kind, type(module.kind.rpartition(".")[2], (), {}))
            parent = None if module.parent is None else nodes[module.parent]
            weights = [self._weights[number] for number in module.weights]
            nodes.append(Node(module.path, kind, parent, module.builtin, weights))
            if parent:
                parent.children.append(nodes[-1])
        return nodes


def _missing(error: Exception) -> str:
    is_operator = isinstance(error, NotImplementedError)
    return f"a way to run torch's {error} without torch" if is_operator else str(error)

"""`record`: run the reference, and save all that a comparison will ask of it."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.capture.assembly import CloseUp
from parity.capture.contents import Contents
from parity.capture.inputs import Feed, Given, Inputs
from parity.capture.recorder import Recorder
from parity.comparison import require_model
from parity.environment import versions
from parity.errors import UsageError
from parity.options import check_dtype
from parity.precision.formats import UNITS
from parity.recordings import nesting
from parity.recordings.folder import Writer, writing
from parity.recordings.halves import half_of
from parity.recordings.index import Declaration, Held, Index, Module, Stored
from parity.recordings.journal import Journal, Player, encode_result
from parity.recordings.prints import print_of
from parity.records import Array, Recording, Weight

if TYPE_CHECKING:
    from parity.live import Live

Keep = Callable[[Array], Stored]
Attach = Callable[[Writer, Keep], Declaration]

_SMALL_WEIGHTS, _SMALL_RUN = 1 << 24, 1 << 22
"""Up to so many numbers, everything is worth keeping."""
_LARGEST_MATRIX, _LARGEST_TABLE = 1 << 16, 1 << 22
"""The others are kept as fingerprints alone."""
_EVERY: Any = range(sys.maxsize)


def record(
    reference: Any,
    inputs: Inputs,
    path: str | os.PathLike[str],
    *,
    dtypes: object = (),
    progress: Callable[[str], None] = lambda step: None,
) -> Path:
    """Save a run of a torch module, for `compare` to take in its place. MindSpore is not needed.

    Args:
        reference: The torch module, on any device.
        inputs: As for `compare`.
        path: The folder to write. An earlier recording there is replaced.
        dtypes: The half precisions in which a port is to be judged. The one that the reference is
            in is always there, and so are both for a small model.
        progress: Told of each step as it begins.

    Raises:
        ParityError: Nothing was written.
    """
    return record_with(reference, inputs, path, dtypes, progress, None)


def record_with(
    reference: Any,
    inputs: Inputs,
    path: str | os.PathLike[str],
    dtypes: object,
    progress: Callable[[str], None],
    attach: Attach | None,
) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"record's third argument is the folder to write, not {path!r:.40}.")
    require_model("reference", reference)
    from parity.frameworks import half_torch
    from parity.frameworks.torch_side import TorchAdapter
    from parity.live import Live

    adapter = TorchAdapter(reference)
    live = Live(adapter, Feed.of(inputs, [adapter]))
    given = adapter.dtype or live.feed.dtype or "float32"
    asked = dtypes if isinstance(dtypes, list | tuple | set | frozenset) else [dtypes]
    halves = {*map(check_dtype, asked), given} & set(UNITS)
    for weight, tensor in adapter.tensors.items():
        if not weight.required and (dtype := adapter.dtype_of(tensor)) in UNITS:
            adapter.rounded_tables[weight] = dtype
    tables = half_torch.tables_before_cast(adapter)
    with writing(path) as writer:
        contents = Contents(writer.keep)
        maker = _Maker(live, contents, progress)
        declaration = attach(writer, maker.keep) if attach else None
        with half_torch.raised(adapter, tables) if given in UNITS else nullcontext():
            maker.index(given, halves, declaration).save(writer)
    return Path(path).expanduser()


class _Maker:
    def __init__(self, live: Live, contents: Contents, progress: Callable[[str], None]) -> None:
        self._live, self._contents, self._progress = live, contents, progress
        self._modules = {node: number for number, node in enumerate(live.root.walk())}
        self._weights = list(live.weights)
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._is_small = sum(weight.size for weight in live.weights) <= _SMALL_WEIGHTS

    def keep(self, array: Array) -> Stored:
        return self._contents.of(array).number, array.shape

    def index(self, given: str, halves: set[Any], declaration: Declaration | None) -> Index:
        from parity.recordings.transcribing import Transcriber, probed_calls

        live, modules, contents = self._live, self._modules, self._contents
        inputs = nesting.encode(live.feed.arguments, Given, lambda g: [self.keep(g.array), g.dtype])
        self._progress("recording the reference")
        journal = Journal(modules, self._number_of)
        recorder = Recorder(live.adapter, live.padding, contents, journal, operators=True)
        result = encode_result(recorder.run(live.feed))
        player = Player(
            journal.events, result, list(modules), self._weights, contents.all, live.padding
        )
        recording, measured = player.play(None), {}
        live.require_repeatable(recording)
        self._progress("writing down its steps")
        everything = player.play(CloseUp(_EVERY, _EVERY, math.inf))
        graph = Transcriber(live, everything, modules, self._number_of, self.keep).graph()
        for dtype in sorted(UNITS if self._is_small and _is_short(recording) else halves):
            self._progress(f"measuring its error in {dtype}")
            measured[dtype] = half_of(live, dtype, recording, probed_calls(recording), modules)
        rounding = live.rounding(player.play(None))
        self._progress("fingerprinting its weights")
        weights = [self._held(weight, measured) for weight in self._weights]
        return Index(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=versions("torch", "transformers"),
            device=live.adapter.device,
            dtype=given,
            modules=self._described(),
            weights=weights,
            shapes=[content.shape for content in contents.all],
            floating=[content.number for content in contents.all if content.floating],
            masks=[content.number for content in contents.all if content.is_mask],
            inputs=inputs,
            input_names=list(live.inputs),
            events=journal.events,
            result=result,
            graph=graph,
            spreads=rounding.tables,
            angles=rounding.angles,
            drift=rounding.layers,
            halves=measured,
            declaration=declaration,
        )

    def _number_of(self, weight: Weight) -> int:
        """A slice of a weight, which an operator took, joins the list."""
        if weight not in self._numbers:
            self._numbers[weight] = len(self._weights)
            self._weights.append(weight)
        return self._numbers[weight]

    def _held(self, weight: Weight, halves: Iterable[str]) -> Held:
        array = weight.read()
        dtypes = ("float32", *halves)
        prints = {dtype: print_of(weight.name, array, dtype, self.keep) for dtype in dtypes}
        is_vector = len(prints["float32"].lines) == 1
        is_slight = weight.size <= (_LARGEST_MATRIX if weight.required else _LARGEST_TABLE)
        kept = self.keep(array)[0] if self._is_small or is_vector or is_slight else None
        return Held(weight.name, weight.shape, weight.required, prints, kept)

    def _described(self) -> list[Module]:
        live = self._live
        with live.answering():
            return [
                Module(
                    node.path,
                    f"{node.kind.__module__}.{node.kind.__name__}",
                    self._modules[node.parent] if node.parent else None,
                    node.builtin,
                    [self._numbers[weight] for weight in node.weights],
                    live.rate_of(node),
                    sorted(live.rates_stated([node])),
                )
                for node in self._modules
            ]


def _is_short(recording: Recording) -> bool:
    return sum(value.size for value in recording.values) <= _SMALL_RUN

"""`compare`: record the reference, run the port against the recording, and judge it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from parity.capture.inputs import Feed, Inputs
from parity.capture.store import MEMORY
from parity.diagnosis.registry import Diagnoser, with_installed
from parity.environment import listing_emulated
from parity.errors import UsageError, require_mindspore
from parity.examination import Examination
from parity.frameworks.attributes import Snapshot
from parity.frameworks.devices import Device
from parity.judging.limits import Excuses, Limits, LimitTable, load_limits, select
from parity.judging.verdict import Excused
from parity.memory import check_memory, collector_paused
from parity.pairing.anchors import Pins
from parity.pairing.explicit import PathMapping, resolve
from parity.precision.noise import NoiseFloor
from parity.records import Weight
from parity.result import Result
from parity.runs.bench import Bench
from parity.runs.isolated import run_isolated
from parity.runs.oracle import Oracle
from parity.runs.trace import Plan

if TYPE_CHECKING:
    from parity.frameworks.mindspore_side import MindSporeAdapter

_KINDS = {
    "reference": ("torch_side", "torch.nn.Module"),
    "port": ("mindspore_side", "mindspore.nn.Cell"),
}


@listing_emulated
@collector_paused()
def compare(
    reference: Any,
    port: Any,
    inputs: Inputs | Feed | None = None,
    *,
    limits: Limits = (),
    mapping: PathMapping | None = None,
    excuse: Excuses | None = None,
    mode: str | None = None,
    dtype: object = None,
    diagnosers: Sequence[Diagnoser] = (),
    memory: int | str | None = None,
    name: str | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Result:
    """Compare a MindSpore cell with the torch module whose weights it holds, layer by layer.

    Args:
        reference: The torch module, or the folder in which `parity.record` saved its run.
        port: The MindSpore cell.
        inputs: A mapping of keyword arguments or a tuple of positional ones, for both models.
            A recording holds its own.
        limits: `Limit` rules, or TOML files of them, that override the default limits.
        mapping: Port paths to reference paths, for pairs that must not be found automatically.
        excuse: What may be missing without failing the comparison.
        mode: ``"graph"`` or ``"pynative"``. By default, the one that MindSpore is in.
        dtype: ``"float16"``, ``"bfloat16"`` or ``"float32"``, to which the port is cast for the
            call. By default it runs as it is. Half precision is judged by a measured noise floor.
        diagnosers: Your own known mistakes, tried before parity's.
        memory: The budget beyond the two models, in bytes or as ``"16GB"``; by default 4 GB.
            Activations past it go to a temporary file.
        name: What the result calls the port. By default, the name of its class.
        progress: Told of each step as it begins.

    Raises:
        ParityError: The models could not be compared. A port that differs raises nothing.
    """
    from parity.frameworks import compiling

    started = time.perf_counter()
    with ExitStack() as undo:
        theirs, ours = _sides(reference, port, inputs, check_memory(memory) or MEMORY, undo)
        causes = with_installed(diagnosers)
        rules = load_limits(limits)
        excused = resolve_excuses(excuse or Excuses(), theirs.weights, ours)
        reset = Snapshot(ours)
        undo.enter_context(compiling.in_mode(mode))
        working = undo.enter_context(theirs.working_in(dtype, ours))
        table = LimitTable(rules, ours.root, working.dtype, ours.device)
        progress("recording the reference")
        links = theirs.links(ours.tensors, working.dtype if working.is_half else None)
        theirs.require_weights(links, excused.weights)
        bench = Bench(ours, theirs.feed, theirs.padding, table, links)
        again = theirs.record
        bench.load(again())
        undo.callback(bench.unload)
        theirs.require_repeatable(bench.recording)
        pins = resolve(mapping or {}, ours.root, theirs.root, bench.anchors.calls_of)
        environment = partial(theirs.environment, ours, working.dtype)
        floor = NoiseFloor(theirs.errors_in, working.dtype) if working.is_half else None

        def examine() -> Result:
            if floor:
                progress(f"measuring the reference's error in {working.dtype}")
                _measure_floor(floor, bench, table, pins)
            anew = (lambda *close_up: floor.mark(again(*close_up))) if floor else again
            examination = Examination(bench, theirs, anew, excused, causes, progress)
            return examination.run(name or type(port).__name__, pins, environment, reset)

        result = examine()
        if floor and floor.draws_again(result):
            bench.unload()
            bench.load(again())
            result = examine()
    notes = [*result.notes, *working.notes, *theirs.remarks()]
    return replace(result, notes=notes, seconds=time.perf_counter() - started)


def _sides(
    reference: Any, port: Any, inputs: Inputs | Feed | None, memory: int, undo: ExitStack
) -> tuple[Oracle, MindSporeAdapter]:
    from parity.frameworks.mindspore_side import MindSporeAdapter

    if isinstance(reference, str | os.PathLike | Oracle):
        from parity.recordings.replay import Recorded

        require_model("port", port)
        ours = MindSporeAdapter(port)
        recorded = Recorded.of(reference)
        recorded.require_inputs(inputs, ours)
        return recorded, ours
    require_models(reference, port)
    if inputs is None:
        raise UsageError("Give inputs for the two models. Only a recording holds its own.")
    from parity.frameworks.parametrized import folded, foldings
    from parity.frameworks.torch_side import TorchAdapter
    from parity.live import Live

    ours = MindSporeAdapter(port)
    undo.enter_context(folded(foldings(reference, (weight.size for weight in ours.tensors))[0]))
    theirs = TorchAdapter(reference)
    return Live(theirs, Feed.of(inputs, (theirs, ours)), memory), ours


def _measure_floor(floor: NoiseFloor, bench: Bench, table: LimitTable, pins: Pins) -> None:
    """Give the recorded values their noise, and the bench the limits that follow from it."""
    floor.measure_free(bench.recording)
    bench.limits = table.above(floor.largest)
    floor.measure_isolated(bench.recording, run_isolated(bench, Plan(pins=pins)))
    bench.limits = table.above(floor.largest)


def assert_parity(
    reference: Any, port: Any, inputs: Inputs | None = None, **options: Any
) -> Result:
    """Like `compare`, but a port that differs raises AssertionError, which names the culprits."""
    __tracebackhide__ = True
    result = compare(reference, port, inputs, **options)
    if not result.passed:
        raise AssertionError(str(result))
    return result


def use_device(device: str) -> None:
    """Run MindSpore on ``cpu``, ``gpu`` or ``ascend[:N]``, deterministic and without TF32 or HF32.

    Call it once, before the port is built.
    """
    require_mindspore()
    from parity.frameworks import mindspore_side

    mindspore_side.use_device(Device.parse(device))


def require_models(reference: Any, port: Any) -> None:
    from parity.frameworks import mindspore_side, torch_side

    if mindspore_side.is_model(reference) and torch_side.is_model(port):
        raise UsageError(
            "The arguments are swapped: the reference is a MindSpore cell and the port is a torch "
            "module. Give the torch module first, as the reference, and the cell as the port."
        )
    require_model("reference", reference)
    require_model("port", port)


def require_model(side: str, model: Any) -> None:
    """It imports only that side's framework."""
    name, kind = _KINDS[side]
    if not import_module(f"parity.frameworks.{name}").is_model(model):
        found = "a class" if isinstance(model, type) else f"a {type(model).__name__}"
        is_recording = side == "reference" and isinstance(model, str | os.PathLike | Oracle)
        why = "A recording holds the forward pass alone, and only parity.compare takes one. "
        raise UsageError(
            f"The {side} must be an instance of {kind}, but it is {found}. {why * is_recording}"
            "Pass the built model, holding its weights."
        )


def resolve_excuses(excuse: Excuses, theirs: Iterable[Weight], ours: MindSporeAdapter) -> Excused:
    if not isinstance(excuse, Excuses):
        raise UsageError("excuse must be a parity.Excuses, such as Excuses(weights=['cls.*']).")
    weights = {weight.name for weight in (*theirs, *ours.tensors)}
    return Excused(
        weights=select(excuse.weights, weights, "weight of either model"),
        non_finite=select(
            excuse.non_finite, {node.path for node in ours.parts}, "cell of the port"
        ),
        dropout=select(excuse.dropout, {node.path for node in ours.parts}, "cell of the port"),
        outputs=excuse.outputs,
        empty_capture=excuse.empty_capture,
    )

"""What each rank does in MindSpore."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, nn

from parity import trees
from parity.capture.inputs import Feed
from parity.emulation.emulating import emulating_if
from parity.errors import UsageError
from parity.frameworks import mindspore_side
from parity.frameworks.adapter import Arguments, invoke
from parity.frameworks.devices import Device
from parity.frameworks.mindspore_side import MindSporeAdapter, to_numpy
from parity.gradients.objective import Objective
from parity.judging.source import Place, locate
from parity.ranks.declaration import DataParallel, Divided, Pipeline
from parity.ranks.joints import role_of
from parity.ranks.loading import fitted
from parity.ranks.mail import Seat
from parity.ranks.reports import Blueprint, Portion, Stepped, Taped
from parity.records import Array, Node
from parity.runs.tape import record_tape

_AVERAGING = partial(nn.DistributedGradReducer, mean=True)


def join(device: str) -> None:
    """MindSpore picks hccl, nccl or mccl by the device, and each rank's card by its local rank.

    The scheduler stays in this call until the ranks have gone.
    """
    mindspore_side.use_device(Device(Device.parse(device).kind))
    communication.init()


@contextmanager
def afresh() -> Iterator[None]:
    try:
        with mindspore_side.fresh_state("pynative"):
            yield
    finally:
        ms.reset_auto_parallel_context()


def built(build: Any, arguments: tuple[Any, ...], rank: int, ranks: int, lazy: bool = False) -> Any:
    """``lazy``: without the weights that it is about to be given."""
    asked = inspect.signature(build.__init__ if inspect.isclass(build) else build).parameters
    offered = {name: n for name, n in (("rank", rank), ("ranks", ranks)) if name in asked}
    with mindspore_side.uninitialised() if lazy else nullcontext():
        cell = build(*arguments, **offered)
    if not mindspore_side.is_model(cell):
        raise UsageError(f"What builds the port must return a mindspore.nn.Cell, not {cell!r:.60}.")
    return cell


def state_of(cell: Any) -> dict[str, Array]:
    """Tied weights are there under each of their names."""
    port = MindSporeAdapter(cell)
    arrays = {entry: port.own_values(entry) for entry in port.entries}
    return {name: array for e, array in arrays.items() for name in (e.name, *e.aliases)}


def _loaded(cell: Any, state: Mapping[str, Any] | None, rank: int, ranks: int) -> MindSporeAdapter:
    if state is not None:
        port = MindSporeAdapter(cell)
        port.load(fitted(port.entries, state, rank, ranks).items(), ())
    port = MindSporeAdapter(cell)
    if port.dtype not in (None, "float32"):
        raise UsageError(f"Ranks are compared in float32, and this port is built in {port.dtype}.")
    return port


def tape_pass(
    blueprint: Blueprint, way: Divided, arguments: Arguments, names: Sequence[str], seat: Seat
) -> Taped:
    """``names``: those of the reference's positional parameters."""
    rank, ranks = seat.rank, seat.ranks
    with emulating_if(blueprint.emulate) as emulated:
        with seat.at_home():
            state = blueprint.state
            cell = built(blueprint.build, blueprint.arguments, rank, ranks, state is not None)
            own = way.weights(dict(state or {}), rank, ranks) if way.weights else None
        if way.weights and not isinstance(own, Mapping):
            raise UsageError(f"The weights function returned {own!r:.40}. Return a dict of arrays.")
        port = _loaded(cell, own, rank, ranks)
        if isinstance(way, Pipeline):
            arguments = _for_stage(port, seat.take_over() if rank else (), arguments, names)
        else:
            seat.meet()
        given = Feed.of_arguments(arguments, ()).for_model(port)
        results = []
        top = record_tape(port, lambda: results.append(invoke(cell, given)))
    result = trees.rebuild(results[0], _plain)
    if isinstance(way, Pipeline):
        seat.hand_on(result)
    called_at = {take.node: take for take in reversed(list(top.walk())[1:])}
    places = _detach(port, called_at, with_weights=True)
    return Taped(port.root, places, seat.device, sorted(emulated), top, result)


def _plain(_: trees.Slot, leaf: Any) -> Any:
    return to_numpy(leaf).copy() if isinstance(leaf, ms.Tensor) else leaf


def _for_stage(
    port: MindSporeAdapter, handed: Any, inputs: Arguments, names: Sequence[str]
) -> Arguments:
    """What the stage before it gave, and then those of the model's inputs that it names."""
    spread = dict(enumerate(handed)) if isinstance(handed, tuple | list) else {0: handed}
    arguments: Arguments = dict(handed) if isinstance(handed, Mapping) else spread
    if not arguments and any(isinstance(key, int) for key in inputs):
        return inputs
    parameters = inspect.signature(port.model.construct).parameters
    is_open = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    taken = {*arguments, *list(parameters)[: sum(isinstance(key, int) for key in arguments)]}
    by_name = {dict(enumerate(names)).get(key, key): given for key, given in inputs.items()}
    for name, given in by_name.items():
        if isinstance(name, str) and name not in taken and (is_open or name in parameters):
            arguments[name] = given
    return arguments


class _WithLoss(nn.Cell):
    """Takes the batch's members one after another, as MindSpore's training cells give them."""

    def __init__(self, network: Any, keys: list[Any], loss: Callable[[Any], Any]) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        self.keys = keys
        self.loss_of = loss

    def construct(self, *batch: Any) -> Any:
        return self.loss_of(invoke(self.network, dict(zip(self.keys, batch, strict=True))))


class _Learner:
    def __init__(self, port: MindSporeAdapter, way: DataParallel, portion: Portion) -> None:
        self.port = port
        self.parameters = {e.name: t for e, t in port.entries.items() if e.trainable}
        if not self.parameters:
            raise UsageError("The port has no trainable parameter, so no gradient to average.")
        given = Feed.of_arguments(portion.arguments, ()).for_model(port)
        self.batch = tuple(given.values())
        objective = Objective(way.loss, port, port)

        def loss(result: Any) -> Any:
            return objective.of_port(portion.expected, result) * portion.weight

        self.network = _WithLoss(port.model, list(given), loss)

    def gradients(self) -> Any:
        weights = ms.ParameterTuple(self.parameters.values())
        return self.port.perform(lambda: ms.grad(self.network, None, weights)(*self.batch))

    def by_name(self, tensors: Any) -> dict[str, Array]:
        return {name: to_numpy(t).copy() for name, t in zip(self.parameters, tensors, strict=True)}


def train_step(
    blueprint: Blueprint, way: DataParallel, portions: Sequence[Portion], rate: float, seat: Seat
) -> Stepped:
    with emulating_if(blueprint.emulate) as emulated:
        with seat.at_home():
            cell = built(blueprint.build, blueprint.arguments, 0, 1, lazy=True)
        port = _loaded(cell, blueprint.state, 0, 1)
        learner = _Learner(port, way, portions[seat.rank])
        parameters = list(learner.parameters.values())
        before = learner.by_name(parameters)
        seat.meet()
        gradients = learner.gradients()
        local = learner.by_name(gradients)
        optimizer = nn.SGD(parameters, rate)
        if way.step:
            step = way.step(learner.network, optimizer)
            with port.uncompiled():  # the loss is plain Python
                port.perform(lambda: step(*learner.batch), what="the training step")
        else:
            reducer = (way.reducer or _AVERAGING)(optimizer.parameters)
            port.perform(lambda: optimizer(tuple(reducer(gradients))), what="the gradient reducer")
        after = learner.by_name(parameters)
    places = _detach(port, {}, with_weights=False)
    return Stepped(port.root, places, seat.device, sorted(emulated), local, before, after)


def gradients_alone(cell: Any, way: DataParallel, portion: Portion) -> dict[str, Array]:
    """A rank's own gradients, computed in this process."""
    learner = _Learner(MindSporeAdapter(cell), way, portion)
    return learner.by_name(learner.gradients())


def _detach(
    port: MindSporeAdapter, takes: Mapping[Node, Any], with_weights: bool
) -> dict[str, tuple[Place | None, Place | None]]:
    """Make the nodes plain, so that they can be sent. The result is where their code is."""
    found: dict[Any, tuple[Place | None, Place | None]] = {}
    places = {}
    for node in port.parts:
        key = (role_of(node), node.kind, node.parent and node.parent.kind)
        if key not in found:
            code = locate(node, takes.get(node), None, False)
            found[key] = code, code if node.builtin else locate(node, takes.get(node), None, True)
        places[node.path] = found[key]
    for node in port.parts:
        node.kind = _namesake(tuple(base.__name__ for base in node.kind.__mro__[:-1]))
        for weight in node.weights:
            weight.read = partial(np.asarray, weight.read() if with_weights else ())
    return places


@cache
def _namesake(names: tuple[str, ...]) -> type:
    """An empty class that limits select as they would the real one."""
    return type(names[0], (_namesake(names[1:]),), {}) if names else object

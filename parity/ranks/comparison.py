"""`compare_ranks`: launch the port on several processes, and compare it with its reference."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, overload

from parity.capture.inputs import Feed, Inputs
from parity.comparison import require_models
from parity.errors import UsageError
from parity.judging.limits import Excuses, Limits, load_limits
from parity.loading import load_weights
from parity.migration.mapping import Rules, WeightMapping
from parity.options import RANK_TIMEOUT
from parity.ranks import averaging, divided
from parity.ranks.cluster import Cluster
from parity.ranks.declaration import DataParallel, Parallel, named, require_function
from parity.ranks.subject import Subject
from parity.result import Result

Build = Callable[[], Any] | None
_DEFAULT = DataParallel()


@overload
def compare_ranks(
    reference: Any, port: Build, inputs: Inputs, parallel: Parallel = ..., **options: Any
) -> Result: ...


@overload
def compare_ranks(
    reference: Any, port: Build, inputs: Inputs, parallel: Sequence[Parallel], **options: Any
) -> list[Result]: ...


def compare_ranks(  # type: ignore[misc]
    reference: Any,
    port: Build,
    inputs: Inputs,
    parallel: Parallel | Sequence[Parallel] = _DEFAULT,
    *,
    ranks: int = 2,
    device: str | None = None,
    weights: Rules | None = None,
    limits: Limits = (),
    excuse: Excuses | None = None,
    timeout: float = RANK_TIMEOUT,
    name: str | None = None,
) -> Result | list[Result]:
    """Run a port on several ranks with msrun, and compare it with a torch module on one process.

    Args:
        reference: The torch module, holding its weights.
        port: A class or function that builds the port for one process. parity loads its weights.
            With None, the ranks' weights are taken from the reference's state dict.
        inputs: As for `compare`.
        parallel: A `DataParallel`, `TensorParallel` or `Pipeline`. A list of them runs in one
            launch and gives a list of results.
        ranks: How many processes to launch, on this machine.
        device: The ranks' cards, or the first of them. By default, the one that MindSpore is on.
        weights: Rules for `load_weights`.
        limits, excuse: As for `compare`.
        timeout: How many seconds the ranks may take over one comparison.
        name: What the results call the port. By default, the name of the reference's class.

    Raises:
        ParityError: The models could not be compared, or a rank raised, died or hung.
    """
    from parity.frameworks import mindspore_side, ranks_mindspore, torch_side

    ways = named(parallel)
    if not torch_side.is_model(reference):
        raise UsageError(
            f"The reference must be an instance of torch.nn.Module, not {reference!r:.60}."
        )
    if port is not None:
        require_function(port, "compare_ranks' port")
    elif any(isinstance(way, DataParallel) for way in ways.values()):
        raise UsageError("Data parallel runs the whole port on each rank. Give what builds it.")
    if not isinstance(excuse, Excuses | None):
        raise UsageError("excuse must be a parity.Excuses, such as Excuses(weights=['cls.*']).")
    rules, theirs = load_limits(limits), torch_side.TorchAdapter(reference)
    feed = Feed.of(inputs, (theirs,)) if port is None else None
    with Cluster(ranks, device or mindspore_side.current_device(), timeout) as cluster:
        cell, mapping = None, WeightMapping()
        if port is not None:
            cell = ranks_mindspore.built(port, (), 0, 1)
            require_models(reference, cell)
            feed = Feed.of(inputs, (theirs, mindspore_side.MindSporeAdapter(cell)))
            cluster.start()
            mapping = load_weights(reference, cell, inputs, weights)
        assert feed
        subject = Subject(theirs, feed, port, (), cell, lambda: mapping, rules, excuse or Excuses())
        title = name or type(reference).__name__
        results = [
            compare_way(title_of(title, word, ranks), subject, way, cluster)
            for word, way in ways.items()
        ]
    return results if isinstance(parallel, list | tuple) else results[0]


def title_of(subject: str, word: str, ranks: int) -> str:
    return f"{subject}-{word}-{ranks}-ranks"


def compare_way(name: str, subject: Subject, way: Parallel, cluster: Cluster) -> Result:
    if subject.reference.dtype not in (None, "float32"):
        raise UsageError(
            f"Ranks are compared in float32, and the reference is in {subject.reference.dtype}. "
            "Call .float() on it."
        )
    started = time.perf_counter()
    if isinstance(way, DataParallel):
        result = averaging.compare_step(name, subject, way, cluster)
    else:
        result = divided.judge(name, subject, way, divided.tape(subject, way, cluster))
    return replace(result, seconds=time.perf_counter() - started)

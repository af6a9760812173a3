"""Run a declared port on several ranks. pytest and the command line both do."""

from __future__ import annotations

import gc
from dataclasses import replace

from parity.capture.inputs import Feed
from parity.emulation.emulating import emulating_if
from parity.errors import UsageError
from parity.harness.cases import Case, Settings
from parity.harness.loading import transfer_for
from parity.harness.port import Port
from parity.harness.references import port_config_of
from parity.judging.limits import Excuses, load_limits
from parity.ranks.cluster import Cluster
from parity.ranks.comparison import compare_way, title_of
from parity.ranks.declaration import DataParallel, Parallel, named
from parity.ranks.subject import Subject
from parity.result import Result


def ways_of(port: Port) -> dict[str, Parallel]:
    """Those that it declares, and data parallel unless it declares that or is never trained."""
    if port.parallel is False:
        return {}
    ways = named(port.parallel or [])
    if port.training is False or any(isinstance(way, DataParallel) for way in ways.values()):
        return ways
    return named([DataParallel(), *ways.values()])


def require_plain(settings: Settings) -> None:
    if settings.mode == "graph" or settings.dtype not in (None, "float32") or settings.recordings:
        raise UsageError(
            "Ranks are compared in PyNative and float32, with the reference itself. Leave out "
            "--mode, --dtype and --recordings."
        )


def compare_case(case: Case, word: str, cluster: Cluster, settings: Settings) -> Result:
    from parity.frameworks import mindspore_side, torch_side

    require_plain(settings)
    declared, way = case.port, ways_of(case.port)[word]
    if isinstance(way, DataParallel) and not way.loss and declared.training:
        way = replace(way, loss=declared.training.loss)
    cluster.start()
    if case.pretrained:
        gc.collect()  # the records of the comparison before it hold both models
    with mindspore_side.fresh_state(), torch_side.one_thread(), emulating_if(settings.emulate):
        reference, cell, inputs = case.build_unloaded()
        mapping = case.load(reference, cell, inputs)
        config = port_config_of(declared, reference.config if case.pretrained else declared.config)
        theirs = torch_side.TorchAdapter(
            reference.to(torch_side.find_device(settings.reference_device))
        )
        subject = Subject(
            reference=theirs,
            feed=Feed.of(inputs, (theirs, mindspore_side.MindSporeAdapter(cell))),
            build=declared.port,
            arguments=() if config is None else (config,),
            cell=cell,
            find_mapping=lambda: mapping or transfer_for(declared, reference, cell, inputs).mapping,
            limits=[*load_limits(declared.limits), *settings.limits],
            excuse=declared.excuse or Excuses(),
            emulate=settings.emulate,
        )
        return compare_way(title_of(case.name, word, cluster.ranks), subject, way, cluster)

"""The final outputs of one free pass, and what `compare` is told if they are in doubt."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import Padding
from parity.frameworks.adapter import Adapter
from parity.harness.port import Port
from parity.judging.limits import Limit, load_limits
from parity.judging.measure import measure
from parity.pairing.outputs import align
from parity.records import Array, Opaque, Value

_PLAIN = (bool, int, float, str, bytes, type(None))


@dataclass(frozen=True)
class Outputs:
    result: Any
    tensor_type: type
    arrays: dict[trees.Slot, Array]


def outputs_of(model: Adapter, feed: Feed) -> Outputs:
    result = model.run(feed.for_model(model))
    tensors = trees.leaves(result, model.tensor_type)
    return Outputs(result, model.tensor_type, {s: model.to_numpy(t).copy() for s, t in tensors})


def final_error(
    expected: Outputs, given: Outputs, padding: Padding, is_excused: Callable[[str], bool]
) -> tuple[float, dict[trees.Slot, trees.Slot]]:
    """The worst error, and the port's output for each of the reference's."""

    def outline(tree: Any, slot: trees.Slot) -> Any:
        if isinstance(tree, expected.tensor_type):
            array = expected.arrays[slot]
            floating = array.dtype.kind in "fc"
            hidden = padding.hidden(array.shape, floating)
            return Value(lambda: array, array.shape, floating, None, 0, 0, slot, hidden)
        if (members := trees.branches(tree)) is None:
            return tree if isinstance(tree, _PLAIN) else Opaque(type(tree).__name__)
        return {key: outline(member, (*slot, key)) for key, member in members}

    aligned = align(outline(expected.result, ()), given.result, given.tensor_type)
    pairs = [p for p in aligned.pairs if p.name not in aligned.mismatches and p.value.size]
    errors = [measure(given.arrays[pair.slot], pair.value).error for pair in pairs]
    if not all(map(is_excused, aligned.mismatches)) or any(map(math.isnan, errors)):
        errors = [math.inf]
    return max(errors, default=math.inf), {pair.value.label: pair.slot for pair in pairs}


def options_for(
    declared: Port, more: Iterable[Limit], theirs: Adapter, ours: Adapter
) -> dict[str, Any]:
    """The declared options, less those for what this case lacks, such as a deeper layer."""
    cells = [node.path for node in ours.parts]
    modules = [node.path for node in theirs.parts]
    limits = [*load_limits(declared.limits), *more]
    excuse = declared.excuse and replace(
        declared.excuse,
        weights=_matching(
            declared.excuse.weights, [w.name for w in (*theirs.tensors, *ours.tensors)]
        ),
        non_finite=_matching(declared.excuse.non_finite, cells),
        dropout=_matching(declared.excuse.dropout, cells),
    )
    mapping = {
        path: origin
        for path, origin in (declared.mapping or {}).items()
        if not (_lacks(path, cells) or (isinstance(origin, str) and _lacks(origin, modules)))
    }
    return {
        "limits": [rule for rule in limits if any(map(rule.selects, ours.parts))],
        "excuse": excuse,
        "mapping": mapping,
        "diagnosers": declared.diagnosers,
        "name": declared.name,
    }


def _matching(patterns: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    return tuple(p for p in patterns if any(fnmatchcase(name, p) for name in names))


def _lacks(path: str, paths: Collection[str]) -> bool:
    return not any(fnmatchcase(known, path) for known in paths)

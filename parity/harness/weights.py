"""Compare weights: of two models, of a declared port, or of two checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from parity.conversion.applying import made
from parity.conversion.backward import port_keys
from parity.conversion.differences import WeightDifferences, differences, listed
from parity.conversion.forward import Forward
from parity.conversion.models import guess_of
from parity.conversion.reading import Place, open_checkpoint
from parity.conversion.tensors import FLOATS, main_dtype, parse_dtype
from parity.errors import CheckpointError, ParityError, UsageError
from parity.harness.counterparts import Counterparts
from parity.migration.mapping import Rules, WeightMapping
from parity.migration.sources import KEEP, Source, Term
from parity.wording import some

if TYPE_CHECKING:
    from parity.harness.cases import Case
    from parity.judging.limits import Excuses


class NoMappingError(UsageError):
    """A port loads its weights by its own means, and no mapping that does the same is found."""


def compare_weights(
    reference: Any,
    port: Any,
    mapping: Rules | None = None,
    *,
    dtype: object = None,
    excuse: Excuses | None = None,
    name: str | None = None,
) -> WeightDifferences:
    """How the weights of a MindSpore cell differ from those of its torch reference.

    Args:
        mapping: What `load_weights` returned, its file, or a dict of rules. A weight that has no
            rule is compared with the reference's of the same name.
        dtype: The dtype that the port's floats should have. By default, the reference's.
        excuse: Its ``weights`` may be missing or unused.
    """
    from parity.comparison import require_models
    from parity.frameworks import mindspore_weights, parametrized, torch_weights

    require_models(reference, port)
    ours = mindspore_weights.inventory(port)
    ruled = WeightMapping.of(mapping).for_port([*ours.aliases, *ours.tensors])
    wanted = {*(ours.tensors.keys() - ruled), *(n for rule in ruled.values() for n in rule.names)}
    with parametrized.folded([w for w in parametrized.computed_in(reference) if w.name in wanted]):
        theirs = torch_weights.inventory(reference)
    given = theirs.under_all_names()
    sources = {path: Source((Term(path),)) for path in ours.tensors if path in given}
    for path, source in ruled.items():
        sources[ours.aliases.get(path, path)] = source
    fill_dtype, unset = main_dtype(given.values()), mindspore_weights.without_values(port)
    expected, found = {}, []
    for path, held in ours.tensors.items():
        source = sources.get(path, KEEP)
        if absent := [origin for origin in source.names if origin not in given]:
            found += listed("missing", [path], f"needs {some(absent)}, which the reference lacks")
        elif source == KEEP:
            found += listed("missing", {path} & ours.trainable, "has no source in the reference")
        elif path in unset:
            found += listed("missing", [path], "was never given a value")
        else:
            expected[path] = made(source, given, fill_dtype if source.names else held.dtype)
    read = {theirs.aliases.get(origin, origin) for s in sources.values() for origin in s.names}
    unused = [origin for origin in theirs.tensors if origin not in read]
    found += listed("unused", filter(theirs.trainable.__contains__, unused), "is not in the port")
    patterns = excuse.weights if excuse else ()
    names = {**ours.aliases, **theirs.aliases}
    excused = [
        difference.name
        for difference in found
        for spelt in (difference.name, *(a for a in names if names[a] == difference.name))
        if any(fnmatchcase(spelt, pattern) for pattern in patterns)
    ]
    groups = {
        "Excused": list(dict.fromkeys(excused)),
        "Buffers of the reference that the port does not hold": [
            n for n in unused if n not in theirs.trainable and given[n].dtype in FLOATS
        ],
    }
    return WeightDifferences(
        name or type(port).__name__,
        len(expected),
        (
            *(difference for difference in found if difference.name not in excused),
            *differences(expected, ours.tensors, parse_dtype(dtype)),
        ),
        tuple(f"{words}: {some(listing)}." for words, listing in groups.items() if listing),
    )


def compare_checkpoints(
    known: Counterparts, source: Place, converted: Place, dtype: object = None
) -> WeightDifferences:
    """How a MindSpore checkpoint differs from what converting the reference's would give."""
    floats, ours = parse_dtype(dtype), open_checkpoint(converted)
    theirs = open_checkpoint(source)
    if theirs.framework == "mindspore" or ours.framework == "torch":
        raise UsageError("Give the reference's checkpoint first, and the MindSpore one second.")
    # The mapping that the checkpoint keeps may be the very fault, so a port goes by its own.
    origin = ours.origin if known.port is None else None
    if origin and origin.mapping.is_guess and known.mapping is None:
        raise CheckpointError(
            f"{converted} was converted with a mapping that was found on a faulty port, and may "
            "hold weights in the wrong place. Mend the port, and give it with --port to judge the "
            "file by its mapping, or convert again."
        )
    models = known.models(source, origin).for_checkpoint(theirs.tensors)
    models.require_no_guess()
    there = Forward.of(theirs, models)
    if not there.absent:
        there.require_active_rules()
    doubts = there.models.require_right_rules(there.sources, there.read)
    mapping, port = there.models.mapping, there.models.port
    keys = port_keys(ours, mapping)
    held = {path: ours.tensors[key] for path, key in keys.items()}
    absent = [p for p in there.tensors if p not in held and (not port or p in port.saved_as)]
    placed = {keys[p] for p in (*there.tensors, *there.kept) if p in keys}
    found = [
        *listed("missing", absent, f"is not in {converted}"),
        *listed("missing", there.absent, f"is not in {source}"),
        *listed("missing", there.unruled, "has no rule in the mapping"),
        *listed("unused", there.unplaced, f"is in {source}, and no rule reads it"),
        *listed(
            "unused",
            (key for key in ours.tensors if key not in placed),
            f"is in {converted}, and nothing in {source} stands for it",
        ),
        *differences(there.tensors, held, floats),
    ]
    compared = len(there.tensors.keys() & held.keys())
    return WeightDifferences(str(converted), compared, tuple(found), (*there.notes(), *doubts))


@dataclass(frozen=True)
class Weights:
    """What became of a case's weights."""

    mapping: WeightMapping
    differences: WeightDifferences
    is_loaded_by_mapping: bool
    """Otherwise the declaration loads the port in its own way, and the mapping is a second one."""
    guess: str = ""
    """Why it proves nothing that no weight differs."""

    @classmethod
    def of(cls, case: Case, dtype: object = None) -> Weights:
        from parity.frameworks import mindspore_side, torch_side
        from parity.harness.mappings import stays_a_guess

        with mindspore_side.fresh_state(), torch_side.one_thread():
            reference, port, inputs = case.build_unloaded()
            used = case.load(reference, port, inputs)
            try:
                mapping = used or _search(reference, case.build_unloaded()[1], inputs)
            except ParityError as error:
                raise NoMappingError(
                    f"Port {case.port.name!r} loads its weights in its own way, and no mapping "
                    f"was found to check them by. {error}"
                ) from error
        excuse = case.port.excuse
        found = compare_weights(
            reference, port, mapping, dtype=dtype, excuse=excuse, name=case.name
        )
        is_guess = used is not None and found.passed and stays_a_guess(case, used)
        return cls(mapping, found, used is not None, guess_of(mapping) * is_guess)


def _search(reference: Any, port: Any, inputs: Any) -> WeightMapping:
    from parity.loading import Transfer

    return Transfer(reference, port, inputs, None, keep_names=True).mapping

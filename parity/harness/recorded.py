"""Record a declared port's reference, and build the port again from that recording alone."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np

from parity import reproducing, trees
from parity.configs.reading import config_of, is_config
from parity.conversion.reading import TORCH_SUFFIXES, open_checkpoint
from parity.conversion.tensors import FLOATS, Tensor
from parity.errors import CheckpointError, StorageError
from parity.harness.loading import load_function
from parity.migration.mapping import WeightMapping
from parity.migration.sources import KEEP
from parity.recordings.folder import Writer
from parity.recordings.index import Declaration, Saved
from parity.recordings.making import Keep, record_with
from parity.recordings.prints import checksum_of
from parity.recordings.replay import Recorded
from parity.records import Array
from parity.wording import some

if TYPE_CHECKING:
    from parity.harness.cases import Case, Progress, Settings

_MAPPING = "mapping.toml"
_LARGE = 1 << 16
"""A weight of more numbers is not copied from a checkpoint that holds it."""


def place_of(case: Case, folder: Path) -> Path:
    return folder / quote(case.name, safe="[]")


def record_case(
    case: Case, folder: Path, settings: Settings, dtypes: object, whole: bool, progress: Progress
) -> Path:
    """``whole``: copy a checkpoint's weights in too, so that a replay needs nothing else."""
    from parity.frameworks import torch_side

    with case.prepared(settings):
        progress("building the models")
        reference, port, inputs = case.build_unloaded()
        mapping = case.load(reference, port, inputs)
        del port
    reference = reference.to(torch_side.find_device(settings.reference_device))
    declared = case.port
    config = reference.config if case.pretrained else declared.config

    def attach(writer: Writer, keep: Keep) -> Declaration:
        if mapping is not None:
            writer.add_text(_MAPPING, str(mapping))
        elsewhere = _by_numbers(declared.pretrained) if case.pretrained and not whole else {}
        adapter, state = torch_side.TorchAdapter(reference), []
        for entry, tensor in adapter.entries.items() if declared.weights is not None else ():
            array = adapter.to_numpy(tensor)
            checksum = checksum_of(array)
            source = elsewhere.get((entry.shape, checksum)) or keep(array)[0]
            state.append(Saved([entry.name, *entry.aliases], entry.shape, checksum, source))
        fields = config.to_dict() if is_config(config) else None
        return Declaration(fields, _plain_fields(declared.config), state)

    return record_with(reference, inputs, place_of(case, folder), dtypes, progress, attach)


def replayed(case: Case, folder: Path) -> tuple[Recorded, Any]:
    """The recording, and the port with its weights."""
    place, declared = place_of(case, folder), case.port
    if not place.is_dir():
        options = ["--pretrained"] * (case.pretrained and not case.title)
        command = reproducing.command("record", [case.spec or declared.name], options)
        raise StorageError(
            f"{folder} has no recording of {case.name!r}. Make it with `{command}` where torch is "
            "installed, and copy it there."
        )
    recorded = Recorded(place)
    saved = recorded.index.declaration
    if saved is None:
        raise StorageError(
            f"{place} holds no weights for the port, since parity.record made it. Make it with the "
            "command `parity record`, or load the port yourself and call parity.compare on it."
        )
    now = _plain_fields(None if case.pretrained else declared.config)
    if changed := [
        name for name in now.keys() & saved.declared if now[name] != saved.declared[name]
    ]:
        raise StorageError(
            f"The recording {place} was made with another config: {some(sorted(changed))} has "
            "changed in the declaration since. Record again."
        )
    config = declared.config
    if saved.config and (case.pretrained or config is None):
        config = config_of(saved.config, place, type(config) if is_config(config) else None)
    port = case.port_on(copy.deepcopy(config))
    state = _state_of(recorded, saved, declared.pretrained)
    if callable(declared.weights):
        with case.running("port", "the weights function"):
            load_function(declared, port, {name: read() for name, read in state.items()})
    elif declared.weights is not None:
        found = _MAPPING in recorded.folder.files
        mappings = [recorded.folder.file(_MAPPING)] * found
        _load(port, [*map(WeightMapping.of, (*mappings, declared.weights))], state, place)
    return recorded, port


def _plain_fields(config: Any) -> dict[str, Any]:
    fields = config.to_dict() if is_config(config) else getattr(config, "__dict__", config)
    found = trees.leaves(fields, (bool, int, float, str))
    return {trees.spell(slot): leaf for slot, leaf in found if slot != ("transformers_version",)}


def _as_float32(name: str, tensor: Tensor) -> Array:
    return tensor.to("float32", name).read()


def _by_numbers(source: Any) -> dict[tuple[tuple[int, ...], int], str]:
    """The large tensors of a checkpoint that can be read without torch."""
    with suppress(CheckpointError):
        checkpoint = open_checkpoint(source)
        if not any(file.suffix in TORCH_SUFFIXES for file in checkpoint.files):
            return {
                (tensor.shape, checksum_of(_as_float32(name, tensor))): name
                for name, tensor in checkpoint.tensors.items()
                if tensor.dtype in FLOATS and tensor.size > _LARGE
            }
    return {}


def _state_of(
    recorded: Recorded, saved: Declaration, source: Any
) -> dict[str, Callable[[], Array]]:
    tensors = cache(lambda: open_checkpoint(source).tensors)

    def read(entry: Saved) -> Array:
        if isinstance(entry.source, int):
            return recorded.read((entry.source, entry.shape))
        tensor = tensors().get(entry.source)
        array = _as_float32(entry.source, tensor) if tensor else np.empty(0)
        if array.shape != entry.shape or checksum_of(array) != entry.checksum:
            raise StorageError(
                f"The recording {recorded.folder.path} was made with other weights: {entry.source} "
                f"of {source} is not what the reference held. Use the checkpoint that it had, or "
                "record again."
            )
        return array

    return {name: partial(read, entry) for entry in saved.state for name in entry.names}


def _load(
    port: Any, mappings: list[WeightMapping], state: Mapping[str, Callable[[], Array]], place: Path
) -> None:
    """A later mapping's rules hold over an earlier one's."""
    from parity.frameworks.mindspore_side import MindSporeAdapter

    adapter = MindSporeAdapter(port)
    entries = {name: entry for entry in adapter.entries for name in (entry.name, *entry.aliases)}
    sources = {
        entries[n]: rule for rules in mappings for n, rule in rules.for_port(entries).items()
    }

    def arrays() -> Any:
        for entry in adapter.entries:
            rule = sources.get(entry, None if entry.trainable else KEEP)
            if rule == KEEP:
                continue
            is_whole = rule and state.keys() >= set(rule.names)
            array = rule.make(lambda name: state[name]()) if rule and is_whole else None
            if array is None or array.shape != entry.shape:
                raise StorageError(
                    f"The weight mapping in {place} has no rule that fits {entry.name}, so the "
                    "port has changed since. Record again, or declare a rule for it with weights=."
                )
            yield entry, array

    adapter.load(arrays(), ())

"""Convert a case's weights there and back, with each framework's own loader at each end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.conversion import safetensors_format
from parity.conversion.models import Models, Reference
from parity.conversion.reading import PORT_SUFFIXES, WEIGHTS_FILE, open_checkpoint
from parity.conversion.targets import Target
from parity.conversion.tensors import DTYPES, Tensors, same_bits
from parity.conversion.writing import write
from parity.frameworks import mindspore_weights, torch_weights, transformers_weights
from parity.harness.cases import Case
from parity.harness.counterparts import plain_fields
from parity.harness.weights import compare_weights
from parity.migration.mapping import WeightMapping
from parity.wording import some


def faults(case: Case, mapping: WeightMapping, folder: Path) -> Iterator[str]:
    """What goes wrong in either format. ``folder`` is an empty one to work in."""
    mapping = replace(mapping, is_guess=False, dropped=())  # the other suites judge those
    model, port, _ = case.build_unloaded()
    is_pretrained = type(model) is case.port.reference and transformers_weights.is_stock(model)
    weights, original = torch_weights.inventory(model), Target(folder / "original")
    if is_pretrained:
        transformers_weights.save_pretrained(model, original.path)
        models = Models(
            mapping, plain_fields(model.config), transformers_weights.reference_of(model)
        )
    else:
        storable = {name: t for name, t in weights.tensors.items() if t.dtype in DTYPES}
        original.write(safetensors_format.encode(storable, {"format": "pt"}))
        models = Models(mapping, None, Reference(type(model).__name__, weights))
    models = replace(models, is_found=True)
    for suffix in PORT_SUFFIXES:
        port = port if suffix == PORT_SUFFIXES[0] else case.build_unloaded()[1]
        models = models.with_port(mindspore_weights.inventory(port))
        there, back = folder / f"port{suffix}", folder / f"back-from-{suffix[1:]}"
        write(open_checkpoint(original.path), models, Target(there), None, lambda step: None)
        yield from _loading_faults(model, port, models, there)
        converted = open_checkpoint(there)
        assert converted.origin
        kept = Models(converted.origin.mapping, converted.origin.config)
        write(converted, kept, Target(back), None, lambda step: None)
        returned = _returned(type(model) if is_pretrained else None, back)
        given = weights.under_all_names()
        if changed := [
            name
            for name in converted.origin.keys
            if name not in returned or not same_bits(given[name], returned[name])
        ]:
            yield f"After the way back from {suffix}, {some(changed)} are not the same bits."


def _loading_faults(reference: Any, port: Any, models: Models, path: Path) -> Iterator[str]:
    assert models.port
    saved_as, sources = models.port.saved_as, models.mapping.for_port(models.port.tensors)
    filled = [name for name in saved_as if name in sources and sources[name].parts]
    unloaded, unused = mindspore_weights.load_plainly(port, path)
    if unloaded := [saved_as[name] for name in filled if saved_as[name] in unloaded]:
        yield f"load_param_into_net finds no {some(unloaded)} in the {path.suffix} file."
    if unused := [name for name in unused if name not in sources or name in saved_as]:
        yield f"load_param_into_net does not use {some(unused)} in the {path.suffix} file."
    unequal = compare_weights(reference, port, models.mapping).names("values")
    if unequal := [name for name in unequal if name in filled]:
        yield f"Loaded from the {path.suffix} file, {some(unequal)} are not the reference's."


def _returned(kind: Any, folder: Path) -> Tensors:
    if kind is None:
        return torch_weights.read_safetensors(folder / WEIGHTS_FILE)
    return torch_weights.inventory(
        transformers_weights.from_pretrained(kind, folder)
    ).under_all_names()

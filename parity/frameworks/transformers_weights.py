"""What ``from_pretrained`` would load from a checkpoint, by transformers' own tables."""

from __future__ import annotations

import copy
import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from parity.configs.reading import CONFIG_FILE, config_of, quietly
from parity.conversion.models import Loaded, Reference
from parity.conversion.tensors import Tensor, Tensors
from parity.errors import CheckpointError, summarise
from parity.frameworks.torch_weights import bits_of, inventory, unwrap, without_values
from parity.records import Array

_HAS_TABLES = bool(importlib.util.find_spec("transformers.conversion_mapping"))
"""Before version 5, transformers changes only a prefix and the old names of LayerNorm."""
_STACKS_KEPT = 2
"""A port with a list of experts reads a layer's stacks in turn, once for each expert."""


def is_pretrained(model: Any) -> bool:
    return isinstance(model, transformers.PreTrainedModel)


def is_stock(model: Any) -> bool:
    """Whether transformers wrote its class, which can then be relied on to save and load."""
    return is_pretrained(model) and type(model).__module__.startswith("transformers.")


def reference_of(model: Any) -> Reference:
    """For any torch module."""
    if _HAS_TABLES and is_pretrained(model):
        return _Pretrained(type(model).__name__, inventory(model), model)
    return Reference(type(model).__name__, inventory(model))


def candidates(fields: dict[str, Any]) -> Iterator[Reference]:
    """The config's base model, and the classes that it names. No code from the hub is run."""
    config = config_of(fields, CONFIG_FILE)
    bases = transformers.MODEL_MAPPING.get(type(config), ())
    named: list[Any] = [
        getattr(transformers, str(name), None) for name in config.architectures or ()
    ]
    for kind in dict.fromkeys([*(bases if isinstance(bases, tuple) else [bases]), *named]):
        model = None
        # A class that cannot be built, perhaps for want of a package, is no candidate.
        with suppress(Exception), quietly(), without_values():
            model = kind(copy.deepcopy(config))
        if is_pretrained(model):
            yield reference_of(model)


def save_pretrained(model: Any, folder: Path) -> None:
    """With every weight. It changes the model, which must be one that is not used again."""
    model._keys_to_ignore_on_save = None
    model.generation_config = transformers.GenerationConfig()  # a doubtful one stops the saving
    with quietly(bars=False):
        model.save_pretrained(folder)


def from_pretrained(kind: Any, folder: Path) -> Any:
    with quietly(bars=False):
        return kind.from_pretrained(folder, dtype="auto")


@dataclass(frozen=True)
class _Pretrained(Reference):
    model: Any

    def _rename(self, stored: Tensors) -> Loaded:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(self.model)
        renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        own = self.weights.under_all_names()
        known = (self.model.base_model_prefix, own)
        keys, groups = dict[str, str](), defaultdict(list)
        for key in sorted(stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, *known)
            if name not in own and key in own:
                name, pattern = loading.rename_source_key(key, [], [], *known)
            if name in own and pattern is None:
                keys.setdefault(name, key)
            elif name in own:
                groups[name].append((key, pattern))
        loaded = Loaded.renaming(stored, keys)
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        converted = lru_cache(_STACKS_KEPT)(_converted)
        for first, group in groups.items():
            convert = partial(self._convert, by_pattern[group[0][1]], first, group, stored)
            for name, shaped in convert(with_values=False).items():
                dtype = str(shaped.dtype).removeprefix("torch.")
                read = partial(converted, convert, name)
                loaded.tensors[name] = Tensor(dtype, tuple(shaped.shape), read)
                loaded.keys[name] = tuple(key for key, _ in group)
        return Loaded(loaded.tensors, loaded.keys, reshaped=bool(groups))

    def _convert(
        self,
        converter: Any,
        first: str,
        group: list[tuple[str, str]],
        stored: Tensors,
        with_values: bool,
    ) -> dict[str, Any]:
        """Stack, join or split stored tensors, as for the experts of a mixture."""
        converter = copy.deepcopy(converter)
        try:
            for key, pattern in group:
                tensor = stored[key]
                shaped = torch.empty(
                    tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta"
                )
                converter.add_tensor(first, key, pattern, unwrap(tensor) if with_values else shaped)
            made = converter.convert(first, model=self.model, config=self.model.config)
        except Exception as error:
            raise CheckpointError(
                f"transformers cannot make {first} from the checkpoint's {group[0][0]} and those "
                f"like it: {summarise(error)}\nCheck that the checkpoint is complete."
            ) from error
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


def _converted(convert: Any, name: str) -> Array:
    return bits_of(convert(with_values=True)[name])

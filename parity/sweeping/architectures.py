"""Declare a library's class as the port of the transformers class of the same name."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from parity.configs.reading import config_of, is_config, is_config_class
from parity.configs.shrinking import shrink
from parity.errors import ConfigError, UsageError, suggest, summarise
from parity.harness.port import Port

_MOST_WEIGHTS = 80_000_000


@dataclass(frozen=True)
class Architecture:
    name: str
    """A ``model_type``, or a class's name."""
    class_name: str


def find_architectures(library: ModuleType, names: Sequence[str]) -> list[Architecture]:
    """The named ones, or else each ``model_type`` whose base model the library has."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    bases = {
        kind: found if isinstance(found, str) else found[0]
        for kind, found in MODEL_MAPPING_NAMES.items()
    }
    if not names:
        # Of the types that share a class, such as llama and code_llama, the one it is named for.
        ranked = sorted(bases, key=lambda kind: _letters(bases[kind]) == f"{_letters(kind)}model")
        firsts = {bases[kind]: kind for kind in ranked}
        offered = set(dir(library))
        found = [Architecture(k, name) for name, k in firsts.items() if name in offered]
        if not found:
            raise UsageError(
                f"{library.__name__} has no class with the name of one of transformers' models, "
                "such as BertModel. Name the module that exports them."
            )
        return sorted(found, key=lambda architecture: architecture.name)
    known = {
        _letters(name): Architecture(name, name) for name in dir(transformers) if name[0].isupper()
    }
    known |= {_letters(kind): Architecture(kind, name) for kind, name in bases.items()}
    for name in names:
        if _letters(name) not in known:
            raise UsageError(
                f"transformers {transformers.__version__} has no model_type or class {name!r}."
                f"{suggest(name, [known[key].name for key in known])}"
            )
    return list(dict.fromkeys(known[_letters(name)] for name in names))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def declare(library: ModuleType, architecture: Architecture, attention: str = "eager") -> Port:
    """On the shrunk default config. The reference's attention is eager, and the port's as given."""
    import transformers

    name = architecture.class_name
    reference, port = getattr(transformers, name), getattr(library, name, None)
    if port is None:
        raise UsageError(f"{library.__name__} has no {name}.")
    kind: Any = getattr(reference, "config_class", None)
    if not is_config_class(kind):
        raise UsageError(f"{name} is not a model that is built from a transformers config.")
    config = shrink(config_of({}, f"The default {kind.__name__}", kind))
    config._attn_implementation = "eager"
    for part in _parts(config):
        part.dtype = "float32"
    _require_usable(reference, config)
    own = getattr(port, "config_class", kind)
    return Port(
        architecture.name,
        reference=reference,
        port=partial(_build, port, attention),
        config=config,
        port_config=own if inspect.isclass(own) and not issubclass(kind, own) else None,
        model_types=(),
    )


def _build(kind: Any, attention: str, config: Any) -> Any:
    from parity.frameworks import mindspore_side

    config = copy.deepcopy(config)
    config._attn_implementation = attention
    port = mindspore_side.built_lazily(lambda: kind(config))
    _freeze_normed_weights(port)
    return port


def _freeze_normed_weights(port: Any) -> None:
    """MindSpore cannot compute a layer's weight on the fly, so a weight norm keeps it in a
    parameter, which each call overwrites from torch's two factors. It needs no counterpart."""
    for _, cell in port.cells_and_names():
        own = dict(cell.parameters_and_names(expand=False))
        if own.keys() >= {"weight_g", "weight_v"}:
            for name, parameter in cell.parameters_and_names():
                if name.split(".")[-1] == "weight" and parameter.shape == own["weight_v"].shape:
                    parameter.requires_grad = False


def without_cache(declared: Port) -> Port | None:
    """The same with ``use_cache`` off in each part of its config. None if it is on in none."""
    config = copy.deepcopy(declared.config)
    caching = [part for part in _parts(config) if getattr(part, "use_cache", False)]
    for part in caching:
        part.use_cache = False
    return replace(declared, config=config) if caching else None


def _parts(config: Any) -> list[Any]:
    inner = (part for part in vars(config).values() if is_config(part))
    return [config, *(each for part in inner for each in _parts(part))]


def _require_usable(reference: Any, config: Any) -> None:
    from parity.frameworks import torch_weights

    try:
        with torch_weights.without_values():
            model = reference(copy.deepcopy(config))
    except NotImplementedError:  # its constructor reads values
        return
    except Exception as error:
        raise ConfigError(
            f"transformers cannot build {reference.__name__} from its shrunk default config: "
            f"{summarise(error)} Declare a parity.Port with a small config of your own."
        ) from error
    if strays := torch_weights.unregistered(model):
        raise ConfigError(strays)
    count = sum(weight.numel() for weight in model.parameters())
    if count > _MOST_WEIGHTS:
        raise ConfigError(
            f"The shrunk config still has {count / 1e6:.0f} million weights. Declare a parity.Port "
            "with a small config of your own."
        )

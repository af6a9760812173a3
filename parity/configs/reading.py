"""Read a config.json from a file, a folder or the hub. No code that it names is ever run."""

from __future__ import annotations

import copy
import inspect
import json
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter, warn

from parity.configs.names import spelling
from parity.configs.slips import misspelt, require_numbers
from parity.errors import ConfigError, UsageError, summarise
from parity.files import json_slip, read_bytes

Source = str | PathLike[str]
Fields = dict[str, Any]

CONFIG_FILE = "config.json"

_MEGABYTES = 32


def read_config(source: Source) -> Any:
    """The transformers config in a file, a folder or a hub repository.

    A ``model_type`` that transformers does not know gives a plain ``PretrainedConfig``.
    """
    fields = read_fields(source)
    config = config_of(fields, source)
    for name, why in misspelt(fields, config).items():
        warn(f"{source} has {name!r}: {why}.", stacklevel=2)
    return config


def read_fields(source: Source) -> Fields:
    """The fields as the file spells them."""
    path = locate(source)
    if path.suffix.lower() == ".py":
        raise ConfigError(
            f"{path} is Python code, not a config. Give a model's {CONFIG_FILE}, folder or hub "
            f"name, and a port's file with --port {path}."
        )
    try:
        fields = json.loads(read_bytes(path, "config", _MEGABYTES), object_pairs_hook=_object)
    except UsageError as error:
        raise ConfigError(str(error)) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ConfigError(f"{path} is empty. Save or fetch the config again.") from None
        raise ConfigError(f"{path} is not valid JSON: {json_slip(error)}") from None
    except UnicodeDecodeError:
        raise ConfigError(
            f"{path} is not a JSON config in UTF-8. Give a model's {CONFIG_FILE}, saved as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a JSON config: {error}. Correct the file.") from None
    if not isinstance(fields, dict) or not fields:
        raise ConfigError(
            f"{path} holds {json.dumps(fields):.40}, not a JSON object of fields. Give a model's "
            f"{CONFIG_FILE}."
        )
    return fields


def config_of(fields: Fields, source: Source, kind: Any = None) -> Any:
    """Build a config of that class, by default the one that owns the fields' ``model_type``."""
    from transformers import PretrainedConfig

    named = fields.get("model_type", "")
    if not isinstance(named, str):
        raise ConfigError(f'{source}: model_type is {named!r}. Make it a name, such as "bert".')
    kind = kind or owner_of(named) or PretrainedConfig
    if kind is PretrainedConfig and "auto_map" not in fields:
        plain = unicodedata.normalize("NFKC", named).lower().strip().strip(".")
        if owner_of(plain):
            raise ConfigError(f'{source}: model_type is {named!r}. Write it as "{plain}".')
    require_numbers(fields, kind, source)
    given = copy.deepcopy(fields)
    if kind is not PretrainedConfig:
        given.pop("model_type", None)
    try:
        with quietly():
            config = kind(**given)
    except Exception as error:
        _require_whole_heads(fields, source)
        cause = error.__cause__ or error  # the validator's own words
        raise ConfigError(
            f"{source} is not a valid {kind.__name__}: {summarise(cause)}\nCorrect that field."
        ) from error
    require_whole_heads(config, source, fields)
    return config


def owner_of(model_type: str) -> Any:
    """The config class that transformers has for the type, or None."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[model_type]  # it loads lazily, and its get() finds nothing
    except KeyError:
        return None


def is_config(candidate: Any) -> bool:
    """Whether it is a transformers config, told without importing transformers."""
    return is_config_class(type(candidate))


def is_config_class(kind: Any) -> bool:
    bases = getattr(kind, "__mro__", ())
    return any(base.__module__ == "transformers.configuration_utils" for base in bases)


def parts_of(config: Any) -> dict[str, Any]:
    """The configs nested directly in this one."""
    return {name: value for name, value in vars(config).items() if is_config(value)}


def fields_of(config: Any) -> Fields:
    """The fields that would build this config again."""
    with quietly():
        fields: Fields = config.to_dict()
    fields["model_type"] = config.model_type
    fields["transformers_version"] = config.transformers_version  # to_dict gives the installed one
    return fields


def saved_fields(config: Any) -> Fields:
    """The fields without those that every transformers config has, at their usual values."""
    from transformers import PretrainedConfig

    usual = fields_of(PretrainedConfig())
    own = {n: v for n, v in fields_of(config).items() if n not in usual or usual[n] != v}
    return own | {name: saved_fields(part) for name, part in parts_of(config).items()}


def require_whole_heads(config: Any, source: Source, written: Fields | None = None) -> None:
    fields = dict(vars(config))
    if written is not None and "head_dim" not in written:
        parameter = inspect.signature(type(config).__init__).parameters.get("head_dim")
        declared = parameter.default if parameter else getattr(type(config), "head_dim", None)
        fields["head_dim"] = declared and fields.get("head_dim")  # else it was rounded down
    _require_whole_heads(fields, source)
    for name, part in parts_of(config).items():
        require_whole_heads(part, f"{source}: {name}", (written or {}).get(name))


@contextmanager
def quietly(bars: bool = True) -> Iterator[None]:
    """Silence transformers' remarks, and without ``bars`` its progress bars too."""
    from transformers.utils import logging

    with ExitStack() as undo, catch_warnings():
        simplefilter("ignore")
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if not bars and logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _require_whole_heads(fields: Mapping[str, Any], source: Source) -> None:
    fields = {name: value for name, value in fields.items() if type(value) is int}
    width, groups = spelling(fields, "hidden_size"), spelling(fields, "num_key_value_heads")
    heads = spelling(fields, "num_attention_heads")
    for name in (width, heads, groups):
        if name and heads and fields[name] < 1:
            raise ConfigError(f"{source}: {name} is {fields[name]}. Make it 1 or more.")
    if heads and (depth := spelling(fields, "num_hidden_layers")) and fields[depth] < 0:
        raise ConfigError(f"{source}: {depth} is {fields[depth]}. Make it 1 or more.")
    if heads and groups and fields[heads] % fields[groups]:
        raise ConfigError(
            f"{source}: {heads} ({fields[heads]}) is not divisible by {groups} "
            f"({fields[groups]}), so the heads cannot share their keys evenly. Correct one of them."
        )
    if spelling(fields, "head_dim") or any(name.endswith("_head_dim") for name in fields):
        return
    for name in (heads, "encoder_attention_heads", "decoder_attention_heads"):
        if width and name and fields.get(name) and fields[width] % fields[name]:
            raise ConfigError(
                f"{source}: the hidden size, {width} ({fields[width]}), is not divisible by "
                f"{name} ({fields[name]}), so the heads have no whole size. Correct one of them."
            )


def locate(source: Source) -> Path:
    """The config's file, which is fetched if the source is a hub name."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / CONFIG_FILE).is_file():
            raise ConfigError(f"The folder {path} has no {CONFIG_FILE}. Give a model's folder.")
        return path / CONFIG_FILE
    if path.exists():
        return path
    name = str(source)
    is_local = path.is_absolute() or name.startswith(".") or name.endswith(".json")
    if is_local or not isinstance(source, str) or name.count("/") > 1:
        raise ConfigError(f"There is no file or folder {path.resolve()}. Check the path.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, CONFIG_FILE))
    except Exception as error:
        raise ConfigError(
            f"{name!r} is no file or folder here, and its {CONFIG_FILE} cannot be fetched from the "
            f"hub: {summarise(error)}\nCheck the name and the network, or give a local copy."
        ) from error


def _object(pairs: list[tuple[str, Any]]) -> Any:
    fields: Fields = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ValueError(f"{name} is given twice, as {fields[name]!r} and as {value!r}")
        fields[name] = value
    # transformers 5 writes infinity and NaN as {"__float__": "Infinity"}.
    return float(str(fields["__float__"])) if list(fields) == ["__float__"] else fields

"""Read a config.json from a file, a folder or the hub. No code that it names is ever run."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter

from parity.configs.names import spelling
from parity.errors import ConfigError, summarise

Source = str | PathLike[str]
Fields = dict[str, Any]

CONFIG_FILE = "config.json"


def read_config(source: Source) -> Any:
    """The transformers config in a file, a folder or a hub repository.

    A ``model_type`` that transformers does not know gives a plain ``PretrainedConfig``.
    """
    return config_of(read_fields(source), source)


def read_fields(source: Source) -> Fields:
    """The fields as the file spells them."""
    path = locate(source)
    try:
        fields = json.loads(path.read_bytes(), object_pairs_hook=_object)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        near = line[max(0, error.colno - 40) : error.colno + 20].strip()
        raise ConfigError(
            f"{path} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}{f', near {near!r}' if near else ''}. Correct it there, or "
            "fetch the file again if it was cut short."
        ) from None
    except ValueError as error:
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
def quietly() -> Iterator[None]:
    """Silence transformers' remarks on configs that the user did not write."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with catch_warnings():
            simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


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

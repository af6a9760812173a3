"""Rotary settings: transformers 5 nests them in ``rope_parameters``, and 4 spreads them out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

APART = ("rope_theta", "partial_rotary_factor")
TYPE_KEYS = ("rope_type", "type")


def tables_of(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The dicts of rotary settings: none, one, or one for each type of layer."""
    table = fields.get("rope_parameters") or fields.get("rope_scaling")
    if not isinstance(table, dict):
        return []
    return [inner for inner in table.values() if isinstance(inner, dict)] or [table]


def type_of(table: Mapping[str, Any]) -> str:
    return str(table.get("rope_type") or table.get("type") or "default")


def spread(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields with ``rope_theta``, ``partial_rotary_factor`` and ``rope_scaling`` apart.

    ``rope_scaling`` is None if nothing is scaled. Settings by type of layer stay as they are.
    """
    table = fields.get("rope_parameters") or fields.get("rope_scaling")
    result = dict(fields)
    if "rope_parameters" in fields and not table:
        result["rope_scaling"] = result.pop("rope_parameters") or None
    if not isinstance(table, dict) or tables_of(fields) != [table]:
        return result
    result.pop("rope_parameters", None)
    result.update({name: table[name] for name in APART if table.get(name) is not None})
    rest = {name: value for name, value in table.items() if name not in (*APART, *TYPE_KEYS)}
    scaled = rest or type_of(table) != "default"
    result["rope_scaling"] = {"rope_type": type_of(table), **rest} if scaled else None
    return result


def gathered(fields: Mapping[str, Any]) -> dict[str, Any]:
    """``rope_parameters``, from fields that were spread."""
    apart = {name: fields[name] for name in APART if name in fields}
    return {"rope_type": "default", **(fields.get("rope_scaling") or {}), **apart}

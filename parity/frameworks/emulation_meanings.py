"""What a MindSpore operator computes: torch's operator of that name, on the same named arguments.

At this level MindSpore has filled in its own defaults, so torch's never apply. An argument that
torch's operator has no place for is refused, never dropped.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import mindspore as ms
import torch
from mindspore.ops._utils.arg_handler import str_to_enum
from mindspore.ops.auto_generate import gen_ops_prim

from parity.errors import DeviceError
from parity.frameworks.emulation_bridge import Meaning
from parity.frameworks.emulation_formulas import FORMULAS, RENAMED

_OVERLOAD = re.compile(
    r"(Ext|View|Scalar|Tensor|Int|Float|Dim|Value|Src|Reduce|Padding|Str|Self|Other|V2|Mods?|s)$"
)
"""What MindSpore appends to a name to tell its overloads apart."""
_SYNONYMS = {
    "input": ("self",),
    "x": ("self", "input"),
    "input_x": ("self", "input"),
    "tensor": ("self",),
    "axis": ("dim", "dims"),
    "keep_dims": ("keepdim",),
    "epsilon": ("eps",),
    "shape": ("size",),
    "scales": ("scale_factors",),
    "strides": ("stride",),
    "pads": ("padding",),
}
_LAYOUTS = ("BSH", "BNSD", "SBH", "BSND", "TND")
_WORDS = {
    "approximate": ("none", "tanh"),
    "indexing": ("ij", "xy"),
    "input_layout": _LAYOUTS,
    "mode": ("reduced", "complete", "r"),
    "padding": ("same", "valid"),
    "reduce": ("none", "add", "multiply"),
    "reduction": ("none", "mean", "sum"),
    "rounding_mode": ("floor", "trunc"),
}
"""The words that reach an operator as numbers."""
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_INDICES = ("index", "indices", "target")
"""Ascend takes these in int32 too."""
_PLACEMENT = ("device", "pin_memory", "non_blocking")


def meaning_of(name: str, arguments: Sequence[Any], attributes: dict[str, Any] | None) -> Meaning:
    """An operator of the older kind has attributes. Those do not mirror torch's."""
    if attributes is not None and name not in FORMULAS:
        raise _unknown(name)
    names = _parameters(name) if attributes is None else _inputs(name)
    if len(names) != len(arguments):
        raise _unknown(name)

    def meaning(values: Sequence[Any]) -> Any:
        given = {key: _decoded(name, key, value) for key, value in zip(names, values, strict=True)}
        given = {key: value for key, value in given.items() if key not in _PLACEMENT}
        seeds = [given.pop(key) for key in ("seed", "offset") if "seed" in names]
        work: Callable[[], Any]
        if name in FORMULAS:
            work = partial(FORMULAS[name], **given, **({"of": attributes} if attributes else {}))
        else:
            work = _counterpart(name, given)
        if not seeds:
            return work()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash(tuple(map(int, seeds))))
            return work()

    return meaning


def keeps_dtype(name: str) -> bool:
    """Whether the operator gives new tensors in the dtype of those that it takes."""
    is_told = hasattr(gen_ops_prim, name) and "dtype" in _parameters(name)
    return not is_told and "Inplace" not in name


def _unknown(name: str) -> DeviceError:
    return DeviceError(
        f"The device has no kernel for {name} on these arguments, and parity cannot emulate it: "
        "torch has no operator of that name that takes them. Write that step with other "
        "operators, or run on a device that has the kernel."
    )


@cache
def _inputs(name: str) -> tuple[str, ...]:
    kind = getattr(gen_ops_prim, name, None)
    return tuple(inspect.signature(kind.__call__).parameters)[1:] if kind else ("operands",)


@cache
def _parameters(name: str) -> tuple[str, ...]:
    """The names of an operator's inputs and then of its settings, which is how it is launched."""
    if not (kind := getattr(gen_ops_prim, name, None)):
        raise _unknown(name)
    return (*_inputs(name), *tuple(inspect.signature(kind.__init__).parameters)[1:])


def _decoded(name: str, key: str, value: Any) -> Any:
    if type(value) is not int:
        return value
    if key == "dtype":
        kind = ms._c_expression.typing.type_id_to_type(value)
        return getattr(torch, str(kind).lower())
    return _words(name, key).get(value, value) if key in _WORDS else value


@cache
def _words(name: str, key: str) -> dict[int, str]:
    kind = getattr(gen_ops_prim, name, None)
    methods = (kind.__init__, kind.__call__) if kind else ()
    places = (inspect.signature(method).parameters.get(key) for method in methods)
    if any(place and type(place.default) is int for place in places):  # it is a number here
        return {}
    found = {}
    for word in _WORDS[key]:
        with suppress(RuntimeError, ValueError):  # not one of this operator's words
            found[str_to_enum(name, key, word)] = word
    return found


@cache
def _torch_names() -> dict[tuple[str, bool], str]:
    """torch's operators by their letters, and by whether they work in place."""
    spelt = (re.fullmatch(r"aten::([a-z]\w*).*", n) for n in torch._C._dispatch_get_all_op_names())
    return {(m[1].replace("_", ""), m[1].endswith("_")): m[1] for m in spelt if m}


def _namesakes(name: str) -> Iterator[Any]:
    stem = re.sub("^(Inner|Func)?(Inplace)?", "", name)
    while True:
        letters = RENAMED.get(stem, stem).lower().replace("_", "")
        if found := _torch_names().get((letters, "Inplace" in name)):
            packet = getattr(torch.ops.aten, found)
            yield from (getattr(packet, overload) for overload in packet.overloads())
        if stem in RENAMED or not _OVERLOAD.search(stem):
            return
        stem = _OVERLOAD.sub("", stem)


_chosen: dict[tuple[Any, ...], tuple[Any, dict[str, Any]]] = {}


def _counterpart(name: str, given: dict[str, Any]) -> Callable[[], Any]:
    form = (name, *map(_kind, given.values()))
    if form not in _chosen:
        tried = ((found, _places(given, found._schema.arguments)) for found in _namesakes(name))
        if not (fitting := [(found, places) for found, places in tried if places is not None]):
            raise _unknown(name)
        _chosen[form] = min(fitting, key=lambda fit: sum(k != p.name for k, p in fit[1].items()))
    operator, places = _chosen[form]
    values: dict[str, Any] = {
        place.name: _REDUCTIONS[given[key]] if _is_numbered(place) else given[key]
        for key, place in places.items()
    }
    if "stable" in values:  # the order of ties is open, and the reference keeps it too
        values["stable"] = True
    for key in values.keys() & _INDICES:
        if isinstance(values[key], torch.Tensor) and values[key].dtype == torch.int32:
            values[key] = values[key].long()
    return partial(operator.op, **values)


def _is_numbered(place: Any) -> bool:
    return bool(place.name == "reduction" and str(place.type) == "int")


def _places(given: dict[str, Any], schema: list[Any]) -> dict[str, Any] | None:
    """Where each argument goes: by its name, or else by its position. None if they do not fit."""
    free = {place.name: place for place in schema}
    places = {}
    for key in given:
        if found := next((n for n in (key, *_SYNONYMS.get(key, ())) if n in free), None):
            places[key] = free.pop(found)
    for position, (key, value) in enumerate(given.items()):
        if key in places:
            continue
        if position < len(schema) and schema[position].name in free:
            places[key] = free.pop(schema[position].name)
        elif value is not None:
            return None
    for key, place in list(places.items()):
        if given[key] is None and "Optional" not in str(place.type):  # that is, left out
            free[place.name] = places.pop(key)
        elif not _fits(_kind(given[key]), place):
            return None
    return places if all(place.has_default_value() for place in free.values()) else None


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "tensors" if any(isinstance(v, torch.Tensor) for v in value) else "numbers"
    if isinstance(value, torch.Tensor):
        return "tensor"
    return {type(None): "none", str: "word", bool: "flag"}.get(type(value), "number")


def _fits(kind: str, place: Any) -> bool:
    wanted = str(place.type)
    if "Tensor" in wanted:
        return kind in ("none", "tensors" if "List" in wanted else "tensor")
    if "str" in wanted or _is_numbered(place):
        return kind in ("none", "word")
    if "List" in wanted:
        return kind in ("none", "numbers") or (kind == "number" and bool(place.N))
    return kind in ("none", "flag") or (kind == "number" and "bool" not in wanted)

"""Per-layer limits, and the things that a user excuses by name."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

from parity.errors import DeviceError, UsageError, suggest
from parity.files import read_toml
from parity.frameworks.devices import Device
from parity.precision.bounds import accumulated_bound, own_bound
from parity.precision.formats import UNITS
from parity.records import Node, Noise, Value
from parity.result import ACCUMULATED_LIMIT, OWN_LIMIT, Bound

OWN = Bound(OWN_LIMIT)
ACCUMULATED = Bound(ACCUMULATED_LIMIT)

_DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Limits for the port cells that match every selector given. A later rule overrides."""

    path: str | None = None
    """A shell-style pattern for the cell's path, such as ``blocks.*.norm``."""
    type: str | None = None
    """A pattern for the name of the cell's class or of one of its bases."""
    dtype: str | None = None
    device: str | None = None
    own: float | None = None
    accumulated: float | None = None
    absolute: bool = False
    """Bound the max-abs error itself, not the error relative to the reference's size."""
    reason: str = ""

    def __post_init__(self) -> None:
        for name in ("path", "type", "dtype", "device", "reason"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"A limit's {name} must be text, not {getattr(self, name)!r}.")
        if self.own is None and self.accumulated is None:
            raise UsageError("A limit must set own, accumulated or both.")
        for name in ("own", "accumulated"):
            number = getattr(self, name)
            is_number = isinstance(number, int | float) and not isinstance(number, bool)
            if number is not None and not (is_number and 0 <= number < math.inf):
                raise UsageError(
                    f"A limit's {name} must be a finite number of at least 0, such as 1e-4 "
                    f"without quotes, not {number!r}."
                )
        if not isinstance(self.absolute, bool):
            raise UsageError(f"A limit's absolute must be true or false, not {self.absolute!r}.")
        if self.dtype is not None and self.dtype.lower() not in _DTYPES:
            raise UsageError(f"{self.dtype!r} is not a dtype. Use one of {', '.join(_DTYPES)}.")
        if self.device is not None:
            try:
                count = len(Device.listed(self.device))
            except DeviceError as error:
                raise UsageError(str(error)) from None
            if count > 1:
                raise UsageError(f"A limit is for one device, not {self.device!r}. Name its kind.")

    def selects(self, node: Node) -> bool:
        return (self.path is None or fnmatchcase(node.path, self.path)) and (
            self.type is None or any(fnmatchcase(c.__name__, self.type) for c in node.kind.__mro__)
        )

    def holds_on(self, dtype: str, device: Device) -> bool:
        wanted = Device.parse(self.device) if self.device else device
        return (
            (self.dtype or dtype).lower() == dtype
            and wanted.kind == device.kind
            and wanted.index in (None, device.index or 0)
        )


Limits = Limit | str | PathLike[str] | Sequence[Limit | str | PathLike[str]]
"""Rules, TOML files of rules, or a mixture."""


def load_limits(limits: Limits) -> list[Limit]:
    if isinstance(limits, Limit):
        return [limits]
    if isinstance(limits, str | PathLike):
        return _read(Path(limits))
    if not isinstance(limits, list | tuple):
        raise UsageError(
            "limits must be a parity.Limit, the path of a TOML file, or a list of those; this is "
            f"a {type(limits).__name__}. For one limit everywhere, pass parity.Limit(own=1e-4)."
        )
    return [rule for part in limits for rule in load_limits(part)]


def _read(path: Path) -> list[Limit]:
    document = read_toml(path, "limits")
    tables = document.pop("limit", [])
    if document or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        found = repr(next(iter(document))) if document else "a limit in another form"
        raise UsageError(f"{path} holds {found}. Start each rule with a line [[limit]].")
    return [_rule(table, f"{path}, limit {number}") for number, table in enumerate(tables, 1)]


def _rule(table: dict[str, Any], place: str) -> Limit:
    keys = [field.name for field in fields(Limit)]
    for key in table:
        if key not in keys:
            hint = suggest(key.lower(), keys)
            raise UsageError(f"{place}: unknown key {key!r}.{hint} The keys are {', '.join(keys)}.")
    try:
        return Limit(**table)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


class LimitTable:
    """The rules, resolved for the cells of one port on one device and dtype."""

    def __init__(
        self,
        rules: Iterable[Limit],
        root: Node,
        dtype: str,
        device: str,
        floor: Noise | None = None,
        measured: Iterable[Limit] = (),
    ) -> None:
        """``floor``: in half precision, the noise of whatever has none of its own."""
        self._rules, self._root, self.dtype, self._device = list(rules), root, dtype, device
        self._floor = floor or (Noise(dtype, 0.0, 0.0) if dtype in UNITS else None)
        nodes = list(root.walk())
        self._own: dict[Node | None, Bound] = {None: OWN}
        self._accumulated: dict[Node | None, Bound] = {None: ACCUMULATED}
        self._measured, self._defaults = list(measured), [OWN, ACCUMULATED]
        for place, rule in enumerate([*self._measured, *self._rules]):
            selected = [node for node in nodes if rule.selects(node)]
            if not selected:
                raise UsageError(_matches_nothing(rule, nodes))
            if not rule.holds_on(dtype, Device.parse(device)):
                continue
            for table, number in ((self._own, rule.own), (self._accumulated, rule.accumulated)):
                if number is not None:
                    bound = Bound(number, rule.absolute, rule.reason)
                    self._defaults += [bound] * (place < len(self._measured))
                    if rule.path is None and rule.type is None:
                        table.clear()
                        table[None] = bound
                    else:
                        table.update(dict.fromkeys(selected, bound))

    def preceded_by(self, rules: Iterable[Limit]) -> LimitTable:
        """With measured rules, which the user's override."""
        measured = [*self._measured, *rules]
        return LimitTable(self._rules, self._root, self.dtype, self._device, self._floor, measured)

    def above(self, floor: Noise) -> LimitTable:
        return LimitTable(self._rules, self._root, self.dtype, self._device, floor, self._measured)

    @property
    def is_half(self) -> bool:
        return self._floor is not None

    def is_default(self, *nodes: Node | None, accumulated: bool = False) -> bool:
        """Whether no rule of the user's sets this limit."""
        bound = _first(self._accumulated if accumulated else self._own, nodes)
        return any(bound is default for default in self._defaults)

    def own(self, *nodes: Node | None, value: Value | None = None) -> Bound:
        """The limit of the first of these cells that has a rule, or the general one.

        In half precision the general one depends on the reference's ``value`` that is due.
        """
        bound = _first(self._own, nodes)
        return own_bound(value, self._floor) if self._floor and bound is OWN else bound

    def accumulated(self, *nodes: Node | None, value: Value | None = None) -> Bound:
        bound = _first(self._accumulated, nodes)
        if self._floor and bound is ACCUMULATED:
            return accumulated_bound(value, self._floor)
        return bound

    @property
    def noise(self) -> float:
        """Two tensors this close are the same quantity."""
        return self.noise_of(None)

    def noise_of(self, value: Value | None) -> float:
        """A tensor this close to the value is that value."""
        general = self._own[None]
        least = own_bound(value, self._floor).value if self._floor else OWN.value
        return least if general.absolute else max(min(general.value, 1e-2), least)


def _first(table: dict[Node | None, Bound], nodes: Iterable[Node | None]) -> Bound:
    return next((table[node] for node in nodes if node and node in table), table[None])


def _matches_nothing(rule: Limit, nodes: list[Node]) -> str:
    given = {name: text for name in ("path", "type") if (text := getattr(rule, name)) is not None}
    known = {"path": {n.path for n in nodes}, "type": {n.kind.__name__ for n in nodes}}
    return (
        f"The limit for {' and '.join(f'{name} {text!r}' for name, text in given.items())} matches "
        f"no cell of the port.{''.join(suggest(text, known[name]) for name, text in given.items())}"
        " Paths are spelt as cells_and_names() spells them. Correct the rule or remove it."
    )


@dataclass(frozen=True, kw_only=True)
class Excuses:
    """What may be missing without failing the comparison. Names are shell-style patterns."""

    weights: Sequence[str] = ()
    """Weights, of either side, that need no counterpart."""
    outputs: Sequence[str] = ()
    """Final outputs that one side lacks, such as ``pooler_output`` or ``2``."""
    non_finite: Sequence[str] = ()
    """Port cells that may give NaN or infinity where the reference does not."""
    dropout: Sequence[str] = ()
    """Port cells whose dropout rate in training mode may differ."""
    empty_capture: bool = False
    """Accept a comparison that could look at nothing."""

    def __post_init__(self) -> None:
        for name in ("weights", "outputs", "non_finite", "dropout"):
            given = getattr(self, name)
            patterns = [given] if isinstance(given, str) else given
            if not isinstance(patterns, Collection) or not all(
                isinstance(p, str) for p in patterns
            ):
                raise UsageError(f"Excuses({name}=...) takes a list of names, not {given!r}.")
            object.__setattr__(self, name, tuple(patterns))


def select(patterns: Iterable[str], names: Collection[str], what: str) -> set[str]:
    """The names that the patterns match. Every pattern must match one."""
    selected: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            raise UsageError(
                f"The excuse {pattern!r} matches no {what}.{suggest(pattern, names)} Correct it or "
                "remove it."
            )
        selected.update(found)
    return selected

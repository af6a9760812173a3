"""What index.json holds: everything in a recording but its arrays.

Modules, weights and steps are named by their places in their lists, and arrays by their numbers.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from parity.recordings.folder import Folder, Writer
from parity.records import Shape

_FILE = "index.json"

Stored = tuple[int, Shape]
"""An array's number, and the shape that it has here."""
Sighting = tuple[tuple[int | str, ...], int, Shape, int]
"""A tensor's slot, its array and shape, and the number of the tensor object."""
Summary = tuple[float, float, float]
"""Mean, root mean square and peak."""


@dataclass(frozen=True)
class Print:
    """A weight's fingerprint, and the checksum by which its numbers are known again."""

    digest: tuple[int, int, int]
    constant: float | None
    lines: list[Stored]
    checksum: int


@dataclass(frozen=True)
class Held:
    """A weight."""

    name: str
    shape: Shape
    required: bool
    prints: dict[str, Print]
    """By the dtype to which it was rounded."""
    array: int | None


@dataclass(frozen=True)
class Module:
    path: str
    kind: str
    """Its class, with that class's module."""
    parent: int | None
    builtin: bool
    weights: list[int]
    rate: float | None
    rates_stated: list[float]


@dataclass(frozen=True)
class Enter:
    module: int
    given: list[Sighting]
    event: Literal["enter"] = "enter"


@dataclass(frozen=True)
class Leave:
    made: list[Sighting] | None
    """None if the call raised."""
    event: Literal["leave"] = "leave"


@dataclass(frozen=True)
class Drop:
    rate: float
    event: Literal["drop"] = "drop"


@dataclass(frozen=True)
class Operate:
    name: str
    weights: list[int]
    shape: Shape
    nbytes: int
    moments: list[Summary]
    moments_by_head: list[Summary]
    tensors: tuple[list[Sighting], list[Sighting]] | None
    is_left_out: bool
    """Its tensors were too large to keep."""
    event: Literal["operate"] = "operate"


Event = Annotated[Enter | Leave | Drop | Operate, Field(discriminator="event")]


@dataclass(frozen=True)
class Computed:
    """A step. One named ``known`` is its operand, as a module's boundary shows it."""

    name: str
    arguments: dict[str, Any]
    """With ``{"step": number}`` for each tensor."""
    part: int | None
    origin: list[Literal["data", "mask", "weights", "mixed"]]
    module: int | None
    dtype: str | None
    weight: int | None
    value: Stored | None


@dataclass(frozen=True)
class Function:
    """The steps by which a module turns one tensor of this shape into its result."""

    module: int
    shape: Shape
    first: int
    last: int


@dataclass(frozen=True)
class Graph:
    steps: list[Computed] = field(default_factory=list)
    makers: dict[int, int] = field(default_factory=dict)
    """The step that first gave each array."""
    functions: list[Function] = field(default_factory=list)
    failure: str = ""
    """Why the reference could not be followed to its end."""


@dataclass(frozen=True)
class Half:
    """How far the reference is off in one half precision."""

    free: dict[int, float]
    isolated: dict[int, float]
    anchors: list[int]
    """The arrays that were replaced in the isolated run."""
    narrow: list[str]
    probes: list[tuple[int, float, float]]
    """A module, the spread of its input, and its error."""


@dataclass(frozen=True)
class Saved:
    """An entry of the reference's state dict."""

    names: list[str]
    shape: Shape
    checksum: int
    source: int | str
    """An array, or a tensor of the declared checkpoint."""


@dataclass(frozen=True)
class Declaration:
    """What it takes to build and load a declared port without its reference."""

    config: dict[str, Any] | None
    """The fields of a transformers config."""
    declared: dict[str, Any]
    """The plain fields of the declaration's own config."""
    state: list[Saved]


@dataclass(frozen=True)
class Index:
    created: str
    versions: dict[str, str]
    device: str
    dtype: str
    """The one that the reference was given in."""
    modules: list[Module]
    weights: list[Held]
    shapes: list[Shape]
    """Of each array."""
    floating: list[int]
    masks: list[int]
    inputs: Any
    input_names: list[str]
    events: list[Event]
    result: Any
    graph: Graph
    spreads: dict[int, float]
    halves: dict[str, Half]
    declaration: Declaration | None
    angles: dict[int, float] = field(default_factory=dict)
    drift: float = 0.0

    def save(self, writer: Writer) -> None:
        writer.add_text(_FILE, json.dumps(self, default=vars, separators=(",", ":")))

    @classmethod
    def of(cls, folder: Folder) -> Index:
        try:
            index: Index = _codec().validate_python(json.loads(folder.file(_FILE).read_bytes()))
        except ValueError:
            raise folder.damaged(f"{_FILE} is not what parity writes") from None
        if folder.arrays.keys() != set(range(len(index.shapes))):
            raise folder.damaged("its manifest does not list all its tensors")
        return index


@cache
def _codec() -> TypeAdapter[Index]:
    return TypeAdapter(Index)

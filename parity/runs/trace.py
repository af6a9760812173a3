"""What an isolated pass saw: the port's calls, the tensors between them, and which were wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from parity.capture.masks import MaskKind
from parity.errors import ModelError
from parity.pairing.anchors import Anchor, Pins
from parity.pairing.layouts import View
from parity.records import Array, Call, Node, Shape, Value
from parity.result import Bound, Measurement
from parity.trees import Slot

Side = Literal["input", "output"]
SiteKey = tuple[Node, int, Side, Slot]
"""Names a site in every pass alike."""


@dataclass(frozen=True)
class Launch:
    """An operator that the port ran, and the line of its code that did."""

    name: str
    dtype: str
    place: tuple[str, int] | None
    figure: float = 0.0


@dataclass(frozen=True)
class Plan:
    """How a pass treats the tensors that it finds wrong. By default it replaces them."""

    pins: Pins = field(default_factory=dict)
    leave: frozenset[SiteKey] = frozenset()
    """Sites where the two models only draw a layer's boundary differently."""
    overwrite: bool = False
    """Also correct the caller's own variable when it passes a right tensor to the wrong place."""
    reshape: bool = False
    """Also replace tensors of the wrong shape."""
    masks: bool = False
    """Also replace attention masks that block other pairs than the reference's."""
    widen: bool = False
    """Replace a wrong tensor in float32, though it came in half precision."""
    copies: frozenset[Node] = frozenset()
    """Cells that are given copies of their arguments."""
    kernels: dict[tuple[SiteKey, float, float], Launch | None] = field(default_factory=dict)
    """For each error and limit that exact kernels were tried on, the one that was behind it."""


@dataclass(eq=False)
class Item:
    """One tensor of the port, followed by its content from cell to cell."""

    maker: Frame | None
    """The call whose own code computed it; None for the model's inputs."""
    born: int
    """The index of the site where it first appeared."""
    shape: Shape
    floating: bool
    mask: MaskKind | None = None
    view: View | None = None
    """The reference's value that it is, once recognised."""
    own: Measurement | None = None
    rearranged: bool = False
    """Not recognised, but the reference computed the same numbers in some other arrangement."""
    hides_non_finite: bool = False
    replaces: Item | None = None
    """The wrong tensor in whose place it was put."""
    checksum: bytes = b""
    holder: int = 0
    """The id of the tensor that last held it."""
    is_remade: bool = False
    """Some step made it again of itself, as a clamp does that nothing reaches."""
    limit: Bound | None = None
    """Set where an inexact kernel accounts for an error over the usual limit."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cell(self) -> Node | None:
        return self.maker.node if self.maker else None

    @property
    def is_data(self) -> bool:
        return self.floating and self.mask is None

    @property
    def explained(self) -> bool:
        return self.view is not None or self.rearranged


@dataclass(eq=False)
class Mismatch:
    """A tensor that is not what the reference had at this place."""

    expected: View
    measurement: Measurement | None
    """None if the shapes differ."""
    certain: bool = False
    """No other placing of a layer's boundary could account for it."""
    is_other_value: bool = False
    """The tensor is one that the reference has elsewhere."""
    padded_samples_only: bool = False
    follows: tuple[Shape, ...] = ()
    """The padding masks, by shape, whose padded samples are just the ones that are wrong."""
    found: Array | None = None
    """The port's tensor, in the port's layout."""


@dataclass(eq=False)
class Site:
    """A tensor passing into or out of a call."""

    frame: Frame
    side: Side
    slot: Slot
    index: int
    item: Item
    anchored: bool = False
    """It had to be a certain value, and was."""
    failure: Mismatch | None = None
    left: bool = False
    """It was not the expected value, and was let through."""
    misshapen: bool = False
    """It could not be laid over the expected value."""
    dtype: str = ""

    @property
    def key(self) -> SiteKey:
        return (self.frame.node, self.frame.number, self.side, self.slot)

    @property
    def supplier(self) -> Frame:
        """The call whose code handed the tensor over."""
        return self.frame if self.side == "output" else self.frame.parent or self.frame

    @property
    def ends_leaf(self) -> bool:
        """It is the result of a cell without parts whose inputs were right."""
        return self.side == "output" and not self.frame.children and self.frame.inputs_known

    @property
    def error(self) -> Measurement | None:
        return self.failure.measurement if self.failure else self.item.own

    @property
    def view(self) -> View | None:
        return self.failure.expected if self.failure else self.item.view

    def is_shared(self, overwrite: bool) -> bool:
        """Whether its replacement is for the caller too, who may go on to use it as a residual.

        That is so for an input, unless it is a right tensor given to the wrong cell.
        """
        useful = self.failure and (self.item.view or not self.item.maker)
        return self.side == "input" and (overwrite or not useful)


@dataclass(eq=False)
class Frame:
    """One call of a port cell."""

    node: Node
    number: int
    parent: Frame | None
    called_at: tuple[str, int] | None
    start: int
    """The index of its first site."""
    end: int = 0
    children: list[Frame] = field(default_factory=list)
    inputs: list[Site] = field(default_factory=list)
    outputs: list[Site] = field(default_factory=list)
    made: list[Item] = field(default_factory=list)
    anchor: Anchor | None = None
    span: tuple[int, int] | None = None
    counterparts: list[Call] = field(default_factory=list)
    """The reference's calls that use the same weights, or else take the same input."""
    arguments: dict[Any, Any] | None = None
    """Kept where something failed during the call, so that it can be made again."""
    width: int | None = None
    """0 if its result is a tensor; the length, if that is a tuple of tensors and None."""

    @property
    def inputs_known(self) -> bool:
        return all(site.view for site in self.inputs if site.item.is_data)

    def lineage(self) -> Iterator[Frame]:
        """This call, then the calls around it."""
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent


@dataclass
class Trace:
    plan: Plan
    frames: list[Frame] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    reproduced: set[int] = field(default_factory=set)
    """The contents of the reference's values that were compared."""
    error: ModelError | None = None
    inexact: list[tuple[Site, Launch]] = field(default_factory=list)
    """Errors over the limit that are the kernels' and not the port's."""
    rates: dict[int, list[float]] = field(default_factory=dict)
    """By the id of a cell, the rates that its code gave to the dropout function."""
    origins: dict[Site, tuple[Frame, Site | None]] = field(default_factory=dict)
    """Who made the mistake that reproduces a wrong tensor, and where that first shows."""
    writers: dict[Node, Frame] = field(default_factory=dict)
    """The cells that changed such a copy, each with a call in which it did."""
    is_unrepeatable: bool = False
    """Another pass on the same input had none of these failures."""

    @property
    def failures(self) -> list[Site]:
        return [site for site in self.sites if site.failure]

    def reproduce(self, value: Value) -> None:
        self.reproduced.update(part.content for part in value.parts or (value,))

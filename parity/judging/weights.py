"""Find the weights that only one side holds. The inputs may never reach them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from parity.pairing.fingerprints import Fingerprint, Links
from parity.precision.formats import rounded
from parity.records import Node, NotKeptError, Recording, Weight
from parity.runs.trace import Trace


@dataclass(frozen=True)
class LoneWeight:
    weight: Weight
    side: str
    cell: Node | None
    """The port cell that holds it, or that should."""
    missing: int
    lines: int

    @property
    def sentence(self) -> str:
        other = "port" if self.side == "reference" else "reference"
        part = f" for {self.missing} of its {self.lines} rows" if self.missing < self.lines else ""
        return (
            f"The {self.side}'s weight {self.weight.name} has no counterpart with the same numbers "
            f"in the {other}{part}."
        )


def lone_weights(
    links: Links, port: Node, recording: Recording, trace: Trace, excused: Collection[str]
) -> list[LoneWeight]:
    reference, called = recording.root, {call.node for call in recording.calls}
    partners: dict[Node, list[Node]] = defaultdict(list)
    failed = {site.frame.node for site in trace.failures if site.side == "output"}
    for frame in trace.frames:
        for call in frame.anchor.calls if frame.anchor else ():
            if call.node not in partners[frame.node]:
                partners[frame.node].append(call.node)
                partners[call.node].append(frame.node)

    def lone(
        root: Node, own: list[Fingerprint], others: list[Fingerprint]
    ) -> Iterator[tuple[Node, Weight, int, int]]:
        # Weights that are all one number cannot be told apart, but they can be counted.
        surplus = _constants([mark for mark in own if mark.weight.required]) - _constants(others)
        for node in root.walk():
            for weight in node.weights:
                mark = links[weight]
                if not weight.required or weight.name in excused:
                    continue
                if mark.constant is None:
                    missing, lines = links.missing_lines(mark)
                    if missing:
                        yield node, weight, missing, lines
                elif surplus[mark.constant] and not _all_hold(partners[node], mark.constant, links):
                    yield node, weight, 1, 1

    def should_hold(module: Node, weight: Weight) -> Sequence[Node | None]:
        while not partners[module] and module.parent and module not in called:
            module = module.parent
        cells = partners[module]
        mark = links[weight]
        lacking = [
            cell
            for cell in cells
            if not any(mark.digest in links.linked(own) for own in cell.weights)
            and not (mark.constant is not None and _all_hold([cell], mark.constant, links))
        ]
        return [c for c in lacking or cells if c in failed] or lacking or cells[:1] or (None,)

    found = [
        LoneWeight(weight, "port", node, missing, lines)
        for node, weight, missing, lines in lone(port, links.port, links.reference)
    ]
    known = {lone_weight.cell for lone_weight in found}
    for node, weight, missing, lines in lone(reference, links.reference, links.port):
        cells = should_hold(node, weight)
        parts = [part for cell in cells if cell for part in cell.walk() if part in known]
        alike = [
            each.cell for each in found if each.side == "port" and each.weight.size == weight.size
        ]
        around = [c for c in alike if c and set(cells).intersection(c.walk())]
        if missing < lines and len(cells) > 1:  # many cells share it, and one lacks its part
            lacked = weight.size * missing // lines
            ours = (each for each in found if each.side == "port")
            around = around or [e.cell for e in ours if e.cell and lacked % e.weight.size == 0]
        for cell in parts or around or cells:
            found.append(LoneWeight(weight, "reference", cell, missing, lines))
    return found


def _constants(marks: list[Fingerprint]) -> Counter[float]:
    counts = Counter[float]()
    for mark in marks:
        if mark.constant is not None:
            counts[mark.constant] += mark.weight.size
    return counts


def _all_hold(nodes: list[Node], number: float, links: Links) -> bool:
    """Whether each has a weight filled with this number, or a fused vector partly so."""

    def holds(weight: Weight) -> bool:
        try:
            array = rounded(weight.read(), links.dtype)
        except NotKeptError:
            return False
        return bool((array == number).mean() > (0.05 if array.ndim == 1 else 0.999))

    return bool(nodes) and all(any(map(holds, node.weights)) for node in nodes)

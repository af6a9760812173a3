"""The user's own pairs, which override all evidence."""

import re
from collections.abc import Collection, Mapping, Sequence

from parity.errors import UsageError, suggest
from parity.pairing.anchors import Pins
from parity.records import Node

PathMapping = Mapping[str, str | Sequence[str]]
"""Port paths to reference paths. Each ``*`` on the right repeats what it matched on the left."""


def resolve(
    mapping: PathMapping, port: Node, reference: Node, called: Mapping[Node, object]
) -> Pins:
    if not isinstance(mapping, Mapping):
        raise UsageError(
            f"mapping must be a dict from port paths to reference paths, not {mapping!r:.60}. "
            "A weight mapping goes to load_weights as rules=."
        )
    pairs = {pattern: _paths(pattern, targets) for pattern, targets in mapping.items()}
    cells = {node.path: node for node in port.walk()}
    modules = {node.path: node for node in reference.walk()}
    pins = {}
    for pattern in sorted(pairs, key=lambda pattern: -pattern.count("*")):  # the narrowest holds
        matcher = re.compile(re.escape(pattern).replace(r"\*", "([^.]+)"))
        matches = [match for path in cells if (match := matcher.fullmatch(path))]
        if not matches:
            raise UsageError(
                f"The mapping's key {pattern!r} matches no cell of the port."
                f"{suggest(pattern, cells)} Keys are the port's paths, values the reference's."
            )
        for match in matches:
            found = []
            for target in pairs[pattern]:
                for part in match.groups():
                    target = target.replace("*", part, 1)
                if modules.get(target) not in called:
                    raise UsageError(
                        f"The mapping pairs {match[0]!r} with {target!r}, but the reference calls "
                        f"no such module.{suggest(target, (node.path for node in called))}"
                    )
                found.append(modules[target])
            pins[cells[match[0]]] = found
    return pins


def _paths(pattern: object, targets: object) -> list[str]:
    paths = (
        [targets] if isinstance(targets, str) or not isinstance(targets, Collection) else targets
    )
    texts = [path for path in (pattern, *paths) if isinstance(path, str)]
    if len(texts) != 1 + len(paths):
        raise UsageError(
            f"The mapping pairs {pattern!r} with {targets!r:.60}. Give a path in quotes on the "
            "left, and a path or a list of paths on the right."
        )
    return texts[1:]

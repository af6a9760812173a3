"""Undo what a model's passes leave in its attributes."""

from __future__ import annotations

from typing import Any

from parity.frameworks.adapter import Adapter
from parity.records import Node


class Snapshot:
    """Called, it puts each part's own attributes, lists and dicts back as they were."""

    def __init__(self, model: Adapter) -> None:
        self._inherited = inherited = model.framework_attributes()
        self._saved = []
        for node, part in model.parts.items():
            attributes: dict[str, Any] = vars(part)
            own = {name: attributes[name] for name in attributes.keys() - inherited}
            contents = {n: held.copy() for n, held in own.items() if type(held) in (list, dict)}
            self._saved.append((node, attributes, own, contents))

    def __call__(self) -> None:
        for _, attributes, own, contents in self._saved:
            for name in attributes.keys() - own.keys() - self._inherited:
                del attributes[name]
            attributes.update(own)
            for name, content in contents.items():
                held = own[name]
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(content)

    def unless_set_up(self) -> None:
        """Leave all as it is if a flag has flipped.

        That marks a step to be done once, such as adding hooks or rescaling weights. It would be
        done again on top of itself.
        """
        for _, attributes, own, _ in self._saved:
            flags = (name for name, now in attributes.items() if type(now) is bool)
            if any(attributes[n] is not own.get(n) for n in flags if n not in self._inherited):
                return
        self()

    def changes(self) -> dict[tuple[Node, str], Any]:
        """The attributes that hold other objects by now."""
        return {
            (node, name): attributes[name]
            for node, attributes, own, contents in self._saved
            for name in sorted(attributes.keys() - self._inherited)
            if attributes[name] is not own.get(name)
            or (name in contents and _members(contents[name]) != _members(attributes[name]))
        }


def _members(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))

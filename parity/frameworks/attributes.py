"""Undo what a model's passes leave in its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from parity.frameworks.adapter import Adapter


def snapshot(model: Adapter) -> Callable[[], None]:
    """A function that puts each part's own attributes, lists and dicts back as they are now."""
    inherited = model.framework_attributes()
    saved = []
    for part in model.parts.values():
        attributes: dict[str, Any] = vars(part)
        own = {name: attributes[name] for name in attributes.keys() - inherited}
        contents = [(held, held.copy()) for held in own.values() if type(held) in (list, dict)]
        saved.append((attributes, own, contents))

    def reset() -> None:
        for attributes, own, contents in saved:
            for name in attributes.keys() - own.keys() - inherited:
                del attributes[name]
            attributes.update(own)
            for held, content in contents:
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(content)

    return reset

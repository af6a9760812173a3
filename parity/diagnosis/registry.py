from typing import Any

Diagnoser = Any


def with_installed(given: Any) -> list[Any]:
    return list(given)

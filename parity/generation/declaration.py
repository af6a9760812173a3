"""`Decoder`: what cannot be read from a port's signatures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from parity.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """How a port decodes. Every field may be left out."""

    ids: str | int | None = None
    """The input that holds the tokens that grow, by name or position."""
    steps: int | None = None
    """How many tokens to decode. By default up to 12, within the length of the inputs."""
    cache: Callable[[Any], Any] | Literal[False] | None = None
    """From the port to an empty cache, for one that is changed in place. False: it has none."""
    step: Callable[[Any, dict[str, Any], int, Any], tuple[Any, Any]] | None = None
    """``step(port, inputs, start, cache)`` gives ``(logits, cache)``, for any other convention."""
    one_token: bool = False
    """After the prompt, the cache takes only one token at a time."""
    generate: Callable[..., Any] | Literal[False] | None = None
    """``generate(port, input_ids, ...)`` in place of the port's method. False: check neither."""

    def __post_init__(self) -> None:
        if self.steps is not None and not (type(self.steps) is int and 0 < self.steps <= 4096):
            raise UsageError(f"Decoder's steps must be from 1 to 4096, not {self.steps!r}.")
        for name in ("cache", "step", "generate"):
            given = getattr(self, name)
            if not (given is None or given is False or callable(given)):
                raise UsageError(
                    f"Decoder's {name} must be a function that takes the port first, not "
                    f"{given!r:.40}."
                )

    @classmethod
    def of(cls, given: Any) -> Decoder:
        if not isinstance(given, Decoder | None):
            raise UsageError(f"decoder must be a parity.Decoder, not {given!r:.40}.")
        return given or cls()

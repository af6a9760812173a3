"""Slips in a config's file that transformers would take without a word."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from parity.configs import rotary
from parity.configs.effects import harmless
from parity.configs.names import is_known, meaning
from parity.errors import ConfigError

_QUOTED = re.compile(r"\s*([-+]?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)
_WORDS = ("dtype", "hidden_act")
_ROTARY_NUMBERS = (*rotary.APART, "factor", "original_max_position_embeddings")
_ALIKE = 0.88


def require_numbers(fields: Mapping[str, Any], kind: Any, source: object) -> None:
    """Refuse a number or a flag in quotes: ``"false"`` counts as true."""
    for name, value in fields.items():
        is_rotary = name in _ROTARY_NUMBERS
        if isinstance(value, dict) and name.endswith(("_config", "_parameters", "_scaling")):
            require_numbers(value, None, f"{source}: {name}")
        elif isinstance(value, float) and math.isnan(value) and (is_rotary or is_known(name)):
            raise ConfigError(f"{source}: {name} is NaN. Make it a number.")
        elif isinstance(value, str) and (is_rotary or _QUOTED.fullmatch(value)):
            declared = inspect.signature(kind.__init__).parameters.get(name) if kind else None
            is_number = isinstance(declared and declared.default, int | float)
            if is_number or is_rotary or (is_known(name) and meaning(name) not in _WORDS):
                raise ConfigError(
                    f"{source}: {name} is the text {value!r}. Write a number, true or false, "
                    "without quotes."
                )


def misspelt(written: Mapping[str, Any], config: Any) -> dict[str, str]:
    """The fields that are all but one which the file leaves out, each with what follows from it."""
    if "auto_map" in written:  # its own code may well read them
        return {}
    own = rotary.spread(vars(config))
    declared = {*inspect.signature(type(config).__init__).parameters, *config.attribute_map}
    absent = [name for name in own if name not in rotary.spread(written) and not harmless(name)]
    words = {word for name in (*absent, *declared) for word in name.split("_")}
    found: dict[str, str] = {}
    for name, value in written.items():
        if isinstance(value, dict) and hasattr(own.get(name), "attribute_map"):
            found |= {f"{name}.{key}": why for key, why in misspelt(value, own[name]).items()}
        elif not (name in declared or is_known(name) or name.endswith("_id") or harmless(name)):
            plain = re.sub(r"\W", "_", name.strip().lower())
            # Sizes such as encoder_layers and decoder_layers differ in a word, and so does no slip.
            is_slip = plain != name or not {*plain.split("_")} <= words
            for meant in get_close_matches(plain, absent, 1, _ALIKE) if is_slip else ():
                if own[meant] != value and abs(len(plain) - len(meant)) < 2:
                    found[name] = (
                        f"{type(config).__name__} has no such field, so {meant} stays at its "
                        f"default, {own[meant]!r:.40}; correct the name if that was meant"
                    )
    return found

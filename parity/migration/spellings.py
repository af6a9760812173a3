"""The two names that torch has for what a computed weight is made of."""

import re

_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original([01]?)$")
_HOOKED = re.compile(r"([^.]+)_([gv])$")
_ENDS = {"0": "g", "1": "v", "": "orig"}


def hooked(name: str) -> str:
    """As torch's older hooks call it: ``weight_g`` for ``parametrizations.weight.original0``."""
    return _PARAMETRIZED.sub(lambda found: f"{found[1]}_{_ENDS[found[2]]}", name)


def parametrized(name: str) -> str:
    """The reverse, for weight norm, whose old checkpoints torch still loads."""
    return _HOOKED.sub(lambda old: f"parametrizations.{old[1]}.original{'gv'.find(old[2])}", name)

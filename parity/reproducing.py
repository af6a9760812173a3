"""Shell commands that run a check again. Importing this costs nothing."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from parity.options import PYTEST_OPTIONS

_SECRET = re.compile(r"(token|secret|password|key)(=|$)", re.IGNORECASE)


def flags(given: Mapping[str, Any], names: Iterable[str], prefix: str = "") -> list[str]:
    """Those of the named options that were given. ``given`` is keyed as argparse keys them."""
    words = []
    for name in names:
        value, flag = given.get(name.replace("-", "_")), f"--{prefix}{name}"
        if name == "reports" or value is None or value == PYTEST_OPTIONS[name]["default"]:
            continue
        values = value if isinstance(value, list) else [value]
        words += [flag if each is True else f"{flag}={each}" for each in values]
    return words


def command(name: str, operands: Sequence[str], options: Sequence[str]) -> str:
    """A subcommand of ``parity``."""
    is_ambiguous = any(word.startswith("-") for word in operands)
    words = [*options, "--", *operands] if is_ambiguous else [*operands, *options]
    return shlex.join(["parity", name, *words])


def with_options(subcommand: str, options: Sequence[str]) -> str:
    words = shlex.split(subcommand)
    end = words.index("--") if "--" in words else len(words)
    return shlex.join([*words[:end], *options, *words[end:]])


def this_process() -> str:
    """The test or the script that is running, without its secrets. A notebook has none."""
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        return shlex.join(["pytest", test.rpartition(" ")[0]])
    main = sys.modules.get("__main__")
    if not hasattr(main, "__file__") or not sys.argv[0].endswith(".py"):
        return ""
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    words = ["python", *(["-m", module] if module else sys.argv[:1])]
    for before, word in zip(sys.argv, sys.argv[1:], strict=False):
        if before.startswith("-") and "=" not in before and _SECRET.search(before):
            word = "..."
        elif "=" in word and (found := _SECRET.search(word)):
            word = f"{word[: found.end()]}..."
        words.append(word)
    return shlex.join(words)

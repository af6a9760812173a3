"""The options that pytest and the command line share. Importing this costs nothing."""

from typing import Any

from parity.errors import UsageError

RESULTS_FILE = "results.json"
MODES = ("pynative", "graph")

OPTIONS: dict[str, dict[str, Any]] = {
    "device": {
        "metavar": "DEVICE",
        "default": "cpu",
        "help": "where the port runs: cpu (default), gpu or ascend, or with an index, ascend:1",
    },
    "reference-device": {
        "metavar": "DEVICE",
        "default": "cpu",
        "help": "where the torch reference runs (default: cpu)",
    },
    "mode": {
        "metavar": "MODE",
        "default": None,
        "help": "how MindSpore runs the port: pynative (default) or graph",
    },
    "pretrained": {
        "action": "store_true",
        "default": False,
        "help": "also compare on each port's pretrained checkpoint, which may be downloaded",
    },
    "limits": {
        "metavar": "FILE",
        "action": "append",
        "default": [],
        "help": "a TOML file of limits, applied after each selected port's own",
    },
    "reports": {
        "metavar": "FOLDER",
        "default": None,
        "help": f"where to write {RESULTS_FILE} (default: reports)",
    },
}

PYTEST_OPTIONS: dict[str, dict[str, Any]] = {
    **OPTIONS,
    "port": {
        "metavar": "NAME",
        "action": "append",
        "default": [],
        "help": "run only this port: a name, file.py:name or module:name; may be repeated",
    },
}


def check_mode(mode: str | None) -> str | None:
    """The mode as `MODES` spells it."""
    if mode is None:
        return None
    name = str(mode).strip().lower().removesuffix("_mode")
    if name not in MODES:
        raise UsageError(f"{mode!r} is not a mode. Use {' or '.join(map(repr, MODES))}.")
    return name

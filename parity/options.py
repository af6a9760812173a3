"""The options that pytest and the command line share. Importing this costs nothing."""

from typing import Any

from parity.errors import UsageError

RESULTS_FILE = "results.json"
MODES = ("pynative", "graph")
DTYPES = ("float32", "float16", "bfloat16")
FUZZ_CASES = {"quick": 14, "nightly": 1000, "off": 0}
"""How many cases each profile draws."""
MOST_RANKS = 64
RANK_TIMEOUT = 300.0
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}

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
    "dtype": {
        "metavar": "DTYPE",
        "default": None,
        "help": "what the port computes in: float32, float16 or bfloat16 (default: as it is built)",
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
    "emulate": {
        "action": "store_true",
        "default": False,
        "help": "fill in the operators that the device has no kernel for",
    },
    "recordings": {
        "metavar": "FOLDER",
        "default": None,
        "help": "compare each port with what `parity record` saved there, and not with torch",
    },
    "memory": {
        "metavar": "SIZE",
        "default": None,
        "help": "the budget beyond the models, past which activations go to disk (default: 4GB)",
    },
    "reports": {
        "metavar": "FOLDER",
        "default": None,
        "help": f"where to write {RESULTS_FILE} and index.html (default: reports)",
    },
}

ATTENTION_OPTIONS: dict[str, dict[str, Any]] = {
    "attention": {
        "choices": ("check", "sweep", "off"),
        "default": None,
        "help": "check each attention kernel on small cases (the default, unless ports are "
        "selected), check and time it on every case, or do neither",
    },
    "attention-select": {
        "metavar": "KEY=VALUES",
        "action": "append",
        "default": [],
        "help": "only these attention cases, such as length=1024,2048; the keys are kernel, dtype, "
        "phase, pattern, pass, batch, heads, head-size and length",
    },
    "attention-kernel": {
        "metavar": "PLACE",
        "action": "append",
        "default": [],
        "help": "add your own attention kernels: file.py, file.py:name or module:name",
    },
}

RANK_OPTIONS: dict[str, dict[str, Any]] = {
    "ranks": {
        "metavar": "N",
        "type": int,
        "default": None,
        "help": "run each port on N processes of this machine, launched with msrun",
    },
    "rank-timeout": {
        "metavar": "SECONDS",
        "type": float,
        "default": RANK_TIMEOUT,
        "help": f"how long the ranks may take over one comparison (default: {RANK_TIMEOUT:g})",
    },
}

PYTEST_OPTIONS: dict[str, dict[str, Any]] = {
    **OPTIONS,
    "fuzz": {
        "metavar": "PROFILE",
        "default": "quick",
        "help": "how much to fuzz: quick (default), nightly, or off for the pinned cases alone",
    },
    "fuzz-seed": {
        "metavar": "N",
        "type": int,
        "default": None,
        "help": "the seed of the fuzz cases (default: 0, and for nightly a new one)",
    },
    **ATTENTION_OPTIONS,
    **RANK_OPTIONS,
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


def check_profile(profile: str) -> str:
    """The fuzz profile as `FUZZ_CASES` spells it."""
    name = str(profile).strip().lower()
    if name not in FUZZ_CASES:
        raise UsageError(f"{profile!r} is not a fuzz profile. Use one of {', '.join(FUZZ_CASES)}.")
    return name


def check_ranks(ranks: int) -> int:
    if not isinstance(ranks, int) or not 2 <= ranks <= MOST_RANKS:
        raise UsageError(f"The number of ranks must be from 2 to {MOST_RANKS}, not {ranks!r}.")
    return ranks


def check_dtype(dtype: object) -> str | None:
    """The dtype as `DTYPES` spells it. Either framework's own objects are understood too."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if name not in DTYPES:
        raise UsageError(
            f"{dtype!r} is not a dtype that a port can be compared in. Use one of "
            f"{', '.join(DTYPES)}."
        )
    return name

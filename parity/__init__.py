"""Compare a MindSpore port with its PyTorch reference, layer by layer.

Names load on first use, so that importing the package, as pytest does in every project where it is
installed, costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.comparison import assert_parity, compare, use_device
    from parity.configs.findings import TranslatedConfig
    from parity.configs.reading import read_config
    from parity.configs.shrinking import shrink
    from parity.conversion.differences import WeightDifferences
    from parity.conversion.writing import Conversion
    from parity.errors import (
        CheckpointError,
        ConfigError,
        DeviceError,
        ModelError,
        ParityError,
        UsageError,
        WeightWarning,
    )
    from parity.harness.converting import convert
    from parity.harness.port import Port, Text
    from parity.harness.routing import translate_config
    from parity.harness.weights import compare_weights
    from parity.judging.limits import Excuses, Limit
    from parity.migration.loading import load_weights
    from parity.migration.mapping import WeightMapping
    from parity.report.storage import load_results
    from parity.result import Culprit, Layer, Measurement, Result

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Conversion",
    "Culprit",
    "DeviceError",
    "Excuses",
    "Layer",
    "Limit",
    "Measurement",
    "ModelError",
    "ParityError",
    "Port",
    "Result",
    "Text",
    "TranslatedConfig",
    "UsageError",
    "WeightDifferences",
    "WeightMapping",
    "WeightWarning",
    "assert_parity",
    "compare",
    "compare_weights",
    "convert",
    "load_results",
    "load_weights",
    "read_config",
    "shrink",
    "translate_config",
    "use_device",
]

_HOMES = (
    "errors",
    "result",
    "judging.limits",
    "harness.port",
    "configs.shrinking",
    "configs.findings",
    "harness.routing",
    "report.storage",
    "migration.mapping",
    "harness.converting",
    "harness.weights",
    "comparison",
    "migration.loading",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        module = import_module(f"parity.{home}")
        if hasattr(module, name):
            globals()[name] = getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module 'parity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Compare a MindSpore port with its PyTorch reference, layer by layer.

Names load on first use, so that importing the package, as pytest does in every project where it is
installed, costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.attention.cases import AttentionCase
    from parity.attention.kernels import AttentionKernel
    from parity.comparison import assert_parity, compare, use_device
    from parity.configs.findings import TranslatedConfig
    from parity.configs.reading import read_config
    from parity.configs.shrinking import shrink
    from parity.conversion.differences import WeightDifferences
    from parity.conversion.writing import Conversion
    from parity.diagnosis.scene import Mistake, Scene
    from parity.emulation.emulating import emulate_missing_kernels
    from parity.errors import (
        CheckpointError,
        ConfigError,
        DeviceError,
        ModelError,
        ParityError,
        StorageError,
        UsageError,
        WeightWarning,
    )
    from parity.fuzzing.declaration import Fuzz
    from parity.fuzzing.records import Counterexample, FuzzResult
    from parity.fuzzing.running import fuzz
    from parity.generating import generate
    from parity.generation.declaration import Decoder
    from parity.generation_comparison import compare_generation
    from parity.gradient_comparison import compare_gradients
    from parity.harness.converting import convert
    from parity.harness.port import Port, Text
    from parity.harness.routing import translate_config
    from parity.harness.weights import compare_weights
    from parity.judging.limits import Excuses, Limit
    from parity.loading import load_weights
    from parity.migration.mapping import WeightMapping
    from parity.ranks.comparison import compare_ranks
    from parity.ranks.declaration import DataParallel, Pipeline, TensorParallel
    from parity.recordings.making import record
    from parity.report.storage import load_results
    from parity.result import Culprit, Finding, Layer, Measurement, Result
    from parity.training.batches import BatchAdapter
    from parity.training.declaration import Recipe, Training
    from parity.training.logs import compare_loss_logs
    from parity.training.mixed import compare_mixed_precision
    from parity.training.optimizers import compare_optimizers
    from parity.training.outcome import TrainingCulprit, TrainingResult
    from parity.training.pipelines import compare_batches
    from parity.training.running import compare_training

__version__ = "0.6.0"

__all__ = [
    "AttentionCase",
    "AttentionKernel",
    "BatchAdapter",
    "CheckpointError",
    "ConfigError",
    "Conversion",
    "Counterexample",
    "Culprit",
    "DataParallel",
    "Decoder",
    "DeviceError",
    "Excuses",
    "Finding",
    "Fuzz",
    "FuzzResult",
    "Layer",
    "Limit",
    "Measurement",
    "Mistake",
    "ModelError",
    "ParityError",
    "Pipeline",
    "Port",
    "Recipe",
    "Result",
    "Scene",
    "StorageError",
    "TensorParallel",
    "Text",
    "Training",
    "TrainingCulprit",
    "TrainingResult",
    "TranslatedConfig",
    "UsageError",
    "WeightDifferences",
    "WeightMapping",
    "WeightWarning",
    "assert_parity",
    "compare",
    "compare_batches",
    "compare_generation",
    "compare_gradients",
    "compare_loss_logs",
    "compare_mixed_precision",
    "compare_optimizers",
    "compare_ranks",
    "compare_training",
    "compare_weights",
    "convert",
    "emulate_missing_kernels",
    "fuzz",
    "generate",
    "load_results",
    "load_weights",
    "read_config",
    "record",
    "shrink",
    "translate_config",
    "use_device",
]

_HOMES = {
    "attention.cases": "AttentionCase",
    "attention.kernels": "AttentionKernel",
    "comparison": "assert_parity compare use_device",
    "configs.findings": "TranslatedConfig",
    "configs.reading": "read_config",
    "configs.shrinking": "shrink",
    "conversion.differences": "WeightDifferences",
    "conversion.writing": "Conversion",
    "diagnosis.scene": "Mistake Scene",
    "emulation.emulating": "emulate_missing_kernels",
    "fuzzing.declaration": "Fuzz",
    "fuzzing.records": "Counterexample FuzzResult",
    "fuzzing.running": "fuzz",
    "generating": "generate",
    "generation_comparison": "compare_generation",
    "generation.declaration": "Decoder",
    "gradient_comparison": "compare_gradients",
    "harness.converting": "convert",
    "harness.port": "Port Text",
    "harness.routing": "translate_config",
    "harness.weights": "compare_weights",
    "judging.limits": "Excuses Limit",
    "loading": "load_weights",
    "migration.mapping": "WeightMapping",
    "ranks.comparison": "compare_ranks",
    "ranks.declaration": "DataParallel Pipeline TensorParallel",
    "recordings.making": "record",
    "report.storage": "load_results",
    "result": "Culprit Finding Layer Measurement Result",
    "training.batches": "BatchAdapter",
    "training.declaration": "Recipe Training",
    "training.logs": "compare_loss_logs",
    "training.mixed": "compare_mixed_precision",
    "training.optimizers": "compare_optimizers",
    "training.outcome": "TrainingCulprit TrainingResult",
    "training.pipelines": "compare_batches",
    "training.running": "compare_training",
}
"""The module of each name that is not in ``errors``."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names.split()), "errors")
    globals()[name] = getattr(import_module(f"parity.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

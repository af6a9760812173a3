"""Find out, on a shrunk config, which fields the two models read and which change the numbers."""

from __future__ import annotations

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.configs import rotary
from parity.configs.effects import UNKNOWN, nudges
from parity.configs.reading import quietly
from parity.configs.shrinking import shrink
from parity.configs.translation import levels_of
from parity.configs.watching import watching
from parity.errors import ConfigError, ModelError
from parity.frameworks import mindspore_side, torch_side
from parity.frameworks.adapter import Adapter
from parity.harness.checkpoints import seed_weights
from parity.harness.port import Port, Text
from parity.harness.references import as_class, port_config_of
from parity.harness.samples import stock_inputs
from parity.records import Array

_ROUNDING = 2e-6


class Probe:
    """A port whose ``config`` is the one in question. Each model is built when first needed."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self.failure: Exception | None = None
        """What the port raised, if `port_reads` found that it cannot be built."""

    @cached_property
    def port_reads(self) -> set[str]:
        """The paths that the port reads from its own config, while it is built and run."""
        port = self._port
        with suppress(Exception), quietly():  # a port may insist on its real sizes
            config = port_config_of(port, copy.deepcopy(self._small))
            with watching(config) as reads, mindspore_side.fresh_state():
                cell = port.port(config)
                with suppress(Exception):  # a comparison will report it, with the layer
                    before = set(reads)
                    try:
                        inputs = self._inputs(self._small, self._reference, cell)
                    finally:
                        reads &= before  # those were the reference's
                    _run(mindspore_side.MindSporeAdapter(cell), inputs)
            return reads
        return self.reads_in_building(port.config)

    def reads_in_building(self, reference_config: Any) -> set[str]:
        reads: set[str] = set()
        try:
            config = port_config_of(self._port, copy.deepcopy(reference_config))
            with watching(config) as reads:
                mindspore_side.built_lazily(lambda: self._port.port(config))
        except ConfigError:
            raise
        except Exception as error:
            self.failure = error
        return reads

    def builds_with(self, path: str, value: Any) -> bool:
        """Whether that value, in place of the field's, is what lets the port be built."""
        trial = Probe(self._port)
        with suppress(Exception):
            trial.reads_in_building(shrink(_with(self._port.config, path, value)))
            return trial.failure is None
        return False

    @cached_property
    def reference_reads(self) -> set[str] | None:
        """The paths that the reference reads, or None if it does not run on the shrunk config."""
        with suppress(Exception):
            config, inputs = copy.deepcopy(self._small), self._stock
            with watching(config) as reads:
                self._outputs(config, inputs)
            return reads
        return None

    def matters(self, path: str, value: Any, otherwise: Any) -> bool | None:
        """Whether the reference's numbers depend on the field. None if that cannot be told."""
        if self.reference_reads is None:
            return None
        prefix = path[: path.rfind(".") + 1]
        small = levels_of(self._small)[prefix].fields.get(path.removeprefix(prefix))
        if otherwise is not UNKNOWN and small == value:
            try:
                if self._differs(path, otherwise):
                    return True
            except Exception:
                return None
            if not isinstance(value, int | float) or isinstance(value, bool):
                return False
        # A limit or a threshold may act only beyond what the smoke input reaches.
        verdicts = []
        for other in nudges(small):
            with suppress(Exception):
                verdicts.append(self._differs(path, other))
        return any(verdicts) if verdicts else None

    def differs_from(self, build: Any, kind: type) -> str | None:
        """How the reference differs from another class on the same config, if that can be told."""
        with suppress(Exception):
            ours = torch_side.TorchAdapter(self._build(copy.deepcopy(self._small)))
            config = as_class(self._small, kind)
            # Kernels disagree on the rows that padding hides.
            config._attn_implementation = ours.model.config._attn_implementation
            with quietly():
                other = torch_side.TorchAdapter(build(config))
            seed_weights(ours)
            theirs, held = (
                {weight.name: weight for weight in model.tensors if weight.required}
                for model in (other, ours)
            )
            if len({sum(weight.size for weight in w.values()) for w in (theirs, held)}) > 1:
                odd = min(held.keys() ^ theirs.keys(), default="")
                return "has other weights" + f", such as {odd}" * bool(odd)
            for name, weight in theirs.items():
                other.overwrite(weight, held[name].read())
            with quietly():
                first, second = (_run(model, self._stock)[0] for model in (ours, other))
            if not _agree(ours.to_numpy(first), ours.to_numpy(second), 50 * _ROUNDING):
                return "gives other numbers with the same weights"
        return None

    @cached_property
    def _small(self) -> Any:
        return shrink(self._port.config)

    @cached_property
    def _reference(self) -> Any:
        return self._build(copy.deepcopy(self._small))

    @cached_property
    def _usual(self) -> tuple[Any, list[Array]]:
        return self._outputs(copy.deepcopy(self._small), self._stock)

    def _build(self, config: Any) -> Any:
        with torch_side.seeded(0), quietly():
            return self._port.reference(config)

    def _inputs(self, config: Any, reference: Any, cell: Any = None) -> Any:
        inputs, config = self._port.inputs, copy.deepcopy(config)
        if isinstance(inputs, Text):
            return stock_inputs(inputs, config, reference, cell)
        with suppress(Exception), quietly():  # the declared ones may be too long for a shrunk model
            given = inputs(config) if callable(inputs) else inputs
            _run(torch_side.TorchAdapter(reference), given)
            return given
        return stock_inputs(Text(), config, reference, cell)

    def _outputs(self, config: Any, inputs: Any) -> tuple[Any, list[Array]]:
        """The shapes of the reference's weights, and what it returns with seeded ones."""
        reference = torch_side.TorchAdapter(self._build(config))
        seed_weights(reference)
        with torch_side.seeded(0), torch_side.one_thread(), quietly():
            result = _run(reference, inputs)
        tensors = trees.leaves(result, reference.tensor_type)
        shapes = [weight.shape for weight in reference.tensors if weight.required]
        return shapes, [reference.to_numpy(tensor) for _, tensor in tensors]

    @cached_property
    def _stock(self) -> Any:
        """One sample if the reference refuses a batch, as a classifier with no pad token does."""
        inputs = self._inputs(self._small, self._reference)
        if isinstance(self._port.inputs, Text):
            try:
                with quietly():
                    _run(torch_side.TorchAdapter(self._reference), inputs)
            except ModelError:
                return {name: array[:1] for name, array in inputs.items()}
        return inputs

    def _differs(self, path: str, value: Any) -> bool:
        shapes, outputs = self._outputs(_with(self._small, path, value), self._stock)
        usual_shapes, usual = self._usual
        return (
            shapes != usual_shapes
            or [array.shape for array in outputs] != [array.shape for array in usual]
            or not all(map(_agree, outputs, usual))
        )


def _run(model: Adapter, inputs: Any) -> Any:
    return model.run(Feed.of(inputs, (model,)).for_model(model))


def _agree(first: Array, second: Array, share: float = _ROUNDING) -> bool:
    scale = float(np.abs(second[np.isfinite(second)].astype(float)).max(initial=0))
    return bool(np.allclose(first, second, rtol=0, atol=share * scale, equal_nan=True))


def _with(config: Any, path: str, value: Any) -> Any:
    """A copy of the config with one field changed, and nothing derived from it."""
    config = copy.deepcopy(config)
    prefix = path[: path.rfind(".") + 1]
    level, name = levels_of(config)[prefix], path.removeprefix(prefix)
    table = vars(level.config).get("rope_parameters")
    if table and name in (*rotary.APART, "rope_scaling"):
        level.config.rope_parameters = rotary.gathered({**level.fields, name: value})
    if not table or name != "rope_scaling":
        setattr(level.config, name, value)
    return config

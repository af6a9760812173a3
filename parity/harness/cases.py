"""A case is a declared port with one set of weights. pytest and the command line both run these."""

from __future__ import annotations

import copy
import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parity.capture.inputs import Inputs
from parity.comparison import compare, require_models
from parity.emulation.emulating import emulating_if
from parity.errors import ModelError, ParityError, UsageError, origin, require_mindspore, summarise
from parity.frameworks.devices import Device
from parity.generating import require_decoder
from parity.generation.names import takes_cache
from parity.generation.reading import NoDecoderError
from parity.generation_comparison import compare_generation
from parity.harness.port import Port, Text
from parity.harness.references import Reference, port_config_of
from parity.harness.samples import stock_inputs, takes_text
from parity.judging.limits import Limit, load_limits
from parity.memory import check_memory
from parity.migration.mapping import WeightMapping
from parity.options import OPTIONS, check_dtype, check_mode
from parity.result import Result
from parity.runs.oracle import Oracle

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Settings:
    device: Device
    reference_device: Device
    limits: tuple[Limit, ...] = ()
    """Applied after each port's own."""
    mode: str | None = None
    dtype: str | None = None
    """None leaves each port in the dtype that it is built in."""
    emulate: bool = False
    recordings: Path | None = None
    """The folder of the recordings that stand in for the references."""
    memory: int | None = None

    @classmethod
    def parse(
        cls,
        device: str,
        reference_device: str,
        limits: Iterable[str],
        mode: str | None = None,
        dtype: str | None = None,
        emulate: bool = False,
        recordings: str | None = None,
        memory: str | None = None,
    ) -> Settings:
        rules = tuple(load_limits(list(limits)))
        devices = Device.parse(device), Device.parse(reference_device)
        folder = Path(recordings).absolute() if recordings else None
        mode, dtype = check_mode(mode), check_dtype(dtype)
        return cls(*devices, rules, mode, dtype, emulate, folder, check_memory(memory))

    @classmethod
    def of(cls, options: object, prefix: str = "") -> Settings:
        """From parsed options. One that a command lacks has its default."""
        given = {
            name: getattr(options, prefix + name, OPTIONS[name.replace("_", "-")]["default"])
            for name in inspect.signature(cls.parse).parameters
        }
        return cls.parse(**given)

    def require_devices(self) -> None:
        """Raise if a device is absent, or lacks the dtype.

        A run on the CPU imports no framework here, unless it is in bfloat16.
        """
        if self.device.kind != "cpu":
            from parity.frameworks import mindspore_side

            mindspore_side.require_device(self.device)
        if self.reference_device.kind != "cpu":
            from parity.frameworks import torch_side

            torch_side.find_device(self.reference_device)
        if self.dtype == "bfloat16" and not self.emulate:
            from parity.frameworks import half_mindspore

            self.use_devices()
            half_mindspore.require_matmul(self.dtype)

    def use_devices(self) -> None:
        """Set up this process. It must come before any port is imported."""
        require_mindspore()
        from parity.frameworks import mindspore_side

        if not self.recordings and not find_spec("torch"):
            raise UsageError(
                "torch is not installed, so no reference can run. Install it, or run `parity "
                "record` where it is, and give --recordings here."
            )
        mindspore_side.use_device(self.device)


@dataclass(frozen=True)
class Case:
    port: Port
    pretrained: bool = False
    title: str = ""
    """The name of a case that was routed from a checkpoint or a config."""
    spec: str = ""
    """What names it on a command line, where that is known."""

    @property
    def name(self) -> str:
        return self.title or self.port.name + "-pretrained" * self.pretrained

    def build(self) -> tuple[Any, Any, Inputs]:
        """The reference, the port with the same weights, and their inputs."""
        reference, port, inputs = self.build_unloaded()
        self.load(reference, port, inputs)
        return reference, port, inputs

    def load(self, reference: Any, port: Any, inputs: Inputs) -> WeightMapping | None:
        """Give the port its weights. The result is the mapping, if the declaration uses one."""
        from parity.harness.loading import load_declared

        with self.running("port", "the weights function"):
            return load_declared(self.port, reference, port, inputs)

    def build_unloaded(self) -> tuple[Any, Any, Inputs]:
        """The reference with its weights, the port as it was built, and their inputs."""
        from parity.frameworks import torch_side
        from parity.harness import checkpoints

        declared = self.port
        if self.pretrained:
            reference = checkpoints.load_pretrained(declared, self._checkpoint_config())
            config = reference.config
        else:
            config = copy.deepcopy(declared.config)
            with self.running("reference", "building the reference"), torch_side.seeded(0):
                reference = declared.reference(*_given(config))
        port = self.port_on(config)
        require_models(reference, port)
        if declared.weights is not None and not self.pretrained:
            checkpoints.seed_weights(torch_side.TorchAdapter(reference))
        inputs = declared.inputs
        if isinstance(inputs, Text):
            real_text = self.pretrained and takes_text(config, reference)
            tokenizer = checkpoints.load_tokenizer(declared, config) if real_text else None
            inputs = stock_inputs(inputs, config, reference, port, tokenizer)
        elif callable(inputs):
            with self.running("inputs", "the inputs function"):
                inputs = inputs(config)
        return reference, port, inputs

    def port_on(self, config: Any) -> Any:
        """The port for this config of the reference, ready to be loaded."""
        from parity.frameworks import mindspore_side

        declared = self.port
        with self.running("port", "building the port"):
            given = _given(port_config_of(declared, config))
            if declared.weights is None:
                return declared.port(*given)
            return mindspore_side.built_lazily(lambda: declared.port(*given))

    def build_port(self) -> Any:
        """The port alone, on the declared config. Its weights take no memory until they are set."""
        from parity.frameworks import mindspore_side

        with self.running("port", "building the port"):
            config = port_config_of(self.port, copy.deepcopy(self.port.config))
            return mindspore_side.built_lazily(lambda: self.port.port(*_given(config)))

    def build_reference(self) -> Any:
        """The reference alone, on the declared config. One of transformers' gets no values."""
        from parity.frameworks import torch_weights

        is_lazy = hasattr(self.port.reference, "from_pretrained")
        lazily = torch_weights.without_values() if is_lazy else nullcontext()
        with self.running("reference", "building the reference"), lazily:
            return self.port.reference(*_given(copy.deepcopy(self.port.config)))

    @property
    def generation_name(self) -> str:
        return f"{self.name}-generation"

    @property
    def may_decode(self) -> bool:
        """False only where the declaration shows that there is no generation to check."""
        declared = self.port
        if declared.decoder is not None:
            return bool(declared.decoder)
        can_generate = getattr(declared.reference, "can_generate", None)
        construct = getattr(declared.port, "construct", None)
        return not (can_generate and construct) or can_generate() or takes_cache(construct)

    def compare(self, settings: Settings, progress: Progress = lambda step: None) -> Result:
        with self.built(settings, progress) as built:
            return built.compare()

    def compare_generation(self, settings: Settings) -> Result | None:
        if not (self.port.decoder or hasattr(self.port.reference, "can_generate")):
            try:  # before any weights are loaded
                reference, _, inputs = self.build_unloaded()
                require_decoder(reference, inputs)
            except ParityError:  # if the models cannot be built, the other suites say so
                return None
        with self.built(settings) as built:
            return built.compare_generation()

    @contextmanager
    def built(self, settings: Settings, progress: Progress = lambda step: None) -> Iterator[Built]:
        """Both models, with MindSpore set up for them until the block ends."""
        declared = self.port
        options = {
            "limits": [*load_limits(declared.limits), *settings.limits],
            "mapping": declared.mapping,
            "excuse": declared.excuse,
            "dtype": settings.dtype,
            "progress": progress,
        }
        with self.prepared(settings):
            if settings.recordings:
                from parity.harness.recorded import replayed

                progress("opening the recording")
                yield Built(self, (*replayed(self, settings.recordings), None), options)
                return
            from parity.frameworks import torch_side

            progress(f"loading {declared.pretrained}" if self.pretrained else "building the models")
            reference, port, inputs = self.build()
            reference = reference.to(torch_side.find_device(settings.reference_device))
            yield Built(self, (reference, port, inputs), options, settings.memory)

    @contextmanager
    def prepared(self, settings: Settings) -> Iterator[None]:
        """The state of both frameworks in which this case is built and run."""
        from parity.frameworks import mindspore_side

        if self.pretrained:
            gc.collect()  # the records of the last comparison hold both its models
        with ExitStack() as stack:
            stack.enter_context(mindspore_side.fresh_state(settings.mode))
            if settings.device.kind == "cpu" and not settings.recordings:
                from parity.frameworks import torch_side

                stack.enter_context(torch_side.one_thread())
            stack.enter_context(emulating_if(settings.emulate))
            yield

    def _checkpoint_config(self) -> Any:
        """Checked before any weights are fetched. None if the reference is not transformers'."""
        from parity.harness import checkpoints, review

        config = checkpoints.load_config(self.port)
        if config is not None and config != self.port.config:
            review.review(self.port, Reference(self.port.reference, config)).require_supported()
        return config

    @contextmanager
    def running(self, side: str, step: str) -> Iterator[None]:
        try:
            yield
        except ParityError:
            raise
        except Exception as error:
            raise ModelError(
                f"Port {self.port.name!r}: {step} raised {summarise(error)}\n"
                f"{origin(error)}Check that code, and the config in the declaration.",
                side,
            ) from error


@dataclass(frozen=True)
class Built:
    case: Case
    arguments: tuple[Any, Any, Any]
    """The reference, the port and their inputs; or a recording, the port and None."""
    options: dict[str, Any]
    memory: int | None = None

    def compare(self) -> Result:
        more: dict[str, Any] = {"diagnosers": self.case.port.diagnosers, "memory": self.memory}
        return compare(*self.arguments, **self.options | more, name=self.case.name)

    def compare_generation(self) -> Result | None:
        """None if the port turns out to be no decoder, and was not declared as one."""
        if isinstance(self.arguments[0], Oracle):  # a recording has one pass, and cannot decode
            return None
        decoder, name = self.case.port.decoder or None, self.case.generation_name
        try:
            return compare_generation(*self.arguments, **self.options, decoder=decoder, name=name)
        except NoDecoderError:
            if decoder:
                raise
            return None


def cases_of(ports: list[Port], pretrained: bool) -> list[Case]:
    """Each port on its small config and, if asked, on its checkpoint too."""
    real = [Case(port, pretrained=True) for port in ports if pretrained and port.pretrained]
    if pretrained and not real:
        raise UsageError(
            f"No checkpoint is declared for {', '.join(port.name for port in ports)}. Give "
            "parity.Port its pretrained=, or leave out the pretrained option."
        )
    return [Case(port) for port in ports] + real


def _given(config: Any) -> tuple[Any, ...]:
    return () if config is None else (config,)

"""`Port`: declare a port once, and every suite runs on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import Any, Literal

from parity.capture.inputs import Inputs
from parity.configs.reading import is_config
from parity.diagnosis.registry import Diagnoser
from parity.errors import UsageError
from parity.fuzzing.declaration import Fuzz
from parity.generation.declaration import Decoder
from parity.judging.limits import Excuses, Limits
from parity.migration.mapping import Rules, WeightMapping
from parity.pairing.explicit import PathMapping
from parity.ranks.declaration import Parallel, named
from parity.records import Array
from parity.training.declaration import Training


@dataclass(frozen=True)
class Text:
    """Padded token ids and their ``attention_mask``: seeded ones, or real text when pretrained."""

    file: str | PathLike[str] | None = None
    """UTF-8 text, one sample a line. By default, a few English paragraphs."""
    padding_side: Literal["left", "right"] = "right"
    """A causal model never sees right padding, so only left padding tests its mask."""
    labels: bool = False
    """Also give ``labels`` that suit the reference's head, so that the losses are compared."""

    def __post_init__(self) -> None:
        if self.padding_side not in ("left", "right"):
            raise UsageError(f"padding_side must be 'left' or 'right', not {self.padding_side!r}.")


@dataclass(frozen=True)
class _WithoutTorch:
    """Stands for the reference, so that the port can be declared and compared with a recording."""

    name: str

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise UsageError(
            f"The reference of {self.name!r} needs torch, which is not installed. Install it, or "
            "run `parity record` where it is, and give --recordings here."
        )

    from_pretrained = __call__


@dataclass(frozen=True)
class Port:
    """A MindSpore port and its reference."""

    name: str
    _: KW_ONLY
    reference: Callable[..., Any]
    """Builds the torch module from the config. A transformers model class does."""
    port: Callable[..., Any]
    """Builds the MindSpore cell from the same config."""
    config: Any = None
    """A small config for the offline run. With none, a transformers reference gets a shrunk one,
    and any other is built without arguments, as is the port."""
    weights: Rules | Callable[[dict[str, Array]], Mapping[str, Array]] | None = field(
        default_factory=dict
    )
    """Rules to force, while the rest is found; or a function from the reference's state dict to the
    port's. None: both are built with their weights."""
    inputs: Inputs | Callable[[Any], Inputs] | Text = Text()
    """The inputs, or a function from the config to them."""
    pretrained: str | PathLike[str] | None = None
    """A hub name or folder for ``reference.from_pretrained``."""
    limits: Limits = ()
    mapping: PathMapping | None = None
    excuse: Excuses | None = None
    decoder: Decoder | Literal[False] | None = None
    """How it decodes, where its signatures do not tell. False leaves out the generation suite."""
    diagnosers: Sequence[Diagnoser] = ()
    """Known mistakes of your own, tried before parity's."""
    port_config: type | None = None
    """The port's own config class, to which the reference's config is translated."""
    renames: Mapping[str, str] | None = None
    """The reference's field names to those of ``port_config``, beyond the usual ones."""
    fixed: Mapping[str, Any] | None = None
    """Fields of ``port_config`` to values, or to functions of the reference's config."""
    vouch: Collection[str] | Mapping[str, Any] = ()
    """Fields without which the port is right: at any value, or at the one given."""
    model_types: Collection[str] | None = None
    """The ``model_type`` values that lead to this port. By default, its reference's."""
    fuzz: Fuzz | Literal[False] | None = None
    """What to draw, beyond or within what the config suggests. False leaves out the fuzz suite."""
    training: Training | Literal[False] | None = None
    """Its loss, optimizers and data, where they are not the usual. False: it is never trained."""
    parallel: Parallel | Sequence[Parallel] | Literal[False] | None = None
    """How it is spread over several ranks. By default, data parallel. False: it never is."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise UsageError("A Port's first argument is its name, such as 'bert'.")
        if type(self.reference).__name__ == "DummyObject":  # transformers' class, without torch
            object.__setattr__(self, "reference", _WithoutTorch(self.name))
        for side in ("reference", "port"):
            build = getattr(self, side)
            is_model = hasattr(build, "state_dict") and not isinstance(build, type)
            if is_model or not callable(build):
                raise UsageError(
                    f"Port {self.name!r}: {side} must be a class or function that builds the "
                    f"model, not a {type(build).__name__} object. Leave out the call."
                )
        if _is_class_of("mindspore", self.reference) and _is_class_of("torch", self.port):
            raise UsageError(
                f"Port {self.name!r}: reference and port are swapped. The reference is the torch "
                "model, and the port is the MindSpore one."
            )
        if isinstance(self.inputs, type) and issubclass(self.inputs, Text):
            raise UsageError(f"Port {self.name!r}: write inputs=parity.Text(), with the call.")
        is_rules = isinstance(self.weights, WeightMapping | Mapping | str | PathLike)
        if not (is_rules or self.weights is None or callable(self.weights)):
            raise UsageError(
                f"Port {self.name!r}: weights must be a dict of rules, a mapping or its file, or a "
                "function from the reference's state dict to the port's. Leave it out to have the "
                "mapping found."
            )
        if self.pretrained and not hasattr(self.reference, "from_pretrained"):
            raise UsageError(
                f"Port {self.name!r} names a pretrained checkpoint, so its reference must be a "
                "class with from_pretrained(), as transformers' models are."
            )
        if self.decoder is not False and not isinstance(self.decoder, Decoder | None):
            raise UsageError(f"Port {self.name!r}: decoder must be a parity.Decoder, or False.")
        if self.fuzz is not False and not isinstance(self.fuzz, Fuzz | None):
            raise UsageError(f"Port {self.name!r}: fuzz must be a parity.Fuzz, or False.")
        if self.training is not False and not isinstance(self.training, Training | None):
            raise UsageError(f"Port {self.name!r}: training must be a parity.Training, or False.")
        if self.parallel:
            named(self.parallel)
        self._settle_configs()

    def _settle_configs(self) -> None:
        from parity.harness import ownership, references

        for name in ("vouch", "model_types"):
            if isinstance(given := getattr(self, name), str):
                object.__setattr__(self, name, (given,))
        references.check_config(self)
        object.__setattr__(self, "reference", references.concrete_reference(self))
        if self.config is None:
            object.__setattr__(self, "config", references.default_config(self))
        if self.port_config is None and (self.renames or self.fixed):
            raise UsageError(
                f"Port {self.name!r}: renames and fixed fill the port's own config class. Name "
                "that class as port_config=."
            )
        if self.port_config is not None and not isinstance(self.port_config, type):
            raise UsageError(
                f"Port {self.name!r}: port_config must be a class, not a "
                f"{type(self.port_config).__name__} object. Give values of your own as fixed=."
            )
        if self.port_config is not None and not is_config(self.config):
            raise UsageError(
                f"Port {self.name!r}: port_config is filled from a transformers config, so give "
                "one as config=, or a transformers model class as the reference."
            )
        ownership.check_declaration(self)


def _is_class_of(package: str, build: Any) -> bool:
    kinds = getattr(build, "__mro__", ())
    return any(kind.__module__.partition(".")[0] == package for kind in kinds)

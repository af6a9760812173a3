"""The faults on record. They change no measurement: they only tell a known fault from a new one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from parity.frameworks.devices import Device
from parity.operators.inputs import PROBES
from parity.operators.records import GRADIENT, INEXACT, VALUE, WRONG, Platform
from parity.options import DTYPES


@dataclass(frozen=True)
class Fault:
    """Each field but the verdict is a list of words. ``value`` and ``gradient`` list probes."""

    operators: str
    value: str = ""
    gradient: str = ""
    verdict: str = WRONG
    dtypes: str = "float32 float16"
    versions: str = "2.9.0 2.10.0"
    devices: str = "cpu"

    def applies_on(self, platform: Platform) -> bool:
        return (
            platform.mindspore in self.versions.split()
            and Device.parse(platform.device).kind in self.devices.split()
            and platform.dtype in self.dtypes.split()
        )


_ANY = " ".join(PROBES)
_USUAL = "ordinary nan infinite after-length-1 twice"
"""The probes that hold ordinary values."""
_SOFTMAXES = "ops.softmax mint.softmax"

_MEASURED = (
    Fault(f"{_SOFTMAXES} nn.MultiheadAttention", gradient="after-length-1"),
    Fault(f"{_SOFTMAXES} nn.MultiheadAttention", "masked-row", "masked-row", dtypes="float32"),
    Fault(_SOFTMAXES, "nan infinite", dtypes="float32"),
    Fault("nn.MultiheadAttention(mixed-masks)", "ordinary", "ordinary"),
    Fault("ops.matmul Tensor.__matmul__ ops.var", gradient="length-1"),
    Fault("Tensor.add_ Tensor.mul_ Tensor.div_", _ANY, dtypes="float32 float16 bfloat16"),
    Fault("Tensor.sub_", _ANY),
    Fault("mint.optim.Adam", "ordinary", versions="2.10.0"),
    Fault("ops.relu ops.softplus ops.clamp ops.maximum ops.minimum ops.amax ops.argmax", "nan"),
    Fault("ops.topk", "nan", "nan"),
    Fault("ops.log_softmax", "nan infinite"),
    Fault("ops.logsumexp", "infinite masked-row", "infinite"),
    Fault("ops.cross_entropy ops.hardswish", "infinite"),
    Fault("ops.mish", "infinite huge"),
    Fault("ops.cross_entropy ops.cumsum ops.gelu", "huge", dtypes="float16"),
    Fault("ops.mish ops.silu ops.var", gradient="huge", dtypes="float16"),
    Fault("ops.tanh", _USUAL, _USUAL, INEXACT, "float32"),
    Fault("ops.mish", "", _USUAL, INEXACT, "float32"),
    Fault("ops.exp", "huge", "huge", INEXACT, "float32"),
    Fault("ops.cumsum", f"{_USUAL} tiny", f"{_USUAL} huge tiny", INEXACT, "float16"),
)

_on_cards = partial(Fault, dtypes=" ".join(DTYPES), versions="2.10.0", devices="gpu ascend")
_READ = (
    _on_cards("nn.MultiheadAttention(mixed-masks)", "ordinary", "ordinary"),
    _on_cards("ops.logsumexp", "infinite masked-row", "infinite"),
    _on_cards("ops.cross_entropy", "infinite"),
    _on_cards("ops.cross_entropy", "huge", dtypes="float16"),
    _on_cards("ops.var", gradient="length-1", devices="ascend"),
    _on_cards("Tensor.add_ Tensor.sub_ Tensor.mul_ Tensor.div_", _ANY, devices="gpu"),
    _on_cards("mint.optim.Adam", "ordinary", devices="gpu"),
)
"""Those that lie in Python code which a card shares with the CPU. No card has confirmed them."""


def known_on(platform: Platform) -> dict[tuple[str, str, str], str]:
    """The verdict on record for each operator, probe and aspect."""
    return {
        (operator, probe, aspect): fault.verdict
        for fault in (*_MEASURED, *_READ)
        if fault.applies_on(platform)
        for operator in fault.operators.split()
        for aspect, probes in ((VALUE, fault.value), (GRADIENT, fault.gradient))
        for probe in probes.split()
    }

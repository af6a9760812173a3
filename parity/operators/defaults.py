"""Read a default off both frameworks, and try the way round a difference."""

from __future__ import annotations

from parity.frameworks import operator_running as running
from parity.frameworks.operator_running import MindSporeCall, TorchCall
from parity.operators.records import Default, Function, Reading


def read(default: Default) -> Reading:
    def setting(side: type[TorchCall | MindSporeCall], function: Function) -> str:
        with running.isolated():
            return default.read(lambda *arrays: side(function, arrays, "float32").value())

    def on_device(function: Function) -> str | None:
        try:
            return setting(MindSporeCall, function)
        except Exception:  # the report lists it as not measured
            return None

    expected, found = setting(TorchCall, default.reference), on_device(default.port)
    remedy = default.remedy if found not in (None, expected) else None
    way_round = remedy.text if remedy and on_device(remedy.port) == expected else ""
    return Reading(default.name, default.what, expected, found, way_round)

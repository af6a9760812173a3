"""What the comparisons of a run ran on."""

from __future__ import annotations

from collections.abc import Sequence

from parity.report import words
from parity.report.sections import Table
from parity.result import Result


def environment_table(results: Sequence[Result]) -> Table:
    alike: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        ran = result.environment
        port = f"{ran.device}, {ran.dtype}, {ran.mode}"
        reference = f"{ran.reference_device}, {ran.reference_dtype}"
        versions = ", ".join(f"{name} {version}" for name, version in ran.versions.items())
        key = port, reference, versions, ", ".join(ran.emulated) or "nothing"
        alike.setdefault(key, []).append(result)
    rows = [
        [
            *key,
            words.few(dict.fromkeys(r.name for r in own)),
            f"{sum(r.seconds for r in own):.1f} s",
        ]
        for key, own in alike.items()
    ]
    return Table("", ["port on", "reference on", "versions", "emulated", "results", "time"], rows)

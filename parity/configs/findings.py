"""What became of each field of a config, as records and as text."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from parity.configs.names import GROUPS, group
from parity.configs.reading import Fields
from parity.errors import ConfigError
from parity.files import write_text

Status = Literal["kept", "renamed", "defaulted differently", "unsupported", "port only"]

_VALUE_WIDTH = 28


@dataclass(frozen=True)
class Finding:
    name: str
    """As the config's file spells it, with dots for nested configs."""
    value: Any
    status: Status
    targets: tuple[str, ...] = ()
    """The fields of the port's config that get the value."""
    remark: str = ""
    error: bool = False

    @property
    def group(self) -> str:
        return group(self.name)

    @property
    def verdict(self) -> str:
        """The status as it is shown."""
        return "not needed" if self.status == "unsupported" and not self.error else self.status

    @property
    def outcome(self) -> str:
        status = self.verdict
        if self.error:
            status += ", ERROR"
        elif self.targets and self.targets != (self.name,):
            status += f" {'to' if status == 'renamed' else 'as'} {', '.join(self.targets)}"
        return f"{status}: {self.remark}" if self.remark else status


@dataclass(frozen=True)
class TranslatedConfig:
    """A config as one port takes it."""

    port: str
    fields: tuple[Finding, ...]
    values: Fields
    """The keyword arguments of the port's config class."""
    remarks: tuple[str, ...] = ()
    stranger: str = ""
    """Set if the config is of a family that has little to do with the port's."""

    @property
    def errors(self) -> list[Finding]:
        """The unsupported fields that change the numbers, or may."""
        return [finding for finding in self.fields if finding.error]

    def require_supported(self) -> None:
        if not self.errors:
            return
        lines = [f"{e.name} = {spell(e.value)}: {e.remark}" for e in self.errors]
        advice = self.stranger or (
            "Make the port read each one, or name its field with renames= in parity.Port. If "
            f"the port is right without one, say so: vouch=[{self.errors[0].name!r}] there, or "
            f"--vouch {self.errors[0].name}."
        )
        head = f"Port {self.port!r} does not support this config:"
        raise ConfigError("\n  ".join([head, *lines]) + f"\n{advice}")

    def save(self, path: str | PathLike[str]) -> None:
        """Write the values as JSON, unless a field is an error."""
        self.require_supported()
        save_fields(self.values, path)

    def __str__(self) -> str:
        width = max(len(finding.name) for finding in self.fields)
        lines = []
        for title in GROUPS:
            rows = [
                f"  {f.name:{width}}  {spell(f.value, _VALUE_WIDTH):{_VALUE_WIDTH}}  {f.outcome}"
                for f in self.fields
                if f.group == title
            ]
            lines += [title, *rows] * bool(rows)
        counts = Counter(finding.verdict for finding in self.fields)
        total = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        errors = f"{len(self.errors)} error{'s' * (len(self.errors) != 1)}"
        return "\n".join([*lines, "", *self.remarks, f"Port {self.port!r}: {total}; {errors}."])


def save_fields(fields: Fields, path: str | PathLike[str]) -> None:
    text = json.dumps(fields, indent=2, ensure_ascii=False, default=_plain)
    write_text(path, text + "\n", "the config")


def spell(value: Any, width: int = 200) -> str:
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _plain(value: Any) -> Any:
    """MindSpore's dtypes go by their names, and other objects by their attributes."""
    if type(value).__module__.startswith("mindspore"):
        return str(value).lower()
    return getattr(value, "value", None) or getattr(value, "__dict__", None) or str(value)

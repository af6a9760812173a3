"""Find kernels: the bundled ones, those of entry points, and those that the user names."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from parity.attention.kernels import AttentionKernel, has_mindspore
from parity.errors import UsageError
from parity.harness.registry import _split, import_source

GROUP = "parity.attention"


def find_kernels(places: Iterable[str] = ()) -> list[AttentionKernel]:
    from parity.frameworks import attention_torch

    kernels = list(attention_torch.KERNELS)
    if has_mindspore():
        from parity.frameworks import attention_ascend, attention_mindspore

        kernels += [*attention_mindspore.KERNELS, *attention_ascend.KERNELS]
    installed = sorted(point.value for point in entry_points(group=GROUP))
    kernels += [kernel for place in (*installed, *places) for kernel in _load(place)]
    unique: dict[str, AttentionKernel] = {}
    for kernel in kernels:
        if kernel.framework == "mindspore" and not has_mindspore():
            raise UsageError(
                f"{kernel.name} is declared for MindSpore, which is not installed. Install it, or "
                'if the kernel takes torch tensors, declare it with framework="torch".'
            )
        if unique.setdefault(kernel.name, kernel) is not kernel:
            raise UsageError(f"Two attention kernels are named {kernel.name!r}. Rename one.")
    return list(unique.values())


def _load(place: str) -> list[AttentionKernel]:
    source, attribute = (place, "") if place.endswith(".py") else _split(place)
    members = vars(import_source(source, Path.cwd())).items()
    declared = {name: kernel for name, kernel in members if isinstance(kernel, AttentionKernel)}
    kernels = [k for name, k in declared.items() if attribute in ("", name, k.name)]
    if not kernels:
        wanted = f" named {attribute!r}" if attribute else ""
        others = f"It has: {', '.join(declared)}." if declared else "Declare one at its top level."
        raise UsageError(f"{source} has no parity.AttentionKernel{wanted}. {others}")
    return kernels

"""Weights that torch computes from others: weight norm, spectral norm, pruning and the like."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


@dataclass(frozen=True)
class Computed:
    """One such weight. A port may hold what it is made of, or the result."""

    name: str
    module: Any
    stored: dict[str, Any]
    """What the state dict holds in its place, by the names within the module."""
    compute: Callable[[], Any]
    hook: int | None = None

    @property
    def origins(self) -> set[str]:
        return {self.name[: self.name.rfind(".") + 1] + name for name in self.stored}


def computed_in(model: Any) -> list[Computed]:
    return [
        found
        for path, module in torch.nn.Module.named_modules(model)
        for found in _of_module(f"{path}." if path else "", module)
    ]


def foldings(model: Any, sizes: Iterable[int], read: Collection[str] = ()) -> list[list[Computed]]:
    """Which results a port with weights of these sizes may hold, the likeliest answer first.

    ``read`` has the names that the port is known to take.
    """
    computed = computed_in(model)
    sure = [weight for weight in computed if weight.name in read]
    unsure = [w for w in computed if w.name not in read and w.origins.isdisjoint(read)]
    if not unsure:
        return [sure]
    ours = Counter(sizes)

    def misfit(weights: list[Computed]) -> int:
        with folded(weights):
            theirs = Counter(t.numel() for t in (*model.parameters(), *model.buffers()))
        return ((ours - theirs) + (theirs - ours)).total()

    return sorted([sure, sure + unsure], key=misfit)


@contextmanager
def folded(weights: Collection[Computed]) -> Iterator[None]:
    """Let each module hold the result as a plain parameter, and not what it is made of."""
    values = list(map(_value, weights))
    with ExitStack() as undo:
        for weight, value in zip(weights, values, strict=True):
            module, leaf = weight.module, weight.name.rpartition(".")[2]
            undo.callback(object.__setattr__, module, "__dict__", vars(module))
            own = {name: held for name, held in vars(module).items() if name != leaf}
            for table in ("_parameters", "_buffers", "_forward_pre_hooks"):
                gone = (*weight.stored, weight.hook)
                own[table] = type(own[table])(p for p in own[table].items() if p[0] not in gone)
            own["_parameters"] = {leaf: value, **own["_parameters"]}
            if weight.hook is None:
                rest = {n: steps for n, steps in module.parametrizations.items() if n != leaf}
                own["_modules"] = {**own["_modules"], "parametrizations": torch.nn.ModuleDict(rest)}
                kind = type(module)
                undo.callback(setattr, kind, leaf, vars(kind)[leaf])
                delattr(kind, leaf)  # torch made this class, and its property, for the module
            object.__setattr__(module, "__dict__", own)
        yield


def _of_module(prefix: str, module: Any) -> Iterator[Computed]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    if "parametrizations" in module._modules and parametrize.is_parametrized(module):
        for leaf, steps in module.parametrizations.items():
            stored = steps.state_dict(prefix=f"parametrizations.{leaf}.", keep_vars=True)
            yield Computed(prefix + leaf, module, stored, steps)
    for key, hook in module._forward_pre_hooks.items():
        compute: Any
        if isinstance(hook, WeightNorm):
            leaf, ends, compute = hook.name, ["g", "v"], hook.compute_weight
        elif isinstance(hook, SpectralNorm):
            leaf, ends = hook.name, ["orig", "u", "v"]
            compute = partial(hook.compute_weight, do_power_iteration=False)
        elif isinstance(hook, prune.BasePruningMethod):
            leaf, ends, compute = hook._tensor_name, ["orig", "mask"], hook.apply_mask
        else:
            continue
        stored = {f"{leaf}_{end}": getattr(module, f"{leaf}_{end}") for end in ends}
        yield Computed(prefix + leaf, module, stored, partial(compute, module), key)


def _value(weight: Computed) -> Any:
    """As in evaluation mode, where spectral norm leaves its vectors alone."""
    with ExitStack() as undo, torch.no_grad():
        for part in weight.module.modules():
            undo.callback(setattr, part, "training", part.training)
            part.training = False
        is_trainable = any(tensor.requires_grad for tensor in weight.stored.values())
        return torch.nn.Parameter(weight.compute().contiguous(), is_trainable)

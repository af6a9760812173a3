"""A torch module's weights, and those in a torch file, bit for bit."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from parity.conversion.tensors import Inventory, Tensor
from parity.errors import CheckpointError, summarise
from parity.records import Array
from parity.wording import some

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
"""Where training scripts put the weights, beside the optimizer's state."""


def without_values() -> Any:
    """A context in which modules are built at once and take no memory."""
    return torch.device("meta")


def inventory(model: Any) -> Inventory:
    tensors, aliases, firsts, trainable = {}, {}, dict[int, str](), set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor):
            continue
        if firsts.setdefault(id(tensor), name) != name:
            aliases[name] = firsts[id(tensor)]
            continue
        tensors[name] = wrap(tensor)
        if isinstance(tensor, torch.nn.Parameter) and tensor.numel():
            trainable.add(name)
    return Inventory(tensors, frozenset(trainable), aliases)


def wrap(tensor: Any) -> Tensor:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Tensor(dtype, tuple(tensor.shape), partial(bits_of, tensor))


def bits_of(tensor: Any) -> Array:
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    array: Array = tensor.numpy(force=True)
    return array


def unwrap(tensor: Tensor) -> Any:
    """A copy of its values."""
    return torch.from_numpy(np.array(tensor.read())).view(getattr(torch, tensor.dtype))


def read_file(path: Path) -> dict[str, Tensor]:
    """The state dict in a file. No code in it is run."""
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds Python objects besides tensors, and reading those could run code. "
                "If you trust it, load it yourself and save only its state_dict()."
            ) from None
        cause = "" if isinstance(error, pickle.UnpicklingError) else f": {summarise(error):.150}"
        raise CheckpointError(
            f"{path} ({path.stat().st_size:,} bytes) is truncated or corrupt, or is no torch "
            f"file{cause}. Download or copy it again."
        ) from None
    if isinstance(state, Mapping):
        state = next((state[k] for k in _WRAPPERS if isinstance(state.get(k), Mapping)), state)
    items = state.items() if isinstance(state, Mapping) else ()
    if not (tensors := {str(name): wrap(t) for name, t in items if torch.is_tensor(t)}):
        raise CheckpointError(f"{path} holds no state dict. Save the model's state_dict().")
    return tensors


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """With the library's own reader."""
    return {name: wrap(tensor) for name, tensor in load_file(path).items()}


def unregistered(model: Any) -> str:
    """A sentence on layers in a plain list or dict, whose weights torch does not know of."""
    known, places = cache(lambda: set(map(id, model.parameters()))), []
    for path, part in model.named_modules():
        for name, held in vars(part).items():
            if isinstance(held, (list, tuple, dict)) and held and name != "_modules":
                members = held.values() if isinstance(held, dict) else held
                layers = (each for each in members if isinstance(each, torch.nn.Module))
                if any(id(w) not in known() for layer in layers for w in layer.parameters()):
                    places.append(f"{path}.{name}".lstrip("."))
    return (
        f"The reference keeps layers in a plain list or dict, {some(places)}, so their weights "
        "are in no checkpoint and cannot be loaded into a port. Use a ModuleList or a ModuleDict."
        if places
        else ""
    )

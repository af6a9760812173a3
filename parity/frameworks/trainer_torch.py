"""Train the reference."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from parity import trees
from parity.errors import UsageError
from parity.frameworks.adapter import Arguments, invoke
from parity.frameworks.dropping_torch import dropping_nothing
from parity.frameworks.half_torch import SummingWidely
from parity.frameworks.torch_side import TorchAdapter, seeded
from parity.frameworks.trainer import DEFAULT_RATE, Trainer, Undo, Updater
from parity.records import Array, Entry
from parity.training.declaration import Recipe
from parity.training.drops import Hear


class TorchUpdater(Updater):
    def __init__(self, recipe: Recipe) -> None:
        if isinstance(recipe.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau follows a metric and not the steps. Leave it out on both sides."
            )
        super().__init__(recipe)

    @property
    def name(self) -> str:
        kind = type(self.optimizer)
        return "torch.optim." * kind.__module__.startswith("torch.optim") + kind.__name__

    @property
    def has_stepped(self) -> bool:
        return any(float(state.get("step", 1)) for state in self.optimizer.state.values() if state)

    def _groups(self) -> list[tuple[list[Any], dict[str, float]]]:
        return [
            (
                [tensor for tensor in group["params"] if tensor.requires_grad],
                self.settings_in(group),
            )
            for group in self.optimizer.param_groups
        ]

    def rates(self) -> list[float]:
        rates = (group.get("lr") for group in self.optimizer.param_groups)
        return [np.nan if rate is None else float(rate) for rate in rates]

    def clip(self, gradients: Sequence[Any]) -> Sequence[Any]:
        clip = self.recipe.clip
        if clip is None:
            return gradients
        self._hand_over(gradients)
        if callable(clip):
            clip(self.parameters)
        else:
            torch.nn.utils.clip_grad_norm_(self.parameters, clip)
        return [tensor.grad for tensor in self.parameters]

    def update(self, gradients: Sequence[Any]) -> None:
        self._hand_over(gradients)
        self.optimizer.step()
        self._hand_over([None] * len(self.parameters))
        self.skip()

    def skip(self) -> None:
        if self.recipe.scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*`optimizer.step")
                self.recipe.scheduler.step()

    def arguments(self) -> dict[str, Any]:
        """What would build the optimizer again, with the settings of its first group."""
        group = self.optimizer.param_groups[0]
        taken = inspect.signature(type(self.optimizer)).parameters.keys() - {"params"}
        rate = float(group.get("initial_lr", group.get("lr")) or DEFAULT_RATE)
        return {name: value for name, value in {**group, "lr": rate}.items() if name in taken}

    def tried_on(self, start: Array, gradients: Array) -> Array:
        """The weights after each step of a new optimizer like this one."""
        weight = torch.nn.Parameter(torch.tensor(start))
        optimizer, path = type(self.optimizer)([weight], **self.arguments()), []
        for gradient in gradients:
            weight.grad = torch.tensor(gradient)
            optimizer.step()
            path.append(weight.numpy(force=True).copy())
        return np.array(path)

    def _hand_over(self, gradients: Sequence[Any]) -> None:
        for tensor, gradient in zip(self.parameters, gradients, strict=True):
            tensor.grad = gradient


class TorchTrainer(Trainer):
    optimizer_type = torch.optim.Optimizer
    label_dtype = "int64"
    adapter: TorchAdapter

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """It trains on copies, so a port that shares the reference's memory cannot change them."""
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(seeded(0))
            undo.enter_context(self.adapter.held(0))
            undo.callback(self._train, False, self.adapter.parts.values())
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                if tensor.is_inference():
                    raise UsageError(
                        "The reference was built in torch.inference_mode(), so it cannot be "
                        "trained. Build it outside."
                    )
                for name in ("requires_grad", "grad", "data") if tensor.is_leaf else ():
                    undo.callback(setattr, tensor, name, getattr(tensor, name))
                self._undo.append(partial(_set_to_copy, tensor, tensor.data))
            for part in self.adapter.parts.values():
                self._undo.append(partial(part._buffers.update, dict(part._buffers)))
            if not isinstance(self.model, torch.jit.ScriptModule):
                undo.enter_context(self.model.register_forward_pre_hook(_widen, with_kwargs=True))
            undo.callback(self._undo.clear)
            undo.callback(self.reset)
            self.reset()
            yield

    def _saved(self, tensor: Any) -> Undo:
        return partial(tensor.data.copy_, tensor.detach().clone())

    def _train(self, training: bool, resting: Iterable[Any]) -> None:
        self.model.train(training)
        for part in resting:
            part.training = False

    def _default_optimizer(self, steps: int) -> Any:
        return torch.optim.AdamW(self.trainable().values(), DEFAULT_RATE)

    def _updater(self, recipe: Recipe) -> Updater:
        return TorchUpdater(recipe)

    def trainable(self) -> dict[str, Any]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def gradients(
        self, arguments: Arguments, loss: Callable[[Any], Any], weights: Sequence[Any], scale: float
    ) -> tuple[float, Sequence[Any]]:
        def work() -> tuple[float, Sequence[Any]]:
            with torch.enable_grad():
                found = loss(invoke(self.model, arguments))
                (found * scale).backward(inputs=list(weights))  # checkpointing refuses grad()
            gradients = [tensor.grad for tensor in weights]
            for tensor in weights:
                tensor.grad = None
            return found.item(), gradients

        return self.adapter.perform(work, what="its loss or backward pass")  # type: ignore[no-any-return]

    def dropping_nothing(self, hear: Hear) -> AbstractContextManager[Any]:
        return dropping_nothing(hear)

    def pick(self, tensor: Any, places: Array) -> Any:
        return tensor.reshape(-1)[torch.from_numpy(places).to(tensor.device)].float()

    def write(self, tensor: Any, array: Array) -> None:
        tensor.data.copy_(torch.from_numpy(np.array(array)))

    @contextmanager
    def holding(self, arrays: Mapping[Entry, Array]) -> Iterator[None]:
        """These entries have other values for a while."""
        with ExitStack() as undo:
            for entry, array in arrays.items():
                tensor = self._tensor_of(entry)
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = self.adapter.from_numpy(array, entry.dtype)
            yield

    @contextmanager
    def autocast(self, dtype: str) -> Iterator[None]:
        kind = torch.device(self.adapter.device).type
        products = SummingWidely() if kind == "cpu" else nullcontext()
        with torch.autocast(kind, getattr(torch, dtype), cache_enabled=False), products:
            yield


def scaler_settings(scaler: Any) -> dict[str, float]:
    if not isinstance(scaler, torch.amp.GradScaler):
        raise UsageError(f"The reference's scaler must be a torch GradScaler, not {scaler!r:.40}.")
    if not scaler.is_enabled():
        return {"scale": 1.0}
    return {
        "scale": scaler.get_scale(),
        "growth": scaler.get_growth_factor(),
        "backoff": scaler.get_backoff_factor(),
        "steps between growths": scaler.get_growth_interval(),
    }


def _set_to_copy(tensor: Any, values: Any) -> None:
    tensor.data, tensor.grad = values.clone(), None


def _widen(_: Any, args: Any, kwargs: Any) -> Any:
    """MindSpore's losses take only int32 labels, and torch's only int64."""

    def wide(_: trees.Slot, leaf: Any) -> Any:
        return leaf.long() if torch.is_tensor(leaf) and leaf.dtype == torch.int32 else leaf

    return trees.rebuild((args, kwargs), wide)

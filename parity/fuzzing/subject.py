"""A declared port as something to fuzz: its space, and the models and inputs of each case."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from parity import trees
from parity.capture.inputs import Feed
from parity.configs.names import value_of
from parity.configs.reading import is_config
from parity.configs.shrinking import shrink
from parity.errors import UsageError, suggest
from parity.frameworks import mindspore_side, torch_side
from parity.frameworks.mindspore_side import MindSporeAdapter
from parity.frameworks.torch_side import TorchAdapter
from parity.fuzzing.configs import Form
from parity.fuzzing.declaration import Fuzz
from parity.fuzzing.drawing import examples
from parity.fuzzing.fields import add_config_axes
from parity.fuzzing.inputs import Layout
from parity.fuzzing.space import BATCH, INPUT, SEED, Axis, Space, Values, distinct, key_of
from parity.harness.cases import Case
from parity.harness.checkpoints import seed_weights
from parity.harness.port import Port, Text
from parity.harness.references import needs_translation, port_config_of, translation_of
from parity.harness.samples import IGNORED, labels_for, stock_inputs
from parity.records import Array

_WIDEST = 256
_SAMPLES = 100


class Subject:
    def __init__(self, declared: Port, seed: int = 0) -> None:
        self.declared, self.fuzz = declared, declared.fuzz or Fuzz()
        config = declared.config
        if is_config(config) and not self.fuzz.hold and isinstance(declared.inputs, Text):
            width = value_of(vars(config), "hidden_size")
            config = shrink(config) if type(width) is int and width > _WIDEST else config
        self.case = Case(replace(declared, config=config, model_types=()))
        self.form, self.space = Form(config), Space()
        add_config_axes(self.space, self.form)
        reference, port, inputs = self.case.build_unloaded()
        theirs = TorchAdapter(reference)
        self._fixed = Feed.of(inputs, (theirs, MindSporeAdapter(port)))
        self._keys = list(self._fixed.named_arrays(theirs))
        self.layout = Layout(
            self._fixed.named_arrays(theirs), bool(self.space.meaning("image_size"))
        )
        self._drop_idle_axes(theirs)
        for name in self.fuzz.vary:
            self._extend(name)
        self.layout.add_axes(self.space)
        self._narrow(seed)

    def config(self, values: Values) -> Any:
        changes = {name: value for name, value in values.items() if not name.startswith(INPUT)}
        is_declared = all(self.space.axes[name].declared == changes[name] for name in changes)
        return self.form.build({} if is_declared else changes)

    def reference(self, config: Any, seed: int) -> TorchAdapter:
        with torch_side.seeded(0):
            theirs = TorchAdapter(self.declared.reference(*[config] * (config is not None)))
        if self.declared.weights is not None:
            seed_weights(theirs, seed)
        return theirs

    def port(self, config: Any) -> MindSporeAdapter:
        own = port_config_of(self.declared, config)
        build = partial(self.declared.port, *[own] * (own is not None))
        is_loaded = self.declared.weights is not None
        return MindSporeAdapter(mindspore_side.built_lazily(build) if is_loaded else build())

    def feed(
        self, config: Any, theirs: TorchAdapter, values: Values
    ) -> tuple[Feed, dict[str, Array]]:
        """The inputs, and the hidden positions of each length."""
        given, pattern = self.declared.inputs, self._fixed
        if isinstance(given, Text):
            stock = stock_inputs(given, config, theirs.model)
            pattern = Feed.of({name: stock[name] for name in self._keys}, (theirs,))
        elif callable(given):
            pattern = Feed.of(given(config), (theirs,))
        arrays = pattern.named_arrays(theirs)
        if pattern is self._fixed:
            arrays = {name: self._widened(array, values) for name, array in arrays.items()}
        words = getattr(config, "text_config", None) or config
        vocabulary, pad = (getattr(words, name, None) for name in ("vocab_size", "pad_token_id"))
        made, hidden = self.layout.make(arrays, values, vocabulary, pad)
        if isinstance(given, Text) and given.labels:
            made["labels"] = labels_for(config, theirs.model, made, values[BATCH])
        feed = with_arrays(pattern, list(made.values()))
        labels = made.get("labels")
        is_by_token = labels is not None and labels.ndim == 2 and labels.dtype.kind == "i"
        if is_by_token and (made["labels"][:, 1:] == IGNORED).all():  # a loss over nothing is NaN
            feed.arguments.pop("labels", None)
        return feed, hidden

    def telling(self, values: Values) -> Values:
        """The case's config, with inputs as near the declared ones as that allows."""
        near = {name: value for name, value in values.items() if not name.startswith(INPUT)}
        for name, axis in self.space.axes.items():
            if name not in near:
                fitting = self.space.fitting(name, near)
                fits = axis.declared in fitting or not fitting or len(axis.options) == 1
                near[name] = axis.declared if fits else fitting[-1]
        return near

    def whole(self, given: Values, source: str) -> Values:
        """The declared case with these values, which may be of fields that are not drawn."""
        for name in given:
            self._extend(name, source)
        for name, value in given.items():
            axis = self.space.axes[name]
            is_count = type(value) is int and value >= (name != SEED)
            if name.startswith(INPUT) and not (value in axis.options or is_count):
                raise UsageError(f"{source}: {name} cannot be {key_of(value)}. Correct it.")
            if name.startswith(INPUT) and type(value) is not type(axis.declared):
                raise UsageError(f"{source}: {name} must be like {key_of(axis.declared)}.")
        return self.space.declared | given

    def _widened(self, array: Array, values: Values) -> Array:
        """A fixed input whose channels are the hidden size follows that."""
        for name in self.space.meaning("hidden_size")[:1]:
            is_wide = array.ndim > 1 and array.shape[-1] == self.space.axes[name].declared
            if is_wide and array.dtype.kind == "f":
                return array.take(range(values[name]), -1, mode="wrap")
        return array

    def _drop_idle_axes(self, theirs: TorchAdapter) -> None:
        """Every transformers config has ``num_labels``, and fixed ids need their vocabulary."""
        idle = []
        if is_config(self.form.config) and "Classification" not in type(theirs.model).__name__:
            idle += self.space.meaning("num_labels")
        if not (isinstance(self.declared.inputs, Text) or callable(self.declared.inputs)):
            idle += self.space.meaning("vocab_size")
        for name in idle:
            del self.space.axes[name]

    def _extend(self, name: str, source: str = "") -> None:
        fields = {
            prefix + field: value
            for prefix, level in self.form.levels().items()
            for field, value in level.fields.items()
        }
        if name in fields and name not in self.space.axes:
            self.space.add(Axis.choice(name, _plain(name, fields[name]), ()))
        elif name not in self.space.axes and (source or not name.startswith(INPUT)):
            source = source or f"Port {self.declared.name!r}, Fuzz(vary=)"
            raise self._unknown(name, source, [*fields, *self.space.axes])

    def _narrow(self, seed: int) -> None:
        axes, source = self.space.axes, f"Port {self.declared.name!r}, Fuzz"
        fields = [p + name for p, level in self.form.levels().items() for name in level.fields]
        for pattern in self.fuzz.hold:
            if not any(fnmatchcase(name, pattern) for name in (*axes, *fields)):
                raise self._unknown(pattern, f"{source}(hold=)", [*axes, *fields])
        held = [*self.fuzz.hold, *self._overridden()]
        for name, axis in axes.items():
            is_vouched = {name, name.rpartition(".")[2]} & {*self.declared.vouch}
            if name != SEED and (is_vouched or any(fnmatchcase(name, each) for each in held)):
                axes[name] = axis.held()
        for name, given in self.fuzz.vary.items():
            if name not in axes:
                raise self._unknown(name, f"{source}(vary=)", axes)
            is_list = isinstance(given, list | tuple | range)
            found = given if is_list else examples(given, _SAMPLES, seed)
            options = distinct(_plain(name, value) for value in found)
            for option in options:
                self.whole({name: option}, f"{source}(vary=)")
            is_size = all(type(option) is int for option in options)
            options = sorted(options) if is_size else options
            favoured = axes[name].favoured if is_size else None
            axes[name] = replace(axes[name], options=options, is_size=is_size, favoured=favoured)

    def _overridden(self) -> list[str]:
        """The reference's fields in whose place ``fixed`` gives the port a constant."""
        declared = self.case.port
        if not needs_translation(declared, declared.config):
            return []
        targets = translation_of(declared, declared.config, "float32").targets
        fixed = declared.fixed or {}
        return [t.overrides for t in targets if t.overrides and not callable(fixed.get(t.path))]

    def _unknown(self, name: str, source: str, known: Iterable[str]) -> UsageError:
        return UsageError(
            f"{source}: {name!r} is no field of the config and no property of the inputs."
            f"{suggest(name, known)} `parity fuzz PORT --list` shows what is drawn."
        )


def with_arrays(feed: Feed, arrays: list[Array]) -> Feed:
    """The feed with other arrays, given in the order of its own."""
    remaining = iter(arrays)

    def swap(_: trees.Slot, array: Array) -> Array:
        return next(remaining)

    return Feed(dict(feed.changed(swap).arguments))


def _plain(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise UsageError(
            f"Fuzz: {name} has the value {value!r:.40}, which cannot be written down for a replay. "
            "Vary only numbers, text, booleans, None, and lists and dicts of those."
        ) from None

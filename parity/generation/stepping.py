"""Run a decoder step by step, with its cache or without, whatever its convention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.errors import ModelError, UsageError
from parity.frameworks.adapter import Adapter, Arguments, invoke
from parity.frameworks.attributes import Snapshot
from parity.generation.declaration import Decoder
from parity.generation.decoding import Decoded, decode
from parity.generation.names import Parameters, first_meaning, means
from parity.generation.prompts import Form, Prompt, scores_in
from parity.generation.sampling import Options
from parity.records import Array

_PLAIN = (bool, int, float, str, type(None))

Runner = Callable[[Callable[[], Any]], Any]
"""Does a piece of work that calls the model."""


class Stepper:
    """One model, and how it is called."""

    def __init__(self, model: Adapter, form: Form, declared: Decoder | None = None) -> None:
        self.model = model
        self.form = form
        self.declared = declared or Decoder()
        self.parameters = Parameters(getattr(model.model, model.method))
        self.skips_padding = True
        """Whether the positions that it is given count the real tokens only."""
        self.capacity = form.prompt.length
        """The most tokens that a cache must hold."""
        self.container: type | None = None
        """``list`` or ``dict``, once the model has been seen to fill one."""

    @property
    def has_cache(self) -> bool:
        declared, parameters = self.declared, self.parameters
        takes = any(parameters[meaning] for meaning in ("cache", "offset", "places"))
        holds = bool(parameters["use_cache"] and (declared.cache or self._method("reset")))
        return declared.cache is not False and (takes or holds or bool(declared.step))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Afterwards the model holds nothing of what it has decoded."""
        reset = Snapshot(self.model)
        try:
            with self.model.held():
                yield
        finally:
            reset()

    def start(self, prompt: Prompt, cached: bool = True) -> Session:
        """Call it within `kept`."""
        return Session(self, prompt, cached and self.has_cache)

    def decoded(self, prompt: Prompt, options: Options) -> Decoded:
        try:
            with self.kept():
                return decode(self.start(prompt), options)
        except ModelError:
            if options.num_beams == 1:
                raise
        with self.kept():  # its cache has no room for the beams
            return decode(self.start(prompt, cached=False), options)

    def full(self, prompt: Prompt, last: int) -> Array:
        """The scores of the last few positions without a cache, as (rows, last, width)."""
        with self.kept():
            scores = self.start(prompt, cached=False).scores()[:, -last:]
        if scores.shape[1] == last:
            return scores
        earlier = [self.full(prompt.cut(stop=-back), 1) for back in range(last - 1, 0, -1)]
        return np.hstack([*earlier, scores[:, -1:]])  # the model scores its last position only

    def arguments(self, prompt: Prompt, start: int = 0, cached: bool = False) -> Arguments:
        """As arrays, and without the cache itself."""
        arguments = self.form.arguments(prompt, start)
        for key, role in self.form.roles.items():
            if role == "positions":
                arguments[key] = self._positions(prompt, start)
        takes_positions = cached or not prompt.visible.all()
        if takes_positions and not (self.form.has_encoder and self._is_encoders("positions")):
            self.put(arguments, "positions", self._positions(prompt, start))
        if cached or self.key_of("offset") in arguments:
            self.put(arguments, "offset", start)
        if cached or self.key_of("places") in arguments:
            self.put(arguments, "places", np.arange(start, prompt.length))
        if cached:
            self.put(arguments, "use_cache", True)
        return arguments

    def key_of(self, meaning: str) -> Any:
        """The argument's position if the user gave it by position, else its name, or None."""
        name = self.parameters[meaning]
        return next((key for key in self.form.given if self.parameters.name_of(key) == name), name)

    def put(self, arguments: Arguments, meaning: str, value: Any) -> None:
        if (key := self.key_of(meaning)) is not None:
            arguments[key] = value

    def laid_out(self, scores: Any) -> Array:
        """As (rows, positions, width)."""
        array = self.model.to_numpy(scores)
        return array[:, None] if array.ndim == 2 else self.form.laid_out(array)

    def tensors(self, arguments: Arguments) -> Arguments:
        return Feed.of_arguments(arguments, [self.model]).for_model(self.model)

    def new_cache(self, rows: int) -> Any:
        """None, unless the model has a way to make an empty one."""
        if self.declared.cache:
            return self.declared.cache(self.model.model)
        if self.container:
            return self.container()
        make = self._method("new_cache") if self.parameters["cache"] else None
        if not (make := make or self._method("reset")):
            return None
        wanted = Parameters(make)
        sizes = {wanted["batch"]: rows, wanted["capacity"]: self.capacity}
        return make(**{name: size for name, size in sizes.items() if name})

    def _method(self, meaning: str) -> Any:
        model = self.model.model
        return getattr(model, first_meaning(dir(type(model)), meaning) or "", None)

    def _is_encoders(self, meaning: str) -> bool:
        return not str(self.parameters[meaning]).startswith("decoder")

    def _positions(self, prompt: Prompt, start: int) -> Array:
        counted = prompt.visible if self.skips_padding else np.ones_like(prompt.visible)
        return self.form.laid_out(np.maximum(counted.cumsum(1) - 1, 0)[:, start:])


class Session:
    """A prompt that grows."""

    def __init__(self, stepper: Stepper, prompt: Prompt, cached: bool) -> None:
        self.prompt = prompt
        self._stepper = stepper
        self._model = stepper.model
        self._is_cached = cached
        self._cache: Any = None
        self._fed = 0
        self._encoded: Arguments = {}
        self._by_row: set[trees.Slot] = set()
        """The cache's tensors whose first axis has been the only one as long as the batch."""

    @property
    def tokens(self) -> Array:
        return self.prompt.seen

    def append(self, tokens: Array) -> None:
        self.prompt = self.prompt.then(tokens)

    def logits(self) -> Array:
        return self.scores()[:, -1]

    def scores(self, run: Runner | None = None) -> Array:
        """Feed what is new. The result is (rows, positions, width), with the last at least."""
        model, stepper = self._model, self._stepper
        most = len(stepper.form.prompt.tokens)  # the model may take no larger batch than the user's
        if not self._is_cached and len(self.tokens) > most:
            parts = (
                self.prompt.rows(slice(at, at + most)) for at in range(0, len(self.tokens), most)
            )
            return np.vstack([Session(stepper, part, False).scores(run) for part in parts])
        arguments = stepper.tensors(stepper.arguments(self.prompt, self._fed, self._is_cached))
        if self._is_cached and not self._fed:
            self._cache = model.perform(
                partial(stepper.new_cache, len(self.tokens)),
                what="the function that makes its cache",
            )
        what = "Decoder's step function" if self._is_cached and stepper.declared.step else ""
        found = self._absorb(
            (run or partial(model.perform, what=what))(partial(self._call, arguments))
        )
        if self._is_cached and not self._fed and self._cache is None and self._needs_cache:
            self._fill_in_place(arguments)
        self._fed = self.prompt.length * self._is_cached
        if found is None:
            raise UsageError(f"The {model.side} returns no logits: no tensor of two or three axes.")
        return stepper.laid_out(found).copy()

    def keep(self, rows: Array) -> None:
        """A cache whose rows cannot be told is given up, and each step reads all tokens again."""
        model, count = self._model, len(self.tokens)
        self.prompt = self.prompt.rows(rows)
        if not self._fed:
            return
        if reorder := getattr(self._cache, "reorder_cache", None):
            model.perform(partial(reorder, model.from_numpy(rows)))
            return
        unknown = [self._cache is None or bool(self._stepper.declared.step)]

        def take(slot: trees.Slot, leaf: Any) -> Any:
            is_tensor = isinstance(leaf, model.tensor_type)
            if is_tensor and tuple(leaf.shape[:1]) == (count,):
                if count not in leaf.shape[1:]:
                    self._by_row.add(slot)
                if slot in self._by_row:
                    return leaf[model.from_numpy(rows)]
            unknown.append(not isinstance(leaf, _PLAIN))
            return leaf

        self._cache = trees.rebuild(self._cache, take)
        if any(unknown):
            self._is_cached, self._cache, self._fed, self._encoded = False, None, 0, {}

    @property
    def _needs_cache(self) -> bool:
        return bool(self._stepper.parameters["cache"]) and not self._stepper.declared.step

    def _call(self, arguments: Arguments) -> Any:
        model, stepper = self._model, self._stepper
        if self._is_cached and (step := stepper.declared.step):
            given = {stepper.parameters.name_of(key): value for key, value in arguments.items()}
            return step(model.model, given, self._fed, self._cache)
        if self._cache is not None:
            stepper.put(arguments, "cache", model.variable(self._cache))
        return invoke(model.model, {**arguments, **self._encoded})

    def _absorb(self, result: Any) -> Any:
        """Keep what the next step needs of a result, and give its scores."""
        model, stepper = self._model, self._stepper
        if self._is_cached and stepper.declared.step:
            if not isinstance(result, tuple) or len(result) != 2:
                raise UsageError("Decoder's step function must return (logits, cache).")
            result, self._cache = result
        scores, members = scores_in(result, model), dict(trees.branches(result) or ())
        if self._is_cached and self._needs_cache:
            cache = _cache_in(members, scores, self._cache, model.tensor_type)
            self._cache = self._cache if cache is None else cache
        encoded = members.get("encoder_last_hidden_state")
        if (
            self._is_cached
            and encoded is not None
            and "encoder_outputs" in stepper.parameters.named
        ):
            self._encoded = {"encoder_outputs": (encoded,)}
        return scores

    def _fill_in_place(self, arguments: Arguments) -> None:
        """The model returned no cache, so see whether it fills an empty list or dict."""
        model, name = self._model, self._stepper.parameters["cache"]
        for self._cache in ([], {}):
            try:
                self._absorb(model.perform(partial(self._call, arguments)))
            except ModelError:
                continue
            if self._cache:
                self._stepper.container = type(self._cache)
                return
        raise UsageError(
            f"The {model.side} takes a cache as {name!r}, but returns none and fills no empty list "
            "or dict. Say how to make one with parity.Decoder(cache=lambda port: ...), or give "
            "cache=False if it has none."
        )


def _cache_in(members: dict[Any, Any], scores: Any, given: Any, tensor_type: type) -> Any:
    """The member of that name, or else the first container, or else the last other tensor."""
    for key, member in members.items():
        if means(key, "cache") or key == "presents":
            return member
    others = [m for m in members.values() if m is not scores and not isinstance(m, _PLAIN)]
    containers = [member for member in others if not hasattr(member, "shape")]
    tensors = [member for member in others if len(getattr(member, "shape", ())) > 1]
    if given is None:  # a tensor with a row for each of the prompt's tokens is the hidden states
        tensors = [t for t in tensors if scores is None or t.shape[:-1] != scores.shape[:-1]]
    elif not isinstance(given, tensor_type):
        tensors = []
    return containers[0] if containers else tensors[-1] if tensors else None

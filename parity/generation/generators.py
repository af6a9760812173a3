"""Whatever generates for one side: its own ``generate`` method, or our decoding on its logits."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from parity import trees
from parity.configs.reading import quietly
from parity.errors import ModelError, UsageError
from parity.frameworks.adapter import Observer
from parity.generation.names import Parameters, first_meaning
from parity.generation.prompts import Prompt
from parity.generation.sampling import Options, distribution
from parity.generation.stepping import Stepper
from parity.records import Array

_COLD = 1e-6
"""A temperature at which sampling is greedy."""
_ALWAYS = {"max_new_tokens", "pad_token_id", "seed"}
"""Options that a ``generate`` need not take."""
_SHAPING = ("temperature", "top_k", "top_p", "repetition_penalty")


class Builtin:
    decoder: Literal["port", "parity"] = "parity"
    takes_padding = True

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._last: tuple[Prompt, Array] | None = None

    def takes(self, options: Options) -> bool:
        return not options.foreign

    def refuses(self, prompt: Prompt, options: Options) -> bool:
        return False

    def tokens(
        self, prompt: Prompt, options: Options, observer: Observer | None = None
    ) -> list[list[int]]:
        return self.stepper.decoded(prompt, options).tokens

    def distribution(self, prompt: Prompt, options: Options) -> Array | None:
        """For the first row's next token. None if it can only be sampled from."""
        first: Array = distribution(self.logits(prompt), prompt.seen, options)[0]
        return first

    def logits(self, prompt: Prompt) -> Array:
        if not self._last or self._last[0] is not prompt:
            self._last = prompt, self.stepper.full(prompt, 1)[:, 0]
        return self._last[1]


class Own(Builtin):
    """A ``generate`` function, called by the names of its parameters."""

    decoder = "port"

    def __init__(self, stepper: Stepper, function: Callable[..., Any], vocabulary: int) -> None:
        super().__init__(stepper)
        self._function = function
        self._vocabulary = vocabulary
        self._parameters = parameters = Parameters(function)
        self._is_like_transformers = "generation_config" in parameters.named
        mask = stepper.form.names.get(stepper.form.mask)
        self.takes_padding = bool(mask and (parameters.is_open or self._name_for(mask)))

    def takes(self, options: Options) -> bool:
        wanted = {*options.chosen()} - _ALWAYS
        samples = any(map(self._name, ("do_sample", "greedy", *_SHAPING[:3])))
        return all(map(self._name, wanted)) and (samples or not options.do_sample)

    def refuses(self, prompt: Prompt, options: Options) -> bool:
        """Whether it says that it lacks an option, which it may do of any that it does not name."""
        try:
            self.batch(prompt.rows([0]).unpadded(), replace(options, max_new_tokens=1), None)
        except ModelError as error:
            unnamed = any(
                not self._parameters[name] for name in options.chosen() if name not in _ALWAYS
            )
            is_refusal = unnamed and isinstance(
                error.__cause__, ValueError | TypeError | AssertionError
            )
            return is_refusal or isinstance(error.__cause__, NotImplementedError)
        return False

    def default_end(self) -> int | None:
        parameter = self._parameters.named.get(self._name("eos_token_id") or "")
        return parameter.default if parameter and type(parameter.default) is int else None

    def fills_with_pad(self) -> bool:
        return bool(self._name("pad_token_id"))

    def tokens(
        self, prompt: Prompt, options: Options, observer: Observer | None = None
    ) -> list[list[int]]:
        """Each row's new tokens, with whatever follows its end."""
        try:
            return self.batch(prompt, options, observer)
        except ModelError:
            if len(prompt.tokens) == 1:
                raise
        alone = (prompt.rows([row]).unpadded() for row in range(len(prompt.tokens)))
        return [self.batch(one, options, observer)[0] for one in alone]  # it takes no batch

    def batch(self, prompt: Prompt, options: Options, observer: Observer | None) -> list[list[int]]:
        rows = self._rows(self._call(prompt, self._spelt(prompt, options), observer), prompt)
        given = [
            (row.tolist(), row[seen].tolist())
            for row, seen in zip(prompt.tokens, prompt.visible, strict=True)
        ]
        for kind in (0, 1):  # the prompt may come first, with its padding or without
            starts = [start[kind] for start in given]
            is_longer = max(map(len, rows)) > options.max_new_tokens or options.ends
            if is_longer and all(row[: len(s)] == s for row, s in zip(rows, starts, strict=True)):
                rows = [row[len(start) :] for row, start in zip(rows, starts, strict=True)]
                break
        # Any other name for the length leaves open whether the prompt counts.
        is_exact = self._name("max_new_tokens") or "max_length" in self._parameters.named
        return rows if is_exact else [row[: options.max_new_tokens] for row in rows]

    def start_token(self, prompt: Prompt) -> int | None:
        """The token that an encoder-decoder's ``generate`` begins with, if it takes none."""
        if self._name("decoder_start_token_id") or self._name_for("decoder_input_ids"):
            return None
        rows = self._rows(
            self._call(prompt, self._spelt(prompt, Options(max_new_tokens=1))), prompt
        )
        firsts = {row[0] if len(row) > 1 else None for row in rows}
        return firsts.pop() if len(firsts) == 1 else None

    def distribution(self, prompt: Prompt, options: Options) -> Array | None:
        if not (self._is_like_transformers or "output_scores" in self._parameters.named):
            return None
        spelt = {**self._spelt(prompt, options), "output_scores": True}
        if self._is_like_transformers or "return_dict_in_generate" in self._parameters.named:
            spelt["return_dict_in_generate"] = True
        model = self.stepper.model
        for _, tensor in trees.leaves(self._call(prompt, spelt), (model.tensor_type, np.ndarray)):
            array = tensor if isinstance(tensor, np.ndarray) else model.to_numpy(tensor)
            if array.dtype.kind == "f" and array.shape[-1:] == (self._vocabulary,):
                scores = array.reshape(-1, self._vocabulary)[:1]
                is_normalised = scores.min() >= 0 and abs(scores.sum() - 1) < 1e-4
                return scores[0] if is_normalised else distribution(scores, scores, Options())[0]  # type: ignore[no-any-return]
        return None

    def _name(self, meaning: str) -> str | None:
        is_passed_on = self._parameters.is_open and meaning not in ("seed", "greedy", "max_length")
        return self._parameters[meaning] or (meaning if is_passed_on else None)

    def _name_for(self, name: str) -> str | None:
        """The parameter for one of the model's inputs."""
        named = self._parameters.named
        if name in named or not first_meaning([name], "mask"):
            return name if name in named else None
        return self._parameters["mask"]

    def _spelt(self, prompt: Prompt, options: Options) -> dict[str, Any]:
        """Every option that it takes, since its defaults need not be neutral."""
        values = {**asdict(options), **options.foreign, "greedy": not options.do_sample}
        del values["foreign"]
        values["pad_token_id"] = options.filler if options.ends else options.pad_token_id
        if not self._name("max_new_tokens"):
            values["max_length"] = options.max_new_tokens + prompt.length
        if self.stepper.form.has_encoder:
            values["decoder_start_token_id"] = int(prompt.tokens[0, 0])
        has_switch = self._name("do_sample") or self._name("greedy")
        if not options.do_sample and options.num_beams == 1 and not has_switch:
            temperature = self._parameters.named.get(self._name("temperature") or "")
            if temperature and temperature.default == 0:
                values["temperature"] = 0.0
            else:
                values.update({"top_k": 1} if self._name("top_k") else {"temperature": _COLD})
        if not options.do_sample and (has_switch or options.num_beams > 1):
            values.update(dict.fromkeys(_SHAPING[:3]))
        if values["top_k"] == 0 and (
            top_k := self._parameters.named.get(self._name("top_k") or "")
        ):
            values["top_k"] = top_k.default if top_k.default in (None, 0) else self._vocabulary
        if options.num_beams == 1:
            values["length_penalty"] = None
        names = {meaning: self._name(meaning) for meaning, v in values.items() if v is not None}
        return {name: values[meaning] for meaning, name in names.items() if name}

    def _call(self, prompt: Prompt, spelt: dict[str, Any], observer: Observer | None = None) -> Any:
        stepper, form = self.stepper, self.stepper.form
        arguments = stepper.tensors(form.arguments(prompt))
        main = (
            next((key for key in arguments if key != form.ids), None)
            if form.has_encoder
            else form.ids
        )
        named = {}
        for key, value in arguments.items():
            is_decoders = key == form.ids or (form.has_encoder and key == form.mask)
            if (
                key != main
                and not is_decoders
                and form.roles.get(key) not in ("positions", "triangle")
            ):
                name = form.names[key]
                is_passed_on = self._parameters.is_open and isinstance(
                    value, stepper.model.tensor_type
                )
                if found := self._name_for(name) or (name if is_passed_on else None):
                    named[found] = value
        given = ", ".join(["ids", *named, *(f"{name}={value}" for name, value in spelt.items())])
        try:
            with stepper.kept(), _plain_settings(stepper.model.model):
                work = partial(self._function, arguments[main], **named, **spelt)
                return stepper.model.perform(work, observer, f"generate({given})")
        except ModelError as error:
            advice = "If generate is called in another way, declare parity.Decoder(generate=...)."
            raise ModelError(f"{error} {advice}", error.side, error.path) from error.__cause__

    def _rows(self, result: Any, prompt: Prompt) -> list[list[int]]:
        model, count = self.stepper.model, len(prompt.tokens)
        plain = trees.rebuild(
            result,
            lambda _, leaf: model.to_numpy(leaf) if isinstance(leaf, model.tensor_type) else leaf,
        )
        for candidate in (plain, *(member for _, member in trees.branches(plain) or ())):
            if isinstance(candidate, np.ndarray) and candidate.ndim == 2:
                candidate = self.stepper.form.laid_out(candidate)
            if count == 1 and _is_tokens(candidate):
                candidate = [candidate]
            is_rows = isinstance(candidate, list | tuple | np.ndarray) and len(candidate) == count
            if is_rows and all(map(_is_tokens, candidate)):
                return [[int(token) for token in row] for row in candidate]
        raise UsageError(
            f"The {model.side}'s generate returned {result!r:.60}, which holds no row of token ids "
            "for each sample. Declare a function that does as parity.Decoder(generate=...)."
        )


def _is_tokens(row: Any) -> bool:
    is_flat = isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim == 1)
    return is_flat and all(isinstance(token, int | np.integer) for token in row)


def generator_of(stepper: Stepper, vocabulary: int) -> Builtin:
    model, declared = stepper.model.model, stepper.declared.generate
    if declared is not None:
        return Own(stepper, partial(declared, model), vocabulary) if declared else Builtin(stepper)
    mixin = getattr(sys.modules.get("transformers"), "GenerationMixin", None)
    if stepper.model.side == "reference" and mixin and isinstance(model, mixin):
        # Some models wrap it in steps of their own task, such as detecting the language.
        return Own(stepper, partial(mixin.generate, model), vocabulary)
    name = first_meaning(dir(type(model)), "generate")
    return Own(stepper, getattr(model, name), vocabulary) if name else Builtin(stepper)


@contextmanager
def _plain_settings(model: Any) -> Iterator[None]:
    """Set aside a checkpoint's own options for ``generate``, such as a forced first token."""
    settings = getattr(model, "generation_config", None)
    if not hasattr(settings, "to_diff_dict"):
        yield
        return
    try:
        with quietly():
            model.generation_config = type(settings)()
            yield
    finally:
        model.generation_config = settings

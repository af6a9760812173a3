"""Tell whether a model decodes, and which of its inputs grows as it does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.capture.inputs import Feed
from parity.errors import ModelError, ParityError, UsageError
from parity.frameworks.adapter import Adapter
from parity.generation.names import first_meaning
from parity.generation.prompts import Form, Prompt, forms_of
from parity.generation.stepping import Stepper
from parity.records import Array


class NoDecoderError(UsageError):
    """The model does not predict the next token."""


@dataclass(frozen=True)
class Reading:
    form: Form
    vocabulary: int | None
    """None for a decoder without a head."""


def read(model: Adapter, feed: Feed, ids: str | int | None, decodes: bool = False) -> Reading:
    """``decodes``: the user says so, and only the form of the inputs is to be found."""
    says_so = decodes or _generates(model.model)
    tables = [node for node in model.parts if node.kind.__name__.endswith("Embedding")]
    shapes = [weight.shape for node in tables for weight in node.weights if len(weight.shape) == 2]
    unproven: list[Reading | ParityError] = []
    for form in forms_of(model, feed, ids):
        stepper, given = Stepper(model, form), form.prompt
        given = given.rows([given.visible.sum(1).argmax()])
        prompt = Prompt(given.tokens, np.ones_like(given.visible), given.samples).cut(stop=6)
        try:
            scores = _scores(stepper, prompt)
            width = scores.shape[-1]
            is_hidden = any(width == size for _, size in shapes)
            has_head = any(width == size for size, _ in shapes) or (says_so and not is_hidden)
            reading = Reading(form, width if has_head else None)
            is_known = says_so and form.names[form.ids].endswith("input_ids")  # batch first
            if len(scores) == 1 and (is_known or _is_causal(stepper, prompt, scores, has_head)):
                return reading
            unproven += [reading] * (len(scores) == 1)
        except (ModelError, UsageError) as error:
            unproven.append(error)
    for found in unproven[:1] if says_so else ():
        if isinstance(found, ParityError):
            raise found
        return found
    raise NoDecoderError(
        f"The {model.side} is no decoder: none of its inputs is a (samples, length) matrix of "
        "integer token ids whose earlier positions are scored without regard to the later ones. If "
        "it is one, pass it its causal mask, or name that input as parity.Decoder(ids=...)."
    )


def _scores(stepper: Stepper, prompt: Prompt) -> Array:
    with stepper.kept():
        return stepper.start(prompt, cached=False).scores()


def _generates(model: Any) -> bool:
    if hasattr(model, "can_generate"):
        return bool(model.can_generate())
    return bool(first_meaning(dir(type(model)), "generate"))


def _is_causal(stepper: Stepper, prompt: Prompt, scores: Array, has_head: bool) -> bool:
    """The first token bears on the last position, and the last token on no earlier one."""

    def moved(at: int) -> Any:
        tokens = prompt.tokens.copy()
        tokens[:, at] += np.where(tokens[:, at] > 1, -1, 1)
        other = _scores(stepper, Prompt(tokens, prompt.visible, prompt.samples))
        return np.abs(other - scores).max((0, 2)) > 1e-5 * np.abs(scores).max()

    if scores.shape[1] != prompt.length:  # it may score the last position only
        return has_head and scores.shape[1] == 1 and bool(moved(-1)[0])
    if prompt.length == 1:
        return stepper.form.has_encoder and has_head
    return bool(moved(0)[-1]) and moved(-1).tolist() == [False] * (prompt.length - 1) + [True]

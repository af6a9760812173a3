"""Tell whether a model decodes, and which of its inputs grows as it does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.capture.inputs import Feed
from parity.errors import ModelError, UsageError
from parity.frameworks.adapter import Adapter
from parity.generation.names import first_meaning
from parity.generation.prompts import Form, Prompt, forms_of
from parity.generation.stepping import Stepper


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
    for form in forms_of(model, feed, ids):
        stepper, prompt = Stepper(model, form), form.prompt
        prompt = prompt.rows([prompt.visible.sum(1).argmax()])
        prompt = Prompt(prompt.tokens, np.ones_like(prompt.visible), prompt.samples).cut(stop=6)
        try:
            with stepper.kept():
                scores = stepper.start(prompt, cached=False).scores()
            tables = [node for node in model.parts if node.kind.__name__.endswith("Embedding")]
            sizes = {weight.shape[:1] for node in tables for weight in node.weights}
            has_head = says_so or scores.shape[-1:] in sizes
            if len(scores) == 1 and (says_so or _is_causal(stepper, prompt, scores, has_head)):
                return Reading(form, scores.shape[-1] if has_head else None)
        except (ModelError, UsageError):
            if says_so and not form.is_sequence_first and hasattr(model.model, "can_generate"):
                raise
    raise NoDecoderError(
        f"The {model.side} is no decoder: none of its inputs is a matrix of token ids whose "
        "earlier positions are scored without regard to the later ones. If it is one, pass it its "
        "causal mask, or name that input as parity.Decoder(ids=...)."
    )


def _generates(model: Any) -> bool:
    if hasattr(model, "can_generate"):
        return bool(model.can_generate())
    return bool(first_meaning(dir(type(model)), "generate"))


def _is_causal(stepper: Stepper, prompt: Prompt, scores: Any, has_head: bool) -> bool:
    """The first token bears on the last position, and the last token on no earlier one."""

    def moved(at: int) -> Any:
        tokens = prompt.tokens.copy()
        tokens[:, at] += np.where(tokens[:, at] > 1, -1, 1)
        with stepper.kept():
            other = stepper.start(Prompt(tokens, prompt.visible, prompt.samples), False).scores()
        return np.abs(other - scores).max((0, 2)) > 1e-5 * np.abs(scores).max()

    if scores.shape[1] != prompt.length:  # it may score the last position only
        return has_head and scores.shape[1] == 1 and bool(moved(-1)[0])
    if prompt.length == 1:
        return stepper.form.has_encoder and has_head
    return bool(moved(0)[-1]) and moved(-1).tolist() == [False] * (prompt.length - 1) + [True]

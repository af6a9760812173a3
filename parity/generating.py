"""`generate`: decode with a model of either framework."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from parity.capture.inputs import Feed, Inputs, tokenized
from parity.errors import UsageError
from parity.frameworks.adapter import Adapter
from parity.generation.declaration import Decoder
from parity.generation.reading import read
from parity.generation.sampling import Options
from parity.generation.stepping import Stepper
from parity.records import Array


def generate(
    model: Any, inputs: Inputs, *, decoder: Decoder | None = None, **options: Any
) -> Array:
    """Continue the inputs' tokens with a MindSpore cell or a torch module, using its cache.

    Args:
        inputs: As for `compare`. Pad a decoder's prompts on the left. An encoder-decoder starts
            from the target ids that it is given, or else from ``decoder_start_token_id``.
        options: ``max_new_tokens``, ``num_beams``, ``length_penalty``, ``do_sample``,
            ``temperature``, ``top_k``, ``top_p``, ``repetition_penalty``, ``eos_token_id``,
            ``pad_token_id`` and ``seed``.

    Returns:
        The prompts and their new tokens, laid out as the given ids, and padded after each end.
    """
    start = options.pop("decoder_start_token_id", None)
    chosen, declared, adapter = Options.of(options), Decoder.of(decoder), _adapter_of(model)
    feed = Feed.of(_as_arrays(inputs), [adapter], complete=False)
    reading = read(adapter, feed, declared.ids, decodes=True)
    form, prompt = reading.form, reading.form.prompt
    if reading.vocabulary is None:
        raise UsageError(
            "The model returns hidden states, not a logit for each token. Give one with its "
            "language-model head."
        )
    for token in set(chosen.ends) - set(range(reading.vocabulary)):
        raise UsageError(f"eos_token_id is {token}, and the model has {reading.vocabulary} tokens.")
    if form.ids not in feed.arguments:
        if start is None:
            raise UsageError(f"Give {form.ids} among the inputs, or give decoder_start_token_id.")
        prompt.tokens[:] = start
    if not prompt.visible[:, -1].all():
        raise UsageError(
            "A prompt ends in padding, so its new tokens would not follow its last one. Pad on the "
            "left: tokenizer.padding_side = 'left'."
        )
    stepper = Stepper(adapter, form, declared)
    stepper.capacity = prompt.length + chosen.max_new_tokens
    rows = stepper.decoded(prompt, chosen).tokens
    longest = max(map(len, rows))
    filled = [row + [chosen.filler] * (longest - len(row)) for row in rows]
    return form.laid_out(np.hstack([prompt.tokens, filled]))


def _as_arrays(inputs: Any) -> Any:
    """A tokenizer gives lists or torch tensors, whichever framework the model is in."""

    def array(name: Any, given: Any) -> Any:
        if hasattr(given, "asnumpy") or hasattr(given, "detach"):
            return given.asnumpy() if hasattr(given, "asnumpy") else given.numpy(force=True)
        return tokenized(name, given)

    if isinstance(inputs, Mapping):
        arrays = {name: array(name, given) for name, given in inputs.items()}
        ids, mask = (np.shape(arrays.get(name, ())) for name in ("input_ids", "attention_mask"))
        if {"input_ids", "attention_mask"} <= arrays.keys() and ids != mask:
            raise UsageError(
                f"input_ids has shape {ids} and attention_mask {mask}. Make them equal."
            )
        return arrays
    is_ids = isinstance(inputs, list) and all(isinstance(row, int | list) for row in inputs)
    given = inputs if isinstance(inputs, tuple | list) and not is_ids else (inputs,)
    return tuple(array(*member) for member in enumerate(given))


def require_decoder(reference: Any, inputs: Inputs) -> None:
    adapter = _adapter_of(reference)
    read(adapter, Feed.of(_as_arrays(inputs), [adapter]), None)


def _adapter_of(model: Any) -> Adapter:
    """Only the model's own framework is imported."""
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "mindspore" in homes:
        from parity.frameworks.mindspore_side import MindSporeAdapter

        return MindSporeAdapter(model)
    if "torch" in homes:
        from parity.frameworks.torch_side import TorchAdapter

        return TorchAdapter(model)
    raise UsageError(f"generate takes a built MindSpore cell or torch module, not {model!r:.40}.")

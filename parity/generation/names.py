"""What the arguments of decoders and of their ``generate`` methods are usually called."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

_SPELLINGS = {
    "target": r"(dec(oder)?|tgt|trg|target)(_(input_)?(ids|tokens|in|inputs?|seq))?",
    "labels": r"labels?|targets|label_ids",
    "positions": r"(decoder_)?(position_ids|pos_ids|positions)",
    "cache": (
        r"(layer_)?pasts?|past_(key_values?|kvs?|states?)|kvs?|cache_params|mems|carry|hidden|hx"
        r"|(?!use_|return_|with_|no_)\w*caches?|(?!\w*hidden_state)(\w+_)?states?"
    ),
    "use_cache": r"(use|return|with)_(kv_)?(cache|past)",
    "offset": r"(\w+_)?offset|start(_pos(ition)?)?|(past|cache)_(len(gth)?|index)",
    "places": r"cache_position|input_pos",
    "new_cache": r"(make|new|init|create|empty|build|allocate|alloc)_(kv_)?caches?",
    "reset": r"(reset|clear)_(kv_)?(caches?|kv|past)",
    "batch": r"(max_)?batch(_size)?|bsz|bs",
    "capacity": r"(max_)?(seq_|cache_)?len(gth)?",
    "mask": r"((src|source|attention|attn|pad|padding|key_padding)_)*mask",
    "generate": r"generate|greedy_(decode|search)",
    "max_new_tokens": r"(max|num|n)_(new_)?(tokens|steps)|max_(new|gen_len)|new_tokens|steps",
    "max_length": r"max_len(gth)?",
    "num_beams": r"(num_|n_)?beams|beam(_size|_width)?",
    "do_sample": r"(do_)?sample|sampling",
    "greedy": r"greedy",
    "temperature": r"temp(erature)?",
    "top_k": r"top_?k",
    "top_p": r"top_?p",
    "repetition_penalty": r"((repetition|repeat|rep)_)?penalty",
    "eos_token_id": r"(eos|end|stop)(_token)?(_id)?",
    "pad_token_id": r"pad(_token)?(_id)?",
    "decoder_start_token_id": r"(decoder_start|bos|sos|start)(_token|_symbol)?(_id)?",
}


def means(name: Any, meaning: str) -> bool:
    return bool(re.fullmatch(_SPELLINGS.get(meaning, meaning), str(name)))


def first_meaning(names: Iterable[Any], meaning: str) -> Any:
    """The name that is the meaning itself, or else the first that spells it, or None."""
    names = list(names)
    return meaning if meaning in names else next((n for n in names if means(n, meaning)), None)


class Parameters:
    """A function's parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            found = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # TorchScript methods have no signature
            found = []
        self.named = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        rest = next((p.name for p in found if p.kind is p.VAR_KEYWORD), None)
        self.is_open = bool(rest) and _reads(function, str(rest))
        """Whether it takes any further keyword, and looks at it."""

    def __getitem__(self, meaning: str) -> str | None:
        found: str | None = first_meaning(self.named, meaning)
        return found

    def name_of(self, key: Any) -> str:
        """An argument's name, also if it is given by position."""
        names = list(self.named)
        return str(names[key] if isinstance(key, int) and key < len(names) else key)


def takes_cache(function: Callable[..., Any]) -> bool:
    """Whether a parameter is a cache, or a place in one that the model keeps."""
    parameters = Parameters(function)
    return any(parameters[meaning] for meaning in ("cache", "offset", "places", "use_cache"))


def _reads(function: Callable[..., Any], variable: str) -> bool:
    inner = inspect.unwrap(getattr(function, "func", function))
    if not hasattr(inner, "__code__"):
        return True
    loads = (
        step for step in dis.get_instructions(inner.__code__) if step.opname.startswith("LOAD")
    )
    return any(step.argval == variable for step in loads)

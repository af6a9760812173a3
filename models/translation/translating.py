"""Translate with both trained models, by greedy and by beam search, and compare."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import parity
from parity.records import Array
from parity.report.sections import Block, Table

from . import recipes
from .corpus import Pair
from .vocabulary import BEGIN, END, PADDING, Vocabulary

_SEARCHES = {"greedy": 1, "beam": 4}
_SENTENCES = 20
_TIE = 0.05
"""The gap in log-probability within which two choices are as good, to models that trained apart."""


def compare_translations(
    reference: Any,
    port: Any,
    pairs: Sequence[Pair],
    examples: Sequence[recipes.Example],
    chinese: Vocabulary,
) -> parity.TrainingResult:
    pairs, examples = pairs[:_SENTENCES], examples[:_SENTENCES]
    batch = next(iter(recipes.torch_loader(examples, len(examples))))
    inputs = {name: batch[name].numpy() for name in recipes.FIELDS[:2]}
    options: dict[str, Any] = {
        "decoder_start_token_id": BEGIN,
        "eos_token_id": END,
        "pad_token_id": PADDING,
    }
    options["max_new_tokens"] = batch["labels"].shape[1] + 4
    culprits, notes, tables = [], [], list[Block]()
    for search, beams in _SEARCHES.items():
        tokens = [parity.generate(m, inputs, num_beams=beams, **options) for m in (reference, port)]
        theirs, ours = ([chinese.decode(row) for row in side] for side in tokens)
        apart = [row for row in range(len(pairs)) if theirs[row] != ours[row]]
        wrong = [
            row
            for row in apart
            if not _is_tie(reference, examples[row][0], [side[row] for side in tokens])
        ]
        rows = [[*pair, a, b] for pair, a, b in zip(pairs, theirs, ours, strict=True)]
        tables.append(
            Table(
                f"{search.title()} search", ["English", "Chinese", "reference", "port"], rows, wrong
            )
        )
        exact = sum(found == pair[1] for found, pair in zip(ours, pairs, strict=True))
        ties = f" ({len(apart) - len(wrong)} more are near ties)" * (len(apart) > len(wrong))
        notes.append(
            f"{search.title()} search: {len(pairs) - len(apart)} of {len(pairs)} translations are "
            f"the same on both sides{ties}, and {exact} are the corpus's own."
        )
        for row in wrong[:1]:
            evidence = (
                f"{len(wrong)} translations differ. For {pairs[row][0]!r} the port gives "
                f"{ours[row]!r}, and the reference {theirs[row]!r}."
            )
            culprits.append(parity.TrainingCulprit(f"{search} search", "unknown", evidence))
    summary = f"{len(pairs)} held-out sentences, by greedy and beam search"
    return parity.TrainingResult("translations", "translation", summary, culprits, tables, notes)


def _is_tie(reference: Any, source: list[int], targets: list[Array]) -> bool:
    """To the reference: either at the token where they part, or as whole sentences."""
    device = next(reference.parameters()).device
    ids, scores = torch.tensor([source], device=device), []
    for target in targets:
        length = max(len(np.trim_zeros(target, "b")), 2)  # a model may give nothing but padding
        tokens = torch.tensor(target[None, :length], device=device)
        with torch.no_grad():
            logits = reference.eval()(ids, torch.ones_like(ids), tokens[:, :-1])
        scores.append(logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).flatten().tolist())
    first = next(i for i, (a, b) in enumerate(zip(*targets, strict=False)) if a != b) - 1
    gaps = [np.mean(scores[0]) - np.mean(scores[1])]
    gaps += [a - b for a, b in zip(*(side[first : first + 1] for side in scores), strict=False)]
    return bool(np.abs(gaps).min() < _TIE)

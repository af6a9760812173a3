"""Choose between branches that the output may treat alike, as it does a student and its teacher.

Running the port cannot, since it agrees either way round.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from parity.matching.names import tokens
from parity.matching.roles import is_matrix
from parity.records import Entry


class Ties:
    def __init__(self, ours: Collection[Entry]) -> None:
        self._shapes = defaultdict(set)
        for entry in ours:
            self._shapes[tokens(entry.name)].add(entry.shape)
        self._freezes = len({entry.trainable for entry in ours if is_matrix(entry)}) > 1

    def favoured(self, entry: Entry, rivals: Sequence[Entry]) -> list[Entry]:
        """By their names, and then by being frozen. If those say nothing, all are."""
        words = [set(tokens(rival.name)) for rival in rivals]
        marks = set.union(*words) - set.intersection(*words)
        own = {word for word in marks & {*tokens(entry.name)} if self._tells(entry, word, marks)}
        scores = [
            (len(own & theirs), self._freezes and rival.trainable == entry.trainable)
            for rival, theirs in zip(rivals, words, strict=True)
        ]
        best = max(scores)
        return [rival for rival, score in zip(rivals, scores, strict=True) if score == best]

    def _tells(self, entry: Entry, word: str, marks: set[str]) -> bool:
        """A number or a letter does only if the port counts its branches as the reference does."""
        name = tokens(entry.name)
        return (len(word) > 1 and word.isalpha()) or any(
            entry.shape in self._shapes.get((*name[:place], other, *name[place + 1 :]), ())
            for place, token in enumerate(name)
            if token == word
            for other in marks - {word}
        )

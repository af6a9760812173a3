"""A SentencePiece vocabulary for each language."""

import io
from collections.abc import Iterable, Sequence
from itertools import takewhile

import sentencepiece

PADDING, UNKNOWN, BEGIN, END = range(4)


class Vocabulary:
    def __init__(self, sentences: Sequence[str], size: int, has_spaces: bool) -> None:
        """It has fewer pieces if the sentences are few, and more if their characters are many."""
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, len(set("".join(sentences))) + 32),
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # the default turns Chinese punctuation into ASCII
            add_dummy_prefix=has_spaces,
            max_sentencepiece_length=16 if has_spaces else 2,
            pad_id=PADDING,
            unk_id=UNKNOWN,
            bos_id=BEGIN,
            eos_id=END,
            num_threads=1,
            minloglevel=2,
        )
        self.model = model.getvalue()
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=self.model)

    def __len__(self) -> int:
        return int(self._pieces.get_piece_size())

    def encode(self, sentence: str) -> list[int]:
        return [BEGIN, *self._pieces.encode(sentence), END]

    def decode(self, tokens: Iterable[int]) -> str:
        """Up to the end token. The model may have more logits than this language has pieces."""
        kept = takewhile(lambda token: token != END, map(int, tokens))
        return str(self._pieces.decode([t if t < len(self) else UNKNOWN for t in kept]))

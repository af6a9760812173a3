"""Train the translation Transformer from English to Chinese in both frameworks, and translate."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import safetensors.torch
import torch

import parity
from parity.errors import UsageError
from parity.frameworks import torch_side

from . import recipes
from .config import TranslationConfig
from .corpus import Pair, read_corpus
from .model import Translation
from .reference import Reference
from .translating import compare_translations
from .vocabulary import Vocabulary

_SMALL = TranslationConfig(
    width=64,
    heads=4,
    encoder_layers=1,
    decoder_layers=1,
    inner=128,
    max_position_embeddings=128,
    activation="gelu",
    norm_first=True,
    batch_first=True,
)
_LONGEST = 60
_FEWEST_PAIRS = 20
_HELD_OUT = 64
_CHECKS = 5


@dataclass(frozen=True, kw_only=True)
class Task:
    corpus: Path
    output: Path
    """For the vocabularies and the checkpoints."""
    pairs: int
    steps: int
    batch_size: int
    rate: float
    pieces: int
    reference_device: Any = "cpu"
    progress: Callable[[str], None] = lambda step: None

    def run(self) -> Iterator[parity.TrainingResult]:
        """The comparison of the batches, of the training, and of the translations."""
        self.progress("learning the vocabularies")
        pairs, notes = self._pairs()
        held_out = min(_HELD_OUT, len(pairs) // 10)
        english = Vocabulary([pair[0] for pair in pairs[held_out:]], self.pieces, has_spaces=True)
        chinese = Vocabulary([pair[1] for pair in pairs[held_out:]], self.pieces, has_spaces=False)
        for name, vocabulary in (("english", english), ("chinese", chinese)):
            _save(self.output / f"{name}.model", partial(Path.write_bytes, data=vocabulary.model))
        examples = [(english.encode(source), chinese.encode(target)) for source, target in pairs]
        checks, lessons = examples[:held_out], examples[held_out:]
        pipeline = recipes.mindspore_pipeline(lessons, self.batch_size)
        loader = recipes.torch_loader(lessons, self.batch_size)
        adapter = parity.BatchAdapter(recipes.FIELDS)
        data = parity.compare_batches(loader, pipeline, adapter=adapter, name="translation")
        yield replace(data, notes=[*notes, *data.notes])

        config = replace(_SMALL, vocab_size=max(len(english), len(chinese)))
        reference, port = _built(config).to(self.reference_device), Translation(config)
        first = {name: ids for name, ids in next(iter(loader)).items() if name != "labels"}
        rules = parity.load_weights(reference, port, first)
        schedule: dict[str, Any] = {"rate": self.rate, "steps": self.steps}
        saved: list[Path] = []
        yield parity.compare_training(
            reference,
            port,
            pipeline,
            (
                partial(recipes.torch_recipe, **schedule),
                partial(recipes.mindspore_recipe, **schedule),
            ),
            criterion=(recipes.torch_loss, recipes.mindspore_loss),
            validation=recipes.mindspore_pipeline(checks, _HELD_OUT),
            steps=self.steps,
            every=-(-self.steps // _CHECKS),
            rules=rules,
            checkpoint=lambda step: saved.append(self._checkpoint(reference, port, step)),
            name="translation",
            progress=self.progress,
        )
        if saved:
            self.progress(f"translating with the checkpoints in {saved[-1]}")
            safetensors.torch.load_model(reference, saved[-1] / "reference.safetensors")
            ms.load_checkpoint(str(saved[-1] / "port.ckpt"), port, strict_load=True)
            yield compare_translations(reference, port, pairs[:held_out], checks, chinese)

    def _pairs(self) -> tuple[list[Pair], list[str]]:
        """In a seeded order. A sentence has at most as many tokens as characters."""
        pairs, skipped = read_corpus(self.corpus)
        short = [p for p in pairs if len(p[0]) <= 2 * _LONGEST and len(p[1]) <= _LONGEST]
        if min(len(short), self.pairs) < _FEWEST_PAIRS:
            raise UsageError(
                f"Training takes at least {_FEWEST_PAIRS} pairs, and {self.corpus} gives "
                f"{min(len(short), self.pairs)} of up to {_LONGEST} Chinese characters."
            )
        order = np.random.default_rng(0).permutation(len(short))[: self.pairs]
        notes = [f"{len(order)} of the {len(pairs)} pairs in {self.corpus.name} are used."]
        notes += [f"{len(pairs) - len(short)} are too long."] * (len(short) < len(pairs))
        notes += [f"Rows that hold no pair: {skipped}."] * bool(skipped)
        return [short[place] for place in order], [" ".join(notes)]

    def _checkpoint(self, reference: Any, port: Any, step: int) -> Path:
        folder = self.output / f"step-{step}"
        _save(
            folder / "reference.safetensors",
            lambda p: safetensors.torch.save_model(reference, str(p)),
        )
        _save(folder / "port.ckpt", lambda path: ms.save_checkpoint(port, str(path)))
        return folder


def _built(config: TranslationConfig) -> Any:
    with torch_side.seeded(0):
        reference = Reference(config)
        for embeddings in (reference.source, reference.target):  # or they drown the positions
            torch.nn.init.normal_(embeddings.tokens.weight, std=config.width**-0.5)
    return reference


def _save(path: Path, write: Callable[[Path], object]) -> None:
    """So that nobody sees half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None

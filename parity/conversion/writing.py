"""Convert an open checkpoint into its target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from parity.conversion import ckpt_format, origin, safetensors_format
from parity.conversion.backward import Backward
from parity.conversion.forward import Forward
from parity.conversion.models import Models
from parity.conversion.reading import Checkpoint
from parity.conversion.targets import Target
from parity.conversion.tensors import Tensors, main_dtype
from parity.migration.mapping import WeightMapping
from parity.records import Array
from parity.wording import size

Progress = Callable[[str], None]

_REPORT_EVERY = 200_000_000


@dataclass(frozen=True)
class Conversion:
    """What `parity.convert` wrote."""

    target: Path
    mapping: WeightMapping
    tensors: int
    nbytes: int
    dtype: str
    """That of most of the weights."""
    left_out: tuple[str, ...]
    """The source's tensors that the target does not hold."""
    notes: tuple[str, ...]

    def __str__(self) -> str:
        head = f"Wrote {self.target}: {self.tensors} tensors, {size(self.nbytes)}, {self.dtype}"
        return "\n  ".join([head, *self.notes])


def write(
    checkpoint: Checkpoint, models: Models, target: Target, dtype: str | None, progress: Progress
) -> Conversion:
    models.require_no_guess()
    config = None
    if target.is_folder:
        back = Backward.of(checkpoint, models, dtype)
        tensors, config, left_out, notes = back.tensors, back.config, back.left_out, back.notes
        content = safetensors_format.encode(tensors, {"format": "pt"})
    else:
        there = Forward.of(checkpoint, models)
        there.require_complete()
        names = models.mapping.checkpoint_names(there.tensors)
        tensors = {names[path]: tensor.to(dtype, path) for path, tensor in there.tensors.items()}
        left_out, notes = there.origin.left_out, there.notes()
        notes += models.require_right_rules(there.sources, there.read)
        notes += _dtype_notes(tensors, models) if dtype is None else []
        if target.path.suffix == ckpt_format.SUFFIX:
            content = ckpt_format.encode(tensors, str(there.origin))
        else:
            metadata = {"format": "ms", origin.KEY: str(there.origin)}
            content = safetensors_format.encode(tensors, metadata)
    total = _nbytes(tensors)
    target.write(_reported(content, total, progress), config)
    written = main_dtype(tensors.values())
    return Conversion(
        target.path, models.mapping, len(tensors), total, written, tuple(left_out), tuple(notes)
    )


def _dtype_notes(tensors: Tensors, models: Models) -> list[str]:
    if not models.port:
        return []
    written, own = main_dtype(tensors.values()), main_dtype(models.port.tensors.values())
    note = (
        f"The weights are {written}, and the port's parameters are {own}. Give --dtype {own} to "
        "write them as the port holds them."
    )
    return [] if written == own else [note]


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _reported(
    content: Iterable[bytes | Array], total: int, progress: Progress
) -> Iterator[bytes | Array]:
    progress(f"writing {size(total)}")
    done, step = 0, max(_REPORT_EVERY, total // 100)
    for piece in content:
        yield piece
        before, done = done, done + (0 if isinstance(piece, bytes) else piece.nbytes)
        if done // step > before // step or before < done == total:
            progress(f"{done * 100 // total}%, {size(done)} of {size(total)}")

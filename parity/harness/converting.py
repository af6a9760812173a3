"""`convert`: a checkpoint from one framework to the other."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from parity.conversion.reading import TORCH_SUFFIXES, Checkpoint, Place, is_on_hub, open_checkpoint
from parity.conversion.targets import Target
from parity.conversion.tensors import parse_dtype
from parity.conversion.writing import Conversion, Progress, write
from parity.errors import UsageError
from parity.harness.counterparts import Counterparts, PortName
from parity.migration.mapping import Rules, WeightMapping


def convert(
    source: Place,
    target: Place,
    *,
    port: PortName | None = None,
    mapping: Rules | None = None,
    config: object = None,
    dtype: object = None,
    overwrite: bool = False,
    save_mapping: Place | None = None,
    vouch: Sequence[str] = (),
    progress: Progress = lambda step: None,
) -> Conversion:
    """Convert a Hugging Face or torch checkpoint for MindSpore, or a MindSpore one back.

    Args:
        source: A hub name, a folder or a file.
        target: A ``.ckpt`` or ``.safetensors`` file for MindSpore, or a folder for the way back.
        port: A declaration or its name. By default, the config's ``model_type`` decides.
        mapping: A mapping or its file. With it, no port is needed.
        config: A transformers config, or where one is, in place of the source's own.
        dtype: The dtype of the floats. By default they are not changed.
        overwrite: Replace the target, and the file of ``save_mapping``, if they exist.
        save_mapping: Where to write the mapping that was used.
        vouch: Fields of the config that the port is right without.

    Raises:
        ParityError: The target is then as it was.
    """
    known = Counterparts(port, mapping, config, tuple(vouch), progress)
    return convert_with(known, source, target, dtype, overwrite, save_mapping)


def convert_with(
    known: Counterparts,
    source: Place,
    target: Place,
    dtype: object,
    overwrite: bool,
    save_mapping: Place | None,
) -> Conversion:
    floats, goal = parse_dtype(dtype), Target(Path(target).expanduser(), overwrite)
    if goal.path.suffix.lower() in (*TORCH_SUFFIXES, ".ckpt", ".safetensors") and goal.is_folder:
        raise UsageError(
            f"parity writes no {goal.path.suffix} file. End the target in .ckpt or .safetensors "
            "for MindSpore, or name a folder for from_pretrained."
        )
    if goal.is_folder and (is_on_hub(source) or Path(source).expanduser().is_dir()):
        raise _not_from_mindspore(source, target)
    goal.require_free()
    models = None
    if is_on_hub(source):  # whatever is wrong with the config or the port shows before a download
        models = known.models(source)
        known.progress("fetching the weights")
    checkpoint = open_checkpoint(source)
    _require_direction(checkpoint, goal)
    goal.require_free(checkpoint.files)
    models = models or known.models(source, checkpoint.origin, goal.is_folder)
    if not goal.is_folder:
        models = models.for_checkpoint(checkpoint.tensors)
    if save_mapping is not None:
        _save(models.mapping, Path(save_mapping).expanduser(), goal, checkpoint)
    return write(checkpoint, models, goal, floats, known.progress)


def _require_direction(checkpoint: Checkpoint, goal: Target) -> None:
    if goal.is_folder and checkpoint.framework == "torch":
        raise _not_from_mindspore(checkpoint.name, goal.path)
    if not goal.is_folder and checkpoint.framework == "mindspore":
        raise UsageError(
            f"{checkpoint.name} is a MindSpore checkpoint already. For the way back, name a folder "
            "as the target."
        )


def _not_from_mindspore(source: Place, target: Place) -> UsageError:
    return UsageError(
        f"The target {target} names a folder, which is for the way back, but {source} is no "
        "MindSpore checkpoint. End the target in .ckpt or .safetensors."
    )


def _save(mapping: WeightMapping, path: Path, goal: Target, checkpoint: Checkpoint) -> None:
    """Before the weights are written, so that a mapping that does not fit can be corrected."""
    if path.resolve() in {file.resolve() for file in (goal.path, *checkpoint.files)}:
        raise UsageError(f"{path} is the checkpoint's name. Choose another for the mapping.")
    if path.is_file() and path.read_bytes() == str(mapping).encode():
        return
    if path.exists() and not goal.overwrite:
        raise UsageError(f"{path} already exists. Give --overwrite, or choose another name.")
    if goal.path.resolve() in path.resolve().parents and not goal.overwrite:
        raise UsageError(f"{path} is inside the target, which must be empty. Save it elsewhere.")
    mapping.save(path)

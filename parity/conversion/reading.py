"""Open a checkpoint: a file, a folder, or a repository on the hub. No weight is read yet."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from parity.conversion import ckpt_format, origin, safetensors_format
from parity.conversion.origin import Origin
from parity.conversion.tensors import Tensors
from parity.errors import CheckpointError, summarise
from parity.wording import some

Place = str | PathLike[str]

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TORCH_SUFFIXES = (".bin", ".pt", ".pth")
PORT_SUFFIXES = (ckpt_format.SUFFIX, safetensors_format.SUFFIX)

_IN_A_FOLDER = (WEIGHTS_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which ``from_pretrained`` looks for them."""
_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    tensors: Tensors
    files: tuple[Path, ...] = ()
    framework: str | None = None
    """``torch`` or ``mindspore``, if the file tells."""
    origin: Origin | None = None


def is_on_hub(source: Place) -> bool:
    return (
        isinstance(source, str)
        and not Path(source).exists()
        and not source.endswith((*PORT_SUFFIXES, *TORCH_SUFFIXES, ".json"))
        and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source))
    )


def open_checkpoint(source: Place) -> Checkpoint:
    path, name = Path(source).expanduser(), str(source)
    try:
        if is_on_hub(source):
            return _in_folder(name, lambda file: _download(name, file))
        if path.is_dir():
            return _in_folder(name, lambda file: _existing(path / file))
        if not path.is_file():
            raise CheckpointError(f"There is no file or folder {path.absolute()}. Check the path.")
        if path.suffix == ".json":
            return _sharded(name, path, lambda file: _existing(path.parent / file))
        return _single(name, path)
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. Check the path."
        ) from None


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def _download(repository: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file))
    except EntryNotFoundError:  # also when the hub is out of reach and the file is not cached
        return None
    except Exception as error:
        raise CheckpointError(
            f"{repository!r} is no file or folder here, and its {file} cannot be fetched from the "
            f"hub: {summarise(error)}\nCheck the name and the network, or give a local copy."
        ) from error


def _in_folder(name: str, find: Callable[[str], Path | None]) -> Checkpoint:
    for file in _IN_A_FOLDER:
        if path := find(file):
            return _sharded(name, path, find) if path.suffix == ".json" else _single(name, path)
    remedy = (
        "It is no folder here, so check the name on the hub, and the network."
        if is_on_hub(name)
        else "If its weights are in another file, give that file."
    )
    raise CheckpointError(f"None of {', '.join(_IN_A_FOLDER)} is found in {name}. {remedy}")


def _single(name: str, path: Path) -> Checkpoint:
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise CheckpointError(f"{path} is only a Git LFS pointer. Run git lfs pull.")
    remark, framework = None, None
    if path.suffix == safetensors_format.SUFFIX:
        tensors, metadata = safetensors_format.read(path)
        remark = metadata.get(origin.KEY)
        framework = {"pt": "torch", "ms": "mindspore"}.get(metadata.get("format", ""))
    elif path.suffix == ckpt_format.SUFFIX:
        (tensors, remark), framework = ckpt_format.read(path), "mindspore"
    elif path.suffix in TORCH_SUFFIXES:
        from parity.frameworks import torch_weights

        tensors, framework = torch_weights.read_file(path), "torch"
    else:
        raise CheckpointError(
            f"{path} is no checkpoint by its name. Give a folder, or a file that ends in one of "
            f"{', '.join((*PORT_SUFFIXES, *TORCH_SUFFIXES))}."
        )
    kept = Origin.parse(remark, path) if remark else None
    return Checkpoint(name, tensors, (path,), framework, kept)


def _sharded(name: str, index: Path, find: Callable[[str], Path | None]) -> Checkpoint:
    places = read_index(index)
    paths = {file: find(file) for file in sorted(set(places.values()))}
    if absent := [file for file, path in paths.items() if not path]:
        raise CheckpointError(
            f"Shards are missing from {name}, {len(absent)} of the {len(paths)} that {index.name} "
            f"lists: {', '.join(absent[:5])}{', ...' * (len(absent) > 5)}. Download or copy them."
        )
    shards = {file: _single(name, path) for file, path in paths.items() if path}
    tensors = {key: t for shard in shards.values() for key, t in shard.tensors.items()}
    for file, shard in shards.items():
        listed = [key for key, place in places.items() if place == file]
        if absent := [key for key in listed if key not in shard.tensors]:
            raise CheckpointError(
                f"{index} says that {file} holds {some(absent)}, but it does not. The files are "
                "from different checkpoints: download or copy them again."
            )
        tensors.update((key, shard.tensors[key]) for key in listed)
    files = tuple(path for shard in shards.values() for path in shard.files)
    return Checkpoint(name, tensors, (index, *files), next(iter(shards.values())).framework)


def read_index(index: Path) -> dict[str, str]:
    """The file that each tensor is in."""
    try:
        document = json.loads(index.read_bytes())
    except ValueError as error:
        raise CheckpointError(
            f"The index {index} is not valid JSON: {error}. Download or copy it again."
        ) from None
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(places, dict) or not places:
        raise CheckpointError(
            f"The index {index} is malformed: it has no weight_map from tensors to shards. "
            "Download or copy it again."
        )
    for key, file in places.items():
        if not isinstance(file, str) or not file or Path(file).anchor or ".." in Path(file).parts:
            raise CheckpointError(
                f"The index {index} is malformed: it puts {key} in {file!r}, which is no file in "
                "its folder. Download or copy it again."
            )
    return places

"""A recording's folder: safetensors shards and a few texts, under a manifest of their checksums."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from parity.conversion import safetensors_format
from parity.conversion.tensors import Tensor
from parity.errors import StorageError
from parity.records import Array

FORMAT = "parity-recording"
VERSION = 1
MANIFEST = "manifest.json"

_SHARD = 64 << 20
_NAME = re.compile(r"[a-z]+(-\d+)?\.[a-z]+")
_COMPLEX = ".complex"
"""Ends the name of a tensor whose last axis holds the real and imaginary parts."""
_AGAIN = "Copy the whole folder again, or record again."


class Writer:
    """Arrays are numbered in the order in which they come."""

    def __init__(self, folder: Path, target: Path) -> None:
        self._folder, self._target = folder, target
        self._files: dict[str, dict[str, Any]] = {}
        self._loads: list[Callable[[], Array]] = []
        self._waiting: dict[str, Tensor] = {}
        self._bytes = 0

    def keep(self, array: Array) -> Callable[[], Array]:
        """Copy a contiguous array. The result reads it back."""
        number = len(self._loads)
        name, copy = str(number), array.copy()
        if array.dtype.kind == "c":
            name, copy = name + _COMPLEX, copy[..., None].view(array.real.dtype)
        self._waiting[name] = Tensor(copy.dtype.name, copy.shape, lambda: copy)
        self._loads.append(_loading(name, self._waiting[name]))
        self._bytes += copy.nbytes
        if self._bytes >= _SHARD:
            self._flush()
        return lambda: self._loads[number]()

    def add_text(self, name: str, text: str) -> None:
        self._files[name] = self._write(name, [text.encode()])

    def seal(self) -> None:
        self._flush()
        manifest = {"format": FORMAT, "version": VERSION, "files": self._files}
        self._write(MANIFEST, [json.dumps(manifest, indent=1).encode()])

    def _flush(self) -> None:
        if self._waiting:
            name = f"tensors-{len(self._files):05}{safetensors_format.SUFFIX}"
            self._files[name] = self._write(name, safetensors_format.encode(self._waiting, {}))
            for number, load in _arrays_in(self._folder / name).items():
                self._loads[number] = load
        self._waiting, self._bytes = {}, 0

    def _write(self, name: str, pieces: Iterable[Any]) -> dict[str, Any]:
        checksum = hashlib.sha256()
        with _reporting(self._target), (self._folder / name).open("wb") as file:
            for piece in pieces:
                checksum.update(piece)
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
            return {"bytes": file.tell(), "sha256": checksum.hexdigest()}


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Writer]:
    """The folder gets its name, and any recording of that name is replaced, only at the end."""
    target = Path(path).expanduser().resolve()
    with _reporting(target):
        _require_replaceable(target)
        for left in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 32}.partial"):  # killed
            shutil.rmtree(left, ignore_errors=True)
        new, old = (target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial") for _ in "12")
        new.mkdir(parents=True)
    try:
        writer = Writer(new, target)
        yield writer
        writer.seal()
        with _reporting(target):
            _require_replaceable(target)
            if target.exists():
                target.rename(old)
            new.rename(target)
    finally:
        for folder in (new, old):
            shutil.rmtree(folder, ignore_errors=True)


def _require_replaceable(target: Path) -> None:
    if target.is_file():
        raise StorageError(f"{target} is a file, and a recording is a folder. Choose another name.")
    present = {file.name for file in target.iterdir()} if target.exists() else set()
    try:
        own = {MANIFEST, *_manifest(target)} if present else set()
    except StorageError:
        own = set()
    for name in sorted(present - own):
        raise StorageError(
            f"{target} holds {name}, which is no part of a recording, and recording there would "
            "replace the whole folder. Choose a new folder, or remove this one."
        )


@contextmanager
def _reporting(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write the recording {target}: {error.strerror}. Nothing of it is left. Choose "
            "another place, or record a smaller input."
        ) from error


class Folder:
    """A recording that is whole and unaltered. Each array is read when it is asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.path = self.path.parent if self.path.name == MANIFEST else self.path
        self.files = _manifest(self.path)
        self.arrays: dict[int, Callable[[], Array]] = {}
        try:
            for name, due in self.files.items():
                self._require_size(name, due["bytes"])
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                list(pool.map(self._require_checksum, self.files))
            for name in self.files:
                if name.endswith(safetensors_format.SUFFIX):
                    self.arrays.update(_arrays_in(self.path / name))
        except OSError as error:
            raise StorageError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def file(self, name: str) -> Path:
        if name not in self.files:
            raise self.damaged(f"its manifest does not list {name}")
        return self.path / name

    def damaged(self, how: str) -> StorageError:
        return StorageError(f"The recording {self.path} has been altered: {how}. {_AGAIN}")

    def _require_size(self, name: str, due: int) -> None:
        file = self.path / name
        if not file.is_file():
            raise StorageError(
                f"The recording {self.path} is incomplete: it lacks {name}. {_AGAIN}"
            )
        if (size := file.stat().st_size) < due:
            raise StorageError(
                f"The recording {self.path} is truncated: {name} has {size:,} of its {due:,} "
                f"bytes. {_AGAIN}"
            )

    def _require_checksum(self, name: str) -> None:
        checksum = hashlib.sha256()
        with (self.path / name).open("rb") as file:
            for piece in iter(partial(file.read, 1 << 20), b""):
                checksum.update(piece)
        if checksum.hexdigest() != self.files[name]["sha256"]:
            raise self.damaged(f"{name} does not match its checksum")


def _manifest(folder: Path) -> dict[str, dict[str, Any]]:
    """The size and checksum of each file."""
    if not folder.is_dir():
        raise StorageError(
            f"There is no folder {folder}. The reference is a torch module, or the folder that "
            "parity.record wrote."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise StorageError(
            f"{folder} is no recording, or not a whole one: {MANIFEST}: {error.strerror}. {_AGAIN}"
        ) from None
    except ValueError:
        raise StorageError(f"{folder / MANIFEST} is truncated or altered. {_AGAIN}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise StorageError(f"{folder} is not a parity recording. Check the path.")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise StorageError(
            f"The recording {folder} has format version {manifest.get('version')!r}, and this "
            f"parity reads up to version {VERSION}. Upgrade parity."
        )
    files = manifest.get("files")
    if not isinstance(files, dict) or not all(map(_is_entry, files, files.values())):
        raise StorageError(f"{folder / MANIFEST} has been altered. {_AGAIN}")
    return files


def _is_entry(name: str, entry: Any) -> bool:
    is_whole = isinstance(entry, dict) and isinstance(entry.get("bytes"), int) and "sha256" in entry
    return is_whole and bool(_NAME.fullmatch(name))


def _arrays_in(shard: Path) -> dict[int, Callable[[], Array]]:
    tensors, _ = safetensors_format.read(shard)
    return {int(name.partition(".")[0]): _loading(name, held) for name, held in tensors.items()}


def _loading(name: str, tensor: Tensor) -> Callable[[], Array]:
    if not name.endswith(_COMPLEX):
        return tensor.read
    return lambda: tensor.read().view(np.result_type(tensor.dtype, np.complex64))[..., 0]

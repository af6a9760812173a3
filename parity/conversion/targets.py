"""Write a checkpoint so that it appears whole or not at all, and replaces nothing unasked."""

from __future__ import annotations

import glob
import json
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.configs.reading import CONFIG_FILE
from parity.conversion.copying import write_all
from parity.conversion.reading import INDEX_FILE, PORT_SUFFIXES, WEIGHTS_FILE, read_index
from parity.errors import CheckpointError, UsageError
from parity.records import Array

_PARTIAL = ".partial"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


@dataclass(frozen=True)
class Target:
    """A MindSpore checkpoint's file, or a folder for ``from_pretrained``."""

    path: Path
    overwrite: bool = False

    @property
    def is_folder(self) -> bool:
        return self.path.suffix not in PORT_SUFFIXES

    def require_free(self, sources: Iterable[Path] = ()) -> None:
        path = self.path
        with self._writing():
            if not path.exists():
                return
            if path.is_dir() != self.is_folder:
                raise UsageError(
                    f"{path} is a {'folder' if path.is_dir() else 'file'}, and the checkpoint is "
                    "not. Choose another name."
                )
            replaced = [path / WEIGHTS_FILE, *self._old_shards()] if self.is_folder else [path]
            for source in sources:
                if any(file.exists() and file.samefile(source) for file in replaced):
                    raise UsageError(
                        f"Writing {path} would replace its own source, {source}. Choose another "
                        "name."
                    )
            is_empty = self.is_folder and set(path.iterdir()) <= set(self._partials(path))
        if not self.overwrite and not is_empty:
            raise UsageError(f"{path} already exists. Give --overwrite, or choose another name.")

    def write(
        self, content: Iterable[bytes | Array], config: Mapping[str, Any] | None = None
    ) -> None:
        """The content is written under a hidden name that no loader takes, and then renamed."""
        path = self.path
        home = path if path.is_dir() else path.parent
        with self._writing(), self._staging(home) as staging:
            with (staging / _PARTIAL).open("wb") as file:
                write_all(file, content)
            self.require_free()
            if not self.is_folder:
                (staging / _PARTIAL).replace(path)
                return
            if config is not None:
                (staging / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
            if home != path:
                (staging / _PARTIAL).rename(staging / WEIGHTS_FILE)
                staging.rename(path)
                return
            stale = self._old_shards()
            (staging / _PARTIAL).replace(path / WEIGHTS_FILE)
            if config is not None:
                (staging / CONFIG_FILE).replace(path / CONFIG_FILE)
            for shard in stale:
                shard.unlink(missing_ok=True)

    def _old_shards(self) -> list[Path]:
        """The files of a sharded checkpoint that the new one takes the place of."""
        index = self.path / INDEX_FILE
        if not index.is_file():
            return []
        listed = set()
        with suppress(CheckpointError):
            listed = set(read_index(index).values())
        return [index, *(self.path / file for file in listed if _SHARD.fullmatch(file))]

    def _partials(self, home: Path) -> list[Path]:
        name = glob.escape(self.path.absolute().name)
        return list(home.glob(f".{name}.{'[0-9a-f]' * 32}{_PARTIAL}"))

    @contextmanager
    def _staging(self, home: Path) -> Iterator[Path]:
        for abandoned in self._partials(home):  # by a run that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = home / f".{self.path.absolute().name}.{uuid.uuid4().hex}{_PARTIAL}"
        staging.mkdir(parents=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot write {self.path}: {error.strerror}. Choose a place that has room, that "
                "you may write to, and that no other conversion is writing to."
            ) from error

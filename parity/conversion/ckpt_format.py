"""Read and write MindSpore's ``.ckpt`` one tensor at a time.

The file is one protocol buffer, which MindSpore and the protobuf library hold in memory whole:

    Checkpoint  {repeated Value value = 1}
    Value       {string tag = 1; TensorProto tensor = 2}
    TensorProto {repeated int64 dims = 1; string tensor_type = 2; bytes tensor_content = 3}

A large tensor is several values with the same tag. A checksum may follow the last one.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from parity.conversion.copying import mapped, slabs
from parity.conversion.tensors import DTYPES, Tensor, Tensors, carrier
from parity.errors import CheckpointError
from parity.records import Array, Shape

SUFFIX = ".ckpt"

_NAMES = {
    dtype: dtype.title().replace("Uint", "UInt").replace("Bfloat", "BFloat") for dtype in DTYPES
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_SLICE = 512 << 20
"""The most bytes in one value, as MindSpore writes them. Protocol buffers stop at 2 GB."""
_REMARK = 2047
"""A field of Checkpoint that MindSpore does not know, and so passes over."""
_CHECKSUM, _CHECKSUM_BYTES = b"crc_num", 10
_VARINT, _BYTES = 0, 2

Fields = dict[int, list[int | range]]
"""A message: for each field, its numbers, or where in the file its bytes are."""


def read(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """The tensors, and the remark that `encode` was given."""
    with path.open("rb") as file:
        try:
            return _read(path, file)
        except (ValueError, IndexError) as error:
            raise CheckpointError(
                f"{path} ({path.stat().st_size:,} bytes) is truncated or corrupt, or is no plain "
                f"MindSpore checkpoint: {error}. Copy it again, or save it again unencrypted."
            ) from None


def encode(tensors: Tensors, remark: str) -> Iterator[bytes | Array]:
    """The file's content, in pieces."""
    checksum = 0
    for piece in _messages(tensors, remark):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield _CHECKSUM + checksum.to_bytes(_CHECKSUM_BYTES, "big")


def _messages(tensors: Tensors, remark: str) -> Iterator[bytes | Array]:
    yield _field(_REMARK, remark.encode())
    for name, tensor in tensors.items():
        dims = b"".join(_varint(1 << 3 | _VARINT) + _varint(int(n)) for n in tensor.shape)
        head = dims + _field(2, _NAMES[tensor.dtype].encode())
        for piece in tensor.pieces() if tensor.size else [np.empty(0, np.uint8)]:
            for start in range(0, piece.nbytes or 1, _SLICE):
                content = piece.view(np.uint8)[start : start + _SLICE]
                more = len(content)
                value = _field(1, name.encode()) + _field(2, head + _field(3, b"", more), more)
                yield _field(1, value, more)
                yield content


def _field(number: int, content: bytes, more: int = 0) -> bytes:
    """A field whose last ``more`` bytes are written separately."""
    return _varint(number << 3 | _BYTES) + _varint(len(content) + more) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read(path: Path, file: BinaryIO) -> tuple[dict[str, Tensor], str | None]:
    size = path.stat().st_size
    end = max(0, size - len(_CHECKSUM) - _CHECKSUM_BYTES)
    trailer = _bytes(file, range(end, size))
    is_checked = trailer.startswith(_CHECKSUM)
    top = _fields(file, range(end if is_checked else size))
    if is_checked:
        checksum = 0
        for slab in slabs(mapped(path, 0, np.uint8, (end,))):
            checksum = zlib.crc32(slab.data, checksum)
        if checksum != int.from_bytes(trailer[len(_CHECKSUM) :], "big"):
            raise ValueError("its checksum is wrong")
    elif top[_REMARK]:
        raise ValueError("it ends before its checksum")
    kinds: dict[str, tuple[str, Shape]] = {}
    contents = defaultdict(list)
    for place in top[1]:
        value = _fields(file, place)
        name = _bytes(file, value[1][0]).decode()
        if not value[2]:
            kinds[name] = ("MapParameter", ())
            continue
        tensor = _fields(file, value[2][0])
        dims = tuple(length for length in tensor[1] if isinstance(length, int))
        kind = _bytes(file, tensor[2][0]).decode()
        contents[name].append(content := _span(tensor[3][0]))
        kinds[name] = (_DTYPES.get(kind, kind), () if dims == (0,) and content else dims)
    if not kinds:
        raise ValueError("it holds no tensor")
    tensors = {}
    for name, (dtype, shape) in kinds.items():
        held = sum(map(len, contents[name]))
        if dtype in DTYPES and held != math.prod(shape) * carrier(dtype).itemsize:
            raise ValueError(f"{name}, {dtype} of shape {shape}, has {held:,} bytes")
        tensors[name] = Tensor(dtype, shape, partial(_values, path, contents[name], dtype, shape))
    return tensors, _bytes(file, top[_REMARK][0]).decode() if top[_REMARK] else None


def _values(path: Path, spans: list[range], dtype: str, shape: Shape) -> Array:
    if len(spans) == 1:
        return mapped(path, spans[0].start, carrier(dtype), shape)
    content, end = np.empty(sum(map(len, spans)), np.uint8), 0
    for span in spans:
        content[end : (end := end + len(span))] = mapped(path, span.start, np.uint8, (len(span),))
    return content.view(carrier(dtype)).reshape(shape)


def _fields(file: BinaryIO, message: int | range) -> Fields:
    fields: Fields = defaultdict(list)
    span = _span(message)
    file.seek(span.start)
    while (start := file.tell()) < span.stop:
        number, kind = divmod(_read_varint(file), 8)
        if not number or kind not in (_VARINT, _BYTES):
            raise ValueError(f"byte {start:,} starts no field")
        value = _read_varint(file)
        here = file.tell()
        end = here + value * (kind == _BYTES)
        if end > span.stop:
            raise ValueError(f"the field at byte {start:,} lacks {end - span.stop:,} bytes")
        fields[number].append(range(here, end) if kind == _BYTES else value)
        file.seek(end)
    return fields


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise ValueError(f"the number before byte {file.tell():,} has no end")


def _span(field: int | range) -> range:
    if isinstance(field, int):
        raise ValueError("a number stands where bytes belong")
    return field


def _bytes(file: BinaryIO, field: int | range) -> bytes:
    span = _span(field)
    file.seek(span.start)
    return file.read(len(span))

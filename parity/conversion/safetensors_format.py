"""Read and write safetensors one tensor at a time.

The library checks a file, but gives NumPy no bfloat16, and writes only what is all in memory.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from parity.conversion.copying import mapped
from parity.conversion.tensors import DTYPES, Tensor, Tensors, carrier
from parity.errors import CheckpointError
from parity.records import Array, Shape

SUFFIX = ".safetensors"

_CODES = {
    dtype: dtype.replace("float", "f").replace("uint", "u").replace("int", "i").upper()
    for dtype in DTYPES
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy"):
                length = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} ({path.stat().st_size:,} bytes) is truncated or corrupt, or is no "
                f"safetensors file: {error}. Download or copy it again."
            ) from None
        header = json.loads(file.read(length))
    metadata = header.pop(_METADATA, None) or {}
    tensors = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        start = 8 + length + entry["data_offsets"][0]
        tensors[name] = Tensor(dtype, shape, partial(_values, path, start, dtype, shape))
    return tensors, metadata


def encode(tensors: Tensors, metadata: Mapping[str, str]) -> Iterator[bytes | Array]:
    """The file's content, in pieces."""
    # The widest dtypes come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -carrier(tensors[name].dtype).itemsize)
    header: dict[str, object] = {_METADATA: dict(metadata)}
    end = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": [int(length) for length in tensor.shape],
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from tensors[name].pieces()


def _values(path: Path, start: int, dtype: str, shape: Shape) -> Array:
    return mapped(path, start, carrier(dtype), shape)

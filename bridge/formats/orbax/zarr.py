"""Zarr 2 and 3 arrays as Orbax writes them: a regular grid of raw or zstd chunks, perhaps packed into shards.

TensorStore would unpack a whole chunk for every read, and Orbax makes a device's whole shard one chunk. Reading the
chunks here is what keeps memory bounded whatever their size.
"""

import json
import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.box import Box, Shape, c_strides
from bridge.core.errors import Damaged, parsing
from bridge.core.tensor import ChunkedTensor, LazyTensor, NumpyTensor, filled
from bridge.core.values import Refused
from bridge.formats.checkpoint import read_json
from bridge.formats.manifest import Manifest
from bridge.formats.orbax.stores import Store
from bridge.storage.byte_sources import ByteSource, Checked, Window
from bridge.storage.decompress import unzstd
from bridge.storage.strided import StridedTensor

_CODES = {name: np.dtype(name).str if dtypes.is_builtin(name) else name for name in dtypes.IN_JAX}
_NAMES = {spelling: name for name, code in _CODES.items() for spelling in (name, code)}
_ABSENT = 2**64 - 1
_CASTAGNOLI = 0x82F63B78
FILES = re.compile(r"\.zarray|zarr\.json|c|(c[./])?\d+([./]\d+)*")  # in an array's folder


class AbsentChunk(NumpyTensor):
    """Zeros, for a chunk that is not stored. Early Orbax releases left out those that held only zeros."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(filled(shape, dtype).array)


class _Grid(NamedTuple):
    shape: Shape
    dtype: str
    chunk: Shape
    codecs: list[str]
    shard: Shape | None = None  # chunks that share a stored value, which ends in their index
    prefix: str = ""
    separator: str = "."


def _version_2(spec: dict[str, Any]) -> _Grid:
    codecs = [codec["id"] for codec in (*(spec["filters"] or ()), spec["compressor"]) if codec]
    codecs += ["Fortran order"] * (spec["order"] != "C")
    grid = _Grid(tuple(spec["shape"]), spec["dtype"], tuple(spec["chunks"]), codecs)
    return grid._replace(separator=spec.get("dimension_separator", "."))


def _version_3(spec: dict[str, Any]) -> _Grid:
    chunk, shard, codecs = tuple(spec["chunk_grid"]["configuration"]["chunk_shape"]), None, spec["codecs"]
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        inner = codecs[0]["configuration"]
        index = [codec["name"] for codec in inner["index_codecs"]], inner.get("index_location", "end")
        if index == (["bytes", "crc32c"], "end"):
            chunk, shard, codecs = tuple(inner["chunk_shape"]), chunk, inner["codecs"]
    names = [c["name"] for c in codecs if c["name"] != "bytes" or c.get("configuration", {}).get("endian") == "big"]
    separator = spec["chunk_key_encoding"].get("configuration", {}).get("separator", "/")
    return _Grid(tuple(spec["shape"]), spec["data_type"], chunk, names, shard, "c", separator)


@cache
def _crc32c_table() -> list[int]:
    table = []
    for crc in range(256):
        for _ in range(8):
            crc = (crc >> 1) ^ _CASTAGNOLI if crc & 1 else crc >> 1
        table.append(crc)
    return table


def _crc32c(data: bytes) -> int:
    """Zarr's checksum, which zlib lacks. It covers only 16 bytes for each chunk."""
    table, crc = _crc32c_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def folder(name: str) -> str:
    """What starts an array's keys in the store, as TensorStore forms it."""
    return name and name.removesuffix("/") + "/"


def chunk_key(name: str, position: Sequence[int], prefix: str = "", separator: str = ".") -> str:
    return folder(name) + (separator.join([*filter(None, [prefix]), *map(str, position)]) or "0")


def array_metadata(tensor: LazyTensor, chunk: Shape) -> bytes:
    """A `.zarray` with no compression, so that a chunk's file is its bytes."""
    spec = {
        "zarr_format": 2,
        "shape": tensor.shape,
        "chunks": chunk,
        "dtype": _CODES[dtypes.name_of(tensor.dtype)],
        "order": "C",
    }
    return json.dumps(spec | {"compressor": None, "filters": None, "fill_value": None}).encode()


def read(store: Store, name: str, where: object, manifest: Manifest, sparse: bool) -> LazyTensor | Refused:
    """With `sparse`, as in old checkpoints, a chunk of zeros may be absent."""
    with parsing(f"{name} in {where}"):
        if metadata := store(f"{folder(name)}.zarray"):
            grid = _version_2(read_json(metadata))
        elif metadata := store(f"{folder(name)}zarr.json"):
            grid = _version_3(read_json(metadata))
        else:
            raise Damaged(where, f"the array {name} is missing")
        if grid.dtype not in _NAMES or grid.codecs not in ([], ["zstd"]):
            return Refused(f"is stored as {' and '.join([str(grid.dtype), *grid.codecs])}, which is not supported")
        whole = LazyTensor(grid.shape, dtypes.by_name(_NAMES[grid.dtype]))
        chunk_bytes = LazyTensor(grid.chunk, whole.dtype).nbytes
        if math.prod(-(-size // step) for size, step in zip(grid.shape, grid.chunk, strict=True)) > limits.ENTRIES:
            raise Damaged(where, f"{name} claims more than {limits.ENTRIES:,} chunks")
        if grid.shard and any(size % step for size, step in zip(grid.shard, grid.chunk, strict=True)):
            raise Damaged(where, f"the chunks of {name} do not divide its shards")

        values: dict[Shape, ByteSource | None] = {}
        for box in whole.box.tiles(cell := grid.chunk if grid.shard is None else grid.shard):
            position = tuple(low // step for low, step in zip(box.start, cell, strict=True))
            value = values[position] = store(chunk_key(name, position, grid.prefix, grid.separator))
            if value is None and not sparse:
                raise Damaged(where, f"the chunk {position} of {name} is missing")
            if value and grid.shard is None and not grid.codecs and value.size != chunk_bytes:
                raise Damaged(value.name, f"it has {value.size:,} bytes, and should have {chunk_bytes:,}")
        boxes = list(whole.box.tiles(grid.chunk))
        counts = tuple(size // step for size, step in zip(cell, grid.chunk, strict=True))

    @cache
    def index(shard: ByteSource) -> np.ndarray:
        size = 16 * math.prod(counts)
        data = shard.take(shard.size - size - 4, size + 4)
        if _crc32c(data[:size]) != int.from_bytes(data[size:], "little"):
            raise Damaged(shard.name, "the index of its chunks does not match its checksum")
        return np.frombuffer(data[:size], "<u8").reshape(*counts, 2)

    def stored(box: Box) -> ByteSource | None:
        value = values[tuple(low // step for low, step in zip(box.start, cell, strict=True))]
        if value is None or grid.shard is None:
            return value
        inner = tuple(low % step // size for low, step, size in zip(box.start, cell, grid.chunk, strict=True))
        offset, length = index(value)[inner].tolist()
        return None if offset == length == _ABSENT else Window(value, offset, length)

    def piece(row: int) -> LazyTensor:
        box = boxes[row]
        if (extent := stored(box)) is None:
            if not sparse:
                raise Damaged(where, f"a chunk of {name} is missing")
            return AbsentChunk(box.shape, whole.dtype)
        if grid.codecs:
            extent = unzstd(extent, chunk_bytes, whole)
        if (crc := manifest.checksum(name, row)) is not None:
            extent = Checked(extent, crc, box.size * whole.dtype.itemsize, manifest.mismatch)
        return StridedTensor(extent, box.shape, whole.dtype, c_strides(grid.chunk))

    chunked = ChunkedTensor(grid.shape, whole.dtype, [box.start for box in boxes], [box.shape for box in boxes], piece)
    chunked.sharding, chunked.in_order = chunked.describe("chunk"), bool(grid.codecs)
    return chunked

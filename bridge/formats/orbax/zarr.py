"""Zarr 2 and 3 arrays as Orbax writes them: a regular grid of raw, zstd or gzip chunks, perhaps packed into shards.

TensorStore would unpack a whole chunk for every read, and Orbax makes a device's whole shard one chunk. Reading the
chunks here is what keeps memory bounded whatever their size. Every other encoding goes to other_codecs.py.

Zarr's own "shard" is a stored value that holds several chunks and their index. Here it is called a bundle.
"""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import ArrayLike

from bridge.core import dtypes, limits
from bridge.core.box import Box, Shape, c_strides
from bridge.core.errors import Damaged, if_readable, parsing
from bridge.core.extents import Extent
from bridge.core.tensor import LazyTensor, NumpyTensor, StoredChunks, filled
from bridge.core.values import Refused
from bridge.formats.folder import CheckpointFolder, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.orbax.other_codecs import Decoder, Undecodable
from bridge.storage.byte_sources import ByteSource, Checked, Window, prefetch
from bridge.storage.decompress import gunzip, unzstd
from bridge.storage.strided import StridedTensor

_CODES = {name: np.dtype(name).str if dtypes.is_builtin(name) else name for name in dtypes.IN_JAX}
_NAMES = {spelling: name for name, code in _CODES.items() for spelling in (name, code)}
_READ_AT_OPENING = (".zarray", "zarr.json", "0", "c")  # an array's metadata, and a scalar's only chunk
_SMALL_BYTES = 2048
_ZEROS = ("null", "0", "0.0", "false", "[0, 0]", "[0.0, 0.0]")  # as fill values, in JSON
_KEY_ENCODINGS = {"default": ("c", "/"), "v2": ("", ".")}  # the prefix, and the separator unless one is given
_FIELDS_OF_3 = (
    "zarr_format",
    "node_type",
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "attributes",
    "dimension_names",
)
_ABSENT = 2**64 - 1
FILES = re.compile(r"\.zarray|zarr\.json|c|(c[./])?\d+([./]\d+)*")  # in an array's folder


class AbsentChunk(NumpyTensor):
    """The fill value, for a chunk that is not stored. Early Orbax releases left out those that held only zeros."""

    def __init__(self, shape: Shape, dtype: np.dtype, fill_value: ArrayLike = 0) -> None:
        super().__init__(filled(shape, dtype, fill_value).array)


@dataclass(frozen=True)
class Group:
    """The arrays of one pytree.

    Attributes:
        folder: The pytree's folder.
        get: Finds the value of a key, in a file or in a database.
        manifest: Has the chunks' checksums, if we wrote them.
        is_sparse: Whether a chunk of zeros may be absent, as in old checkpoints.
    """

    folder: CheckpointFolder
    get: Callable[[str], ByteSource | None]
    manifest: Manifest
    is_sparse: bool


class _Spec(NamedTuple):
    """What an array's metadata says, in either version. `unbundled` is that metadata, as if it had no bundles."""

    file: str
    unbundled: dict[str, Any]
    shape: Shape
    dtype: str
    chunk: Shape
    codecs: list[str]
    bundle: Shape | None = None
    prefix: str = ""
    separator: str = "."

    @property
    def is_known(self) -> bool:
        """Whether its chunks can be read here."""
        return self.dtype in _NAMES and self.codecs in ([], ["zstd"], ["gzip"])

    @property
    def is_raw(self) -> bool:
        """Whether a chunk's bytes are its elements."""
        return self.is_known and not self.codecs

    def decoder(self) -> Decoder | None:
        """TensorStore's reading of it, where that is needed: for its chunks, or for a fill value other than zero."""
        if self.is_known and json.dumps(self.unbundled.get("fill_value")) in _ZEROS:
            return None
        origin = [0] * len(self.shape)
        return Decoder(self.file, self.unbundled, self.chunk, chunk_key("", origin, self.prefix, self.separator))


def key_prefix(name: str) -> str:
    """What an array's keys begin with, as TensorStore forms it."""
    if not name:
        return ""
    return name.removesuffix("/") + "/"


def chunk_key(name: str, position: Sequence[int], prefix: str = "", separator: str = ".") -> str:
    """The key of the value at this position of an array's grid."""
    parts = list(map(str, position))
    if prefix:
        parts.insert(0, prefix)
    return key_prefix(name) + (separator.join(parts) or "0")


def grid_position(box: Box, cell: Shape) -> Shape:
    """Which cell of a regular grid `box` starts in."""
    return tuple(map(operator.floordiv, box.start, cell))


@lru_cache(maxsize=256)
def array_metadata(shape: Shape, dtype: np.dtype, chunk: Shape) -> bytes:
    """A `.zarray` with no compression, so that a chunk's file is its bytes."""
    spec = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunk,
        "dtype": _CODES[dtypes.name_of(dtype)],
        "order": "C",
        "compressor": None,
        "filters": None,
        "fill_value": None,
    }
    return json.dumps(spec).encode()


def prefetch_metadata(group: Group, names: Iterable[str]) -> None:
    """Fetch at once what opening these arrays in a bucket would fetch one by one."""
    if not group.folder.location.store.is_remote:
        return
    values = []
    for name in names:
        with if_readable():  # opening the array reports that
            values += [group.get(key_prefix(name) + file) for file in _READ_AT_OPENING]
    prefetch(value for value in values if value and value.size <= _SMALL_BYTES)


def read(group: Group, name: str) -> LazyTensor | Refused:
    """Open an array. Every value is looked up, and none is read."""
    with parsing(f"{name} in {group.folder.location}"):
        spec = _read_spec(group, name)
        encoding = " and ".join([spec.dtype, *spec.codecs])
        try:
            decoder = spec.decoder()
        except Undecodable as error:
            return Refused(f"is stored as {encoding:.200}, and {error}")
        if decoder and dtypes.name_of(decoder.dtype) not in _NAMES:
            return Refused(f"is stored as {encoding:.200}, which is not supported")
        chunks = _Chunks(group, name, spec, decoder)
    starts = [box.start for box in chunks.boxes]
    sizes = [box.shape for box in chunks.boxes]
    chunked = StoredChunks(spec.shape, chunks.dtype, starts, sizes, chunks)
    chunked.sharding = chunked.describe("chunk")
    chunked.in_order = not spec.is_raw
    return chunked


def _read_spec(group: Group, name: str) -> _Spec:
    for file, parse in ((".zarray", _version_2), ("zarr.json", _version_3)):
        metadata = group.get(key_prefix(name) + file)
        if metadata:
            return parse(read_json(metadata))
    raise Damaged(group.folder.location, f"the array {name} is missing")


def _version_2(metadata: dict[str, Any]) -> _Spec:
    filters = metadata["filters"] or ()
    codecs = [codec["id"] for codec in (*filters, metadata["compressor"]) if codec]
    if metadata["order"] != "C":
        codecs.append("Fortran order")
    separator = metadata.get("dimension_separator", ".")
    shape = tuple(metadata["shape"])
    chunk = tuple(metadata["chunks"])
    return _Spec(".zarray", metadata, shape, str(metadata["dtype"]), chunk, codecs, separator=separator)


def _version_3(metadata: dict[str, Any]) -> _Spec:
    chunk = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
    bundle = None
    if _is_bundled(metadata["codecs"]):
        inner = metadata["codecs"][0]["configuration"]
        bundle = chunk
        chunk = tuple(inner["chunk_shape"])
        grid = metadata["chunk_grid"] | {"configuration": {"chunk_shape": chunk}}
        metadata = metadata | {"chunk_grid": grid, "codecs": inner["codecs"]}
    names = [codec["name"] for codec in metadata["codecs"] if not _is_native_bytes(codec)]
    names += [field for field, value in metadata.items() if value and field not in _FIELDS_OF_3]

    keys = metadata["chunk_key_encoding"]
    prefix, separator = _KEY_ENCODINGS[keys["name"]]
    separator = keys.get("configuration", {}).get("separator", separator)
    shape = tuple(metadata["shape"])
    return _Spec("zarr.json", metadata, shape, str(metadata["data_type"]), chunk, names, bundle, prefix, separator)


def _is_bundled(codecs: list[dict[str, Any]]) -> bool:
    """Whether the chunks are in bundles that end in a plain index with a checksum."""
    if [codec["name"] for codec in codecs] != ["sharding_indexed"]:
        return False
    inner = codecs[0]["configuration"]
    layout, *checks = inner["index_codecs"]
    is_plain = _is_native_bytes(layout) and [codec["name"] for codec in checks] == ["crc32c"]
    return is_plain and inner.get("index_location", "end") == "end"


def _is_native_bytes(codec: dict[str, Any]) -> bool:
    return codec["name"] == "bytes" and codec.get("configuration", {}).get("endian") != "big"


class _Chunks:
    """Opens the chunks of one array when they are needed."""

    def __init__(self, group: Group, name: str, spec: _Spec, decoder: Decoder | None) -> None:
        self._group = group
        self._name = name
        self._spec = spec
        self._decoder = decoder
        self._where = group.folder.location
        self.is_remote = self._where.store.is_remote
        self.dtype = dtypes.by_name(dtypes.name_of(decoder.dtype) if decoder else _NAMES[spec.dtype])
        whole = LazyTensor(spec.shape, self.dtype).box  # a lazy tensor checks its shape
        self._chunk_bytes = LazyTensor(spec.chunk, self.dtype).nbytes
        self._check_grid()
        self._cell = spec.chunk if spec.bundle is None else spec.bundle  # what one stored value covers
        positions = (grid_position(box, self._cell) for box in whole.tiles(self._cell))
        self._values = {position: self._find(position) for position in positions}
        self._indexes: dict[ByteSource, np.ndarray] = {}
        self.boxes = list(whole.tiles(spec.chunk))

    def open(self, row: int) -> LazyTensor:
        """The chunk in this row of `boxes`."""
        box = self.boxes[row]
        manifest = self._group.manifest
        data = self._stored(box)
        if data is None:
            if not self._group.is_sparse:
                raise Damaged(self._where, f"a chunk of {self._name} is missing")
            return AbsentChunk(box.shape, self.dtype, self._decoder.fill_value if self._decoder else 0)
        data = self._decoded(data)
        crc = manifest.checksum(self._name, row)
        if crc is not None:
            data = Checked(data, crc, box.size * self.dtype.itemsize, manifest.mismatch)
        return StridedTensor(data, box.shape, self.dtype, c_strides(self._spec.chunk))

    def extents(self, row: int, box: Box) -> Iterable[Extent]:
        """What reading `box` of the chunk in this row would read. A bundle of several has its index read now."""
        value = self._values[grid_position(self.boxes[row], self._cell)]
        if value is not None and self._spec.bundle == self._spec.chunk and not self._spec.is_raw:
            return value.all_extents()
        if value is not None and self._spec.bundle == self._spec.chunk:
            data = Window(value, 0, self._chunk_bytes)
            chunk = StridedTensor(data, self.boxes[row].shape, self.dtype, c_strides(self._spec.chunk))
            return [*chunk.extents(box), *value.extents([data.size], value.size - data.size)]
        return self.open(row).extents(box)

    def _decoded(self, data: ByteSource) -> ByteSource:
        """A chunk's elements, from its bytes as they are stored."""
        spec = self._spec
        workspaces = self._group.folder.workspaces
        if spec.is_raw:
            return data
        if self._decoder and not spec.is_known:
            return self._decoder.decoded(data, workspaces, owner=self)
        unpack = unzstd if spec.codecs == ["zstd"] else gunzip
        return unpack(data, self._chunk_bytes, workspaces, owner=self)

    def _check_grid(self) -> None:
        spec = self._spec
        counts = [-(-size // step) for size, step in zip(spec.shape, spec.chunk, strict=True)]
        if math.prod(counts) > limits.ENTRIES:
            raise Damaged(self._where, f"{self._name} claims more than {limits.ENTRIES:,} chunks")
        if spec.bundle and any(size % step for size, step in zip(spec.bundle, spec.chunk, strict=True)):
            raise Damaged(self._where, f"the chunks of {self._name} do not divide its shards")

    def _find(self, position: Shape) -> ByteSource | None:
        spec = self._spec
        value = self._group.get(chunk_key(self._name, position, spec.prefix, spec.separator))
        if value is None:
            if not self._group.is_sparse:
                raise Damaged(self._where, f"the chunk {position} of {self._name} is missing")
            return None
        is_raw_chunk = spec.bundle is None and spec.is_raw
        if is_raw_chunk and value.size != self._chunk_bytes:
            raise Damaged(value.name, f"it has {value.size:,} bytes, and should have {self._chunk_bytes:,}")
        return value

    def _stored(self, box: Box) -> ByteSource | None:
        """A chunk's bytes as they are stored, or None if it is absent."""
        value = self._values[grid_position(box, self._cell)]
        if value is None or self._spec.bundle is None:
            return value
        axes = zip(box.start, self._cell, self._spec.chunk, strict=True)
        within = tuple(low % bundle // chunk for low, bundle, chunk in axes)
        offset, length = self._index(value)[within].tolist()
        if offset == length == _ABSENT:
            return None
        return Window(value, offset, length)

    def _index(self, bundle: ByteSource) -> np.ndarray:
        """The offset and the length of each chunk in a bundle."""
        if bundle not in self._indexes:
            counts = [size // step for size, step in zip(self._cell, self._spec.chunk, strict=True)]
            size = 16 * math.prod(counts)
            data = bundle.take(bundle.size - size - 4, size + 4)
            if google_crc32c.value(data[:size]) != int.from_bytes(data[size:], "little"):
                raise Damaged(bundle.name, "the index of its chunks does not match its checksum")
            self._indexes[bundle] = np.frombuffer(data[:size], "<u8").reshape(*counts, 2)
        return self._indexes[bundle]

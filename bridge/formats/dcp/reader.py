"""Opens a DCP folder. An item's own header is read only when its data is."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.box import Box, Shape
from bridge.core.errors import BridgeError, Damaged, if_readable, parsing
from bridge.core.extents import Extent
from bridge.core.gc_pause import paused_collector
from bridge.core.prefetch import prefetch_extents
from bridge.core.remedies import excluding
from bridge.core.tensor import ChunkedTensor, LazyTensor, StoredChunks
from bridge.core.tree import Index, nest
from bridge.core.values import Faulty, Refused, entry_or_fault, refusal_in
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.dcp import METADATA, NAME, VALUES, metadata
from bridge.formats.dcp.embedded import EmbeddedFiles
from bridge.formats.dcp.metadata import Item, Items
from bridge.formats.folder import CheckpointFolder
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.pickles import inert
from bridge.formats.rank_copies import agreed
from bridge.formats.recorded_tree import restore
from bridge.formats.torch_file import archive
from bridge.formats.torch_file.twins import Twins
from bridge.storage.byte_sources import ByteSource, CachedEnds, Memory, Window
from bridge.storage.decompress import unzstd
from bridge.storage.store import Location
from bridge.storage.strided import StridedTensor, stored_checksum

_SMALL_BYTES = 4096
_SUBCLASS = b"_rebuild_from_type"  # what the pickle of a tensor subclass calls first
_ZSTD = "stream.zstd/1"
_EMPTY_ZSTD = bytes.fromhex("28b52ffd2000010000")  # a frame with no content


@paused_collector()
def read(location: Location) -> Checkpoint:
    """The checkpoint in this folder, nested again as it was before DCP flattened it."""
    folder = CheckpointFolder(location)
    manifest = folder.manifest()
    saved = metadata.read(folder)
    if manifest.tree:
        folder.claim(VALUES)  # ours has it even if it is empty

    where = location / saved.files[0]
    with parsing(where):
        if location.store.is_remote:
            prefetch_extents(_read_at_opening(folder, saved, has_samples=not manifest.tree))
        reader = _EntryReader(folder, manifest, saved.ends)
        leaves = {}
        for key, entries in saved.entries.items():
            steps = saved.paths.get(key, (key,))
            path = tuple(Index(step) if isinstance(step, int) else step for step in steps)
            leaves[path] = entry_or_fault(reader.entry, key, entries, saved.items.get(key, {}))
        if len(leaves) != len(saved.entries):
            raise Damaged(where, "two keys have one path")
        tree = nest(leaves)
    stored = stored_tensors(tree)
    tree = restore(manifest, tree, stored)
    return Checkpoint(location, NAME, tree, stored, manifest, folder.used, workspaces=folder.workspaces)


def _read_at_opening(folder: CheckpointFolder, saved: metadata.Metadata, has_samples: bool) -> Iterator[Extent]:
    """The plain values, and the two ends of a chunk of each shape and length."""
    sampled = set()
    for key, items in saved.items.items():
        with if_readable(), parsing(folder.location):  # opening the entry reports that
            for file, offset, length, _ in items.get(None, ()):
                yield from Window(folder[file], offset, length).all_extents()
            if None in items or not has_samples:
                continue
            for start, shape in metadata.distinct(metadata.chunks_of(saved.entries[key]))[:1]:
                file, offset, length, _ = items[start][0]
                if (shape, length) not in sampled:
                    sampled.add((shape, length))
                    yield from _ends(Window(folder[file], offset, length))


def _ends(item: ByteSource) -> Iterator[Extent]:
    """What opening an item reads of it."""
    length = min(CachedEnds.END_BYTES, item.size)
    return item.extents([0, item.size - length], length)


class _Grid(NamedTuple):
    """How a tensor is cut into chunks. Thousands of tensors are cut in the same few ways.

    Attributes:
        chunks: Those that hold data.
        starts: Their starts, as a table.
        shapes: Their shapes, likewise.
        fault: What they do wrong, if they do not hold each element exactly once.
        sharding: The cut, in words.
    """

    chunks: metadata.Chunks
    starts: np.ndarray
    shapes: np.ndarray
    fault: str | None
    sharding: str

    @classmethod
    def of(cls, shape: Shape, listed: metadata.Chunks) -> "_Grid":
        """The grid of a tensor for which the ranks list these chunks."""
        chunks = metadata.distinct(listed)
        starts = [start for start, _ in chunks]
        shapes = [size for _, size in chunks]
        table = ChunkedTensor(shape, np.dtype(np.uint8), starts, shapes, [].__getitem__)  # no chunk is opened
        return cls(chunks, table.starts, table.stops - table.starts, table.fault(), table.describe("chunk"))


class _EntryReader:
    """Opens the entries of one folder, and shares the work that they have in common."""

    def __init__(self, folder: CheckpointFolder, manifest: Manifest, ends: Mapping[str, int]) -> None:
        self._folder = folder
        self._manifest = manifest
        self._embedded = EmbeddedFiles(folder)
        self._twins = Twins(folder.workspaces)
        self._grid_of = cache(_Grid.of)
        self._constants: dict[bytes, Any] = {}
        self._seen: set[tuple] = set()  # the shapes, dtypes and lengths of chunks that gave no cause to refuse
        self._reordered: set[tuple] = set()  # those of them that were not stored in C order
        whole_files = [entry_or_fault(_item_bytes, folder, (file, 0, end, None)) for file, end in ends.items()]
        self._lacks_data = any(isinstance(file, Faulty) for file in whole_files)

    def entry(self, key: str, entries: Sequence[inert.Record], items: Items) -> Any:
        """The tensor or the value under `key`, given each rank's description of it."""
        with parsing(f"{key} in {self._folder.location}"):
            if self._lacks_data:  # raise now if it is this entry's
                for file, offset, length, _ in itertools.chain(*items.values()):
                    Window(self._folder[file], offset, length)
            if metadata.is_tensor(entries[0]):
                return self._tensor(key, entries, items)
            owner = object()
            copies = [self._value(_item_bytes(self._folder, item, owner)) for item in items[None]]
            return agreed(key, copies)

    def _value(self, item: ByteSource) -> Any:
        """A flattened optimizer repeats a dozen hyperparameters for every parameter, so those are parsed once."""
        if item.size >= _SMALL_BYTES:
            return archive.read_value(item, self._folder.workspaces)
        data = item.take()
        if data in self._constants:
            return self._constants[data]
        value = archive.read_value(Memory(item.name, data), self._folder.workspaces)
        if _is_constant(value):  # sharing anything else would tie the entries
            self._constants[data] = value
        return value

    def _tensor(self, key: str, entries: Sequence[inert.Record], items: Items) -> LazyTensor | Refused:
        specs = {(metadata.dtype_name(entry), tuple(entry.fields["size"])) for entry in entries}
        if len(specs) > 1:
            return Refused("has different shapes or dtypes on different ranks")
        dtype_name, shape = specs.pop()
        dtype = dtypes.from_torch(dtype_name)
        if dtype is None:
            return Refused(f"has the dtype {dtype_name}, which JAX lacks")

        grid = self._grid_of(shape, metadata.chunks_of(entries))
        if grid.fault:
            raise Damaged(self._folder.location, f"the chunks of {key} {grid.fault}")
        copies = [items.get(start, ()) for start, _ in grid.chunks]
        if not all(copies):
            raise Damaged(self._folder.location, f"the chunks of {key} are not all stored")

        first_shape = grid.chunks[0][1] if copies else shape
        is_embedded = bool(copies) and self._is_embedded(copies[0][0], first_shape, dtype)
        embedded = self._embedded if is_embedded else None
        chunks = _Chunks(self._folder, self._manifest, key, dtype, copies, self._twins, embedded, grid.chunks)
        refused = None
        if is_embedded:
            refused = refusal_in([chunks.copies_of(row) for row in range(len(copies))])
        elif copies:
            refused = self._refusal(copies[0][0], first_shape, dtype)
            chunks.in_c_order = (first_shape, dtype, copies[0][0][2]) not in self._reordered
        chunked = StoredChunks(shape, dtype, grid.starts, grid.shapes, chunks)
        chunked.sharding = grid.sharding
        return refused or chunked

    def _is_embedded(self, item: Item, shape: Shape, dtype: np.dtype) -> bool:
        """Whether a chunk is in safetensors' form. A torch.save item is always longer than its data."""
        file, offset, length, transforms = item
        is_bare = length == math.prod(shape) * dtype.itemsize
        return is_bare and not transforms and self._embedded.begins_at(file, offset)

    def _refusal(self, item: Item, shape: Shape, dtype: np.dtype) -> Refused | None:
        """Why a chunk cannot be read, if that shows without reading its data."""
        _, _, length, transforms = item
        for transform in transforms or ():
            if transform != _ZSTD:
                return Refused(f"is encoded with {transform!r}, and only zstd can be read")
        if transforms and length == math.prod(shape) * dtype.itemsize and self._is_empty_stream(item):
            return Refused(
                "was saved with both serialization_format=SAFETENSORS and zstd, for which torch records no true "
                "offsets. Save it without one of them"
            )
        if transforms or self._manifest.tree or (shape, dtype, length) in self._seen:
            return None
        data = _item_bytes(self._folder, item)
        chunk = entry_or_fault(archive.read_value, data, self._folder.workspaces)
        if isinstance(chunk, Faulty):  # damage is for `verify` and the conversion to report
            self._seen.add((shape, dtype, length))
            return None
        if isinstance(chunk, StridedTensor) and not chunk.packed_bytes():
            self._reordered.add((shape, dtype, length))
        if isinstance(chunk, LazyTensor) and _SUBCLASS not in data.head(256):
            self._seen.add((shape, dtype, length))
        return chunk if isinstance(chunk, Refused) else None

    def _is_empty_stream(self, item: Item) -> bool:
        file, offset, _, _ = item
        return self._folder[file].take(offset, len(_EMPTY_ZSTD)) == _EMPTY_ZSTD


@dataclass(eq=False)
class _Chunks:
    """Opens the chunks of one tensor when they are needed, and checks them against the metadata."""

    folder: CheckpointFolder
    manifest: Manifest
    key: str
    dtype: np.dtype
    copies: list[tuple[Item, ...]]  # of each chunk
    twins: Twins
    embedded: EmbeddedFiles | None  # where they are, if they are in safetensors' form
    chunks: metadata.Chunks
    in_c_order: bool = True  # a guess, which only decides what is fetched ahead

    @property
    def is_remote(self) -> bool:
        """Whether the folder is."""
        return self.folder.location.store.is_remote

    def extents(self, row: int, box: Box) -> Iterator[Extent]:
        """What opening the chunk in this row, and reading `box` of it, would read."""
        if self.embedded:
            yield from self.open(row).extents(box)
            return
        chunk = LazyTensor(self._shape(row), self.dtype)
        for file, offset, length, transforms in self.copies[row]:
            item = Window(self.folder[file], offset, length)
            if transforms or box == chunk.box or length < chunk.nbytes or not self.in_c_order:
                yield from item.all_extents()
            else:
                offsets, run_bytes = StridedTensor(item, chunk.shape, self.dtype).long_runs(box)
                yield from item.extents(offsets, run_bytes + length - chunk.nbytes)  # wherever the header ends
                yield from _ends(item)

    def open(self, row: int) -> LazyTensor:
        """The chunk in this row."""
        chunks = self.copies_of(row)
        for chunk in chunks:
            self._check(chunk, row)
        return agreed(self.key, chunks)

    def copies_of(self, row: int) -> list[Any]:
        """What each rank that saved the chunk in this row has for it."""
        if self.embedded:
            start, _ = self.chunks[row]
            return [self.embedded.chunk(file, offset, self.key, start) for file, offset, _, _ in self.copies[row]]
        items = [_item_bytes(self.folder, item, owner=self) for item in self.copies[row]]
        if self.is_remote:  # whose reads are planned as `archive` makes them
            return [archive.read_value(item, self.folder.workspaces) for item in items]
        return [self.twins.read_value(item, (self._shape(row), self.dtype)) for item in items]

    def _shape(self, row: int) -> Shape:
        _, shape = self.chunks[row]
        return shape

    def _check(self, chunk: Any, row: int) -> None:
        key = self.key
        if isinstance(chunk, Refused):
            raise BridgeError(f"{key}: it {chunk.reason}. Leave it out with {excluding(key)}.")
        if not isinstance(chunk, LazyTensor) or chunk.shape != self._shape(row) or chunk.dtype != self.dtype:
            raise Damaged(self.folder.location, f"a chunk of {key} is {chunk!r}, which is not what {METADATA} says")
        recorded = self.manifest.checksum(key, row)
        if recorded is not None and recorded != stored_checksum(chunk):
            raise self.manifest.mismatch(f"a chunk of {key} has another checksum")


def _item_bytes(folder: CheckpointFolder, item: Item, owner: Hashable = None) -> ByteSource:
    """An item's torch.save archive. Compressed items with one `owner` share a workspace."""
    file, offset, length, transforms = item
    data: ByteSource = Window(folder[file], offset, length)
    for transform in reversed(transforms or ()):
        if transform != _ZSTD:
            raise BridgeError(f"{data.name} is encoded with {transform!r}. Only zstd can be read.")
        data = unzstd(data, None, folder.workspaces, owner)
    return data


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | bytes | None)

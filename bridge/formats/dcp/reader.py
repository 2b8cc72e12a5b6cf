"""Opens a DCP folder. An item's own header is read only when its data is."""

import itertools
import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.box import Shape
from bridge.core.errors import BridgeError, Damaged, Unfinished, parsing
from bridge.core.gc_pause import paused_collector
from bridge.core.remedies import excluding
from bridge.core.tensor import ChunkedTensor, LazyTensor
from bridge.core.tree import Index, nest
from bridge.core.values import Faulty, Refused, entry_or_fault
from bridge.formats.checkpoint import Checkpoint, Folder
from bridge.formats.dcp import CLASSES, METADATA, STORAGE_INFO, VALUES
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.pickles import inert
from bridge.formats.rank_copies import agreed
from bridge.formats.recorded_tree import restore
from bridge.formats.torch_file import archive
from bridge.storage.byte_sources import ByteSource, Memory, Window
from bridge.storage.decompress import unzstd


class _Row:
    """Stands in for the classes that a large checkpoint has millions of. The unpickler keeps every state dict until
    it ends, so each is emptied once read."""

    __slots__: tuple[str, ...] = ()

    def __setstate__(self, state: dict) -> None:
        for name in self.__slots__:
            setattr(self, name, state.get(name))
        state.clear()


def _row(*names: str) -> type:
    return type("Row", (_Row,), {"__slots__": names, "values": property(attrgetter(*names))})


_ITEM_FIELDS = ("relative_path", "offset", "length", "transform_descriptors")
_CLASSES = {
    "torch.Size": tuple,
    f"{CLASSES}.ChunkStorageMetadata": _row("offsets", "sizes"),
    f"{CLASSES}.MetadataIndex": _row("fqn", "offset"),
    STORAGE_INFO: _row(*_ITEM_FIELDS),
}
_SMALL_BYTES = 4096
_SUBCLASS = b"_rebuild_from_type"  # what the pickle of a tensor subclass calls first
_ZSTD = "stream.zstd/1"
Item = tuple[str, int, int, Any]


def _values(record: Any, names: Sequence[str]) -> Any:
    """The fields of one of DCP's rows, or of the class that a trainer has put in its place."""
    if isinstance(record, _Row):
        return record.values  # type: ignore[attr-defined]
    if record.state is None or isinstance(record.state, list):  # a named tuple, or a frozen dataclass with slots
        given = record.state or record.args
        return (*given, *[None] * len(names))[: len(names)]
    return tuple(record.fields.get(name) for name in names)


def metadata_files(path: Path) -> list[str]:
    """`.metadata`, or else one for each rank, as `use_collectives=False` leaves them."""
    if (path / METADATA).exists():
        return [METADATA]
    return sorted((file.name for file in path.glob(f"__[0-9]*{METADATA}")), key=lambda name: (len(name), name))


def _check_finished(path: Path, names: Sequence[str]) -> None:
    if names == [METADATA]:
        return
    if not names:
        raise Unfinished(path, f"{METADATA} is missing, so the save did not finish")
    ranks = {file.name.split("_")[2] for file in path.glob("__[0-9]*_*.distcp")}
    for rank in sorted(ranks | set(map(str, range(len(names))))):
        if f"__{rank}{METADATA}" not in names:
            raise Unfinished(path, f"__{rank}{METADATA} is missing, so the save did not finish")


@paused_collector()
def read(path: Path) -> Checkpoint:
    folder = Folder(path)
    manifest = folder.manifest()
    names = metadata_files(path)
    _check_finished(path, names)

    entries: dict[str, list[inert.Record]] = {}
    items: dict[str, dict[Any, tuple[Item, ...]]] = {}
    paths: dict[str, tuple] = {}
    ends: dict[str, int] = {}
    for name in names:
        with parsing(path / name):
            metadata = inert.load(folder[name].take(), _CLASSES).fields
            for key, entry in metadata["state_dict_metadata"].items():
                entries.setdefault(key, []).append(entry)
            if isinstance(planner_data := metadata.get("planner_data"), dict):
                paths |= planner_data
            for index, info in metadata["storage_data"].items():
                key, offset = _values(index, ("fqn", "offset"))
                file, start, length, _ = item = _values(info, _ITEM_FIELDS)
                places = items.setdefault(key, {})
                places[offset] = (*places.get(offset, ()), item)
                ends[file] = max(ends.get(file, 0), start + length)
    if manifest.tree:
        folder.claim(VALUES)  # ours has it even if it is empty

    with parsing(path / names[0]):
        reader = _Entries(folder, manifest, ends)
        leaves = {}
        for key, copies in entries.items():
            at = tuple(Index(step) if isinstance(step, int) else step for step in paths.get(key, (key,)))
            leaves[at] = entry_or_fault(reader.entry, key, copies, items.get(key, {}))
        if len(leaves) != len(entries):
            raise Damaged(path / names[0], "two keys have one path")
        tree = nest(leaves)
    stored = stored_tensors(tree)
    return Checkpoint(path, "dcp", restore(manifest, tree, stored), stored, manifest, folder.used)


class _Entries:
    """Opens the entries of one folder, and shares the work that they have in common."""

    def __init__(self, folder: Folder, manifest: Manifest, ends: Mapping[str, int]) -> None:
        self._folder, self._manifest = folder, manifest
        self._short = {
            file for file, end in ends.items() if isinstance(entry_or_fault(self._run, file, 0, end), Faulty)
        }
        self._constants: dict[bytes, Any] = {}
        self._plain: set[tuple] = set()  # the shapes, dtypes and lengths of the chunks that proved to be plain tensors

    def entry(self, key: str, copies: Sequence[inert.Record], items: Mapping[Any, tuple[Item, ...]]) -> Any:
        with parsing(f"{key} in {self._folder.path}"):
            if self._short:
                for file, start, length, _ in itertools.chain(*items.values()):
                    self._run(file, start, length)
            if "chunks" in copies[0].fields:
                return self._tensor(key, copies, items)
            owner = object()
            return agreed(key, [self._value(self._item(item, owner)) for item in items[None]])

    def _run(self, file: str, start: int, length: int) -> ByteSource:
        return Window(self._folder[file], start, length)

    def _item(self, item: Item, owner: object) -> ByteSource:
        file, start, length, transforms = item
        extent = self._run(file, start, length)
        for transform in reversed(transforms or ()):
            if transform != _ZSTD:
                raise BridgeError(f"{extent.name} is encoded with {transform!r}. Only zstd can be read.")
            extent = unzstd(extent, None, owner)
        return extent

    def _value(self, extent: ByteSource) -> Any:
        """A flattened optimizer repeats a dozen hyperparameters for every parameter, so those are parsed once."""
        if extent.size >= _SMALL_BYTES:
            return archive.read(extent)[0]
        if (data := extent.take()) in self._constants:
            return self._constants[data]
        value = archive.read(Memory(extent.name, data))[0]
        if _is_constant(value):  # sharing anything else would tie the entries
            self._constants[data] = value
        return value

    def _tensor(self, key: str, copies: Sequence[inert.Record], items: Mapping[Any, tuple[Item, ...]]) -> Any:
        specs = {(_dtype_name(copy.fields["properties"]), tuple(copy.fields["size"])) for copy in copies}
        if len(specs) > 1:
            return Refused("has different shapes or dtypes on different ranks")
        ((dtype_name, shape),) = specs
        if (dtype := dtypes.from_torch(dtype_name)) is None:
            return Refused(f"has the dtype {dtype_name}, which JAX lacks")
        listed = (_values(chunk, ("offsets", "sizes")) for copy in copies for chunk in copy.fields["chunks"])
        chunks = [(start, size) for start, size in dict.fromkeys(listed) if 0 not in size]
        places = [items.get(start, ()) for start, _ in chunks]
        folder, manifest, owner = self._folder, self._manifest, object()

        def piece(row: int) -> LazyTensor:
            found = [archive.read(self._item(item, owner))[0] for item in places[row]]
            for chunk in found:
                if isinstance(chunk, Refused):
                    raise BridgeError(f"{key}: it {chunk.reason}. Leave it out with {excluding(key)}.")
                if not isinstance(chunk, LazyTensor) or (chunk.shape, chunk.dtype) != (tuple(sizes[row]), dtype):
                    raise Damaged(folder.path, f"a chunk of {key} is {chunk!r}, which is not what {METADATA} says")
                if manifest.checksum(key, row) not in (None, getattr(getattr(chunk, "extent", None), "expected", None)):
                    raise manifest.mismatch(f"a chunk of {key} has another checksum")
            return agreed(key, found)

        chunked = ChunkedTensor(shape, dtype, [start for start, _ in chunks], [size for _, size in chunks], piece)
        sizes = chunked.stops - chunked.starts
        if fault := chunked.fault():
            raise Damaged(folder.path, f"the chunks of {key} {fault}")
        if not all(places):
            raise Damaged(folder.path, f"the chunks of {key} are not all stored")
        if chunks and (refused := self._refusal(places[0][0], chunks[0][1], dtype)):
            return refused
        chunked.sharding = chunked.describe("chunk")
        return chunked

    def _refusal(self, item: Item, shape: Shape, dtype: np.dtype) -> Refused | None:
        """Why a chunk cannot be read, if that shows without reading its data."""
        *_, length, transforms = item
        if unknown := [transform for transform in transforms or () if transform != _ZSTD]:
            return Refused(f"is encoded with {unknown[0]!r}, and only zstd can be read")
        if transforms or self._manifest.tree or (shape, dtype, length) in self._plain:
            return None
        if length == math.prod(shape) * dtype.itemsize:
            return Refused(
                "was saved with serialization_format=SAFETENSORS, which statebridge does not read. Save it with the "
                "default format"
            )
        extent = self._item(item, None)
        chunk = entry_or_fault(lambda: archive.read(extent)[0])
        if isinstance(chunk, LazyTensor) and _SUBCLASS not in extent.take(0, min(extent.size, 256)):
            self._plain.add((shape, dtype, length))
        is_refused = isinstance(chunk, Refused) and not isinstance(chunk, Faulty)  # damage is for `verify` to report
        return chunk if is_refused else None


def _dtype_name(properties: inert.Record) -> str:
    dtype = properties.state[0] if isinstance(properties.state, tuple) else properties.fields["dtype"]
    return dtype.name


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | bytes | None)

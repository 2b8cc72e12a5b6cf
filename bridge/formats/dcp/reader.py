"""Opens a DCP folder. An item's own header is read only when its data is."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from bridge.core import dtypes
from bridge.core.collector import paused_collector
from bridge.core.errors import BridgeError, Damaged, Unfinished, parsing
from bridge.core.extents import Extent, Memory, Window
from bridge.core.tensor import LazyTensor, Mosaic
from bridge.core.tree import Index, nest
from bridge.core.unpacking import unzstd
from bridge.core.values import Refused
from bridge.formats.checkpoint import Checkpoint, Folder
from bridge.formats.dcp import CLASSES, METADATA, STORAGE_INFO
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.pickles import inert
from bridge.formats.replicas import agreed
from bridge.formats.torch_file import archive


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


_CLASSES = {
    "torch.Size": tuple,
    f"{CLASSES}.ChunkStorageMetadata": _row("offsets", "sizes"),
    f"{CLASSES}.MetadataIndex": _row("fqn", "offset"),
    STORAGE_INFO: _row("relative_path", "offset", "length", "transform_descriptors"),
}
Item = tuple[str, int, int, Any]


def metadata_files(path: Path) -> list[str]:
    """`.metadata`, or else one for each rank, as `use_collectives=False` leaves them."""
    if (path / METADATA).exists():
        return [METADATA]
    return sorted((file.name for file in path.glob(f"__[0-9]*{METADATA}")), key=lambda name: (len(name), name))


@paused_collector()
def read(path: Path) -> Checkpoint:
    folder = Folder(path)
    manifest = folder.manifest()
    names = metadata_files(path)
    if names != [METADATA]:
        ranks = {file.name.split("_")[2] for file in path.glob("__[0-9]*_*.distcp")}
        for rank in sorted(ranks | set(map(str, range(max(len(names), 1))))):
            if f"__{rank}{METADATA}" not in names:
                raise Unfinished(path, f"{f'__{rank}' * bool(names)}{METADATA} is missing, so the save did not finish")

    entries: dict[str, list[inert.Record]] = {}
    items: dict[str, dict[Any, tuple[Item, ...]]] = {}
    paths: dict[str, tuple] = {}
    for name in names:
        with parsing(path / name):
            metadata = inert.load(folder[name].take(), _CLASSES).fields
            for key, entry in metadata["state_dict_metadata"].items():
                entries.setdefault(key, []).append(entry)
            paths |= metadata.get("planner_data") or {}
            ends: dict[str, int] = {}
            for index, info in metadata["storage_data"].items():
                key, offset = index.values
                file, start, length, _ = item = info.values
                places = items.setdefault(key, {})
                places[offset] = (*places.get(offset, ()), item)
                ends[file] = max(ends.get(file, 0), start + length)
            for file, end in ends.items():
                Window(folder[file], 0, end)

    with parsing(path / names[0]):
        tree = nest(
            {
                tuple(Index(step) if isinstance(step, int) else step for step in paths.get(key, (key,))): _entry(
                    folder, manifest, key, copies, items.get(key, {})
                )
                for key, copies in entries.items()
            }
        )
        if len({paths.get(key, key) for key in entries}) != len(entries):
            raise Damaged(path / names[0], "two keys have one path")
    stored = stored_tensors(tree)
    return Checkpoint(path, "dcp", manifest.restore(tree, stored), stored, manifest)


@lru_cache(maxsize=256)
def _small_value(data: bytes, name: str) -> Any:
    """A flattened optimizer repeats a dozen hyperparameters for every parameter."""
    return archive.read(Memory(name, data))[0]


def _item(folder: Folder, item: Item, owner: object) -> Extent:
    file, start, length, transforms = item
    extent: Extent = Window(folder[file], start, length)
    for transform in reversed(transforms or ()):
        if transform != "stream.zstd/1":
            raise BridgeError(f"{extent.name} is encoded with {transform!r}. Only zstd can be read.")
        extent = unzstd(extent, None, owner)
    return extent


def _entry(
    folder: Folder, manifest: Manifest, key: str, copies: Sequence[inert.Record], items: dict[Any, tuple[Item, ...]]
) -> Any:
    owner = object()
    if copies[0].name == f"{CLASSES}.BytesStorageMetadata":
        extents = [_item(folder, item, owner) for item in items[None]]
        return agreed(key, [_small_value(e.take(), e.name) if e.size < 4096 else archive.read(e)[0] for e in extents])

    specs = {(copy.fields["properties"].state[0].name, copy.fields["size"]) for copy in copies}
    if len(specs) > 1:
        return Refused("has different shapes or dtypes on different ranks")
    ((dtype_name, shape),) = specs
    if (dtype := dtypes.from_torch(dtype_name)) is None:
        return Refused(f"has the dtype {dtype_name}, which JAX lacks")
    chunks = list(dict.fromkeys(chunk.values for copy in copies for chunk in copy.fields["chunks"]))
    chunks = [(start, size) for start, size in chunks if 0 not in size]
    places = [items.get(start) for start, _ in chunks]

    def piece(row: int) -> LazyTensor:
        found = [archive.read(_item(folder, item, owner))[0] for item in places[row] or ()]
        for chunk in found:
            if not isinstance(chunk, LazyTensor) or (chunk.shape, chunk.dtype) != (tuple(sizes[row]), dtype):
                raise Damaged(folder.path, f"a chunk of {key} is {chunk!r}, which is not what {METADATA} says")
            if manifest.checksum(key, row) not in (None, getattr(getattr(chunk, "extent", None), "expected", None)):
                raise manifest.mismatch(f"a chunk of {key} has another checksum")
        return agreed(key, found)

    mosaic = Mosaic(shape, dtype, [start for start, _ in chunks], [size for _, size in chunks], piece)
    sizes = mosaic.stops - mosaic.starts
    if fault := mosaic.fault() or (None in places and "are not all stored"):
        raise Damaged(folder.path, f"the chunks of {key} {fault}")
    mosaic.sharding = mosaic.describe("chunk")
    return mosaic

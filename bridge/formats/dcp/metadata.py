"""Reads DCP's pickled metadata: what each key is, and where its items are stored."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from bridge.core.box import Shape
from bridge.core.errors import Unfinished, parsing
from bridge.formats.dcp import CLASSES, METADATA, STORAGE_INFO
from bridge.formats.folder import CheckpointFolder
from bridge.formats.pickles import inert
from bridge.storage.byte_sources import prefetch
from bridge.storage.store import Location

Item = tuple[str, int, int, Sequence[str] | None]  # file, offset, length, and the transforms that encode it
Items = dict[Shape | None, tuple[Item, ...]]  # the ranks' copies of each chunk, by its start; None for a plain value
Chunks = tuple[tuple[Shape, Shape], ...]  # the start and the shape of each

_INDEX_FIELDS = ("fqn", "offset")
_CHUNK_FIELDS = ("offsets", "sizes")
_ITEM_FIELDS = ("relative_path", "offset", "length", "transform_descriptors")


class _Chunk:
    """Stands in for a `ChunkStorageMetadata`. A large checkpoint has millions of this and of the next two."""

    __slots__ = _CHUNK_FIELDS

    def __setstate__(self, state: dict) -> None:
        self.offsets = state["offsets"]
        self.sizes = state["sizes"]
        state.clear()  # the unpickler may keep every state until it ends


class _Index:
    """Stands in for a `MetadataIndex`."""

    __slots__ = _INDEX_FIELDS

    def __setstate__(self, state: dict) -> None:
        try:
            self.fqn = sys.intern(state["fqn"])  # each rank sends its own copy
        except TypeError:  # a planner that flattens nothing leaves an int key as it is
            self.fqn = state["fqn"]
        self.offset = state.get("offset")
        state.clear()


class _Storage:
    """Stands in for a `_StorageInfo`."""

    __slots__ = ("item",)

    def __setstate__(self, state: dict) -> None:
        self.item = state["relative_path"], state["offset"], state["length"], state.get("transform_descriptors")
        state.clear()


def _stand_ins() -> inert.StandIns:
    return {
        "torch.Size": cache(tuple),  # so that equal ones are one object
        f"{CLASSES}.ChunkStorageMetadata": _Chunk,
        f"{CLASSES}.MetadataIndex": _Index,
        STORAGE_INFO: _Storage,
    }


@dataclass
class Metadata:
    """The metadata of a folder, or that of all its ranks together.

    Attributes:
        files: The files that it was read from.
        entries: Each key's description, from every file that has one.
        items: Where each key's data is.
        paths: Each key's path in the state before DCP flattened it, if that is recorded.
        ends: How long each data file must be.
    """

    files: list[str]
    entries: dict[str, list[inert.Record]] = field(default_factory=dict)
    items: dict[str, Items] = field(default_factory=lambda: defaultdict(dict))
    paths: dict[str, tuple] = field(default_factory=dict)
    ends: dict[str, int] = field(default_factory=dict)

    def add(self, fields: dict[str, Any]) -> None:
        """Take in the fields of one of torch's `Metadata` objects."""
        for key, entry in fields["state_dict_metadata"].items():
            self.entries.setdefault(key, []).append(entry)
        planner_data = fields.get("planner_data")
        if isinstance(planner_data, dict):
            self.paths |= planner_data
        ends = self.ends
        for index, info in fields["storage_data"].items():
            key, start = (index.fqn, index.offset) if type(index) is _Index else _values(index, _INDEX_FIELDS)
            item = info.item if type(info) is _Storage else _values(info, _ITEM_FIELDS)
            items = self.items[key]
            items[start] = (*items[start], item) if start in items else (item,)
            file, offset, length, _ = item
            if offset + length >= ends.get(file, 0):
                ends[file] = offset + length


def files_in(folder: Location) -> list[str]:
    """`.metadata`, or else one for each rank, as `use_collectives=False` leaves them."""
    if (folder / METADATA).exists():
        return [METADATA]
    return sorted(folder.names(f"__[0-9]*{METADATA}"), key=lambda name: (len(name), name))


def read(folder: CheckpointFolder) -> Metadata:
    """The folder's metadata. Raises `Unfinished` if some of it is missing."""
    metadata = Metadata(files_in(folder.location))
    _check_finished(folder.location, metadata.files)
    prefetch(folder[name] for name in metadata.files)
    for name in metadata.files:
        with parsing(folder.location / name):
            metadata.add(inert.load(folder[name].take_buffer(), _stand_ins()).fields)
    return metadata


def is_tensor(entry: inert.Record) -> bool:
    """Whether an entry describes a tensor in chunks, and not a pickled value."""
    return "chunks" in entry.fields


def dtype_name(entry: inert.Record) -> str:
    """A tensor's dtype, as torch spells it."""
    properties = entry.fields["properties"]
    if isinstance(properties.state, tuple):
        return properties.state[0].name
    return properties.fields["dtype"].name


def chunks_of(entries: Sequence[inert.Record]) -> Chunks:
    """The start and the shape of each chunk that the ranks list for a tensor. Some may be empty, or listed twice."""
    listed = [chunk for entry in entries for chunk in entry.fields["chunks"]]
    return tuple([(one.offsets, one.sizes) if type(one) is _Chunk else _values(one, _CHUNK_FIELDS) for one in listed])


def distinct(chunks: Chunks) -> Chunks:
    """Those that are not empty, once each."""
    return tuple((start, shape) for start, shape in dict.fromkeys(chunks) if 0 not in shape)


def _values(record: inert.Record, names: Sequence[str]) -> Any:
    """The fields of a class that a trainer has put in the place of one of DCP's."""
    if record.state is None or isinstance(record.state, list):  # a named tuple, or a frozen dataclass with slots
        given = tuple(record.state or record.args)[: len(names)]
        return given + (None,) * (len(names) - len(given))
    return tuple(record.fields.get(name) for name in names)


def _check_finished(folder: Location, names: Sequence[str]) -> None:
    if names == [METADATA]:
        return
    if not names:
        raise Unfinished(folder, f"{METADATA} is missing, so the save did not finish")
    ranks = {name.split("_")[2] for name in folder.names("__[0-9]*_*.distcp")}
    ranks.update(str(rank) for rank in range(len(names)))
    for rank in sorted(ranks):
        if f"__{rank}{METADATA}" not in names:
            raise Unfinished(folder, f"__{rank}{METADATA} is missing, so the save did not finish")

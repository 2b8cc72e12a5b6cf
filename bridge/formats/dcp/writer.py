"""Writes a DCP folder whose chunks are blocks, so that a rank of any job reads little more than its shard."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from bridge.core.blocks import Block, block_shape
from bridge.core.box import Box, Shape
from bridge.core.budget import Budget
from bridge.core.dtypes import raw
from bridge.core.roles import Role
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.tree import Index, branch, children, dotted, flatten
from bridge.core.values import Pickled
from bridge.formats.dcp import CLASSES, METADATA, OBJECT_KEY, STORAGE_INFO, VALUES
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names, stored_paths
from bridge.formats.pickles.emit import Pairs, dumps, instance, torch_dtype
from bridge.formats.torch_file.zip_frame import ZipFrame
from bridge.formats.writer import ByteRange, Receipt, Writer, combined_crc
from bridge.storage.regions import write_region
from bridge.storage.store import Location


def items(node: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """What DCP stores under a key of its own, with the path."""
    is_root_container = not path and children(node) is not None
    is_object = len(path) == 1 and OBJECT_KEY.fullmatch(str(path[0]))
    if is_root_container or (_is_entered(node) and not is_object):
        for key, child in children(node) or ():
            yield from items(child, (*path, key))
    else:
        yield path, node


def _is_tensor(node: Any) -> bool:
    return isinstance(node, LazyTensor) and node.role != Role.NUMPY


def _is_entered(node: Any) -> bool:
    """DCP enters mappings, and lists with a tensor or a mapping inside. It pickles all else whole."""
    if isinstance(node, list):
        return any(_is_tensor(child) or _is_entered(child) for child in node)
    return isinstance(node, Mapping)


class _PickledValue(NamedTuple):
    """A value that is one item in the file of values, and the names under which its tensors are written."""

    place: ByteRange
    frame: ZipFrame
    tensor_names: dict[LazyTensor, str]


@dataclass
class _DataFile:
    """The file that one thread appends its chunks to."""

    name: str
    size: int = 0


class DcpWriter(Writer):
    """Writes each block of a tensor as a chunk. All other values share one file, where each is pickled whole."""

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        super().__init__(tree, manifest, budget)
        self._paths: dict[str, tuple] = {}  # of each key, as it is stored
        self._chunked: dict[str, LazyTensor] = {}
        self._values: dict[str, _PickledValue] = {}
        self._values_size = 0
        self._starts_in_values: dict[str, int] = {}  # of the tensors inside pickled values, as in a tuple
        self._data_files: dict[int, _DataFile] = {}  # by thread
        self._lock = threading.Lock()

        nodes = dict(items(tree))
        stored = stored_paths(nodes)
        names: dict[tuple, str] = {}
        for path, node in nodes.items():
            first, *rest = stored[path]
            for below, name in self._add((str(first), *rest), node).items():
                names[(*path, *below)] = name
        self.manifest = manifest.describing(tree, names)
        self.tensors |= self._chunked
        self.shapes = {name: block_shape(tensor, budget) for name, tensor in self.tensors.items()}

    def _add(self, path: tuple, node: Any) -> dict[tuple, str]:
        """Lay out one item. Returns the name of each tensor in it, by its path within the item."""
        key = dotted(path)
        self._paths[key] = path
        if _is_tensor(node):
            self._chunked[key] = node
            if not node.nbytes:  # it has no blocks, and DCP wants one chunk all the same
                self._add_value(key, AbstractTensor(node.shape, node.dtype), {})
            return {(): key}
        names = _inner_names(node, path)
        self._add_value(key, node, {branch(node, below): name for below, name in names.items()})
        return names

    def _add_value(self, key: str, value: Any, names: Mapping[LazyTensor, str]) -> None:
        frame = ZipFrame(value)
        place = ByteRange(VALUES, self._values_size, frame.size)
        self._values_size += frame.size
        tensor_names = {}
        for number, (tensor, start) in enumerate(frame.starts.items()):
            if not tensor.abstract:
                name = names.get(tensor, f"{key} (tensor {number})")
                tensor_names[tensor] = name
                self.tensors[name] = tensor
                self._starts_in_values[name] = place.offset + start
        self._values[key] = _PickledValue(place, frame, tensor_names)

    def prepare(self, output: Location) -> None:
        """Create the folder, and the file of values."""
        output.make_folder()
        (output / VALUES).create()

    def write(self, output: Location, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Append a block as a chunk, or write it into its place in a pickled value."""
        if block.name in self._starts_in_values:
            start = self._starts_in_values[block.name]
            crc = write_region(output / VALUES, start, block, data, self.shared)
            return Receipt(block.name, block.box, crc)

        frame = _chunk_frame(data.shape, data.dtype)
        place = self._reserve(rank, frame.size)
        file = output / place.file
        if place.offset == 0:
            file.create()
        crc = zlib_ng.crc32(raw(data))
        ((tensor, data_offset),) = frame.starts.items()
        *head, (tail_offset, tail) = frame.parts({tensor: crc})
        file.write_at([place.offset], b"".join(part for _, part in head))
        file.write_at([place.offset + data_offset], raw(data))
        file.write_at([place.offset + tail_offset], tail)
        return Receipt(block.name, block.box, crc, place)

    def _reserve(self, rank: int, size: int) -> ByteRange:
        """Room for a chunk. Each thread appends to a file of its own, since writes to one file take turns."""
        thread = threading.get_ident()
        with self._lock:
            if thread not in self._data_files:
                number = len(self._data_files) + 1
                self._data_files[thread] = _DataFile(f"__{rank}_{number}.distcp")
            file = self._data_files[thread]
            place = ByteRange(file.name, file.size, size)
            file.size += size
        return place

    def finish(self, output: Location, receipts: Mapping[str, list[Receipt]]) -> None:
        """Write the pickled values, `.metadata` and bridge.json."""
        for value in self._values.values():
            self._write_frame(output / VALUES, value, receipts)
        metadata = dumps(self._metadata(receipts))
        (output / METADATA).put(metadata)
        checksums = {key: [chunk.crc for chunk in receipts[key]] for key in self._chunked}
        manifest = replace(self.manifest, checksums=checksums, files={METADATA: zlib_ng.crc32(metadata)})
        (output / Manifest.FILE).put(manifest.dumps().encode())

    def _write_frame(self, file: Location, value: _PickledValue, receipts: Mapping[str, list[Receipt]]) -> None:
        crcs = dict.fromkeys(value.frame.starts, 0)
        for tensor, name in value.tensor_names.items():
            crcs[tensor] = combined_crc(receipts[name])
        for offset, data in value.frame.parts(crcs):
            file.write_at([value.place.offset + offset], data, self.shared)

    def _metadata(self, receipts: Mapping[str, list[Receipt]]) -> Pickled:
        entries: dict[str, Pickled] = {}
        storage = Pairs()
        for key in self._paths:
            if key not in self._chunked:
                entries[key] = instance(f"{CLASSES}.BytesStorageMetadata")
                storage.append(_storage_entry(key, self._values[key].place, index=None))
                continue
            tensor = self._chunked[key]
            chunks = receipts[key] or [Receipt(key, tensor.box, 0, self._values[key].place)]
            entries[key] = _tensor_metadata(tensor, [chunk.box for chunk in chunks])
            for number, chunk in enumerate(chunks):
                assert chunk.place is not None
                storage.append(_storage_entry(key, chunk.place, index=number, offset=_size(chunk.box.start)))
        return instance(
            f"{CLASSES}.Metadata",
            state_dict_metadata=entries,
            planner_data={key: _plain_path(path) for key, path in self._paths.items()},
            storage_data=storage,
            storage_meta=None,
            version="1.0.0",
        )


@lru_cache(maxsize=1024)
def _chunk_frame(shape: Shape, dtype: np.dtype) -> ZipFrame:
    return ZipFrame(AbstractTensor(shape, dtype))


def _inner_names(value: Any, path: tuple) -> dict[tuple, str]:
    """The stored name of each tensor inside the value at `path`."""
    leaves = flatten(value)
    names = stored_names((*path, *below) for below in leaves)
    return {below: names[(*path, *below)] for below, leaf in leaves.items() if isinstance(leaf, LazyTensor)}


def _plain_path(path: tuple) -> tuple:
    return tuple(int(step) if isinstance(step, Index) else step for step in path)


def _size(values: Shape) -> Pickled:
    return Pickled("torch.Size", (values,))


def _storage_entry(key: str, place: ByteRange, **chunk: Any) -> tuple[Pickled, Pickled]:
    index = instance(f"{CLASSES}.MetadataIndex", fqn=key, **chunk)
    info = instance(STORAGE_INFO, relative_path=place.file, offset=place.offset, length=place.length)
    return index, info


def _tensor_metadata(tensor: LazyTensor, boxes: Sequence[Box]) -> Pickled:
    strided = Pickled("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Pickled(f"{CLASSES}._MEM_FORMAT_ENCODING", (0,))
    requires_grad = pin_memory = False
    properties = (torch_dtype(tensor.dtype), strided, requires_grad, contiguous, pin_memory)
    chunks = [
        instance(f"{CLASSES}.ChunkStorageMetadata", offsets=_size(box.start), sizes=_size(box.shape)) for box in boxes
    ]
    return instance(
        f"{CLASSES}.TensorStorageMetadata",
        properties=Pickled(f"{CLASSES}.TensorProperties", (), properties, called=False),
        size=_size(tensor.shape),
        chunks=chunks,
    )

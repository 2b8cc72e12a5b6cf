"""Writes an Orbax checkpoint that stock Orbax restores on any machine, with or without a target."""

import base64
import json
import math
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from bridge.core import dtypes
from bridge.core.blocks import Block
from bridge.core.box import Box, Shape, ceil_div
from bridge.core.copy import copy_into
from bridge.core.dtypes import raw
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.text import listed
from bridge.core.tree import Index, dotted, flatten, is_empty, nest
from bridge.formats.base import WriteRequest
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_paths
from bridge.formats.orbax import (
    ALL_LEAVES,
    ARRAYS,
    COMMITTED,
    CUSTOM,
    DICT_KEY,
    SEQUENCE_KEY,
    SHARDINGS,
    TREE,
    V1_MARK,
    aggregate,
    marks,
    ocdbt,
    plain_leaves,
    zarr,
)
from bridge.formats.orbax.chunk_grid import chunk_grid
from bridge.formats.writer import (
    Content,
    DataFiles,
    Edition,
    Encoded,
    Footprint,
    Place,
    Receipt,
    Receipts,
    Room,
    Switch,
    Writer,
)

FILE_NAME = re.compile(r"[A-Za-z0-9][\w.~-]{0,199}(?<!\.__lock)", re.ASCII)
_FILES_PER_EDITION = 1 << 32
_TAKEN_IN_A_TREE = (Manifest.FILE, COMMITTED, ARRAYS, ocdbt.MANIFEST, aggregate.FILE, V1_MARK)
_LARGE_BYTES = 256 << 20  # from this size on, a file for each chunk would be too many
_MANY_ARRAYS = 4096  # and from this many, making and flushing their folders would take most of the time
_CRC_BYTES = 4
_NEEDS_X64 = ("int64", "uint64", "float64", "complex128")  # by default, JAX would cut these to 32 bits without a word
_CHUNKS = "chunks"  # in a manifest's notes: the chunk shape of each array whose blocks hold several
# For a target that asks for a jax.Array and gives no sharding. It is what Orbax saves for an array on a mesh of the
# first device alone, which is the only mesh that a machine has whatever its kind and its number of devices.
_ON_FIRST_DEVICE = json.dumps(
    {
        "sharding_type": "NamedSharding",
        "shape": [1],
        "axis_names": ["device"],
        "partition_spec": [],
        "device_mesh": {"mesh": [{"id": 0}]},
    }
)
# Among NumPy leaves, which every host gets, a random key is still a jax.Array. No mesh of a fixed size gives it to
# every host, so this one leaves its size to NumPy's `reshape`, which Orbax applies to the machine's devices.
_ON_ALL_DEVICES = json.dumps(
    {"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []}
)


class TreeWriter(Writer):
    """Writes one pytree. With `is_item`, the step around it has the step metadata."""

    def __init__(self, request: WriteRequest, is_item: bool = False) -> None:
        tree = request.tree
        leaves = _storable_leaves(tree, ALL_LEAVES in request.manifest.notes)
        stored = stored_paths(leaves)
        names = {path: dotted(stored[path]) for path, leaf in leaves.items() if not is_empty(leaf)}
        super().__init__(tree, request.manifest.describing(tree, names), request.budget)
        self.warnings = _empty_tensor_warnings(tree)
        self._is_item = is_item
        self._numpy_leaves = request.orbax.numpy_leaves

        renamed = {stored[path]: leaf for path, leaf in leaves.items()}
        if not renamed:  # Orbax cannot restore a tree with no leaves at all
            renamed = {("value",): None}
        self._leaves = flatten(nest(renamed))  # nesting fills the gaps that text leaves in a list
        for path, leaf in self._leaves.items():
            array = _array(leaf)
            if array is not None:
                self.tensors[dotted(path)] = array

        nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        shards = {names[path]: shard for path, shard in request.shards.items() if path in names}
        self._chunks: dict[str, Shape] = {}
        for name, tensor in self.tensors.items():
            grid = chunk_grid(tensor, shards.get(name, tensor.shape), self.budget, nbytes)
            self._chunks[name] = grid.chunk
            self.shapes[name] = grid.block
        # The blocks alone do not tell these, and an attempt that resumes must have the same.
        grouped = {name: chunk for name, chunk in self._chunks.items() if chunk != self.shapes[name]}
        if grouped:
            self.manifest = replace(self.manifest, notes={**self.manifest.notes, _CHUNKS: grouped})

        # In plain files a block is one chunk, and a key becomes a folder's name, which not every key can.
        is_small = nbytes < _LARGE_BYTES and len(self.tensors) < _MANY_ARRAYS
        fits_files = is_small and not grouped and _are_folder_names(self.tensors)
        self._in_files = fits_files and not self.budget.for_upload
        if self.budget.for_upload:
            self.footprint = Footprint(switch=Switch(ocdbt.MANIFEST, self._documents))

    def place(self, block: Block, edition: Edition) -> Place | Room:
        """A block has a file of its own, or lies anywhere in the database's."""
        chunk = self._chunks[block.name]
        count = math.prod(map(ceil_div, block.box.shape, chunk))
        size = count * math.prod(chunk) * block.tensor.dtype.itemsize
        if self._in_files:
            return Place(self._chunk_key(block.name, block.box), 0, size)
        return Room(_data_files(edition), size)

    def encode(self, block: Block, data: np.ndarray) -> Encoded:
        """A block's chunks, back to back. Its checksum is theirs, side by side in one number."""
        chunks = _cut_up(data, self._chunks[block.name])
        crcs = [zlib_ng.crc32(raw(chunk)).to_bytes(_CRC_BYTES) for chunk in chunks]
        return Encoded([raw(chunks)], int.from_bytes(b"".join(crcs)))

    def finish(self, receipts: Receipts, edition: Edition) -> Iterator[Content]:
        """The arrays' metadata, Orbax's, bridge.json, and the marks of a committed checkpoint."""
        chunks = {name: _of_each_chunk(receipts[name], self._chunks[name]) for name in self.tensors}
        checksums = {name: [receipt.crc for receipt in chunks[name]] for name in self.tensors}
        files = {name: zlib_ng.crc32(data) for name, data in self._documents.items()}
        manifest = replace(self.manifest, checksums=checksums, files=files)
        for name, data in (self._array_files(chunks, edition) | self._documents).items():
            yield Content(name, data)
        yield Content(Manifest.FILE, manifest.dumps().encode())
        if not self._is_item:
            yield marks.step_metadata(marks.STANDARD_HANDLER, self.manifest)
        yield marks.COMMIT

    def _chunk_key(self, name: str, box: Box) -> str:
        return zarr.chunk_key(name, zarr.grid_position(box, self._chunks[name]))

    def _array_files(self, receipts: Receipts, edition: Edition) -> dict[str, bytes]:
        """Each array's `.zarray` or, in a database, the index that has those and the places of the chunks."""
        specs = {}
        for name, tensor in self.tensors.items():
            specs[f"{zarr.key_prefix(name)}.zarray"] = zarr.array_metadata(
                tensor.shape, tensor.dtype, self._chunks[name]
            )
        if self._in_files:
            return specs
        chunks = {}
        for name in self.tensors:
            for box, _, place in receipts[name]:
                chunks[self._chunk_key(name, box)] = place.file, place.offset, place.size
        return ocdbt.index_files({**specs, **chunks}, _data_files(edition).name(0))

    @cached_property
    def _documents(self) -> dict[str, bytes]:
        """The files that describe the tree, and depend on none of its values."""
        documents = {TREE: self._tree_metadata(), SHARDINGS: self._shardings()}
        if any(tensor.role.is_key for tensor in self.tensors.values()):
            documents[f"{ARRAYS}/process_0"] = self._array_metadata()
        strings = {dotted(path): leaf for path, leaf in self._leaves.items() if isinstance(leaf, str)}
        if strings:
            documents[plain_leaves.STRINGS] = strings
        encoded = {name: json.dumps(document, check_circular=False).encode() for name, document in documents.items()}
        return encoded | {aggregate.FILE: self._structure()}

    def _structure(self) -> bytes:
        """The tree with a placeholder for each array, without which releases up to 0.5.20 restore nothing."""
        import msgpack

        leaves = {}
        for path, leaf in self._leaves.items():
            leaves[path] = leaf if is_empty(leaf) else f"PLACEHOLDER://{dotted(path)}"
        return msgpack.packb(nest(leaves))

    def _tree_metadata(self) -> dict[str, Any]:
        leaves = {}
        for path, leaf in self._leaves.items():
            label = str(tuple(map(str, path)))
            value_type = _value_type(leaf, self._numpy_leaves)
            leaves[label] = {
                "key_metadata": [_key_metadata(key) for key in path],
                "value_metadata": {"value_type": value_type, "skip_deserialize": is_empty(leaf)},
            }
        return {
            "tree_metadata": leaves,
            "use_ocdbt": not self._in_files,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": self.manifest.notes.get(CUSTOM),
        }

    def _shardings(self) -> dict[str, Any]:
        shardings = {}
        for name, tensor in self.tensors.items():
            encoded = base64.urlsafe_b64encode(name.encode()).decode()
            is_for_all = self._numpy_leaves and tensor.role.is_key
            shardings[encoded] = _ON_ALL_DEVICES if is_for_all else _ON_FIRST_DEVICE
        return shardings

    def _array_metadata(self) -> dict[str, Any]:
        """The list of arrays, which is where Orbax learns that one is a typed PRNG key."""
        arrays = []
        for name, tensor in self.tensors.items():
            array = {
                "param_name": name,
                "write_shape": self._chunks[name],
                "chunk_shape": self._chunks[name],
                "ext_metadata": {"random_key_impl": tensor.role.key_impl} if tensor.role.is_key else None,
            }
            arrays.append({"array_metadata": array})
        return {"array_metadatas": arrays}


def _cut_up(data: np.ndarray, chunk: Shape) -> np.ndarray:
    """An array with a row of elements for each chunk of `data`, in C order."""
    if data.shape == chunk:
        return data.reshape(1, -1)
    boxes = list(Box.whole(data.shape).tiles(chunk))
    is_padded = data.size < len(boxes) * math.prod(chunk)  # Zarr pads the chunks at the edge
    allocate = np.zeros if is_padded else np.empty
    chunks = allocate((len(boxes), *chunk), data.dtype)
    for box, out in zip(boxes, chunks, strict=True):
        copy_into(out[Box.whole(box.shape).slices], data[box.slices])
    return chunks.reshape(len(boxes), -1)


def _of_each_chunk(of_blocks: Sequence[Receipt], chunk: Shape) -> list[Receipt]:
    """A receipt for each chunk of an array's blocks, in the order of the chunks' grid."""
    if len(of_blocks) == 1 and of_blocks[0].box.shape == chunk:
        return list(of_blocks)
    receipts = []
    for receipt in of_blocks:
        block_box, block_crc, place = receipt
        boxes = list(block_box.tiles(chunk))
        if len(boxes) == 1:
            receipts.append(receipt)
            continue
        size = place.size // len(boxes)
        crcs = struct.unpack(f">{len(boxes)}I", block_crc.to_bytes(_CRC_BYTES * len(boxes)))
        for number, (box, crc) in enumerate(zip(boxes, crcs, strict=True)):
            receipts.append(Receipt(box, crc, Place(place.file, place.offset + number * size, size)))
    return sorted(receipts, key=attrgetter("box.start"))


def _data_files(edition: Edition) -> DataFiles:
    return DataFiles("d/{:032x}", edition.number * _FILES_PER_EDITION)


def _are_folder_names(names: Collection[str]) -> bool:
    """Whether each can name a folder of its own, on a file system that ignores case too."""
    distinct = {name.lower() for name in names}.difference(_TAKEN_IN_A_TREE)
    return len(distinct) == len(names) and all(map(FILE_NAME.fullmatch, names))


def _array(leaf: Any) -> LazyTensor | None:
    """The array that stores a leaf, if Orbax can hold it."""
    if isinstance(leaf, LazyTensor):
        return leaf if leaf.nbytes else None
    fits_64_bits = isinstance(leaf, int) and -(2**63) <= leaf < 2**64
    if fits_64_bits or isinstance(leaf, float | np.generic):
        return NumpyTensor(np.asarray(leaf))
    return None


def _empty_tensor_warnings(tree: Any) -> list[str]:
    """A target that has one of these would not find it."""
    names = [dotted(path) for path, leaf in flatten(tree).items() if isinstance(leaf, LazyTensor) and 0 in leaf.shape]
    if not names:
        return []
    return [f"Orbax holds no empty tensors, so these are kept only in {Manifest.FILE}: {listed(names)}."]


def _storable_leaves(tree: Any, all_leaves: bool) -> dict[tuple, Any]:
    """What goes in the Orbax tree. The rest stays in bridge.json."""
    leaves = {}
    for path, leaf in flatten(tree).items():
        if is_empty(leaf) or _array(leaf) is not None:
            is_stored = all_leaves or not plain_leaves.is_in_long_list(tree, path, leaf)
        else:
            is_stored = all_leaves and plain_leaves.is_storable_text(path, leaf)
        if is_stored:
            leaves[path] = leaf
    return leaves


def _key_metadata(key: Index | str) -> dict[str, Any]:
    return {"key": str(key), "key_type": SEQUENCE_KEY if isinstance(key, Index) else DICT_KEY}


def _value_type(leaf: Any, numpy_leaves: bool) -> str:
    if leaf is None:
        return "None"
    if is_empty(leaf):
        return "Dict" if isinstance(leaf, dict) else type(leaf).__name__.capitalize()
    if isinstance(leaf, str):
        return "string"
    if isinstance(leaf, LazyTensor) and leaf.role.is_key:
        return "jax.Array"
    if isinstance(leaf, LazyTensor) and not numpy_leaves and dtypes.name_of(leaf.dtype) not in _NEEDS_X64:
        return "jax.Array"  # the only kind whose shape Orbax checks against a target
    if isinstance(leaf, LazyTensor | np.generic):
        return "np.ndarray"
    return "scalar"

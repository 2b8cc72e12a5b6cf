"""Writes one file that Flax's `from_bytes` and `msgpack_restore` read, with its arrays streamed into place.

Flax allows no other key and no bytes after the value. So bridge.json is the value of a first copy of the first key:
Flax keeps only the later of the two.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.blocks import Block, fewest_runs
from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, flatten
from bridge.formats.base import WriteRequest
from bridge.formats.flax_msgpack import IN_PIECES, NONE_AS_STATE
from bridge.formats.flax_msgpack.packing import array_header, list_header, map_header, packed
from bridge.formats.flax_msgpack.state_dict import Form, none_warnings, state_dict
from bridge.formats.names import stored_names
from bridge.formats.writer import (
    ONLY_FILE,
    Content,
    Edition,
    Encoded,
    Footprint,
    Place,
    Receipts,
    Writer,
    combined_crc,
    left_out_warnings,
)

PIECE_BYTES = 1 << 30  # a larger array is cut up, since msgpack's lengths have 32 bits


class MsgpackWriter(Writer):
    """Writes the tree as `to_bytes` or `msgpack_serialize` would. Tied entries each get a copy."""

    footprint = Footprint(is_folder=False)

    def __init__(self, request: WriteRequest) -> None:
        tree = request.tree
        manifest = request.manifest
        if request.none_may_be_state:
            manifest = replace(manifest, notes={**manifest.notes, NONE_AS_STATE: True})
        form = Form.of(manifest)
        self._state = state_dict(tree, form)
        if not self._state or not isinstance(self._state, dict):
            raise BridgeError("A msgpack output needs at least one named entry. Put the state in a dict.")
        stored = flatten(self._state)
        self._names = stored_names(stored)
        names = {path: self._names[form.path(path)] for path in _tensor_paths(tree)}
        super().__init__(tree, manifest.describing(tree, names), request.budget)
        self.warnings = [
            *none_warnings(tree, form),
            *left_out_warnings(tree, lambda path: stored.get(form.path(path)) is not None, "Flax"),
        ]

        self._piece_shapes: dict[str, Shape] = {}  # of the arrays that are cut up
        self._shifts: dict[tuple[str, Shape], int] = {}  # where each piece's array would begin, if it had no gaps
        self._heads: dict[str, bytes] = {}
        self._gaps: list[Content] = []  # all between the arrays' data
        self._gap = bytearray()

        self._offset = len(self._opening(self.manifest.blank_text(names.values())))
        self._add_entries(self._state, ())
        self._end_gap()

    def place(self, block: Block, edition: Edition) -> Place:
        """In its array, or in the one piece of it that holds the block."""
        corner = block.tensor.box.start
        piece = self._piece_shapes.get(block.name)
        if piece:
            corner = tuple(at - at % size for at, size in zip(block.box.start, piece, strict=True))
        return Place.in_array(ONLY_FILE, self._shifts[block.name, corner], block)

    def encode(self, block: Block, data: np.ndarray) -> Encoded:
        """Its bytes as they are."""
        return Encoded.in_array(block, data)

    def head(self, name: str, crc: int) -> bytes:
        """All since the array before it."""
        return self._heads.get(name, b"")

    def finish(self, receipts: Receipts, edition: Edition) -> Iterator[Content]:
        """The keys and plain values, and bridge.json."""
        yield from self._gaps
        checksums = {name: [combined_crc(receipts[name])] for name in self.tensors}
        manifest = replace(self.manifest, checksums=checksums)
        yield Content(ONLY_FILE, self._opening(manifest.dumps()), 0)

    def _opening(self, manifest_text: str) -> bytes:
        first_key = next(iter(self._state))
        return map_header(len(self._state) + 1) + packed(first_key) + packed(manifest_text.encode())

    def _add_entries(self, node: dict[Any, Any], path: KeyPath) -> None:
        for key, child in node.items():
            self._gap += packed(key)
            self._add_value(child, (*path, key))

    def _add_value(self, value: Any, path: KeyPath) -> None:
        if isinstance(value, dict):
            self._gap += map_header(len(value))
            self._add_entries(value, path)
        elif isinstance(value, list):
            self._gap += list_header(len(value))
            for position, item in enumerate(value):
                self._add_value(item, (*path, position))
        elif isinstance(value, LazyTensor):
            self._add_tensor(self._names[path], value)
        else:
            self._gap += packed(value)

    def _add_tensor(self, name: str, tensor: LazyTensor) -> None:
        self.tensors[name] = tensor
        block = fewest_runs(tensor, self.budget)
        if tensor.nbytes > PIECE_BYTES:
            self.shapes[name], self._piece_shapes[name] = _cut_up(tensor, block)
            self._add_pieces(name, tensor)
            return
        self.shapes[name] = block
        self._gap += array_header(tensor.shape, tensor.dtype, tensor.nbytes)
        if tensor.nbytes:
            self._add_data(name, tensor.box.start, tensor.nbytes, earlier_bytes=0)
        else:  # the gap goes on, so that the next array's head has all of it
            self._shifts[name, tensor.box.start] = self._offset + len(self._gap)

    def _add_pieces(self, name: str, tensor: LazyTensor) -> None:
        boxes = sorted(tensor.box.tiles(self._piece_shapes[name]))
        self._gap += map_header(3) + packed(IN_PIECES) + packed(True)
        self._gap += packed("shape") + packed({str(axis): size for axis, size in enumerate(tensor.shape)})
        self._gap += packed("chunks") + map_header(len(boxes))
        earlier_bytes = 0
        for number, box in enumerate(boxes):
            nbytes = box.size * tensor.dtype.itemsize
            self._gap += packed(str(number)) + array_header((box.size,), tensor.dtype, nbytes)
            self._add_data(name, box.start, nbytes, earlier_bytes)
            earlier_bytes += nbytes

    def _add_data(self, name: str, corner: Shape, nbytes: int, earlier_bytes: int) -> None:
        """Leave room for the piece that begins at `corner`, after `earlier_bytes` of its array."""
        self._heads.setdefault(name, self._end_gap())
        self._shifts[name, corner] = self._offset - earlier_bytes
        self._offset += nbytes

    def _end_gap(self) -> bytes:
        data = bytes(self._gap)
        if data:
            self._gaps.append(Content(ONLY_FILE, data, self._offset))
        self._offset += len(data)
        self._gap.clear()
        return data


def _tensor_paths(tree: Any) -> list[KeyPath]:
    return [path for path, leaf in flatten(tree).items() if isinstance(leaf, LazyTensor)]


def _cut_up(tensor: LazyTensor, block: Shape) -> tuple[Shape, Shape]:
    """The shapes of a large tensor's blocks and pieces. A piece is a run in C order, and holds whole blocks."""
    shape = tensor.shape
    elements = max(PIECE_BYTES // tensor.dtype.itemsize, 1)
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements)
    most_rows = elements // math.prod(shape[axis + 1 :])
    rows = min(block[axis], most_rows)
    ones = (1,) * axis
    return (*ones, rows, *block[axis + 1 :]), (*ones, most_rows - most_rows % rows, *shape[axis + 1 :])

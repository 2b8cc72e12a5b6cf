"""Cuts tensors into blocks, the units of work that fit a memory budget."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bridge.core.box import Box, Shape, tile_shape
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError
from bridge.core.stacks import banded_block
from bridge.core.tensor import LazyTensor, roots

T = TypeVar("T")

# A block that follows the shards may be this many times smaller than one that does not.
_MOST_SHRINKAGE = 64
# Below this, writing the runs of a band takes far longer than a temporary file or another pass does.
_SHORTEST_RUN_BYTES = 256


class _Buffers(threading.local):
    """The memory that each thread reads its blocks into."""

    def __init__(self) -> None:
        self.by_slot: dict[int, np.ndarray] = {}


_buffers = _Buffers()


class Block(NamedTuple):
    """One unit of work: a box of a named tensor."""

    name: str
    tensor: LazyTensor
    box: Box

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return self.box.size * self.tensor.dtype.itemsize

    def read(self, out: np.ndarray) -> np.ndarray:
        """Fill `out` and return it. An error names the tensor."""
        try:
            self.tensor.read(self.box, out)
        except BridgeError as error:
            if str(error).startswith(self.name):
                raise
            raise BridgeError(f"{self.name}: {error}") from error
        return out

    def load(self, slot: int = 0) -> np.ndarray:
        """The data, in a buffer of this thread that its next `load` into that slot reuses."""
        buffers = _buffers.by_slot
        nbytes = self.nbytes
        if slot not in buffers or buffers[slot].size < nbytes:
            buffers[slot] = np.empty(nbytes, np.uint8)
        elements = buffers[slot][:nbytes].view(self.tensor.dtype)
        return self.read(elements.reshape(self.box.shape))


def block_shape(tensor: LazyTensor, budget: Budget) -> Shape:
    """The cell of a regular grid of blocks that fit the budget and, where that is cheap, each lie on one rank."""
    return banded_block(tensor, budget) or _cut_in_order(tensor, budget)


def _cut_in_order(tensor: LazyTensor, budget: Budget, order: Sequence[int] | None = None) -> Shape:
    """A block shape that comes of cutting the axes in `order`, which by default is the source's."""
    if _is_one_block(tensor, budget):
        return tensor.shape
    if order is None:
        order = tensor.order
    elements = budget.block_bytes // tensor.dtype.itemsize
    aligned = tensor.aligned_tile
    sharded_axes = [axis for axis, size in enumerate(tensor.shape) if aligned[axis] < size]
    if sharded_axes:
        tile = tile_shape(aligned, order, elements, exact=sharded_axes)
        largest = min(elements, math.prod(aligned))
        if _MOST_SHRINKAGE * math.prod(tile) >= largest:
            return tile
    return tile_shape(tensor.shape, order, elements)


def fewest_runs(tensor: LazyTensor, budget: Budget) -> Shape:
    """The block shape for a destination in C order. If the source is not, one of the two is touched in many runs."""
    c_order = tuple(range(len(tensor.shape)))
    banded = banded_block(tensor, budget)
    if banded and _has_long_runs(tensor, banded, c_order):
        return banded
    if _is_one_block(tensor, budget):
        return tensor.shape
    if budget.for_upload:
        return _one_run(tensor, budget)
    orders = [c_order, tensor.order]

    def cost(block: Shape) -> float:
        return sum(_runs_per_element(tensor.shape, block, order) for order in orders)

    candidates = [_cut_in_order(tensor, budget, order) for order in orders]
    return min(candidates, key=cost)


def _has_long_runs(tensor: LazyTensor, block: Shape, order: Sequence[int]) -> bool:
    runs_per_byte = _runs_per_element(tensor.shape, block, order) / tensor.dtype.itemsize
    return runs_per_byte <= 1 / _SHORTEST_RUN_BYTES


def _is_one_block(tensor: LazyTensor, budget: Budget) -> bool:
    return 0 < tensor.nbytes <= budget.block_bytes and tensor.aligned_tile == tensor.shape


def _one_run(tensor: LazyTensor, budget: Budget) -> Shape:
    """A block shape whose blocks are each contiguous in C order. It follows the shards if they are too."""
    c_order = tuple(range(len(tensor.shape)))
    block = _cut_in_order(tensor, budget, c_order)
    if _runs_per_element(tensor.shape, block, c_order) == 1 / math.prod(block):
        return block
    return tile_shape(tensor.shape, c_order, budget.block_bytes // tensor.dtype.itemsize)


def _runs_per_element(shape: Shape, block: Shape, order: Sequence[int]) -> float:
    """How scattered a block is in an array whose axes are stored in `order`."""
    last_cut = 0
    for position, axis in enumerate(order):
        if block[axis] < shape[axis]:
            last_cut = position
    runs = math.prod(block[axis] for axis in order[:last_cut])
    return runs / math.prod(block)


def blocks_of(tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Shape]) -> list[Block]:
    """Every block of every tensor, in a good order for reading. `shapes` has each tensor's block shape."""
    blocks: list[Block] = []
    for name in by_source(tensors, tensors.__getitem__):
        tensor = tensors[name]
        blocks += [Block(name, tensor, box) for box in tensor.box.tiles(shapes[name])]
    return blocks


def by_source(items: Iterable[T], tensor_of: Callable[[T], LazyTensor]) -> list[T]:
    """`items`, with those that are cut from one source next to each other, so that it is decompressed only once."""
    families: dict[LazyTensor, list[T]] = {}
    for item in items:
        source = roots(tensor_of(item))[0]
        families.setdefault(source, []).append(item)
    return [item for family in families.values() for item in family]

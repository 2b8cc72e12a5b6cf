"""Reads at once the part of a stacked tensor that many blocks are cut from.

One at a time, the layers of a stack would each take many short reads, or a pass over a compressed chunk. So the blocks
of neighbouring layers go to one thread, which first reads the slab that holds them all.
"""

import math
import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from bridge.core import stacks
from bridge.core.blocks import Block
from bridge.core.box import Box, Shape
from bridge.core.budget import Budget
from bridge.core.tensor import LazyTensor, is_in_order
from bridge.core.views import Sliced

_MOST_WASTE = 1.25  # a slab's bytes, over those that are cut from it


class Slab(NamedTuple):
    """A box of a stacked tensor, and the positions of the blocks that are cut from it."""

    block: Block
    positions: list[int]


class _Cut(NamedTuple):
    """A block, by its position, and a box of a stacked tensor that holds it."""

    position: int
    window: Box


def slabs_for(blocks: Sequence[Block], budget: Budget) -> list[list[Slab]]:
    """The slabs that are worth reading, in lists that must each be read in order. Other blocks are in none."""
    families: dict[LazyTensor, list[_Cut]] = {}
    for position, block in enumerate(blocks):
        sliced = stacks.slice_under(block.tensor)
        if sliced is not None:
            families.setdefault(sliced.source, []).append(_Cut(position, sliced.window))

    series = []
    for stack, cuts in families.items():
        if len(cuts) < 2 or not stacks.is_stored(stack):
            continue
        slabs = _bands(stack, cuts, blocks, budget) or _whole_layers(stack, cuts, blocks, budget)
        if slabs and is_in_order(stack):
            series.append(slabs)
        else:
            series += [[slab] for slab in slabs]
    return series


def _bands(stack: LazyTensor, cuts: Sequence[_Cut], blocks: Sequence[Block], budget: Budget) -> list[Slab]:
    """Slabs with the same rows of many layers. Empty, unless the stack needs them and the blocks follow them."""
    band = stacks.band_shape(stack, cuts[0].window.shape, budget)
    if band is None:
        return []
    exact = []
    for position, _ in cuts:
        _, tensor, box = blocks[position]
        exact.append(_Cut(position, stacks.box_in_stack(tensor, box)))
    return _slabs(stack, exact, blocks, band)


def _whole_layers(stack: LazyTensor, cuts: Sequence[_Cut], blocks: Sequence[Block], budget: Budget) -> list[Slab]:
    """Slabs of whole layers. Empty, unless each fits in memory, and they spare reads or keep a stream in order."""
    slabs = _slabs(stack, cuts, blocks, stacks.slab_shape(stack, cuts[0].window.shape, budget))
    room = max(budget.slab_bytes, budget.block_bytes)
    if any(slab.block.nbytes > room for slab in slabs):  # a single layer may exceed it, as the query of a fused QKV may
        return []
    layers = {cut.window for cut in cuts}
    are_shared = len(slabs) < len(layers)
    return slabs if are_shared or is_in_order(stack) else []


def _slabs(stack: LazyTensor, cuts: Sequence[_Cut], blocks: Sequence[Block], shape: Shape) -> list[Slab]:
    """The cuts in each cell of a grid, in the source's order. Empty, unless they keep to their cells and fill them."""
    cells: dict[Shape, list[_Cut]] = {}
    for cut in cuts:
        cell = tuple(map(operator.floordiv, cut.window.start, shape))
        cells.setdefault(cell, []).append(cut)

    slabs = []
    for members in cells.values():
        hull = Box.around([cut.window for cut in members])
        wanted = sum(blocks[cut.position].box.size for cut in members)
        if hull.size > math.prod(shape) or hull.size > _MOST_WASTE * wanted:
            return []
        name = blocks[members[0].position].name
        slabs.append(Slab(Block(name, stack, hull), [cut.position for cut in members]))
    return sorted(slabs, key=lambda slab: stacks.place_in_source(stack, slab.block.box))


class SlabReader:
    """Holds slabs for the threads of one run. Those that are larger than a block share the budget's room for them."""

    def __init__(self, budget: Budget) -> None:
        self._block_bytes = budget.block_bytes
        self._free_bytes = budget.slab_bytes
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, slab: Slab) -> Iterator[None]:
        """The time in which this thread's slices of the slab come from memory."""
        _, stack, box = slab.block
        with self._room(slab.block.nbytes), Sliced.served_from(stack, box, _load(slab.block)):
            yield

    @contextmanager
    def _room(self, nbytes: int) -> Iterator[None]:
        if nbytes <= self._block_bytes:  # each thread has that much to spare
            nbytes = 0
        with self._changed:
            self._changed.wait_for(lambda: nbytes <= self._free_bytes)
            self._free_bytes -= nbytes
        try:
            yield
        finally:
            with self._changed:
                self._free_bytes += nbytes
                self._changed.notify_all()


def _load(block: Block) -> np.ndarray:
    """A block's data, laid out as its source is, so that it is read with no copy."""
    order = stacks.order_in_chunk(block.tensor)
    stored = np.empty([block.box.shape[axis] for axis in order], block.tensor.dtype)
    return block.read(stored.transpose(np.argsort(order)))

"""Reads boxes of lazy tensors into arrays in memory, such as the shards of live state."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bridge.core import executor
from bridge.core.blocks import Block, by_source
from bridge.core.box import Box
from bridge.core.budget import Budget
from bridge.core.copy import copy_into
from bridge.core.meter import Meter
from bridge.core.tensor import LazyTensor

T = TypeVar("T")

_BATCH_BYTES = 512 << 20


class Target(NamedTuple):
    """A box of a tensor, and the array in memory that takes it."""

    block: Block
    out: np.ndarray


def batches(items: Sequence[T], block_of: Callable[[T], Block]) -> Iterator[list[T]]:
    """Cut `items` into batches that the host can hold on their way to a device."""
    batch: list[T] = []
    batch_bytes = 0
    previous = None
    for item in by_source(items, lambda item: block_of(item).tensor):
        block = block_of(item)
        # The shards of one tensor are read fastest together, so a batch stretches to keep them so.
        limit = 2 * _BATCH_BYTES if block.tensor is previous else _BATCH_BYTES
        if batch_bytes >= limit:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(item)
        batch_bytes += block.nbytes
        previous = block.tensor
    yield batch


def fill(targets: Sequence[Target], meter: Meter) -> None:
    """Read boxes into their arrays. Those that make up a larger box are read as one, in long runs, and dealt out."""
    budget = Budget.of()
    takers = _takers(targets, budget)

    def read(block: Block) -> None:
        _deal(block, takers[block])
        meter.add(block.nbytes)

    executor.run_blocks(read, list(takers), budget)


def load(tensor: LazyTensor, box: Box | None = None) -> np.ndarray:
    """As `tensor.load`, but what is remote is fetched in merged requests, and found unchanged."""
    if not tensor.is_remote:
        return tensor.load(box)
    whole = tensor.box if box is None else box
    out = np.empty(whole.shape, tensor.dtype)
    budget = Budget.of()
    blocks = [Block("", tensor, piece) for piece in tensor.pieces(whole, budget.block_bytes)]
    executor.run_blocks(lambda block: tensor.read(block.box, out[block.box.within(whole).slices]), blocks, budget)
    return out


def _takers(targets: Sequence[Target], budget: Budget) -> dict[Block, list[Target]]:
    """The blocks to read, each with the targets that may take a part of it."""
    groups: dict[tuple[str, LazyTensor], list[Target]] = {}
    for target in targets:
        key = target.block.name, target.block.tensor
        groups.setdefault(key, []).append(target)

    takers: dict[Block, list[Target]] = {}
    for (name, tensor), group in groups.items():
        for box, served in _reads(tensor, group):
            for piece in tensor.pieces(box, budget.block_bytes):
                takers.setdefault(Block(name, tensor, piece), []).extend(served)
    return takers


def _reads(tensor: LazyTensor, targets: list[Target]) -> list[tuple[Box, list[Target]]]:
    """The boxes to read for the targets of one tensor: one for them all, if each alone would be many short runs."""
    boxes = [target.block.box for target in targets]
    hull = Box.around(boxes)
    is_covered = hull.size == sum(box.size for box in boxes)
    if is_covered and _cuts_runs(boxes, hull, tensor.order[1:]):
        return [(hull, targets)]
    return [(target.block.box, [target]) for target in targets]


def _cuts_runs(boxes: Sequence[Box], hull: Box, inner_axes: Sequence[int]) -> bool:
    """Whether any box is shorter than `hull` along one of the source's inner axes."""
    whole = hull.ranges
    return any(box.ranges[axis] != whole[axis] for box in boxes for axis in inner_axes)


def _deal(block: Block, targets: Sequence[Target]) -> None:
    """Read a block, and give each target its part."""
    box = block.box
    if len(targets) == 1:
        wanted, out = targets[0]
        block.read(out[box.within(wanted.box).slices])
        return
    data = block.load()
    for wanted, out in targets:
        shared = box.overlap(wanted.box)
        if shared.size:
            copy_into(out[shared.within(wanted.box).slices], data[shared.within(box).slices])

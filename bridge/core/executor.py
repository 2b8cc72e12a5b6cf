"""The one executor: boxes of lazy tensors, pulled on threads under a memory budget."""

import functools
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from bridge.core.box import Box, Shape, tile_shape
from bridge.core.copy import copy_into
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor, roots

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound=tuple)
Progress = Callable[[int, int], None]  # bytes done, bytes in all

_BLOCK_BYTES = 8 << 20
_STAGED_BYTES = 512 << 20
_THREADS = 8
_BLOCKS_PER_THREAD = 4  # its buffer, and room for temporaries
_UNITS = {"": 1} | {unit + i: base**n for n, unit in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "512MiB" or "2 GB"."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([kmgt]i?|)b?\s*", str(size).lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise BridgeError(f'max_memory must be a size such as "512MiB" or "2GB", not {size!r}.')
    return count


@dataclass(frozen=True)
class Budget:
    threads: int
    block_bytes: int

    @classmethod
    def of(cls, max_memory: int | str = "512MiB") -> "Budget":
        # The block size decides the output's chunks, so it must not depend on the machine: ranks have to agree on it.
        total = parse_size(max_memory)
        block = max(min(total // (_THREADS * _BLOCKS_PER_THREAD), _BLOCK_BYTES), min(total, 1024), 16)
        return cls(max(min(_THREADS, (os.cpu_count() or 1) + 1, total // (block * _BLOCKS_PER_THREAD)), 1), block)


class Block(NamedTuple):
    """One unit of work: a box of a named tensor."""

    name: str
    tensor: LazyTensor
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.size * self.tensor.dtype.itemsize

    def read(self, out: np.ndarray) -> np.ndarray:
        try:
            self.tensor.read(self.box, out)
        except BridgeError as error:
            if str(error).startswith(self.name):
                raise
            raise BridgeError(f"{self.name}: {error}") from error
        return out

    def load(self, slot: int = 0) -> np.ndarray:
        """The data, in a buffer of this thread that its next `load` into that slot reuses."""
        buffers: dict = vars(_buffers)
        if slot not in buffers or buffers[slot].size < self.nbytes:
            buffers[slot] = np.empty(self.nbytes, np.uint8)
        return self.read(buffers[slot][: self.nbytes].view(self.tensor.dtype).reshape(self.box.shape))


_buffers = threading.local()


def block_shape(tensor: LazyTensor, budget: Budget, order: Sequence[int] | None = None) -> Shape:
    """The cell of a regular grid of blocks that fit the budget and, where that is cheap, each lie on one rank."""
    order = tensor.order if order is None else order
    elements = budget.block_bytes // tensor.dtype.itemsize
    aligned_tile = tensor.aligned_tile
    spread = [axis for axis, size in enumerate(tensor.shape) if aligned_tile[axis] < size]
    if spread:
        tile = tile_shape(aligned_tile, order, elements, exact=spread)
        if 64 * Box.whole(tile).size >= min(elements, Box.whole(aligned_tile).size):
            return tile
    return tile_shape(tensor.shape, order, elements)


def blocks(tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Shape]) -> list[Block]:
    names = _by_source(tensors, tensors.__getitem__)
    return [Block(name, tensors[name], box) for name in names for box in tensors[name].box.tiles(shapes[name])]


def _by_source(items: Iterable[T], tensor: Callable[[T], LazyTensor]) -> list[T]:
    """Tensors that are cut from one source follow each other, so that it is unpacked and cached once."""
    families: dict[LazyTensor, list[T]] = {}
    for item in items:
        families.setdefault(roots(tensor(item))[0], []).append(item)
    return [item for family in families.values() for item in family]


class Meter:
    """Adds up finished bytes for a progress callback."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)


def run(work: Callable[[T], R], tasks: Iterable[T], budget: Budget, stop: Callable[[], None] = lambda: None) -> list[R]:
    """`work` on each task, with the results in order. The first error, or Ctrl-C, stops the rest."""
    pending = list(enumerate(tasks))[::-1]
    results: dict[int, R] = {}

    def drain() -> None:
        try:
            while True:
                try:
                    position, task = pending.pop()
                except IndexError:
                    return
                results[position] = work(task)
        finally:
            pending.clear()

    with ThreadPoolExecutor(budget.threads) as pool:
        try:
            for worker in [pool.submit(drain) for _ in range(min(budget.threads, len(pending)))]:
                worker.result()
        finally:
            pending.clear()
            stop()
    return [results[position] for position in range(len(results))]


def run_blocks(work: Callable[[Block], R], tasks: Sequence[Block], budget: Budget) -> list[R]:
    """As `run`, but the blocks of a tensor that is best read in order stay on one thread."""
    chains: list[list[Block]] = []
    for tensor, group in itertools.groupby(tasks, key=lambda block: block.tensor):
        some = list(group)
        chains += [some] if all(root.in_order for root in roots(tensor)) else [[block] for block in some]
    failed = threading.Event()

    def follow(chain: list[Block]) -> list[R]:
        try:
            return [work(block) for block in chain if not failed.is_set()]
        except BaseException:
            failed.set()
            raise

    return [result for results in run(follow, chains, budget, failed.set) for result in results]


class Target(NamedTuple):
    """A box of a tensor, and the array in memory that takes it."""

    block: Block
    out: np.ndarray


def batches(items: Sequence[S], progress: Progress | None) -> Iterator[tuple[list[S], Meter]]:
    """Items that each begin with a block, so few at a time that the host can hold them on their way to a device."""
    meter = Meter(progress, sum(item[0].nbytes for item in items))
    batch: list[S] = []
    filled = 0
    for item in _by_source(items, lambda item: item[0].tensor):
        if filled >= _STAGED_BYTES * (2 if batch and item[0].tensor is batch[-1][0].tensor else 1):
            yield batch, meter
            batch, filled = [], 0
        batch.append(item)
        filled += item[0].nbytes
    yield batch, meter


def fill(targets: Sequence[Target], meter: Meter) -> None:
    """Read boxes into their arrays. Those that make up a larger box are read as one, in long runs, and dealt out."""
    budget = Budget.of()
    groups: dict[tuple, list[Target]] = {}
    for target in targets:
        groups.setdefault(target.block[:2], []).append(target)
    takers: dict[Block, list[Target]] = {}
    for group in groups.values():
        boxes = [target.block.box for target in group]
        hull = functools.reduce(Box.hull, boxes)
        first = group[0].block
        slowest = first.tensor.order[:1]
        across = any(
            box.ranges[axis] != hull.ranges[axis]
            for box in boxes
            for axis in range(len(hull.start))
            if axis not in slowest
        )
        together = across and hull.size == sum(box.size for box in boxes)
        for box, some in [(hull, group)] if together else [(target.block.box, [target]) for target in group]:
            for piece in first.tensor.pieces(box, budget.block_bytes):
                takers.setdefault(first._replace(box=piece), []).extend(some)

    def read(block: Block) -> None:
        (only, *others), box = takers[block], block.box
        if not others:
            block.read(only.out[box.within(only.block.box).slices])
        else:
            data = block.load()
            for wanted, out in takers[block]:
                if (shared := box.overlap(wanted.box)).size:
                    copy_into(out[shared.within(wanted.box).slices], data[shared.within(box).slices])
        meter.add(block.nbytes)

    run_blocks(read, list(takers), budget)


def fewest_runs(tensor: LazyTensor, budget: Budget) -> Shape:
    """Blocks for a destination that is in C order. If the source is not, one of the two is touched in many runs."""

    def runs(block: Shape, order: Sequence[int]) -> float:
        last_cut = max((place for place, axis in enumerate(order) if block[axis] < tensor.shape[axis]), default=0)
        return math.prod(block[axis] for axis in order[:last_cut]) / math.prod(block)

    orders = [tuple(range(len(tensor.shape))), tensor.order]
    shapes = [block_shape(tensor, budget, order) for order in orders]
    return min(shapes, key=lambda block: sum(runs(block, order) for order in orders))

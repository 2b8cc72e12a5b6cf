"""The one executor: boxes of lazy tensors, pulled on threads under a memory budget."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from bridge.core.box import Box, Shape, tile_shape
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
        buffers = vars(_buffers)
        if slot not in buffers or buffers[slot].size < self.nbytes:
            buffers[slot] = np.empty(self.nbytes, np.uint8)
        return self.read(buffers[slot][: self.nbytes].view(self.tensor.dtype).reshape(self.box.shape))


_buffers = threading.local()


def block_shape(tensor: LazyTensor, budget: Budget, order: Sequence[int] | None = None) -> Shape:
    """The cell of a regular grid of blocks that fit the budget and, where that is cheap, each lie on one rank."""
    order = tensor.order if order is None else order
    elements = budget.block_bytes // tensor.dtype.itemsize
    grain = tensor.grain
    spread = [axis for axis, size in enumerate(tensor.shape) if grain[axis] < size]
    if spread:
        tile = tile_shape(grain, order, elements, exact=spread)
        if 64 * Box.whole(tile).size >= min(elements, Box.whole(grain).size):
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


def run(work: Callable[[T], R], tasks: Iterable[T], budget: Budget) -> list[R]:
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
    return [results[position] for position in range(len(results))]


class Target(NamedTuple):
    """A box of a tensor, and the array in memory that takes it."""

    block: Block
    out: np.ndarray


def batches(items: Sequence[S], progress: Progress | None) -> Iterator[tuple[list[S], Meter]]:
    """Items that each begin with a block, so few at a time that the host can hold them on their way to a device."""
    meter = Meter(progress, sum(item[0].nbytes for item in items))
    batch, filled = [], 0
    for item in _by_source(items, lambda item: item[0].tensor):
        batch.append(item)
        if (filled := filled + item[0].nbytes) >= _STAGED_BYTES:
            yield batch, meter
            batch, filled = [], 0
    yield batch, meter


def fill(targets: Sequence[Target], meter: Meter) -> None:
    """Read boxes straight into their arrays."""
    budget = Budget.of()

    def read(target: Target) -> None:
        target.block.read(target.out)
        meter.add(target.block.nbytes)

    parts = [
        Target(block._replace(box=box), out[box.within(block.box).slices])
        for block, out in targets
        for box in block.tensor.pieces(block.box, budget.block_bytes)
    ]
    run(read, parts, budget)

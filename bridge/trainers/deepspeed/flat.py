"""Finds the parameters in ZeRO's flat tensors, of which each rank holds a partition."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge.core.box import Shape, ceil_div
from bridge.core.errors import Damaged
from bridge.core.tensor import LazyTensor
from bridge.core.text import counted
from bridge.core.values import Faulty
from bridge.storage.byte_sources import ByteSource, Memory
from bridge.storage.partitioned import Partitioned
from bridge.storage.strided import StridedTensor


def partition_length(elements: int, ranks: int) -> int:
    """How much of a group each rank gets at stage 1 or 2, with the padding."""
    return 2 * ceil_div(elements, 2 * ranks)


class Flat:
    """One flat tensor, from each rank's partition of it. `where` and `what` name it in messages."""

    def __init__(self, partitions: Sequence[Any], where: object, what: str) -> None:
        self._where = where
        self._what = what
        self._stores = [self._bytes_of(partition) for partition in partitions]
        self._lengths = [partition.box.size for partition in partitions]
        self._dtype: np.dtype = partitions[0].dtype
        if any(partition.dtype != self._dtype for partition in partitions):
            raise Damaged(where, f"the ranks have {what} in different dtypes")

    def cut_as_group(self, shapes: Mapping[str, Shape], gaps: Sequence[int]) -> dict[str, LazyTensor]:
        """Stages 1 and 2: the parameters lie end to end, each followed by its gap, and the whole is cut evenly."""
        ranks = len(self._stores)
        total = sum(map(math.prod, shapes.values())) + sum(gaps)
        length = partition_length(total, ranks)
        for rank, held in enumerate(self._lengths):
            needed = min(length, total - rank * length)  # the master weights are saved without the last padding
            if not needed <= held <= length:
                raise self._misfit(rank, max(needed, 0))
        tensors = {}
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            stop = start + math.prod(shape) + gap
            padded_stop = stop if stop < total else ranks * length
            tensors[name] = self._tensor(shape, 0, length, start, padded_stop)
            start = stop
        return tensors

    def cut_by_parameter(self, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
        """Stage 3: each parameter is cut evenly, and a rank's pieces lie end to end."""
        ranks = len(self._stores)
        tensors = {}
        offset = 0
        for name, shape in shapes.items():
            length = ceil_div(math.prod(shape), ranks)
            tensors[name] = self._tensor(shape, offset, length, 0, ranks * length)
            offset += length
        for rank, held in enumerate(self._lengths):
            if held != offset:
                raise self._misfit(rank, offset)
        return tensors

    def _tensor(self, shape: Shape, offset: int, length: int, start: int, padded_stop: int) -> LazyTensor:
        """The numbers are those of `Partitioned`, in elements."""
        size = math.prod(shape)
        padding = padded_stop - start - size
        in_bytes = [self._dtype.itemsize * count for count in (offset, length, start, size, padding)]
        tensor = StridedTensor(Partitioned(str(self._where), self._stores, *in_bytes), shape, self._dtype)
        if size > length:
            tensor.sharding = counted(ceil_div(start % length + size, length), "flat partition")
        return tensor

    def _bytes_of(self, partition: Any) -> ByteSource:
        if isinstance(partition, Faulty):
            raise partition.error
        if isinstance(partition, LazyTensor) and not partition.nbytes:
            return Memory(str(self._where), b"")
        stored = partition.packed_bytes() if isinstance(partition, StridedTensor) else None
        if stored is None:
            raise Damaged(self._where, f"a rank has {partition!r} for {self._what}, which is no flat tensor")
        return stored

    def _misfit(self, rank: int, needed: int) -> Damaged:
        held = counted(self._lengths[rank], "element")
        return Damaged(self._where, f"rank {rank} has {held} of {self._what}, and the shapes ask for {needed:,}")

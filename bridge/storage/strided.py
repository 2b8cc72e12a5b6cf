"""A strided array in a run of bytes: the one way in which every format's data is read."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from bridge.core.box import Box, Shape, c_strides, offsets
from bridge.core.copy import copy_into
from bridge.core.dtypes import raw
from bridge.core.errors import Damaged
from bridge.core.extents import GAP_BYTES, Extent
from bridge.core.tensor import SCRATCH_BYTES, LazyTensor
from bridge.storage.byte_sources import ByteSource, Window

_GAP_BYTES = 128  # a gap this short is read through, not skipped
_MOST_RUNS = 1 << 15


class StridedTensor(LazyTensor):
    """A tensor that is stored in a byte source. `offset` and `strides` count elements, as in torch."""

    def __init__(
        self,
        byte_source: ByteSource,
        shape: Sequence[int],
        dtype: np.dtype,
        strides: Shape | None = None,
        offset: int = 0,
    ) -> None:
        super().__init__(shape, dtype)
        if strides is None:
            strides = c_strides(self.shape)
        self.byte_source = byte_source
        self._offset = offset * dtype.itemsize
        is_natural = all(type(number) is int and number >= 0 for number in (offset, *strides))
        if not is_natural or len(strides) != len(self.shape):
            raise Damaged(byte_source.name, "a tensor has impossible strides")
        self._strides = tuple(stride * dtype.itemsize for stride in strides)
        if self.stop > byte_source.size:
            raise Damaged(byte_source.name, f"{byte_source.size:,} bytes are too few for a {self!r} tensor")

    @property
    def stop(self) -> int:
        """The offset after its last byte, or 0 if it has none."""
        if not self.nbytes:
            return 0
        return self._byte_at([size - 1 for size in self.shape]) + self.dtype.itemsize

    @property
    def order(self) -> Shape:
        """The axes from the longest stride to the shortest."""
        return _order(self._strides)

    @property
    def is_remote(self) -> bool:
        """Whether its bytes are."""
        return self.byte_source.is_remote

    def extents(self, box: Box) -> Iterator[Extent]:
        """Those of its `long_runs`."""
        if self.is_remote:
            yield from self.byte_source.extents(*self.long_runs(box))

    def long_runs(self, box: Box) -> tuple[list[int], int]:
        """The offsets and the length of runs that hold `box`, and the gaps in it that are not worth a request."""
        runs = _runs(box.shape, self._strides, self.dtype.itemsize, GAP_BYTES)
        return offsets(self._byte_at(box.start), runs.counts, runs.strides), runs.nbytes

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill `out` in as few runs as the strides allow, and with no copy if it is laid out as they are."""
        shape = box.shape
        if shape == self.shape and out.strides == self._strides and out.flags.c_contiguous:
            self.byte_source.read([self._offset], raw(out))
            return
        counts, outer_strides, run_bytes, packed = _runs(shape, self._strides, self.dtype.itemsize, _GAP_BYTES)
        run_count = math.prod(counts)
        in_order = out.transpose(self.order)
        is_direct = in_order.flags.c_contiguous and _has_strides(out, packed)

        excess = run_count / _MOST_RUNS
        if not is_direct:
            excess = max(excess, run_count * run_bytes / SCRATCH_BYTES)
        if excess > 1:
            for piece in self.pieces(box, int(out.nbytes / excess)):
                self.read(piece, out[piece.within(box).slices])
            return

        starts = offsets(self._byte_at(box.start), counts, outer_strides)
        if is_direct:
            self.byte_source.read(starts, raw(in_order))
        else:
            scratch = np.empty(run_count * run_bytes, np.uint8)
            self.byte_source.read(starts, scratch.data)
            copy_into(out, np.ndarray(shape, self.dtype, scratch, 0, packed))

    def stored_in(self, byte_source: ByteSource) -> Self:
        """A tensor that lies in other bytes, of the same length, just as this one does in its own."""
        other = object.__new__(type(self))  # which is five times as fast as `copy.copy`
        vars(other).update(vars(self), byte_source=byte_source)
        return other

    def packed_bytes(self) -> ByteSource | None:
        """Exactly its elements' bytes, if they are stored in C order with no gaps."""
        axes = zip(self.shape, self._strides, c_strides(self.shape, self.dtype.itemsize), strict=True)
        if any(size > 1 and stride != packed for size, stride, packed in axes):
            return None
        return Window(self.byte_source, self._offset, self.nbytes)

    def _byte_at(self, index: Sequence[int]) -> int:
        return self._offset + sum(map(operator.mul, index, self._strides))


class _Runs(NamedTuple):
    """How a box lies in its bytes.

    Attributes:
        counts: Its length along each axis on which it falls into separate runs.
        strides: The stride of each of those axes.
        nbytes: The length of each run.
        packed: The strides that all its axes have once the runs are read back to back.
    """

    counts: Shape
    strides: Shape
    nbytes: int
    packed: Shape


@lru_cache(maxsize=1024)
def _runs(shape: Shape, strides: Shape, itemsize: int, gap: int) -> _Runs:
    """It is cached, since thousands of tensors have the same few shapes."""
    outer_axes = [axis for axis in _order(strides) if shape[axis] > 1]
    nbytes = itemsize
    while outer_axes and strides[outer_axes[-1]] <= nbytes + gap:
        axis = outer_axes.pop()
        nbytes += (shape[axis] - 1) * strides[axis]
    counts = tuple(shape[axis] for axis in outer_axes)
    packed = list(strides)
    for axis, stride in zip(outer_axes, c_strides(counts, nbytes), strict=True):
        packed[axis] = stride
    return _Runs(counts, tuple(strides[axis] for axis in outer_axes), nbytes, tuple(packed))


@lru_cache(maxsize=1024)
def _order(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def stored_checksum(tensor: LazyTensor) -> int | None:
    """The CRC-32 of the bytes that hold `tensor`, if it is one stored array and has one."""
    if isinstance(tensor, StridedTensor):
        return tensor.byte_source.checksum
    return None


def _has_strides(array: np.ndarray, strides: Sequence[int]) -> bool:
    axes = zip(array.shape, array.strides, strides, strict=True)
    return all(size == 1 or actual == wanted for size, actual, wanted in axes)

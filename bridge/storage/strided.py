"""A strided array in a run of bytes: the one way in which every format's data is read."""

import math
from collections.abc import Sequence

import numpy as np

from bridge.core.box import Box, Shape, c_strides, offsets
from bridge.core.copy import copy_into
from bridge.core.dtypes import raw
from bridge.core.errors import Damaged
from bridge.core.tensor import SCRATCH_BYTES, LazyTensor
from bridge.storage.byte_sources import ByteSource

_GAP_BYTES = 128  # a gap this short is read through, not skipped
_MOST_RUNS = 1 << 15


class StridedTensor(LazyTensor):
    """`offset` and `strides` count elements, as in torch."""

    def __init__(
        self, extent: ByteSource, shape: Sequence[int], dtype: np.dtype, strides: Shape | None = None, offset: int = 0
    ) -> None:
        super().__init__(shape, dtype)
        strides = c_strides(self.shape) if strides is None else strides
        self.extent, self._offset = extent, offset * dtype.itemsize
        if not all(type(number) is int and number >= 0 for number in (offset, *strides)):
            raise Damaged(extent.name, "a tensor has impossible strides")
        self._strides = tuple(stride * dtype.itemsize for stride in strides)
        last = self._offset + sum((size - 1) * stride for size, stride in zip(self.shape, self._strides, strict=True))
        if self.nbytes and last + dtype.itemsize > extent.size:
            raise Damaged(extent.name, f"{extent.size:,} bytes are too few for a {self!r} tensor")

    @property
    def order(self) -> Shape:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self._strides[axis]))

    def read(self, box: Box, out: np.ndarray) -> None:
        shape, strides = box.shape, self._strides
        outer = [axis for axis in self.order if shape[axis] > 1]
        run = self.dtype.itemsize
        while outer and strides[outer[-1]] <= run + _GAP_BYTES:
            axis = outer.pop()
            run += (shape[axis] - 1) * strides[axis]
        count = math.prod(shape[axis] for axis in outer)

        # How the runs lie in memory, once they are read back to back.
        packed = dict(enumerate(strides)) | dict(zip(outer, c_strides([shape[a] for a in outer], run), strict=True))
        direct = out.transpose(self.order).flags.c_contiguous and all(
            size == 1 or out.strides[axis] == packed[axis] for axis, size in enumerate(shape)
        )
        excess = max(count / _MOST_RUNS, 0 if direct else count * run / SCRATCH_BYTES)
        if excess > 1:
            for piece in self.pieces(box, int(out.nbytes / excess)):
                self.read(piece, out[piece.within(box).slices])
            return

        first = self._offset + sum(low * stride for low, stride in zip(box.start, strides, strict=True))
        starts = offsets(first, [shape[axis] for axis in outer], [strides[axis] for axis in outer])
        if direct:
            self.extent.read(starts, raw(out.transpose(self.order)))
        else:
            scratch = np.empty(count * run, np.uint8)
            self.extent.read(starts, scratch.data)
            copy_into(out, np.ndarray(shape, self.dtype, scratch, 0, list(packed.values())))

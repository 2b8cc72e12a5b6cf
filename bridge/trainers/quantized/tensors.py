"""Lazy float32 tensors that are decoded from FP8 or FP4, and multiplied by their scales."""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.box import Box, Shape, ceil_div
from bridge.core.derived import Derived
from bridge.core.tensor import AnyArray, LazyTensor

_FLOAT32 = np.dtype(np.float32)
_BYTES = np.arange(256, dtype=np.uint8)


class Scaled(Derived):
    """Each block of `values` times its scale. The last block along an axis may be partial.

    `scales` has as many axes as `values`. If it is of bytes, those are exponents, as in float8_e8m0fnu.
    """

    def __init__(self, values: LazyTensor, scales: LazyTensor, block: Shape) -> None:
        super().__init__([values, scales], values.shape, _FLOAT32)
        self.block = block

    def input_boxes(self, box: Box) -> Sequence[Box]:
        """`box`, and the scales of the blocks that it touches."""
        axes = zip(box.ranges, self.block, strict=True)
        return box, Box.of([(start // size, ceil_div(stop, size)) for (start, stop), size in axes])

    def compute(self, xp: ModuleType, box: Box, *arrays: Any) -> AnyArray:
        """Repeat the scales along the axes where the box has several, and multiply."""
        values, scales = (_decoded(xp, array) for array in arrays)
        for axis in reversed(range(len(self.shape))):  # the last first, while there are few rows to repeat it in
            if scales.shape[axis] > 1:
                blocks = np.arange(*box.ranges[axis]) // self.block[axis]
                scales = xp.repeat(scales, np.bincount(blocks - blocks[0]), axis)
        values *= scales
        return values


class UnpackedFp4(Derived):
    """The FP4 (E2M1) values along the last axis, of which each byte holds two: the first in its low half."""

    def __init__(self, packed: LazyTensor) -> None:
        *outer, length = packed.shape
        super().__init__([packed], (*outer, 2 * length), _FLOAT32)

    def input_boxes(self, box: Box) -> Sequence[Box]:
        """The bytes that hold `box`."""
        *outer, (start, stop) = box.ranges
        return [Box.of([*outer, (start // 2, ceil_div(stop, 2))])]

    def compute(self, xp: ModuleType, box: Box, *arrays: Any) -> AnyArray:
        """Look up each byte's pair, and leave out the halves that lie outside `box`."""
        (packed,) = arrays
        values = xp.take(_fp4_pairs(), packed, axis=0, mode="clip").reshape(*box.shape[:-1], -1)
        first = box.start[-1] % 2
        return values[..., first : first + box.shape[-1]]


def _decoded(xp: ModuleType, array: AnyArray) -> AnyArray:
    """A table is several times as fast as ml_dtypes' cast."""
    if array.dtype.itemsize > 1:
        return array.astype(_FLOAT32, copy=False)
    return xp.take(_values_of(array.dtype), array.view(np.uint8), mode="clip")


@cache
def _values_of(dtype: np.dtype) -> np.ndarray:
    if dtype == np.uint8:
        dtype = dtypes.by_name("float8_e8m0fnu")
    return _BYTES.view(dtype).astype(_FLOAT32)


@cache
def _fp4_pairs() -> np.ndarray:
    halves = np.stack([_BYTES & 15, _BYTES >> 4], axis=1)
    return halves.view(dtypes.by_name("float4_e2m1fn")).astype(_FLOAT32)

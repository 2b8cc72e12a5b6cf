"""Copies between arrays, fast even when one is the transpose of the other."""

import numpy as np

from bridge.core.box import Box
from bridge.core.dtypes import bits

_STRIP = 512  # elements along the target's fastest axis
_STRIP_BYTES = 1 << 20


def _fastest_axis(array: np.ndarray) -> int:
    """The long axis with the smallest stride."""
    return min(range(array.ndim), key=lambda axis: (array.shape[axis] < 8, abs(array.strides[axis])))


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, bit for bit."""
    target, source = bits(target), bits(source)
    if source.size < 1 << 14 or (along := _fastest_axis(target)) == (across := _fastest_axis(source)):
        target[...] = source
        return
    # NumPy would fetch one cache line per element. Rows of real tensors are a power of two apart, and so evict each
    # other even from a small strip; so each strip is first laid out in padded rows.
    target, source = (np.moveaxis(array, (along, across), (-2, -1)) for array in (target, source))
    tile = [min(source.shape[-2], _STRIP), min(source.shape[-1], _STRIP_BYTES // _STRIP // source.itemsize)]
    for size in reversed(source.shape[:-2]):
        tile.insert(0, min(size, max(_STRIP_BYTES // source.itemsize // int(np.prod(tile)), 1)))
    padded = np.empty((*tile[:-1], tile[-1] + 64 // source.itemsize), source.dtype)
    for box in Box.whole(source.shape).tiles(tuple(tile)):
        where = box.slices
        strip = padded[Box.whole(box.shape).slices]
        strip[...] = source[where]
        target[where] = strip

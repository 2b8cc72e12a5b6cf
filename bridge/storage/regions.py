"""Writes a box into a C-ordered array that has its place in a file already."""

import numpy as np

from bridge.core.blocks import Block
from bridge.core.box import c_strides, offsets
from bridge.core.dtypes import raw
from bridge.storage.byte_sources import crc_share
from bridge.storage.store import Location


def write_region(file: Location, start: int, block: Block, data: np.ndarray, shared: bool = False) -> int:
    """Write a block of the array that begins at byte `start`, and return its share of that array's checksum.

    With `shared`, other hosts may write the bytes beside it.
    """
    shape = block.tensor.shape
    box = block.box
    strides = c_strides(shape, data.itemsize)
    cut_axes = [axis for axis, size in enumerate(box.shape) if size < shape[axis]]
    last_cut = max(cut_axes, default=0)  # from this axis on, the block's bytes are contiguous
    first = sum(low * stride for low, stride in zip(box.start, strides, strict=True))
    runs = offsets(first, box.shape[:last_cut], strides[:last_cut])
    file.write_at([start + run for run in runs], raw(data), shared)
    return crc_share(runs, raw(data), block.tensor.nbytes)

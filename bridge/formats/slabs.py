"""Writing a box into a C-ordered array that has its place in a file already."""

import os
from pathlib import Path

import numpy as np

from bridge.core.box import c_strides, offsets
from bridge.core.dtypes import raw
from bridge.core.executor import Block
from bridge.core.extents import crc_share, pwrite
from bridge.formats.checkpoint import Receipt


def write_at(file: Path, starts: list[int], data: bytes | memoryview) -> None:
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        pwrite(descriptor, starts, memoryview(data))
    finally:
        os.close(descriptor)


def write_slab(file: Path, start: int, block: Block, data: np.ndarray) -> Receipt:
    """The array begins at `start`. The receipt holds the block's share of the whole array's checksum."""
    shape, box = block.tensor.shape, block.box
    strides = c_strides(shape, data.itemsize)
    last_cut = max((axis for axis, size in enumerate(box.shape) if size < shape[axis]), default=0)
    first = sum(low * stride for low, stride in zip(box.start, strides, strict=True))
    runs = offsets(first, box.shape[:last_cut], strides[:last_cut])
    write_at(file, [start + run for run in runs], raw(data))
    return Receipt(block.name, box, crc_share(runs, raw(data), block.tensor.nbytes))

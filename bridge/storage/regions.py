"""Writing a box into a C-ordered array that has its place in a file already."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bridge.core.blocks import Block
from bridge.core.box import c_strides, offsets
from bridge.core.dtypes import raw
from bridge.storage.byte_sources import crc_share, pwrite

_FEW_RUNS = 4
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, process


def write_at(file: Path, starts: list[int], data: bytes | memoryview, shared: bool = False) -> None:
    """Write equal runs of `data` at `starts`. With `shared`, other hosts may write the bytes beside them.

    The file is never created here: one that has vanished would come back with zeros for all that was written before.
    """
    view = memoryview(data)
    flags = os.O_WRONLY
    if shared:
        # An NFS client writes back whole pages, with its stale copy of the other hosts' bytes, unless the write is
        # synchronous or under a byte-range lock. A lock spares a block of many runs from waiting for the disk at each.
        if len(starts) > _FEW_RUNS and _write_locked(file, starts, view):
            return
        flags |= os.O_DSYNC
    with _opened(file, flags) as descriptor:
        pwrite(descriptor, starts, view)


@contextmanager
def _opened(file: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(file, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_locked(file: Path, starts: list[int], data: memoryview) -> bool:
    """False, with nothing written, where the system or the file system has no such locks."""
    if not hasattr(fcntl, "F_OFD_SETLKW"):  # a process's own locks would end when any of its threads closed the file
        return False
    first = min(starts)
    end = max(starts) + data.nbytes // len(starts)
    request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, end - first, 0)
    with _opened(file, os.O_WRONLY) as descriptor:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, request)
        except OSError:
            return False
        try:
            pwrite(descriptor, starts, data)
        finally:  # a child that was forked meanwhile would hold the lock beyond our close
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
    return True


def write_region(file: Path, start: int, block: Block, data: np.ndarray, shared: bool = False) -> int:
    """The array begins at `start`. Returns the block's share of the whole array's checksum."""
    shape, box = block.tensor.shape, block.box
    strides = c_strides(shape, data.itemsize)
    last_cut = max((axis for axis, size in enumerate(box.shape) if size < shape[axis]), default=0)
    first = sum(low * stride for low, stride in zip(box.start, strides, strict=True))
    runs = offsets(first, box.shape[:last_cut], strides[:last_cut])
    write_at(file, [start + run for run in runs], raw(data), shared)
    return crc_share(runs, raw(data), block.tensor.nbytes)

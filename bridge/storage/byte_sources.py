"""Bytes that can be read at any offset: parts of files, bytes in memory, and bytes with a checksum."""

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

from zlib_ng import zlib_ng

from bridge.core import limits
from bridge.core.errors import BridgeError, Damaged
from bridge.core.extents import Extent
from bridge.core.prefetch import prefetch_extents

_BUFFER_BYTES = 1 << 20
Mismatch = Callable[[str], BridgeError]  # makes the error for a fault, in words


def runs(offsets: Sequence[int], data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each offset with its equal share of `data`."""
    length = len(data) // len(offsets)
    start = 0
    for offset in offsets:
        yield offset, data[start : start + length]
        start += length


def crc_share(offsets: Sequence[int], data: memoryview, size: int) -> int:
    """What these runs add to the CRC-32 of `size` bytes. Shares combine by XOR, in any order, on any rank."""
    if len(data) == size:
        return zlib_ng.crc32(data)
    length = len(data) // len(offsets)
    starts = range(0, len(data), length or 1)
    share = 0
    stop = 0
    for offset, start in sorted(zip(offsets, starts, strict=False)):  # to combine over a short distance is quicker
        crc = zlib_ng.crc32(data[start : start + length])
        share = zlib_ng.crc32_combine(share, crc, offset + length - stop)
        stop = offset + length
    return zlib_ng.crc32_combine(share, 0, size - stop)


class ByteSource:
    """Bytes that can be read in any order, from several threads. A subclass implements `read`.

    Attributes:
        name: What messages call them.
        size: How many there are.
        checksum: The CRC-32 that they are checked against as they are read, if there is one.
        is_remote: Whether reading them takes requests.
    """

    name: str
    size: int
    checksum: int | None = None
    is_remote = False

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Fill `out` with runs of equal length, one from each offset."""
        raise NotImplementedError

    def extents(self, offsets: Sequence[int], length: int) -> Iterator[Extent]:
        """The bytes of remote objects that reading runs of `length` at these offsets would read."""
        yield from ()

    def all_extents(self) -> Iterator[Extent]:
        """The bytes of remote objects that reading all of it would read."""
        if self.size:
            yield from self.extents([0], self.size)

    def take(self, offset: int = 0, size: int | None = None) -> bytes:
        """A short run, by default up to the end. It is for metadata, and not for tensor data."""
        return bytes(self.take_buffer(offset, size))

    def take_buffer(self, offset: int = 0, size: int | None = None) -> bytearray:
        """As `take`, in a buffer that the caller may change."""
        if size is None:
            size = self.size - offset
        window = Window(self, offset, size)
        limits.check_metadata_size(size, self.name)
        out = bytearray(size)
        if size:
            window.read([0], memoryview(out))
        return out

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or all of them if there are fewer."""
        return self.take(0, min(self.size, size))

    def scan(self) -> Iterator[memoryview]:
        """All the bytes in order, through one reused buffer."""
        buffer = memoryview(bytearray(min(self.size, _BUFFER_BYTES)))
        for offset in range(0, self.size, _BUFFER_BYTES):
            run = buffer[: self.size - offset]
            self.read([offset], run)
            yield run

    def crc(self) -> int:
        """Read every byte, and return their CRC-32."""
        crc = 0
        for data in self.scan():
            crc = zlib_ng.crc32(data, crc)
        return crc

    def use_up_to(self, stop: int) -> None:
        """Learn that a tensor ends here. A checksum then does not wait for the padding after the last one."""

    def audit(self) -> None:
        """Read every byte, and raise if that fails or a checksum does."""
        self.crc()


def prefetch(sources: Iterable[ByteSource]) -> None:
    """Fetch many short sources at once, if they are remote, since they are about to be read one by one."""
    prefetch_extents(extent for source in sources for extent in source.all_extents())


class Memory(ByteSource):
    """Bytes that are in memory already."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.size = len(data)
        self._data = memoryview(data)

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Copy the runs."""
        for offset, run in runs(offsets, out):
            run[:] = self._data[offset : offset + len(run)]


class Window(ByteSource):
    """The `size` bytes of `base` that start at `offset`."""

    def __init__(self, base: ByteSource, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > base.size:
            raise Damaged(base.name, f"it has {base.size:,} bytes, and should have {offset + size:,} or more")
        self.base = base
        self.offset = offset
        self.size = size
        self.name = base.name
        self.is_remote = base.is_remote

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Read the runs from `base`."""
        self.base.read([self.offset + offset for offset in offsets], out)

    def extents(self, offsets: Sequence[int], length: int) -> Iterator[Extent]:
        """Those of the runs in `base`."""
        return self.base.extents([self.offset + offset for offset in offsets], length)


class CachedEnds(Window):
    """Bytes whose two ends are read at once and kept, since a small zip's parser asks for them a dozen times."""

    END_BYTES = 1536

    def __init__(self, base: ByteSource) -> None:
        super().__init__(base, 0, base.size)
        length = min(self.END_BYTES, base.size)
        self._ends = {0: base.take(0, length)}
        if length < base.size:
            tail = base.size - length
            self._ends[tail] = base.take(tail, length)

    def take(self, offset: int = 0, size: int | None = None) -> bytes:
        """A short run, from memory if it lies in one of the ends."""
        if size is not None and size >= 0:
            for start, data in self._ends.items():
                skip = offset - start
                if 0 <= skip <= len(data) - size:
                    return data[skip : skip + size]
        return self.base.take(offset, size)


class Checked(ByteSource):
    """Bytes with a known CRC-32, which is checked as soon as `used` of them have been read, in whatever order."""

    def __init__(self, base: ByteSource, crc: int, used: int | None = None, mismatch: Mismatch | None = None) -> None:
        self.base = base
        self.name = base.name
        self.size = base.size
        self.checksum = crc
        self.is_remote = base.is_remote
        self._mismatch = mismatch or partial(Damaged, base.name)
        self._unread = base.size if used is None else used
        self._sum = 0
        self._last_stop = 0
        self._padding = 0
        self._lock = threading.Lock()

    def use_up_to(self, stop: int) -> None:
        """Take what follows the last tensor for padding, unless it is long, and most of the bytes."""
        self._last_stop = max(self._last_stop, stop)
        rest = self.size - self._last_stop
        padding = rest if rest <= max(self._last_stop, _BUFFER_BYTES) else 0
        self._unread += self._padding - padding
        self._padding = padding

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Read the runs, and check the sum if they are the last."""
        self.base.read(offsets, out)
        if self._unread <= 0:
            return
        share = crc_share(offsets, out, self.size)
        with self._lock:
            is_last = 0 < self._unread <= len(out)
            self._unread -= len(out)
            self._sum ^= share
        if is_last and self._padding:
            self._sum ^= Window(self.base, self.size - self._padding, self._padding).crc()
        if is_last and self._sum != self.checksum:
            self._unread = 1  # stays suspect for later readers, unless the audit passes
            self.audit()  # the sum is also off if some bytes were read twice, or padding was not
            self._unread = 0

    def extents(self, offsets: Sequence[int], length: int) -> Iterator[Extent]:
        """Those of `base`."""
        return self.base.extents(offsets, length)

    def audit(self) -> None:
        """Read every byte, and raise unless the checksum matches."""
        if self.base.crc() != self.checksum:
            raise self._mismatch("its data does not match its checksum")


class Unplaced(ByteSource):
    """The `size` bytes that lie somewhere in `around`, behind a header that is read only when they are.

    `place` reads that header, and gives the bytes.
    """

    def __init__(self, around: ByteSource, size: int, place: Callable[[], ByteSource]) -> None:
        self.name = around.name
        self.size = size
        self.is_remote = around.is_remote
        self._around = around
        self._place = cache(place)

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Find the bytes if this is the first read, and read the runs."""
        self._place().read(offsets, out)

    def extents(self, offsets: Sequence[int], length: int) -> Iterator[Extent]:
        """The header, and wherever the runs may be."""
        slack = self._around.size - self.size
        yield from self._around.extents([0], slack)
        yield from self._around.extents(offsets, length + slack)


class Stream(io.RawIOBase):
    """A byte source as a file object, for parsers that want one."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        """Always."""
        return True

    def seekable(self) -> bool:
        """Always."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move, and return the new position."""
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._source.size
        if offset < 0:
            raise OSError("seek before the start")
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, or all the rest if it is negative."""
        left = self._source.size - self._position
        if left <= 0:
            return b""
        if size < 0 or size > left:
            size = left
        data = self._source.take(self._position, size)
        self._position += len(data)
        return data

"""Runs of bytes that tensors are stored in: files, parts of files, and bytes with a checksum."""

import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from stat import S_ISREG

from zlib_ng import zlib_ng

from bridge.core import limits
from bridge.core.errors import BridgeError, Damaged

_BUFFER_BYTES = 1 << 20
Mismatch = Callable[[str], BridgeError]  # makes the error for a fault, in words


def runs(offsets: Sequence[int], data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each offset with its equal share of `data`."""
    length = len(data) // len(offsets)
    return ((offset, data[row * length : (row + 1) * length]) for row, offset in enumerate(offsets))


def crc_share(offsets: Sequence[int], data: memoryview, size: int) -> int:
    """What these runs add to the CRC-32 of `size` bytes. Shares combine by XOR, in any order, on any rank."""
    share = 0
    for offset, run in runs(offsets, data):
        share ^= zlib_ng.crc32_combine(zlib_ng.crc32(run), 0, size - offset - len(run))
    return share


class ByteSource:
    """`size` bytes that can be read in any order, from several threads."""

    name: str
    size: int
    checked = False

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Fill `out` with runs of equal length, one from each offset."""
        raise NotImplementedError

    def take(self, offset: int = 0, size: int | None = None) -> bytes:
        """A short run: metadata, not tensor data."""
        size = self.size - offset if size is None else size
        window = Window(self, offset, size)
        limits.check_metadata_size(size, self.name)
        out = bytearray(size)
        if size:
            window.read([0], memoryview(out))
        return bytes(out)

    def scan(self) -> Iterator[memoryview]:
        """All the bytes in order, through one reused buffer."""
        buffer = memoryview(bytearray(min(self.size, _BUFFER_BYTES)))
        for offset in range(0, self.size, _BUFFER_BYTES):
            self.read([offset], buffer[: self.size - offset])
            yield buffer[: self.size - offset]

    def crc(self) -> int:
        crc = 0
        for data in self.scan():
            crc = zlib_ng.crc32(data, crc)
        return crc

    def audit(self) -> None:
        """Read every byte, and raise if that fails or a checksum does."""
        self.crc()


class File(ByteSource):
    """A file as it was when this was made. Reading fails if it has changed since."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        try:
            stat = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(path.parent, f"{path.name} is missing") from None
        if not S_ISREG(stat.st_mode):
            raise Damaged(path.parent, f"{path.name} is not a regular file")
        self.size, self._stamp = stat.st_size, (stat.st_ino, stat.st_size, stat.st_mtime_ns)

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        try:
            with open(self.name, "rb", buffering=0) as file:
                complete = pread(file.fileno(), offsets, out)
                stat = os.fstat(file.fileno())
        except OSError as error:
            raise BridgeError(f"{self.name} cannot be read: {error.strerror}.") from error
        if (stat.st_ino, stat.st_size, stat.st_mtime_ns) != self._stamp:
            raise BridgeError(f"{self.name} changed while it was being read. Wait for its writer, then try again.")
        if not complete:
            raise Damaged(self.name, "it ends too early")


def pread(descriptor: int, offsets: Sequence[int], out: memoryview) -> bool:
    for offset, run in runs(offsets, out):
        while run:
            if not (count := os.preadv(descriptor, [run], offset)):
                return False
            offset, run = offset + count, run[count:]
    return True


def pwrite(descriptor: int, offsets: Sequence[int], data: memoryview) -> None:
    for offset, run in runs(offsets, data):
        while run:
            count = os.pwrite(descriptor, run, offset)
            offset, run = offset + count, run[count:]


class Memory(ByteSource):
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self._data = name, len(data), memoryview(data)

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        for offset, run in runs(offsets, out):
            run[:] = self._data[offset : offset + len(run)]


class Window(ByteSource):
    def __init__(self, base: ByteSource, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > base.size:
            raise Damaged(base.name, f"it has {base.size:,} bytes, and should have {offset + size:,} or more")
        self.base, self.offset, self.size, self.name = base, offset, size, base.name

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        self.base.read([self.offset + offset for offset in offsets], out)


class CachedEnds(Window):
    """Bytes whose two ends are read at once and kept, since a small zip's parser asks for them a dozen times."""

    _END_BYTES = 1536

    def __init__(self, base: ByteSource) -> None:
        super().__init__(base, 0, base.size)
        length = min(self._END_BYTES, base.size)
        self._ends = {start: base.take(start, length) for start in dict.fromkeys((0, base.size - length))}

    def take(self, offset: int = 0, size: int | None = None) -> bytes:
        for start, data in self._ends.items():
            if size is not None and start <= offset <= offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        return self.base.take(offset, size)


class Checked(ByteSource):
    """Bytes with a known CRC-32, which is checked as soon as `used` of them have been read, in whatever order."""

    checked = True

    def __init__(self, base: ByteSource, crc: int, used: int | None = None, mismatch: Mismatch | None = None) -> None:
        self._mismatch = mismatch or partial(Damaged, base.name)
        self.base, self.expected, self.size, self.name = base, crc, base.size, base.name
        self._unread, self._sum = base.size if used is None else used, 0
        self._lock = threading.Lock()

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        self.base.read(offsets, out)
        if self._unread > 0:
            share = crc_share(offsets, out, self.size)
            with self._lock:
                last = 0 < self._unread <= len(out)
                self._unread -= len(out)
                self._sum ^= share
            if last and self._sum != self.expected:
                self._unread = 1  # stays suspect for later readers, unless the audit passes
                self.audit()  # the sum is also off if some bytes were read twice, or padding was not
                self._unread = 0

    def audit(self) -> None:
        if self.base.crc() != self.expected:
            raise self._mismatch("its data does not match its checksum")


class Stream(io.RawIOBase):
    """An extent as a file object, for the standard library's parsers."""

    def __init__(self, extent: ByteSource) -> None:
        self.extent, self._position = extent, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.extent.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self.extent.size - self._position, 0)
        data = self.extent.take(self._position, left if size < 0 else min(size, left)) if left else b""
        self._position += len(data)
        return data

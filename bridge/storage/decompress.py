"""Compressed bytes, read in constant memory however large they are."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import IO, Any

from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.storage.byte_sources import ByteSource, Stream, pread, pwrite

_BUFFER_BYTES = 1 << 18
_CURSORS = 8


class _Cursor:
    """An open stream of unpacked bytes."""

    def __init__(self, extent: "Decompressed") -> None:
        self._extent, self.position, self._stack = extent, 0, ExitStack()
        with parsing(extent.name):
            self._stream = self._stack.enter_context(extent.unpack())

    def fill(self, out: memoryview) -> int:
        """The count falls short only at the end."""
        count, size = 0, self._extent.stated_size
        with parsing(self._extent.name, self._extent.undecodable):
            while count < len(out) and (more := self._stream.readinto(out[count:])):
                count += more
            self.position += count
            is_over = size is not None and (self.position > size or (self.position == size and self._stream.read(1)))
        if is_over or (count < len(out) and size not in (None, self.position)):
            raise Damaged(self._extent.name, f"a compressed chunk does not unpack to its {size:,} bytes")
        return count


class _Workspace:
    """What is kept while one tensor's chunks are read: a few open streams, and a nameless temporary file."""

    def __init__(self) -> None:
        self.cursors: dict[ByteSource, _Cursor] = {}
        self.places: dict[ByteSource, tuple[int, int]] = {}
        self.lock = threading.Lock()

    @cached_property
    def file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=0)

    def __del__(self) -> None:
        if "file" in vars(self):
            self.file.close()


@lru_cache(maxsize=8)
def _workspace(owner: object) -> _Workspace:
    return _Workspace()


def release_workspaces() -> None:
    _workspace.cache_clear()


class Decompressed(ByteSource):
    """Read in order, the bytes are unpacked straight into place. Otherwise they go once to a temporary file.

    Chunks with one `owner` share that file.
    """

    def __init__(
        self,
        name: str,
        unpack: Callable[[], Any],
        size: int | None,
        owner: object,
        undecodable: tuple[type[Exception], ...] = (),
    ) -> None:
        self.undecodable = undecodable
        self.name, self.unpack, self.stated_size, self._owner = name, unpack, size, owner
        self.size = self._spilled(_workspace(owner))[1] if size is None else size

    def scan(self) -> Iterator[memoryview]:
        cursor, buffer = _Cursor(self), memoryview(bytearray(_BUFFER_BYTES))
        while count := cursor.fill(buffer):
            yield buffer[:count]

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        space = _workspace(self._owner)
        if len(offsets) == 1 and self not in space.places:
            cursor = space.cursors.pop(self, None)
            if offsets[0] == 0 and (len(out) == self.size or len(space.cursors) < _CURSORS):
                cursor = _Cursor(self)
            if cursor and cursor.position == offsets[0]:
                cursor.fill(out)
                if cursor.position < self.size:
                    space.cursors[self] = cursor
                return
        start, _ = self._spilled(space)
        pread(space.file.fileno(), [start + offset for offset in offsets], out)

    def _spilled(self, space: _Workspace) -> tuple[int, int]:
        with space.lock:
            if self not in space.places:
                try:
                    start = end = space.file.seek(0, os.SEEK_END)
                    for data in self.scan():
                        pwrite(space.file.fileno(), [end], data)
                        end += len(data)
                except OSError as error:
                    raise BridgeError(
                        f"{self.name} cannot be unpacked in {tempfile.gettempdir()}: {error.strerror}. "
                        "Set TMPDIR to a disk with room for the largest tensors."
                    ) from error
                space.places[self] = start, end - start
            return space.places[self]


def unzstd(packed: ByteSource, size: int | None, owner: object) -> ByteSource:
    import zstandard

    def unpack() -> Any:
        stream: Any = Stream(packed)
        return zstandard.ZstdDecompressor().stream_reader(stream, read_size=_BUFFER_BYTES, read_across_frames=True)

    return Decompressed(packed.name, unpack, size, owner, (zstandard.ZstdError,))

"""Compressed bytes, read in constant memory however large they are."""

import gzip
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from typing import IO, Any, cast

from bridge.core.budget import most_threads
from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.extents import Extent
from bridge.storage.byte_sources import ByteSource, Stream
from bridge.storage.local import pread
from bridge.storage.local_writes import pwrite

_BUFFER_BYTES = 1 << 18
_MOST_CURSORS = 8  # for one tensor
_FEWEST_WORKSPACES = 8  # that one checkpoint keeps, or else one for each thread

OpenStream = Callable[[], AbstractContextManager[Any]]  # gives a file object of decompressed bytes


class _Cursor:
    """An open stream of decompressed bytes, and how far it has been read."""

    def __init__(self, source: "Decompressed") -> None:
        self.position = 0
        self._source = source
        self._stack = ExitStack()
        with parsing(source.name):
            self._stream = self._stack.enter_context(source.open_stream())

    def fill(self, out: memoryview) -> int:
        """Read on into `out`, and return the count. It falls short only at the end."""
        count = 0
        with parsing(self._source.name, self._source.undecodable):
            while count < len(out):
                more = self._stream.readinto(out[count:])
                if not more:
                    break
                count += more
            self.position += count
            self._check_size(has_ended=count < len(out))
        return count

    def _check_size(self, has_ended: bool) -> None:
        size = self._source.stated_size
        if size is None:
            return
        is_short = has_ended and self.position < size
        has_more = self.position == size and self._stream.read(1)
        if is_short or has_more or self.position > size:
            raise Damaged(self._source.name, f"a compressed chunk does not unpack to its {size:,} bytes")


class _Workspace:
    """What is kept while one tensor's chunks are read: a few open streams, and a nameless temporary file."""

    def __init__(self, owner: Hashable) -> None:  # `owner` is only its key in the cache of `Workspaces`
        self.cursors: dict[ByteSource, _Cursor] = {}
        self.spilled: dict[ByteSource, tuple[int, int]] = {}  # where each chunk starts in the file, and its size
        self.lock = threading.Lock()
        self._file: IO[bytes] | None = None

    @property
    def file(self) -> IO[bytes]:
        """The temporary file. It is first asked for under `lock`."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        return self._file

    def __del__(self) -> None:
        # A thread may still be reading when its workspace is dropped from the cache, so the last reference closes it.
        if self._file is not None:
            self._file.close()


class Workspaces:
    """The streams and temporary files of one open checkpoint, for the few tensors that were read last."""

    def __init__(self) -> None:
        self._recent = lru_cache(maxsize=max(_FEWEST_WORKSPACES, most_threads()))(_Workspace)

    def of(self, owner: Hashable) -> _Workspace:
        """The workspace that the chunks of `owner` share."""
        return self._recent(owner)

    def release(self) -> None:
        """Close them all. A later read opens what it needs again."""
        self._recent.cache_clear()


class Decompressed(ByteSource):
    """Compressed bytes. Read in order, they go straight into place; otherwise they go once to a temporary file.

    Args:
        compressed: The bytes that `open_stream` reads.
        open_stream: Starts decompressing from the beginning.
        size: The decompressed size. If it is None, the bytes are decompressed at once to learn it.
        workspaces: Those of the checkpoint.
        owner: Stands for the tensor. Chunks with one owner share a temporary file.
        undecodable: What the codec raises for damaged data.
    """

    def __init__(
        self,
        compressed: ByteSource,
        open_stream: OpenStream,
        size: int | None,
        workspaces: Workspaces,
        owner: Hashable,
        undecodable: tuple[type[Exception], ...] = (),
    ) -> None:
        self.name = compressed.name
        self.is_remote = compressed.is_remote
        self._compressed = compressed
        self.open_stream = open_stream
        self.stated_size = size
        self.undecodable = undecodable
        self._workspaces = workspaces
        self._owner = owner
        if size is None:
            _, size = self._spill(workspaces.of(owner))
        self.size = size

    def scan(self) -> Iterator[memoryview]:
        """All the bytes in order, with no temporary file."""
        cursor = _Cursor(self)
        buffer = memoryview(bytearray(_BUFFER_BYTES))
        while count := cursor.fill(buffer):
            yield buffer[:count]

    def read(self, offsets: Sequence[int], out: memoryview) -> None:
        """Fill `out` with runs of equal length, one from each offset."""
        workspace = self._workspaces.of(self._owner)
        can_stream = len(offsets) == 1 and self not in workspace.spilled
        if can_stream and self._stream(workspace, offsets[0], out):
            return
        start, _ = self._spill(workspace)
        pread(workspace.file.fileno(), [start + offset for offset in offsets], out)

    def extents(self, offsets: Sequence[int], length: int) -> Iterator[Extent]:
        """All the compressed bytes, whichever runs are read."""
        return self._compressed.all_extents()

    def _stream(self, workspace: _Workspace, offset: int, out: memoryview) -> bool:
        """Decompress straight into `out`, if the run starts the data or follows the last one read."""
        cursor = workspace.cursors.pop(self, None)
        has_room = len(out) == self.size or len(workspace.cursors) < _MOST_CURSORS
        if offset == 0 and has_room:
            cursor = _Cursor(self)
        if cursor is None or cursor.position != offset:
            return False
        cursor.fill(out)
        if cursor.position < self.size:
            workspace.cursors[self] = cursor
        return True

    def _spill(self, workspace: _Workspace) -> tuple[int, int]:
        """The start and the size of these bytes in the temporary file, to which they are written once."""
        with workspace.lock:
            if self not in workspace.spilled:
                try:
                    workspace.spilled[self] = self._append_to(workspace.file)
                except OSError as error:
                    raise BridgeError(
                        f"{self.name} cannot be unpacked in {tempfile.gettempdir()}: {error.strerror}. "
                        "Set TMPDIR to a disk with room for the largest tensors."
                    ) from error
            return workspace.spilled[self]

    def _append_to(self, file: IO[bytes]) -> tuple[int, int]:
        start = file.seek(0, os.SEEK_END)
        size = 0
        for data in self.scan():
            pwrite(file.fileno(), [start + size], data)
            size += len(data)
        return start, size


class _Feed:
    """Gives a decompressor its input through one buffer, which it has used up whenever it asks for more."""

    def __init__(self, compressed: ByteSource) -> None:
        self._runs = compressed.scan()

    def read(self, size: int) -> memoryview | bytes:
        """The next bytes, however many were asked for, or none at the end."""
        return next(self._runs, b"")


def unzstd(compressed: ByteSource, size: int | None, workspaces: Workspaces, owner: Hashable) -> ByteSource:
    """The bytes that zstd frames stand for. The other arguments are those of `Decompressed`."""
    import zstandard

    def open_stream() -> AbstractContextManager[Any]:
        stream = cast(IO[bytes], _Feed(compressed))
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)

    return Decompressed(compressed, open_stream, size, workspaces, owner, (zstandard.ZstdError,))


def gunzip(compressed: ByteSource, size: int | None, workspaces: Workspaces, owner: Hashable) -> ByteSource:
    """The bytes that a gzip stream stands for. The other arguments are those of `Decompressed`."""

    def open_stream() -> AbstractContextManager[Any]:
        return gzip.GzipFile(fileobj=cast(IO[bytes], Stream(compressed)), mode="rb")

    return Decompressed(compressed, open_stream, size, workspaces, owner, (gzip.BadGzipFile,))

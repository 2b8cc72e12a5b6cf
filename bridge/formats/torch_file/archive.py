"""Reads one `torch.save` file, zip or legacy. DCP stores each of its items as one, too."""

import zipfile
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.extents import Extent
from bridge.core.prefetch import prefetch_extents
from bridge.formats.manifest import Manifest
from bridge.formats.pickles import inert
from bridge.formats.pickles.objects import Interpreter, Storage
from bridge.formats.zips.directory import Directory
from bridge.formats.zips.headers import ZIP_MAGIC
from bridge.storage.byte_sources import ByteSource, CachedEnds, Checked, Memory, Unplaced, Window
from bridge.storage.decompress import Decompressed, Workspaces
from bridge.storage.store import Location

_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%d" % _LEGACY_NUMBER)  # from protocol 2 on, and before
PICKLE = "data.pkl"
_HEADER_BYTES = 16 << 10
_COUNT_BYTES = 8  # before each storage of a legacy file


class Archive(NamedTuple):
    """What a torch.save file holds.

    Attributes:
        value: The saved value, with lazy tensors.
        manifest: Its bridge.json, if we wrote it.
        trailing_bytes: How much follows the value in a legacy file, which may be one of several saved into it in turn.
    """

    value: Any
    manifest: Manifest | None = None
    trailing_bytes: int = 0


def is_archive(file: ByteSource) -> bool:
    """Whether it begins as torch.save's output does."""
    head = file.head(32)
    return head.startswith(ZIP_MAGIC) or any(magic in head for magic in _LEGACY_MAGICS)


def read(file: ByteSource, workspaces: Workspaces, unopened: Collection[str] = ()) -> Archive:
    """Read the pickle, and none of the tensors' data.

    `workspaces` serve a zip that was compressed afterwards. Objects of the classes in `unopened` are not interpreted.
    """
    with parsing(file.name):
        cached = CachedEnds(file)
        if not is_archive(cached):
            raise BridgeError(
                f"{file.name} holds an item that torch.save did not write. If a trainer's own DCP planner or writer "
                "saved it, save it again with torch's. If not, copy the checkpoint again."
            )
        if cached.take(0, 4) == ZIP_MAGIC:
            return _ZipReader(cached, workspaces).read(Interpreter(unopened))
        return _LegacyReader(file).read(Interpreter(unopened))


def read_value(file: ByteSource, workspaces: Workspaces) -> Any:
    """The saved value alone."""
    return read(file, workspaces).value


def prefetch_headers(folder: Location, names: Iterable[str]) -> None:
    """Fetch at once the pickles and the directories of files in a bucket, which are about to be read one by one."""
    if not folder.store.is_remote:
        return
    files = [(folder / name).open() for name in names if (folder / name).is_file()]
    extents: list[Extent] = []
    for file in files:
        length = min(_HEADER_BYTES, file.size)
        extents += file.extents([0, file.size - length], length)
    prefetch_extents(extents)


def checksums(file: ByteSource) -> dict[str, int] | None:
    """The CRC-32 of the pickle and of each storage, if it has them. That tells a copy without reading its pickle."""
    if file.head(4) != ZIP_MAGIC:
        return None
    with parsing(file.name):
        crcs = {info.filename.partition("/")[2]: info.CRC for info in Directory(file).records}
    if not crcs.get(PICKLE):
        return None
    return {name: crc for name, crc in crcs.items() if name == PICKLE or name.startswith("data/")}


class _ZipReader:
    """Reads the format of torch 1.6 and later: a zip with a pickle, and a record for each storage."""

    def __init__(self, cached: CachedEnds, workspaces: Workspaces) -> None:
        self._cached = cached
        self._file = cached.base
        self._workspaces = workspaces
        self._storages: dict[str, Storage] = {}
        self._zip = Directory(cached)
        self._records = {info.filename.partition("/")[2]: info for info in self._zip.records}

    def read(self, interpret: Interpreter) -> Archive:
        """The value, and the bridge.json if there is one."""
        name = self._file.name
        if "constants.pkl" in self._records or PICKLE not in self._records:
            raise BridgeError(f"{name} is a zip file, but no torch.save checkpoint. Save a state dict instead.")
        if "byteorder" in self._records and self._record("byteorder").take() != b"little":
            raise _big_endian(name)
        value = interpret(inert.load(self._record(PICKLE).take_buffer(), storage=self._storage))
        if Manifest.FILE not in self._records:
            return Archive(value)
        text = self._record(Manifest.FILE).take()
        return Archive(value, Manifest.parse_inside(text, name))

    def _storage(self, identity: tuple) -> Storage:
        _, kind, key, *_ = identity
        if key not in self._storages:
            self._storages[key] = Storage.of(kind)
            self._storages[key].source = self._record(f"data/{key}")
        return self._storages[key]

    def _record(self, name: str) -> ByteSource:
        info = self._records[name]
        is_storage = name.startswith("data/")
        data: ByteSource
        if info.compress_type == zipfile.ZIP_STORED and is_storage and self._file.is_remote:
            data = self._unplaced(info)
        elif info.compress_type == zipfile.ZIP_STORED:
            data = self._stored(info, is_storage)
        else:
            open_stream = partial(self._zip.open, info)
            data = Decompressed(self._zip.around(info), open_stream, info.file_size, self._workspaces, owner=info)
        if not self._records[PICKLE].CRC:  # torch can be told to leave the checksums out
            return data
        return Checked(data, info.CRC)

    def _unplaced(self, info: zipfile.ZipInfo) -> ByteSource:
        """A storage whose header, which would take a request of its own, is read with its data."""

        def place() -> ByteSource:
            with parsing(self._file.name):
                return self._stored(info, is_storage=True)

        return Unplaced(self._zip.around(info), info.file_size, place)

    def _stored(self, info: zipfile.ZipInfo, is_storage: bool) -> ByteSource:
        start = self._zip.data_start(info)
        if is_storage:
            return Window(self._file, start, info.file_size)
        return Memory(self._file.name, self._cached.take(start, info.file_size))


class _LegacyReader:
    """Reads the format before the zip: five pickles, and then each storage after its length."""

    def __init__(self, file: ByteSource) -> None:
        self._file = file
        self._position = 0
        self._storages: dict[str, Storage] = {}
        self._counts: dict[str, int] = {}

    def read(self, interpret: Interpreter) -> Archive:
        """The value, and how much follows it."""
        self._next_pickle()  # the magic number
        self._next_pickle()  # the version
        system = self._next_pickle()
        value = self._next_pickle()
        keys = self._next_pickle()
        if not system["little_endian"]:
            raise _big_endian(self._file.name)
        for key in keys:
            self._storages[key].source = self._next_storage(key)
        return Archive(interpret(value), trailing_bytes=self._file.size - self._position)

    def _next_storage(self, key: str) -> ByteSource:
        """The pickle has its length too, so in a bucket the one before the data is only checked, as that is read."""
        count = self._counts[key]
        size = count * self._storages[key].dtype.itemsize
        record = Window(self._file, self._position, _COUNT_BYTES + size)
        self._position += record.size

        def place() -> ByteSource:
            if int.from_bytes(record.take(0, _COUNT_BYTES), "little") != count:
                raise Damaged(self._file.name, f"its storage {key} does not have the length that its pickle gives")
            return Window(record, _COUNT_BYTES, size)

        return Unplaced(record, size, place) if self._file.is_remote else place()

    def _next_pickle(self) -> Any:
        """Nothing says how long a pickle is, so more and more is read until it ends."""
        size = 1 << 12
        while True:
            data = self._file.take(self._position, min(size, self._file.size - self._position))
            try:
                self._position += inert.length(data)
                return inert.load(data, storage=self._storage)
            except EOFError:
                if len(data) < size:
                    raise
                size *= 4
                limits.check_metadata_size(size, self._file.name)

    def _storage(self, identity: tuple) -> Any:
        if identity[0] == "module":
            return identity[1]
        if len(identity) > 5 and identity[5] is not None:
            raise BridgeError(
                f"{self._file.name} uses the storage views of torch 0.3. Load and save it with torch first."
            )
        _, kind, key, _, count, *_ = identity
        self._counts.setdefault(key, count)
        return self._storages.setdefault(key, Storage.of(kind))


def _big_endian(name: str) -> BridgeError:
    return BridgeError(f"{name} is big-endian. Load and save it with torch on this machine first.")

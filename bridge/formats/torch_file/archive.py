"""One `torch.save` file, zip or legacy. DCP stores each of its items as one, too."""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from zlib_ng import zlib_ng

from bridge.core import limits
from bridge.core.errors import BridgeError, parsing
from bridge.core.tensor import LazyTensor
from bridge.formats.manifest import Manifest
from bridge.formats.pickles import emit, inert
from bridge.formats.pickles.objects import Interpreter, Storage
from bridge.storage.byte_sources import ByteSource, CachedEnds, Checked, Memory, Stream, Window
from bridge.storage.decompress import Decompressed

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%d" % _LEGACY_NUMBER)  # from protocol 2 on, and before
_LOCAL_HEADER = struct.Struct("<4s5H3L2H")
_ALIGNMENT = 64


def is_archive(extent: ByteSource) -> bool:
    """Whether it begins as torch.save's output does."""
    head = extent.take(0, min(extent.size, 32))
    return head.startswith(ZIP_MAGIC) or any(magic in head for magic in _LEGACY_MAGICS)


def read(extent: ByteSource) -> tuple[Any, Manifest]:
    """The saved value, with lazy tensors."""
    with parsing(extent.name):
        if not is_archive(framed := CachedEnds(extent)):
            raise BridgeError(
                f"{extent.name} holds an item that torch.save did not write. If a trainer's own DCP planner or writer "
                "saved it, save it again with torch's. If not, copy the checkpoint again."
            )
        if framed.take(0, 4) == ZIP_MAGIC:
            return _read_zip(extent, framed)
        return _read_legacy(extent)[0], Manifest()


def trailing_bytes(extent: ByteSource) -> int:
    """How much follows the value in a legacy file, which may be one of several saved into it in turn."""
    with parsing(extent.name):
        return 0 if extent.take(0, 4) == ZIP_MAGIC else extent.size - _read_legacy(extent)[1]


@contextmanager
def _unzip(extent: ByteSource, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    stream: Any = Stream(extent)
    with zipfile.ZipFile(stream) as archive, archive.open(info) as entry:
        yield entry


def _read_zip(extent: ByteSource, framed: CachedEnds) -> tuple[Any, Manifest]:
    stream: Any = Stream(framed)
    with zipfile.ZipFile(stream) as archive:
        entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def entry(name: str) -> ByteSource:
        info = entries[name]
        data: ByteSource
        if info.compress_type == zipfile.ZIP_STORED:
            *_, name_length, extra_length = _LOCAL_HEADER.unpack(framed.take(info.header_offset, _LOCAL_HEADER.size))
            data = Window(extent, info.header_offset + _LOCAL_HEADER.size + name_length + extra_length, info.file_size)
            if not name.startswith("data/"):
                data = Memory(extent.name, framed.take(data.offset, data.size))
        else:
            data = Decompressed(extent.name, partial(_unzip, extent, info), info.file_size, info)
        return Checked(data, info.CRC) if entries["data.pkl"].CRC else data  # torch can be told to leave CRCs out

    def storage(identity: tuple) -> Storage:
        _, kind, key, *_ = identity
        if key not in storages:
            storages[key] = Storage.of(kind)
            storages[key].source = entry(f"data/{key}")
        return storages[key]

    if "constants.pkl" in entries or "data.pkl" not in entries:
        raise BridgeError(f"{extent.name} is a zip file, but no torch.save checkpoint. Save a state dict instead.")
    if "byteorder" in entries and entry("byteorder").take() != b"little":
        raise BridgeError(f"{extent.name} is big-endian. Load and save it with torch on this machine first.")
    storages: dict[str, Storage] = {}
    value = Interpreter()(inert.load(entry("data.pkl").take(), storage=storage))
    if Manifest.FILE in entries:
        return value, Manifest.parse(entry(Manifest.FILE).take(), f"{Manifest.FILE} in {extent.name}")
    return value, Manifest()


def _read_legacy(extent: ByteSource) -> tuple[Any, int]:
    """The value, and where it ends.

    The file has five pickles (magic, version, system, the value, storage keys), and then each storage after its length.
    """
    at = 0
    storages: dict[str, Storage] = {}

    def storage(identity: tuple) -> Any:
        if identity[0] == "module":
            return identity[1]
        if len(identity) > 5 and identity[5] is not None:
            raise BridgeError(f"{extent.name} uses the storage views of torch 0.3. Load and save it with torch first.")
        return storages.setdefault(identity[2], Storage.of(identity[1]))

    def next_pickle() -> Any:
        nonlocal at
        size = 1 << 12
        while True:
            data = extent.take(at, min(size, extent.size - at))
            try:
                at += inert.length(data)
                return inert.load(data, storage=storage)
            except EOFError:
                if len(data) < size:
                    raise
                limits.check_metadata_size(size := size * 4, extent.name)

    _, _, system, value, keys = (next_pickle() for _ in range(5))
    if not system["little_endian"]:
        raise BridgeError(f"{extent.name} is big-endian. Load and save it with torch on this machine first.")
    for key in keys:
        size = int.from_bytes(extent.take(at, 8), "little") * storages[key].dtype.itemsize
        storages[key].source = Window(extent, at + 8, size)
        at += 8 + size
    return Interpreter()(value), at


class Layout:
    """Where everything lies in the zip that `torch.save(value)` would write, known before any tensor is read."""

    def __init__(self, value: Any, manifest: Manifest | None = None) -> None:
        keys: dict[LazyTensor, str] = {}
        pickled = emit.dumps(value, lambda tensor: keys.setdefault(tensor, str(len(keys))))
        self._records: dict[str, bytes | LazyTensor] = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
        if manifest:
            self._records[Manifest.FILE] = manifest.dumps().encode()
        self._records |= {f"data/{key}": tensor for tensor, key in keys.items()}

        self.starts: dict[LazyTensor, int] = {}
        *_, (offset, directory) = self.frame(dict.fromkeys(keys, 0))
        self.size = offset + len(directory)

    def frame(self, crcs: Mapping[LazyTensor, int]) -> Iterator[tuple[int, bytes]]:
        """All but the tensors' data, as bytes with their offsets. Sizes are always in zip64 form."""
        at, directory, unknown = 0, bytearray(), 0xFFFFFFFF
        for short_name, content in self._records.items():
            name = f"archive/{short_name}".encode()
            known = content if isinstance(content, bytes) else b""
            size, crc = (
                (len(known), zlib_ng.crc32(known)) if isinstance(content, bytes) else (content.nbytes, crcs[content])
            )
            common = (45, 0, zipfile.ZIP_STORED, 0, 33, crc, unknown, unknown, len(name))
            padding = -(at + _LOCAL_HEADER.size + len(name) + 24) % _ALIGNMENT
            extra = struct.pack("<2H2Q2sH", 1, 16, size, size, b"FB", padding) + bytes(padding)
            header = _LOCAL_HEADER.pack(ZIP_MAGIC, *common, len(extra)) + name + extra
            yield at, header + known
            directory += struct.pack("<4s6H3L5H2L", b"PK\x01\x02", 45, *common, 28, 0, 0, 0, 0, unknown)
            directory += name + struct.pack("<2H3Q", 1, 24, size, size, at)
            if isinstance(content, LazyTensor):
                self.starts[content] = at + len(header)
            at += len(header) + size
        count, length = len(self._records), len(directory)
        directory += struct.pack("<4sQ2H2L4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, length, at)
        directory += struct.pack("<4sLQL", b"PK\x06\x07", 0, at + length, 1)
        short = min(count, 0xFFFF)
        directory += struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, short, short, length, min(at, unknown), 0)
        yield at, bytes(directory)

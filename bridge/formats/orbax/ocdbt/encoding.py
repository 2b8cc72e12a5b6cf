"""What a manifest and a node have in common: an envelope with a checksum, and a body that is laid out in columns."""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import google_crc32c

from bridge.core.errors import Damaged, parsing
from bridge.storage.byte_sources import ByteSource

MANIFEST = "manifest.ocdbt"
MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
NODE_MAGIC = bytes.fromhex("0cdb20de")
SINGLE_MANIFEST = 0
NUMBERED_MANIFESTS = 1
UNCOMPRESSED = 0
ZSTD = 1
INLINE = 0
INDIRECT = 1
NOWHERE = 2**64 - 1  # the offset and the length of an empty tree's root
UUID_BYTES = 16

_VERSION = 0
_HEADER = struct.Struct("<4sQBB")  # the magic number, the whole length, the version and the compression
_FOOTER = struct.Struct("<I")
_VARINT_BITS = 64
_MOST_BODY_BYTES = 256 << 20  # Orbax allows a node 100 MB
_UNPACKING_STEP = 1 << 20


class Extent(NamedTuple):
    """Where a value or a node lies: a data file, by its name in the database's folder, and a run of its bytes."""

    file: str
    offset: int
    length: int


def seal(magic: bytes, body: bytes) -> bytes:
    """A body in its envelope."""
    length = _HEADER.size + len(body) + _FOOTER.size
    data = _HEADER.pack(magic, length, _VERSION, UNCOMPRESSED) + body
    return data + _FOOTER.pack(google_crc32c.value(data))


def unseal(magic: bytes, source: ByteSource) -> "Columns":
    """The body in an envelope, once its length and checksum are found right."""
    if not _HEADER.size + _FOOTER.size <= source.size <= _MOST_BODY_BYTES:
        raise Damaged(source.name, f"a part of its index cannot have {source.size:,} bytes")
    data = source.take()
    found_magic, length, version, compression = _HEADER.unpack_from(data)
    if found_magic != magic:
        raise Damaged(source.name, "it does not hold the OCDBT index that it should")
    if length != len(data):
        raise Damaged(source.name, f"a part of its index has {len(data):,} bytes, and should have {length:,}")
    (crc,) = _FOOTER.unpack(data[-_FOOTER.size :])
    if google_crc32c.value(data[: -_FOOTER.size]) != crc:
        raise Damaged(source.name, "its index does not match its checksum")
    if version != _VERSION or compression not in (UNCOMPRESSED, ZSTD):
        raise ValueError(f"OCDBT version {version} with compression {compression} is not known")

    body = data[_HEADER.size : -_FOOTER.size]
    if compression == ZSTD:
        body = _unzstd(body, source.name)
    return Columns(source.name, body)


def _unzstd(compressed: bytes, name: str) -> bytes:
    """Unpacked by steps, since the size that a frame states cannot be trusted."""
    import zstandard

    body = bytearray()
    with parsing(name, (zstandard.ZstdError,)):
        stream = zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True)
        while piece := stream.read(_UNPACKING_STEP):
            body += piece
            if len(body) > _MOST_BODY_BYTES:
                raise Damaged(name, f"a part of its index unpacks to more than {_MOST_BODY_BYTES:,} bytes")
    return bytes(body)


def varints(numbers: Iterable[int]) -> bytes:
    """A column of numbers, in groups of seven bits with the lowest first."""
    data = bytearray()
    for number in numbers:
        while number > 0x7F:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def front_coded(names: Sequence[bytes], between: bytes = b"") -> bytes:
    """Sorted names: how many, what each shares with the one before, the lengths of the rests, `between`, the rests."""
    shared = list(starmap(_shared_length, pairwise([b"", *names])))
    rests = [name[length:] for name, length in zip(names, shared, strict=True)]
    return varints([len(names), *shared[1:], *map(len, rests)]) + between + b"".join(rests)


def _shared_length(first: bytes, second: bytes) -> int:
    """How many bytes the two begin with alike. As big-endian numbers, their XOR begins with that many zero bytes."""
    length = min(len(first), len(second))
    differing = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (differing.bit_length() + 7) // 8


class Columns:
    """Reads a body from its start to its end. Raises `Damaged` if more is asked for than it holds."""

    def __init__(self, name: str, body: bytes) -> None:
        self.name = name
        self._body = body
        self._position = 0

    def take(self, size: int) -> bytes:
        """The next bytes."""
        start = self._position
        self._position += size
        if self._position > len(self._body):
            raise Damaged(self.name, "a part of its index ends too soon")
        return self._body[start : self._position]

    def byte(self) -> int:
        """The next byte."""
        return self.take(1)[0]

    def varint(self) -> int:
        """The next number."""
        number = 0
        for shift in range(0, _VARINT_BITS, 7):
            byte = self.byte()
            number |= (byte & 0x7F) << shift
            if byte <= 0x7F:
                return number
        raise Damaged(self.name, "its index has a number of more than 64 bits")

    def varints(self, count: int) -> list[int]:
        """The next column of numbers."""
        start = self._position
        small = self.take(count)
        if small.isascii():  # most columns have one byte for each number
            return list(small)
        self._position = start
        return [self.varint() for _ in range(count)]

    def strings(self, lengths: Sequence[int]) -> list[bytes]:
        """The next column of byte strings."""
        data = self.take(sum(lengths))
        return [data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]

    def names(self, shared: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        """The next column of byte strings, each after the bytes that it shares with the one before."""
        names = []
        name = b""
        for kept, rest in zip(shared, self.strings(lengths), strict=True):
            if kept > len(name):
                raise Damaged(self.name, "a name in its index shares more with the one before than that has")
            name = name[:kept] + rest
            names.append(name)
        return names

    def end(self) -> None:
        """Raise unless all has been read."""
        if self._position != len(self._body):
            raise Damaged(self.name, "a part of its index goes on after its end")

"""The msgpack file of early Orbax releases, which holds the tree and, if they were aggregated, its arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.errors import BridgeError, parsing
from bridge.core.tensor import NumpyTensor
from bridge.core.tree import walk
from bridge.core.values import Pickled, Refused
from bridge.storage.byte_sources import ByteSource

FILE = "checkpoint"
_PLACEHOLDER = "PLACEHOLDER://"
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # msgpack extension codes
# msgpack's first bytes: of a map that is not empty, with the length of its header, and of text.
_MAP_HEADER_BYTES = {**dict.fromkeys(range(0x81, 0x90), 1), 0xDE: 3, 0xDF: 5}
_TEXT = (*range(0xA0, 0xC0), 0xD9, 0xDA)


def is_aggregate(file: ByteSource) -> bool:
    """Whether it begins as a msgpack map with a key of text does."""
    head = file.head(6)
    if not head or head[0] not in _MAP_HEADER_BYTES:
        return False
    key_start = _MAP_HEADER_BYTES[head[0]]
    return key_start < len(head) and head[key_start] in _TEXT


def read(file: ByteSource, array: Callable[[str], Any]) -> Any:
    """The tree. `array(name)` opens a leaf that the file has only a placeholder for."""
    if file.size > limits.METADATA_BYTES:
        raise BridgeError(
            f"{file.name} is the msgpack file of an early Orbax, which must be read whole, and it is over 1 GiB. "
            "Restore it with Orbax and save it again."
        )

    def opened(_: tuple, leaf: Any) -> Any:
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
            return array(leaf.removeprefix(_PLACEHOLDER))
        return leaf

    with parsing(file.name, undecodable=(ValueError,)):
        tree = _unpacked(file.take())
    return walk(opened, tree)


def _unpacked(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, ext_hook=_extension, strict_map_key=False)


def _extension(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return tuple(_unpacked(data))
    if code == _COMPLEX:
        return Pickled("builtins.complex", tuple(_unpacked(data)))
    if code not in (_ARRAY, _SCALAR):
        return Refused(f"has the msgpack extension {code}, which is not supported")
    shape, dtype, buffer = _unpacked(data)
    if dtype not in dtypes.IN_JAX:
        return Refused(f"has the dtype {dtype}, which is not supported")
    array = np.frombuffer(buffer, dtypes.by_name(dtype)).reshape(shape)
    return array[()] if code == _SCALAR else NumpyTensor(array)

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


def is_aggregate(file: ByteSource) -> bool:
    """Whether it begins as a msgpack map with a key of text does."""
    head = file.take(0, min(file.size, 6))
    if len(head) < 2:
        return False
    key_at = 1 if 0x81 <= head[0] <= 0x8F else {0xDE: 3, 0xDF: 5}.get(head[0], len(head))
    return key_at < len(head) and (0xA0 <= head[key_at] <= 0xBF or head[key_at] in (0xD9, 0xDA))


def read(file: ByteSource, array: Callable[[str], Any]) -> Any:
    """The tree. `array(name)` opens a leaf that the file has only a placeholder for."""
    if file.size > limits.METADATA_BYTES:
        raise BridgeError(
            f"{file.name} is the msgpack file of an early Orbax, which must be read whole, and it is over 1 GiB. "
            "Restore it with Orbax and save it again."
        )

    def opened(_: tuple, leaf: Any) -> Any:
        is_placeholder = isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER)
        return array(leaf.removeprefix(_PLACEHOLDER)) if is_placeholder else leaf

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

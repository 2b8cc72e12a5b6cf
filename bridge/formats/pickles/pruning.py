"""Takes out of a large pickle the memo entries that nothing refers to, as `pickletools.optimize` does.

A pickler has the unpickler remember every object, so nothing is freed until the end. For the metadata of a large DCP
checkpoint, that is gigabytes. It has a hundred million opcodes too, so NumPy steps through all its frames side by side.
"""

import pickle
import pickletools
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_FRAME_HEADER_BYTES = 9
_FRAMES_AT_ONCE = 256
_LONGEST_FRAME = 1 << 17  # a pickler ends one soon after 64 KiB
_STEPS_BETWEEN_CHECKS = 256
_LONGEST_OPCODE = 255
_LOOKUPS_AT_ONCE = 1 << 16  # so that their temporary array stays in the cache
_SHORT_INDEXES = 256  # those that BINGET can have. They are all kept, so that it needs no change.
# These end a frame, choose their own place in the memo, or look up a global by number.
_NOT_FOLLOWED = ("FRAME", "STOP", "BINPUT", "LONG_BINPUT", "EXT1", "EXT2", "EXT4")


class _Stretch(NamedTuple):
    """Some frames in a row.

    Attributes:
        start: The offset of the first one's header.
        stop: The offset after the last one.
        headers: Where each one's header is, counted from `start`.
        puts: Where each MEMOIZE is, likewise.
        gets: Where the index of each LONG_BINGET is, likewise.
    """

    start: int
    stop: int
    headers: np.ndarray
    puts: np.ndarray
    gets: np.ndarray


def prune(data: bytearray) -> bool:
    """Prune a pickle in place. False, with nothing changed, unless it is all frames of short, binary opcodes.

    None of those can ask for memory out of proportion to the pickle.
    """
    edges = _frame_edges(data)
    stretches = []
    for first in range(0, len(edges) - 1, _FRAMES_AT_ONCE):
        stretch = _scan(data, edges[first : first + _FRAMES_AT_ONCE + 1])
        if stretch is None:
            return False
        stretches.append(stretch)
    is_used = _used_entries(data, stretches)
    if not stretches or is_used is None:
        return False

    stop = edges[0]
    for kept in _kept_bytes(data, stretches, is_used):
        data[stop : stop + len(kept)] = kept
        stop += len(kept)
    del data[stop:]
    return True


def _frame_edges(data: bytearray) -> list[int]:
    """The offset of each frame's header, and of the end. It is empty if the pickle has more than frames."""
    edges = [2]  # after PROTO
    while data[edges[-1] : edges[-1] + 1] == pickle.FRAME:
        content = edges[-1] + _FRAME_HEADER_BYTES
        length = int.from_bytes(data[edges[-1] + 1 : content], "little")
        if length > _LONGEST_FRAME:
            return []
        edges.append(content + length)
    is_whole = data.startswith(pickle.PROTO) and edges[-1] == len(data) and data.endswith(pickle.STOP)
    return edges if is_whole else []


@cache
def _opcode_lengths() -> np.ndarray:
    """An opcode's length with its argument, by its first two bytes as one number. It is 0 if it is not followed."""
    lengths = np.zeros((256, 256), np.int64)  # the second byte, and the first
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0  # negative where it varies
        if size == pickletools.TAKEN_FROM_ARGUMENT1:
            lengths[:, ord(opcode.code)] = 2 + np.arange(256)
        elif size >= 0 and opcode.name not in _NOT_FOLLOWED:
            lengths[:, ord(opcode.code)] = 1 + size
    lengths[lengths > _LONGEST_OPCODE] = 0
    return lengths.reshape(-1).astype(np.uint8)


def _lengths_at_each_byte(content: bytes) -> np.ndarray:
    """The length that an opcode would have if it began there."""
    pairs = _numbers_at_each_byte(content, "<u2")
    lengths = np.empty(len(pairs), np.uint8)
    for start in range(0, len(pairs), _LOOKUPS_AT_ONCE):
        part = slice(start, start + _LOOKUPS_AT_ONCE)
        lengths[part] = _opcode_lengths().take(pairs[part])
    return lengths


def _scan(data: bytearray, edges: Sequence[int]) -> _Stretch | None:
    """The frames between these edges, or None if the opcodes of one cannot be followed to exactly its end."""
    start = edges[0]
    stop = edges[-1]
    content = bytes(memoryview(data)[start:stop]) + bytes(_LONGEST_OPCODE + 1)  # zeros stop an opcode that runs over
    lengths = _lengths_at_each_byte(content)
    bounds = np.array(edges) - start
    ends = np.minimum(bounds[1:], len(data) - start - 1)  # the last frame ends at STOP

    places = bounds[:-1] + _FRAME_HEADER_BYTES
    for _ in range(0, _LONGEST_FRAME, _STEPS_BETWEEN_CHECKS):
        for _ in range(_STEPS_BETWEEN_CHECKS):
            steps = lengths[places]
            lengths[places] = 0  # which marks where the opcodes are
            places += steps
        if not steps.any():
            break
    if (places != ends).any():
        return None

    # Zero for every byte but those marked above, so that no argument passes for an opcode.
    codes = np.frombuffer(content, np.uint8, len(lengths)) * (lengths == 0)
    puts = np.flatnonzero(codes == pickle.MEMOIZE[0]).astype(np.int32)
    gets = np.flatnonzero(codes == pickle.LONG_BINGET[0]).astype(np.int32) + 1
    return _Stretch(start, stop, bounds[:-1], puts, gets)


def _used_entries(data: bytearray, stretches: Sequence[_Stretch]) -> np.ndarray | None:
    """Whether each entry of the memo is asked for, or None if one is asked for that is never made."""
    is_used = np.zeros(sum(len(stretch.puts) for stretch in stretches), bool)
    is_used[:_SHORT_INDEXES] = True
    for stretch in stretches:
        indexes = _numbers_at_each_byte(data, "<u4")[stretch.start :][stretch.gets]
        if (indexes >= len(is_used)).any():
            return None
        is_used[indexes] = True
    return is_used


def _kept_bytes(data: bytearray, stretches: Sequence[_Stretch], is_used: np.ndarray) -> Iterator[memoryview]:
    """Each stretch with new indexes, and without its headers and its unused entries."""
    new_indexes = np.cumsum(is_used, dtype=np.uint32) - 1
    first_entries = np.cumsum([0, *(len(stretch.puts) for stretch in stretches)])
    for stretch, (first, last) in zip(stretches, pairwise(first_entries), strict=True):
        content = data[stretch.start : stretch.stop]
        indexes = _numbers_at_each_byte(content, "<u4")
        indexes[stretch.gets] = new_indexes[indexes[stretch.gets]]
        is_kept = np.ones(len(content), bool)
        is_kept[stretch.puts] = is_used[first:last]
        is_kept[stretch.headers[:, None] + np.arange(_FRAME_HEADER_BYTES)] = False
        yield np.frombuffer(content, np.uint8)[is_kept].data


def _numbers_at_each_byte(data: bytes | bytearray, dtype: str) -> np.ndarray:
    """A view whose element `i` is the number that begins at byte `i`."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    return np.ndarray(count, dtype, data, strides=(1,))

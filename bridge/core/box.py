"""Rectangular regions of a tensor, and ways to cut them."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Box(NamedTuple):
    """The elements from `start` up to, and not including, `stop`."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> "Box":
        return cls(tuple(start), tuple(low + size for low, size in zip(start, shape, strict=True)))

    @classmethod
    def of(cls, ranges: Sequence[tuple[int, int]]) -> "Box":
        return cls(tuple(low for low, _ in ranges), tuple(high for _, high in ranges))

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return list(zip(self.start, self.stop, strict=True))

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple:
        """An index that gives a view, even of a 0-d array."""
        return (*itertools.starmap(slice, self.ranges), ...)

    def overlap(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def hull(self, other: "Box") -> "Box":
        return Box(tuple(map(min, self.start, other.start)), tuple(map(max, self.stop, other.stop)))

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box.at([low - corner for low, corner in zip(self.start, outer.start, strict=True)], self.shape)

    def shifted(self, corner: Sequence[int]) -> "Box":
        return Box.at([low + step for low, step in zip(self.start, corner, strict=True)], self.shape)

    def tiles(self, tile: Shape) -> Iterator["Box"]:
        """A regular grid over this box, in C order. The last tile along an axis may be short."""
        if self.size:
            cuts = [
                [(edge, min(edge + step, high)) for edge in range(low, high, step)]
                for (low, high), step in zip(self.ranges, tile, strict=True)
            ]
            yield from map(Box.of, itertools.product(*cuts))


def tile_shape(shape: Shape, order: Sequence[int], elements: int, exact: Sequence[int] = ()) -> Shape:
    """The shape of near-equal tiles of at most `elements`, cutting the axes in `order`.

    Along the axes in `exact`, the tile divides the length.
    """
    tile = [max(size, 1) for size in shape]
    for axis in order:
        if math.prod(tile) <= elements:
            break
        length = tile[axis]
        fewest = -(-length // max(elements // (math.prod(tile) // length), 1))
        counts = range(fewest, length + 1 if axis in exact else min(2 * fewest, length + 1))
        tile[axis] = -(-length // next((count for count in counts if length % count == 0), fewest))
    return tuple(tile)


def c_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def offsets(start: int, shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The position of every element of a strided array, in C order."""
    found = [start]
    for size, stride in zip(shape, strides, strict=True):
        found = [base + step * stride for base in found for step in range(size)]
    return found


def tiling_fault(shape: Shape, starts: np.ndarray, stops: np.ndarray) -> str | None:
    """Why the non-empty boxes in these rows do not hold each element exactly once, or None if they do."""
    if (starts < 0).any() or (stops > shape).any() or (stops < starts).any():
        return "reach outside it"
    held, size = (stops - starts).astype(object).prod(axis=1).sum(), math.prod(shape)
    if held != size:
        return "overlap" if held > size else f"cover only {held:,} of its {size:,} elements"
    if len(starts) < 2:
        return None
    # A box is a signed sum of the orthants at its corners, so boxes tile the whole iff those sums are equal.
    cut = np.flatnonzero((starts != 0).any(axis=0) | (stops != shape).any(axis=0))
    if len(starts) << len(cut) > 1 << 24:
        return "are cut along too many axes to check"
    ends = np.stack([np.vstack([starts, np.zeros_like(shape)]), np.vstack([stops, shape])])[:, :, cut]
    signed: tuple[list, list] = ([], [])
    for corner in itertools.product((0, 1), repeat=len(cut)):
        points = ends[corner, :, range(len(cut))].T
        signed[sum(corner) % 2].append(points[:-1])
        signed[1 - sum(corner) % 2].append(points[-1:])
    plus, minus = (points[np.lexsort(points.T)] for points in map(np.vstack, signed))
    return None if np.array_equal(plus, minus) else "overlap in one place and leave a gap in another"

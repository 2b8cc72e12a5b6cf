"""Rectangular regions of a tensor, and ways to cut them."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
Span = tuple[int, int]  # the start and the stop along one axis

_MOST_CORNERS = 1 << 24


class Box(NamedTuple):
    """The elements from `start` up to, and not including, `stop`."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """All of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> "Box":
        """The box of this shape whose corner is `start`."""
        stop = [low + size for low, size in zip(start, shape, strict=True)]
        return cls(tuple(start), tuple(stop))

    @classmethod
    def of(cls, ranges: Sequence[Span]) -> "Box":
        """The box with these `ranges`."""
        start = [low for low, _ in ranges]
        stop = [high for _, high in ranges]
        return cls(tuple(start), tuple(stop))

    @classmethod
    def around(cls, boxes: Sequence["Box"]) -> "Box":
        """The smallest box that holds them all."""
        starts, stops = zip(*boxes, strict=True)
        start = map(min, zip(*starts, strict=True))
        stop = map(max, zip(*stops, strict=True))
        return cls(tuple(start), tuple(stop))

    @property
    def ranges(self) -> list[Span]:
        """The start and the stop along each axis, in a new list."""
        return list(zip(self.start, self.stop, strict=True))

    @property
    def shape(self) -> Shape:
        """The length along each axis."""
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(map(operator.sub, self.stop, self.start))

    @property
    def slices(self) -> tuple:
        """An index that gives a view, even of a 0-d array."""
        return (*map(slice, self.start, self.stop), ...)

    def overlap(self, other: "Box") -> "Box":
        """The elements that are in both boxes, which may be none."""
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self.stop, other.stop)
        return Box(start, tuple(map(max, start, stop)))

    def holds(self, other: "Box") -> bool:
        """Whether all of `other` is in this box."""
        return all(map(operator.le, self.start, other.start)) and all(map(operator.ge, self.stop, other.stop))

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        corner = outer.start
        return Box(tuple(map(operator.sub, self.start, corner)), tuple(map(operator.sub, self.stop, corner)))

    def shifted(self, corner: Sequence[int]) -> "Box":
        """The inverse of `within`: this box, which was counted from `corner`, counted from the origin."""
        return Box(tuple(map(operator.add, self.start, corner)), tuple(map(operator.add, self.stop, corner)))

    def tiles(self, tile: Shape) -> Iterator["Box"]:
        """A regular grid over this box, in C order. The last tile along an axis may be short."""
        shape = self.shape
        if 0 in shape:
            return
        if shape == tile:
            yield self
            return
        per_axis = []
        for (low, high), step in zip(self.ranges, tile, strict=True):
            spans = [(edge, min(edge + step, high)) for edge in range(low, high, step)]
            per_axis.append(spans)
        yield from map(Box.of, itertools.product(*per_axis))


def ceil_div(number: int, divisor: int) -> int:
    """`number / divisor`, rounded up."""
    return -(-number // divisor)


def tile_shape(shape: Shape, order: Sequence[int], elements: int, exact: Sequence[int] = ()) -> Shape:
    """The shape of near-equal tiles of at most `elements`, cutting the axes in `order`.

    Along the axes in `exact`, the tile divides the length. Along the others, it does if that at most doubles the tiles.
    """
    tile = [max(size, 1) for size in shape]
    for axis in order:
        size = math.prod(tile)
        if size <= elements:
            break
        length = tile[axis]
        longest = max(elements // (size // length), 1)
        fewest = ceil_div(length, longest)
        most = length if axis in exact else min(2 * fewest - 1, length)
        divisors = (count for count in range(fewest, most + 1) if length % count == 0)
        tile[axis] = ceil_div(length, next(divisors, fewest))
    return tuple(tile)


def c_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    """The strides of a C-contiguous array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def offsets(start: int, shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The position of every element of a strided array, in C order."""
    positions = [start]
    for size, stride in zip(shape, strides, strict=True):
        positions = [base + step * stride for base in positions for step in range(size)]
    return positions


def tiling_fault(shape: Shape, starts: np.ndarray, stops: np.ndarray) -> str | None:
    """Why the non-empty boxes in these rows do not hold each element exactly once, or None if they do."""
    if (starts < 0).any() or (stops > shape).any() or (stops < starts).any():
        return "reach outside it"

    lengths = (stops - starts).astype(object)  # Python's integers, which cannot overflow
    held = lengths.prod(axis=1).sum()
    size = math.prod(shape)
    if held > size:
        return "overlap"
    if held < size:
        return f"cover only {held:,} of its {size:,} elements"
    if len(starts) < 2:
        return None

    is_cut = (starts != 0).any(axis=0) | (stops != shape).any(axis=0)
    cut_axes = np.flatnonzero(is_cut)
    if len(starts) << len(cut_axes) > _MOST_CORNERS:
        return "are cut along too many axes to check"
    if not _corners_cancel(shape, starts, stops, cut_axes):
        return "overlap in one place and leave a gap in another"
    return None


def _corners_cancel(shape: Shape, starts: np.ndarray, stops: np.ndarray, axes: np.ndarray) -> bool:
    """Whether the boxes add up to the whole, along `axes`.

    A box is a signed sum of the orthants at its corners. So the boxes tile the whole if, and only if, their corners
    and the whole's, with its signs reversed, cancel out.
    """
    lows = np.vstack([starts, np.zeros_like(shape)])  # the whole is the last row
    highs = np.vstack([stops, shape])
    ends = np.stack([lows, highs])[:, :, axes]

    positive = []
    negative = []
    for corner in itertools.product((0, 1), repeat=len(axes)):
        points = ends[corner, :, range(len(axes))].T
        of_boxes, of_whole = points[:-1], points[-1:]
        if sum(corner) % 2 == 0:
            positive.append(of_boxes)
            negative.append(of_whole)
        else:
            negative.append(of_boxes)
            positive.append(of_whole)
    return np.array_equal(_sorted_rows(positive), _sorted_rows(negative))


def _sorted_rows(tables: list[np.ndarray]) -> np.ndarray:
    rows = np.vstack(tables)
    return rows[np.lexsort(rows.T)]

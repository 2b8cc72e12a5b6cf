"""Lazy changes of layout, which move elements and change none.

A view has two forms. `parts` turns a box of its own into boxes of its source, for streaming. `whole` makes the same
change to a whole array, for JAX arrays that stay in JAX. Live shards are routed by the same boxes as `parts` uses.
"""

import itertools
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from bridge.core.box import Box, Shape, Span, c_strides
from bridge.core.copy import copy_into
from bridge.core.distributed import stage_length
from bridge.core.tensor import SCRATCH_BYTES, AnyArray, ChunkedTensor, Composite, LazyTensor, Part, region

T = TypeVar("T")
Factors = Sequence[Shape]  # for each axis, the sizes that multiply to its length


class View(Composite):
    """The elements of one source in another layout."""

    def __init__(self, source: LazyTensor, shape: Sequence[int]) -> None:
        super().__init__(shape, source.dtype)
        self.source = source

    @property
    def inputs(self) -> Sequence[LazyTensor]:
        """The source."""
        return (self.source,)

    @property
    def is_remote(self) -> bool:
        """Whether the source is."""
        return self.source.is_remote

    @property
    def order(self) -> Shape:
        """The source's order, for a view that keeps the axes."""
        return self.source.order

    @property
    def aligned_tile(self) -> Shape:
        """The source's tile, for a view that keeps the axes."""
        return tuple(map(min, self.source.aligned_tile, self.shape))

    def whole(self, xp: ModuleType, *arrays: Any) -> AnyArray:
        """A reshape, for a view that keeps the elements in their order."""
        return arrays[0].reshape(self.shape)

    def _set_inputs(self, inputs: Sequence[LazyTensor]) -> None:
        (self.source,) = inputs


class Transposed(View):
    """The source with its axes in the order `axes`."""

    def __init__(self, source: LazyTensor, axes: Sequence[int]) -> None:
        super().__init__(source, [source.shape[axis] for axis in axes])
        self.axes = tuple(axes)
        self._inverse = tuple(map(self.axes.index, range(len(axes))))

    @property
    def order(self) -> Shape:
        """The source's order, in the new numbers of the axes."""
        return tuple(self._inverse[axis] for axis in self.source.order)

    @property
    def aligned_tile(self) -> Shape:
        """The source's tile, transposed."""
        tile = self.source.aligned_tile
        return tuple(tile[axis] for axis in self.axes)

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read into a transposed view of the output."""
        self.source.read(self.source_box(box), out.transpose(self._inverse))

    def parts(self, box: Box) -> Iterator[Part]:
        """One read, into a transposed view of the output."""
        yield Part(self.source, self.source_box(box), lambda out: out.transpose(self._inverse))

    def source_box(self, box: Box) -> Box:
        """The box of the source that has the elements of `box`."""
        return _permuted(box, self._inverse)

    def own_box(self, box: Box) -> Box:
        """The inverse of `source_box`."""
        return _permuted(box, self.axes)

    def whole(self, xp: ModuleType, *arrays: Any) -> AnyArray:
        """Transpose the array."""
        return arrays[0].transpose(self.axes)


def _permuted(box: Box, axes: Shape) -> Box:
    return Box(tuple(map(box.start.__getitem__, axes)), tuple(map(box.stop.__getitem__, axes)))


class Flipped(View):
    """The source, reversed along `axes`."""

    def __init__(self, source: LazyTensor, axes: Sequence[int]) -> None:
        super().__init__(source, source.shape)
        self.axes = tuple(axes)

    def parts(self, box: Box) -> Iterator[Part]:
        """One read of the mirrored box, into a reversed view of the output."""
        index = tuple(slice(None, None, -1 if axis in self.axes else 1) for axis in range(len(self.shape)))
        yield Part(self.source, self.source_box(box), lambda out: out[index] if index else out)

    def source_box(self, box: Box) -> Box:
        """The mirror image of `box`."""
        ranges = box.ranges
        for axis in self.axes:
            low, high = ranges[axis]
            size = self.shape[axis]
            ranges[axis] = (size - high, size - low)
        return Box.of(ranges)

    own_box = source_box

    def whole(self, xp: ModuleType, *arrays: Any) -> AnyArray:
        """Reverse the array."""
        return xp.flip(arrays[0], self.axes)


class _InMemory(threading.local):
    """The box of a tensor that a thread has read, and its values."""

    held: tuple[LazyTensor, Box, np.ndarray] | None = None


class Sliced(View):
    """The box `window` of the source."""

    _in_memory = _InMemory()

    def __init__(self, source: LazyTensor, window: Box) -> None:
        super().__init__(source, window.shape)
        self.window = window

    @classmethod
    @contextmanager
    def served_from(cls, source: LazyTensor, box: Box, values: np.ndarray) -> Iterator[None]:
        """Have this thread copy from `values` the slices of `source` that lie in `box`, until the block ends."""
        cls._in_memory.held = (source, box, values)
        try:
            yield
        finally:
            cls._in_memory.held = None

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read from the source, unless this thread has the values already."""
        wanted = self.source_box(box)
        held = self._in_memory.held
        if held is not None:
            source, held_box, values = held
            if source is self.source and held_box.holds(wanted):
                copy_into(out, values[wanted.within(held_box).slices])
                return
        self.source.read(wanted, out)

    def parts(self, box: Box) -> Iterator[Part]:
        """One read, shifted to the window's corner."""
        yield Part(self.source, self.source_box(box), lambda out: out)

    def source_box(self, box: Box) -> Box:
        """The box of the source that has the elements of `box`."""
        return box.shifted(self.window.start)

    def own_box(self, box: Box) -> Box:
        """The inverse of `source_box`."""
        return box.within(self.window)

    def whole(self, xp: ModuleType, *arrays: Any) -> AnyArray:
        """Slice the array."""
        return arrays[0][self.window.slices]


class Joined(ChunkedTensor):
    """Tensors side by side along an axis that they all have."""

    def __init__(self, sources: Sequence[LazyTensor], axis: int) -> None:
        first = sources[0]
        before = (0,) * axis
        after = (0,) * (len(first.shape) - axis - 1)
        starts = []
        length = 0
        for source in sources:
            starts.append((*before, length, *after))
            length += source.shape[axis]

        shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
        sizes = [source.shape for source in sources]
        super().__init__(shape, first.dtype, starts, sizes, sources.__getitem__)
        self.sources = sources
        self.axis = axis
        self._edges = [*(start[axis] for start in starts), length]

    @property
    def inputs(self) -> Sequence[LazyTensor]:
        """The sources."""
        return self.sources

    @property
    def order(self) -> Shape:
        """The joined axis, and then the others in the first source's order."""
        others = [axis for axis in self.sources[0].order if axis != self.axis]
        return (self.axis, *others)

    @property
    def aligned_tile(self) -> Shape:
        """The first source's tile, which spans one stage's sources, or all, unless the joined axis is sharded."""
        first = self.sources[0]
        tile = list(first.aligned_tile)
        if tile[self.axis] == first.shape[self.axis]:
            tile[self.axis] = stage_length(self.sources, self.axis) or self.shape[self.axis]
        return tuple(tile)

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read from each source that `box` touches. Only one axis differs between them, which makes this quick."""
        axis = self.axis
        low, high = box.start[axis], box.stop[axis]
        start, stop = list(box.start), list(box.stop)
        before = (slice(None),) * axis
        for row in range(bisect_right(self._edges, low) - 1, bisect_left(self._edges, high)):
            edge = self._edges[row]
            first, end = max(low, edge), min(high, self._edges[row + 1])
            if first < end:
                start[axis], stop[axis] = first - edge, end - edge
                self.sources[row].read(Box(tuple(start), tuple(stop)), out[(*before, slice(first - low, end - low))])

    def whole(self, xp: ModuleType, *arrays: Any) -> AnyArray:
        """Concatenate the arrays."""
        return xp.concatenate(arrays, self.axis)

    def _set_inputs(self, inputs: Sequence[LazyTensor]) -> None:
        self.sources = inputs
        self._open = inputs.__getitem__
        self._opened = {}


def _grouped(values: Sequence[T], factors: Factors) -> list[list[T]]:
    """One value per factor, as one list per axis."""
    remaining = iter(values)
    return [list(itertools.islice(remaining, len(sizes))) for sizes in factors]


def _completed(axes: Sequence[int], ndim: int) -> Shape:
    """An order of all the axes that begins with `axes`."""
    return tuple(dict.fromkeys([*axes, *range(ndim)]))


def _factor_boxes(low: int, high: int, sizes: Shape) -> list[tuple[int, list[Span]]]:
    """A range along a merged axis, as the few boxes that it fills among the factors.

    Each box is given by where it starts along the merged axis, and by its range along each factor.
    """
    if not sizes:
        return [(low, [])]
    row_length = math.prod(sizes[1:])
    boxes = []
    while low < high:
        row, skipped = divmod(low, row_length)
        rows = 1 if skipped else max((high - low) // row_length, 1)
        row_start = row * row_length
        stop_in_row = min(row_length, high - row_start)
        for start, ranges in _factor_boxes(skipped, stop_in_row, sizes[1:]):
            boxes.append((row_start + start, [(row, row + rows), *ranges]))
        low = (row + rows) * row_length
    return boxes


def factor_regions(box: Box, factors: Factors) -> Iterator[tuple[Box, Box]]:
    """A box of merged axes, cut into parts that are boxes of the factors too. Each part is given in both forms."""
    per_axis = [_factor_boxes(*span, sizes) for span, sizes in zip(box.ranges, factors, strict=True)]
    for choice in itertools.product(*per_axis):
        corner = [start for start, _ in choice]
        lengths = [Box.of(ranges).size for _, ranges in choice]
        yield Box.at(corner, lengths), Box.of([span for _, ranges in choice for span in ranges])


def _reshaped_region(out: np.ndarray, where: Box, shape: Shape) -> np.ndarray:
    return out[where.slices].reshape(shape, copy=False)


class Merged(View):
    """Runs of neighbouring axes, each made one axis: `a b -> (a b)`. An empty run makes an axis of length 1."""

    def __init__(self, source: LazyTensor, factors: Factors) -> None:
        super().__init__(source, [math.prod(sizes) for sizes in factors])
        self.factors = factors

    @property
    def order(self) -> Shape:
        """Each axis comes where the first of its long factors does in the source's order."""
        merged_into = [axis for axis, sizes in enumerate(self.factors) for _ in sizes]
        long_axes = [merged_into[axis] for axis in self.source.order if self.source.shape[axis] > 1]
        return _completed(long_axes, len(self.shape))

    @property
    def aligned_tile(self) -> Shape:
        """Along each axis, the run from its last sharded factor inwards."""
        tiles = _grouped(self.source.aligned_tile, self.factors)
        cells = []
        for tile, sizes in zip(tiles, self.factors, strict=True):
            sharded = [factor for factor, size in enumerate(sizes) if tile[factor] < size]
            last = max(sharded, default=0)
            cells.append(math.prod(tile[last:]))
        return tuple(cells)

    def parts(self, box: Box) -> Iterator[Part]:
        """One read for each combination of the boxes that the axes' ranges fill among their factors."""
        for merged, wanted in factor_regions(box, self.factors):
            yield Part(self.source, wanted, partial(_reshaped_region, where=merged.within(box), shape=wanted.shape))


class Split(View):
    """Axes, each made a run of axes: `(a b) -> a b`. An empty run drops an axis of length 1."""

    _SHORT_RUN_BYTES = 2048  # below this, reading through the gaps is cheaper than a read for each run

    def __init__(self, source: LazyTensor, factors: Factors) -> None:
        super().__init__(source, [size for sizes in factors for size in sizes])
        self.factors = factors

    @property
    def order(self) -> Shape:
        """The source's order, with each axis replaced by its factors."""
        split_into = _grouped(range(len(self.shape)), self.factors)
        return tuple(axis for source_axis in self.source.order for axis in split_into[source_axis])

    @property
    def aligned_tile(self) -> Shape:
        """Along each factor, the whole steps that fit the source's tile. If they do not divide it, all of them."""
        cells = []
        for cell, sizes in zip(self.source.aligned_tile, self.factors, strict=True):
            strides = c_strides([max(size, 1) for size in sizes])
            for size, stride in zip(sizes, strides, strict=True):
                steps, remainder = divmod(cell, stride)
                cells.append(size if remainder else min(max(steps, 1), size))
        return tuple(cells)

    def parts(self, box: Box) -> Iterator[Part]:
        """For each run, a read of its hull, from which its elements are picked."""
        for piece in self.pieces(box):
            for run in self._runs(piece):
                pick = partial(self._pick, shape=run.shape)
                yield Part(self.source, self.hull(run), region(run.within(box)), pick)

    def hull(self, box: Box) -> Box:
        """The smallest box of the source that holds `box`."""
        ranges = []
        for spans, sizes in zip(_grouped(box.ranges, self.factors), self.factors, strict=True):
            first = last = 0
            for (low, high), stride in zip(spans, c_strides(sizes), strict=True):
                first += low * stride
                last += (high - 1) * stride
            ranges.append((first, last + 1))
        return Box.of(ranges)

    def _run_shape(self, box: Box) -> Shape:
        """The largest tile of `box` that is a box of the source too."""
        run = list(box.shape)
        for axes in _grouped(range(len(run)), self.factors):
            short = [axis for axis in axes if run[axis] < self.shape[axis]]
            if short:
                for axis in range(axes[0], short[-1]):
                    run[axis] = 1
        return tuple(run)

    def _runs(self, box: Box) -> Iterator[Box]:
        """`box`, cut so that each part is a box of the source, or else has a small hull."""
        itemsize = self.dtype.itemsize
        run = self._run_shape(box)
        run_size = math.prod(run)
        if run_size == box.size or run_size * itemsize >= self._SHORT_RUN_BYTES:
            yield from box.tiles(run)
        elif self.hull(box).size * itemsize <= SCRATCH_BYTES:
            yield box
        else:
            for half in self.pieces(box, box.size * itemsize // 2):
                yield from self._runs(half)

    def _pick(self, hull: np.ndarray, shape: Shape) -> np.ndarray:
        """A strided view of the run of this shape that starts at the corner of its hull."""
        strides: list[int] = []
        for stride, sizes in zip(hull.strides, self.factors, strict=True):
            strides.extend(c_strides(sizes, stride))
        memory = hull.reshape(-1).view(np.uint8)
        return np.ndarray(shape, hull.dtype, memory, 0, strides)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


@lru_cache(maxsize=1024)
def _new_axes(before: Shape, after: Shape) -> dict[int, int]:
    """Where each long axis goes. The tensors of a stack all share one answer."""
    return dict(zip(_long_axes(before), _long_axes(after), strict=True))


class UnitAxes(View):
    """The same elements, with axes of length 1 put in or taken out."""

    def __init__(self, source: LazyTensor, shape: Shape) -> None:
        super().__init__(source, shape)
        self._new_axis = _new_axes(source.shape, self.shape)

    @property
    def order(self) -> Shape:
        """The long axes in the source's order, and then the others."""
        long_axes = [self._new_axis[axis] for axis in self.source.order if axis in self._new_axis]
        return _completed(long_axes, len(self.shape))

    @property
    def aligned_tile(self) -> Shape:
        """The source's tile along the long axes."""
        source_tile = self.source.aligned_tile
        tile = [1] * len(self.shape)
        for old, new in self._new_axis.items():
            tile[new] = source_tile[old]
        return tuple(tile)

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read into a reshaped view of the output."""
        wanted = self.source.box if box.shape == self.shape else self.source_box(box)
        self.source.read(wanted, out.reshape(wanted.shape, copy=False))

    def parts(self, box: Box) -> Iterator[Part]:
        """One read, into a reshaped view of the output."""
        wanted = self.source_box(box)
        yield Part(self.source, wanted, lambda out: out.reshape(wanted.shape, copy=False))

    def source_box(self, box: Box) -> Box:
        """The box of the source that has the elements of `box`."""
        ranges = box.ranges
        source_ranges = [(0, 1)] * len(self.source.shape)
        for old, new in self._new_axis.items():
            source_ranges[old] = ranges[new]
        return Box.of(source_ranges)

    def own_box(self, box: Box) -> Box:
        """The inverse of `source_box`."""
        source_ranges = box.ranges
        ranges = [(0, 1)] * len(self.shape)
        for old, new in self._new_axis.items():
            ranges[new] = source_ranges[old]
        return Box.of(ranges)


def reshaped(source: LazyTensor, factors: Factors, kind: type[Split] | type[Merged]) -> LazyTensor:
    """`kind(source, factors)`, or something cheaper that is equal to it."""
    shape, moves_only_units = _reshaping(tuple(factors), splits=kind is Split)
    if shape == source.shape:
        return source
    return UnitAxes(source, shape) if moves_only_units else kind(source, factors)


@lru_cache(maxsize=1024)
def _reshaping(factors: tuple[Shape, ...], splits: bool) -> tuple[Shape, bool]:
    """The shape that it gives, and whether it only puts in or takes out axes of length 1."""
    shape = itertools.chain(*factors) if splits else map(math.prod, factors)
    return tuple(shape), all(len(_long_axes(sizes)) < 2 for sizes in factors)


def transposed(source: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """`Transposed(source, axes)`, or `source` itself if no axis moves."""
    return source if list(axes) == sorted(axes) else Transposed(source, axes)

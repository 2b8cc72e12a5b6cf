"""Lazy changes of layout. Each turns a box of its own into boxes of its source.

Each also has `whole`, the same change on whole arrays, for live state that stays on its devices.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bridge.core.box import Box, Shape, c_strides
from bridge.core.tensor import SCRATCH_BYTES, ChunkedTensor, Composite, LazyTensor, Part, region

Factors = Sequence[Shape]  # for each axis, the sizes that multiply to its length


class View(Composite):
    def __init__(self, source: LazyTensor, shape: Sequence[int]) -> None:
        super().__init__(shape, source.dtype)
        self.source = source

    @property
    def inputs(self) -> Sequence[LazyTensor]:
        return (self.source,)

    @property
    def order(self) -> Shape:
        return self.source.order

    @property
    def aligned_tile(self) -> Shape:
        return tuple(map(min, self.source.aligned_tile, self.shape))

    def whole(self, xp: Any, array: Any) -> Any:
        return array.reshape(self.shape)


class Transposed(View):
    def __init__(self, source: LazyTensor, axes: Sequence[int]) -> None:
        super().__init__(source, [source.shape[axis] for axis in axes])
        self.axes = tuple(axes)
        self._back = tuple(map(self.axes.index, range(len(axes))))

    @property
    def order(self) -> Shape:
        return tuple(self._back[axis] for axis in self.source.order)

    @property
    def aligned_tile(self) -> Shape:
        aligned_tile = self.source.aligned_tile
        return tuple(aligned_tile[axis] for axis in self.axes)

    def parts(self, box: Box) -> Iterator[Part]:
        yield Part(
            self.source, Box.of([box.ranges[axis] for axis in self._back]), lambda out: out.transpose(self._back)
        )

    def whole(self, xp: Any, array: Any) -> Any:
        return array.transpose(self.axes)


class Flipped(View):
    def __init__(self, source: LazyTensor, axes: Sequence[int]) -> None:
        super().__init__(source, source.shape)
        self.axes = tuple(axes)

    def parts(self, box: Box) -> Iterator[Part]:
        ranges = [
            (size - high, size - low) if axis in self.axes else (low, high)
            for axis, (size, (low, high)) in enumerate(zip(self.shape, box.ranges, strict=True))
        ]
        yield Part(self.source, Box.of(ranges), lambda out: np.flip(out, self.axes))

    def whole(self, xp: Any, array: Any) -> Any:
        return xp.flip(array, self.axes)


class Sliced(View):
    def __init__(self, source: LazyTensor, window: Box) -> None:
        super().__init__(source, window.shape)
        self.window = window

    def parts(self, box: Box) -> Iterator[Part]:
        yield Part(self.source, box.shifted(self.window.start), lambda out: out)

    def whole(self, xp: Any, array: Any) -> Any:
        return array[self.window.slices]


class Joined(ChunkedTensor):
    """Tensors side by side along an axis that they all have."""

    def __init__(self, sources: Sequence[LazyTensor], axis: int) -> None:
        first = sources[0]
        edges = [0, *itertools.accumulate(source.shape[axis] for source in sources)]
        starts = [[edge * (other == axis) for other in range(len(first.shape))] for edge in edges[:-1]]
        shape = (*first.shape[:axis], edges[-1], *first.shape[axis + 1 :])
        super().__init__(shape, first.dtype, starts, [source.shape for source in sources], sources.__getitem__)
        self.sources, self.axis = sources, axis

    @property
    def inputs(self) -> Sequence[LazyTensor]:
        return self.sources

    @property
    def order(self) -> Shape:
        return (self.axis, *(axis for axis in self.sources[0].order if axis != self.axis))

    @property
    def aligned_tile(self) -> Shape:
        aligned_tile = list(self.sources[0].aligned_tile)
        if aligned_tile[self.axis] == self.sources[0].shape[self.axis]:
            aligned_tile[self.axis] = self.shape[self.axis]
        return tuple(aligned_tile)

    def whole(self, xp: Any, *arrays: Any) -> Any:
        return xp.concatenate(arrays, self.axis)


def _grouped(values: Sequence[Any], factors: Factors) -> list[Sequence[Any]]:
    """One value per factor, as one list per axis."""
    remaining = iter(values)
    return [list(itertools.islice(remaining, len(sizes))) for sizes in factors]


def _factor_range(low: int, high: int, sizes: Shape) -> list[tuple[int, list[tuple[int, int]]]]:
    """A range along an axis, as the few boxes that it fills among the factors, each with its place in the range."""
    if not sizes:
        return [(low, [])]
    step = math.prod(sizes[1:])
    found = []
    while low < high:
        row, skipped = divmod(low, step)
        rows = 1 if skipped else max((high - low) // step, 1)
        inner = _factor_range(skipped, min(step, high - row * step), sizes[1:])
        found += [(row * step + at, [(row, row + rows), *ranges]) for at, ranges in inner]
        low = (row + rows) * step
    return found


class Merged(View):
    """Runs of neighbouring axes, each made one axis: `a b -> (a b)`. An empty run makes an axis of length 1."""

    def __init__(self, source: LazyTensor, factors: Factors) -> None:
        super().__init__(source, [math.prod(sizes) for sizes in factors])
        self.factors = factors

    @property
    def order(self) -> Shape:
        owners = [axis for axis, sizes in enumerate(self.factors) for _ in sizes]
        long = [owners[axis] for axis in self.source.order if self.source.shape[axis] > 1]
        return tuple(dict.fromkeys([*long, *range(len(self.shape))]))

    @property
    def aligned_tile(self) -> Shape:
        cells = []
        for aligned_tile, sizes in zip(_grouped(self.source.aligned_tile, self.factors), self.factors, strict=True):
            cut = max((axis for axis in range(len(sizes)) if aligned_tile[axis] < sizes[axis]), default=0)
            cells.append(math.prod(aligned_tile[cut:]))
        return tuple(cells)

    def parts(self, box: Box) -> Iterator[Part]:
        def place(out: np.ndarray, where: Box, shape: Shape) -> np.ndarray:
            return out[where.slices].reshape(shape, copy=False)

        choices = [_factor_range(*span, sizes) for span, sizes in zip(box.ranges, self.factors, strict=True)]
        for choice in itertools.product(*choices):
            wanted = Box.of([span for _, ranges in choice for span in ranges])
            where = Box.at([at for at, _ in choice], [Box.of(ranges).size for _, ranges in choice]).within(box)
            yield Part(self.source, wanted, partial(place, where=where, shape=wanted.shape))


class Split(View):
    """Axes, each made a run of axes: `(a b) -> a b`. An empty run drops an axis of length 1."""

    _SHORT_RUN_BYTES = 2048  # below this, reading through the gaps is cheaper than a read for each run

    def __init__(self, source: LazyTensor, factors: Factors) -> None:
        super().__init__(source, [size for sizes in factors for size in sizes])
        self.factors = factors

    @property
    def order(self) -> Shape:
        runs = _grouped(range(len(self.shape)), self.factors)
        return tuple(axis for owner in self.source.order for axis in runs[owner])

    @property
    def aligned_tile(self) -> Shape:
        return tuple(
            min(max(cell // step, 1), size) if cell % step == 0 else size
            for cell, sizes in zip(self.source.aligned_tile, self.factors, strict=True)
            for size, step in zip(sizes, c_strides([max(size, 1) for size in sizes]), strict=True)
        )

    def _hull(self, box: Box) -> Box:
        """The smallest box of the source that holds `box`."""
        ranges = []
        for spans, sizes in zip(_grouped(box.ranges, self.factors), self.factors, strict=True):
            steps = list(zip(spans, c_strides(sizes), strict=True))
            ranges.append((sum(low * s for (low, _), s in steps), sum((high - 1) * s for (_, high), s in steps) + 1))
        return Box.of(ranges)

    def _runs(self, box: Box) -> Iterator[Box]:
        """`box`, cut so that each part is a box of the source, or else has a small hull."""
        run = list(box.shape)
        for axes in _grouped(range(len(run)), self.factors):
            last = max((axis for axis in axes if run[axis] < self.shape[axis]), default=-1)
            for axis in axes:
                run[axis] = 1 if axis < last else run[axis]
        if math.prod(run) == box.size or math.prod(run) * self.dtype.itemsize >= self._SHORT_RUN_BYTES:
            yield from box.tiles(tuple(run))
        elif self._hull(box).size * self.dtype.itemsize <= SCRATCH_BYTES:
            yield box
        else:
            for half in self.pieces(box, box.size * self.dtype.itemsize // 2):
                yield from self._runs(half)

    def _pick(self, data: np.ndarray, shape: Shape) -> np.ndarray:
        strides = [
            stride * step for stride, sizes in zip(data.strides, self.factors, strict=True) for step in c_strides(sizes)
        ]
        return np.ndarray(shape, data.dtype, data.reshape(-1).view(np.uint8), 0, strides)

    def parts(self, box: Box) -> Iterator[Part]:
        for piece in self.pieces(box):
            for run in self._runs(piece):
                yield Part(self.source, self._hull(run), region(run.within(box)), partial(self._pick, shape=run.shape))


class UnitAxes(View):
    """The same elements, with axes of length 1 put in or taken out."""

    def __init__(self, source: LazyTensor, shape: Shape) -> None:
        super().__init__(source, shape)
        ours, theirs = ([axis for axis, size in enumerate(side) if size != 1] for side in (shape, source.shape))
        self._axes = dict(zip(theirs, ours, strict=True))

    @property
    def order(self) -> Shape:
        long = [self._axes[axis] for axis in self.source.order if axis in self._axes]
        return tuple(dict.fromkeys([*long, *range(len(self.shape))]))

    @property
    def aligned_tile(self) -> Shape:
        cells = {self._axes[axis]: cell for axis, cell in enumerate(self.source.aligned_tile) if axis in self._axes}
        return tuple(cells.get(axis, 1) for axis in range(len(self.shape)))

    def parts(self, box: Box) -> Iterator[Part]:
        axes = range(len(self.source.shape))
        wanted = Box.of([box.ranges[self._axes[axis]] if axis in self._axes else (0, 1) for axis in axes])
        yield Part(self.source, wanted, lambda out: out.reshape(wanted.shape, copy=False))


def reshaped(source: LazyTensor, factors: Factors, kind: type[Split] | type[Merged]) -> LazyTensor:
    """`kind(source, factors)`, or something cheaper that is equal to it."""
    view = kind(source, factors)
    if view.shape == source.shape:
        return source
    return UnitAxes(source, view.shape) if all(sum(size != 1 for size in sizes) < 2 for sizes in factors) else view


def transposed(source: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return source if list(axes) == sorted(axes) else Transposed(source, axes)

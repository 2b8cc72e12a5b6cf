"""Lazy tensors for a merge: a matrix plus a low-rank product, DoRA's rescaling of that, and rows that are replaced."""

import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from bridge.core.box import Box, ceil_div
from bridge.core.derived import Derived
from bridge.core.tensor import AnyArray, LazyTensor

_MOST_TERMS = 1 << 18  # the multiplications in a product that OpenBLAS does not share among threads
_TILE_ROWS = 24
_MOST_TILE_COLUMNS = 512
_VECTOR = 8  # floats that a processor multiplies at once
_MOST_STEP_COLUMNS = 8192
_STEP_ELEMENTS = 1 << 19


def arithmetic_dtype(tensor: LazyTensor) -> np.dtype:
    """float32, unless `tensor` is wider."""
    return np.dtype(np.float64 if tensor.dtype == np.float64 else np.float32)


class LowRankSum(Derived):
    """`base + (left @ right) * scale`, of matrices.

    The product is made in small tiles of one grid, for two reasons. BLAS leaves a small product on the calling thread,
    where its own threads would fight ours. And it may sum in another order for operands of another shape, while an
    element must have the same bits whichever box it is read in.
    """

    def __init__(self, base: LazyTensor, left: LazyTensor, right: LazyTensor, scale: float) -> None:
        super().__init__([base, left, right], base.shape, arithmetic_dtype(base))
        self.scale = scale
        self._rank, columns = right.shape
        affordable = _MOST_TERMS // (_TILE_ROWS * self._rank) // _VECTOR * _VECTOR
        tile_columns = min(affordable, columns, _MOST_TILE_COLUMNS)
        self._tile = _TILE_ROWS, max(tile_columns, 1)

    def steps(self, box: Box) -> Iterator[Box]:
        """The parts of `box` in bands of whole tiles, which are tall enough to be worth reading `right` for."""
        around = self._tiles_around(box)
        rows, columns = self._tile
        width = min(around.shape[1], _MOST_STEP_COLUMNS // columns * columns)
        height = max(_STEP_ELEMENTS // max(width, 1) // rows, 1) * rows
        return (band.overlap(box) for band in around.tiles((height, width)))

    def input_boxes(self, box: Box) -> Sequence[Box]:
        """`box`, and the factors' rows and columns for the tiles that it touches."""
        rows, columns = self._tiles_around(box).ranges
        return box, Box.of([rows, (0, self._rank)]), Box.of([(0, self._rank), columns])

    def compute(self, xp: ModuleType, box: Box, *arrays: Any) -> AnyArray:
        """Multiply, scale and add, in the order in which PEFT does."""
        base, left, right = (array.astype(self.dtype, copy=False) for array in arrays)
        product = _tiled_product(left, right, self._tile) if xp is np else left @ right
        result = product[box.within(self._tiles_around(box)).slices]
        result *= self.scale
        result += base
        return result

    def _tiles_around(self, box: Box) -> Box:
        axes = zip(box.ranges, self._tile, strict=True)
        spans = [(start // size * size, ceil_div(stop, size) * size) for (start, stop), size in axes]
        return Box.of(spans).overlap(self.box)


def _tiled_product(left: np.ndarray, right: np.ndarray, tile: tuple[int, int]) -> np.ndarray:
    """`left @ right` as one batch of products of this shape, with zeros to fill the last ones."""
    rows, columns = tile
    rank = len(right)
    bands = _padded(left, rows, axis=0).reshape(-1, 1, rows, rank)
    strips = _padded(right, columns, axis=1).reshape(rank, -1, columns).swapaxes(0, 1)
    product = np.empty((len(bands), rows, len(strips), columns), left.dtype)
    np.matmul(bands, strips, out=product.swapaxes(1, 2))
    return product.reshape(len(bands) * rows, -1)


def _padded(matrix: np.ndarray, multiple: int, axis: int) -> np.ndarray:
    widths = [(0, 0), (0, 0)]
    widths[axis] = (0, -matrix.shape[axis] % multiple)
    return np.pad(matrix, widths) if any(widths[axis]) else matrix


class Rescaled(Derived):
    """A matrix in which the vectors along `axis` are brought to the lengths in `magnitudes`, as DoRA does.

    The first read goes through all of the matrix for the present lengths, and keeps those.
    """

    def __init__(self, matrix: LazyTensor, magnitudes: LazyTensor, axis: int) -> None:
        super().__init__([matrix, magnitudes], matrix.shape, matrix.dtype)
        self.axis = axis
        self._lock = threading.Lock()
        self._norms: np.ndarray | None = None

    def input_boxes(self, box: Box) -> Sequence[Box]:
        """`box`, and the magnitudes of the vectors that it cuts."""
        return box, Box.of([box.ranges[1 - self.axis]])

    def compute(self, xp: ModuleType, box: Box, *arrays: Any) -> AnyArray:
        """Multiply each vector by its magnitude over its norm."""
        matrix, magnitudes = arrays
        norms = self._all_norms()[box.slices[1 - self.axis]]
        return matrix * xp.expand_dims(magnitudes.astype(self.dtype) / norms, self.axis)

    def _all_norms(self) -> np.ndarray:
        matrix = self.sources[0]
        with self._lock:
            if self._norms is None:
                squares = np.zeros(self.shape[1 - self.axis])
                for piece in matrix.pieces(matrix.box):
                    vectors = piece.slices[1 - self.axis]
                    squares[vectors] += np.square(matrix.load(piece), dtype=float).sum(self.axis)
                self._norms = np.sqrt(squares).astype(self.dtype)
            return self._norms

    def _set_inputs(self, inputs: Sequence[LazyTensor]) -> None:
        super()._set_inputs(inputs)
        self._norms = None


class WithRows(Derived):
    """A matrix whose rows at `indices` are those of `rows`, in that order."""

    def __init__(self, matrix: LazyTensor, rows: LazyTensor, indices: Sequence[int]) -> None:
        super().__init__([matrix, rows], matrix.shape, arithmetic_dtype(matrix))
        self._places = np.full(self.shape[0], -1)  # of each row in `rows`
        self._places[list(indices)] = range(len(indices))

    def input_boxes(self, box: Box) -> Sequence[Box]:
        """`box`, and the run of `rows` that has those in it."""
        places = self._places[box.slices[0]]
        taken = places[places >= 0]
        span = (int(taken.min()), int(taken.max()) + 1) if taken.size else (0, 1)
        return box, Box.of([span, box.ranges[1]])

    def compute(self, xp: ModuleType, box: Box, *arrays: Any) -> AnyArray:
        """Take each row from one or the other."""
        matrix, rows = (array.astype(self.dtype, copy=False) for array in arrays)
        places = self._places[box.slices[0]]
        first = self.input_boxes(box)[1].start[0]
        is_replaced = places[:, None] >= 0
        return xp.where(is_replaced, xp.take(rows, places - first, axis=0, mode="clip"), matrix)

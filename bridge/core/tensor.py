"""Lazy tensors: a shape, a dtype, and a way to read any box."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.box import Box, Shape, tile_shape, tiling_fault
from bridge.core.copy import copy_into
from bridge.core.errors import BridgeError
from bridge.core.roles import Role

# Work that needs a temporary array is done in pieces of this size, which stay in the cache.
SCRATCH_BYTES = 2 << 20


class LazyTensor:
    """A tensor whose data stays where it is until a box of it is asked for. Two entries that hold one are tied."""

    role = Role.TENSOR  # what it was in its own framework
    live: Any = None  # the torch or JAX object that it stands for, if it is in memory
    sharding = ""  # how it is spread over chunks or devices, in words
    abstract = False
    in_order = False  # whether it is much cheaper to read from start to end, as compressed chunks are
    is_distributed = False  # whether parts of it are on other ranks

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        valid = all(type(size) is int and 0 <= size < 1 << 56 for size in self.shape)
        if not valid or len(self.shape) > limits.AXES or self.nbytes >= 1 << 56:
            raise ValueError(f"{str(shape)[:100]} is not the shape of a tensor")

    def __repr__(self) -> str:
        return f"{dtypes.name_of(self.dtype)}{list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def order(self) -> Shape:
        """The axes in the order in which cutting them suits the source best."""
        return tuple(range(len(self.shape)))

    @property
    def aligned_tile(self) -> Shape:
        """The cell of a regular grid whose cells each lie on one rank, where the tensor is spread over ranks."""
        return self.shape

    @property
    def inputs(self) -> Sequence["LazyTensor"]:
        """The entries of the source that this tensor is computed from, one step back."""
        return ()

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill `out`, which may have any strides, with a non-empty box. Safe to call from several threads."""
        raise NotImplementedError

    def needs(self, box: Box) -> Iterator[tuple["LazyTensor", Box]]:
        """The boxes of stored chunks and live shards that `read` would read."""
        yield self, box

    def load(self, box: Box | None = None) -> np.ndarray:
        box = self.box if box is None else box
        out = np.empty(box.shape, self.dtype)
        if out.size:
            self.read(box, out)
        return out

    def pieces(self, box: Box, nbytes: int = SCRATCH_BYTES) -> Iterator[Box]:
        """`box`, cut into parts of at most `nbytes` that are cheap to read."""
        return box.tiles(tile_shape(box.shape, self.order, nbytes // self.dtype.itemsize))

    def in_role(self, role: Role) -> "LazyTensor":
        if role == self.role:
            return self
        other = copy.copy(self)
        other.role = role
        return other


class AbstractTensor(LazyTensor):
    """A tensor of a template, which has no values."""

    abstract = True
    modelled_on: LazyTensor | None = None  # the tensor that it is to be sharded like

    def read(self, box: Box, out: np.ndarray) -> None:
        raise BridgeError(f"This {self!r} tensor is abstract or on the meta device, so it has no values.")


class NumpyTensor(LazyTensor):
    """A NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def read(self, box: Box, out: np.ndarray) -> None:
        copy_into(out, self.array[box.slices])


def filled(shape: Shape, dtype: np.dtype, value: Any = 0) -> NumpyTensor:
    return NumpyTensor(np.broadcast_to(np.array(value).astype(dtype), shape))


class Part(NamedTuple):
    """One share of a read: a box of `source`, the view of the output that takes it, and any change on the way."""

    source: LazyTensor
    box: Box
    place: Callable[[np.ndarray], np.ndarray]
    change: Callable[[np.ndarray], np.ndarray] | None = None


def region(box: Box) -> Callable[[np.ndarray], np.ndarray]:
    return lambda out: out[box.slices]


class Composite(LazyTensor):
    """A tensor that is read by reading others."""

    def parts(self, box: Box) -> Iterable[Part]:
        raise NotImplementedError

    def read(self, box: Box, out: np.ndarray) -> None:
        for part in self.parts(box):
            if part.change is None:
                part.source.read(part.box, part.place(out))
            else:
                copy_into(part.place(out), part.change(part.source.load(part.box)))

    def needs(self, box: Box) -> Iterator[tuple[LazyTensor, Box]]:
        for part in self.parts(box):
            yield from part.source.needs(part.box)


class ChunkedTensor(Composite):
    """A tensor made of chunks or shards that each hold one box. `piece(i)` opens the one in row i, when needed."""

    def __init__(
        self, shape: Shape, dtype: np.dtype, starts: Any, sizes: Any, piece: Callable[[int], LazyTensor]
    ) -> None:
        super().__init__(shape, dtype)
        self.starts = np.array(starts, np.int64).reshape(len(starts), len(shape))
        self.stops = self.starts + np.array(sizes, np.int64).reshape(self.starts.shape)
        self._piece = piece
        self._opened: dict[int, LazyTensor] = {}

    def fault(self) -> str | None:
        """What the pieces do wrong, if they do not hold each element exactly once."""
        held = (self.stops != self.starts).all(axis=1)
        return tiling_fault(self.shape, self.starts[held], self.stops[held])

    @cached_property
    def counts(self) -> Shape:
        """Into how many parts each axis is cut."""
        if len(self.starts) < 2:
            return (1,) * len(self.shape)
        return tuple(len(np.unique(column)) for column in self.starts.T)

    def describe(self, noun: str) -> str:
        count = len(self.starts)
        return f"{'×'.join(map(str, self.counts))} {noun}s" if count > 1 else ""

    @property
    def order(self) -> Shape:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: self.counts[axis] == 1))

    def piece(self, row: int) -> LazyTensor:
        if row not in self._opened:
            self._opened.setdefault(row, self._piece(row))
        return self._opened[row]

    def parts(self, box: Box) -> Iterator[Part]:
        touched = (np.maximum(self.starts, box.start) < np.minimum(self.stops, box.stop)).all(axis=1)
        for row in np.flatnonzero(touched).tolist():
            held = Box(tuple(self.starts[row].tolist()), tuple(self.stops[row].tolist()))
            shared = held.overlap(box)
            yield Part(self.piece(row), shared.within(held), region(shared.within(box)))


def roots(tensor: LazyTensor) -> list[LazyTensor]:
    """The entries of the source that `tensor` is computed from."""
    found = [root for source in tensor.inputs for root in roots(source)] or [tensor]
    return list(dict.fromkeys(found))

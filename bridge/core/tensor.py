"""Lazy tensors: a shape, a dtype, and a way to read any box."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bridge.core import dtypes, limits
from bridge.core.box import Box, Shape, tile_shape, tiling_fault
from bridge.core.copy import copy_into
from bridge.core.errors import BridgeError
from bridge.core.extents import Extent
from bridge.core.roles import Role

# A NumPy or a JAX array, in code that serves both. This package does not import JAX.
AnyArray: TypeAlias = Any

# Work that needs a temporary array is done in pieces of this size, which stay in the cache.
SCRATCH_BYTES = 2 << 20
_TOO_LARGE = 1 << 56


class LazyTensor:
    """A tensor whose data stays where it is until a box of it is asked for.

    Two entries of a tree that hold the same object are tied. A tensor either has data of its own, in a file or in
    memory, or is made from `inputs`. One that has inputs runs in two ways: `read` makes a box with NumPy, and `whole`
    makes all of it from whole arrays, for live state that stays on its devices.

    Attributes:
        role: What it was in its own framework.
        live: The torch, JAX or NumPy object that it stands for, if it is in memory.
        sharding: How it is cut into chunks or shards, in words.
        abstract: Whether it has no values.
        in_order: Whether it is much cheaper to read from start to end, as compressed chunks are.
        is_distributed: Whether parts of it may be on other ranks.
    """

    role = Role.TENSOR
    live: Any = None
    sharding = ""
    abstract = False
    in_order = False
    is_distributed = False

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        if not _is_shape(dtype.itemsize, *self.shape):
            raise ValueError(f"{str(shape)[:100]} is not the shape of a tensor")

    def __repr__(self) -> str:
        return f"{dtypes.name_of(self.dtype)}{list(self.shape)}"

    @property
    def nbytes(self) -> int:
        """The size of all its data."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def box(self) -> Box:
        """The box of all its elements."""
        return Box.whole(self.shape)

    @property
    def order(self) -> Shape:
        """The axes in the order in which cutting them suits the source best."""
        return tuple(range(len(self.shape)))

    @property
    def aligned_tile(self) -> Shape:
        """The cell of a regular grid whose cells each lie on one rank: the shape, unless the tensor is sharded."""
        return self.shape

    @property
    def shard_shape(self) -> Shape:
        """The shape of its largest shard or stored chunk: its own, unless it is cut up."""
        return self.shape

    @property
    def on_accelerator(self) -> bool:
        """Whether its own data is in the memory of a device other than the CPU."""
        return False

    @property
    def is_remote(self) -> bool:
        """Whether any of its data is in a bucket or on the Hub."""
        return any(source.is_remote for source in self.inputs)

    @property
    def inputs(self) -> Sequence["LazyTensor"]:
        """The tensors that this one is made from, one step back. The chunks of a stored tensor do not count."""
        return ()

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill `out`, which may have any strides, with a non-empty box. Safe to call from several threads."""
        raise NotImplementedError

    def whole(self, xp: ModuleType, *arrays: Any) -> AnyArray:
        """All of this tensor, from a whole array for each of its `inputs`. `xp` is `jax.numpy` or `numpy`."""
        raise NotImplementedError

    def needs(self, box: Box) -> Iterator[tuple["LazyTensor", Box]]:
        """The boxes of stored chunks and live shards that `read` would read."""
        yield self, box

    def extents(self, box: Box) -> Iterator[Extent]:
        """The bytes of remote objects that `read` would read, as far as that is known without reading any."""
        yield from ()

    def load(self, box: Box | None = None) -> np.ndarray:
        """A new array with the values of `box`, or with all of them."""
        if box is None:
            box = self.box
        out = np.empty(box.shape, self.dtype)
        if out.size:
            self.read(box, out)
        return out

    def pieces(self, box: Box, nbytes: int = SCRATCH_BYTES) -> Iterator[Box]:
        """`box`, cut into parts of at most `nbytes` that are cheap to read."""
        elements = nbytes // self.dtype.itemsize
        return box.tiles(tile_shape(box.shape, self.order, elements))

    def in_role(self, role: Role) -> Self:
        """This tensor if it has that role, and else a copy that has."""
        if role is self.role or role == self.role:
            return self
        other = copy.copy(self)
        other.role = role
        return other

    def with_inputs(self, inputs: Sequence["LazyTensor"]) -> Self:
        """The same operation on other `inputs`, which have the shapes and dtypes of the present ones."""
        other = copy.copy(self)
        other._set_inputs(inputs)
        return other

    def _set_inputs(self, inputs: Sequence["LazyTensor"]) -> None:
        """Point a new copy at `inputs`, and drop whatever it remembers of the old ones."""
        raise NotImplementedError


@lru_cache(maxsize=1024, typed=True)
def _is_shape(itemsize: int, *sizes: int) -> bool:
    """It is cached, since every view of every tensor asks."""
    has_sizes = all(type(size) is int and 0 <= size < _TOO_LARGE for size in sizes)
    return has_sizes and len(sizes) <= limits.AXES and math.prod(sizes) * itemsize < _TOO_LARGE


class AbstractTensor(LazyTensor):
    """A tensor of a template, which has no values.

    Attributes:
        modelled_on: The tensor that it is to be sharded like.
        stated_shard: The shape of its shards, if the template gives it a sharding.
        takes_any_dtype: Whether the template says nothing of its dtype, as a config does not.
    """

    abstract = True
    modelled_on: LazyTensor | None = None
    stated_shard: Shape | None = None
    takes_any_dtype = False

    @property
    def shard_shape(self) -> Shape:
        """What the template says, or else that of the tensor which it is modelled on."""
        if self.modelled_on is not None and self.modelled_on.shape == self.shape:
            return self.modelled_on.shard_shape
        return self.stated_shard or self.shape

    def read(self, box: Box, out: np.ndarray) -> None:
        """Always raises."""
        raise BridgeError(f"This {self!r} tensor is abstract or on the meta device, so it has no values.")


class EmptyVector(LazyTensor):
    """A vector with no elements, whose dtype is looked up only if it is asked for.

    ZeRO 3 saves one in bfloat16 for each parameter, and importing ml_dtypes for those takes as long as converting a
    gigabyte does.
    """

    def __init__(self, dtype_name: str) -> None:
        self.shape = (0,)
        self._dtype_name = dtype_name

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        """Its dtype."""
        return dtypes.by_name(self._dtype_name)

    @property
    def nbytes(self) -> int:
        """None at all."""
        return 0


class NumpyTensor(LazyTensor):
    """A NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def read(self, box: Box, out: np.ndarray) -> None:
        """Copy from the array."""
        copy_into(out, self.array[box.slices])


def filled(shape: Shape, dtype: np.dtype, value: ArrayLike = 0) -> NumpyTensor:
    """A tensor with one value everywhere, which takes no memory."""
    element = np.array(value).astype(dtype)
    return NumpyTensor(np.broadcast_to(element, shape))


class Part(NamedTuple):
    """One share of a read.

    Attributes:
        source: The tensor to read.
        box: The box of it.
        place: Gives the view of the output that takes the data.
        change: Rearranges the data on the way, if it cannot be read straight into that view.
    """

    source: LazyTensor
    box: Box
    place: Callable[[np.ndarray], np.ndarray]
    change: Callable[[np.ndarray], np.ndarray] | None = None


def region(box: Box) -> Callable[[np.ndarray], np.ndarray]:
    """The `place` of a part that fills this box of the output."""
    return lambda out: out[box.slices]


class Composite(LazyTensor):
    """A tensor whose elements are those of other tensors, moved but not changed."""

    def parts(self, box: Box) -> Iterable[Part]:
        """The reads that together fill `box`."""
        raise NotImplementedError

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read each part into its place."""
        for part in self.parts(box):
            place = part.place(out)
            if part.change is None:
                part.source.read(part.box, place)
            else:
                copy_into(place, part.change(part.source.load(part.box)))

    def needs(self, box: Box) -> Iterator[tuple[LazyTensor, Box]]:
        """What each part needs."""
        for part in self.parts(box):
            yield from part.source.needs(part.box)

    def extents(self, box: Box) -> Iterator[Extent]:
        """Those of each part."""
        for part in self.parts(box):
            yield from part.source.extents(part.box)


class ChunkedTensor(Composite):
    """A tensor made of pieces that each hold one box: chunks on disk, or shards on devices.

    Row i of `starts` and `sizes` is the box of the piece that `piece(i)` opens, when it is first needed.
    """

    def __init__(
        self, shape: Shape, dtype: np.dtype, starts: Any, sizes: Any, piece: Callable[[int], LazyTensor]
    ) -> None:
        super().__init__(shape, dtype)
        table = (len(starts), len(shape))
        self.starts = np.array(starts, np.int64).reshape(table)
        self.stops = self.starts + np.array(sizes, np.int64).reshape(table)
        self._open = piece
        self._opened: dict[int, LazyTensor] = {}

    @property
    def _is_one_piece(self) -> bool:
        """Whether one piece holds it all. Most do, and for so small a table NumPy is slower than Python."""
        return (
            len(self.starts) == 1 and tuple(self.stops[0].tolist()) == self.shape and not any(self.starts[0].tolist())
        )

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read from each piece that `box` touches."""
        if self._is_one_piece:
            self.piece(0).read(box, out)
        else:
            super().read(box, out)

    def fault(self) -> str | None:
        """What the pieces do wrong, if they do not hold each element exactly once."""
        if self._is_one_piece:
            return None
        non_empty = (self.stops != self.starts).all(axis=1)
        return tiling_fault(self.shape, self.starts[non_empty], self.stops[non_empty])

    @cached_property
    def counts(self) -> Shape:
        """Into how many parts each axis is cut."""
        if len(self.starts) < 2:
            return (1,) * len(self.shape)
        return tuple(len(np.unique(column)) for column in self.starts.T)

    def describe(self, noun: str) -> str:
        """How it is cut, as in "2×4 chunks", or nothing if it is in one piece."""
        if len(self.starts) < 2:
            return ""
        grid = "×".join(map(str, self.counts))
        return f"{grid} {noun}s"

    @property
    def order(self) -> Shape:
        """The axes that are cut come first."""
        axes = range(len(self.shape))
        if len(self.starts) < 2:
            return tuple(axes)
        return tuple(sorted(axes, key=lambda axis: self.counts[axis] == 1))

    @property
    def shard_shape(self) -> Shape:
        """The longest that a piece is along each axis."""
        if len(self.starts) < 2:
            return self.shape
        return tuple((self.stops - self.starts).max(axis=0).tolist())

    def piece(self, row: int) -> LazyTensor:
        """The piece in this row. Threads that open it at once all get the same object."""
        if row not in self._opened:
            self._opened.setdefault(row, self._open(row))
        return self._opened[row]

    def parts(self, box: Box) -> Iterator[Part]:
        """One part for each piece that `box` touches."""
        for row, held, shared in self.touched(box):
            yield Part(self.piece(row), shared.within(held), region(shared.within(box)))

    def touched(self, box: Box) -> Iterator[tuple[int, Box, Box]]:
        """The row and the box of each piece that `box` touches, and what the two share."""
        lows = np.maximum(self.starts, box.start)
        highs = np.minimum(self.stops, box.stop)
        touched = (lows < highs).all(axis=1)
        rows = np.flatnonzero(touched)
        corners = (map(tuple, table[rows].tolist()) for table in (self.starts, self.stops, lows, highs))
        for row, start, stop, low, high in zip(rows.tolist(), *corners, strict=True):
            yield row, Box(start, stop), Box(low, high)


class Assembled(ChunkedTensor):
    """A tensor whose pieces are open already, such as the shards in the files of several ranks."""

    def __init__(self, shape: Shape, dtype: np.dtype, boxes: Sequence[Box], pieces: Sequence[LazyTensor]) -> None:
        starts = [box.start for box in boxes]
        sizes = [box.shape for box in boxes]
        super().__init__(shape, dtype, starts, sizes, pieces.__getitem__)
        self._pieces = pieces

    @property
    def is_remote(self) -> bool:
        """Whether any piece is."""
        return any(piece.is_remote for piece in self._pieces)


class ChunkStore(Protocol):
    """Where the chunks of one tensor are stored."""

    @property
    def is_remote(self) -> bool:
        """Whether they are in a bucket or on the Hub."""

    def open(self, row: int) -> LazyTensor:
        """The chunk in this row."""

    def extents(self, row: int, box: Box) -> Iterable[Extent]:
        """What opening the chunk in this row, and reading `box` of it, would read."""


class StoredChunks(ChunkedTensor):
    """A tensor whose chunks may each take a read to open."""

    def __init__(self, shape: Shape, dtype: np.dtype, starts: Any, sizes: Any, chunks: ChunkStore) -> None:
        super().__init__(shape, dtype, starts, sizes, chunks.open)
        self._chunks = chunks

    @property
    def is_remote(self) -> bool:
        """Whether its chunks are."""
        return self._chunks.is_remote

    def extents(self, box: Box) -> Iterator[Extent]:
        """Those of each chunk that `box` touches."""
        for row, held, shared in self.touched(box):
            yield from self._chunks.extents(row, shared.within(held))


def roots(tensor: LazyTensor) -> list[LazyTensor]:
    """The tensors with data of their own that `tensor` is made from, each once. That may be `tensor` itself."""
    while len(inputs := tensor.inputs) == 1:
        (tensor,) = inputs
    if not inputs:
        return [tensor]
    found: dict[LazyTensor, None] = {}
    pending = [tensor]
    while pending:
        current = pending.pop()
        inputs = current.inputs
        if inputs:
            pending += reversed(inputs)
        else:
            found[current] = None
    return list(found)


def is_in_order(tensor: LazyTensor) -> bool:
    """Whether all that `tensor` is made from is much cheaper to read from start to end, as compressed chunks are."""
    return all(root.in_order for root in roots(tensor))


def has_distributed_root(tensor: LazyTensor) -> bool:
    """Whether parts of what `tensor` is made from may be on other ranks."""
    return any(root.is_distributed for root in roots(tensor))


def is_on_devices(tensor: LazyTensor) -> bool:
    """Whether reading `tensor` on this host would need other ranks, or a copy from an accelerator."""
    return any(root.is_distributed or root.on_accelerator for root in roots(tensor))

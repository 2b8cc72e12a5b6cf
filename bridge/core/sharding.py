"""Which ranks hold which elements of a tensor.

A `Sharding` is a mesh of ranks and a placement for each dimension of the mesh, from which the boxes of every rank
follow. It needs no framework, so live DTensors, per-rank files and JAX's meshes are all translated to and from it.
Shards that follow no placements, such as FSDP1's flat slices, have only the outcome: their `Holders`.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from bridge.core.box import Box, Shape, ceil_div
from bridge.core.errors import InvalidValue

Coordinate = tuple[int, ...]  # a position in a mesh
Holders = tuple[tuple[Box, tuple[int, ...]], ...]  # each box of a tensor, with the ranks that hold it
_Ranges = list[tuple[int, int]]  # along one axis, each from its start to its stop


class ShardDim(NamedTuple):
    """The placement that splits an axis: torch's `Shard(axis)`, or `_StridedShard(axis, split_factor=stride)`."""

    axis: int
    stride: int = 1


Placements = tuple[ShardDim | None, ...]  # one for each dimension of a mesh; None where it replicates


class MeshSpec(NamedTuple):
    """A mesh of ranks: the ranks in C order, the mesh's shape, and the names of its dimensions."""

    ranks: Sequence[int]  # a tuple or a range, so that the mesh can be hashed
    shape: Shape
    names: tuple[str, ...]

    @classmethod
    def spanning(cls, coordinates: Sequence[Coordinate]) -> "MeshSpec":
        """The smallest mesh that has all these coordinates, with its ranks counted from 0."""
        shape = tuple(max(indices) + 1 for indices in zip(*coordinates, strict=True))
        return cls(range(math.prod(shape)), shape, default_names(len(shape)))

    def coordinates(self) -> dict[int, Coordinate]:
        """Each rank's position in the mesh."""
        return _coordinates(self)

    def check(self) -> None:
        """Raise `InvalidValue` unless the ranks ascend along every dimension."""
        if not _ascends(self):
            raise InvalidValue(
                f"its mesh has the ranks {list(self.ranks)}, which do not ascend along every dimension. Torch's "
                "collectives and its checkpoints disagree on such a mesh. Build the mesh with ascending ranks."
            )


def default_names(dimensions: int) -> tuple[str, ...]:
    """Names for the dimensions of a mesh that has none."""
    return tuple(f"mesh{dim}" for dim in range(dimensions))


class LocalShard(NamedTuple):
    """What one rank holds of a tensor. A strided shard is made of several boxes, and an empty one of none."""

    shape: Shape
    boxes: tuple[tuple[Box, Box], ...]  # a box of the shard, and the box of the whole tensor that it holds


class Sharding(NamedTuple):
    """How a tensor of some shape is spread over a mesh of ranks.

    A strided placement has two meanings, which differ for some uneven sizes. `distribute_tensor` interleaves the
    shards, while FSDP2 splits each tensor-parallel shard again: that is `nested`. `fitted_to` tells them apart.

    Examples:
        >>> mesh = MeshSpec(ranks=(0, 1), shape=(2,), names=("data",))
        >>> Sharding((5, 4), mesh, (ShardDim(0),)).boxes(rank=1)
        [Box(start=(3, 0), stop=(5, 4))]
    """

    shape: Shape
    mesh: MeshSpec
    placements: Placements
    nested: bool = True

    def shard_at(self, coordinate: Coordinate) -> LocalShard:
        """The shard at a position in the mesh."""
        return _shard_at(self.shape, self.mesh.shape, self.placements, coordinate, self.nested)

    def shard(self, rank: int) -> LocalShard | None:
        """The shard of a rank, or None if the rank is not in the mesh."""
        coordinate = self.mesh.coordinates().get(rank)
        return None if coordinate is None else self.shard_at(coordinate)

    def boxes(self, rank: int) -> list[Box]:
        """The boxes of the whole tensor that a rank holds."""
        shard = self.shard(rank)
        if shard is None:
            return []
        return [box for _, box in shard.boxes]

    def holders(self) -> Holders:
        """Each box with its ranks. Those are in the order of the replicas, so the nth of each make one whole copy."""
        return _holders(self)

    def shard_group(self, rank: int) -> tuple[int, ...]:
        """The ranks that hold one whole copy together with `rank`."""
        return _shard_group(self.mesh, self.placements, rank)

    def nesting(self, axis: int) -> list[int] | None:
        """The mesh dimensions that split `axis`, outermost first, or None if no such order gives the strides."""
        return _nesting(self.mesh.shape, self.placements, axis)

    def is_ambiguous(self) -> bool:
        """Whether the two meanings of a strided placement differ here, so that the shards' shapes have to tell."""
        if not any(placement and placement.stride > 1 for placement in self.placements):
            return False
        return self.holders() != self._replace(nested=not self.nested).holders()

    def fitted_to(self, shapes: Mapping[Coordinate, Shape]) -> "Sharding":
        """This sharding, nested or not, whichever gives the shards these shapes. If both do, it is nested.

        Raises:
            InvalidValue: If neither does.
        """
        for nested in (True, False):
            candidate = self._replace(nested=nested)
            if all(_same_shape(candidate.shard_at(at).shape, shape) for at, shape in shapes.items()):
                return candidate
        listing = ", ".join(map(str, itertools.islice(shapes.values(), 8)))
        raise InvalidValue(f"shards of shapes {listing} are not what its placements make of the shape {self.shape}")


def _same_shape(first: Shape, second: Shape) -> bool:
    """Torch has several shapes for a shard of no elements, which all count as one."""
    return first == second or (0 in first and 0 in second)


# A model has thousands of tensors and only a few shardings, so all that follows from one is cached.


@lru_cache(maxsize=256)
def _coordinates(mesh: MeshSpec) -> dict[int, Coordinate]:
    positions = itertools.product(*map(range, mesh.shape))
    return dict(zip(mesh.ranks, positions, strict=True))


@lru_cache(maxsize=256)
def _ascends(mesh: MeshSpec) -> bool:
    rank_at = {coordinate: rank for rank, coordinate in mesh.coordinates().items()}
    for coordinate, rank in rank_at.items():
        for dim, index in enumerate(coordinate):
            previous = (*coordinate[:dim], index - 1, *coordinate[dim + 1 :])
            if index > 0 and rank_at[previous] >= rank:
                return False
    return True


@lru_cache(maxsize=4096)
def _holders(sharding: Sharding) -> Holders:
    ranks_of: dict[Box, list[int]] = {}
    for rank in sharding.mesh.ranks:
        for box in sharding.boxes(rank):
            ranks_of.setdefault(box, []).append(rank)
    return tuple((box, tuple(ranks)) for box, ranks in ranks_of.items())


@lru_cache(maxsize=1024)
def _shard_group(mesh: MeshSpec, placements: Placements, rank: int) -> tuple[int, ...]:
    coordinates = mesh.coordinates()
    if rank not in coordinates:
        return tuple(coordinates)
    own = coordinates[rank]
    replicated = [dim for dim, placement in enumerate(placements) if placement is None]
    group = []
    for other, coordinate in coordinates.items():
        if all(coordinate[dim] == own[dim] for dim in replicated):
            group.append(other)
    return tuple(group)


@lru_cache(maxsize=1 << 14)
def _shard_at(shape: Shape, mesh: Shape, placements: Placements, coordinate: Coordinate, nested: bool) -> LocalShard:
    local_shape = []
    spans_by_axis = []  # a range in the shard, and the range of the whole tensor that it holds
    for axis, size in enumerate(shape):
        ranges = [(0, size)]
        for dim, stride in _splits(mesh, placements, axis, nested):
            ranges = _strided_chunk(ranges, stride, mesh[dim], coordinate[dim])
        lengths = [stop - start for start, stop in ranges]
        edges = [0, *itertools.accumulate(lengths)]
        local_shape.append(edges[-1])
        spans_by_axis.append(list(zip(itertools.pairwise(edges), ranges, strict=True)))

    boxes = []
    for spans in itertools.product(*spans_by_axis):
        in_shard = Box.of([local for local, _ in spans])
        in_whole = Box.of([whole for _, whole in spans])
        boxes.append((in_shard, in_whole))
    return LocalShard(tuple(local_shape), tuple(boxes))


def _splits(mesh: Shape, placements: Placements, axis: int, nested: bool) -> list[tuple[int, int]]:
    """The mesh dimensions that split `axis`, in the order in which they do so, each with its stride."""
    order = _nesting(mesh, placements, axis) if nested else None
    if order is None:
        return _strides(placements, axis)
    return [(dim, 1) for dim in order]


def _strides(placements: Placements, axis: int) -> list[tuple[int, int]]:
    """The mesh dimensions that split `axis`, in the mesh's order, each with its stride."""
    return [(dim, placement.stride) for dim, placement in enumerate(placements) if placement and placement.axis == axis]


def _nesting(mesh: Shape, placements: Placements, axis: int) -> list[int] | None:
    order: list[int] = []
    for dim, stride in reversed(_strides(placements, axis)):
        # A stride is the number of parts that the dimensions outside this one have already made.
        parts = [1]
        for outer in order:
            parts.append(parts[-1] * mesh[outer])
        if stride not in parts:
            return None
        order.insert(parts.index(stride), dim)
    return order


def _strided_chunk(ranges: _Ranges, stride: int, count: int, index: int) -> _Ranges:
    """Split the elements into `stride` groups, and take chunk `index` of `count` from each."""
    kept = []
    for group in range(stride):
        kept += _chunk(_chunk(ranges, stride, group), count, index)
    return kept


def _chunk(ranges: _Ranges, count: int, index: int) -> _Ranges:
    """`torch.chunk(elements, count)[index]`, for the elements of `ranges` laid end to end."""
    total = sum(high - low for low, high in ranges)
    length = ceil_div(total, count)
    offset = index * length  # of the chunk, from the start of the current range
    kept = []
    for low, high in ranges:
        start = low + max(offset, 0)
        stop = min(high, low + offset + length)
        if start < stop:
            kept.append((start, stop))
        offset -= high - low
    return kept

"""Which elements a rank holds under torch's placements. Pure arithmetic, for live tensors and for per-rank files."""

import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from bridge.core.box import Box, Shape
from bridge.core.errors import InvalidValue

Ranges = list[tuple[int, int]]


class ShardDim(NamedTuple):
    """`Shard(axis)`, or `_StridedShard(axis, split_factor=stride)`."""

    axis: int
    stride: int = 1


Cuts = tuple[ShardDim | None, ...]  # one for each mesh dimension; None where it replicates


class Holding(NamedTuple):
    """A rank's shard: its shape, and each box in it with the box of the whole tensor that it holds."""

    shape: Shape
    boxes: tuple[tuple[Box, Box], ...]


def _chunk(ranges: Ranges, count: int, index: int) -> Ranges:
    """`torch.chunk` on the elements of `ranges`, laid end to end."""
    length = -(-sum(high - low for low, high in ranges) // count)
    first, kept = index * length, []
    for low, high in ranges:
        if (start := low + max(first, 0)) < (stop := min(high, low + first + length)):
            kept.append((start, stop))
        first -= high - low
    return kept


def nesting(mesh: Shape, cuts: Cuts, axis: int) -> list[int] | None:
    """The mesh dimensions that cut `axis`, outermost first, or None if no such order gives these strides."""
    order: list[int] = []
    for dim, cut in reversed(list(enumerate(cuts))):
        if cut and cut.axis == axis:
            products = [1, *itertools.accumulate((mesh[other] for other in order), int.__mul__)]
            if cut.stride not in products:
                return None
            order.insert(products.index(cut.stride), dim)
    return order


@lru_cache(maxsize=1 << 14)
def holding(shape: Shape, mesh: Shape, cuts: Cuts, coordinate: Shape, nested: bool = False) -> Holding:
    """The shard at `coordinate`.

    A strided shard has two readings, which differ for some uneven sizes. `distribute_tensor` interleaves, and FSDP2
    cuts each tensor-parallel shard again: that is `nested`.
    """
    per_axis = []
    for axis, size in enumerate(shape):
        ranges = [(0, size)]
        if nested and (order := nesting(mesh, cuts, axis)) is not None:
            steps = [(dim, 1) for dim in order]
        else:
            steps = [(dim, cut.stride) for dim, cut in enumerate(cuts) if cut and cut.axis == axis]
        for dim, stride in steps:
            groups = [_chunk(ranges, stride, group) for group in range(stride)]
            ranges = [span for group in groups for span in _chunk(group, mesh[dim], coordinate[dim])]
        edges = [0, *itertools.accumulate(high - low for low, high in ranges)]
        per_axis.append((edges[-1], list(zip(itertools.pairwise(edges), ranges, strict=True))))
    boxes = [
        (Box.of([local for local, _ in choice]), Box.of([whole for _, whole in choice]))
        for choice in itertools.product(*(spans for _, spans in per_axis))
    ]
    return Holding(tuple(length for length, _ in per_axis), tuple(boxes))


def _alike(expected: Shape, found: Shape) -> bool:
    """Torch has several shapes for a shard of no elements."""
    return expected == found or (0 in expected and 0 in found)


def is_nested(shape: Shape, mesh: Shape, cuts: Cuts, shards: Mapping[Shape, Sequence[int]]) -> bool:
    """Which reading of the placements gives the shards these shapes. Where both do, they hold the same elements."""
    for nested in (True, False):
        if all(_alike(holding(shape, mesh, cuts, at, nested).shape, tuple(found)) for at, found in shards.items()):
            return nested
    found = ", ".join(str(tuple(found)) for found in itertools.islice(shards.values(), 8))
    raise InvalidValue(f"shards of shapes {found} are not what its placements make of the shape {shape}")

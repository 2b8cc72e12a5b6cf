"""Lazy tensors whose shards are in the memory of several ranks.

A rank reads its own shards directly. If it must write a chunk that reaches into another rank's shard, that rank first
leaves the part in a spill file.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bridge.core.box import Box, Shape, ceil_div
from bridge.core.copy import copy_into
from bridge.core.errors import BridgeError
from bridge.core.sharding import Holders
from bridge.core.tensor import ChunkedTensor, LazyTensor, roots

_MOST_TILES_PER_SHARD = 16


class Spills:
    """The parts of one tensor that other ranks have left for this one. Copies of the tensor share this object.

    Attributes:
        parts: What loads the bytes of each box of the whole tensor, while a checkpoint is being written.
    """

    def __init__(self) -> None:
        self.parts: dict[Box, Callable[[], bytes]] = {}


class RankShard(LazyTensor):
    """One shard of a distributed tensor. A rank that lacks it reads the spill files that a holder has left.

    Attributes:
        ranks: The ranks that hold it.
        local: Its data, if this rank is one of them.
    """

    def __init__(self, owner: "DistributedTensor", row: int, local: LazyTensor | None) -> None:
        box, ranks = owner.holders[row]
        super().__init__(box.shape, owner.dtype)
        self.ranks = ranks
        self.local = local
        self._spills = owner.spills
        self._corner = box.start

    def expect(self, box: Box, load: Callable[[], bytes]) -> None:
        """Note what loads a box of this shard, which a rank that holds it has left in a file."""
        self._spills.parts[box.shifted(self._corner)] = load

    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill `out` from this rank's memory, or else from the spill file of exactly this box."""
        if self.local is not None:
            self.local.read(box, out)
            return
        load = self._spills.parts.get(box.shifted(self._corner))
        if load is None:
            raise BridgeError("Part of this tensor is on another rank. Make it whole first, with bridge.gather.")
        data = np.frombuffer(load(), np.uint8)
        copy_into(out, data.view(self.dtype).reshape(box.shape))


class DistributedTensor(ChunkedTensor):
    """A live tensor that is made of the shards of several ranks.

    Args:
        shape: The whole tensor's shape.
        dtype: Its dtype.
        holders: Each shard's box, with the ranks that hold it.
        local: Gives the data of the shard with a box, or None if this rank does not hold it.

    Attributes:
        is_unsharded: Whether it is a plain tensor that only some ranks have. Nothing makes their copies equal.
    """

    is_distributed = True
    is_unsharded = False

    def __init__(
        self, shape: Shape, dtype: np.dtype, holders: Holders, local: Callable[[Box], LazyTensor | None]
    ) -> None:
        boxes = [box for box, _ in holders]
        starts = [box.start for box in boxes]
        sizes = [box.shape for box in boxes]
        super().__init__(shape, dtype, starts, sizes, lambda row: RankShard(self, row, local(boxes[row])))
        self.holders = holders
        self.spills = Spills()

    @property
    def aligned_tile(self) -> Shape:
        """The cell of a regular grid that follows the shards' edges as far as one can."""
        if not self.box.size:
            return self.shape
        starts_by_axis = self.starts.T.tolist()
        return tuple(map(_tile_length, self.shape, starts_by_axis))


def _tile_length(length: int, starts: Sequence[int]) -> int:
    """The length of a tile along an axis on which shards begin at `starts`."""
    edges = set(starts)
    common = math.gcd(*edges) or length
    if common * len(edges) * _MOST_TILES_PER_SHARD >= length:
        return common
    # Shards such as 2, 1, 2, 1 fit no regular grid but a very fine one, which is not worth having.
    return ceil_div(length, len(edges))


def stage_length(sources: Sequence[LazyTensor], axis: int) -> int | None:
    """Where `sources` are joined along `axis`, the length of a tile that reaches from no stage into the next.

    None if the same ranks hold them all, or if only a tile that cuts the sources very fine would do.
    """
    edges = []
    start = 0
    previous: frozenset[int] = frozenset()
    for source in sources:
        holding = _holding_ranks(source) or previous
        if previous and holding != previous:
            edges.append(start)
        previous = holding
        start += source.shape[axis]
    common = math.gcd(*edges)
    return common if common and common * len(sources) * _MOST_TILES_PER_SHARD >= start else None


def _holding_ranks(tensor: LazyTensor) -> frozenset[int]:
    spread = [root for root in roots(tensor) if isinstance(root, DistributedTensor) and root.is_distributed]
    return frozenset(rank for root in spread for _, ranks in root.holders for rank in ranks)


def shards_needed(tensor: LazyTensor, box: Box) -> Iterator[tuple[RankShard, Box]]:
    """The live shards that reading `box` of `tensor` would read, each with the box that is read of it."""
    for source, part in tensor.needs(box):
        if isinstance(source, RankShard):
            yield source, part

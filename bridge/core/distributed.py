"""Live tensors whose shards are on several ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bridge.core.box import Box, Shape
from bridge.core.copy import copy_into
from bridge.core.errors import BridgeError
from bridge.core.sharding import Holders
from bridge.core.tensor import ChunkedTensor, LazyTensor


class SpillFiles:
    """The files in which ranks leave parts of one tensor for each other. Copies of the tensor share this object."""

    prefix: Path | None = None  # of the files' names, while a checkpoint is being written

    def file(self, box: Box) -> Path:
        if self.prefix is None:
            raise BridgeError("Part of this tensor is on another rank. Make it whole first, with bridge.gather.")
        return Path(f"{self.prefix}-{'-'.join(map(str, (*box.start, *box.stop)))}")


class RankShard(LazyTensor):
    """One shard. A rank that lacks it reads the parcels that a holder has left for it."""

    def __init__(self, owner: "DistributedTensor", row: int, local: LazyTensor | None) -> None:
        box, self.ranks = owner.holders[row]
        super().__init__(box.shape, owner.dtype)
        self._parcels, self._corner, self.local = owner.spills, box.start, local

    def spill(self, box: Box) -> Path:
        """The file for a box of this shard."""
        return self._parcels.file(box.shifted(self._corner))

    def read(self, box: Box, out: np.ndarray) -> None:
        if self.local:
            return self.local.read(box, out)
        data = np.fromfile(self.spill(box), np.uint8)
        return copy_into(out, data.view(self.dtype).reshape(box.shape))


class DistributedTensor(ChunkedTensor):
    """`local(box)` is a shard if this rank has it, and else None."""

    is_distributed = True

    def __init__(
        self, shape: Shape, dtype: np.dtype, holders: Holders, local: Callable[[Box], LazyTensor | None]
    ) -> None:
        starts, sizes = [box.start for box, _ in holders], [box.shape for box, _ in holders]
        super().__init__(shape, dtype, starts, sizes, lambda row: RankShard(self, row, local(holders[row][0])))
        self.holders = holders
        self.spills = SpillFiles()

    @property
    def aligned_tile(self) -> Shape:
        if not self.box.size:
            return self.shape

        def cell(length: int, starts: Sequence[int]) -> int:
            common = math.gcd(*starts) or length
            # Shards such as 2, 1, 2, 1 fit no regular grid but a very fine one, which is not worth having.
            return common if 16 * common * len(starts) >= length else -(-length // len(starts))

        return tuple(
            max(cell(n, sorted(set(starts))), 1) for n, starts in zip(self.shape, self.starts.T.tolist(), strict=True)
        )


def shards_needed(tensor: LazyTensor, box: Box) -> Iterator[tuple[RankShard, Box]]:
    return ((piece, part) for piece, part in tensor.needs(box) if isinstance(piece, RankShard))

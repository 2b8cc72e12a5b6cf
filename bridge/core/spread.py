"""Live tensors whose shards are on several ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bridge.core.box import Box, Shape
from bridge.core.copying import copy_into
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor, Mosaic

Holders = tuple[tuple[Box, tuple[int, ...]], ...]  # each shard, with the ranks that have it


class Held(LazyTensor):
    """One shard. A rank that lacks it reads the parcels that a holder has left for it in the `parcels` folder."""

    def __init__(self, owner: "Spread", row: int, local: LazyTensor | None) -> None:
        box, self.ranks = owner.holders[row]
        super().__init__(box.shape, owner.dtype)
        self.owner, self.corner, self.local = owner, box.start, local

    def read(self, box: Box, out: np.ndarray) -> None:
        if self.local:
            return self.local.read(box, out)
        if self.owner.parcels is None:
            raise BridgeError("Part of this tensor is on another rank. Gather it first, or leave it out.")
        data = np.fromfile(self.owner.parcel(box.shifted(self.corner)), np.uint8)
        return copy_into(out, data.view(self.dtype).reshape(box.shape))


class Spread(Mosaic):
    """`local(box)` is a shard if this rank has it, and else None."""

    spread = True
    parcels: Path | None = None  # the start of its parcels' file names

    def __init__(
        self, shape: Shape, dtype: np.dtype, holders: Holders, local: Callable[[Box], LazyTensor | None]
    ) -> None:
        starts, sizes = [box.start for box, _ in holders], [box.shape for box, _ in holders]
        super().__init__(shape, dtype, starts, sizes, lambda row: Held(self, row, local(holders[row][0])))
        self.holders = holders

    def parcel(self, box: Box) -> Path:
        return Path(f"{self.parcels}-{'-'.join(map(str, (*box.start, *box.stop)))}")

    @property
    def grain(self) -> Shape:
        def cell(length: int, starts: Sequence[int]) -> int:
            common = math.gcd(*starts) or length
            # Shards such as 2, 1, 2, 1 fit no regular grid but a very fine one, which is not worth having.
            return common if 16 * common * len(starts) >= length else -(-length // len(starts))

        return tuple(
            max(cell(n, sorted(set(starts))), 1) for n, starts in zip(self.shape, self.starts.T.tolist(), strict=True)
        )


def shards_needed(tensor: LazyTensor, box: Box) -> Iterator[tuple[Held, Box]]:
    return ((piece, part) for piece, part in tensor.needs(box) if isinstance(piece, Held))

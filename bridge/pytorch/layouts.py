"""How a DTensor lies on its mesh, as a value."""

import itertools
import weakref
from functools import lru_cache
from typing import Any, NamedTuple

from torch.distributed.tensor import Replicate, Shard

from bridge.core.box import Box, Shape
from bridge.core.distributed import Holders
from bridge.core.errors import InvalidValue
from bridge.core.placements import Cuts, Holding, ShardDim, holding
from bridge.pytorch.internals import StridedShard


class MeshSpec(NamedTuple):
    """A DeviceMesh: its ranks in C order, its shape, and the names of its dimensions."""

    ranks: tuple[int, ...]
    shape: Shape
    names: tuple[str, ...]

    def coordinates(self) -> dict[int, Shape]:
        return _coordinates(self)

    def check(self) -> None:
        if not _ascends(self):
            raise InvalidValue(
                f"its mesh has the ranks {list(self.ranks)}, which do not ascend along every dimension. Torch's "
                "collectives and its checkpoints disagree on such a mesh. Build the mesh with ascending ranks."
            )


@lru_cache(maxsize=256)
def _coordinates(grid: MeshSpec) -> dict[int, Shape]:
    return dict(zip(grid.ranks, itertools.product(*map(range, grid.shape)), strict=True))


@lru_cache(maxsize=256)
def _ascends(grid: MeshSpec) -> bool:
    ranks = {at: rank for rank, at in grid.coordinates().items()}
    return all(
        ranks[(*at[:dim], index - 1, *at[dim + 1 :])] < rank
        for at, rank in ranks.items()
        for dim, index in enumerate(at)
        if index
    )


_grids: dict[int, MeshSpec] = {}


def grid_of(mesh: Any) -> MeshSpec:
    if id(mesh) not in _grids:  # `mesh.mesh` is worked out anew at every use
        names = mesh.mesh_dim_names or [f"mesh{dim}" for dim in range(mesh.ndim)]
        _grids[id(mesh)] = MeshSpec(tuple(mesh.mesh.flatten().tolist()), tuple(mesh.shape), tuple(names))
        weakref.finalize(mesh, _grids.pop, id(mesh))
    return _grids[id(mesh)]


def cuts_of(placements: Any, axes: int) -> Cuts:
    """A Partial counts as whole, as it is once it has been reduced."""
    return tuple(
        ShardDim(placement.dim % axes, int(getattr(placement, "split_factor", 1)))
        if isinstance(placement, Shard | StridedShard)
        else None
        for placement in placements
    )


def placements_of(cuts: Cuts) -> list[Any]:
    return [
        Replicate()
        if cut is None
        else Shard(cut.axis)
        if cut.stride == 1
        else StridedShard(cut.axis, split_factor=cut.stride)
        for cut in cuts
    ]


class Layout(NamedTuple):
    shape: Shape
    grid: MeshSpec
    cuts: Cuts
    nested: bool = True

    def holding(self, rank: int) -> Holding | None:
        at = self.grid.coordinates().get(rank)
        return None if at is None else holding(self.shape, self.grid.shape, self.cuts, at, self.nested)

    def holders(self) -> Holders:
        return _holders(self)

    def is_ambiguous(self) -> bool:
        """Whether the two readings of a strided shard differ, so that the ranks' shapes have to tell."""
        return (
            any(cut and cut.stride > 1 for cut in self.cuts) and self.holders() != self._replace(nested=False).holders()
        )

    def shard_group(self, rank: int) -> tuple[int, ...]:
        """The ranks that hold one whole copy together with `rank`."""
        return _shard_group(self.grid, tuple(cut is None for cut in self.cuts), rank)

    def __str__(self) -> str:
        return _describe(self.grid.shape, self.cuts)


@lru_cache(maxsize=4096)
def _holders(layout: Layout) -> Holders:
    """Each shard's ranks are in the order of their replicas, so that position n in every list is one whole copy."""
    found: dict[Box, list[int]] = {}
    for rank in layout.grid.ranks:
        shard = layout.holding(rank)
        for _, box in shard.boxes if shard else ():
            found.setdefault(box, []).append(rank)
    return tuple((box, tuple(ranks)) for box, ranks in found.items())


@lru_cache(maxsize=256)
def _shard_group(grid: MeshSpec, replicated: tuple[bool, ...], rank: int) -> tuple[int, ...]:
    places = grid.coordinates()
    fixed = [(dim, places[rank][dim]) for dim, whole in enumerate(replicated) if whole and rank in places]
    return tuple(other for other, at in places.items() if all(at[dim] == index for dim, index in fixed))


@lru_cache(maxsize=256)
def _describe(mesh: Shape, cuts: Cuts) -> str:
    return f"{', '.join(map(str, placements_of(cuts)))} on {'×'.join(map(str, mesh))}"

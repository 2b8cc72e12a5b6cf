"""Translates torch's DeviceMesh and placements to and from a `Sharding`."""

import weakref
from collections.abc import Sequence
from functools import lru_cache

from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from bridge.core.box import Shape
from bridge.core.sharding import MeshSpec, Placements, ShardDim, Sharding, default_names
from bridge.pytorch.internals import StridedShard

_mesh_specs: dict[int, MeshSpec] = {}  # by the id of the DeviceMesh, for as long as that lives


def mesh_spec(mesh: DeviceMesh) -> MeshSpec:
    """A DeviceMesh as a value. It is cached, since torch works out `mesh.mesh` anew at every use."""
    if id(mesh) not in _mesh_specs:
        ranks = mesh.mesh.flatten().tolist()
        names = mesh.mesh_dim_names or default_names(mesh.ndim)
        _mesh_specs[id(mesh)] = MeshSpec(tuple(ranks), tuple(mesh.shape), tuple(names))
        weakref.finalize(mesh, _mesh_specs.pop, id(mesh))
    return _mesh_specs[id(mesh)]


def dtensor_sharding(tensor: DTensor) -> Sharding:
    """How a DTensor is sharded. A Partial placement counts as replicated, as it is once it has been reduced."""
    return _sharding(tensor.shape, mesh_spec(tensor.device_mesh), tensor.placements)


@lru_cache(maxsize=4096)
def _sharding(shape: Shape, mesh: MeshSpec, placements: Sequence[Placement]) -> Sharding:
    translated = tuple(_from_torch(placement, len(shape)) for placement in placements)
    return Sharding(tuple(shape), mesh, translated)


def _from_torch(placement: Placement, axes: int) -> ShardDim | None:
    if isinstance(placement, StridedShard):  # in some releases, this is a kind of Shard
        return ShardDim(placement.dim % axes, int(placement.split_factor))
    if isinstance(placement, Shard):
        return ShardDim(placement.dim % axes)
    return None


def torch_placements(placements: Placements) -> list[Placement]:
    """The placements as torch's own objects."""
    return [_to_torch(placement) for placement in placements]


def _to_torch(placement: ShardDim | None) -> Placement:
    if placement is None:
        return Replicate()
    if placement.stride == 1:
        return Shard(placement.axis)
    return StridedShard(placement.axis, split_factor=placement.stride)


def partials(tensor: DTensor) -> list[Placement]:
    """The placements along which a DTensor has yet to be reduced."""
    return [placement for placement in tensor.placements if placement.is_partial()]


def reduced(tensor: DTensor) -> DTensor:
    """A DTensor with its Partial placements replicated. Collective."""
    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.redistribute(placements=placements)


def describe(sharding: Sharding) -> str:
    """A sharding in torch's words, such as "R, S(0) on 2×4"."""
    return _describe(sharding.mesh.shape, sharding.placements)


@lru_cache(maxsize=256)
def _describe(mesh: Shape, placements: Placements) -> str:
    words = ", ".join(map(str, torch_placements(placements)))
    sizes = "×".join(map(str, mesh))
    return f"{words} on {sizes}"

"""Translates devices, meshes and shardings between torch and JAX."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import jax
import torch
import torch.distributed as dist
from jax.sharding import Mesh, NamedSharding

from bridge.core.errors import BridgeError
from bridge.core.ranks import Ranks
from bridge.core.sharding import MeshSpec, Placements, ShardDim, Sharding
from bridge.interop.copies.jax_layout import is_torchs_too
from bridge.pytrees.shardings import Choice, auto_mesh, named, spec_axes

# Both take collectives to work out, so they are kept for the life of the process.
_devices_by_ranks: dict[tuple, dict[int, jax.Device]] = {}
_device_meshes: dict[tuple, dist.DeviceMesh] = {}


def jax_device(device: torch.device) -> jax.Device:
    """This process's JAX device for a torch device. If JAX has none of that kind, it is its first."""
    try:
        candidates = jax.local_devices(backend=device.type)
    except RuntimeError:
        return jax.local_devices()[0]
    if device.type != "cpu":
        for candidate in candidates:
            if candidate.local_hardware_id == device.index:
                return candidate
    return candidates[0]


def torch_device(device: jax.Device | None) -> torch.device:
    """The torch device for one of this process's JAX devices. If torch lacks that, it is the CPU."""
    if device is not None and is_torchs_too(device):
        return torch.device("cuda", device.local_hardware_id)
    return torch.device("cpu")


def devices_of(ranks: Ranks, device: torch.device) -> dict[int, jax.Device] | None:
    """Each rank's JAX device, or None if JAX does not span the ranks. Collective, until it has found them once."""
    key = tuple(ranks.members), device.type
    if key not in _devices_by_ranks:
        ids = ranks.run_and_gather(lambda: jax_device(device).id)
        are_distinct = len(set(ids)) == ranks.size
        if not are_distinct or (ranks.size > 1 and jax.process_count() == 1):
            return None
        by_id = {one.id: one for one in jax.devices(jax_device(device).platform)}
        _devices_by_ranks[key] = {rank: by_id[id_] for rank, id_ in zip(ranks.members, ids, strict=True)}
    return _devices_by_ranks[key]


def jax_mesh(spec: MeshSpec, devices: Mapping[int, jax.Device]) -> Mesh:
    """The JAX mesh for a mesh of ranks. `devices` has each rank's device."""
    return auto_mesh(tuple(devices[rank] for rank in spec.ranks), spec.shape, spec.names)


def device_mesh(sharding: jax.sharding.Sharding, ranks: Mapping[int, int]) -> dist.DeviceMesh:
    """The DeviceMesh that is equivalent to a sharding's Mesh. `ranks` has each JAX process's rank. Collective."""
    if not isinstance(sharding, NamedSharding) or not _has_one_device_per_process(sharding.mesh):
        raise BridgeError(
            "A DTensor has one device for each rank, and these arrays' mesh does not. Pass mesh= or like=."
        )
    mesh = sharding.mesh
    members = [ranks[device.process_index] for device in mesh.devices.flat]
    MeshSpec(tuple(members), mesh.devices.shape, mesh.axis_names).check()
    key = mesh, dist.group.WORLD
    if key not in _device_meshes:
        device_type = torch_device(next(iter(mesh.local_devices), jax.local_devices()[0])).type
        grid = torch.tensor(members).view(mesh.devices.shape)
        _device_meshes[key] = dist.DeviceMesh(device_type, grid, mesh_dim_names=mesh.axis_names)
    return _device_meshes[key]


def _has_one_device_per_process(mesh: Mesh) -> bool:
    return len({device.process_index for device in mesh.devices.flat}) == mesh.size


def _paired_names(spec: MeshSpec, jax_names: Sequence[str], by_name: bool) -> Sequence[str] | None:
    """The JAX mesh axis for each dimension of `spec`: its namesake, or the one in its position. None if neither."""
    names = spec.names if by_name else jax_names
    return names if len(names) == len(spec.shape) else None


@lru_cache(maxsize=4096)
def jax_sharding(sharding: Sharding, mesh: Mesh) -> Choice | None:
    """Torch's sharding on `mesh`, with any axis that JAX cannot cut that way replicated. None if the meshes differ."""
    by_name = set(sharding.mesh.names) <= set(mesh.axis_names)
    names = _paired_names(sharding.mesh, mesh.axis_names, by_name)
    if names is None:
        return None

    axes = []
    is_uneven = False
    for axis, size in enumerate(sharding.shape):
        dims = sharding.nesting(axis)
        if dims is None or size % math.prod(mesh.shape[names[dim]] for dim in dims):
            dims = []
            is_uneven = True
        axes.append([names[dim] for dim in dims])
    return Choice(named(mesh, axes), is_uneven)


def placements_of(sharding: jax.sharding.Sharding, spec: MeshSpec) -> Placements | None:
    """The placements that a JAX sharding means on a mesh of ranks, or None if the meshes differ."""
    if not isinstance(sharding, NamedSharding):
        return None
    by_name = set(sharding.mesh.axis_names) <= set(spec.names)
    names = _paired_names(spec, sharding.mesh.axis_names, by_name)
    if names is None:
        return None

    placements: list[ShardDim | None] = [None] * len(names)
    for axis, entry in enumerate(sharding.spec):
        dims = [names.index(name) for name in spec_axes(entry)]
        for position, dim in enumerate(dims):
            # Torch splits in the mesh's order, so a later dimension that JAX puts outside this one is a stride.
            stride = math.prod(spec.shape[outer] for outer in dims[:position] if outer > dim)
            placements[dim] = ShardDim(axis, stride)
    return tuple(placements)

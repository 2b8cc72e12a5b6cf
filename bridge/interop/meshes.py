"""DeviceMesh and placements, to and from Mesh and PartitionSpec."""

import math
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bridge.core.errors import BridgeError
from bridge.core.ranks import Ranks
from bridge.core.sharding import MeshSpec, Placements, ShardDim, Sharding

_known_devices: dict[tuple, dict[int, Any]] = {}
_device_meshes: dict[tuple, Any] = {}


def jax_device(device: torch.device) -> Any:
    """This process's JAX device for a torch device."""
    try:
        devices = jax.local_devices(backend=device.type)
    except RuntimeError as error:
        raise BridgeError(
            f"JAX has no {device.type} back end. Install one, or write a checkpoint with convert."
        ) from error
    return next((one for one in devices if device.type != "cpu" and one.local_hardware_id == device.index), devices[0])


def torch_device(device: Any) -> torch.device:
    return torch.device("cuda", device.local_hardware_id) if device.platform == "gpu" else torch.device("cpu")


def devices_of(ranks: Ranks, device: torch.device) -> dict[int, Any] | None:
    """Each rank's JAX device, or None if JAX does not span the ranks. Collective at its first call."""
    if (key := (tuple(ranks.members), device.type)) not in _known_devices:
        numbers = ranks.run_and_gather(lambda: jax_device(device).id)
        if len(set(numbers)) < ranks.size or (ranks.size > 1 and jax.process_count() == 1):
            return None
        by_number = {one.id: one for one in jax.devices(device.type)}
        _known_devices[key] = {rank: by_number[number] for rank, number in zip(ranks.members, numbers, strict=True)}
    return _known_devices[key]


@lru_cache(maxsize=64)
def _mesh(devices: tuple, shape: tuple[int, ...], names: tuple[str, ...]) -> Mesh:
    return Mesh(np.array(devices).reshape(shape), names, axis_types=(AxisType.Auto,) * len(names))


def jax_mesh(grid: MeshSpec, devices: dict[int, Any]) -> Mesh:
    return _mesh(tuple(devices[rank] for rank in grid.ranks), grid.shape, grid.names)


def automatic(array: jax.Array) -> jax.Array:
    """The same array on a mesh whose axes let XLA choose shardings, since explicit ones refuse most reshapes."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    mesh = _mesh(tuple(sharding.mesh.devices.flat), sharding.mesh.devices.shape, sharding.mesh.axis_names)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, sharding.spec), shards)


@lru_cache(maxsize=4096)
def sharding_of(layout: Sharding, mesh: Mesh) -> tuple[NamedSharding, bool] | None:
    """The layout on `mesh`, and whether an axis that JAX cannot cut so is replicated. None if the meshes differ."""
    grid = layout.mesh
    names = grid.names if set(grid.names) <= set(mesh.axis_names) else mesh.axis_names
    if len(names) != len(grid.shape):
        return None
    spec, uneven = [], False
    for axis, size in enumerate(layout.shape):
        order = layout.nesting(axis)
        if order is None or size % math.prod(mesh.shape[names[dim]] for dim in order):
            order, uneven = [], True
        axes = tuple(names[dim] for dim in order)
        spec.append(axes if len(axes) > 1 else axes[0] if axes else None)
    while spec and spec[-1] is None:
        spec.pop()
    return NamedSharding(mesh, PartitionSpec(*spec)), uneven


def placements_of(sharding: Any, grid: MeshSpec) -> Placements | None:
    """The placements that a sharding's spec means on `grid`, or None if the meshes differ."""
    if not isinstance(sharding, NamedSharding):
        return None
    theirs = sharding.mesh.axis_names
    names = grid.names if set(theirs) <= set(grid.names) else theirs
    if len(names) != len(grid.shape):
        return None
    cuts: list[ShardDim | None] = [None] * len(names)
    for axis, entry in enumerate(sharding.spec):
        order = [names.index(name) for name in ((entry,) if isinstance(entry, str) else entry or ())]
        for position, dim in enumerate(order):
            cuts[dim] = ShardDim(axis, math.prod(grid.shape[outer] for outer in order[:position] if outer > dim))
    return tuple(cuts)


def device_mesh(sharding: Any, ranks: dict[int, int]) -> Any:
    """The DeviceMesh that is equivalent to a sharding's Mesh. `ranks` has each JAX process's rank. Collective."""
    mesh = getattr(sharding, "mesh", None)
    if mesh is None or len({device.process_index for device in mesh.devices.flat}) != mesh.size:
        raise BridgeError(
            "A DTensor has one device for each rank, and these arrays' mesh does not. Pass mesh= or like=."
        )
    members = [ranks[device.process_index] for device in mesh.devices.flat]
    MeshSpec(tuple(members), mesh.devices.shape, mesh.axis_names).check()
    if (key := (mesh, dist.group.WORLD)) not in _device_meshes:
        kind = torch_device(mesh.devices.flat[0]).type
        _device_meshes[key] = dist.DeviceMesh(
            kind, torch.tensor(members).view(mesh.devices.shape), mesh_dim_names=mesh.axis_names
        )
    return _device_meshes[key]

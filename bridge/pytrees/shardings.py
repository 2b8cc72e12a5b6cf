"""Reads JAX shardings, and chooses one for an array that is to be made."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from bridge.core.box import Box, Shape, ceil_div
from bridge.core.errors import BridgeError, warn
from bridge.core.text import listed

SpecEntry = str | tuple[str, ...] | None  # what a PartitionSpec says of one axis


class Choice(NamedTuple):
    """The sharding that is chosen for an array.

    Attributes:
        sharding: None is the default device or, for an array that is computed on the devices, XLA's choice.
        is_uneven: Whether an axis that should be sharded is replicated, since JAX cannot cut it that way.
    """

    sharding: Sharding | None
    is_uneven: bool = False


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    """The box that a shard's index selects."""
    return Box.of([part.indices(size)[:2] for part, size in zip(index, shape, strict=True)])


def describe(sharding: Sharding | None) -> str:
    """A sharding in words, as in "P('data', None) on 2×4". Nothing, unless it is over a mesh."""
    if not isinstance(sharding, NamedSharding):
        return ""
    spec = ", ".join(map(repr, sharding.spec))
    mesh = "×".join(map(str, sharding.mesh.axis_sizes))
    return f"P({spec}) on {mesh}"


def shard_shape(shape: Shape, sharding: Sharding | None) -> Shape:
    """The shape of an array's largest shard. Unlike JAX's own method, this takes a template that it cannot divide."""
    if not isinstance(sharding, NamedSharding):
        return shape
    lengths = list(shape)
    for axis, entry in zip(range(len(shape)), sharding.spec, strict=False):
        if entry is not PartitionSpec.UNCONSTRAINED:
            count = math.prod(sharding.mesh.shape[name] for name in spec_axes(entry))
            lengths[axis] = ceil_div(shape[axis], count)
    return tuple(lengths)


def spec_entry(mesh_axes: Sequence[str]) -> SpecEntry:
    """The entry of a PartitionSpec that shards an axis over these mesh axes, outermost first."""
    if not mesh_axes:
        return None
    return mesh_axes[0] if len(mesh_axes) == 1 else tuple(mesh_axes)


def spec_axes(entry: SpecEntry) -> tuple[str, ...]:
    """The inverse of `spec_entry`."""
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else entry


def is_uncommitted(template: object) -> bool:
    """Whether a leaf of `like` is an array that JAX is free to move between devices."""
    return isinstance(template, jax.Array) and not template.committed


def of_template(name: str, template: object, mesh: Mesh | None) -> Sharding | None:
    """The sharding of a leaf of `like`, if it has one.

    `eval_shape` gives shardings with no devices. Those come from `mesh`, or else from the current mesh.
    """
    if not isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return None
    sharding = template.sharding
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding

    if mesh is None:
        mesh = jax.sharding.get_mesh()
    if mesh.empty and not any(sharding.spec):
        return None
    names = sharding.mesh.axis_names
    if mesh.empty or not set(names) <= set(mesh.axis_names):
        raise BridgeError(f"{name}: like shards it over {names}, with no devices. Pass that mesh as mesh=.")
    return NamedSharding(mesh, sharding.spec)


@lru_cache(maxsize=64)
def auto_mesh(devices: tuple[jax.Device, ...], shape: Shape, names: tuple[str, ...]) -> Mesh:
    """A mesh whose axes let XLA choose shardings."""
    grid = np.array(devices).reshape(shape)
    return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))


def with_auto_axes(array: jax.Array) -> jax.Array:
    """The same array on a mesh whose axes let XLA choose shardings, since explicit ones refuse most reshapes."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    explicit = sharding.mesh
    mesh = auto_mesh(tuple(explicit.devices.flat), explicit.devices.shape, explicit.axis_names)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, sharding.spec), shards)


def named(mesh: Mesh, axes: Sequence[Sequence[str]]) -> NamedSharding:
    """The sharding that cuts each of an array's axes over these mesh axes. Its spec has no None at the end."""
    entries = [spec_entry(mesh_axes) for mesh_axes in axes]
    while entries and entries[-1] is None:
        entries.pop()
    return NamedSharding(mesh, PartitionSpec(*entries))


def replicated(mesh: Mesh) -> NamedSharding:
    """All of an array on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def by_rows(shape: Shape, mesh: Mesh) -> Choice:
    """The first axis over the whole mesh, as FSDP shards."""
    if not shape:
        return Choice(replicated(mesh))
    if shape[0] % mesh.size:
        return Choice(replicated(mesh), is_uneven=True)
    spec = PartitionSpec(spec_entry(mesh.axis_names))
    return Choice(NamedSharding(mesh, spec))


def warn_uneven(names: Sequence[str]) -> None:
    """Warn of the arrays whose `Choice` was uneven, if there are any."""
    if names:
        warn(f"JAX cannot shard unevenly, so an axis of these is replicated: {listed(names)}.")

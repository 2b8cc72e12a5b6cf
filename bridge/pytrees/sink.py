"""Makes sharded JAX arrays from lazy tensors, reading for each device only its shard."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bridge.core.blocks import Block
from bridge.core.box import Box, Shape
from bridge.core.elementwise import cast
from bridge.core.errors import BridgeError, warn
from bridge.core.fill import Target, batches, fill
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.pytrees.source import box_of
from bridge.types import ProgressCallback


def canonical(name: str, tensor: LazyTensor) -> LazyTensor:
    """With x64 off, JAX has only 32 bits. The values must then fit exactly."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(tensor.dtype))
    fault = (
        f"{name}: its {tensor.dtype} values do not fit {dtype}, which is all that JAX has "
        'with x64 off. Call jax.config.update("jax_enable_x64", True) first, or exclude it.'
    )
    return cast(tensor, dtype, fault)


def concrete(name: str, sharding: Any, mesh: Mesh | None) -> Any:
    """A template's sharding. `eval_shape` gives one with no devices, which `mesh` or the current mesh supplies."""
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    mesh = mesh or jax.sharding.get_mesh()
    if mesh.empty and not any(sharding.spec):
        return None
    if mesh.empty or not set(sharding.mesh.axis_names) <= set(mesh.axis_names):
        raise BridgeError(
            f"{name}: like shards it over {sharding.mesh.axis_names}, with no devices. Pass that mesh as mesh=."
        )
    return NamedSharding(mesh, sharding.spec)


def by_rows(name: str, shape: Shape, mesh: Mesh, uneven: list[str]) -> NamedSharding:
    """The first axis over the whole mesh, as FSDP shards."""
    if shape and shape[0] % mesh.size == 0:
        return NamedSharding(mesh, PartitionSpec(mesh.axis_names if len(mesh.axis_names) > 1 else mesh.axis_names[0]))
    uneven += [name] * bool(shape)
    return NamedSharding(mesh, PartitionSpec())


def warn_uneven(names: Sequence[str]) -> None:
    if names:
        listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
        warn(f"JAX cannot shard unevenly, so an axis of these is replicated: {listed}.")


def device_boxes(name: str, shape: Shape, sharding: Any) -> dict[Any, Box]:
    """What each of this process's devices holds. With no sharding, the default device, written None, holds all."""
    if sharding is None:
        return {None: Box.whole(shape)}
    try:
        sharding.shard_shape(shape)
        return {
            device: box_of(index, shape) for device, index in sharding.addressable_devices_indices_map(shape).items()
        }
    except (ValueError, IndexError) as error:
        raise BridgeError(
            f"{name}: JAX cannot shard {shape} as {sharding}. Replicate the axis that does not divide."
        ) from error


def assemble(tensor: LazyTensor, sharding: Any, shards: Sequence[jax.Array]) -> jax.Array:
    if sharding is None:
        return shards[0]
    return jax.make_array_from_single_device_arrays(tensor.shape, sharding, list(shards), dtype=tensor.dtype)


def in_role(array: jax.Array, role: Role) -> jax.Array:
    return jax.random.wrap_key_data(array, impl=role.key_impl) if role.is_key else array


def _aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """On the CPU, JAX takes over memory that is aligned to 64 bytes, and copies any other."""
    nbytes = Box.whole(shape).size * dtype.itemsize
    memory = np.empty(nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def read(tensors: Mapping[str, tuple[LazyTensor, Any]], progress: ProgressCallback | None) -> dict[str, jax.Array]:
    """An array for each tensor and sharding. A box that several devices hold is read once."""
    boxes = {name: device_boxes(name, tensor.shape, sharding) for name, (tensor, sharding) in tensors.items()}
    blocks = [(Block(name, tensors[name][0], box),) for name in tensors for box in dict.fromkeys(boxes[name].values())]
    shards: dict[tuple[str, Any], jax.Array] = {}
    for batch, meter in batches(blocks, lambda item: item[0], progress):
        targets = [Target(block, _aligned(block.box.shape, block.tensor.dtype)) for (block,) in batch]
        fill(targets, meter)
        placed = {
            (block.name, device): jax.device_put(host, device)
            for block, host in targets
            for device, box in boxes[block.name].items()
            if box == block.box
        }
        jax.block_until_ready(list(placed.values()))
        shards |= placed
    return {name: assemble(*tensors[name], [shards[name, device] for device in boxes[name]]) for name in tensors}

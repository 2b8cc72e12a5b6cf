"""Makes sharded JAX arrays from lazy tensors, reading for each device only its shard."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bridge.core.blocks import Block
from bridge.core.box import Box, Shape
from bridge.core.elementwise import cast
from bridge.core.errors import BridgeError
from bridge.core.fill import Target, batches, fill
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.pytrees.shardings import box_of
from bridge.types import ProgressCallback

_ALIGNMENT = 64  # on the CPU, JAX takes over memory that is aligned to this, and copies any other


class ArrayRequest(NamedTuple):
    """An array to make: a name that no other request has, its values, and its sharding, if it is to have one."""

    name: str
    tensor: LazyTensor
    sharding: jax.sharding.Sharding | None

    def device_boxes(self) -> dict[jax.Device | None, Box]:
        """What each of this process's devices holds. With no sharding, the default device, written None, holds all."""
        shape = self.tensor.shape
        if self.sharding is None:
            return {None: Box.whole(shape)}
        try:
            self.sharding.shard_shape(shape)  # raises if an axis does not divide
            indices = self.sharding.addressable_devices_indices_map(shape)
            return {device: box_of(index, shape) for device, index in indices.items()}
        except (ValueError, IndexError) as error:
            raise BridgeError(
                f"{self.name}: JAX cannot shard {shape} as {self.sharding}. Replicate the axis that does not divide."
            ) from error


def canonical(name: str, tensor: LazyTensor) -> LazyTensor:
    """`tensor` in the dtype that JAX gives it. With x64 off that has only 32 bits, and the values must fit exactly."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(tensor.dtype))
    if dtype == tensor.dtype:
        return tensor
    fault = (
        f"{name}: its {tensor.dtype} values do not fit {dtype}, which is all that JAX has "
        'with x64 off. Call jax.config.update("jax_enable_x64", True) first, or exclude it.'
    )
    return cast(tensor, dtype, fault)


def read(requests: Sequence[ArrayRequest], progress: ProgressCallback | None) -> dict[str, jax.Array]:
    """An array for each request, by its name. A box that several devices hold is read once."""
    device_boxes = {request.name: request.device_boxes() for request in requests}
    holders: dict[Block, list[jax.Device | None]] = {}
    for name, tensor, _ in requests:
        for device, box in device_boxes[name].items():
            holders.setdefault(Block(name, tensor, box), []).append(device)

    shards: dict[tuple[str, jax.Device | None], jax.Array] = {}
    for batch, meter in batches(list(holders), lambda block: block, progress):
        targets = [Target(block, _aligned_empty(block.box.shape, block.tensor.dtype)) for block in batch]
        fill(targets, meter)
        placed = {}
        for block, host in targets:
            for device in holders[block]:
                placed[block.name, device] = jax.device_put(host, device)
        jax.block_until_ready(list(placed.values()))
        shards |= placed

    arrays = {}
    for request in requests:
        own = [shards[request.name, device] for device in device_boxes[request.name]]
        arrays[request.name] = assemble(request, own)
    return arrays


def assemble(request: ArrayRequest, shards: list[jax.Array]) -> jax.Array:
    """The array that has these shards, one for each of the request's `device_boxes`."""
    _, tensor, sharding = request
    if sharding is None:
        return shards[0]
    return jax.make_array_from_single_device_arrays(tensor.shape, sharding, shards, dtype=tensor.dtype)


def in_role(array: jax.Array, role: Role) -> jax.Array:
    """`array`, or the typed PRNG key whose data it is."""
    if role.is_key:
        return jax.random.wrap_key_data(array, impl=role.key_impl)
    return array


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes].view(dtype).reshape(shape)

"""Makes JAX arrays from shards that are filled on the host, or by torch on a GPU."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from bridge.core.box import Box, Shape
from bridge.core.errors import BridgeError
from bridge.core.roles import Role
from bridge.core.tree import is_instance
from bridge.interop.copies.buffers import Array, on_gpu
from bridge.interop.copies.jax_layout import is_in_gpu_memory
from bridge.pytrees.shardings import box_of

_ALIGNMENT = 64  # JAX takes over memory that is aligned to this. Any other it copies on a CPU, and refuses on a GPU


class JaxTarget:
    """Makes arrays with this sharding. With none, they are on the default device, and free to move.

    Raises:
        BridgeError: If the sharding does not divide the shape.
    """

    def __init__(self, name: str, shape: Shape, dtype: np.dtype, role: Role, sharding: Sharding | None) -> None:
        self.key = sharding
        self.dtype = dtype
        self.sharding = sharding
        self._shape = shape
        self._role = role

        self._devices: dict[Box, list[jax.Device]] = {}
        self._positions: dict[tuple, int] = {}  # of the box that each of JAX's indices means
        for device, index in self._indices(name).items():
            box = box_of(index, shape)
            if box not in self._devices:
                self._positions[_hashable(index)] = len(self._devices)
            self._devices.setdefault(box, []).append(device)
        self.boxes: Sequence[Box] = [Box.whole(shape)] if sharding is None else list(self._devices)
        self._is_on_gpu = sharding is not None and is_in_gpu_memory(sharding)
        self._is_on_cpu = {device.platform for device in self._all_devices()} == {"cpu"}

    def _indices(self, name: str) -> dict[jax.Device, tuple]:
        if self.sharding is None:
            return {}
        try:
            self.sharding.shard_shape(self._shape)  # raises if an axis does not divide
            return self.sharding.addressable_devices_indices_map(self._shape)
        except (ValueError, IndexError) as error:
            raise BridgeError(
                f"{name}: JAX cannot shard {self._shape} as {self.sharding}. Replicate the axis that does not divide."
            ) from error

    def open(self, box: Box, on_host: bool) -> tuple[Any, Array]:
        """Memory that JAX can take over as it is."""
        if self._is_on_gpu and not on_host:
            device = sys.modules["torch"].device("cuda", self._devices[box][0].local_hardware_id)
            memory = on_gpu().empty(box.shape, self.dtype, device)
        else:
            memory = _aligned_empty(box.shape, self.dtype)
        return memory, memory

    def share(self, shard: Any, crop: Box) -> Array | None:
        """A view of a torch tensor. JAX itself copies one on the host that it cannot use."""
        if not is_instance(shard, "torch", "Tensor"):
            return None
        view = on_gpu().plain(shard[crop.slices])
        if isinstance(view, np.ndarray):
            return view
        can_be_adopted = self._is_on_gpu and view.is_cuda and view.is_contiguous() and not view.data_ptr() % _ALIGNMENT
        if not can_be_adopted or not any(view.device.index == one.local_hardware_id for one in self._all_devices()):
            return None
        on_gpu().synchronize([view.device])
        return view

    def _all_devices(self) -> list[jax.Device]:
        return [device for devices in self._devices.values() for device in devices]

    def close(self, box: Box, memory: Array) -> Any:
        """An array on each device that holds the box. On CPUs, the memory waits for `assemble`, which is quicker."""
        if self._is_on_cpu:
            return memory
        if self.sharding is None:
            return jax.block_until_ready(jax.device_put(memory))
        data = memory if isinstance(memory, np.ndarray) else _adopted(memory)
        kind = self.sharding.memory_kind
        places = [make_single_device_sharding(device, memory_kind=kind) for device in self._devices[box]]
        return jax.block_until_ready([jax.device_put(data, place) for place in places])

    def assemble(self, shards: Sequence[Any]) -> jax.Array:
        """The array, or the typed PRNG key whose data it is."""
        if self.sharding is None:
            (array,) = shards
        elif self._is_on_cpu:
            array = jax.make_array_from_callback(self._shape, self.sharding, lambda index: shards[self._find(index)])
        else:
            arrays = [array for replicas in shards for array in replicas]
            array = jax.make_array_from_single_device_arrays(self._shape, self.sharding, arrays, dtype=self.dtype)
        return self.in_role(array)

    def _find(self, index: tuple) -> int:
        return 0 if len(self.boxes) == 1 else self._positions[_hashable(index)]

    def in_role(self, array: jax.Array) -> jax.Array:
        """`array`, or the typed PRNG key whose data it is."""
        if self._role.is_key:
            return jax.random.wrap_key_data(array, impl=self._role.key_impl)
        return array


def _hashable(index: tuple) -> tuple:
    return tuple([part.start for part in index])


def _adopted(tensor: Any) -> jax.Array:
    """A tensor on a GPU as an array that shares its memory. Torch exports only from the current device."""
    with sys.modules["torch"].cuda.device(tensor.device):
        return jax.dlpack.from_dlpack(tensor)


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

"""The layout of a JAX array."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bridge.core.box import Box
from bridge.core.sharding import Holders
from bridge.core.tensor import LazyTensor
from bridge.interop.copies.layout import UNSEEN, Span, misfit
from bridge.pytrees.shardings import box_of
from bridge.pytrees.source import DeviceShard, JaxArray


def is_torchs_too(device: jax.Device) -> bool:
    """Whether a JAX device is a GPU that torch can use as well. If torch was never imported, none is."""
    if device.platform != "gpu" or "torch" not in sys.modules:
        return False
    cuda = sys.modules["torch"].cuda
    return cuda.is_available() and device.local_hardware_id < cuda.device_count()


def is_in_gpu_memory(sharding: jax.sharding.Sharding) -> bool:
    """Whether this process's shards are in memory that torch can use too, and not offloaded."""
    devices = sharding.addressable_devices
    return bool(devices) and sharding.memory_kind == "device" and all(map(is_torchs_too, devices))


class JaxLayout:
    """The layout of a JAX array, or of a typed PRNG key's data. Of shards that are alike, the first is read."""

    is_partial = False

    def __init__(self, tensor: LazyTensor) -> None:
        assert isinstance(tensor, JaxArray)
        self._is_key = tensor.role.is_key
        self._type = type(tensor.live)
        self._outline = tensor.live.shape, tensor.live.dtype
        self._sharding = tensor.live.sharding

        array = tensor.array
        positions: dict[Box, int] = {}
        for position, shard in enumerate(array.addressable_shards):
            positions.setdefault(box_of(shard.index, array.shape), position)
        self.boxes: Sequence[Box] = list(positions)
        self._positions = list(positions.values())
        self._shard_bytes = max((box.size for box in self.boxes), default=0) * tensor.dtype.itemsize
        self._is_on_one_device = len(array.sharding.device_set) == 1
        self._is_on_cpu = not tensor.on_accelerator
        self.is_on_gpu = is_in_gpu_memory(array.sharding)

    def misfit(self, leaf: Any) -> str | None:
        """Why `leaf` does not fit, if it has another shape, dtype or sharding, or has no values."""
        shape, dtype = self._outline
        if type(leaf) is not self._type or (leaf.shape, leaf.dtype) != self._outline:
            return misfit(leaf, f"a JAX array of {dtype}{list(shape)}")
        if leaf.is_deleted():
            return "it was donated or deleted, so it has no values."
        if leaf.sharding != self._sharding:
            if not self._is_equivalent(leaf.sharding):
                return misfit(leaf, str(self._sharding), f"sharded as {leaf.sharding}")
            self._sharding = leaf.sharding  # jit spells a sharding in its own way, and will again
        return None

    def _is_equivalent(self, sharding: jax.sharding.Sharding) -> bool:
        shape, _ = self._outline
        is_in_same_memory = sharding.memory_kind == self._sharding.memory_kind
        return is_in_same_memory and sharding.is_equivalent_to(self._sharding, len(shape))

    def data(self, leaf: jax.Array) -> jax.Array:
        """The array, or a key's data."""
        return jax.random.key_data(leaf) if self._is_key else leaf

    def shards(self, leaf: jax.Array) -> list[jax.Array]:
        """An array on one device for each box."""
        array = self.data(leaf)
        if self._is_on_one_device:
            return [array]
        return list(map(array.addressable_data, self._positions))

    def buffer(self, shard: jax.Array) -> Any:
        """A view that NumPy or torch takes once JAX has computed the shard, or else a lazy tensor."""
        if self._is_on_cpu:
            return np.asarray(shard)
        if self.is_on_gpu and hasattr(sys.modules["torch"], shard.dtype.name):
            return sys.modules["torch"].from_dlpack(shard)
        return DeviceShard(shard)

    def spans(self, shards: Sequence[jax.Array]) -> list[Span]:
        """Where their memory is, if torch could have that too."""
        if not (self._is_on_cpu or self.is_on_gpu):
            return [UNSEEN] * len(shards)
        starts = [shard.unsafe_buffer_pointer() for shard in shards]
        return [(start, start + self._shard_bytes) for start in starts]

    def identity(self, leaf: jax.Array) -> Hashable:
        """Only one array is tied to itself."""
        return id(leaf)


def holders_by_rank(tensor: LazyTensor, rank_of_process: Mapping[int, int], rank: int) -> Holders | None:
    """An array's holders, with ranks in place of process indices. None, if all of it is in this process."""
    assert isinstance(tensor, JaxArray)
    if not tensor.is_distributed:
        return None
    rank_of_process = {**rank_of_process, jax.process_index(): rank}
    return tuple(
        (box, tuple(rank_of_process[process] for process in processes if process in rank_of_process))
        for box, processes in tensor.holders
    )

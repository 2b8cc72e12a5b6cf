"""JAX arrays, concrete or abstract, as lazy tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from bridge.core import dtypes
from bridge.core.box import Box
from bridge.core.copy import copy_into
from bridge.core.distributed import DistributedTensor
from bridge.core.roles import Role
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.values import Refused

_KEY_KINDS = {"fry": "threefry2x32", "rbg": "rbg", "urbg": "unsafe_rbg"}


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return Box.of([part.indices(size)[:2] for part, size in zip(index, shape, strict=True)])


def describe(sharding: Any) -> str:
    if isinstance(sharding, NamedSharding):
        return f"P({', '.join(map(repr, sharding.spec))}) on {'×'.join(map(str, sharding.mesh.axis_sizes))}"
    return ""


class _Shard(LazyTensor):
    def __init__(self, array: jax.Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def read(self, box: Box, out: np.ndarray) -> None:
        if next(iter(self.array.devices())).platform == "cpu":
            copy_into(out, np.asarray(self.array)[box.slices])
        else:  # JAX would keep a host copy of the whole shard for as long as the array lives
            copy_into(out, np.asarray(jax.lax.dynamic_slice(self.array, box.start, box.shape)))


class JaxArray(DistributedTensor):
    """Its holders are processes, by their JAX index."""

    def __init__(self, array: jax.Array) -> None:
        held: dict[Box, dict[int, None]] = {}
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            held.setdefault(box_of(index, array.shape), {})[device.process_index] = None
        self.local = {box_of(shard.index, array.shape): shard.data for shard in reversed(array.addressable_shards)}
        holders = tuple((box, tuple(processes)) for box, processes in held.items())
        super().__init__(
            array.shape, array.dtype, holders, lambda box: _Shard(self.local[box]) if box in self.local else None
        )
        self.array, self.is_distributed = array, len(self.local) < len(holders)


def lazy(leaf: Any) -> Any:
    """A typed PRNG key becomes its data, in the role of a key."""
    data, role = leaf, Role.TENSOR
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        kind = str(leaf.dtype)[4:-1]
        role = Role.prng_key(_KEY_KINDS.get(kind, kind))
        data = (
            jax.random.key_data(leaf)
            if isinstance(leaf, jax.Array)
            else jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        )
    if dtypes.name_of(data.dtype) not in dtypes.IN_JAX:
        return Refused(f"has the dtype {data.dtype}, which is not supported")
    if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and leaf.is_deleted()):
        return Refused("is a tracer, or an array that was donated or deleted")
    tensor = JaxArray(data) if isinstance(leaf, jax.Array) else AbstractTensor(data.shape, data.dtype)
    tensor.live, tensor.role, tensor.sharding = leaf, role, describe(leaf.sharding)
    return tensor

"""Makes torch tensors, DTensors and ShardedTensors from shards that are filled on the host or on their devices."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from bridge.core.box import Box
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.tree import is_instance
from bridge.interop.copies.buffers import Array
from bridge.interop.copies.torch_buffers import as_buffer
from bridge.interop.copies.torch_layout import Outline, TorchLayout, outline_of
from bridge.pytorch.placements import partials, torch_placements
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.tensors import HOST, torch_dtype, unwrapped


class TorchTarget:
    """Makes tensors with the shape, dtype and role of `tensor`, where `place` says.

    Args:
        tensor: The first values.
        place: The device and the sharding.
        template: The tensor of `like` that `place` was taken from, if any.

    Attributes:
        layout: That of a tensor which can be filled in place of a new one.
    """

    def __init__(self, tensor: LazyTensor, place: TensorTarget, template: object = None) -> None:
        self.key: Hashable = place.device, place.sharding, id(place.sharded)
        self.dtype = tensor.dtype
        self.boxes: Sequence[Box] = place.boxes(tensor.shape)
        self._place = place
        self._dtype = torch_dtype(tensor.dtype)
        self._is_parameter = tensor.role == Role.PARAMETER and self._dtype.is_floating_point
        self.layout = TorchLayout(self._outline(tensor, template), self.boxes, place.sharding, place.device)

    def _outline(self, tensor: LazyTensor, template: object) -> Outline:
        sharding = self._place.sharding
        if self._place.sharded is not None:
            return Outline(*outline_of(self._place.sharded))._replace(dtype=self._dtype)
        if sharding is None:
            return Outline(tensor.shape, self._dtype)
        placements = tuple(torch_placements(sharding.placements))
        if isinstance(template, DTensor) and not partials(template):
            placements = template.placements  # torch has more than one way to spell some
        shard = sharding.shard(own_rank())
        local_shape = shard.shape if shard and 0 not in shard.shape else None
        return Outline(tensor.shape, self._dtype, self._place.mesh, placements, local_shape)

    def open(self, box: Box, on_host: bool) -> tuple[torch.Tensor, Array]:
        """A new tensor, on its own device unless NumPy is to fill it."""
        memory = torch.empty(box.shape, dtype=self._dtype, device=HOST if on_host else self._place.device)
        return memory, as_buffer(memory)

    def share(self, shard: Any, crop: Box) -> torch.Tensor | None:
        """A view of a torch tensor, or of a JAX array whose memory torch can use."""
        if is_instance(shard, "jax", "Array"):
            from bridge.interop.copies.jax_layout import is_in_gpu_memory

            if shard.device.platform != "cpu" and not is_in_gpu_memory(shard.sharding):
                return None
            shard = torch.from_dlpack(shard)
        if not isinstance(shard, torch.Tensor) or shard.device != self._place.device:
            return None
        return unwrapped(shard[crop.slices])

    def close(self, box: Box, memory: torch.Tensor) -> torch.Tensor:
        """The tensor, on its device."""
        return memory.to(self._place.device)

    def assemble(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """The tensor that has these shards."""
        tensor = self._place.assemble(dict(zip(self.boxes, shards, strict=True)), self._dtype)
        return torch.nn.Parameter(tensor) if self._is_parameter else tensor

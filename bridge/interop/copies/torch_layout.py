"""The layout of a torch tensor, a DTensor or a ShardedTensor."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from bridge.core.box import Box, Shape
from bridge.core.sharding import Holders, Sharding
from bridge.core.tensor import LazyTensor
from bridge.interop.copies.layout import UNSEEN, Span, misfit
from bridge.interop.copies.torch_buffers import as_buffer
from bridge.pytorch import internals
from bridge.pytorch.internals import ShardedTensor
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.shards import shard_box
from bridge.pytorch.source import TorchDistributed, identity
from bridge.pytorch.tensors import is_wrapper, resolved


class Outline(NamedTuple):
    """What two tensors must share for the same copies to serve both.

    Attributes:
        shape: The whole tensor's.
        dtype: Its dtype.
        mesh: A DTensor's mesh.
        placements: A DTensor's placements, or the boxes of a ShardedTensor that this rank holds.
        local_shape: The shape of a DTensor's shard, unless that has no elements.
    """

    shape: Shape
    dtype: torch.dtype
    mesh: Any = None
    placements: tuple | None = None
    local_shape: Shape | None = None

    def __str__(self) -> str:
        contents = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        if self.mesh is not None:
            local = "empty" if self.local_shape is None else list(self.local_shape)
            return f"a DTensor of {contents}, {self.placements} on {self.mesh}, whose shard here is {local}"
        if self.placements is not None:
            return f"a ShardedTensor of {contents}, with shards here at {[box.start for box in self.placements]}"
        return f"a tensor of {contents}"


def outline_of(tensor: torch.Tensor) -> tuple:
    """The fields of a tensor's `Outline`, as a plain tuple, which is quicker to make and equal to it."""
    if isinstance(tensor, DTensor):
        local = internals.local_tensor(tensor)
        local_shape = local.shape if local.numel() else None
        return tensor.shape, tensor.dtype, tensor.device_mesh, tensor.placements, local_shape
    if isinstance(tensor, ShardedTensor):
        return tensor.size(), tensor.dtype, None, tuple(map(shard_box, tensor.local_shards())), None
    return tensor.shape, tensor.dtype, None, None, None


class TorchLayout:
    """The layout of tensors that have this `outline`. With none, the tensor is another stage's."""

    def __init__(
        self, outline: Outline | None, boxes: Sequence[Box], sharding: Sharding | None, device: torch.device
    ) -> None:
        self._outline = outline
        self.boxes = boxes
        self.is_on_gpu = device.type != "cpu"
        is_dtensor = outline is not None and outline.mesh is not None
        placements = outline.placements if outline and is_dtensor else None
        self.is_partial = any(placement.is_partial() for placement in placements or ())

        # Where each box lies in a DTensor's shard, if it is made of several.
        shard = sharding.shard(own_rank()) if sharding and is_dtensor else None
        self._slices = [inside.slices for inside, _ in shard.boxes] if shard and len(boxes) > 1 else None

    def misfit(self, leaf: Any) -> str | None:
        """Why `leaf` does not fit, if it has another outline, or has no values."""
        if self._outline is None:
            return None
        if not isinstance(leaf, torch.Tensor):
            return misfit(leaf, str(self._outline))
        outline = outline_of(leaf)
        if outline != self._outline:
            return misfit(leaf, str(self._outline), str(Outline(*outline)))
        if self._outline.placements is None and leaf.layout != torch.strided:
            return misfit(leaf, str(self._outline), "a sparse tensor")
        if not isinstance(leaf, ShardedTensor) and leaf.is_meta:
            return "it is on the meta device, so it has no values."
        return None

    def memory(self, leaf: torch.Tensor) -> list[torch.Tensor]:
        """The plain tensors that hold `boxes`, as they are."""
        if isinstance(leaf, ShardedTensor):
            by_box = {shard_box(shard): shard.tensor for shard in leaf.local_shards()}
            return [by_box[box] for box in self.boxes]
        if not isinstance(leaf, DTensor):
            return [internals.waited(leaf)]
        local = internals.local_tensor(leaf)
        if self._slices:
            return [local.detach()[slices] for slices in self._slices]
        return [local] if self.boxes else []

    def shards(self, leaf: torch.Tensor) -> list[torch.Tensor]:
        """Tensors with the values of `boxes`."""
        return [resolved(tensor) for tensor in self.memory(leaf)]

    buffer = staticmethod(as_buffer)

    def spans(self, shards: Sequence[torch.Tensor]) -> list[Span]:
        """Where their memory is."""
        return list(map(span_of, shards))

    def identity(self, leaf: torch.Tensor) -> Hashable:
        """Tensors that show the same memory in the same way are tied."""
        return identity(leaf)


def span_of(tensor: torch.Tensor) -> Span:
    """Where a plain tensor's memory begins and ends. A wrapper subclass does not say."""
    if is_wrapper(tensor):
        return UNSEEN
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def layout_of(tensor: LazyTensor) -> tuple[TorchLayout, Holders | None]:
    """The layout of a lazy tensor that stands for a torch one, and its holders if they are not this rank alone."""
    outline = None if tensor.live is None else Outline(*outline_of(tensor.live))
    if not isinstance(tensor, TorchDistributed):
        return TorchLayout(outline, [tensor.box], None, tensor.live.device), None
    shards = tensor.shards
    return TorchLayout(outline, list(shards.local), shards.sharding, shards.device), shards.holders

"""Makes torch tensors with a given layout, from lazy tensors, whole tensors or shards."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from bridge.core.blocks import Block
from bridge.core.box import Box, Shape, c_strides
from bridge.core.fill import Target, batches, fill
from bridge.core.ranks import Ranks
from bridge.core.sharding import Sharding
from bridge.core.tensor import LazyTensor
from bridge.pytorch import internals
from bridge.pytorch.exchange import Delivery, exchange
from bridge.pytorch.placements import torch_placements
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.shards import LiveShards
from bridge.pytorch.tensors import as_bits, as_numpy, is_wrapper, plain_copy, torch_dtype, unwrapped
from bridge.types import ProgressCallback


class TensorTarget(NamedTuple):
    """Where a tensor is to be: whole on a device, as a DTensor with a `layout` on a `mesh`, or as `sharded` is."""

    device: torch.device
    sharding: Sharding | None = None
    mesh: Any = None
    sharded: Any = None
    empty_shape: Shape | None = None  # of this rank's shard, if it has no elements: the layout does not tell that

    @classmethod
    def of(cls, tensor: Any, shards: LiveShards | None) -> "TensorTarget":
        device = shards.device if shards else tensor.device
        if isinstance(tensor, DTensor) and shards:
            device = torch.device(tensor.device_mesh.device_type) if device.type == "meta" else device
            local = internals.local_tensor(tensor)
            empty_shape = None if local.numel() else tuple(local.shape)
            return cls(device, shards.sharding, tensor.device_mesh, empty_shape=empty_shape)
        return cls(torch.device("cpu") if device.type == "meta" else device, sharded=tensor if shards else None)

    def boxes(self, shape: Sequence[int]) -> list[Box]:
        """What this rank holds."""
        if self.sharding:
            shard = self.sharding.shard(own_rank())
            return [box for _, box in shard.boxes] if shard else []
        if self.sharded is not None:
            return [Box.at(s.metadata.shard_offsets, s.metadata.shard_sizes) for s in self.sharded.local_shards()]
        return [Box.whole(shape)]

    def cut(self, whole: torch.Tensor) -> Any:
        """A whole tensor, as this rank's part of it."""
        if self.sharding is None and self.sharded is None:
            return whole.to(self.device)
        pieces = {box: plain_copy(whole[box.slices], self.device) for box in self.boxes(whole.shape)}
        return self.assemble(pieces, whole.dtype)

    def assemble(self, pieces: Mapping[Box, torch.Tensor], dtype: torch.dtype) -> Any:
        if self.sharded is not None:
            metadata = copy.deepcopy(self.sharded.metadata())
            metadata.tensor_properties.dtype, metadata.tensor_properties.requires_grad = dtype, False
            pairs = zip(pieces.values(), self.sharded.local_shards(), strict=True)
            return internals.sharded_like(
                self.sharded, [internals.ShardedTensorShard(t, s.metadata) for t, s in pairs], metadata
            )
        if self.sharding is None:
            return next(iter(pieces.values()))
        shard, shape = self.sharding.shard(own_rank()), self.sharding.shape
        if self.empty_shape is not None:
            local = torch.empty(self.empty_shape, dtype=dtype, device=self.device)
        elif len(pieces) == 1:
            (local,) = pieces.values()
        else:
            local = torch.empty(shard.shape if shard else (0,), dtype=dtype, device=self.device)
            for inside, box in shard.boxes if shard else ():
                as_bits(local)[inside.slices] = as_bits(pieces[box])
        placements = torch_placements(self.sharding.placements)
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=c_strides(shape))


class BoxRequest(NamedTuple):
    name: str
    source: LazyTensor | torch.Tensor | LiveShards
    boxes: Sequence[Box]
    device: torch.device
    into: Mapping[Box, torch.Tensor] | None = None  # memory to fill, for a source that is lazy


def fetch(
    requests: Sequence[BoxRequest], ranks: Ranks, share: bool = False, progress: ProgressCallback | None = None
) -> list[dict[Box, torch.Tensor]]:
    """The boxes that this rank asks for. Collective. With `share`, a box that is at hand is not copied."""
    by_name = sorted(enumerate(requests), key=lambda pair: pair[1].name)
    sharded = [(number, request.source) for number, request in by_name if isinstance(request.source, LiveShards)]
    results: list[dict[Box, torch.Tensor]] = [{} for _ in requests]

    def take_local() -> list[tuple[list[Box], int]]:
        """For each sharded source, the boxes that are still missing, and which copy of it this rank sees."""
        for request, result in zip(requests, results, strict=True):
            source = request.source
            for box in request.boxes:
                held = source.local.get(box) if isinstance(source, LiveShards) else source
                if isinstance(held, torch.Tensor):
                    piece = unwrapped(held if tuple(held.shape) == box.shape else held[box.slices])
                    fresh = {} if share else {"copy": True, "memory_format": torch.contiguous_format}
                    result[box] = as_bits(piece).to(request.device, **fresh).view(piece.dtype)
        _read(
            [pair for pair in zip(requests, results, strict=True) if isinstance(pair[0].source, LazyTensor)], progress
        )
        return [([box for box in requests[n].boxes if box not in results[n]], found.replica) for n, found in sharded]

    missing = dict(zip(ranks.members, ranks.run_and_gather(take_local), strict=True))
    orders = {}
    for position, (number, source) in enumerate(sharded):
        asked = {rank: found[position] for rank, found in missing.items()}
        wanted = [(rank, box) for rank, (boxes, seen) in asked.items() for box in boxes if seen == source.replica]
        if any(boxes for boxes, _ in asked.values()):
            orders[number] = Delivery(source, tuple(wanted), requests[number].device)
    for number, pieces in zip(orders, exchange(list(orders.values()), ranks) if orders else (), strict=True):
        results[number] |= pieces
    return [{box: result[box] for box in request.boxes} for request, result in zip(requests, results, strict=True)]


def _read(pending: Sequence[tuple[BoxRequest, dict[Box, torch.Tensor]]], progress: ProgressCallback | None) -> None:
    """Read lazy tensors straight into torch's memory."""
    blocks = [(Block(r.name, r.source, box), r, result) for r, result in pending for box in r.boxes]  # type: ignore[arg-type]
    for batch, meter in batches(blocks, lambda item: item[0], progress):
        hosts = []
        for block, request, _ in batch:
            host = (request.into or {}).get(block.box)
            if host is None or host.device.type != "cpu" or is_wrapper(host):
                host = torch.empty(block.box.shape, dtype=torch_dtype(block.tensor.dtype), device="cpu")
            hosts.append(host)
        fill([Target(b, as_numpy(host, b.tensor.dtype)) for (b, *_), host in zip(batch, hosts, strict=True)], meter)
        for (block, request, result), host in zip(batch, hosts, strict=True):
            memory = (request.into or {}).get(block.box)
            result[block.box] = host.to(request.device) if memory is None else memory.copy_(host)

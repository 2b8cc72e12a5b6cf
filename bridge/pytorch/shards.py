"""Takes DTensors and ShardedTensors apart into one form, after a check that the ranks agree on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate

from bridge.core.box import Box, Shape, tiling_fault
from bridge.core.errors import BridgeError, InvalidValue
from bridge.core.ranks import Ranks
from bridge.core.sharding import Coordinate, Holders, MeshSpec, ShardDim, Sharding
from bridge.pytorch import internals
from bridge.pytorch.internals import ShardedTensor, ShardedTensorShard
from bridge.pytorch.placements import describe, dtensor_sharding
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.tensors import resolved

SHARDED = (DTensor, ShardedTensor)


@dataclass(eq=False, slots=True)
class LiveShards:
    """A sharded tensor in memory, as one rank sees it.

    Attributes:
        shape: The whole tensor's shape.
        dtype: Its dtype.
        device: Where this rank's shards are.
        holders: Each box of the tensor, with the ranks that hold it.
        local: The data of the boxes that this rank holds.
        sharding: What gives those holders, if any mesh and placements do.
        replica: A sliced mesh lists other ranks on each replica. This number tells those replicas apart.
    """

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    holders: Holders
    local: Mapping[Box, torch.Tensor]
    sharding: Sharding | None = None
    replica: int = 0


def collect_shards(
    tensors: Mapping[str, torch.Tensor], ranks: Ranks, check: Callable[[], None] | None = None
) -> dict[str, LiveShards]:
    """Take sharded tensors apart. Collective: all ranks raise if one does, or if they disagree on the tensors.

    Args:
        tensors: DTensors and ShardedTensors, by name.
        ranks: The ranks that hold them.
        check: A check of the caller's own to run first, which saves it a collective.
    """
    survey = _Survey(tensors, check)
    reports = dict(zip(ranks.members, ranks.run_and_gather(survey.report), strict=True))
    ranks.agree(survey.descriptions)

    by_id: dict[int, LiveShards] = {}
    for name in sorted(tensors):  # reducing a Partial is a collective, so the order must be the same everywhere
        tensor = tensors[name]
        if id(tensor) in by_id:
            continue
        facts = {member: report[name] for member, report in reports.items() if name in report}
        if isinstance(tensor, ShardedTensor):
            by_id[id(tensor)] = _of_sharded_tensor(name, tensor, facts)
            continue
        sharding = survey.shardings[name]
        if facts:
            sharding = _fitted(name, sharding, dict(facts.values()))
        by_id[id(tensor)] = _of_dtensor(tensor, sharding, survey.rank)
    return {name: by_id[id(tensor)] for name, tensor in tensors.items()}


class _Survey:
    """What one rank can tell of the tensors by itself."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], check: Callable[[], None] | None) -> None:
        self._tensors = tensors
        self._check = check
        self.rank = own_rank()
        self.descriptions: dict[str, str] = {}  # which must be the same on every rank
        self.shardings: dict[str, Sharding] = {}

    def report(self) -> dict[str, Any]:
        """Describe and check each tensor, and return what the other ranks cannot work out.

        That is a ShardedTensor's boxes, and the coordinate and shape of a shard whose sharding is ambiguous.
        """
        if self._check:
            self._check()
        facts: dict[str, Any] = {}
        for name, tensor in self._tensors.items():
            if isinstance(tensor, ShardedTensor):
                self.descriptions[name] = f"ShardedTensor {tensor.dtype} {tuple(tensor.size())}"
                facts[name] = list(_local_shards(tensor))
            elif fact := self._examine(name, tensor):
                facts[name] = fact
        return facts

    def _examine(self, name: str, tensor: DTensor) -> tuple[Coordinate, Shape] | None:
        sharding = dtensor_sharding(tensor)
        self.shardings[name] = sharding
        description = f"DTensor {tensor.dtype} {sharding.shape} {describe(sharding)}"
        if None in sharding.placements and (partials := _partials(tensor)):
            description += f" {partials}"
        self.descriptions[name] = description
        try:
            sharding.mesh.check()
        except InvalidValue as error:
            raise InvalidValue(f"{name}: {error}") from None

        coordinate = sharding.mesh.coordinates().get(self.rank)
        if coordinate is None:
            return None
        shape = tuple(internals.local_tensor(tensor).shape)
        if sharding.is_ambiguous():
            return coordinate, shape
        if shape != sharding.shard_at(coordinate).shape:
            _fitted(name, sharding, {coordinate: shape}, " Pass shape and stride to DTensor.from_local.")
        return None


def _fitted(name: str, sharding: Sharding, shapes: Mapping[Coordinate, Shape], remedy: str = "") -> Sharding:
    try:
        return sharding.fitted_to(shapes)
    except InvalidValue as error:
        raise InvalidValue(f"{name}: {error}.{remedy}") from None


def _partials(tensor: DTensor) -> list[object]:
    return [placement for placement in tensor.placements if placement.is_partial()]


def _of_dtensor(tensor: DTensor, sharding: Sharding, rank: int) -> LiveShards:
    """Collective, if the tensor has a Partial placement."""
    if None in sharding.placements and _partials(tensor):
        reduced = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
        tensor = tensor.redistribute(placements=reduced)
    local = resolved(internals.local_tensor(tensor))

    shard = sharding.shard(rank)
    pieces = {}
    if shard is not None:
        if not local.numel():  # torch has several shapes for a shard of no elements
            local = torch.empty(shard.shape, dtype=local.dtype, device=local.device)
        for inside, box in shard.boxes:
            pieces[box] = local if len(shard.boxes) == 1 else local[inside.slices]
    replica = sharding.mesh.ranks[0]
    return LiveShards(sharding.shape, local.dtype, local.device, sharding.holders(), pieces, sharding, replica)


def shard_box(shard: ShardedTensorShard) -> Box:
    """The box of a ShardedTensor that one of its shards holds."""
    return Box.at(shard.metadata.shard_offsets, shard.metadata.shard_sizes)


def _local_shards(tensor: ShardedTensor) -> dict[Box, torch.Tensor]:
    """This rank's shards, without the empty ones."""
    shards = {shard_box(shard): resolved(shard.tensor) for shard in tensor.local_shards()}
    return {box: data for box, data in shards.items() if box.size}


def _of_sharded_tensor(name: str, tensor: ShardedTensor, boxes_by_rank: Mapping[int, list[Box]]) -> LiveShards:
    """The ranks' own reports say who holds what, since the metadata counts ranks in varying ways."""
    shape = tuple(tensor.size())
    ranks_of: dict[Box, list[int]] = {}
    for rank, boxes in boxes_by_rank.items():
        for box in boxes:
            ranks_of.setdefault(box, []).append(rank)

    starts = np.array([box.start for box in ranks_of], np.int64).reshape(-1, len(shape))
    stops = np.array([box.stop for box in ranks_of], np.int64).reshape(-1, len(shape))
    if fault := tiling_fault(shape, starts, stops):
        raise BridgeError(
            f"{name}: the shards on these ranks {fault}. Make the call on all of its ranks, with no group."
        )

    holders = tuple((box, tuple(ranks)) for box, ranks in ranks_of.items())
    sharding = _sharding_with(holders, shape, tuple(boxes_by_rank))
    own = tensor.local_shards()
    device = own[0].tensor.device if own else torch.device("cpu")
    return LiveShards(shape, tensor.dtype, device, holders, _local_shards(tensor), sharding)


def _sharding_with(holders: Holders, shape: Shape, ranks: tuple[int, ...]) -> Sharding | None:
    """The sharding along one axis that has these holders, if there is one."""
    mesh = MeshSpec(ranks, (len(ranks),), ("shard",))
    for axis in range(len(shape)):
        sharding = Sharding(shape, mesh, (ShardDim(axis),))
        if sharding.holders() == holders:
            return sharding
    return None


def local_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's data of a DTensor, a ShardedTensor or a plain tensor."""
    if isinstance(tensor, DTensor):
        return [internals.local_tensor(tensor)]
    if isinstance(tensor, ShardedTensor):
        return [shard.tensor for shard in tensor.local_shards()]
    return [tensor]

"""Takes DTensors and ShardedTensors apart into one form, after a check that the ranks agree on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from bridge.core.box import Box, Shape, tiling_fault
from bridge.core.errors import BridgeError, InvalidValue
from bridge.core.ranks import Ranks, digest_of
from bridge.core.sharding import Coordinate, Holders, MeshSpec, ShardDim, Sharding
from bridge.pytorch import internals
from bridge.pytorch.internals import ShardedTensor, ShardedTensorShard
from bridge.pytorch.placements import describe, dtensor_sharding, partials, reduced
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.tensors import HOST, as_bytes, resolved, unwrapped

SHARDED = (DTensor, ShardedTensor)

# By name, a ShardedTensor's boxes on one rank, or the coordinate and shape of a shard whose sharding is ambiguous.
Facts = dict[str, Any]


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
    survey = ShardSurvey(tensors)

    def report() -> tuple[bytes, Facts]:
        if check:
            check()
        facts = survey.report()
        return digest_of(survey.descriptions.items()), facts

    digests, facts = zip(*ranks.run_and_gather(report), strict=True)
    if len(set(digests)) > 1:
        ranks.agree(survey.descriptions)
    return survey.shards(dict(zip(ranks.members, facts, strict=True)))


class ShardSurvey:
    """What one rank can tell of its sharded tensors by itself, and their shards once it has heard the others.

    Attributes:
        descriptions: Of each tensor, what must be the same on all its ranks.
        shardings: That of each DTensor, as far as this rank can tell.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self._rank = own_rank()
        self.descriptions: dict[str, str] = {}
        self.shardings: dict[str, Sharding] = {}

    def report(self) -> Facts:
        """Describe and check each tensor, and return what the other ranks cannot work out."""
        facts: Facts = {}
        for name, tensor in self._tensors.items():
            if isinstance(tensor, ShardedTensor):
                self.descriptions[name] = f"ShardedTensor {tensor.dtype} {tuple(tensor.size())}"
                facts[name] = list(_local_shards(tensor))
            elif fact := self._examine(name, tensor):
                facts[name] = fact
        return facts

    def shards(self, reports: Mapping[int, Facts]) -> dict[str, LiveShards]:
        """Each tensor taken apart, given the `report` of each rank. Collective over the mesh of a Partial tensor."""
        by_id: dict[int, LiveShards] = {}
        for name in sorted(self._tensors):  # reducing a Partial is a collective, so the order must be the same
            tensor = self._tensors[name]
            if id(tensor) in by_id:
                continue
            facts = {member: report[name] for member, report in reports.items() if name in report}
            if isinstance(tensor, ShardedTensor):
                by_id[id(tensor)] = _of_sharded_tensor(name, tensor, facts)
            else:
                by_id[id(tensor)] = _of_dtensor(tensor, _settled(name, self.shardings[name], facts), self._rank)
        return {name: by_id[id(tensor)] for name, tensor in self._tensors.items()}

    def _examine(self, name: str, tensor: DTensor) -> tuple[Coordinate, Shape] | None:
        sharding = dtensor_sharding(tensor)
        self.shardings[name] = sharding
        description = f"DTensor {tensor.dtype} {sharding.shape} {describe(sharding)}"
        if None in sharding.placements and partials(tensor):
            description += f" {partials(tensor)}"
        self.descriptions[name] = description
        try:
            sharding.mesh.check()
        except InvalidValue as error:
            raise InvalidValue(f"{name}: {error}") from None

        coordinate = sharding.mesh.coordinates().get(self._rank)
        if coordinate is None:
            return None
        shape = tuple(internals.local_tensor(tensor).shape)
        if sharding.is_ambiguous():
            return coordinate, shape
        if shape != sharding.shard_at(coordinate).shape:
            _fitted(name, sharding, {coordinate: shape}, " Pass shape and stride to DTensor.from_local.")
        return None


def layout_of(
    name: str, shape: Shape, sharding: Sharding | None, facts: Mapping[int, Any]
) -> tuple[Holders, Sharding | None]:
    """Who holds what of a DTensor with this `sharding`, or else of a ShardedTensor, given its ranks' facts."""
    if sharding is not None:
        sharding = _settled(name, sharding, facts)
        return sharding.holders(), sharding
    holders = _reported_holders(name, shape, facts)
    return holders, _sharding_with(holders, shape, tuple(facts))


def _settled(name: str, sharding: Sharding, facts: Mapping[int, tuple[Coordinate, Shape]]) -> Sharding:
    return _fitted(name, sharding, dict(facts.values())) if facts else sharding


def _fitted(name: str, sharding: Sharding, shapes: Mapping[Coordinate, Shape], remedy: str = "") -> Sharding:
    try:
        return sharding.fitted_to(shapes)
    except InvalidValue as error:
        raise InvalidValue(f"{name}: {error}.{remedy}") from None


def _of_dtensor(tensor: DTensor, sharding: Sharding, rank: int) -> LiveShards:
    """Collective, if the tensor has a Partial placement."""
    if None in sharding.placements and partials(tensor):
        tensor = reduced(tensor)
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
    shape = tuple(tensor.size())
    holders, sharding = layout_of(name, shape, None, boxes_by_rank)
    return LiveShards(shape, tensor.dtype, local_device(tensor), holders, _local_shards(tensor), sharding)


def _reported_holders(name: str, shape: Shape, boxes_by_rank: Mapping[int, list[Box]]) -> Holders:
    """The ranks' own reports say who holds what, since the metadata counts ranks in varying ways."""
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
    return tuple((box, tuple(ranks)) for box, ranks in ranks_of.items())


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


def local_device(tensor: torch.Tensor) -> torch.device:
    """Where this rank's data of a tensor of any kind is."""
    local = local_tensors(tensor)
    return local[0].device if local else HOST


def same_locally(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether this rank's shards of two tensors have the same bits, once cast to `dtype` if that is given."""

    def bits(local: torch.Tensor) -> torch.Tensor:
        return as_bytes(resolved(unwrapped(local)).to(dtype=dtype))

    pairs = zip(local_tensors(first), local_tensors(second), strict=True)
    return first is second or all(torch.equal(bits(one), bits(other)) for one, other in pairs)

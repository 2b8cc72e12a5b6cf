"""`Ranks` on torch.distributed, and which ranks a sharded state belongs to."""

import pickle
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor

from bridge.core.errors import BridgeError
from bridge.core.ranks import Ranks, Reach
from bridge.pytorch import internals
from bridge.pytorch.placements import dtensor_sharding, mesh_spec

T = TypeVar("T")

# The groups that we have made, by their members. They go when the default group that they belong to does.
_made_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = weakref.WeakKeyDictionary()


def own_rank() -> int:
    """This process's rank in the whole job, or 0 if there is no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


class Alone(Ranks):
    """This process by itself, under its rank in the whole job."""

    def __init__(self) -> None:
        self.members = (own_rank(),)


class GroupRanks(Ranks):
    """The ranks of a torch process group."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.members = dist.get_process_group_ranks(group)
        self.rank = dist.get_rank(group)
        self.size = len(self.members)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            raise lost_rank(error) from error
        return values


class PrivateRanks(Ranks):
    """Ranks with gloo connections of their own, so that they can talk beside training, on another thread.

    Making it is collective over `members`, who must all give the same `token`, and a new one each time.
    """

    def __init__(self, members: Sequence[int], token: str) -> None:
        self.members = members
        self.rank = members.index(own_rank())
        self.size = len(members)
        store = dist.PrefixStore(token, internals.default_store())
        self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        data = pickle.dumps(value)  # read only by the other ranks of this job
        lengths = self._all_gather_tensor(torch.tensor([len(data)]))
        padded = bytearray(data.ljust(int(max(lengths))))
        pickles = self._all_gather_tensor(torch.frombuffer(padded, dtype=torch.uint8))
        return [pickle.loads(tensor.numpy().tobytes()) for tensor in pickles]

    def _all_gather_tensor(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        tensors = [torch.empty_like(tensor) for _ in self.members]
        try:
            self._gloo.allgather([tensors], [tensor]).wait()
        except RuntimeError as error:
            raise lost_rank(error) from error
        return tensors


def lost_rank(error: Exception) -> BridgeError:
    """The error to raise when a collective has failed."""
    return BridgeError(f"Another rank has stopped or cannot be reached, so this one stops too: {str(error)[:300]}")


def ranks_holding(leaves: Iterable[object], group: ProcessGroup | None = None, reach: Reach = Reach.MESH) -> Ranks:
    """The ranks that hold these leaves together, or those of `group` if it is given. Collective over the result.

    Only DTensors, ShardedTensors and DeviceMeshes count. The default group is used only if it is exactly their ranks.
    """
    if group is not None:
        return GroupRanks(group)
    meshes: dict[int, DeviceMesh] = {}
    examples: dict[tuple, DTensor] = {}  # one for each mesh and placements
    groups: dict[ProcessGroup, None] = {}
    for leaf in leaves:
        if isinstance(leaf, DTensor) and reach is Reach.SHARDS:
            examples[id(leaf.device_mesh), leaf.placements] = leaf
        elif isinstance(leaf, DTensor):
            meshes[id(leaf.device_mesh)] = leaf.device_mesh
        elif isinstance(leaf, internals.ShardedTensor):
            groups[internals.group_of(leaf)] = None
        elif isinstance(leaf, DeviceMesh):
            meshes[id(leaf)] = leaf

    spans = [mesh_spec(mesh).ranks for mesh in meshes.values()]
    spans += [_one_copy(tensor) for tensor in examples.values()]
    spans += [dist.get_process_group_ranks(group) for group in groups]
    for tensor in examples.values():
        meshes[id(tensor.device_mesh)] = tensor.device_mesh
    members = _members(spans, meshes.values(), reach)
    return _ranks_of(members, [*groups, *_groups_of(meshes.values())])


def _one_copy(tensor: DTensor) -> Sequence[int]:
    """The ranks that hold one whole copy together with this one. Reducing a Partial takes the whole mesh."""
    sharding = dtensor_sharding(tensor)
    if any(placement.is_partial() for placement in tensor.placements):
        return sharding.mesh.ranks
    return sharding.shard_group(own_rank())


def _members(spans: Sequence[Sequence[int]], meshes: Iterable[DeviceMesh], reach: Reach) -> tuple[int, ...]:
    """The ranks in all `spans`, widened to the meshes' roots where that is asked for or needed."""
    members = {member for span in spans for member in span}
    # Slices of a mesh that cross each other add up to another set on each rank. Only their root is the same on all.
    slices_cross = len(members) > max(map(len, spans), default=0)
    if reach is Reach.ROOT or slices_cross:
        for mesh in meshes:
            members.update(mesh_spec(internals.root_mesh(mesh)).ranks)
    return tuple(sorted(members))


def _groups_of(meshes: Iterable[DeviceMesh]) -> list[ProcessGroup]:
    groups = []
    for mesh in meshes:
        if mesh.get_coordinate() is not None:
            groups += mesh.get_all_groups()
    return groups


def _ranks_of(members: tuple[int, ...], groups: Iterable[ProcessGroup]) -> Ranks:
    """Exactly these ranks, on one of `groups` if that fits. Otherwise they make a group, and no other rank helps."""
    if len(members) < 2 or own_rank() not in members:
        return Alone()
    for group in (*groups, dist.group.WORLD):
        if tuple(sorted(dist.get_process_group_ranks(group))) == members:
            return GroupRanks(group)
    made = _made_groups.setdefault(dist.group.WORLD, {})
    if members not in made:
        made[members] = dist.new_group(members, use_local_synchronization=True)
    return GroupRanks(made[members])

"""`Ranks` on torch.distributed, and which ranks a sharded state belongs to."""

import pickle
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor

from bridge.core.errors import BridgeError, InvalidType, InvalidValue
from bridge.core.ranks import Ranks, Reach
from bridge.pytorch import internals
from bridge.pytorch.backends import backends_of, object_device
from bridge.pytorch.placements import dtensor_sharding, mesh_spec, partials
from bridge.pytorch.subgroups import subgroup
from bridge.pytorch.tensors import HOST

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_FIRST_BYTES = 512  # of each rank's value go with its length, so that a small value takes one collective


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
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise InvalidValue(f"Rank {own_rank()} is not in the group that it was given. Only its members may call.")
        self.group = group
        self.members = dist.get_process_group_ranks(group)
        self.size = len(self.members)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return _all_gather_objects(value, self.group, object_device(self.group))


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
        return _all_gather_objects(value, self._gloo, HOST)


def needs_own_connections() -> bool:
    """Whether a save should talk over `PrivateRanks`, and not over the job's own groups.

    It must on any thread but the main one, where training may be using those groups meanwhile. It also does if the job
    has a back end for the host, since an earlier save may still be using that. A job with NCCL alone may have no
    network on which gloo works.
    """
    if threading.current_thread() is not threading.main_thread():
        return True
    return dist.is_initialized() and HOST.type in backends_of(dist.group.WORLD)


class _Unsendable(NamedTuple):
    """Goes in the place of a value that cannot be pickled, so that no rank is left waiting for it."""

    reason: str


def _all_gather_objects(value: T, group: ProcessGroup, device: torch.device) -> list[T]:
    """As `dist.all_gather_object`, which always takes two collectives, and on a GPU waits for it once for each rank."""
    try:
        data = pickle.dumps(value)  # read only by the other ranks of this job
    except Exception as error:
        data = pickle.dumps(_Unsendable(f"Rank {own_rank()} cannot send a value to the others: {error}"))
    message = _LENGTH.pack(len(data)) + data
    rows = _all_gather_bytes(message, _FIRST_BYTES, group, device)
    longest = _LENGTH.size + max(_LENGTH.unpack_from(row)[0] for row in rows)
    if longest > _FIRST_BYTES:
        rows = _all_gather_bytes(message, longest, group, device)

    values = [pickle.loads(row[_LENGTH.size :]) for row in rows]
    for received in values:
        if isinstance(received, _Unsendable):
            raise InvalidType(received.reason)
    return values


def _all_gather_bytes(message: bytes, length: int, group: ProcessGroup, device: torch.device) -> list[memoryview]:
    """Every rank's message, cut or padded to `length`."""
    padded = bytearray(message[:length].ljust(length))
    own = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    table = torch.empty((group.size(), length), dtype=torch.uint8, device=device)
    try:
        group.allgather([list(table.unbind())], [own]).wait()
        on_host = table.cpu()
    except RuntimeError as error:
        raise lost_rank(error) from error
    return [row.data for row in on_host.numpy()]


def lost_rank(error: Exception) -> BridgeError:
    """The error to raise when a collective has failed."""
    return BridgeError(f"Another rank has stopped or cannot be reached, so this one stops too: {str(error)[:300]}")


def ranks_holding(leaves: Iterable[object], group: ProcessGroup | None = None, reach: Reach = Reach.MESH) -> Ranks:
    """The ranks that hold these leaves together, or those of `group` if it is given. Collective over the result.

    Only DTensors, ShardedTensors and DeviceMeshes count. The default group is used only if it is exactly their ranks.
    """
    if group is not None:
        return GroupRanks(group)
    layouts = _layouts(leaves, by_placements=reach is Reach.SHARDS)
    return ranks_among(_members(layouts, reach), [*layouts.groups, *_groups_of(layouts.all_meshes())])


def members_holding(leaves: Iterable[object], reach: Reach = Reach.MESH) -> tuple[int, ...]:
    """The ranks in the whole job that `ranks_holding` would choose. It is not collective, and makes no group."""
    return _members(_layouts(leaves, by_placements=reach is Reach.SHARDS), reach)


class _Layouts(NamedTuple):
    """The distinct ways in which some leaves lie on ranks."""

    meshes: list[DeviceMesh]  # that are leaves themselves
    examples: list[DTensor]
    groups: list[ProcessGroup]  # of ShardedTensors

    def all_meshes(self) -> list[DeviceMesh]:
        """The meshes, with those of the examples, each once."""
        meshes = [*self.meshes, *(tensor.device_mesh for tensor in self.examples)]
        return list({id(mesh): mesh for mesh in meshes}.values())


def _layouts(leaves: Iterable[object], by_placements: bool) -> _Layouts:
    """With one example for each mesh, or for each mesh and placements. A state may have thousands of leaves."""
    meshes: dict[int, DeviceMesh] = {}
    examples: dict[object, DTensor] = {}
    groups: dict[ProcessGroup, None] = {}
    last_mesh = last_placements = None
    for leaf in leaves:
        if isinstance(leaf, DTensor):
            mesh = leaf.device_mesh
            placements = leaf.placements if by_placements else None
            if mesh is not last_mesh or placements != last_placements:  # comparing costs less than hashing
                examples[id(mesh), placements] = leaf
                last_mesh, last_placements = mesh, placements
        elif isinstance(leaf, internals.ShardedTensor):
            groups[internals.group_of(leaf)] = None
        elif isinstance(leaf, DeviceMesh):
            meshes[id(leaf)] = leaf
    return _Layouts(list(meshes.values()), list(examples.values()), list(groups))


def _one_copy(tensor: DTensor) -> Sequence[int]:
    """The ranks that hold one whole copy together with this one. Reducing a Partial takes the whole mesh."""
    sharding = dtensor_sharding(tensor)
    if partials(tensor):
        return sharding.mesh.ranks
    return sharding.shard_group(own_rank())


def _members(layouts: _Layouts, reach: Reach) -> tuple[int, ...]:
    """The ranks that `layouts` span, widened to the meshes' roots where that is asked for or needed."""
    spans: list[Sequence[int]] = [dist.get_process_group_ranks(group) for group in layouts.groups]
    spans += [mesh_spec(mesh).ranks for mesh in layouts.meshes]
    for tensor in layouts.examples:
        spans.append(_one_copy(tensor) if reach is Reach.SHARDS else mesh_spec(tensor.device_mesh).ranks)
    members = {member for span in spans for member in span}
    # Slices of a mesh that cross each other add up to another set on each rank. Only their root is the same on all.
    slices_cross = len(members) > max(map(len, spans), default=0)
    if reach is Reach.ROOT or slices_cross:
        for mesh in layouts.all_meshes():
            members.update(mesh_spec(internals.root_mesh(mesh)).ranks)
    return tuple(sorted(members))


def _groups_of(meshes: Iterable[DeviceMesh]) -> list[ProcessGroup]:
    groups = []
    for mesh in meshes:
        if mesh.get_coordinate() is not None:
            groups += mesh.get_all_groups()
    return groups


def ranks_among(members: Iterable[int], groups: Iterable[ProcessGroup] = ()) -> Ranks:
    """Exactly these ranks, on one of `groups` or the default group if that fits. Collective over them.

    Otherwise they make a group of their own, once, and no other rank helps.
    """
    wanted = sorted(members)
    if len(wanted) < 2 or own_rank() not in wanted:
        return Alone()
    fitting = [group for group in groups if sorted(dist.get_process_group_ranks(group)) == wanted]
    if fitting:  # the ranks may have come upon them in different orders
        return GroupRanks(min(fitting, key=lambda group: group.group_name))
    if len(wanted) == dist.get_world_size():
        return GroupRanks(dist.group.WORLD)
    try:
        return GroupRanks(subgroup(tuple(wanted)))
    except RuntimeError as error:
        raise lost_rank(error) from error

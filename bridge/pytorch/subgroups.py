"""Makes a process group of any ranks, without the others. The private names of torch that this takes are all here.

`new_group(use_local_synchronization=True)` cannot do it. It names the group by how many a rank has made already, so
its members may look for each other under different names. With `device_id=`, it splits the communicator of the whole
job, for which NCCL needs every rank. And it ignores the job's timeout.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from hashlib import sha256

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from bridge.core.errors import BridgeError
from bridge.pytorch import internals
from bridge.pytorch.backends import backends_of

Members = tuple[int, ...]  # ranks in the whole job, in ascending order

# The groups that we have made. They go when the default group that they belong to does.
_made: weakref.WeakKeyDictionary[ProcessGroup, dict[Members, ProcessGroup]] = weakref.WeakKeyDictionary()

_LISTED_RANKS = 16


def subgroup(members: Members) -> ProcessGroup:
    """A group of these ranks, with the default group's back ends and timeout. Collective over them, the first time."""
    world = dist.group.WORLD
    made = _made.setdefault(world, {})
    if members not in made:
        made[members] = _make(members, world)
    return made[members]


def _make(members: Members, world: ProcessGroup) -> ProcessGroup:
    backend = dist.get_backend(world)
    if backend == dist.Backend.MPI:
        raise BridgeError("MPI makes a group only with all ranks. Make one of the state's ranks, and pass it as group.")
    name = f"statebridge-{sha256(repr(members).encode()).hexdigest()[:32]}"
    timeout = _timeout_of(world)
    _wait_for(members, name, timeout)

    registry = distributed_c10d._world
    _, store = registry.pg_map[world]
    position = members.index(dist.get_rank())
    with _unbound(world) as device:
        group, _ = distributed_c10d._new_process_group_helper(
            len(members),
            position,
            list(members),
            backend,
            store,
            name,
            timeout=timeout,
            device_id=device,
            group_desc="statebridge",
        )
    registry.pg_group_ranks[group] = {member: position for position, member in enumerate(members)}
    # Torch names the job's later groups by the length of this table, which must not grow on some ranks alone.
    del registry.pg_names[group]
    return group


def _timeout_of(world: ProcessGroup) -> timedelta:
    """The job's timeout. Where the back end does not tell, it is the one that `init_process_group` gave the store."""
    device = torch.device(next(iter(backends_of(world))))
    try:
        return world._get_backend(device).options._timeout
    except (RuntimeError, AttributeError):
        return internals.default_store().timeout


def _wait_for(members: Members, name: str, timeout: timedelta) -> None:
    """Wait until all members have come. NCCL, while it connects, would wait for ever for one that does not."""
    store = dist.PrefixStore(f"{name}-arrivals", internals.default_store())
    store.set(str(dist.get_rank()), "")
    try:
        store.wait([str(member) for member in members], timeout)
    except RuntimeError as error:
        absent = [member for member in members if not store.check([str(member)])]
        store.delete_key(str(dist.get_rank()))  # or a rank that comes late would go on to connect to this one
        raise BridgeError(
            f"The ranks {absent[:_LISTED_RANKS]} did not make this call within the job's timeout of {timeout}. "
            "Every rank that holds a part of the state must make it."
        ) from error


@contextmanager
def _unbound(world: ProcessGroup) -> Iterator[torch.device | None]:
    """Hide the device of `device_id=`, so that a new group connects by itself and is not split from `world`."""
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield device
    finally:
        world.bound_device_id = device

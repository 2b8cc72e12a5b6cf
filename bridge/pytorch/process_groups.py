"""Teams on torch.distributed, and which ranks a state belongs to."""

import pickle
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from bridge.core.errors import BridgeError
from bridge.core.ranks import Ranks
from bridge.pytorch import internals

_groups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class Alone(Ranks):
    def __init__(self) -> None:
        self.members = (own_rank(),)


class GroupRanks(Ranks):
    def __init__(self, group: Any) -> None:
        self.group = group
        self.members = dist.get_process_group_ranks(group)
        self.rank, self.size = dist.get_rank(group), len(self.members)

    def all_gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            raise lost(error) from error
        return values


class PrivateRanks(Ranks):
    """Talks over gloo connections of its own, so it can run beside training, on another thread."""

    def __init__(self, members: Sequence[int], token: str) -> None:
        self.members, self.rank, self.size = members, members.index(own_rank()), len(members)
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore(token, internals.default_store()), self.rank, self.size)

    def _gathered(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        tensors = [torch.empty_like(tensor) for _ in self.members]
        try:
            self._gloo.allgather([tensors], [tensor]).wait()
        except RuntimeError as error:
            raise lost(error) from error
        return tensors

    def all_gather(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)  # read only by the other ranks of this job
        longest = int(max(self._gathered(torch.tensor([len(data)]))))
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(tensor.numpy().tobytes()) for tensor in self._gathered(padded)]


def lost(error: Exception) -> BridgeError:
    return BridgeError(f"Another rank has stopped or cannot be reached, so this one stops too: {str(error)[:300]}")


def ranks_of(ranks: Iterable[int], groups: Iterable[Any] = ()) -> Ranks:
    """The team of exactly these ranks, on one of `groups` if that fits. Only they take part in making it."""
    members = tuple(sorted(set(ranks)))
    if len(members) < 2 or own_rank() not in members:
        return Alone()
    for group in (*groups, dist.group.WORLD):
        if tuple(sorted(dist.get_process_group_ranks(group))) == members:
            return GroupRanks(group)
    made = _groups.setdefault(dist.group.WORLD, {})
    if members not in made:
        made[members] = dist.new_group(members, use_local_synchronization=True)
    return GroupRanks(made[members])

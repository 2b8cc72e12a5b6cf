"""Whole tensors from sharded ones."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from bridge.core.box import Box
from bridge.core.errors import InvalidValue, warn
from bridge.core.gc_pause import paused_collector
from bridge.core.ranks import Ranks, Reach
from bridge.core.tree import PLAIN, KeyPath, children, dotted, flatten, is_instance, labels, unknown_leaf, walk
from bridge.pytorch.exchange import Delivery, exchange
from bridge.pytorch.internals import ShardedTensor
from bridge.pytorch.process_groups import own_rank, ranks_holding
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards, local_tensors
from bridge.pytorch.source import ties
from bridge.pytorch.tensors import HOST
from bridge.types import ProcessGroup, Tree


@paused_collector()
def gather(
    state: Tree, *, cpu_offload: bool = False, ranks_only: Iterable[int] = (), group: ProcessGroup | None = None
) -> Any:
    """Make every DTensor and ShardedTensor in `state` whole.

    This is collective: every rank that holds a shard must call it, with the same keys, even if it is to get nothing.
    Under HSDP, each replica's ranks gather among themselves. A state with no sharded tensor needs no process group.

    Gathered tensors are new, and Partial ones are reduced. Plain tensors are not copied: they are the same objects,
    unless `cpu_offload` moves them. Tied tensors stay tied, and `state` is not changed.

    Args:
        state: A state dict, or any nesting of dicts, lists and tuples with tensors and plain values in it.
        cpu_offload: Put every tensor of the result on the CPU. The data passes through the GPU in rounds of 256 MiB.
        ranks_only: The ranks that get the result. Nothing is sent to the others. By default, all get it.
        group: The process group that `ranks_only` counts in, if not the default one. It does not choose who takes
            part: the tensors' own meshes do.

    Returns:
        A tree of the same structure, with whole, plain tensors. A rank that is not in `ranks_only` gets `{}`, or None
        if `state` is not a mapping.

    Raises:
        BridgeError: On every rank, if the ranks disagree on the sharded tensors, if one that has to move is on the
            meta device, or if a leaf is of an unknown type. Also if `ranks_only` is given with no process group.

    Examples:
        In a distributed job, `gather(state, cpu_offload=True, ranks_only=(0,))` gives rank 0 a state for `torch.save`.
        The same code runs in one process, where there is nothing to gather:

        >>> import torch
        >>> import bridge
        >>> state = bridge.get_state(torch.nn.Linear(3, 2))
        >>> whole = bridge.gather(state, cpu_offload=True)
        >>> whole["model"]["weight"].shape
        torch.Size([2, 3])
    """
    leaves = flatten(state)
    names = labels(leaves)
    sharded = {names[path]: leaf for path, leaf in leaves.items() if isinstance(leaf, SHARDED)}
    ranks = ranks_holding(sharded.values(), reach=Reach.SHARDS)
    is_receiver = False

    def check() -> None:
        nonlocal is_receiver
        is_receiver = _is_receiver(tuple(ranks_only), group)
        _check_leaves(leaves, cpu_offload)

    shards = collect_shards(sharded, ranks, check)
    first_names = ties(sharded, ranks)
    distinct = {name: shards[name] for name in sorted(set(first_names.values()))}
    wholes = _exchange_wholes(distinct, ranks, is_receiver, cpu_offload)
    if not is_receiver:
        return {} if isinstance(state, Mapping) else None
    replacements = {id(leaf): wholes[first_names[name]] for name, leaf in sharded.items()}
    return _rebuilt(state, replacements, cpu_offload)


def _is_receiver(ranks_only: tuple[int, ...], group: ProcessGroup | None) -> bool:
    if not ranks_only:
        return True
    if not dist.is_initialized():
        raise InvalidValue("ranks_only needs a process group. Call init_process_group, or leave ranks_only out.")
    size = dist.get_world_size(group)
    unknown = [rank for rank in ranks_only if not 0 <= rank < size]
    if unknown:
        warn(f"ranks_only has {unknown}, which no rank of the group is.")
    return dist.get_rank(group) in ranks_only


def _check_leaves(leaves: Mapping[KeyPath, object], cpu_offload: bool) -> None:
    for path, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor):
            moves = cpu_offload or isinstance(leaf, SHARDED)
            if moves and _is_meta(leaf):
                raise InvalidValue(f"{dotted(path)} is on the meta device, so it has no values to gather.")
        elif not _passes_through(leaf):
            raise unknown_leaf(path, leaf)


def _is_meta(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return any(local.is_meta for local in local_tensors(tensor))
    return tensor.is_meta


def _passes_through(leaf: object) -> bool:
    """Whether a leaf is known to hide no sharded tensor."""
    return isinstance(leaf, (*PLAIN, torch.Size)) or children(leaf) == [] or is_instance(leaf, "jax", "Array")


class _Interest(NamedTuple):
    """What a rank tells the others: whether it wants the result, and the tensors whose mesh it is not in."""

    is_receiver: bool
    outside: set[str]


def _exchange_wholes(
    tensors: Mapping[str, LiveShards], ranks: Ranks, is_receiver: bool, cpu_offload: bool
) -> dict[str, torch.Tensor]:
    """Each tensor whole, or nothing if this rank is no receiver. Collective."""
    rank = own_rank()
    outside = set()
    for name, shards in tensors.items():
        if shards.sharding and rank not in shards.sharding.mesh.coordinates():
            outside.add(name)
    if is_receiver and outside and ranks.size == 1:
        raise InvalidValue(f"{min(outside)} is on a mesh without rank {rank}. Leave this rank out with ranks_only.")

    interests = zip(ranks.members, ranks.all_gather(_Interest(is_receiver, outside)), strict=True)
    receivers = {peer: interest.outside for peer, interest in interests if interest.is_receiver}
    deliveries = [_delivery(name, shards, receivers, cpu_offload) for name, shards in tensors.items()]
    results = exchange(deliveries, ranks)
    if not is_receiver:
        return {}
    return {name: next(iter(pieces.values())) for name, pieces in zip(tensors, results, strict=True)}


def _delivery(name: str, shards: LiveShards, receivers: Mapping[int, set[str]], cpu_offload: bool) -> Delivery:
    """Send a tensor to the receivers in its mesh, and to those that no other slice of the mesh gives it to."""
    box = Box.whole(shards.shape)
    in_mesh: Collection[int] = shards.sharding.mesh.coordinates() if shards.sharding else receivers
    wanted = tuple((peer, box) for peer, outside in receivers.items() if peer in in_mesh or name in outside)
    return Delivery(shards, wanted, HOST if cpu_offload else shards.device)


def _rebuilt(state: Tree, replacements: dict[int, torch.Tensor], cpu_offload: bool) -> Any:
    """`state` in new containers, with its tensors replaced by their id."""

    def replace(_: KeyPath, leaf: object) -> object:
        if id(leaf) in replacements:
            return replacements[id(leaf)]
        if cpu_offload and isinstance(leaf, torch.Tensor):
            return replacements.setdefault(id(leaf), leaf.cpu())
        if children(leaf) == []:
            return copy.copy(leaf)
        return leaf

    return walk(replace, state)

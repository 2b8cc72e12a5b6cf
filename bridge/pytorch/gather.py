"""Whole tensors from sharded ones."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from bridge.core.box import Box
from bridge.core.errors import InvalidValue, warn
from bridge.core.gc_pause import paused_collector
from bridge.core.ranks import Reach
from bridge.core.tree import PLAIN, children, dotted, flatten, is_instance, labels, unknown_leaf, walk
from bridge.pytorch.exchange import Delivery, exchange
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards, ranks_holding
from bridge.pytorch.source import ties


@paused_collector()
def gather(state: Any, *, cpu_offload: bool = False, ranks_only: Iterable[int] = (), group: Any = None) -> Any:
    """`state` with every DTensor and ShardedTensor made whole. Every rank that holds a shard must call it.

    Gathered tensors are new. Plain tensors are the same objects, unless `cpu_offload` moves them. With `ranks_only`,
    counted within `group`, other ranks get `{}` and nothing is sent to them. Tied tensors stay tied.
    """
    entries = flatten(state)
    names = labels(entries)
    sharded = {names[path]: leaf for path, leaf in entries.items() if isinstance(leaf, SHARDED)}
    ranks = ranks_holding(sharded.values(), reach=Reach.SHARDS)
    rank, wants = own_rank(), False

    def check() -> dict[str, str]:
        nonlocal wants
        wants = _is_target(tuple(ranks_only), group)
        for path, leaf in entries.items():
            if isinstance(leaf, torch.Tensor):
                if (cpu_offload or isinstance(leaf, SHARDED)) and _is_meta(leaf):
                    raise InvalidValue(f"{dotted(path)} is on the meta device, so it has no values to gather.")
            elif not (
                isinstance(leaf, (*PLAIN, torch.Size)) or children(leaf) == [] or is_instance(leaf, "jax", "Array")
            ):
                raise unknown_leaf(path, leaf)
        return {}

    shards = collect_shards(sharded, ranks, check)
    originals = ties(sharded, ranks)
    chosen = sorted(set(originals.values()))
    outside = {name for name in chosen if (layout := shards[name].sharding) and rank not in layout.mesh.coordinates()}
    if wants and outside and ranks.size == 1:
        raise InvalidValue(f"{min(outside)} is on a mesh without rank {rank}. Leave this rank out with ranks_only.")
    answers = dict(zip(ranks.members, ranks.all_gather((wants, outside)), strict=True))

    cpu = torch.device("cpu")

    def order(name: str, found: LiveShards) -> Delivery:
        box, holders = Box.whole(found.shape), found.sharding.mesh.coordinates() if found.sharding else answers
        wanted = tuple(
            (peer, box) for peer, (eager, out) in answers.items() if eager and (peer in holders or name in out)
        )
        return Delivery(found, wanted, cpu if cpu_offload else found.device)

    results = dict(zip(chosen, exchange([order(name, shards[name]) for name in chosen], ranks), strict=True))
    if not wants:
        return {} if isinstance(state, Mapping) else None
    made = {id(leaf): next(iter(results[originals[name]].values())) for name, leaf in sharded.items()}

    def whole(_: object, leaf: Any) -> Any:
        if cpu_offload and isinstance(leaf, torch.Tensor) and id(leaf) not in made:
            made[id(leaf)] = leaf.cpu()
        return made[id(leaf)] if id(leaf) in made else copy.copy(leaf) if children(leaf) == [] else leaf

    return walk(whole, state)


def _is_meta(tensor: Any) -> bool:
    shards = [shard.tensor for shard in tensor.local_shards()] if hasattr(tensor, "local_shards") else [tensor]
    return any(shard.is_meta for shard in shards)


def _is_target(ranks_only: tuple[int, ...], group: Any) -> bool:
    if not ranks_only:
        return True
    if not dist.is_initialized():
        raise InvalidValue("ranks_only needs a process group. Call init_process_group, or leave ranks_only out.")
    if strangers := [rank for rank in ranks_only if not 0 <= rank < dist.get_world_size(group)]:
        warn(f"ranks_only has {strangers}, which no rank of the group is.")
    return dist.get_rank(group) in ranks_only

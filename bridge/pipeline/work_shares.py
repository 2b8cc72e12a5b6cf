"""Shares work between ranks: by bytes, and for live state to the ranks that hold the data."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from bridge.core.blocks import Block
from bridge.core.box import Box
from bridge.core.distributed import RankShard, shards_needed
from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor, has_distributed_root


def distributed_among(tensors: Iterable[LazyTensor]) -> set[LazyTensor]:
    """Those of which parts may be on other ranks."""
    return set(filter(has_distributed_root, tensors))


def share_out(
    tasks: Sequence[Sequence[Block]], members: Sequence[int], plain_on_first: bool, distributed: Collection[LazyTensor]
) -> list[list[int]]:
    """For each rank in `members`, the sorted indexes of its tasks.

    With `plain_on_first`, the first rank gets each task that reads a tensor which is not among the `distributed`.
    """
    if len(members) == 1 and not distributed:
        return [list(range(len(tasks)))]
    shares: dict[int, list[int]] = {rank: [] for rank in members}
    assigned_bytes = dict.fromkeys(members, 0)
    plain = []
    for index, task in enumerate(tasks):
        needed = [shards_of(block) if block.tensor in distributed else [] for block in task]
        if not any(needed):
            plain.append(index)
            continue
        writer = _best_writer(task, needed, assigned_bytes)
        if plain_on_first and not all(needed):
            writer = members[0]
        assigned_bytes[writer] += _size(task)
        shares[writer].append(index)

    writers = members[:1] if plain_on_first else members
    sizes = [_size(tasks[index]) for index in plain]
    for index, position in zip(plain, _equal_runs(sizes, len(writers)), strict=True):
        shares[writers[position]].append(index)
    return [sorted(share) for share in shares.values()]


def shards_of(block: Block) -> list[tuple[RankShard, Box]]:
    """The boxes of live shards that a block is read from. It has none unless its source is distributed."""
    return list(shards_needed(block.tensor, block.box)) if has_distributed_root(block.tensor) else []


def _size(task: Sequence[Block]) -> int:
    return sum(block.nbytes for block in task)


def _best_writer(
    task: Sequence[Block], needed: Sequence[Sequence[tuple[RankShard, Box]]], assigned_bytes: Mapping[int, int]
) -> int:
    """The rank that holds most of a task, and of several such, the one that has least to write so far."""
    held: Counter[int] = Counter()
    for block, shards in zip(task, needed, strict=True):
        for shard, box in shards:
            holders = [rank for rank in shard.ranks if rank in assigned_bytes]
            if not holders:
                raise BridgeError(
                    f"Part of {block.name} is on rank {shard.ranks[0]}, which takes no part in this call. "
                    f"Leave {option('group')} out or give the whole job's, and make the call on every rank."
                )
            held.update(dict.fromkeys(holders, box.size))
    return min(held, key=lambda rank: (-held[rank], assigned_bytes[rank]))


def _equal_runs(sizes: Sequence[int], count: int) -> Iterator[int]:
    """For each size, which of `count` runs of about equal bytes its middle falls in.

    Neighbouring blocks go to one rank, so that each rank opens and decompresses few of the source's chunks.
    """
    total = sum(sizes)
    before = 0
    for size in sizes:
        twice_the_middle = 2 * before + size
        yield twice_the_middle * count // (2 * total)
        before += size

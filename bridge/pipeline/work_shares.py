"""Shares blocks between ranks: by bytes, and for live state to the ranks that hold the data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bridge.core.blocks import Block
from bridge.core.box import Box
from bridge.core.distributed import RankShard, shards_needed
from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.tensor import roots


class Share(NamedTuple):
    """One rank's work.

    Attributes:
        blocks: The numbers of the blocks that it writes.
        spills: What it leaves in files for other ranks: a block's number, and which of that block's shards.
    """

    blocks: list[int]
    spills: list[tuple[int, int]]


def share_out(blocks: Sequence[Block], members: Sequence[int], plain_on_first: bool) -> list[Share]:
    """The share of each rank in `members`. With `plain_on_first`, the first writes all that is not sharded."""
    shares = {rank: Share([], []) for rank in members}
    assigned_bytes = dict.fromkeys(members, 0)
    plain = []
    for number, block in enumerate(blocks):
        needed = _shards_of(block)
        if not needed:
            plain.append(number)
            continue
        writer = _best_writer(block, needed, assigned_bytes)
        assigned_bytes[writer] += block.nbytes
        shares[writer].blocks.append(number)
        for position, (shard, _) in enumerate(needed):
            if writer not in shard.ranks:
                holder = next(rank for rank in shard.ranks if rank in shares)
                shares[holder].spills.append((number, position))

    writers = members[:1] if plain_on_first else members
    sizes = [blocks[number].nbytes for number in plain]
    for number, position in zip(plain, _equal_runs(sizes, len(writers)), strict=True):
        shares[writers[position]].blocks.append(number)
    return list(shares.values())


def _shards_of(block: Block) -> list[tuple[RankShard, Box]]:
    """The boxes of live shards that a block is read from. It has none unless its source is distributed."""
    if any(root.is_distributed for root in roots(block.tensor)):
        return list(shards_needed(block.tensor, block.box))
    return []


def _best_writer(block: Block, needed: Sequence[tuple[RankShard, Box]], assigned_bytes: Mapping[int, int]) -> int:
    """The rank that holds most of a block, and of several such, the one that has least to write so far."""
    held: Counter[int] = Counter()
    for shard, box in needed:
        holders = [rank for rank in shard.ranks if rank in assigned_bytes]
        if not holders:
            raise BridgeError(
                f"Part of {block.name} is on rank {shard.ranks[0]}, which takes no part in this call. "
                f"Leave {option('group')} out, and make the call on every rank."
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

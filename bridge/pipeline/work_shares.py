"""Shares blocks between ranks: by bytes, and for live state to the ranks that hold the data."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bridge.core.blocks import Block
from bridge.core.distributed import shards_needed
from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.tensor import roots


class Share(NamedTuple):
    """One rank's work, as numbers of blocks."""

    whole: list[int]  # it has all their data
    mixed: list[int]  # it needs parcels from other ranks for them
    spills: list[tuple[int, int]]  # it leaves a parcel for the nth of the shards that this block needs


def shares(blocks: Sequence[Block], members: Sequence[int], plain_on_first: bool) -> list[Share]:
    """With `plain_on_first`, what is not sharded is written by the first rank alone."""
    found = {member: Share([], [], []) for member in members}
    load = dict.fromkeys(members, 0)
    free = []
    for number, block in enumerate(blocks):
        is_distributed = any(root.is_distributed for root in roots(block.tensor))
        needed = list(shards_needed(block.tensor, block.box)) if is_distributed else []
        if not needed:
            free.append(number)
            continue
        held: Counter[int] = Counter()
        for shard, box in needed:
            if found.keys().isdisjoint(shard.ranks):
                raise BridgeError(
                    f"Part of {block.name} is on rank {shard.ranks[0]}, which takes no part in this call. "
                    f"Leave {option('group')} out, and make the call on every rank."
                )
            held.update({rank: box.size for rank in shard.ranks if rank in found})
        writer = min(held, key=lambda rank: (-held[rank], load[rank]))
        load[writer] += block.nbytes
        lacking = [(position, shard) for position, (shard, _) in enumerate(needed) if writer not in shard.ranks]
        (found[writer].mixed if lacking else found[writer].whole).append(number)
        for position, shard in lacking:
            found[next(rank for rank in shard.ranks if rank in found)].spills.append((number, position))

    # Runs of neighbouring blocks, so that each rank opens and unpacks few of the source's chunks.
    total, done = sum(blocks[number].nbytes for number in free), 0
    for number in free:
        position = 0 if plain_on_first else (2 * done + blocks[number].nbytes) * len(members) // (2 * total)
        found[members[position]].whole.append(number)
        done += blocks[number].nbytes
    return list(found.values())

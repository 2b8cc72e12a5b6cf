"""A rank that stores a block may need parts of other ranks' shards. Those ranks leave them in scratch files."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from bridge.core.blocks import Block
from bridge.core.box import Box
from bridge.core.distributed import RankShard
from bridge.core.dtypes import raw
from bridge.core.ranks import Ranks
from bridge.formats.writer import Place
from bridge.pipeline.work_shares import shards_of
from bridge.storage.store import Location
from bridge.storage.uploads import fetch_whole


class Spill(NamedTuple):
    """Which of a block's shards is spilled, by its position in `shards_of`, and from which rank to which."""

    block: int
    position: int
    giver: int
    taker: int


def spills_for(blocks: Sequence[Block], shares: Sequence[Sequence[int]], members: Sequence[int]) -> list[Spill]:
    """The spills that it takes for each rank in `members` to store the blocks with the numbers in its share."""
    if len(members) == 1:
        return []
    spills = []
    for taker, share in zip(members, shares, strict=True):
        for number in share:
            for position, (shard, _) in enumerate(shards_of(blocks[number])):
                if taker not in shard.ranks:
                    giver = next(rank for rank in shard.ranks if rank in members)
                    spills.append(Spill(number, position, giver, taker))
    return spills


class Spills:
    """One rank's side of an output's spills. Their files go in `folder`, which every rank sees."""

    def __init__(self, spills: Sequence[Spill], blocks: Sequence[Block], folder: Location, ranks: Ranks) -> None:
        self._spills = spills
        self._blocks = blocks
        self._folder = folder
        self._ranks = ranks
        self._own_rank = ranks.members[ranks.rank]

    def give(self, file_bytes: int) -> dict[int, Place]:
        """Store what this rank has for the others, in files of about this size, and say where each spill is."""
        places = {}
        names = (f"{self._own_rank}-{number}" for number in itertools.count())
        name = next(names)
        data = bytearray()
        for index, spill in enumerate(self._spills):
            if spill.giver != self._own_rank:
                continue
            shard, box = self._shard_of(spill)
            piece = raw(shard.load(box))
            places[index] = Place(name, len(data), len(piece))
            data += piece
            if len(data) >= file_bytes:
                (self._folder / name).put(data)
                name = next(names)
                data = bytearray()
        if data:
            (self._folder / name).put(data)
        return places

    def take(self, given: dict[int, Place]) -> None:
        """Tell the other ranks what `give` returned, and let this rank's blocks read what they gave. Collective."""
        if not self._spills:
            return
        for places in self._ranks.all_gather(given):
            for index, place in places.items():
                spill = self._spills[index]
                if spill.taker == self._own_rank:
                    shard, box = self._shard_of(spill)
                    shard.expect(box, partial(fetch_whole, self._folder / place.file, place.offset, place.size))

    def _shard_of(self, spill: Spill) -> tuple[RankShard, Box]:
        return shards_of(self._blocks[spill.block])[spill.position]

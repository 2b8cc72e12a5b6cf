"""Streams tensors block by block, alone or in pairs of one shape, and adds up what is measured of each block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from bridge.core import executor
from bridge.core.blocks import Block, block_shape, blocks_of
from bridge.core.box import Box, Shape
from bridge.core.budget import Budget
from bridge.core.distributed import shards_needed
from bridge.core.errors import BridgeError, StoreFailure
from bridge.core.meter import Meter
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor, has_distributed_root, is_in_order
from bridge.types import ProgressCallback

Group = tuple[LazyTensor, ...]  # one tensor, or two of one shape
Holders = frozenset[int]


class Tally(Protocol):
    """What is measured of some of a group's elements."""

    @property
    def severity(self) -> tuple[float, ...]:
        """Of replicas that disagree, the one with the highest is reported."""

    def plus(self, other: Self) -> Self:
        """The tally of these elements and the other's together."""


T = TypeVar("T", bound=Tally)
Measure = Callable[[Box, Sequence[np.ndarray]], T]


@dataclass
class Scan(Generic[T]):
    """The outcome of a scan, by name. A group with no elements is in neither mapping.

    Attributes:
        tallies: What was measured.
        faults: Why a group could not be read in full, as a line that begins with its name.
    """

    tallies: dict[str, T] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


class _Share(NamedTuple, Generic[T]):
    """One rank's part of a scan. Ranks that hold the same elements have a tally under the same key."""

    tallies: dict[tuple[str, Holders], T]
    faults: dict[str, str]


def scan(groups: Mapping[str, Group], measure: Measure[T], ranks: Ranks, progress: ProgressCallback | None) -> Scan[T]:
    """Measure every element once. Collective: each rank reads the shards that it holds, and all get the outcome."""
    result: Scan[T] = Scan()
    worst: dict[tuple[str, Holders], T] = {}
    for share in ranks.run_and_gather(lambda: _scan_own(groups, measure, ranks, progress)):
        result.faults = share.faults | result.faults
        for key, tally in share.tallies.items():
            if key not in worst or tally.severity > worst[key].severity:
                worst[key] = tally
    for (name, _), tally in worst.items():
        result.tallies[name] = _added(result.tallies.get(name), tally)
    return result


def _added(total: T | None, tally: T) -> T:
    return tally if total is None else total.plus(tally)


def _scan_own(
    groups: Mapping[str, Group], measure: Measure[T], ranks: Ranks, progress: ProgressCallback | None
) -> _Share[T]:
    names_of: dict[Group, list[str]] = {}  # tied entries are read once
    for name, group in groups.items():
        names_of.setdefault(group, []).append(name)
    distinct = {names[0]: group for group, names in names_of.items()}

    budget = Budget.of()
    blocks, holders, unreachable = _own_blocks(distinct, ranks, budget)
    meter = Meter(progress, sum(block.nbytes for block in blocks))

    def work(block: Block) -> T | str:
        outcome = _measured(block, groups[block.name], measure)
        meter.add(block.nbytes)
        return outcome

    beside = {name: _in_reading_order(group)[1] for name, group in distinct.items() if len(group) > 1}
    outcomes = executor.run_blocks(work, blocks, budget, beside=beside)

    share: _Share[T] = _Share({}, {})
    for first in unreachable:
        for name in names_of[groups[first]]:
            share.faults[name] = f"{name}: no rank holds both sides of it, so it was not checked. Gather one."
    for block, held_by, outcome in zip(blocks, holders, outcomes, strict=True):
        for name in names_of[groups[block.name]]:
            if isinstance(outcome, str):
                share.faults.setdefault(name, outcome if name == block.name else f"{name}: it is tied to {outcome}")
            else:
                share.tallies[name, held_by] = _added(share.tallies.get((name, held_by)), outcome)
    return share


def _measured(block: Block, group: Group, measure: Measure[T]) -> T | str:
    """The tally of a block's box in every tensor of the group, or why one cannot be read."""
    try:
        arrays = [block._replace(tensor=tensor).load(slot) for slot, tensor in enumerate(group)]
    except BridgeError as error:
        if isinstance(error, StoreFailure) or isinstance(error.__cause__, StoreFailure):
            raise
        return str(error)
    return measure(block.box, arrays)


def _in_reading_order(group: Group) -> Group:
    """First the tensor that the blocks follow: one that is sharded, or else one that is best read from start to end."""

    def precedence(tensor: LazyTensor) -> tuple[bool, bool]:
        return has_distributed_root(tensor), is_in_order(tensor)

    return tuple(sorted(group, key=precedence, reverse=True))


def _block_shape(group: Group, budget: Budget) -> Shape:
    """A shape whose blocks fit the budget in the widest of the group's dtypes."""
    leader = _in_reading_order(group)[0]
    widest = max(tensor.dtype.itemsize for tensor in group)
    block_bytes = budget.block_bytes * leader.dtype.itemsize // widest
    return block_shape(leader, replace(budget, block_bytes=block_bytes))


def _own_blocks(
    groups: Mapping[str, Group], ranks: Ranks, budget: Budget
) -> tuple[list[Block], list[Holders], set[str]]:
    """This rank's blocks, the ranks that read each, and the names of the groups that have parts which no rank can."""
    leaders = {name: _in_reading_order(group)[0] for name, group in groups.items()}
    shapes = {name: _block_shape(group, budget) for name, group in groups.items()}
    distributed = {name for name, group in groups.items() if any(map(has_distributed_root, group))}
    first_rank = frozenset(ranks.members[:1])  # as `convert` writes the first rank's
    rank = ranks.members[ranks.rank]
    blocks = []
    readers = []
    unreachable = set()
    for block in blocks_of(leaders, shapes):
        parts = iter([(block.box, first_rank)])
        if block.name in distributed:
            parts = _by_holders(groups[block.name], block.box, ranks)
        for box, holders in parts:
            if rank in holders:
                blocks.append(block._replace(box=box))
                readers.append(holders)
            elif holders.isdisjoint(ranks.members):
                unreachable.add(block.name)
                break
    return blocks, readers, unreachable


def _by_holders(group: Group, box: Box, ranks: Ranks) -> Iterator[tuple[Box, Holders]]:
    """`box`, cut until some ranks hold all of each part, with those ranks. A single element may have none."""

    def holders(part: Box) -> Holders:
        needed = [frozenset(shard.ranks) for tensor in group for shard, _ in shards_needed(tensor, part)]
        return frozenset.intersection(*needed) if needed else frozenset(ranks.members[:1])

    def cost(halves: list[Box]) -> tuple[int, int]:
        """A cut is best if it leaves few halves to cut again, and then if it is even."""
        unheld = [half for half in halves if not holders(half)]
        return len(unheld), -halves[0].size

    common = holders(box)
    if common or box.size == 1:
        yield box, common
        return
    cuts = [_halves(box, axis) for axis, size in enumerate(box.shape) if size > 1]
    for half in min(cuts, key=cost):
        yield from _by_holders(group, half, ranks)


def _halves(box: Box, axis: int) -> list[Box]:
    tile = list(box.shape)
    tile[axis] = (tile[axis] + 1) // 2
    return list(box.tiles(tuple(tile)))

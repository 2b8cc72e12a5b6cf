"""Finds every difference between two trees, by the bits of their tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bridge.core import executor
from bridge.core.blocks import Block, block_shape, blocks_of
from bridge.core.box import Box
from bridge.core.budget import Budget
from bridge.core.distributed import shards_needed
from bridge.core.dtypes import bits
from bridge.core.errors import BridgeError
from bridge.core.meter import Meter
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import dotted, flatten, is_empty
from bridge.core.values import Refused
from bridge.formats.codec import same_value
from bridge.planning.builder import number
from bridge.types import ProgressCallback

Pairs = Mapping[str, tuple[LazyTensor, LazyTensor]]


def by_name(tree: Any) -> dict[str, Any]:
    """Entries by dotted name, so that a flat key matches a nested path. Alike names are told apart by their order."""
    entries: dict[str, Any] = {}
    for path, leaf in flatten(tree).items():
        name = dotted(path)
        while name in entries:
            name += "~"
        if not is_empty(leaf):
            entries[name] = leaf
    return entries


def pair_up(
    expected: Mapping[str, Any], actual: Mapping[str, Any], is_selected: Callable[[str], bool]
) -> tuple[Pairs, list[str]]:
    """The tensors whose bits are yet to be compared, and the differences that show without reading them."""
    faults = [f"{name}: it is missing from the converted checkpoint." for name in expected if name not in actual]
    faults += [
        f"{name}: the source has nothing for it." for name in actual if name not in expected and is_selected(name)
    ]
    pairs = {}
    for name, one in expected.items():
        other = actual.get(name, one)
        if isinstance(one, LazyTensor) and isinstance(other, LazyTensor) and repr(one) == repr(other):
            if name in actual:
                pairs[name] = one, other
        elif isinstance(other, Refused):
            faults.append(f"{name}: it {other.reason}.")
        elif not _same_plain_value(one, other):
            faults.append(f"{name}: it should be {one!r:.60}, and is {other!r:.60}.")
    return pairs, faults


def _same_plain_value(one: Any, other: Any) -> bool:
    if isinstance(one, LazyTensor) and isinstance(other, LazyTensor):
        return False
    if isinstance(one, LazyTensor) or isinstance(other, LazyTensor):
        return number(one) is not None and number(one) == number(other)
    return same_value(one, other)


def differences(pairs: Pairs, ranks: Ranks, progress: ProgressCallback | None) -> list[str]:
    """The first difference in each pair of tensors. Collective: each rank compares the shards that it holds."""
    found: dict[str, str] = {}
    for faults in ranks.run_and_gather(lambda: _local_differences(pairs, ranks, progress)):
        found = faults | found
    return [found[name] for name in pairs if name in found]


def _local_differences(pairs: Pairs, ranks: Ranks, progress: ProgressCallback | None) -> dict[str, str]:
    budget = Budget.of()
    shapes = {name: block_shape(one, budget) for name, (one, _) in pairs.items()}
    spread = {
        name for name, pair in pairs.items() if any(root.is_distributed for tensor in pair for root in roots(tensor))
    }
    rank = ranks.members[ranks.rank]
    found: dict[str, str] = {}
    blocks = []
    for block in blocks_of({name: one for name, (one, _) in pairs.items()}, shapes):
        if block.name not in spread:
            blocks += [block] if ranks.rank == 0 else []  # as `convert` writes the first rank's
            continue
        for box, holders in _by_holders(pairs[block.name], block.box, ranks):
            if rank in holders:
                blocks.append(block._replace(box=box))
            elif holders.isdisjoint(ranks.members):
                found[block.name] = f"{block.name}: no rank holds both sides of it, so it was not checked. Gather one."
                break
    meter = Meter(progress, sum(block.nbytes for block in blocks))

    def check(block: Block) -> str | None:
        try:
            differs = bits(block.load()) != bits(block._replace(tensor=pairs[block.name][1]).load(slot=1))
        except BridgeError as error:
            return str(error)
        meter.add(block.nbytes)
        if not differs.any():
            return None
        at = np.add(np.unravel_index(differs.argmax(), differs.shape), block.box.start).astype(int).tolist()
        return f"{block.name}: the bits differ, first at {at}."

    for block, fault in zip(blocks, executor.run_blocks(check, blocks, budget), strict=True):
        if fault:
            found.setdefault(block.name, fault)
    return found


def _by_holders(pair: tuple[LazyTensor, LazyTensor], box: Box, ranks: Ranks) -> Iterator[tuple[Box, frozenset[int]]]:
    """`box`, cut until some ranks hold all of each part, with those ranks. A single element may have none."""

    def holders(part: Box) -> frozenset[int]:
        needed = [frozenset(shard.ranks) for tensor in pair for shard, _ in shards_needed(tensor, part)]
        return frozenset.intersection(*needed) if needed else frozenset(ranks.members[:1])

    if (common := holders(box)) or box.size == 1:
        yield box, common
        return
    cuts = [_halves(box, axis) for axis, size in enumerate(box.shape) if size > 1]
    for half in min(cuts, key=lambda halves: (sum(not holders(half) for half in halves), -halves[0].size)):
        yield from _by_holders(pair, half, ranks)


def _halves(box: Box, axis: int) -> list[Box]:
    tile = list(box.shape)
    tile[axis] = -(-tile[axis] // 2)
    return list(box.tiles(tuple(tile)))

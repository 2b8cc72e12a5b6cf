"""The arithmetic of torch's learning-rate schedulers: what their state is after some number of steps.

This is the one module that knows the private keys in a scheduler's `state_dict()`.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.scalars import number
from bridge.core.tree import Index, KeyPath
from bridge.types import LearningRate

EPOCH = "last_epoch"
ITERATION = "last_batch_iteration"  # all that DeepSpeed's own schedulers save
_INNER = "_schedulers"  # of a ChainedScheduler or a SequentialLR
_MILESTONES = "_milestones"  # of a SequentialLR
_LAST_RATES = "_last_lr"


def is_epoch(path: KeyPath) -> bool:
    """Whether this is the count of a scheduler that is not inside another."""
    return path[-1] == EPOCH and _INNER not in path


def is_last_rate(path: KeyPath) -> bool:
    """Whether this is the rate that a scheduler last gave a group. The path ends in the group's position."""
    return path[-2:-1] == (_LAST_RATES,)


def is_rate(path: KeyPath) -> bool:
    """Whether this is any of the rates that a scheduler keeps for a group."""
    return is_last_rate(path) or path[-2:-1] == ("base_lrs",)


def roots_among(paths: Sequence[KeyPath]) -> list[KeyPath]:
    """The path of each outermost scheduler that has an entry among `paths`."""
    with_epoch = [path[:-1] for path in paths if is_epoch(path)]
    with_inner = [path[: path.index(_INNER)] for path in paths if _INNER in path]
    return list(dict.fromkeys(with_epoch + with_inner))


def count_of(scheduler: Mapping[str, Any]) -> int | None:
    """How often a scheduler has stepped. A ChainedScheduler leaves the counting to those inside it."""
    if EPOCH not in scheduler and scheduler.get(_INNER):
        return count_of(scheduler[_INNER][0])
    return number(scheduler.get(EPOCH))


def follows_a_metric(scheduler: Mapping[str, Any]) -> bool:
    """Whether it steps at each evaluation, as ReduceLROnPlateau and transformers' GreedyLR do."""
    return "num_bad_epochs" in scheduler


def last_rates(scheduler: Mapping[str, Any]) -> list[Any]:
    """The rate that it last gave each group, if it records them."""
    return [number(rate) for rate in scheduler.get(_LAST_RATES) or ()]


def state_at(scheduler: Mapping[str, Any], root: KeyPath, count: int) -> dict[KeyPath, int]:
    """The counters of the scheduler at `root` after `count` steps, by their paths."""
    values = {(*root, EPOCH): count}
    if _MILESTONES not in scheduler:
        values[(*root, "_step_count")] = count + 1
    if scheduler.get("T_0"):
        position, period = _warm_restarts_at(scheduler, count)
        values[(*root, "T_cur")] = position
        values[(*root, "T_i")] = period
    for index, inner in enumerate(scheduler.get(_INNER, ())):
        inner_count = _inner_count(scheduler, index, count)
        if inner_count is not None:
            values |= state_at(inner, (*root, _INNER, Index(index)), inner_count)
    return values


def _warm_restarts_at(scheduler: Mapping[str, Any], count: int) -> tuple[int, int]:
    """How far a CosineAnnealingWarmRestarts is into its period, and the length of that period."""
    position = count
    period = scheduler["T_0"]
    while position >= period:
        position -= period
        period *= scheduler["T_mult"]
    return position, period


def _inner_count(scheduler: Mapping[str, Any], index: int, count: int) -> int | None:
    """The count of one of the schedulers inside another, or None if it is not running."""
    starts = [0, *scheduler.get(_MILESTONES, ())]
    if len(starts) == 1:  # a ChainedScheduler steps them all
        return count
    running = bisect.bisect_right(starts, count) - 1  # a SequentialLR restarts each at its milestone
    return count - starts[index] if index == running else None


def rates_at(lr: LearningRate, count: int | None, groups: int) -> list[float]:
    """One rate for each group, from the user's `lr`: a number, a function of the step, or a list of either."""
    given = _evaluated(lr, count)
    if not isinstance(given, list | tuple):
        given = [given]
    rates = [float(_evaluated(rate, count)) for rate in given]
    are_valid = all(0 <= rate < math.inf for rate in rates)
    if len(rates) not in (1, groups) or not are_valid:
        raise BridgeError(f"lr must be a rate of 0 or more, or one for each of the {groups} groups, not {rates}.")
    return rates * groups if len(rates) == 1 else rates


def _evaluated(rate: Any, count: int | None) -> Any:
    if not callable(rate):
        return rate
    if count is None:
        raise BridgeError("lr is a function of the step, but this Optax state has no count. Give a number.")
    return rate(count)

"""Brings what torch keeps beside its optimizer up to Optax's count: learning rates, schedulers and counters."""

import bisect
import math
from collections.abc import Collection, Mapping
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.tree import Index, KeyPath, branch
from bridge.planning.builder import number
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.torch_form import TorchState


def advance(
    context: PlanContext, template: TorchState, count: int | None, scheduled: bool, injected: Collection[float]
) -> None:
    """`scheduled` says that Optax ran a schedule, and `injected` has the rates that its state holds."""
    target, builder = context.target, context.builder
    assert target
    outside = [path for path in target.leaves if not target.in_optimizer(path) and path]
    epochs = [path for path in outside if path[-1] == "last_epoch" and "_schedulers" not in path]
    counters = [path for path in outside if path[-1] in ("step", "global_step")]
    steps = [step for name in template.parameters if (step := template.scalar(name)) is not None]
    steps = steps or [step for path in (*epochs, *counters) if (step := number(target.leaves[path])) is not None]
    before = int(max(steps)) if steps else 0 if template.fresh else None
    moved = count is not None and count != before

    def put(path: KeyPath, value: Any, note: str) -> None:
        if path in target.leaves and not context.skip_or_keep_for(target, [target.name(path)]):
            builder.derive(path, value, note)

    def put_rate(path: KeyPath, rate: float) -> None:
        put(path, rate, "from lr")
        if path in builder.values:
            context.record_lr_used()

    rates = _rates(context.request.lr, count, len(template.groups))
    stored = [group.values.get("lr") for group in template.groups]
    if rates is None:
        if moved and (scheduled or epochs or any("initial_lr" in group.values for group in template.groups)):
            raise BridgeError(
                f"a schedule was running and the count has moved from {before} to {count}, so the stored rate is "
                f"stale. Pass {option('lr')} with the rate for step {count}."
            )
        for rate in () if scheduled else injected:
            if not any(math.isclose(rate, other or 0, rel_tol=1e-6) for other in stored):
                raise BridgeError(f"Optax's state has the rate {rate:g}, and like has {stored}. Pass {option('lr')}.")
    for group, rate in zip(template.groups, rates or (), strict=False):
        group.values["lr"] = rate
        for path in group.paths.get("lr", ()):
            put_rate(path, rate)
    if rates and len(set(rates)) == 1 and len({group.values.get("initial_lr") for group in template.groups}) > 1:
        builder.warn("The groups began with different learning rates, and lr gives them all the same.")

    for path in outside:
        if rates and path[-2:-1] == ("_last_lr",) and path[-1] < len(rates):
            put_rate(path, rates[path[-1]])
    if not moved or count is None:
        return
    for path in (path for group in template.groups for path in group.paths.get("step", ())):
        put(path, count, "from Optax's count")
    for path in counters:
        if number(target.leaves[path]) == before:
            put(path, count, "from Optax's count")
    schedulers = [path[:-1] for path in epochs]
    schedulers += {path[: path.index("_schedulers")] for path in outside if "_schedulers" in path} - set(schedulers)
    for root in schedulers:
        scheduler = branch(target.tree, root)
        if number(scheduler.get("last_epoch", before)) != before and not context.skip_or_keep_for(
            target, [target.name(root)]
        ):
            raise BridgeError(
                f"{target.name(root)} was at {scheduler['last_epoch']} when the optimizer was at step {before}, so it "
                "does not count steps. Keep it, and set it yourself."
            )
        for path, value in _scheduler_at(scheduler, root, count).items():
            put(path, value, "from Optax's count")


def _scheduler_at(scheduler: Mapping[str, Any], root: KeyPath, count: int) -> dict[KeyPath, int]:
    values = {(*root, "last_epoch"): count}
    if "_milestones" not in scheduler:
        values[(*root, "_step_count")] = count + 1
    if scheduler.get("T_0"):  # CosineAnnealingWarmRestarts
        current, period = count, scheduler["T_0"]
        while current >= period:
            current, period = current - period, period * scheduler["T_mult"]
        values |= {(*root, "T_cur"): current, (*root, "T_i"): period}
    starts = [0, *scheduler.get("_milestones", ())]
    for position, inner in enumerate(scheduler.get("_schedulers", ())):
        if len(starts) == 1:  # a ChainedScheduler steps them all
            values |= _scheduler_at(inner, (*root, "_schedulers", Index(position)), count)
        elif position == bisect.bisect_right(starts, count) - 1:  # a SequentialLR restarts each at its milestone
            values |= _scheduler_at(inner, (*root, "_schedulers", Index(position)), count - starts[position])
    return values


def _rates(lr: Any, count: int | None, groups: int) -> list[float] | None:
    """One rate for each group, from a number, a list, or a function of the step."""
    if lr is None:
        return None

    def evaluate(rate: Any) -> Any:
        if callable(rate) and count is None:
            raise BridgeError("lr is a function of the step, but this Optax state has no count. Give a number.")
        return rate(count) if callable(rate) else rate

    given = evaluate(lr)
    rates = [float(evaluate(rate)) for rate in given] if isinstance(given, list | tuple) else [float(given)]
    if len(rates) not in (1, groups) or not all(0 <= rate < math.inf for rate in rates):
        raise BridgeError(f"lr must be a rate of 0 or more, or one for each of the {groups} groups, not {rates}.")
    return rates * (groups // len(rates))

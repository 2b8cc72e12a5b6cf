"""How the counters in DeepSpeed's whole tree follow its optimizer. The arguments are those of `Clock`."""

from collections.abc import Mapping
from typing import Any

from bridge.core.scalars import number
from bridge.core.tree import KeyPath, flatten
from bridge.optimizers.schedulers import EPOCH, ITERATION
from bridge.trainers.deepspeed.model_states import CLIENT_STATE, SCHEDULER

_CLIENT_COUNTERS = ("step", "global_step", "global_steps", "iteration")


def counters_at(tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
    """Each counter moves by as many steps as the optimizer, so the steps that overflowed stay counted."""
    moved = count - step
    values: dict[KeyPath, Any] = {}
    steps = number(tree.get("global_steps"))
    samples = number(tree.get("global_samples"))
    if steps is not None:
        values["global_steps",] = steps + moved
    if steps and samples is not None:
        values["global_samples",] = samples + moved * (samples // steps)
    for path, leaf in flatten({key: tree[key] for key in (SCHEDULER, CLIENT_STATE) if key in tree}).items():
        value = number(leaf) if path[-1] in (ITERATION, *_CLIENT_COUNTERS) else None
        if value is not None and (path[-1] == ITERATION or value in (step, steps)):
            values[path] = value + moved
    return values


def scheduler_count(tree: Any, root: KeyPath, step: int, count: int) -> int | None:
    """The engine steps its own scheduler with the optimizer, whatever their counts were when they were loaded."""
    epoch = number(tree[SCHEDULER].get(EPOCH)) if root == (SCHEDULER,) else None
    return None if epoch is None else epoch + count - step

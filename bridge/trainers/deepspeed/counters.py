"""How the counters in DeepSpeed's whole tree follow its optimizer. The arguments are those of `Clock`."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.scalars import number
from bridge.core.tree import KeyPath, branch, dotted, flatten
from bridge.optimizers.schedulers import EPOCH, ITERATION
from bridge.trainers import lightning
from bridge.trainers.deepspeed.model_states import CLIENT_STATE, SCHEDULER
from bridge.trainers.lightning.loops import Move

_CLIENT_COUNTERS = ("step", "global_step", "global_steps", "iteration")
_LIGHTNINGS_SCHEDULERS = "lr_schedulers"


def steps_in(tree: Any) -> int | None:
    """How often the engine has stepped its optimizer, if `tree` has the engine's counters."""
    if not isinstance(tree, Mapping):
        return None
    tried = number(tree.get("global_steps"))
    skipped = number(tree.get("skipped_steps"))
    if tried is None or skipped is None:
        return None
    return tried - skipped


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
    holders = {key: tree[key] for key in (SCHEDULER, CLIENT_STATE) if key in tree}
    for path, leaf in flatten(holders).items():
        if path[-1] not in (ITERATION, *_CLIENT_COUNTERS):
            continue
        value = number(leaf)
        follows_the_steps = path[-1] == ITERATION or value in (step, steps)
        if value is not None and follows_the_steps:
            values[path] = value + moved
    if move := _lightnings_move(tree, step, count):
        values |= {(CLIENT_STATE, *path): value for path, value in move.counters().items()}
    return values


def warnings_at(tree: Any, step: int, count: int) -> Sequence[str]:
    """Of the state that follows the data, and is not moved."""
    move = _lightnings_move(tree, step, count)
    warnings = move.warnings() if move else []
    for key in ("data_sampler", "random_ltd"):
        if key in tree:
            warnings.append(f"like's {key} stays as it was at step {step}.")
    if count != step and number(tree.get("global_steps")) == 0:
        warnings.append("like has taken no step, so it does not show the size of a batch. Its global_samples stays.")
    return warnings


def scheduler_count(tree: Any, root: KeyPath, step: int, count: int) -> int | None:
    """The engine steps its own scheduler with the optimizer, whatever their counts were when they were loaded."""
    if root[:2] == (CLIENT_STATE, _LIGHTNINGS_SCHEDULERS) and (move := _lightnings_move(tree, step, count)):
        return move.scheduler_count(branch(tree, root), dotted(root))
    if root != (SCHEDULER,):
        return None
    epoch = number(tree[SCHEDULER].get(EPOCH))
    return None if epoch is None else epoch + count - step


def _lightnings_move(tree: Any, step: int, count: int) -> Move | None:
    """Lightning saves its loops and its schedulers as the client's state."""
    client = tree.get(CLIENT_STATE, {})
    if lightning.VERSION not in client:
        return None
    return Move({**client, lightning.SCHEDULER: client.get(_LIGHTNINGS_SCHEDULERS, [])}, step, count)

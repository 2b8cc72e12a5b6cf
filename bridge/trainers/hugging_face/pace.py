"""How often accelerate's schedulers step. A prepared one steps once for each process, unless batches are split."""

from collections.abc import Mapping
from typing import Any

from bridge.core.scalars import number
from bridge.core.tree import KeyPath, flatten
from bridge.optimizers import schedulers
from bridge.planning.clock import OPTIMIZER
from bridge.trainers.hugging_face import zero
from bridge.trainers.hugging_face.optimizer import steps_taken
from bridge.trainers.hugging_face.random_states import RANDOM_STATES

_CUSTOM = "custom_checkpoint_"
_MOST_HALVINGS = 32  # of the loss scale, beyond those that undo its growth


def schedulers_in(tree: Any) -> dict[str, Mapping[str, Any]]:
    """The schedulers by their keys, those that were registered as custom checkpoints included."""
    entries = {key: entry for key, entry in tree.items() if isinstance(entry, Mapping)}
    return {key: entry for key, entry in entries.items() if schedulers.count_of(entry) is not None}


def users_counters(tree: Any) -> dict[KeyPath, Any]:
    """The numbers called `step` or `global_step` in the custom checkpoints."""
    custom = flatten({key: entry for key, entry in tree.items() if str(key).startswith(_CUSTOM)})
    return {path: number(leaf) for path, leaf in custom.items() if path and path[-1] in ("step", "global_step")}


def steps_tried(tree: Any, step: int) -> range:
    """What a counter may stand at after `step` steps. accelerate does not notice when a fused optimizer skips one."""
    if (total := zero.engines_steps(tree)) is not None:
        return range(step, max(total, step) + 1)
    interval = number(tree.get("scaler", {}).get("growth_interval"))
    most_skipped = _MOST_HALVINGS + step // interval if interval else 0
    return range(step, step + most_skipped + 1)


def paces(tree: Any, epoch: int, step: int) -> list[int]:
    """How often in each step a scheduler may have stepped, if it is at `epoch` when the optimizer is at `step`."""
    possible = _possible_paces(tree, epoch)
    exact = [pace for pace in possible if epoch == pace * step]
    return exact or [pace for pace in possible if epoch // pace in steps_tried(tree, step)]


def shown_steps(tree: Any) -> int | None:
    """The steps of an optimizer that keeps no count, if only one number fits the schedulers and the user's counters."""
    fits = _fitting_steps(tree)
    if counters := users_counters(tree):
        fits &= set(counters.values())
    return fits.pop() if len(fits) == 1 else None


def shows_steps(tree: Any) -> bool:
    """Whether it is beyond doubt how many steps its schedulers stand for."""
    is_counted = zero.engines_steps(tree) is not None or steps_taken(tree.get(OPTIMIZER)) is not None
    return is_counted or not _fitting_steps(tree) or shown_steps(tree) is not None


def _fitting_steps(tree: Any) -> set[int]:
    """Each number of steps that all the schedulers may have counted."""
    fits = []
    for scheduler in schedulers_in(tree).values():
        epoch = schedulers.count_of(scheduler)
        if epoch is not None and not schedulers.follows_a_metric(scheduler):
            fits.append({epoch // pace for pace in _possible_paces(tree, epoch)})
    return set.intersection(*fits) if fits else set()


def _possible_paces(tree: Any, epoch: int) -> list[int]:
    processes = len(tree.get(RANDOM_STATES, ())) or 1
    return [pace for pace in {1, processes} if epoch % pace == 0]

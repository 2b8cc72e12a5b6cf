"""Moves the counters in `loops`, from which a resumed run takes its step, its batch and its epoch."""

from collections.abc import Mapping
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding
from bridge.core.scalars import number
from bridge.core.text import listed
from bridge.core.tree import KeyPath, dotted, flatten
from bridge.optimizers import schedulers
from bridge.planning.clock import OPTIMIZER
from bridge.rules.suggestions import one_sided
from bridge.trainers.lightning import AVERAGE, LOOPS, SCHEDULER, VERSION
from bridge.trainers.lightning.files import OPTIMIZERS
from bridge.trainers.lightning.position import Position

_FIT = (LOOPS, "fit_loop")
_EPOCHS = (*_FIT, "epoch_progress")
_BATCHES = (*_FIT, "epoch_loop.batch_progress")
_LAST_BATCH = (*_BATCHES, "is_last_batch")
_LOGGED_STEPS = (*_FIT, "epoch_loop.state_dict", "_batches_that_stepped")
_SCHEDULER_STEPS = (*_FIT, "epoch_loop.scheduler_progress")
_AUTOMATIC = (*_FIT, "epoch_loop.automatic_optimization.optim_progress", "optimizer")
_STEPS = (*_AUTOMATIC, "step")
_ZERO_GRADS = (*_AUTOMATIC, "zero_grad")
_MANUAL_STEPS = (*_FIT, "epoch_loop.manual_optimization.optim_step_progress")
_LOADERS = (*_FIT, "state_dict", "combined_loader")
_STAGES = ("ready", "started", "processed", "completed")  # each thing that is counted goes through these, or some
_SET_THEM = f"To set them yourself, put them in the source, under {dotted(_FIT)}."


class Move:
    """The whole state `tree`, whose optimizer goes from `step` to `count`.

    Raises:
        BridgeError: If the counters are not those of Lightning 2, or do not follow the optimizer.
    """

    def __init__(self, tree: Mapping[str, Any], step: int, count: int) -> None:
        self._tree = tree
        self._old = flatten({key: tree[key] for key in (LOOPS, "global_step", "epoch") if key in tree})
        if (*_STEPS, "total", "completed") not in self._old:
            raise BridgeError(
                f"like, which Lightning {tree.get(VERSION)} saved, lacks the {LOOPS} of Lightning 2, so its counters "
                "cannot be moved. Resume it there, and save it again."
            )
        self._more = count - step
        self._is_manual = self._count(_MANUAL_STEPS) > 0
        self._calls = self._calls_to_a_step(step)
        self._start = self._position()
        self._end = self._start.after(self._more)

    def counters(self) -> dict[KeyPath, Any]:
        """The new value of each counter, by its path."""
        new = dict(self._old)
        new["global_step",] = self._old.get(("global_step",), 0) + self._more * self._calls
        steps_here = 0 if self._end is None else self._end.steps - self._start.steps
        if self._is_manual:
            _shift(new, _MANUAL_STEPS, self._more * self._calls, self._more * self._calls)  # no epoch resets it
        else:
            _shift(new, _STEPS, self._more, steps_here)
            _shift(new, _ZERO_GRADS, self._more, steps_here)
            new[_LOGGED_STEPS] += self._more
        if self._end:
            self._move_in_data(new, self._end)
        return {path: value for path, value in new.items() if value is not self._old.get(path)}

    def scheduler_count(self, scheduler: Mapping[str, Any], name: str) -> int | None:
        """How often a scheduler will have stepped. Raises if it follows neither Lightning's steps nor its epochs."""
        count = schedulers.count_of(scheduler)
        if count is None or schedulers.follows_a_metric(scheduler):
            return count
        if self._is_stepwise(scheduler):
            return count + self._more
        if count == self._start.finished_epochs:
            return (self._end or self._start).finished_epochs
        raise BridgeError(
            f"like's {name} is at {count}, so it counts neither Lightning's steps nor its epochs. Put its new state in "
            f"the source under that key, or leave it as it is with {one_sided('Keep', '.', name)}."
        )

    def warnings(self) -> list[str]:
        """What the counters do not show."""
        warnings = self._data_warnings()
        if any(path[: len(_LOADERS)] == _LOADERS for path in self._old):
            warnings.append("The state of like's data loaders is not moved, so they repeat the batches since then.")
        if averages := self._averages():
            warnings.append(
                f"Lightning ends a run with the averaged weights in {listed(averages)}. Unless the source has new "
                "ones, they are like's, and lack the steps since."
            )
        for scheduler in self._schedulers():
            if schedulers.follows_a_metric(scheduler):
                warnings.append("like's ReduceLROnPlateau stays as it is: it has seen no metric of the steps since.")
            elif schedulers.count_of(scheduler) == 0 and not self._is_stepwise(scheduler):
                warnings.append("like's scheduler has not stepped yet, and is taken to step once in each epoch.")
        return warnings

    def _count(self, progress: KeyPath, span: str = "total", stage: str = "completed") -> int:
        return self._old[*progress, span, stage]

    def _calls_to_a_step(self, step: int) -> int:
        """Under manual optimization, `global_step` counts the steps of all the optimizers."""
        if not self._is_manual or not isinstance(self._tree.get(OPTIMIZER), list):
            return 1
        calls = self._count(_MANUAL_STEPS)
        if not step or calls % step:
            raise BridgeError(
                f"like's optimizers took {calls} steps between them while the busiest took {step}, so they do not step "
                "in a fixed ratio, and Lightning's counters cannot be moved. Convert at like's own step."
            )
        return calls // step

    def _position(self) -> Position:
        batches = self._count(_BATCHES, "current", "processed")
        all_batches = self._count(_BATCHES, "total", "processed")
        if self._is_manual:  # its steps are not counted by the epoch, so they are shared out evenly
            all_steps = self._count(_MANUAL_STEPS) // self._calls
            steps = all_steps * batches // max(all_batches, 1)
            is_accumulating = None
        else:
            all_steps = self._count(_STEPS)
            steps = self._count(_STEPS, "current")
            is_accumulating = self._count(_ZERO_GRADS, "current") > steps  # the first batch of a step zeroes them
        return Position(
            epoch=max(self._count(_EPOCHS, stage="started") - 1, 0),
            batches=batches,
            steps=steps,
            earlier_batches=all_batches - batches,
            earlier_steps=all_steps - steps,
            is_last=self._old[_LAST_BATCH],
            is_accumulating=is_accumulating,
        )

    def _move_in_data(self, new: dict[KeyPath, Any], end: Position) -> None:
        """Shifting a count keeps its stages apart as they were, which tells Lightning in which hook it was saved."""
        start = self._start
        batches_here = end.batches - start.batches
        batches = batches_here + end.earlier_batches - start.earlier_batches
        epochs = end.epoch - start.epoch
        _shift(new, _BATCHES, batches, batches_here)
        _shift(new, _EPOCHS, epochs, epochs)
        new["epoch",] = self._old.get(("epoch",), 0) + epochs
        new[_LAST_BATCH] = end.is_last
        if self._is_manual:
            new[_LOGGED_STEPS] += batches
        else:
            self._move_scheduler_steps(new, end)
        if start.is_accumulating:
            _shift(new, _ZERO_GRADS, -1, -1)
        if start.is_last != end.is_last or start.is_accumulating:
            self._as_at_batch_end(new, end)

    def _move_scheduler_steps(self, new: dict[KeyPath, Any], end: Position) -> None:
        start = self._start
        for scheduler in self._schedulers():
            if self._is_stepwise(scheduler):
                _shift(new, _SCHEDULER_STEPS, self._more, end.steps - start.steps)
            elif not schedulers.follows_a_metric(scheduler):
                epochs = end.finished_epochs - start.finished_epochs
                _shift(new, _SCHEDULER_STEPS, epochs, int(end.is_last) - int(start.is_last))

    def _as_at_batch_end(self, new: dict[KeyPath, Any], end: Position) -> None:
        """Set the stages as `on_train_batch_end` sees them, where like's own hook would not run at this batch."""
        for span in ("total", "current"):
            new[*_BATCHES, span, "completed"] = new[*_BATCHES, span, "processed"] - 1
            new[*_EPOCHS, span, "ready"] = new[*_EPOCHS, span, "started"] = end.epoch + 1
            new[*_EPOCHS, span, "processed"] = new[*_EPOCHS, span, "completed"] = end.epoch
        new["epoch",] = end.epoch
        stepped = (*_BATCHES, "total", "processed") if self._is_manual else (*_STEPS, "total", "completed")
        new[_LOGGED_STEPS] = new[stepped] - 1

    def _averages(self) -> list[str]:
        """Where the callbacks WeightAveraging and StochasticWeightAveraging keep their weights."""
        paths = flatten({"callbacks": self._tree.get("callbacks")})
        places = {dotted(path[:3]) for path in paths if len(path) > 3 and path[2] == "average_model_state"}
        if AVERAGE in self._tree:
            places.add(AVERAGE)
        return sorted(places)

    def _schedulers(self) -> list[Mapping[str, Any]]:
        states = self._tree.get(SCHEDULER, [])
        if not isinstance(states, list):
            states = [states]
        return [state for state in states if isinstance(state, Mapping)]

    def _is_stepwise(self, scheduler: Mapping[str, Any]) -> bool:
        """Lightning counts, and steps a scheduler for, a step that the loss scaler has skipped."""
        steps = self._start.earlier_steps + self._start.steps
        return not schedulers.follows_a_metric(scheduler) and schedulers.count_of(scheduler) == steps

    def _data_warnings(self) -> list[str]:
        start, end = self._start, self._end
        if end is None:
            return [
                "like's counters do not show how many batches make a step or an epoch. Its steps are moved, and its "
                f"batches and epochs are not. {_SET_THEM}"
            ]
        length = start.epoch_length()
        if length is None:
            return [
                f"like does not show how long an epoch is. It is moved to batch {end.batches} of epoch {end.epoch}, "
                f"which is right only if that epoch has more batches. Otherwise its counters are wrong. {_SET_THEM}"
            ]
        if end.finished_epochs != start.finished_epochs and not start.is_last:
            return [
                f"like is moved to batch {end.batches} of epoch {end.epoch}, if every epoch has {length.batches} "
                "batches."
            ]
        return []


def _shift(counters: dict[KeyPath, Any], progress: KeyPath, total: int, current: int) -> None:
    """Add to each stage of a count, over the whole run and within the epoch."""
    for span, more in (("total", total), ("current", current)):
        for stage in _STAGES:
            if (*progress, span, stage) in counters:
                counters[*progress, span, stage] += more


def steps_in(tree: Any) -> int | None:
    """The optimizer's steps, if `tree` is Lightning's. Optimizers that are stepped by hand share one count."""
    if not isinstance(tree, Mapping) or VERSION not in tree:
        return None
    optimizers = tree.get(OPTIMIZER, tree.get(OPTIMIZERS))
    if isinstance(optimizers, list) and len(optimizers) > 1:
        return None
    return number(tree.get("global_step"))


def check_is_one_step(tree: Mapping[str, Any], where: object) -> None:
    """Refuse a folder whose meta.pt was left by another save than its optimizer, as when one broke off."""
    leaves = flatten({key: tree[key] for key in (OPTIMIZER, LOOPS) if key in tree})
    in_state = [number(leaf) for path, leaf in leaves.items() if path[0] == OPTIMIZER and path[-1] == "step"]
    steps = [step for step in in_state if step is not None]
    automatic = leaves.get((*_STEPS, "total", "completed"), 0)
    calls = automatic or leaves.get((*_MANUAL_STEPS, "total", "completed"), 0)
    if not steps or not calls:
        return
    has_scaler = any(isinstance(state, Mapping) and "growth_factor" in state for state in tree.values())
    may_be_fewer = has_scaler or not automatic
    if max(steps) > calls or (max(steps) < calls and not may_be_fewer):
        raise BridgeError(
            f"{where} has an optimizer at step {max(steps):g} and a meta.pt at step {calls}, so they seem to be of two "
            "saves. Take another checkpoint, or read this one without whole."
        )


def check_follow_global_step(tree: Mapping[str, Any], like: Mapping[str, Any]) -> None:
    """Refuse a state of which only the `global_step` at the top has moved, since a resumed run does not read that."""
    step, counted = _global_steps(tree)
    likes_step, likes_counted = _global_steps(like)
    if step != counted and likes_step == likes_counted:
        raise BridgeError(
            f"global_step is {step}, and Lightning would resume at {counted}, which the source's {LOOPS} have. Leave "
            f"those out with {excluding(LOOPS)}, and like's are moved."
        )


def _global_steps(tree: Mapping[str, Any]) -> tuple[Any, Any]:
    """The step at the top, and the one in the loops."""
    leaves = flatten({LOOPS: tree.get(LOOPS)})
    counted = sum(leaves.get((*progress, "total", "completed"), 0) for progress in (_STEPS, _MANUAL_STEPS))
    return tree.get("global_step", counted), counted

"""Moves Megatron's counters. Its scheduler and its data loader go by samples, and not by steps."""

from collections.abc import Mapping
from typing import Any

from bridge.core.scalars import number
from bridge.core.tree import KeyPath, dotted, flatten
from bridge.trainers.megatron import ARGS, SCHEDULER, TRAIN_STATE

_ITERATIONS = (("iteration",), (TRAIN_STATE, "step"))
_SAMPLES = ((TRAIN_STATE, "consumed_train_samples"), (ARGS, "consumed_train_samples"), (SCHEDULER, "num_steps"))
_OPERATIONS = (("num_floating_point_operations_so_far",), (TRAIN_STATE, "floating_point_operations_so_far"))


class Move:
    """The whole state `tree`, whose optimizer goes from `step` to `count`."""

    def __init__(self, tree: Mapping[str, Any], step: int, count: int) -> None:
        leaves = flatten(tree)
        values = {path: number(leaves.get(path)) for path in (*_ITERATIONS, *_SAMPLES, *_OPERATIONS)}
        self._old = {path: value for path, value in values.items() if value is not None}
        self._samples = [path for path in _SAMPLES if path in self._old]
        arguments = tree.get(ARGS)
        self._arguments = arguments if isinstance(arguments, Mapping) else {}
        self._step = step
        self._more = count - step

    def counters(self) -> dict[KeyPath, Any]:
        """The new value of each counter, by its path. An iteration that the loss scaler skipped stays counted."""
        new = {path: self._old[path] + self._more for path in _ITERATIONS if path in self._old}
        batch = self._stated_batch() or self._mean_batch()
        if not batch or not self._samples:
            return new
        new |= {path: self._old[path] + self._more * batch for path in self._samples}
        before = self._old[self._samples[0]]
        after = new[self._samples[0]]
        for path in _OPERATIONS:
            if before and path in self._old:
                int_or_float = type(self._old[path])
                new[path] = int_or_float(self._old[path] * after / before)
        return new

    def warnings(self) -> list[str]:
        """A warning, if the size of a batch is not stated."""
        if not self._samples or self._stated_batch():
            return []
        names = " and ".join(map(dotted, self._samples))
        batch = self._mean_batch()
        if batch:
            return [
                f"like does not state its batch size. To move {names}, it is taken to be {batch}, as it was so far."
            ]
        return [
            f"like's batch size is changing, or does not show, so {names} cannot be moved. The run would resume with "
            "its old samples and learning rate. To set them yourself, put them in the source under those keys."
        ]

    def _is_changing(self) -> bool:
        """Whether the size of a batch follows a schedule that has not ended."""
        if self._arguments.get("step_batch_size_schedule"):
            return True
        ramp = self._arguments.get("rampup_batch_size")  # the first size, the increment, and the samples that it takes
        return ramp is not None and self._old[self._samples[0]] <= int(ramp[-1])

    def _stated_batch(self) -> int | None:
        if not self._samples or self._is_changing():
            return None
        return number(self._arguments.get("global_batch_size"))

    def _mean_batch(self) -> int | None:
        if not self._samples or not self._step or self._is_changing():
            return None
        batch, rest = divmod(self._old[self._samples[-1]], self._step)
        return None if rest else batch

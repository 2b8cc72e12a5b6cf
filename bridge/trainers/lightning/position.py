"""Where a run stands in its data, and where it will stand some steps later.

Lightning records neither the length of an epoch nor how many batches it accumulates. Its counters often show them.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple


class EpochLength(NamedTuple):
    """How many batches an epoch has, and how many steps of the optimizer."""

    batches: int
    steps: int


@dataclass(frozen=True)
class Position:
    """A place in a run. A step is one of the optimizer's.

    Attributes:
        epoch: How many epochs came before this one.
        batches: The batches of this epoch so far.
        steps: Its steps so far.
        earlier_batches: The batches of all the epochs before it.
        earlier_steps: Their steps.
        is_last: Whether the latest batch was the last of its epoch.
        is_accumulating: Whether some batches' gradients still wait for their step, or None if that does not show.
    """

    epoch: int
    batches: int
    steps: int
    earlier_batches: int
    earlier_steps: int
    is_last: bool
    is_accumulating: bool | None

    @property
    def finished_epochs(self) -> int:
        """How many epochs have had all their batches."""
        return self.epoch + 1 if self.is_last else self.epoch

    def epoch_length(self) -> EpochLength | None:
        """The batches and the steps of an epoch, if this one has ended or those before it can all have been alike."""
        if self.is_last:
            return EpochLength(self.batches, self.steps) if self.steps else None
        if not self.epoch or self.earlier_batches % self.epoch or self.earlier_steps % self.epoch:
            return None
        mean = EpochLength(self.earlier_batches // self.epoch, self.earlier_steps // self.epoch)
        return mean if mean.batches > self.batches and mean.steps > self.steps else None

    def after(self, steps: int) -> "Position | None":
        """The position just after so many more steps, or None if that cannot be told.

        An epoch of unknown length is taken not to end.
        """
        places = {self._after(steps, accumulation) for accumulation in self._accumulations()}
        return places.pop() if len(places) == 1 else None

    def _accumulations(self) -> list[int]:
        """The least and the most batches to a step that fit the counters."""
        length = self.epoch_length()
        if length:
            most = length.batches // max(length.steps - 1, 1)
        elif self.steps:
            most = self.batches // self.steps
        else:
            return []
        fitting = [size for size in range(1, most + 1) if self._fits(size, length)]
        return fitting[:1] + fitting[-1:]

    def _fits(self, accumulation: int, length: EpochLength | None) -> bool:
        if length and ceil(length.batches / accumulation) != length.steps:  # the last batch of an epoch always steps
            return False
        if self.is_last:
            return True
        steps, waiting = divmod(self.batches, accumulation)
        return steps == self.steps and self.is_accumulating in (None, waiting > 0)

    def _after(self, more: int, accumulation: int) -> "Position | None":
        steps = self.steps + more
        length = self.epoch_length()
        if length is None:
            if steps <= 0:
                return None
            return replace(self, batches=steps * accumulation, steps=steps, is_accumulating=False)
        epoch_batches, epoch_steps = length
        epochs, steps_before = divmod(steps - 1, epoch_steps)
        if self.epoch + epochs < 0:
            return None
        return Position(
            epoch=self.epoch + epochs,
            batches=min((steps_before + 1) * accumulation, epoch_batches),
            steps=steps_before + 1,
            earlier_batches=self.earlier_batches + epochs * epoch_batches,
            earlier_steps=self.earlier_steps + epochs * epoch_steps,
            is_last=steps_before + 1 == epoch_steps,
            is_accumulating=False,
        )

"""`Clock`: how a trainer's counters follow its optimizer's steps."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from bridge.core.tree import KeyPath

# The keys of a trainer's whole state under which it has what `get_state` gives.
MODEL = "model"
OPTIMIZER = "optim"


class Clock(Protocol):
    """What the planner asks of the trainer whose whole state is `like`.

    In each method, `tree` is that state, which stands at the optimizer's step `step`, and `count` is the step that it
    is moved to. Entries that the user has left out are missing from `tree`, and its tensors may be abstract.

    Attributes:
        name: What reports and bridge.json call the trainer.
    """

    name: str

    def steps_in(self, tree: Any) -> int | None:
        """The steps that the trainer has counted, for an optimizer that keeps no count, as SGD does not.

        This is asked of any source too. It gives None unless `tree` is this trainer's, whole or as it is stored.
        """
        return None

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """The new value of each counter outside the optimizer and the schedulers, by its path."""
        return {}

    def warnings_at(self, tree: Any, step: int, count: int) -> Sequence[str]:
        """Warnings of what the state does not show, and of what therefore cannot be moved, or may be moved wrongly."""
        return ()

    def scheduler_count(self, tree: Any, root: KeyPath, step: int, count: int) -> int | None:
        """The new `last_epoch` of the scheduler at `root`, or None if it should count the optimizer's steps."""
        return None

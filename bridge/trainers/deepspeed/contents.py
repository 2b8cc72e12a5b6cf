"""`Contents`: what the files of one step hold, whichever way they are laid out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.deepspeed.model_states import ModelStates


@dataclass(kw_only=True)
class Contents:
    """One step.

    Attributes:
        states: The model states, of rank 0 if each rank has its own.
        model: The state dict, with the master weights.
        optimizer: The optimizer's state dict, a refusal, or None if none was saved.
        wrapper: All that DeepSpeed's wrapper saved around that optimizer, on rank 0.
        beside: The entries of a whole tree that come from the wrapper.
        notes: Warnings.
    """

    states: ModelStates
    model: dict[str, Any]
    optimizer: Any
    wrapper: Mapping[str, Any]
    beside: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def tree(self) -> dict[str, Any]:
        """The whole tree."""
        tree = {MODEL: self.model}
        if self.optimizer is not None:
            tree[OPTIMIZER] = self.optimizer
        return tree | self.states.rest() | self.beside

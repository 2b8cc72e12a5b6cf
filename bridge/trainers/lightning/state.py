"""From Lightning's dict to the whole state, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.text import listed
from bridge.core.tree import dotted, flatten, is_empty
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.lightning import AVERAGE, LOOPS, SCHEDULER, loops, optimizers
from bridge.trainers.lightning.files import OPTIMIZERS, WEIGHTS
from bridge.trainers.ties import tied_as

_SCHEDULERS = "lr_schedulers"
# The WeightAveraging callback moves the weights that are trained to this key, and puts their average in their place.
_TRAINED_WEIGHTS = "current_model_state"
_WHOLE_KEYS = (MODEL, OPTIMIZER, SCHEDULER, AVERAGE)
_CUSTOM = "custom_"  # goes before one of those, where the user's on_save_checkpoint has added it


class WholeState:
    """One checkpoint. All keys but those of the weights, the optimizers and the schedulers keep their names.

    Attributes:
        tree: Its whole state.
        notes: Warnings of how it was read.
    """

    def __init__(self, saved: Mapping[str, Any], param_names: Sequence[str], where: object) -> None:
        self._keys = _whole_keys(saved)
        taken = [key for key in self._keys.values() if key in saved and key not in self._keys]
        if taken:
            raise BridgeError(
                f"{where} has its own {listed(taken)}, and the whole state needs that key. Read it without whole."
            )

        self.tree = {self._keys.get(key, key): value for key, value in saved.items()}
        self._optimizers, self.notes = optimizers.read(saved.get(OPTIMIZERS, ()), self.tree[MODEL], param_names, where)
        if OPTIMIZER in self.tree:
            self.tree[OPTIMIZER] = _one_or_list([optimizer.named for optimizer in self._optimizers])
        if SCHEDULER in self.tree:
            self.tree[SCHEDULER] = _one_or_list(saved[_SCHEDULERS])
        if AVERAGE in self.tree:
            self.notes.append(f"{where} has the weights that are trained in {MODEL}, and their average in {AVERAGE}.")

    def as_saved(self, tree: Mapping[str, Any]) -> dict[str, Any]:
        """Lightning's dict for another state of this one's structure."""
        self._check_is_complete(tree)
        loops.check_follow_global_step(tree, self.tree)
        own_keys = {whole: own for own, whole in self._keys.items()}
        saved = {own_keys.get(key, key): value for key, value in tree.items()}
        saved[own_keys[MODEL]] = tied_as(self.tree[MODEL], tree[MODEL], _tie_fault)
        if OPTIMIZER in own_keys:
            states = zip(self._optimizers, _as_list(tree[OPTIMIZER]), strict=True)
            saved[OPTIMIZERS] = [optimizer.as_saved(state) for optimizer, state in states]
        if SCHEDULER in own_keys:
            saved[_SCHEDULERS] = _as_list(tree[SCHEDULER])
        return saved

    def _check_is_complete(self, tree: Mapping[str, Any]) -> None:
        """Lightning starts afresh, and says nothing, where it finds no moments, no scheduler or no counters."""
        needed = {key: self.tree[key] for key in (MODEL, OPTIMIZER, SCHEDULER, LOOPS) if key in self.tree}
        present = {path[:depth] for path in flatten(tree) for depth in range(len(path) + 1)}
        missing = [dotted(path) for path, leaf in flatten(needed).items() if not is_empty(leaf) and path not in present]
        if missing:
            raise BridgeError(
                f"Lightning would not resume rightly without {listed(missing)}. Do not leave that out, or Keep like's. "
                "For the weights alone, give a like that was saved with weights only."
            )


def _whole_keys(saved: Mapping[str, Any]) -> dict[str, str]:
    """The key in the whole state, for each of Lightning's that has another there."""
    keys = {WEIGHTS: MODEL}
    if _TRAINED_WEIGHTS in saved:
        keys = {_TRAINED_WEIGHTS: MODEL, WEIGHTS: AVERAGE}
    lists = {OPTIMIZERS: OPTIMIZER, _SCHEDULERS: SCHEDULER}
    keys |= {own: whole for own, whole in lists.items() if saved.get(own)}
    return keys | {key: _CUSTOM + key for key in _WHOLE_KEYS if key in saved}


def _one_or_list(states: Sequence[Any]) -> Any:
    return states[0] if len(states) == 1 else list(states)


def _as_list(states: Any) -> list[Any]:
    return states if isinstance(states, list) else [states]


def _tie_fault(names: list[str]) -> str:
    return f"{listed(names)} are one weight in like, and differ in the source. Give a Tie, or another like."

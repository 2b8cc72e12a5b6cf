"""Reads the structure of an Optax state from its paths alone, whether it is live, abstract or in a file."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.core.tree import Path, is_empty, slashed
from bridge.mapping.optimizers.algorithms import FIELDS
from bridge.mapping.sections import Side

ACCUMULATOR = "acc_grads"
COUNTS = ("count", "steps", "gradient_step")


class OptaxSlot(NamedTuple):
    path: Path
    node: Path  # of the state that has this field
    field: str
    name: str  # of the parameter


@dataclass
class OptaxState:
    slots: list[OptaxSlot] = field(default_factory=list)
    scalars: dict[Path, Path] = field(default_factory=dict)  # every other leaf: its path, by its path without `value`
    masked: set[Path] = field(default_factory=set)  # the states that have a slot with no parameter in it
    step: Path | None = None  # of a TrainState or an nnx.Optimizer

    def scope(self, node: Path) -> list[OptaxSlot]:
        """The slots in the innermost state around `node` that has any."""
        for depth in range(len(node), -1, -1):
            if found := [slot for slot in self.slots if slot.node[:depth] == node[:depth]]:
                return found
        return []

    @property
    def scheduled(self) -> bool:
        """Whether some count has no slots beside it, as a schedule's has none."""
        nodes = (
            {slot.node for slot in self.slots}
            | self.masked
            | {path[:-2] for path in self.scalars if path[-2] == "hyperparams"}
        )
        return any(path[-1] == "count" and path[:-1] not in nodes for path in self.scalars)

    def has_rate_inside(self, slot: OptaxSlot) -> bool:
        """Whether a trace follows the learning rate in its chain, as in `optax.rmsprop`, and so holds -lr × torch's."""
        position = str(slot.node[-1])
        if slot.field != "trace" or not position.isdecimal():
            return False
        before = {
            str(other.node[-1]) for other in self.slots if other.field == "nu" and other.node[:-1] == slot.node[:-1]
        }
        return before == {str(int(position) - 2)}


def read(side: Side) -> OptaxState:
    assert side.optax is not None
    state, start = OptaxState(), len(side.optax)
    for path, leaf in side.leaves.items():
        bare = side.bare(path)
        if bare == (*side.optax[:-1], "step"):
            state.step = path
        if path[:start] != side.optax:
            continue
        # A partition's label may be any word, so a field is best told by what follows it: a parameter's name.
        places = [at for at in range(start, len(bare) - 1) if bare[at] in FIELDS or bare[at] == ACCUMULATOR]
        options = [(at, name) for at in places for name in _names(path[at + 1 :], bare[at + 1 :])]
        named = [(at, name) for at, name in options if name in side.model]
        at, name = next(iter(named + [(at, name) for at, name in options if path[at - 1] != "inner_states"]), (0, ""))
        if is_empty(leaf):
            state.masked.add(path[:at])
        elif name:
            state.slots.append(OptaxSlot(path, path[:at], path[at], name))
        else:
            state.scalars[bare] = path
    return state


def _names(*paths: Path) -> list[str]:
    """What the rules may call a parameter, likeliest first: without its box and its collection."""
    full, bare = paths
    return [
        slashed(path)
        for path in (bare[bare[0] == "params" and len(bare) > 1 :], bare, full[full[0] == "params" :], full)
    ]

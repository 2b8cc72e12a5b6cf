"""Reads the structure of an Optax state from its paths alone, whether it is live, abstract or in a file."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bridge.core.tree import KeyPath, branch, children, is_empty, slashed
from bridge.optimizers.algorithms import FIELDS
from bridge.planning.sections import StateSections

ACCUMULATOR = "acc_grads"
PARTITION = "inner_states"  # the labels of a partition follow it
INJECTED = "hyperparams"
COUNTS = ("count", "steps", "gradient_step")


class OptaxSlot(NamedTuple):
    path: KeyPath
    node: KeyPath  # of the state that has this field
    field: str
    name: str  # of the parameter


@dataclass
class OptaxState:
    slots: list[OptaxSlot] = field(default_factory=list)
    scalars: dict[KeyPath, KeyPath] = field(
        default_factory=dict
    )  # every other leaf: its path, by its path without `value`
    masked: set[KeyPath] = field(default_factory=set)  # the states that have a slot with no parameter in it
    masks: set[KeyPath] = field(default_factory=set)  # the masked transformations that have no state
    step: KeyPath | None = None  # of a TrainState or an nnx.Optimizer

    def scope(self, node: KeyPath) -> list[OptaxSlot]:
        """The slots in the innermost state around `node` that has any, within its branch of a partition."""
        for depth in range(len(node), -1, -1):
            if found := [slot for slot in self.slots if slot.node[:depth] == node[:depth]]:
                return found
            if node[:depth][-2:-1] == (PARTITION,):
                break
        return []

    def inside(self, node: KeyPath) -> list[OptaxSlot]:
        return [slot for slot in self.slots if slot.node[: len(node)] == node]

    def is_in_branch(self, path: KeyPath) -> bool:
        return PARTITION in path

    def has_mask(self, node: KeyPath) -> bool:
        """Whether a masked transformation with no state, such as a masked weight decay, shows inside `node`."""
        return any(mask[: len(node)] == node and len(mask) > len(node) for mask in self.masks)

    @property
    def injected(self) -> list[KeyPath]:
        """The hyperparameters of `optax.inject_hyperparams`."""
        return [path for path in self.scalars if path[-2:-1] == (INJECTED,)]

    def is_scheduled(self, hyperparameter: KeyPath) -> bool:
        return (*hyperparameter[:-2], "hyperparams_states", hyperparameter[-1], "count") in self.scalars

    @property
    def schedules(self) -> list[KeyPath]:
        """The counts that have no slots beside them, as a schedule's has none."""
        nodes = {slot.node for slot in self.slots} | self.masked | {path[:-2] for path in self.injected}
        return [path for path in self.scalars if path[-1] == "count" and path[:-1] not in nodes]

    @property
    def scheduled(self) -> bool:
        return bool(self.schedules)


def with_stateless_optimizer(side: StateSections) -> StateSections:
    """NNX leaves out empty states, so all that shows of an `nnx.Optimizer` for plain SGD is its step."""
    if side.optax is not None or side.torch_optimizers:
        return side
    for path in side.leaves:
        holder, last = side.bare(path)[:-1], side.bare(path)[-1:]
        if last != ("step",) or not holder or path in side.model.values():
            continue
        is_optimizer = path in side.boxed or holder[-1] in ("optim", "optimizer")
        if is_optimizer and len(children(branch(side.tree, holder)) or ()) == 1:
            return replace(side, optax=(*holder, "opt_state"))
    return side


def read(side: StateSections) -> OptaxState:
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
        at, name = next(iter(named + [(at, name) for at, name in options if path[at - 1] != PARTITION]), (0, ""))
        if is_empty(leaf):
            state.masked.add(path[:at])
            if path[-1] == "inner_state":
                state.masks.add(path[:-1])
        elif name:
            state.slots.append(OptaxSlot(path, path[:at], path[at], name))
        else:
            state.scalars[bare] = path
    return state


def _names(*paths: KeyPath) -> list[str]:
    """What the rules may call a parameter, likeliest first: without its box and its collection."""
    full, bare = paths
    return [
        slashed(path)
        for path in (bare[bare[0] == "params" and len(bare) > 1 :], bare, full[full[0] == "params" :], full)
    ]

"""Plans optimizer state that keeps torch's shape, while rules rename and rearrange its parameters."""

from collections.abc import Mapping, Sequence

from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath
from bridge.optimizers.algorithms import scaling_of
from bridge.optimizers.torch_form import TorchState
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer import pairing
from bridge.planning.optimizer.mover import SlotMover
from bridge.planning.sections import is_under
from bridge.rules.bound_rules import lacking_slot


def plan(context: PlanContext, state: TorchState, template: TorchState | None) -> None:
    """Move every slot of `state`, whatever its optimizer, into `template` or else to where the rules name it."""
    if template and template.unnamed and template.grouped and not state.fresh:
        raise template.unnamed
    wanted = template.shapes(context.target.model) if template and context.target else {}
    mover = SlotMover.from_torch_state(context, state, wanted)
    planner = _SlotPlanner(context, state, template, mover)
    slots = [slot for parameter in state.parameters.values() for slot in parameter.slots]
    for slot in dict.fromkeys(slots):
        planner.plan(slot)
    if template and template.grouped:
        renamed = {name.replace("/", "."): owners for name, owners in mover.owners.items()}
        pairing.pair_groups(context, state, template, renamed)


class _SlotPlanner:
    """Plans one slot or scalar at a time, for all the parameters that have it."""

    def __init__(self, context: PlanContext, state: TorchState, template: TorchState | None, mover: SlotMover) -> None:
        self._context = context
        self._state = state
        self._template = template
        self._mover = mover

    def plan(self, slot: str) -> None:
        """Plan what the parameters keep under this key."""
        state = self._state
        paths = {name: parameter.slots[slot] for name, parameter in state.parameters.items() if slot in parameter.slots}
        self._context.builder.mark_used(paths.values())
        tensors = {}
        for name, path in paths.items():
            if state.is_tensor(slot, path) and state.leaves[path].shape:
                tensors[name] = state.leaves[path]
        moved = self._move(slot, tensors, example=next(iter(paths)))
        for name, owners in self._mover.owners.items():
            holders = [owner for owner in owners if owner in paths]
            if not holders:
                continue
            has_failed = holders[0] in tensors and name not in moved
            place = None if has_failed else self._place(name, holders[0], slot)
            if place is None:
                continue
            if name in moved:
                self._put(place, name, moved[name], paths)
            elif fault := self._disagreement(owners, paths):
                self._context.builder.problems.add(f"{name} ({slot})", fault)
            else:
                self._copy(place, name, holders, paths)

    def _move(self, slot: str, tensors: Mapping[str, LazyTensor], example: str) -> dict[str, MappedTensor]:
        """Apply the rules. The parameter `example` tells the algorithm, and so how the slot follows a scale."""
        state = self._state
        first_group = state.groups[0].values if state.groups else None
        settings = state.settings(example) or first_group
        scaling = scaling_of(settings, state.parameters[example].slots, slot)
        return self._mover.move(slot, tensors, scaling)

    def _place(self, name: str, owner: str, slot: str) -> KeyPath | None:
        """Where a slot of the destination's parameter `name` goes. If it has no place, that is a problem."""
        context = self._context
        if self._template is None:
            home = self._state.parameters[owner].home
            root = next(root for root in context.source.torch_optimizers if is_under(home, root))
            steps = name.split("/") if context.from_torch else [name]
            return context.relocated((*root, "state", *steps, slot))
        parameters = self._template.parameters
        wanted = parameters.get(name) or parameters.get(name.replace("/", "."))
        if wanted is None:
            context.builder.problems.add(f"{owner} ({slot})", f"like's optimizer has no parameter {name}. Skip it.")
            return None
        return wanted.path(slot)

    def _disagreement(self, owners: Sequence[str], paths: Mapping[str, KeyPath]) -> str | None:
        """The fault, unless parameters that become one all have this scalar, and the same."""
        for owner in owners:
            if owner not in paths:
                return lacking_slot(owner)
        first, *others = owners
        values = {owner: repr(number(self._state.leaves[paths[owner]])) for owner in owners}
        for other in others:
            if values[other] != values[first]:
                return (
                    f"{first} has {values[first]} and {other} has {values[other]}, but they become one tensor. Make "
                    "those equal, or give each a Rule that keeps them apart."
                )
        return None

    def _copy(self, place: KeyPath, name: str, holders: list[str], paths: Mapping[str, KeyPath]) -> None:
        source = paths[holders[0]]
        value = self._state.leaves[source]
        if isinstance(value, LazyTensor):
            self._put(place, name, MappedTensor(value, holders, value.dtype), paths)
        else:
            self._context.put_value(place, value, source)

    def _put(self, place: KeyPath, name: str, mapped: MappedTensor, paths: Mapping[str, KeyPath]) -> None:
        self._context.add_slot(place, name, mapped)
        self._context.put(place, mapped, [paths[owner] for owner in mapped.sources])

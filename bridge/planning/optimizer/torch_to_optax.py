"""Fills an Optax template from torch's optimizer state."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError, nearest
from bridge.core.remedies import option
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor, NumpyTensor, filled
from bridge.core.tree import KeyPath, branch, children
from bridge.optimizers import hyperparameters, membership, optax_form, schedulers
from bridge.optimizers.algorithm import Algorithm
from bridge.optimizers.algorithms import CONSTANTS, SCALARS, SHARED_SCALARS
from bridge.optimizers.optax_form import ACCUMULATOR, COUNTS, MINI_STEP, OptaxSlot
from bridge.optimizers.slots import PLACEHOLDER_SHAPE, FactoredSlot, Slot
from bridge.optimizers.torch_form import TorchState, shared
from bridge.optimizers.units import Units
from bridge.planning.builder import has_value
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer import chained_ema
from bridge.planning.optimizer.converter import SlotConverter
from bridge.planning.optimizer.injected_to_optax import FromGroups
from bridge.planning.optimizer.mover import SlotMover
from bridge.planning.optimizer.notes import add_note
from bridge.planning.rows import Status
from bridge.planning.sections import StateSections

_COUNTERS = (schedulers.EPOCH, "global_step", "step")  # what may count steps beside an optimizer, best first
_BETWEEN_ACCUMULATIONS = "torch's state is between accumulations"
_NO_STEP = (
    "this optimizer keeps no step. A scheduler's last_epoch gives the count, if it is not excluded. Otherwise put a "
    '"step" beside the optimizer in the source'
)


def with_stateless_optimizer(side: StateSections) -> StateSections:
    """`side` with any `nnx.Optimizer` for plain SGD found. NNX leaves out empty states, so only its step shows."""
    if side.optax is not None or side.torch_optimizers:
        return side
    for path in side.leaves:
        bare = side.bare(path)
        holder = bare[:-1]
        if not holder or bare[-1] != "step" or path in side.model.values():
            continue
        is_optimizer = path in side.boxed or holder[-1] in ("optim", "optimizer")
        if is_optimizer and len(children(branch(side.tree, holder)) or ()) == 1:
            return replace(side, optax=(*holder, "opt_state"))
    return side


class ToOptax(SlotConverter):
    """Plans each slot, count and injected hyperparameter of the Optax state in `like`, from the source's `state`."""

    def __init__(self, context: PlanContext, state: TorchState) -> None:
        assert context.target
        self._target = target = context.target
        self._state = state
        self._is_fresh = state.fresh  # before the mover takes out what is skipped
        self._algorithms: dict[str, Algorithm] = {}
        template = optax_form.read(target)
        wanted = {}
        for slot in template.slots:
            if slot.name not in target.model:
                leaf = target.leaves[slot.path]
                wanted[slot.name] = leaf.shape if isinstance(leaf, LazyTensor) else ()
        super().__init__(context, SlotMover.from_torch_state(context, state, wanted), target, template)
        self._injected = FromGroups(context, state, template)

    def plan(self) -> None:
        """Fill the Optax state, and account for all of torch's."""
        if not self._identify_algorithms():
            self._give_up()
            return
        self._fill_slots()
        self._fill_scalars()
        chained_ema.settle_in_like(self._context, self._optax.averages)
        self._injected.note_the_rest()
        self._note_offsets(self._state)
        for path in self._state.tensor_settings():
            if not self._context.consume_if_skipped(path):
                self._context.drop(path, Status.STORED)
        for note in hyperparameters.unknown_notes(self._state):
            add_note(self._context, note)
        if self._state.unlisted:
            unknown = membership.unknown([group.values for group in self._state.groups])
            add_note(self._context, f"{unknown} like's transformation must treat each as its group did.")
        self._account_for_unused_slots()

    def _identify_algorithms(self) -> bool:
        """Find each parameter's entry in the table. Returns whether all have one."""
        for name in self._state.parameters:
            try:
                self._algorithms[name] = self._state.algorithm(name)
            except BridgeError as error:
                remedy = f"Convert it without {option('like')}, to keep torch's shape."
                self._builder.problems.add("the optimizer", f"{error} {remedy}")
        return len(self._algorithms) == len(self._state.parameters)

    def _give_up(self) -> None:
        """Settle both optimizers, so that their entries are not reported one by one."""
        source = self._context.source
        self._builder.mark_used(filter(source.in_optimizer, source.leaves))
        self._builder.close(filter(self._target.in_optimizer, self._target.leaves))
        if self._optax.step:
            self._builder.close([self._optax.step])

    def _account_for_unused_slots(self) -> None:
        builder = self._builder
        placed = {owner for owners in self._mover.owners.values() for owner in owners}
        for name, parameter in self._state.parameters.items():
            for key, path in parameter.slots.items():
                if builder.is_used(path):
                    continue
                is_undone_scalar = key in SCALARS and self._context.request.undoing
                if key == "step" or builder.is_remembered(path) or is_undone_scalar:
                    self._context.drop(path, Status.STORED, "the counts come from it")
                    continue
                builder.mark_used([path])
                if name in placed or not builder.problems:  # a parameter with no rule has been reported
                    fault = "like has no slot for it. Build the template with to_optax, or Skip it."
                    builder.problems.add(self._context.source.name(path), fault)

    # Slots.

    def _source_tensors(self, algorithm: Algorithm, slot: Slot) -> dict[str, LazyTensor]:
        tensors = {}
        for name, parameter in self._state.parameters.items():
            if slot.key in parameter.slots and self._algorithms[name] is algorithm:
                tensors[name] = self._state.leaves[parameter.slots[slot.key]]
        return tensors

    def _learning_rate(self, name: str) -> float:
        rate = self._setting(self._mover.owners[name], "lr")
        if rate is None:
            raise BridgeError("it has the learning rate inside it, and the source has no lr. Include its param_groups.")
        return rate

    def _convert(self, slot: Slot, tensor: LazyTensor, rate: float | None) -> LazyTensor:
        return slot.to_optax(tensor, rate)

    def _fill_slots(self) -> None:
        for place in self._optax.slots:
            label = self._target.name(place.path)
            if self._context.skip_or_keep_for(self._target, [label, place.name]):
                continue
            with self._builder.problems.about(label):
                self._fill_slot(place)
            self._builder.close([place.path])

    def _fill_slot(self, place: OptaxSlot) -> None:
        if place.field == ACCUMULATOR:
            self._fill_with(place, 0, _BETWEEN_ACCUMULATIONS)
            return
        owners = self._mover.owners.get(place.name)
        if not owners:
            self._refuse_unowned(place)
            return
        algorithm = self._algorithms[owners[0]]
        slot = algorithm.slot_in(place.field)
        if slot is None:
            raise BridgeError(f"{algorithm.name} has no such slot. Build the template with to_optax, or Keep it.")
        held = self._state.parameters[owners[0]].slots
        if self._is_fresh:
            start = 0
            if slot.starts_at_rate:
                units = Units.of(self._mover.rule_of(owners[0]))
                start = self._setting(owners, "lr") * units.factor(slot.scaling)
            self._fill_with(place, start, "the optimizer has taken no step")
        elif held and not slot.is_kept_for(algorithm.kind_with(held)):
            if self._target.leaves[place.path].shape != PLACEHOLDER_SHAPE:
                raise BridgeError("torch factors every matrix. Build the template with min_dim_size_to_factor=0.")
            self._fill_with(place, 0, "a placeholder in Optax")
        elif held and isinstance(slot, FactoredSlot):
            self._put_factored(place, algorithm, owners[0])
        else:
            self._put_moved(place, algorithm, slot, owners)

    def _fill_with(self, place: OptaxSlot, value: float, note: str) -> None:
        wanted = self._target.leaves[place.path]
        self._builder.derive(place.path, filled(wanted.shape, wanted.dtype, value), note)

    def _refuse_unowned(self, place: OptaxSlot) -> None:
        is_reported = self._builder.problems and self._target.model.get(place.name) not in self._builder.values
        if not is_reported:
            near = nearest(place.name, self._mover.owners)
            raise BridgeError(
                f"the torch optimizer has no parameter for it. Mask it in the template, or Keep it.{near}"
            )

    def _put_moved(self, place: OptaxSlot, algorithm: Algorithm, slot: Slot, owners: Sequence[str]) -> None:
        mapped = self._moved(algorithm, slot, slot.key).get(place.name)
        sources = self._paths(owners, slot.key)
        if not sources:
            raise BridgeError(
                f"{owners[0]} has no {slot.key}. If it is frozen or unused, mask it in the template, "
                "as to_optax does, or Keep it."
            )
        self._builder.mark_used(sources)
        if mapped is not None:  # otherwise the reason is among the problems
            self._put(place, algorithm, slot, mapped)

    def _put_factored(self, place: OptaxSlot, algorithm: Algorithm, owner: str) -> None:
        held = self._state.parameters[owner].slots
        factors = [slot for slot in algorithm.slots if isinstance(slot, FactoredSlot)]
        self._builder.mark_used(held[slot.key] for slot in factors)
        rule = self._mover.rule_of(owner)
        shape = rule.target_shapes[place.name] if rule else ()
        slot = next(slot for slot in factors if slot.field_for(rule, shape) == place.field)
        tensor = self._state.leaves[held[slot.key]]
        self._put(place, algorithm, slot, MappedTensor(tensor, [owner], tensor.dtype))

    def _put(self, place: OptaxSlot, algorithm: Algorithm, slot: Slot, mapped: MappedTensor) -> None:
        mapped = self._converted(place.name, algorithm, slot, mapped, place)
        self._context.put(place.path, mapped, self._paths(mapped.sources, slot.key))

    def _paths(self, owners: Iterable[str], key: str) -> list[KeyPath]:
        """Where the source has that slot or scalar, for those of these parameters that have it."""
        held = [self._state.parameters[owner].slots for owner in owners]
        return [slots[key] for slots in held if key in slots]

    def _setting(self, owners: Iterable[str], key: str) -> Any:
        values = {owner: self._state.settings(owner).get(key) for owner in owners}
        return shared(values, key)

    # Counts and other scalars.

    def _fill_scalars(self) -> None:
        scalars = dict(self._optax.scalars)
        if self._optax.step:
            scalars[("step",)] = self._optax.step
        for bare, path in scalars.items():
            label = self._target.name(path)
            if self._context.request.undoing and has_value(self._target.leaves[path]):
                self._builder.keep(path)
            elif not self._context.skip_or_keep_for(self._target, [label]):
                with self._builder.problems.about(label):
                    self._fill_scalar(bare, path)
                self._builder.close([path])

    def _fill_scalar(self, bare: KeyPath, path: KeyPath) -> None:
        node, field = bare[:-1], bare[-1]
        has_slots = any(slot.node == node and slot.field != ACCUMULATOR for slot in self._optax.slots)
        owners = self._served_by(node)
        if field == "count" and has_slots and owners:
            self._fill_own_count(path, owners)
        elif field in SHARED_SCALARS and has_slots and owners:
            self._fill_shared_scalar(path, field, owners)
        elif field == "count" and node in self._optax.masked and not has_slots:
            self._builder.derive(path, self._recorded_steps() or 0, "no parameter uses it")
        elif field in (*COUNTS, "step"):
            self._fill_lone_count(bare, path)
        elif field == MINI_STEP:
            self._builder.derive(path, 0, _BETWEEN_ACCUMULATIONS)
        elif field in CONSTANTS and self._setting(owners, CONSTANTS[field]):
            values = np.asarray(self._setting(owners, CONSTANTS[field]), self._target.leaves[path].dtype)
            self._builder.derive(path, NumpyTensor(values), "from param_groups")
        elif optax_form.is_injected(bare) and owners:
            self._injected.fill(bare, owners)
        else:
            raise BridgeError("torch's optimizer has nothing for it. Build the template with to_optax, or Keep it.")

    def _served_by(self, node: KeyPath) -> list[str]:
        """The torch parameters that a transformation serves. One with no slots serves the parameters that have none."""
        owners: list[str] = []
        for slot in self._optax.scope(node):
            owners += self._mover.owners.get(slot.name, ())
        if owners:
            return list(dict.fromkeys(owners))
        stateless = [name for name, parameter in self._state.parameters.items() if not parameter.slots]
        return stateless or list(self._state.parameters)

    def _shared_scalar(self, owners: Iterable[str], key: str) -> Any:
        """The one value that those of these parameters have which have any."""
        values = {owner: self._state.scalar(owner, key) for owner in owners}
        known = {owner: value for owner, value in values.items() if value is not None}
        return shared(known, key)

    def _fill_own_count(self, path: KeyPath, owners: Sequence[str]) -> None:
        """A count that stands beside these parameters' slots."""
        step = self._shared_scalar(owners, "step")
        algorithm = self._algorithms[owners[0]]
        if step is None and not algorithm.reads_count and self._recorded_steps() is None:
            self._builder.derive(path, 0, f"{algorithm.name} keeps no step, and its update does not depend on one")
            return
        if algorithm.fixed_count is not None:
            count = algorithm.fixed_count
        elif step is not None:
            count = int(step)
        else:
            count = 0 if self._is_fresh else self._steps()
        self._builder.remember(self._paths(owners, "step"))
        self._builder.derive(path, count, "from torch's step")

    def _fill_shared_scalar(self, path: KeyPath, key: str, owners: Sequence[str]) -> None:
        value = self._shared_scalar(owners, key)
        if value is None:
            if not self._is_fresh:
                algorithm = self._algorithms[owners[0]]
                raise BridgeError(f"{algorithm.name} has no such slot. Build the template with to_optax.")
            value = SHARED_SCALARS[key]
        self._builder.remember(self._paths(owners, key))
        self._builder.derive(path, value, f"from torch's {key}")

    def _fill_lone_count(self, bare: KeyPath, path: KeyPath) -> None:
        """A count that stands beside no slots. Only a schedule's, or one of ours, changes the update."""
        label = self._target.name(path)
        is_schedule = bare in self._optax.schedules
        is_known = self._recorded_steps() is not None
        if is_known or self._is_fresh or is_schedule or bare[-1] == "steps":
            if is_schedule and not is_known and not self._would_have_state():
                add_note(self._context, f"{label} starts its schedule at 0, since {_NO_STEP}.")
            self._builder.derive(path, self._steps(), "from torch's step")
            return
        start = number(self._target.leaves[path]) or 0
        if bare[-1] != "count":  # nothing reads the count of inject_hyperparams, but a trainer reads its step
            add_note(self._context, f"{label} is left at {start}, since {_NO_STEP}.")
        self._builder.derive(path, start, "torch's optimizer keeps no step", Status.KEPT)

    def _would_have_state(self) -> bool:
        """Whether a step would have left a sign in torch's state."""
        return any(
            algorithm.counts_steps or algorithm.required(self._state.settings(name))
            for name, algorithm in self._algorithms.items()
        )

    def _steps(self) -> int:
        """How many steps the optimizer has taken. It is an error if the source does not show that."""
        steps = self._recorded_steps()
        if steps is None:
            if not self._is_fresh:
                raise BridgeError(f"{_NO_STEP}, or Keep this count.")
            steps = 0
        self._context.record_count(steps)
        return steps

    def _recorded_steps(self) -> int | None:
        steps = self._state.steps() or self._steps_beside_optimizer()
        return int(max(steps)) if steps else None

    def _steps_beside_optimizer(self) -> list[float]:
        if self._context.request.steps is not None:
            return [self._context.request.steps]
        steps = next(filter(None, map(self._counted_as, _COUNTERS)), [])
        if self._counted_as(schedulers.EPOCH):
            self._note_higher_counters(max(steps))
        return steps

    def _note_higher_counters(self, count: float) -> None:
        """A scheduler's `count` is below the trainer's counters if it steps once an epoch."""
        for counter in _COUNTERS:
            counted = max(self._counted_as(counter), default=0)
            if counted > count:
                add_note(
                    self._context,
                    f"The optimizer keeps no step, so its count is the scheduler's {count:.0f}, and not the "
                    f"{counter} of {counted:.0f}. If the scheduler counts epochs, exclude it.",
                )

    def _counted_as(self, counter: str) -> list[float]:
        """The numbers of this name outside the optimizer."""
        source = self._context.source
        paths = [path for path in source.leaves if path[-1:] == (counter,) and not source.in_optimizer(path)]
        return [step for path in paths if (step := number(source.leaves[path])) is not None]

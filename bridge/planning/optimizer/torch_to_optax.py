"""Fills an Optax template from torch's optimizer state."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bridge.core.elementwise import Computed, widened
from bridge.core.errors import BridgeError, nearest
from bridge.core.remedies import option
from bridge.core.tensor import NumpyTensor, filled
from bridge.core.tree import KeyPath
from bridge.core.views import UnitAxes
from bridge.optimizers import factored
from bridge.optimizers.algorithms import SCALARS, Algorithm
from bridge.planning.builder import has_value, number
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer import hyperparameters, optax_form, traces
from bridge.planning.optimizer.injected_to_optax import FromGroups
from bridge.planning.optimizer.notes import add_note
from bridge.planning.optimizer.optax_form import ACCUMULATOR, COUNTS, INJECTED, OptaxSlot
from bridge.planning.optimizer.torch_form import TorchState, shared
from bridge.planning.optimizer.torch_to_torch import mover_from
from bridge.planning.rows import Status

COUNTERS = ("last_epoch", "global_step", "step")
_NO_STEP = (
    "this optimizer keeps no step. A scheduler's last_epoch gives the count, if it is not excluded. Otherwise put a "
    '"step" beside the optimizer'
)


class ToOptax:
    """Plans each slot, count and injected hyperparameter of the Optax state in `like`."""

    def __init__(self, context: PlanContext, state: TorchState) -> None:
        assert context.target
        self.context, self.state, self.builder, self.target = context, state, context.builder, context.target
        self.template = optax_form.read(self.target)
        self.fresh = state.fresh
        shapes = {slot.name: getattr(self.target.leaves[slot.path], "shape", ()) for slot in self.template.slots}
        self.mover = mover_from(
            context, state, {name: s for name, s in shapes.items() if name not in self.target.model}
        )
        self._moved: dict[tuple[str, str], dict[str, MappedTensor]] = {}
        self._algorithms: dict[str, Algorithm] = {}
        self._traces = traces.Traces(context, self.target, self.template)
        self._injected = FromGroups(context, state, self.template)

    def plan(self) -> None:
        problems, name_of = self.builder.problems, self.target.name
        for name in self.state.parameters:
            try:
                self._algorithms[name] = self.state.algorithm(name)
            except BridgeError as error:
                problems.add("the optimizer", f"{error} Convert it without {option('like')}, to keep torch's shape.")
        if len(self._algorithms) < len(self.state.parameters):
            self.builder.mark_used(filter(self.context.source.in_optimizer, self.context.source.leaves))
            self.builder.close([*filter(self.target.in_optimizer, self.target.leaves), self.template.step or ()])
            return
        scalars = self.template.scalars | ({("step",): self.template.step} if self.template.step else {})
        for slot in self.template.slots:
            if not self.context.skip_or_keep_for(self.target, [name_of(slot.path), slot.name]):
                with problems.about(name_of(slot.path)):
                    self._slot(slot)
                self.builder.close([slot.path])
        for bare, path in scalars.items():
            if self.context.request.undoing and has_value(self.target.leaves[path]):
                self.builder.keep(path)
            elif not self.context.skip_or_keep_for(self.target, [name_of(path)]):
                with problems.about(name_of(path)):
                    self._scalar(bare, path)
                self.builder.close([path])
        self._injected.note_the_rest()
        for path in self.state.tensor_settings():
            if not self.context.consume_if_skipped(path):
                self.context.drop(path, Status.STORED)
        for note in hyperparameters.unknown_notes(self.state):
            add_note(self.context, note)
        placed = {owner for owners in self.mover.owners.values() for owner in owners}
        for name, parameter in self.state.parameters.items():
            for slot_name, path in parameter.slots.items():
                if not self.builder.is_used(path):
                    label = self.context.source.name(path)
                    if (
                        slot_name == "step"
                        or self.builder.is_remembered(path)
                        or (slot_name in SCALARS and self.context.request.undoing)
                    ):
                        self.context.drop(path, Status.STORED, "the counts come from it")
                    else:
                        self.builder.mark_used([path])
                        if name in placed or not problems:  # a parameter with no rule has been reported
                            problems.add(
                                label, "like has no slot for it. Build the template with to_optax, or Skip it."
                            )

    def _slot(self, slot: OptaxSlot) -> None:
        wanted = self.target.leaves[slot.path]
        if slot.field == ACCUMULATOR:
            return self._derive(slot.path, filled(wanted.shape, wanted.dtype), "torch's state is between accumulations")
        if not (owners := self.mover.owners.get(slot.name)):
            if self.builder.problems and self.target.model.get(slot.name) not in self.builder.values:
                return None  # its parameter has been reported
            near = nearest(slot.name, self.mover.owners)
            raise BridgeError(
                f"the torch optimizer has no parameter for it. Mask it in the template, or Keep it.{near}"
            )
        algorithm, slots = self._algorithms[owners[0]], self.state.parameters[owners[0]].slots
        name = next((name for name, known in algorithm.slots.items() if known.field == slot.field), None)
        if name is None:
            raise BridgeError(f"{algorithm.name} has no such slot. Build the template with to_optax, or Keep it.")
        if self.fresh:
            start = self._setting(owners, "lr") if name == "step_size" else 0
            return self._derive(slot.path, filled(wanted.shape, wanted.dtype, start), "the optimizer has taken no step")
        if algorithm.name == "Adafactor" and slots and (name in factored.SLOTS) != ("variance" not in slots):
            if wanted.shape != (1,):
                raise BridgeError("torch factors every matrix. Build the template with min_dim_size_to_factor=0.")
            return self._derive(slot.path, filled((1,), wanted.dtype), "a placeholder in Optax")
        moved: MappedTensor | None
        if name in factored.SLOTS and slots:
            name, moved = self._factor(slot, owners[0])
        else:
            moved = self._tensor(name, algorithm, slot)
        if moved is None:
            return None
        if self._traces.has_rate_inside(slot):
            rate, tensor = self._setting(owners, "lr"), widened(moved.tensor)
            status = Status.APPROXIMATE if self.template.scheduled else Status.SCALED
            moved = moved._replace(
                tensor=Computed([tensor], tensor.dtype, lambda x: x * -rate), status=status, note=traces.NOTE
            )
        if algorithm.approximate:
            moved = moved._replace(status=Status.APPROXIMATE, note=algorithm.approximate)
        held = [self.state.parameters[owner].slots for owner in moved.sources]
        return self.context.put(slot.path, moved, [slots[name] for slots in held])

    def _tensor(self, name: str, algorithm: Algorithm, slot: OptaxSlot) -> MappedTensor | None:
        if (key := (algorithm.name, name)) not in self._moved:
            tensors = {
                owner: self.state.leaves[parameter.slots[name]]
                for owner, parameter in self.state.parameters.items()
                if name in parameter.slots and self._algorithms[owner] is algorithm
            }
            self._moved[key] = self.mover.moved(name, tensors, algorithm.slots[name].scaling)
        held = [self.state.parameters[owner].slots.get(name) for owner in self.mover.owners[slot.name]]
        if not any(held):
            raise BridgeError(
                f"{self.mover.owners[slot.name][0]} has no {name}. If it is frozen or unused, mask it in the template, "
                "as to_optax does, or Keep it."
            )
        self.builder.mark_used(filter(None, held))
        return self._moved[key].get(slot.name)  # if it is not there, the reason is among the problems

    def _factor(self, slot: OptaxSlot, owner: str) -> tuple[str, MappedTensor]:
        """Which of torch's two statistics this slot holds, and its value."""
        slots, move = self.state.parameters[owner].slots, self.mover.move_of(owner)
        self.builder.mark_used(slots[name] for name in factored.SLOTS)
        shape = move.target_shapes[slot.name] if move else ()
        name = next(name for name in factored.SLOTS if factored.field_of(name, move, shape) == slot.field)
        tensor = self.state.leaves[slots[name]]
        return name, MappedTensor(UnitAxes(tensor, (tensor.box.size,)), [owner], tensor.dtype)

    def _derive(self, path: KeyPath, value: Any, note: str) -> None:
        self.builder.derive(path, value, note)

    def _owners(self, slots: Iterable[OptaxSlot]) -> list[str]:
        """The parameters behind these slots. A transformation with none serves the parameters that have none."""
        found = dict.fromkeys(owner for slot in slots for owner in self.mover.owners.get(slot.name, ()))
        stateless = [name for name, parameter in self.state.parameters.items() if not parameter.slots]
        return list(found or stateless or self.state.parameters)

    def _setting(self, owners: Iterable[str], key: str) -> Any:
        values = {owner: (self.state.settings(owner) or {}).get(key) for owner in owners}
        return shared(values, key)

    def steps(self) -> int:
        """How many steps the optimizer has taken."""
        if (steps := self._known_steps()) is None:
            raise BridgeError(f"{_NO_STEP} in the source, or Keep this count.")
        self.context.record_count(steps)
        return steps

    def _known_steps(self) -> int | None:
        steps = self._recorded_steps()
        return 0 if steps is None and self.fresh else steps

    def _recorded_steps(self) -> int | None:
        steps = [step for name in self.state.parameters if (step := self.state.scalar(name)) is not None]
        source = self.context.source
        for counter in () if steps else COUNTERS:  # SGD counts nothing
            outside = [path for path in source.leaves if path[-1:] == (counter,) and not source.in_optimizer(path)]
            if steps := [step for path in outside if (step := number(source.leaves[path])) is not None]:
                break
        return int(max(steps)) if steps else None

    def _count(self, bare: KeyPath, path: KeyPath) -> None:
        """A count that stands beside no slots. Only a schedule's, or one of ours, changes the update."""
        is_schedule = bare in self.template.schedules
        is_known = self._recorded_steps() is not None
        if is_known or self.fresh or is_schedule or bare[-1] == "steps":
            if is_schedule and not is_known and not self._would_have_state():
                add_note(
                    self.context, f"{self.target.name(path)} starts its schedule at 0, since {_NO_STEP} in the source."
                )
            return self._derive(path, self.steps(), "from torch's step")
        wanted = self.target.leaves[path]
        start = number(wanted) or 0
        if bare[-1] != "count":  # nothing reads the count of inject_hyperparams, but a trainer reads its step
            add_note(self.context, f"{self.target.name(path)} is left at {start}, since {_NO_STEP} in the source.")
        return self.builder.derive(path, start, "torch's optimizer keeps no step", Status.KEPT)

    def _would_have_state(self) -> bool:
        """Whether a step would have left a sign in torch's state."""
        return any(
            algorithm.required(self.state.settings(name) or {}) or algorithm.has_step
            for name, algorithm in self._algorithms.items()
        )

    def _scalar(self, bare: KeyPath, path: KeyPath) -> None:
        field, node = bare[-1], bare[:-1]
        beside = [slot for slot in self.template.slots if slot.node == node and slot.field != ACCUMULATOR]
        owners, wanted = self._owners(self.template.scope(node)), self.target.leaves[path]
        if field in ("count", "mu_product") and beside and owners:
            algorithm, slot = self._algorithms[owners[0]], "step" if field == "count" else field
            values = {owner: value for owner in owners if (value := self.state.scalar(owner, slot)) is not None}
            value = shared(values, slot) if values else int(field == "mu_product") if self.fresh else None
            if field == "count":
                value = algorithm.count or (self.steps() if value is None else int(value))
            elif value is None:
                raise BridgeError(f"{algorithm.name} has no such slot. Build the template with to_optax.")
            self.builder.remember(self.state.parameters[owner].slots.get(slot, ()) for owner in owners)
            return self._derive(path, value, f"from torch's {slot}")
        if field == "count" and node in self.template.masked and not beside:
            return self._derive(path, self._known_steps() or 0, "no parameter uses it")
        if field in (*COUNTS, "step"):
            return self._count(bare, path)
        if field == "mini_step":
            return self._derive(path, 0, "torch's state is between accumulations")
        if field == "ns_coeffs" and (coefficients := self._setting(owners, "ns_coefficients")):
            return self._derive(path, NumpyTensor(np.asarray(coefficients, wanted.dtype)), "from param_groups")
        if node[-1:] == (INJECTED,) and owners:
            return self._injected.fill(bare, owners)
        raise BridgeError("torch's optimizer has nothing for it. Build the template with to_optax, or Keep it.")

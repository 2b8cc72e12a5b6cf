"""Fills torch's optimizer state from Optax's. The groups come from `like`, and the steps from the counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.elementwise import Computed, widened
from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding, option
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.text import listed
from bridge.core.tree import dotted
from bridge.core.views import UnitAxes
from bridge.optimizers import factored
from bridge.optimizers.algorithms import Algorithm
from bridge.planning.builder import number
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer import optax_form, required, schedules, traces
from bridge.planning.optimizer.injected_to_torch import IntoGroups
from bridge.planning.optimizer.optax_form import ACCUMULATOR, COUNTS, OptaxSlot
from bridge.planning.optimizer.slots import SlotMover
from bridge.planning.optimizer.torch_form import TorchState
from bridge.planning.optimizer.torch_to_torch import parameter_shapes
from bridge.planning.rows import Status

_SCALAR = MappedTensor(NumpyTensor(np.zeros((), np.float32)), [], np.dtype(np.float32))


class FromOptax:
    """Plans each slot, step and setting of the torch optimizer in `like`."""

    def __init__(self, context: PlanContext, template: TorchState) -> None:
        assert context.target
        self.context, self.template, self.builder, self.source = context, template, context.builder, context.source
        self.state = optax_form.read(self.source)
        self.slots: dict[str, dict[str, OptaxSlot]] = {}
        for slot in self.state.slots:
            if slot.field == ACCUMULATOR:
                self._drop(slot.path, "empty between accumulations")
            elif not context.consume_if_skipped(slot.path, slot.name) and slot != self.slots.setdefault(
                slot.name, {}
            ).setdefault(slot.field, slot):
                self.builder.problems.add(
                    self.source.name(slot.path), f"torch has room for only one {slot.field}. Skip one."
                )
        shapes = {
            name: max((self.source.leaves[slot.path] for slot in slots.values()), key=lambda t: t.box.size).shape
            for name, slots in self.slots.items()
        }
        self.mover = SlotMover(context, shapes, parameter_shapes(template, context.target))
        self._moved: dict[tuple[str, str], dict[str, MappedTensor]] = {}
        self._traces = traces.Traces(context, self.source, self.state)

    def _drop(self, path: tuple, note: str, status: Status = Status.SKIPPED) -> None:
        self.context.drop(path, status, note)

    def _scalar(self, bare: tuple) -> Any:
        return number(self.source.leaves[self.state.scalars[bare]]) if bare in self.state.scalars else None

    def plan(self) -> None:
        count = self._count()
        self.context.record_count(count)
        injected = [
            bare for bare in self.state.injected if not self.context.consume_if_skipped(self.state.scalars[bare])
        ]
        for bare, path in self.state.scalars.items():
            if bare[-1] == "mini_step" and self._scalar(bare):
                fault = "gradients are half accumulated, and torch's state cannot hold them. Save after a full step."
                self.builder.problems.add(self.source.name(path), fault)
            known = bare[-1] in (*COUNTS, "mini_step", "mu_product", "ns_coeffs")
            if not self.context.consume_if_skipped(path) and (known or bare in injected):
                self._drop(path, "", Status.STORED)
        if self.state.step:
            self._drop(self.state.step, "", Status.STORED)

        rates = {self._scalar(bare) for bare in injected if bare[-1] == "learning_rate"}
        with self.builder.problems.about("the learning rate"):
            schedules.advance(self.context, self.template, count, self.state.scheduled, rates)
        algorithms = self._algorithms()
        IntoGroups(self.context, self.state, self.template, self.mover.owners).plan(injected, algorithms)
        self._keep_tensor_settings()
        for name, algorithm in algorithms.items():
            with self.builder.problems.about(name):
                self._parameter(name, algorithm, count)
        if count != 0 and not self.state.slots:
            self._check_stateless(algorithms)
        for slots in self.slots.values():
            for slot in slots.values():
                if not self.builder.is_used(slot.path):
                    self.builder.mark_used([slot.path])
                    self.builder.problems.add(
                        self.source.name(slot.path), "like's optimizer has no slot for it. Skip it."
                    )

    def _keep_tensor_settings(self) -> None:
        """A setting or a scheduler's rate that nothing has filled stays as like has it, as a float does."""
        target = self.context.target
        assert target
        settings = set(self.template.tensor_settings())
        for path, leaf in self.builder.open_places():
            is_setting = path in settings or path[-2:-1] in (("base_lrs",), ("_last_lr",))
            if (
                is_setting
                and number(leaf) is not None
                and not self.context.skip_or_keep_for(target, [target.name(path)])
            ):
                self.builder.keep(path)

    def _algorithms(self) -> dict[str, Algorithm]:
        algorithms = {}
        for name in self.template.parameters:
            try:
                algorithms[name] = self.template.algorithm(name)
            except BridgeError as error:
                remedy = f"Leave Optax's state out with {excluding(dotted(self.source.optax or ()))}."
                self.builder.problems.add("the optimizer", f"{error} {remedy}")
        return algorithms

    def _check_stateless(self, algorithms: Mapping[str, Algorithm]) -> None:
        """A source with no slots at all, such as plain SGD's, would leave like's optimizer to start afresh."""
        for name, algorithm in algorithms.items():
            missing = algorithm.required(self.template.settings(name) or {})
            if not missing or self.template.parameters[name].slots or self.context.request.allow_missing:
                continue
            if algorithm.has_step:
                self.builder.problems.add("the optimizer", required.lacking(self.context, algorithm, missing))
            else:
                self.builder.warn(f"The source has no {listed(missing)}, so {algorithm.name} starts that afresh.")

    def _count(self) -> int | None:
        fixed = {bare[:-1] for bare in self.state.scalars if bare[-1] == "ns_coeffs"}
        counts = [self._scalar(b) for b in self.state.scalars if b[-1] in COUNTS and b[:-1] not in fixed]
        if self.state.step and not any(counts):
            counts.append(number(self.source.leaves[self.state.step]))
        return int(max(counts)) if counts else None

    def _beside(self, owners: list[str], field: str) -> Any:
        """The scalar that Optax keeps beside these parameters' slots."""
        nodes = {slot.node for owner in owners for slot in self.slots[owner].values()}
        values = {value for node in nodes if (value := self._scalar((*node, field))) is not None}
        if len(values) > 1:
            raise BridgeError(f"its parts differ in their {field}: {sorted(values)}.")
        return next(iter(values), None)

    def _parameter(self, name: str, algorithm: Algorithm, count: int | None) -> None:
        parameter, owners = self.template.parameters[name], self.mover.owners.get(name)
        if not owners:
            return
        own_count = self._beside(owners, "count")
        step = count if own_count is None else own_count
        if step == 0 and not parameter.slots:  # torch makes its state at the first step
            for slot in (slot for owner in owners for slot in self.slots[owner].values()):
                self._drop(slot.path, "the optimizer has taken no step")
            return

        for slot_name, known in algorithm.slots.items():
            if slot_name in factored.SLOTS:
                field, moved = self._factor(owners[0], slot_name)
            else:
                field, moved = known.field, self._tensor(name, slot_name, algorithm)
            if moved is not None:
                path = parameter.slots.get(slot_name) or parameter.path(slot_name)
                sources = [self.slots[owner][field] for owner in moved.sources]
                if parameter.slots and slot_name not in parameter.slots:
                    continue
                if self._traces.has_rate_inside(sources[0]):
                    moved = self._without_rate(name, moved)
                if algorithm.approximate:
                    moved = moved._replace(status=Status.APPROXIMATE, note=algorithm.approximate)
                self.context.add_slot(path, name, moved._replace(dtype=self._slot_dtype(name, moved.dtype)))
                self.context.put(path, moved, [slot.path for slot in sources])

        in_group = algorithm.step_in_group
        scalars = {
            "step": step if algorithm.has_step and not in_group else None,
            "mu_product": self._beside(owners, "mu_product"),
        }
        for slot_name, value in scalars.items():
            path = parameter.slots.get(slot_name) or parameter.path(slot_name)
            if self.context.request.undoing and slot_name in parameter.slots:
                self.builder.keep(path)
            elif value is not None:
                self.context.add_slot(path, "", _SCALAR)
                note = "from Optax's count" if slot_name == "step" else ""
                self.builder.derive(path, float(value), note)
            elif slot_name == "step" and algorithm.has_step and not in_group:
                self.context.add_slot(path, "", _SCALAR)
                note = "this Optax state has no count, so its update does not depend on one"
                self.builder.derive(path, self.template.scalar(name) or 0.0, note, Status.KEPT)

    def _slot_dtype(self, name: str, dtype: np.dtype) -> np.dtype:
        """Torch steps only with slots of their parameter's dtype, so a narrower one, as from `mu_dtype`, is widened."""
        target = self.context.target
        assert target
        parameter = target.leaves[target.model[name]] if name in target.model else None
        if isinstance(parameter, LazyTensor) and dtypes.holds_all(parameter.dtype, dtype):
            return parameter.dtype
        return dtype

    def _factor(self, owner: str, slot: str) -> tuple[str, MappedTensor | None]:
        """The field that holds one of Adafactor's two statistics of a matrix, and its value."""
        move, fields = self.mover.move_of(owner), self.slots[owner]
        shape = move.source_shapes[owner] if move else ()
        for unused in fields.keys() & (("v_row", "v_col") if len(shape) < 2 else ("v",)):
            path = fields[unused].path
            if not self.builder.is_used(path) and self.source.leaves[path].shape == (1,):
                self._drop(path, "a placeholder in Optax")
        if len(shape) < 2 or (field := factored.field_of(slot, move, shape)) not in fields:
            return "", None
        tensor: LazyTensor = self.source.leaves[fields[field].path]
        if tensor.box.size not in shape:
            raise BridgeError("torch factors every matrix, and Optax did not. Use min_dim_size_to_factor=0.")
        size = tensor.box.size
        return field, MappedTensor(
            UnitAxes(tensor, (size, 1) if slot == "row_var" else (1, size)), [owner], tensor.dtype
        )

    def _tensor(self, name: str, slot: str, algorithm: Algorithm) -> MappedTensor | None:
        known = algorithm.slots[slot]
        if (key := (algorithm.name, slot)) not in self._moved:
            mine = {o for n, found in self.mover.owners.items() if self._uses(n, algorithm, slot) for o in found}
            tensors = {
                o: self.source.leaves[self.slots[o][known.field].path] for o in mine if known.field in self.slots[o]
            }
            self._moved[key] = self.mover.moved(known.field, tensors, known.scaling)
        return self._moved[key].get(name)

    def _uses(self, name: str, algorithm: Algorithm, slot: str) -> bool:
        if name not in self.template.parameters or self.template.algorithm(name) is not algorithm:
            return False
        move = self.mover.move_of(self.mover.owners[name][0])
        return slot != "variance" or (move is not None and all(len(shape) < 2 for shape in move.source_shapes.values()))

    def _without_rate(self, name: str, moved: MappedTensor) -> MappedTensor:
        group = self.template.parameters[name].group
        assert group
        rate, tensor = group.values["lr"], widened(moved.tensor)
        if not rate:
            raise BridgeError(f"its trace has the learning rate inside it, and like's is 0. Pass {option('lr')}.")
        status = Status.APPROXIMATE if self.state.scheduled else Status.SCALED
        return moved._replace(
            tensor=Computed([tensor], tensor.dtype, lambda x: x / -rate), status=status, note=traces.NOTE
        )

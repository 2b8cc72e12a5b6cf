"""Optimizer state that keeps torch's shape, while rules rename and rearrange its parameters."""

from collections.abc import Mapping

from bridge.core.box import Shape
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath
from bridge.optimizers.algorithms import scaling_of
from bridge.planning.builder import number
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer import pairing
from bridge.planning.optimizer.slots import SlotMover
from bridge.planning.optimizer.torch_form import TorchState
from bridge.planning.sections import StateSections


def parameter_shapes(state: TorchState, side: StateSections) -> dict[str, Shape | None]:
    """Each parameter's shape: the model's, or else that of its largest slot."""
    shapes: dict[str, Shape | None] = {}
    for name, parameter in state.parameters.items():
        paths = (
            [side.model[name]]
            if name in side.model
            else [p for s, p in parameter.slots.items() if state.is_tensor(s, p)]
        )
        tensors = [leaf for path in paths if isinstance(leaf := side.leaves[path], LazyTensor)]
        shapes[name] = max(tensors, key=lambda tensor: tensor.box.size).shape if tensors else None
    return shapes


def mover_from(context: PlanContext, state: TorchState, wanted: Mapping[str, Shape | None]) -> SlotMover:
    """Leaves behind the slots that a Skip covers, and binds the rest."""
    for name, parameter in list(state.parameters.items()):
        parameter.slots = {
            slot: path for slot, path in parameter.slots.items() if not context.consume_if_skipped(path, name)
        }
        if context.skip_or_keep_for(context.source, [name]):
            del state.parameters[name]
    shapes = parameter_shapes(state, context.source)
    return SlotMover(context, {name: shape for name, shape in shapes.items() if shape is not None}, wanted)


def plan(context: PlanContext, state: TorchState, template: TorchState | None) -> None:
    builder, leaves = context.builder, context.source.leaves
    if template and template.unnamed and template.grouped and not state.fresh:
        raise template.unnamed
    mover = mover_from(
        context, state, parameter_shapes(template, context.target) if template and context.target else {}
    )
    groups = [group.values for group in state.groups]

    def place(name: str, owner: str, slot: str) -> KeyPath | None:
        if template is None:
            home = state.parameters[owner].home
            root = next(root for root in context.source.torch_optimizers if home[: len(root)] == root)
            return context.relocated((*root, "state", *(name.split("/") if context.from_torch else [name]), slot))
        wanted = template.parameters.get(name) or template.parameters.get(name.replace("/", "."))
        if wanted is None:
            builder.problems.add(f"{owner} ({slot})", f"like's optimizer has no parameter {name}. Skip it.")
            return None
        return wanted.slots.get(slot) or wanted.path(slot)

    for slot in dict.fromkeys(slot for parameter in state.parameters.values() for slot in parameter.slots):
        paths = {name: parameter.slots[slot] for name, parameter in state.parameters.items() if slot in parameter.slots}
        builder.mark_used(paths.values())
        shaped = {name: leaves[p] for name, p in paths.items() if state.is_tensor(slot, p) and leaves[p].shape}
        first = next(iter(paths))
        settings = state.settings(first) or (groups[0] if groups else None)
        moved = mover.moved(slot, shaped, scaling_of(settings, state.parameters[first].slots, slot))
        for name, owners in mover.owners.items():
            held = [owner for owner in owners if owner in paths]
            if not held or (held[0] in shaped and name not in moved) or (path := place(name, held[0], slot)) is None:
                continue
            value = leaves[paths[held[0]]]
            if name not in moved and len({repr(number(leaves[paths[o]])) if o in paths else "" for o in owners}) > 1:
                builder.problems.add(
                    f"{name} ({slot})", f"it differs between {', '.join(owners[:3])}, which become one tensor."
                )
            elif isinstance(value, LazyTensor):
                result = moved.get(name) or MappedTensor(value, held, value.dtype)
                context.add_slot(path, name, result)
                context.put(path, result, [paths[owner] for owner in result.sources])
            else:
                context.put_value(path, value, paths[held[0]])
    if template and template.grouped:
        renamed = {name.replace("/", "."): owners for name, owners in mover.owners.items()}
        pairing.pair_groups(context, state, template, renamed)

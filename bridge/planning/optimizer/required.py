"""Checks that a torch optimizer which has no state yet gets the slots that its settings call for."""

from collections.abc import Collection
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding
from bridge.core.text import listed
from bridge.core.tree import dotted
from bridge.optimizers.algorithms import SCALARS, Algorithm, identify
from bridge.planning.builder import number
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.torch_form import Group, TorchState


def check_slots(context: PlanContext, template: TorchState, source_groups: Collection[Group] = ()) -> None:
    """Torch makes all of a parameter's slots or none, so it cannot step from only some of them.

    Where `like` has state, its own slots say what is needed, and the rest of the planner sees to them.
    """
    builder = context.builder
    planned: dict[str, set[str]] = {}
    for path in builder.settled_places():
        home, _, slot = dotted(path).rpartition(".")
        planned.setdefault(home, set()).add(slot)
    for name, parameter in template.parameters.items():
        given = planned.get(dotted(parameter.home))
        if parameter.slots or not given or parameter.group is None or context.matcher.has_failed(name):
            continue
        if (algorithm := _algorithm(parameter.group, given, source_groups)) is None:
            continue
        settings = _switches(context, parameter.group, algorithm)
        if missing := [slot for slot in algorithm.required(settings) if slot not in given]:
            builder.problems.add(name, lacking(context, algorithm, missing))
        for slot in algorithm.switched_off(settings) if context.source.optax is not None else ():
            if slot in given:
                switch = algorithm.slots[slot].switch
                note = f"The source has a {slot}, which torch will ignore, since {switch} is off in like's optimizer."
                builder.warn(note)


def lacking(context: PlanContext, algorithm: Algorithm, missing: list[str]) -> str:
    remedy = "Give like the kind of optimizer that the source was trained with"
    if context.source.optax is not None:
        remedy += f", or start afresh with {excluding(dotted(context.source.optax))}"
    return f"like's {algorithm.name} needs {listed(missing)}, which the source lacks. {remedy}."


def _algorithm(group: Group, given: set[str], source_groups: Collection[Group]) -> Algorithm | None:
    """The algorithm of like's group, unless both sides are some other optimizer with the same settings."""
    try:
        algorithm = identify(group.values, ())
    except BridgeError:
        return None
    has_other_slots = not given <= {*algorithm.slots, *SCALARS}
    if has_other_slots and any(algorithm.is_marked(other.values) for other in source_groups):
        return None
    return algorithm


def _switches(context: PlanContext, group: Group, algorithm: Algorithm) -> dict[str, Any]:
    """The settings that turn slots on, as the destination will have them."""
    switches = {slot.switch for slot in algorithm.slots.values()} & group.values.keys()
    return {key: number(context.builder.values.get(group.paths[key][0], group.values[key])) for key in switches}

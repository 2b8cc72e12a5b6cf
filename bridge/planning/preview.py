"""The planner's entry points for callers that need to know where the model's names go, and no whole plan.

Both bind the rules exactly as `make_plan` does, read no data, and leave it to the caller to raise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.core.errors import Problems
from bridge.optimizers.torch_form import TorchState
from bridge.optimizers.units import Units
from bridge.planning import weights
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.mover import SlotMover
from bridge.planning.request import Request
from bridge.planning.sections import StateSections, template_shapes


class ModelPreview(NamedTuple):
    """What the rules make of a model."""

    shapes: Mapping[str, Shape]  # of each tensor that they make
    unfilled: frozenset[str]  # the template's tensors that no rule makes, and no statement or problem accounts for
    problems: Problems


class ParameterPreview(NamedTuple):
    """What the rules make of a torch optimizer's parameters."""

    names: Sequence[str]  # the JAX names of all the model's tensors
    owners: Mapping[str, Sequence[str]]  # for each JAX parameter, the optimizer's parameters that go into it
    units: Mapping[str, Units]  # of each JAX parameter whose rule scales or offsets it
    outsiders: Mapping[str, Sequence[str]]  # the tensors that go into such a parameter too, and are not the optimizer's
    problems: Problems


def preview_model(source: StateSections, target: StateSections, request: Request) -> ModelPreview:
    """Apply the rules to the model of `source`, to compare the result with the model of `target`."""
    context = PlanContext(source, target, request)
    tensors = weights.bind_model(context, TorchState({}))
    shapes = {name: mapped.tensor.shape for name, mapped in context.apply_rules(context.model_rules, tensors)}
    unfilled = []
    for name in template_shapes(target):
        if not (name in shapes or context.skip_or_keep_for(target, [name]) or context.matcher.has_failed(name)):
            unfilled.append(name)
    return ModelPreview(shapes, frozenset(unfilled), context.builder.problems)


def preview_parameters(
    source: StateSections, state: TorchState, targets: Sequence[StateSections | None], request: Request
) -> ParameterPreview:
    """Find the JAX names of the parameters of `state`, which is the optimizer of `source`.

    `targets` are the readings of the JAX model, if it is known. The first that fits is used, or else none. The
    parameters and slots that a Skip covers are taken out of `state`.
    """
    for target in (*targets, None):
        context = PlanContext(source, target, request)
        weights.bind_model(context, state)
        mover = SlotMover.from_torch_state(context, state, {})
        if not context.builder.problems:
            break
    units: dict[str, Units] = {}
    for rule in mover.rules:
        if rule.changes_values():
            units.update({name: Units.of(rule) for name in rule.targets.values() if name in mover.owners})
    return ParameterPreview(context.made_names, mover.owners, units, mover.outsiders(), context.builder.problems)

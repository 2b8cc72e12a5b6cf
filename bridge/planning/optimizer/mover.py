"""Moves optimizer slots by their parameters' rules."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.core.elementwise import widened
from bridge.core.tensor import LazyTensor
from bridge.optimizers.torch_form import TorchState
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.rows import Status
from bridge.planning.sections import template_shapes
from bridge.rules.binding import Matcher
from bridge.rules.bound_rules import BoundRule, Scaling
from bridge.rules.rule_lists import of_kind
from bridge.rules.statements import Fuse


class _Stage(NamedTuple):
    """Rules that are applied together."""

    rules: Sequence[BoundRule]
    passes_others: bool  # whether a name that none of them takes goes through unchanged


class SlotMover:
    """Takes per-parameter tensors from the source optimizer's names to the destination optimizer's.

    Those are the model's names, but for two things on the torch side: a tied parameter may go by its alias, and the
    optimizer may hold as one what the model has in parts, as a `Fuse` says.

    Args:
        context: The plan, whose model has been bound.
        shapes: The parameters of the source's optimizer.
        wanted: Those of the destination's.

    Attributes:
        owners: The source's parameters behind each of the destination's.
        rules: The rules that move them, without those that fuse.
    """

    def __init__(self, context: PlanContext, shapes: Mapping[str, Shape], wanted: Mapping[str, Shape | None]) -> None:
        self._context = context
        self._known = {name: shape for name, shape in wanted.items() if shape is not None}
        fuses = [fuse._rule() for fuse in of_kind(context.rules, Fuse)]
        self._fuser = Matcher(fuses, context.from_torch, separator=".")
        self._from_aliases: dict[str, str] = {}
        self._to_aliases: dict[str, str] = {}
        if context.from_torch:
            self._from_aliases = {alias: name for alias, name in context.ties.items() if alias in shapes}
            fusing, rules = self._bind_from_torch(shapes)
            self._stages = (_Stage(fusing, passes_others=True), _Stage(rules, passes_others=False))
        else:
            self._to_aliases = {name: alias for alias, name in context.ties.items() if alias in wanted}
            rules, fusing = self._bind_to_torch(shapes, wanted)
            self._stages = (_Stage(rules, passes_others=False), _Stage(fusing, passes_others=True))
        self.rules = rules
        self._rules = {name: rule for rule in rules for name in rule.sources.values()}

        self._own_names = {self._model_name(name): [name] for name in shapes}
        owners = self._own_names
        for stage in self._stages:
            owners = _owners_after(stage, owners)
        self.owners = {self._optimizer_name(name): names for name, names in owners.items()}

    @classmethod
    def from_torch_state(
        cls, context: PlanContext, state: TorchState, wanted: Mapping[str, Shape | None]
    ) -> "SlotMover":
        """The mover for a source in torch's shape. What a Skip covers is dropped, and taken out of `state`."""
        for name, parameter in list(state.parameters.items()):
            for slot, path in list(parameter.slots.items()):
                if context.consume_if_skipped(path, name):
                    del parameter.slots[slot]
            if context.skip_or_keep_for(context.source, [name]):
                del state.parameters[name]
        shapes = state.shapes(context.source.model)
        known = {name: shape for name, shape in shapes.items() if shape is not None}
        return cls(context, known, wanted)

    def rule_of(self, name: str) -> BoundRule | None:
        """The rule that moves one of the source's parameters."""
        return self._rules.get(self._model_name(name))

    def outsiders(self) -> dict[str, list[str]]:
        """From torch, the tensors that share a JAX parameter with the optimizer's, and are not in the optimizer."""
        held = _owners_after(self._stages[0], self._own_names)
        outsiders = {}
        for rule in self.rules:
            outside = [name for name in rule.sources.values() if name not in held]
            if outside:
                outsiders.update({name: outside for name in rule.targets.values() if name in self.owners})
        return outsiders

    def move(self, slot: str, tensors: Mapping[str, LazyTensor], scaling: Scaling | None) -> dict[str, MappedTensor]:
        """One slot of the destination's parameters, given that of the source's. `slot` names it in any problem."""
        current = {}
        for name, tensor in tensors.items():
            current[self._model_name(name)] = MappedTensor(tensor, [name], tensor.dtype)
        first, second = self._stages
        for stage in (first, second):
            inputs = {name: mapped.tensor for name, mapped in current.items()}
            if stage is second:  # of the parts that are fused, the first stage may have widened some for a scale
                _give_one_dtype(stage.rules, inputs)
            result = _passing(stage, current)
            for name, mapped in self._context.apply_rules(stage.rules, inputs, scaling, slot):
                result[name] = _composed([current[source] for source in mapped.sources], mapped)
            current = result
        return {self._optimizer_name(name): mapped for name, mapped in current.items()}

    def _model_name(self, name: str) -> str:
        return self._from_aliases.get(name, name)

    def _optimizer_name(self, name: str) -> str:
        return self._to_aliases.get(name, name)

    def _bind_from_torch(self, shapes: Mapping[str, Shape]) -> tuple[list[BoundRule], list[BoundRule]]:
        """The rules that take fused parameters apart, and those that then move the parts and all the others."""
        context = self._context
        fused, parts = {}, {}
        for alias, shape in shapes.items():
            name = self._model_name(alias)
            if name not in context.source.model and self._fuser.takes(name):
                fused[name] = shape
            else:
                parts[name] = shape
        fusing = self._fuser.bind(fused, template_shapes(context.source), context.sizes, context.builder.problems)
        for rule in fusing:
            parts.update(rule.target_shapes)
        return fusing, self._bind(parts)

    def _bind_to_torch(
        self, shapes: Mapping[str, Shape], wanted: Mapping[str, Shape | None]
    ) -> tuple[list[BoundRule], list[BoundRule]]:
        """The rules that move the parameters, and those that then fuse the ones which the optimizer holds as one."""
        rules = self._bind(shapes)
        parts = {}
        for rule in rules:
            for name, shape in rule.target_shapes.items():
                if name not in wanted and any(whole in wanted for whole in self._fuser.targets_of(name)):
                    parts[name] = shape
        context = self._context
        return rules, self._fuser.bind(parts, self._known, context.sizes, context.builder.problems)

    def _bind(self, shapes: Mapping[str, Shape]) -> list[BoundRule]:
        """The model's rules, and those for the parameters that the source's model lacks."""
        context = self._context
        unbound = {name: shape for name, shape in shapes.items() if name not in context.source.model}
        if not unbound:
            return list(context.model_rules)
        for name in context.matcher.reversed().made_from(context.made_names, unbound):
            del unbound[name]
            fault = "the optimizer has its state, but the model's stack lacks it. Select the same layers in both."
            context.builder.problems.add(name, fault)
        further = context.matcher.bind(unbound, self._known, context.sizes, context.builder.problems)
        return [*context.model_rules, *further]


def _passing(stage: _Stage, tensors: Mapping[str, MappedTensor]) -> dict[str, MappedTensor]:
    if not stage.passes_others:
        return {}
    taken = {name for rule in stage.rules for name in rule.sources.values()}
    return {name: mapped for name, mapped in tensors.items() if name not in taken}


def _owners_after(stage: _Stage, owners: Mapping[str, list[str]]) -> dict[str, list[str]]:
    result = dict(owners) if stage.passes_others else {}
    for rule in stage.rules:
        behind = []
        for name in rule.sources.values():
            behind += owners.get(name, [])
            result.pop(name, None)
        if behind:
            distinct = list(dict.fromkeys(behind))
            result.update(dict.fromkeys(rule.targets.values(), distinct))
    return result


def _composed(earlier: Sequence[MappedTensor], last: MappedTensor) -> MappedTensor:
    """`last`, with the sources and dtype of the tensors that it was made from, and the status of any inexact step."""
    inexact = [step for step in (last, *earlier) if step.status != Status.EXACT]
    shown = inexact[0] if inexact else last
    sources = dict.fromkeys(source for step in earlier for source in step.sources)
    return shown._replace(tensor=last.tensor, sources=list(sources), dtype=earlier[0].dtype)


def _give_one_dtype(rules: Sequence[BoundRule], tensors: dict[str, LazyTensor]) -> None:
    for rule in rules:
        names = [name for name in rule.sources.values() if name in tensors]
        if len({tensors[name].dtype for name in names}) > 1:
            tensors.update({name: widened(tensors[name]) for name in names})

"""Plans the model's own tensors: skips, ties, rules, and their places in the destination."""

from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines
from bridge.core.tree import KeyPath, dotted
from bridge.optimizers import masters
from bridge.optimizers.masters import MASTER
from bridge.optimizers.torch_form import TorchState
from bridge.planning import ties
from bridge.planning.context import PlanContext
from bridge.planning.rows import Status
from bridge.planning.sections import StateSections, root_and_prefix, segments, template_shapes
from bridge.rules.rule_lists import of_kind
from bridge.rules.statements import Rule, Tie
from bridge.rules.suggestions import Neighbours, one_sided

_FLOAT32_BYTES = 4


def rules_may_fit(context: PlanContext) -> bool:
    """Whether the first tensor that needs a rule has one. If not, the plan of this reading is sure to fail."""
    source = context.source
    aliases = {tie.torch for tie in of_kind(context.rules, Tie)}
    for name, path in source.model.items():
        if context.matcher.takes(name):
            return True
        is_exempt = name in aliases or context.skip_or_keep_for(source, [source.name(path), name])
        if not is_exempt and isinstance(source.leaves[path], LazyTensor):
            return False
    return True


def bind_model(context: PlanContext, optimizer: TorchState) -> dict[str, LazyTensor]:
    """Bind the rules to the model, and return the tensors that they are to move: all but the skipped and the tied."""
    source = context.source
    tensors = {}
    for name, path in source.model.items():
        leaf = source.leaves[path]
        if not context.consume_if_skipped(path, name) and isinstance(leaf, LazyTensor):
            tensors[name] = leaf
    wanted = template_shapes(context.target)
    if context.from_torch:
        ties.drop_aliases(context, tensors, optimizer, wanted)
    context.bind_model_rules({name: tensor.shape for name, tensor in tensors.items()}, wanted)
    context.builder.mark_used(source.model.values())  # each is now either moved or a problem
    return tensors


def plan_model(context: PlanContext, optimizer: TorchState) -> None:
    """Place the model's tensors. `optimizer` is the torch side's, for its master weights and what it tells of ties."""
    source, target = context.source, context.target
    tensors = bind_model(context, optimizer)
    if context.from_torch and target and target.optax is not None:
        _prefer_masters(context, tensors, optimizer, target)
    made = dict(context.apply_rules(context.model_rules, tensors))
    if not context.from_torch:
        ties.add_aliases(context, made)
    ties.drop_tied_in_like(context, made)

    places = Places(context)
    wanted = template_shapes(target)
    unfilled = Neighbours(name for name in wanted if name not in made)
    for name, mapped in made.items():
        sources = [source.model[origin] for origin in mapped.sources]
        path = places.find(name)
        if path is None:
            remedy = excluding(*folded_lines(map(dotted, sources)))
            fault = f"like has no {name}. Correct its rule, or leave it out with {remedy}.{unfilled.nearest(name)}"
            context.builder.problems.add(source.name(sources[0]), fault)
            continue
        master = _master_of(optimizer, name)
        if master and target and source.optax is not None and mapped.tensor.shape == wanted[name]:
            with context.builder.problems.about(name):
                weight, remainder = masters.parted(mapped.tensor, target.leaves[path], target.leaves[master])
                context.put(master, mapped._replace(tensor=remainder, dtype=remainder.dtype), sources)
                mapped = mapped._replace(tensor=weight, dtype=weight.dtype)
        context.put(path, mapped, sources, in_model=True)


class Places:
    """Where the model's names go: to their paths in `like`, or else under `root`, as the source or Sections has it."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        in_like = context.target.model if context.target else {}
        self._paths = {name.replace("/", "."): path for name, path in in_like.items()} | in_like
        self._collections = {rule.collection for rule in of_kind(context.rules, Rule) if rule.collection}
        self.root = context.source.root
        self._prefix = ""
        if context.sections.model:
            stated = context.source.framework.other.pick(context.sections.model)
            self.root, self._prefix = root_and_prefix(stated)
        elif self.root[-1:] == ("params",):
            self.root = ()

    def find(self, name: str) -> KeyPath | None:
        """The path for a name that a rule has made, or None if `like` has no such entry."""
        if self._context.target:
            return self._paths.get(name) or self._paths.get(name.replace("/", "."))
        name = self._prefix + name
        if not self._context.from_torch:
            return (*self.root, name)
        steps = name.split("/")
        apart = (self._context.sections.collections or {}).get(steps[0])
        if apart:
            return (*segments(apart), *steps[1:])
        if not self._collections:
            return (*self.root, *steps)
        variables = self.root[:-1] if self.root[-1:] == ("params",) else self.root
        if steps[0] != "params" and steps[0] in self._collections:
            return (*variables, *steps)
        return (*variables, "params", *steps)


def _master_of(optimizer: TorchState, name: str) -> KeyPath | None:
    parameter = optimizer.parameters.get(name)
    return parameter.slots.get(MASTER) if parameter else None


def _prefer_masters(
    context: PlanContext, tensors: dict[str, LazyTensor], optimizer: TorchState, target: StateSections
) -> None:
    """Optax has one copy of each parameter. If it is wide enough, it gets the master's value."""
    for rule in context.model_rules:
        places = [target.leaves[target.model[name]] for name in rule.targets.values() if name in target.model]
        for name in rule.sources.values():
            path = _master_of(optimizer, name)
            if path is None or context.consume_if_skipped(path):
                continue
            if tensors[name].dtype.itemsize >= _FLOAT32_BYTES:
                context.drop(path, note="TransformerEngine never updates a float32 parameter's master")
            elif all(place.dtype.itemsize >= _FLOAT32_BYTES for place in places):
                with context.builder.problems.about(name):
                    tensors[name] = masters.joined(tensors[name], context.source.leaves[path])
                context.drop(path, Status.DERIVED, "gives the parameter its float32 value")
            else:
                _refuse_master(context, path)


def _refuse_master(context: PlanContext, path: KeyPath) -> None:
    name = context.source.name(path)
    skip = one_sided("Skip", context.source.separator, name)
    context.builder.mark_used([path])
    context.builder.problems.add(name, f"like's parameter is too narrow for it. Make that float32, or add {skip}.")

"""Plans the model's own tensors: skips, ties, rules, and their places in the destination."""

from collections.abc import Mapping

from bridge.core.box import Shape
from bridge.core.elementwise import Agreeing
from bridge.core.errors import nearest
from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines
from bridge.core.tree import KeyPath, dotted
from bridge.optimizers import masters
from bridge.optimizers.algorithms import MASTER
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer.torch_form import TorchState
from bridge.planning.rows import Status
from bridge.planning.sections import StateSections, root_and_prefix
from bridge.rules.statements import Rule, Tie, of_kind
from bridge.rules.suggestions import Neighbours, one_sided


def bind_model(context: PlanContext, optimizer: TorchState) -> dict[str, LazyTensor]:
    """The model's tensors that rules are to move, with `context.model_rules` set to do that."""
    source, builder = context.source, context.builder
    tensors = {
        name: source.leaves[path]
        for name, path in source.model.items()
        if not context.consume_if_skipped(path, name) and isinstance(source.leaves[path], LazyTensor)
    }
    wanted = template_shapes(context.target)
    if context.from_torch:
        _drop_ties(context, tensors, optimizer, wanted)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    context.bind_model_rules(shapes, wanted)
    builder.mark_used(source.model.values())  # each is now either moved or a problem
    return tensors


def plan_model(context: PlanContext, optimizer: TorchState) -> None:
    """`optimizer` is the torch side's, for its master weights and for what it tells about ties."""
    source, target, builder = context.source, context.target, context.builder
    tensors, wanted = bind_model(context, optimizer), template_shapes(target)
    if context.from_torch and target and target.optax is not None:
        _prefer_masters(context, tensors, optimizer, target)

    made = dict(context.apply_rules(context.model_rules, tensors))
    if not context.from_torch:
        _make_ties(context, made)
    places = Places(context)
    unfilled = Neighbours(name for name in wanted if name not in made)
    for name, moved in made.items():
        sources = [source.model[origin] for origin in moved.sources]
        if (path := places.find(name)) is None:
            remedy = excluding(*folded_lines(map(dotted, sources)))
            fault = f"like has no {name}. Correct its rule, or leave it out with {remedy}.{unfilled.nearest(name)}"
            builder.problems.add(source.name(sources[0]), fault)
            continue
        master = optimizer.parameters[name].slots.get(MASTER) if name in optimizer.parameters else None
        if master and target and source.optax is not None and moved.tensor.shape == wanted[name]:
            with builder.problems.about(name):
                weight, remainder = masters.parted(moved.tensor, target.leaves[path], target.leaves[master])
                context.put(master, moved._replace(tensor=remainder, dtype=remainder.dtype), sources)
                moved = moved._replace(tensor=weight, dtype=weight.dtype)
        context.put(path, moved, sources, in_model=True)


def template_shapes(target: StateSections | None) -> dict[str, Shape]:
    leaves = {name: target.leaves[path] for name, path in target.model.items()} if target else {}
    return {name: leaf.shape for name, leaf in leaves.items() if isinstance(leaf, LazyTensor)}


class Places:
    """Where the model's names go: to their paths in `like`, or else under the section that the source has."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        model = context.target.model if context.target else {}
        self._paths = {name.replace("/", "."): path for name, path in model.items()} | model
        stated, source = context.sections.model, context.source
        self._prefix = ""
        if stated:
            self.root, self._prefix = root_and_prefix(stated[context.from_torch])
        else:
            self.root = () if source.root[-1:] == ("params",) else source.root
        self._collections = {rule.collection for rule in of_kind(context.rules, Rule)} - {None}

    def find(self, name: str) -> KeyPath | None:
        if self._context.target:
            return self._paths.get(name) or self._paths.get(name.replace("/", "."))
        name = self._prefix + name
        if not self._context.from_torch:
            return (*self.root, name)
        path = tuple(name.split("/"))
        if not self._collections:
            return (*self.root, *path)
        root = self.root[:-1] if self.root[-1:] == ("params",) else self.root
        return (*root, *["params"] * (path[0] not in self._collections - {"params"}), *path)


def _drop_ties(
    context: PlanContext, tensors: dict[str, LazyTensor], optimizer: TorchState, like: Mapping[str, Shape]
) -> None:
    for tie in of_kind(context.rules, Tie):
        alias, original = tensors.get(tie.torch), tensors.get(tie.to)
        if tie.optional and alias:
            if context.target:
                holds = not any(name in like for name in context.matcher.targets_of(tie.torch))
            else:
                holds = alias is original or len({tie.torch, tie.to} & optimizer.parameters.keys()) == 1
            if not holds:
                continue
        context.record_tie(tie)
        if alias is None:
            continue
        del tensors[tie.torch]
        fault = f"{tie.torch} is not equal to {tie.to}, so they are not tied. Give it a Rule in place of the Tie."
        if original is None:
            context.builder.problems.add(
                tie.torch, f"it is tied to {tie.to}, which is missing.{nearest(tie.to, tensors)}"
            )
        elif repr(alias) != repr(original):
            context.builder.problems.add(tie.torch, fault)
        elif alias is not original:
            tensors[tie.to] = Agreeing([original, alias], fault)
        path = context.source.model[tie.torch]
        context.builder.drop(path, context.source.name(path), alias, Status.TIED, f"equal to {tie.to}")


def _make_ties(context: PlanContext, made: dict[str, MappedTensor]) -> None:
    for tie in of_kind(context.rules, Tie):
        if tie.to in made and not (tie.optional and tie.torch in made):
            context.record_tie(tie)
            if context.target is None or tie.torch in context.target.model:
                made[tie.torch] = made[tie.to]._replace(status=Status.TIED, note=f"the same as {tie.to}")


def _prefer_masters(
    context: PlanContext, tensors: dict[str, LazyTensor], optimizer: TorchState, target: StateSections
) -> None:
    """Optax has one copy of each parameter. If it is wide enough, it gets the master's value."""
    for move in context.model_rules:
        places = [target.leaves[target.model[name]] for name in move.targets.values() if name in target.model]
        for name in move.sources.values():
            path = optimizer.parameters[name].slots.get(MASTER) if name in optimizer.parameters else None
            if path is None or context.consume_if_skipped(path):
                continue
            label, master = context.source.name(path), context.source.leaves[path]
            if tensors[name].dtype.itemsize >= 4:
                context.builder.drop(
                    path, label, master, note="TransformerEngine never updates a float32 parameter's master"
                )
            elif all(place.dtype.itemsize >= 4 for place in places):
                with context.builder.problems.about(name):
                    tensors[name] = masters.joined(tensors[name], master)
                context.builder.drop(path, label, master, Status.DERIVED, "gives the parameter its float32 value")
            else:
                context.builder.mark_used([path])
                skip = one_sided("Skip", context.source.separator, label)
                fault = f"like's parameter is too narrow for it. Make that float32, or add {skip}."
                context.builder.problems.add(label, fault)

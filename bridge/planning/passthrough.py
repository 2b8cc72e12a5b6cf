"""Entries that no rule moves: they go by their names, are kept from `like`, or are refused."""

from collections.abc import Mapping
from typing import Any

from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, KeyPath, branch, children, dotted, is_empty, rebuild
from bridge.core.values import Refused
from bridge.planning.builder import has_value
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer import optax_form
from bridge.planning.optimizer.new_settings import new_setting
from bridge.planning.sections import Framework, StateSections
from bridge.rules.statements import Skip
from bridge.rules.suggestions import Neighbours, one_sided


def _spellings(side: StateSections, path: KeyPath) -> list[object]:
    """How a path may be matched, strictest first. A dotted name matches a nested path."""
    return [tuple(map(str, path)), *(".".join(map(str, form)) for form in (path, side.bare(path)))]


def pass_through(context: PlanContext) -> None:
    """Send on what is left of the source."""
    source, builder = context.source, context.builder
    in_model = {path: name for name, path in source.model.items()}
    places = _open_places(context)
    unfilled = Neighbours(builder.name(path) for path, _ in builder.open_places())
    for path, leaf in source.leaves.items():
        if context.consume_if_skipped(path, *filter(None, [in_model.get(path)])) or isinstance(leaf, Refused):
            continue
        if context.target is None:
            place: KeyPath | None = context.relocated(path)
        else:
            place = next((places[spelling] for spelling in _spellings(source, path) if spelling in places), None)
            place = _new_slot(context, path) if place is None else place
            place = new_setting(context, path) if place is None else place

        if place is None:
            _without_place(context, path, path in in_model, unfilled)
        elif children(leaf) == []:
            builder.put_empty(place, leaf)
        else:
            context.copy_entry(place, path, in_model=path in in_model)


def _open_places(context: PlanContext) -> dict[object, KeyPath]:
    """The entries of `like` that a source entry may fill, by each of their spellings."""
    places: dict[object, KeyPath] = {}
    if target := context.target:
        in_model = target.names()
        for path, wanted in context.builder.open_places():
            is_place = not is_empty(wanted) or (
                wanted is None and target.framework is Framework.TORCH
            )  # in JAX, None is no leaf
            if is_place and not context.skip_or_keep_for(target, [target.name(path), in_model.get(path, "")]):
                places |= {spelling: path for spelling in _spellings(target, path) if spelling not in places}
    return places


def _new_slot(context: PlanContext, path: KeyPath) -> KeyPath | None:
    """A slot's own path, if `like` has its optimizer there, with no state for its parameter yet."""
    source, target, root = context.source, context.target, path[:-3]
    assert target
    if not context.by_name or path[-3:-2] != ("state",) or root not in source.torch_optimizers:
        return None
    if root not in target.torch_optimizers or branch(target.tree, root).get("state", {}).get(path[-2]):
        return None
    if isinstance(leaf := source.leaves[path], LazyTensor):
        context.add_slot(path, str(path[-2]), MappedTensor(leaf, [], leaf.dtype))
    return path


def _without_place(context: PlanContext, path: KeyPath, in_model: bool, unfilled: Neighbours) -> None:
    """The model's and the optimizer's tensors are refused. All else is reported, and kept in bridge.json."""
    source, target, builder = context.source, context.target, context.builder
    assert target
    leaf, name = source.leaves[path], source.name(path)
    if context.request.allow_unused or not (isinstance(leaf, LazyTensor) and (in_model or source.in_optimizer(path))):
        context.drop_unplaced(path)
    elif in_model:
        near = unfilled.nearest(name)
        builder.problems.add(
            name, f"like has no place for it. Add a Rule, or leave it out with {excluding(dotted(path))}.{near}"
        )
    elif target.torch_optimizers or target.optax is not None:
        builder.problems.add(
            name, f"like's optimizer has no place for it. Leave it out with {excluding(dotted(path))}."
        )
    else:
        roots = [*source.torch_optimizers, source.optax or ()]
        root = next(root for root in roots if path[: len(root)] == root)
        section = dotted(root or path[:1])
        builder.problems.add(
            section, f"like has no optimizer. Give it one, or leave this out with {excluding(section)}."
        )


def with_source_lists(like: Any, source: StateSections) -> Any:
    """A torch `like` whose lists of plain values are as long as the source's. Such a list is one value, as in DCP."""
    lists = {path[:at] for path in source.leaves for at, key in enumerate(path) if isinstance(key, Index)}
    lists |= {path for path, leaf in source.leaves.items() if isinstance(leaf, list | tuple)}
    given = {dotted(path): branch(source.tree, path) for path in lists}

    def is_plain(node: Any) -> bool:
        return type(node) in (list, tuple) and not any(isinstance(item, LazyTensor | Mapping) for item in node)

    def visit(path: KeyPath, node: Any) -> Any:
        if is_plain(node) and is_plain(theirs := given.get(dotted(path))) and theirs is not None:
            return node if len(theirs) == len(node) else type(node)(theirs)
        pairs = children(node)
        return rebuild(node, [(key, visit((*path, key), child)) for key, child in pairs]) if pairs else node

    return visit((), like)


def fill_from_like(context: PlanContext, torch_slots: Mapping[KeyPath, str]) -> None:
    """Settle each entry of `like` that has no source. Towards torch, its groups and other plain values need no Keep."""
    target, builder, undoing = context.target, context.builder, context.request.undoing
    keeps_plain = not (context.from_torch or context.by_name)
    assert target
    in_model = target.names()
    model = {path: name for name, path in target.model.items()}
    slot_names = dict(torch_slots)
    if target.optax is not None and context.rules:
        slot_names |= {slot.path: slot.name for slot in optax_form.read(target).slots}
    sources = Neighbours(map(context.source.name, context.source.leaves))
    for path, leaf in builder.open_places():
        name = target.name(path)
        statement = context.skip_or_keep_for(target, [name, in_model.get(path) or slot_names.get(path, "")])
        is_free = is_empty(leaf) or (keeps_plain and not isinstance(leaf, LazyTensor))
        if isinstance(leaf, Refused):
            if isinstance(statement, Skip):
                builder.omit(path, statement)
            else:
                builder.problems.add(
                    name, f"like's entry {leaf.reason}. Add {one_sided('Skip', target.separator, name)}."
                )
        elif has_value(leaf) and (statement or is_free or undoing or context.request.allow_missing):
            builder.keep(path, statement.reason if statement else "", statement)
        elif isinstance(statement, Skip) or (statement and undoing):
            builder.omit(path, statement)
        elif statement:
            builder.problems.add(
                name,
                "a Keep takes its value from like, where it is abstract. Give it a value there, or take it out.",
            )
        elif not context.matcher.has_failed(in_model.get(path) or torch_slots.get(path, "")):
            kind = "Keep" if has_value(leaf) else "Skip"  # a Keep needs a value to keep
            remedy = one_sided(kind, target.separator, model.get(path, name))
            near = sources.nearest(name.replace(target.separator, context.source.separator))
            builder.problems.add(name, f"like has it, and nothing fills it. Add a Rule, or {remedy}.{near}")

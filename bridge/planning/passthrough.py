"""Entries that no rule moves: they go by their names, are kept from `like`, or are refused."""

from collections.abc import Hashable, Mapping
from typing import Any

from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, KeyPath, branch, children, dotted, is_empty, rebuild, slashed
from bridge.core.values import Refused
from bridge.optimizers import optax_form
from bridge.planning.builder import has_value
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.optimizer.new_settings import new_setting
from bridge.planning.sections import Framework, StateSections, is_under
from bridge.rules.statements import Keep, Skip
from bridge.rules.suggestions import Neighbours, one_sided

# What is left of the source.


def pass_through(context: PlanContext) -> None:
    """Send each entry of the source that is not used yet to the place of the same name."""
    source, builder = context.source, context.builder
    model_names = {path: name for name, path in source.model.items()}
    places = _places_by_spelling(context)
    by_slashes = _places_by_slashes(source, places)
    unfilled = Neighbours(builder.name(path) for path, _ in builder.open_places())
    for path, leaf in source.leaves.items():
        name = model_names.get(path)
        other_names = [name] if name else []
        if context.consume_if_skipped(path, *other_names) or isinstance(leaf, Refused):
            continue
        in_model = name is not None
        place = _place_of(context, path, places)
        if place is None:
            place = by_slashes.get(slashed(path))
        if place is None:
            _report_unplaced(context, path, in_model, unfilled)
        elif not isinstance(leaf, LazyTensor) and children(leaf) == []:
            builder.put_empty(place, leaf)
        else:
            context.copy_entry(place, path, in_model)


def _spellings(side: StateSections, path: KeyPath) -> list[Hashable]:
    """How a path may be matched, strictest first. A dotted name matches a nested path."""
    return [tuple(map(str, path)), dotted(path), dotted(side.bare(path))]


def _places_by_spelling(context: PlanContext) -> dict[Hashable, KeyPath]:
    """The entries of `like` that a source entry may fill, by each of their spellings."""
    target = context.target
    if target is None:
        return {}
    model_names = target.names()
    places: dict[Hashable, KeyPath] = {}
    for path, wanted in context.builder.open_places():
        names = [target.name(path), model_names.get(path, "")]
        if _is_place(wanted, target) and not context.skip_or_keep_for(target, names):
            for spelling in _spellings(target, path):
                places.setdefault(spelling, path)
    return places


def _places_by_slashes(source: StateSections, places: Mapping[Hashable, KeyPath]) -> dict[str, KeyPath]:
    """The places that no entry has by name. Haiku's keys have slashes in them, at which a `.npz` nests."""
    if not places:
        return {}
    names = set(map(dotted, source.leaves))
    return {slashed(path): path for path in places.values() if dotted(path) not in names}


def _is_place(wanted: Any, target: StateSections) -> bool:
    if wanted is None:
        return target.framework is Framework.TORCH  # in JAX, None is no leaf
    return not is_empty(wanted)


def _place_of(context: PlanContext, path: KeyPath, places: Mapping[Hashable, KeyPath]) -> KeyPath | None:
    if context.target is None:
        return context.relocated(path)
    for spelling in _spellings(context.source, path):
        if spelling in places:
            return places[spelling]
    if not _is_new_slot(context, context.target, path):
        return new_setting(context, path)
    leaf = context.source.leaves[path]
    if isinstance(leaf, LazyTensor):
        context.add_slot(path, str(path[-2]), MappedTensor(leaf, [], leaf.dtype))
    return path


def _is_new_slot(context: PlanContext, target: StateSections, path: KeyPath) -> bool:
    """Whether this is a slot, and `like` has its optimizer in the same place, with no state for its parameter yet."""
    if not context.by_name or path[-3:-2] != ("state",):
        return False
    root, parameter = path[:-3], path[-2]
    if root not in context.source.torch_optimizers or root not in target.torch_optimizers:
        return False
    states = branch(target.tree, root).get("state", {})
    return not states.get(parameter)


def _report_unplaced(context: PlanContext, path: KeyPath, in_model: bool, unfilled: Neighbours) -> None:
    """The model's and the optimizer's tensors are refused. All else is warned of, and kept in bridge.json."""
    source, target, problems = context.source, context.target, context.builder.problems
    assert target
    is_state = isinstance(source.leaves[path], LazyTensor) and (in_model or source.in_optimizer(path))
    if context.request.allow_unused or not is_state:
        context.drop_unplaced(path)
        return
    name, remedy = source.name(path), excluding(dotted(path))
    if in_model:
        near = unfilled.nearest(name)
        problems.add(name, f"like has no place for it. Add a Rule, or leave it out with {remedy}.{near}")
    elif target.torch_optimizers or target.optax is not None:
        problems.add(name, f"like's optimizer has no place for it. Leave it out with {remedy}.")
    else:
        roots = [*source.torch_optimizers, source.optax or ()]
        root = next(root for root in roots if is_under(path, root))
        section = dotted(root or path[:1])
        problems.add(section, f"like has no optimizer. Give it one, or leave this out with {excluding(section)}.")


def with_source_lists(like: Any, source: StateSections) -> Any:
    """A torch `like` whose lists of plain values are as long as the source's. Such a list is one value, as in DCP."""
    paths: set[KeyPath] = set()
    for path, leaf in source.leaves.items():
        paths.update(path[:depth] for depth, key in enumerate(path) if isinstance(key, Index))
        if isinstance(leaf, list | tuple):
            paths.add(path)
    lists = {dotted(path): branch(source.tree, path) for path in paths}
    return _resized(like, (), lists)


def _resized(node: Any, path: KeyPath, lists: Mapping[str, Any]) -> Any:
    if _is_plain_list(node):
        given: Any = lists.get(dotted(path))
        if _is_plain_list(given):
            return node if len(given) == len(node) else type(node)(given)
    pairs = children(node)
    if not pairs:
        return node
    return rebuild(node, [(key, _resized(child, (*path, key), lists)) for key, child in pairs])


def _is_plain_list(node: Any) -> bool:
    return type(node) in (list, tuple) and not any(isinstance(item, LazyTensor | Mapping) for item in node)


# What is left of `like`.


def fill_from_like(context: PlanContext, torch_slots: Mapping[KeyPath, str]) -> None:
    """Settle each entry of `like` that has no source: keep its value, leave it out, or report it.

    `torch_slots` has the parameter of each slot, if `like` has an optimizer in torch's shape.
    """
    source, target = context.source, context.target
    assert target
    model_names = target.names()
    own_names = {path: name for name, path in target.model.items()}  # without the copies
    slot_owners = dict(torch_slots)
    if target.optax is not None and context.rules:
        slot_owners |= {slot.path: slot.name for slot in optax_form.read(target).slots}
    sources = Neighbours(map(source.name, source.leaves))

    for path, leaf in context.builder.open_places():
        name = target.name(path)
        statement = context.skip_or_keep_for(target, [name, model_names.get(path) or slot_owners.get(path, "")])
        if _settle(context, path, leaf, statement):
            continue
        if isinstance(leaf, Refused):
            fault = f"like's entry {leaf.reason}. Add {one_sided('Skip', target.separator, name)}."
        elif statement:
            fault = "a Keep takes its value from like, where it is abstract. Give it a value there, or take it out."
        elif context.matcher.has_failed(model_names.get(path) or torch_slots.get(path, "")):
            continue  # its rule is among the problems
        else:
            kind = "Keep" if has_value(leaf) else "Skip"  # a Keep needs a value to keep
            remedy = one_sided(kind, target.separator, own_names.get(path, name))
            near = sources.nearest(name.replace(target.separator, source.separator))
            fault = f"like has it, and nothing fills it. Add a Rule, or {remedy}.{near}"
        context.builder.problems.add(name, fault)


def _settle(context: PlanContext, path: KeyPath, leaf: Any, statement: Skip | Keep | None) -> bool:
    """Keep an entry of `like` or leave it out, if either is allowed. Returns whether it was."""
    is_usable = not isinstance(leaf, Refused)
    if is_usable and has_value(leaf) and (statement or _needs_no_keep(context, path, leaf)):
        context.builder.keep(path, statement.reason if statement else "", statement)
        return True
    if isinstance(statement, Skip) or (statement and is_usable and context.request.undoing):
        context.builder.omit(path, statement)
        return True
    return False


def _needs_no_keep(context: PlanContext, path: KeyPath, leaf: Any) -> bool:
    if is_empty(leaf) or context.request.undoing or context.request.allow_missing:
        return True
    if context.request.clock and path[0] not in (MODEL, OPTIMIZER):  # the rest of a trainer's state is its own affair
        return True
    # JAX's state has nothing for torch's groups and other plain values.
    return not (context.from_torch or context.by_name or isinstance(leaf, LazyTensor))

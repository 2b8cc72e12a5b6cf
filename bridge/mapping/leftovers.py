"""Entries that no rule moves: they go by their names, are kept from `like`, or are refused."""

from collections.abc import Mapping
from typing import Any

from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, Path, branch, children, dotted, is_empty, rebuild
from bridge.core.values import Refused
from bridge.mapping.crossing import Crossing, Moved
from bridge.mapping.draft import has_value
from bridge.mapping.optimizers import optax_form
from bridge.mapping.optimizers.new_settings import new_setting
from bridge.mapping.rules import Skip
from bridge.mapping.sections import Side
from bridge.mapping.suggestions import Neighbours, one_sided


def _spellings(side: Side, path: Path) -> list[object]:
    """How a path may be matched, strictest first. A dotted name matches a nested path."""
    return [tuple(map(str, path)), *(".".join(map(str, form)) for form in (path, side.bare(path)))]


def pass_through(crossing: Crossing) -> None:
    """Send on what is left of the source."""
    source, draft = crossing.source, crossing.draft
    in_model = {path: name for name, path in source.model.items()}
    places = _open_places(crossing)
    unfilled = Neighbours(draft.name(path) for path, _ in draft.open_places())
    for path, leaf in source.leaves.items():
        if crossing.leave(path, *filter(None, [in_model.get(path)])) or isinstance(leaf, Refused):
            continue
        if crossing.target is None:
            place: Path | None = crossing.relocated(path)
        else:
            place = next((places[spelling] for spelling in _spellings(source, path) if spelling in places), None)
            place = _new_slot(crossing, path) if place is None else place
            place = new_setting(crossing, path) if place is None else place

        if place is None:
            _without_place(crossing, path, path in in_model, unfilled)
        elif isinstance(leaf, LazyTensor):
            crossing.put(place, Moved(leaf, [], leaf.dtype), [path], in_model=path in in_model)
        elif children(leaf) == []:
            draft.values[place] = leaf
        else:
            draft.sources[place] = [path]
            draft.put(place, leaf, source.name(path))


def _open_places(crossing: Crossing) -> dict[object, Path]:
    """The entries of `like` that a source entry may fill, by each of their spellings."""
    places: dict[object, Path] = {}
    if target := crossing.target:
        in_model = target.names()
        for path, wanted in crossing.draft.open_places():
            is_place = not is_empty(wanted) or (wanted is None and target.separator == ".")  # in JAX, None is no leaf
            if is_place and not crossing.statement(target, [target.name(path), in_model.get(path, "")]):
                places |= {spelling: path for spelling in _spellings(target, path) if spelling not in places}
    return places


def _new_slot(crossing: Crossing, path: Path) -> Path | None:
    """A slot's own path, if `like` has its optimizer there, with no state for its parameter yet."""
    source, target, root = crossing.source, crossing.target, path[:-3]
    assert target
    if not crossing.by_name or path[-3:-2] != ("state",) or root not in source.torch_optimizers:
        return None
    if root not in target.torch_optimizers or branch(target.tree, root).get("state", {}).get(path[-2]):
        return None
    if isinstance(leaf := source.leaves[path], LazyTensor):
        crossing.make_room(path, str(path[-2]), Moved(leaf, [], leaf.dtype))
    return path


def _without_place(crossing: Crossing, path: Path, in_model: bool, unfilled: Neighbours) -> None:
    """The model's and the optimizer's tensors are refused. All else is reported, and kept in bridge.json."""
    source, target, draft = crossing.source, crossing.target, crossing.draft
    assert target
    leaf, name = source.leaves[path], source.name(path)
    if crossing.request.partial or not (isinstance(leaf, LazyTensor) and (in_model or source.in_optimizer(path))):
        draft.drop(path, name, leaf, "stored", "like has no place for it")
        if not is_empty(leaf):
            draft.homeless.append(name)
    elif in_model:
        near = unfilled.nearest(name)
        draft.problems.add(
            name, f"like has no place for it. Add a Rule, or leave it out with {excluding(dotted(path))}.{near}"
        )
    elif target.torch_optimizers or target.optax is not None:
        draft.problems.add(name, f"like's optimizer has no place for it. Leave it out with {excluding(dotted(path))}.")
    else:
        roots = [*source.torch_optimizers, source.optax or ()]
        root = next(root for root in roots if path[: len(root)] == root)
        section = dotted(root or path[:1])
        draft.problems.add(section, f"like has no optimizer. Give it one, or leave this out with {excluding(section)}.")


def with_source_lists(like: Any, source: Side) -> Any:
    """A torch `like` whose lists of plain values are as long as the source's. Such a list is one value, as in DCP."""
    lists = {path[:at] for path in source.leaves for at, key in enumerate(path) if isinstance(key, Index)}
    lists |= {path for path, leaf in source.leaves.items() if isinstance(leaf, list | tuple)}
    given = {dotted(path): branch(source.tree, path) for path in lists}

    def is_plain(node: Any) -> bool:
        return type(node) in (list, tuple) and not any(isinstance(item, LazyTensor | Mapping) for item in node)

    def visit(path: Path, node: Any) -> Any:
        if is_plain(node) and is_plain(theirs := given.get(dotted(path))) and theirs is not None:
            return node if len(theirs) == len(node) else type(node)(theirs)
        pairs = children(node)
        return rebuild(node, [(key, visit((*path, key), child)) for key, child in pairs]) if pairs else node

    return visit((), like)


def fill_from_like(crossing: Crossing) -> None:
    """Settle each entry of `like` that has no source. Towards torch, its groups and other plain values need no Keep."""
    target, draft, undoing = crossing.target, crossing.draft, crossing.request.undoing
    keeps_plain = not (crossing.forward or crossing.by_name)
    assert target
    in_model = target.names()
    model = {path: name for name, path in target.model.items()}
    slot_names = dict(crossing.slot_names)
    if target.optax is not None and crossing.rules:
        slot_names |= {slot.path: slot.name for slot in optax_form.read(target).slots}
    sources = Neighbours(map(crossing.source.name, crossing.source.leaves))
    for path, leaf in draft.open_places():
        name = target.name(path)
        statement = crossing.statement(target, [name, in_model.get(path) or slot_names.get(path, "")])
        is_free = is_empty(leaf) or (keeps_plain and not isinstance(leaf, LazyTensor))
        if isinstance(leaf, Refused):
            if isinstance(statement, Skip):
                draft.omit(path, statement.reason)
            else:
                draft.problems.add(
                    name, f"like's entry {leaf.reason}. Add {one_sided('Skip', target.separator, name)}."
                )
        elif has_value(leaf) and (statement or is_free or undoing or crossing.request.lenient):
            draft.keep(path, statement.reason if statement else "")
        elif isinstance(statement, Skip) or (statement and undoing):
            draft.omit(path, statement.reason)
        elif statement:
            draft.problems.add(
                name,
                "a Keep takes its value from like, where it is abstract. Give it a value there, or take it out.",
            )
        elif not crossing.matcher.has_failed(in_model.get(path) or crossing.slot_names.get(path, "")):
            kind = "Keep" if has_value(leaf) else "Skip"  # a Keep needs a value to keep
            remedy = one_sided(kind, target.separator, model.get(path, name))
            near = sources.nearest(name.replace(target.separator, crossing.source.separator))
            draft.problems.add(name, f"like has it, and nothing fills it. Add a Rule, or {remedy}.{near}")

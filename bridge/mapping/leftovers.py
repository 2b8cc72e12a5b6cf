"""Entries that no rule moves: they go by their names, are kept from `like`, or are refused."""

from collections.abc import Mapping
from typing import Any

from bridge.core.errors import nearest
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, Path, branch, children, dotted, is_empty, rebuild
from bridge.core.values import Refused
from bridge.mapping.crossing import Crossing, Moved
from bridge.mapping.draft import has_value
from bridge.mapping.rules import Skip
from bridge.mapping.sections import Side


def _spellings(side: Side, path: Path) -> list[object]:
    """How a path may be matched, strictest first. A dotted name matches a nested path."""
    return [tuple(map(str, path)), *(".".join(map(str, form)) for form in (path, side.bare(path)))]


def _names(side: Side) -> dict[Path, str]:
    return {path: name for name, path in side.model.items()}


def pass_through(crossing: Crossing) -> None:
    """Send on what is left of the source."""
    source, target, draft = crossing.source, crossing.target, crossing.draft
    in_model, like_model = _names(source), _names(target) if target else {}
    places: dict[object, Path] = {}
    for path, wanted in draft.open_places():
        assert target
        is_place = not is_empty(wanted) or (wanted is None and target.separator == ".")  # in JAX, None is no leaf
        if is_place and not crossing.statement(target, [target.name(path), like_model.get(path, "")]):
            places |= {spelling: path for spelling in _spellings(target, path) if spelling not in places}
    pending = [path for path in source.leaves if not crossing.leave(path, *filter(None, [in_model.get(path)]))]

    for path in pending:
        leaf, name = source.leaves[path], source.name(path)
        place = (
            next((places[s] for s in _spellings(source, path) if s in places), None)
            if target
            else crossing.relocated(path)
        )
        if isinstance(leaf, Refused):
            continue
        if children(leaf) == [] and target is None:
            draft.values[crossing.relocated(path)] = leaf
            continue
        if (
            place is None
            and crossing.by_name
            and target
            and (place := _new_slot(source, target, path))
            and isinstance(leaf, LazyTensor)
        ):
            crossing.make_room(place, str(place[-2]), Moved(leaf, [], leaf.dtype))
        if place is not None:
            if isinstance(leaf, LazyTensor):
                crossing.put(place, Moved(leaf, [], leaf.dtype), [path], in_model=path in in_model)
            else:
                draft.put(place, leaf, name)
        elif (
            crossing.request.partial
            or not isinstance(leaf, LazyTensor)
            or not (path in in_model or source.in_optimizer(path))
        ):
            draft.drop(path, name, leaf, "stored", "like has no place for it")
            draft.homeless += [name] * (not is_empty(leaf))
        elif path in in_model:
            near = nearest(name, [target.name(path) for path, _ in draft.open_places()] if target else ())
            draft.problems.add(name, f"like has no place for it. Add a Rule or a Skip, or exclude it.{near}")
        elif target and (target.torch_optimizers or target.optax is not None):
            draft.problems.add(name, "like's optimizer has no place for it. Skip it, or exclude it.")
        else:
            section = source.name(source.optax or source.torch_optimizers[0])
            draft.problems.add(
                section, f"like has no optimizer. Give it one, or leave this out with --exclude '{section}'."
            )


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


def _new_slot(source: Side, target: Side, path: Path) -> Path | None:
    """A slot's own path, if `like` has its optimizer there, with no state for its parameter."""
    root = path[:-3]
    if path[-3:-2] != ("state",) or root not in source.torch_optimizers or root not in target.torch_optimizers:
        return None
    return None if branch(target.tree, root).get("state", {}).get(path[-2]) else path


def fill_from_like(crossing: Crossing) -> None:
    """Settle each entry of `like` that has no source. Towards torch, its groups and other plain values need no Keep."""
    target, draft, undoing = crossing.target, crossing.draft, crossing.request.undoing
    lenient = not (crossing.forward or crossing.by_name)
    assert target
    in_model = _names(target)
    sources = [crossing.source.name(path) for path in crossing.source.leaves]
    for path, leaf in draft.open_places():
        name = target.name(path)
        statement = crossing.statement(target, [name, in_model.get(path) or crossing.slot_names.get(path, "")])
        if isinstance(leaf, Refused):
            if not isinstance(statement, Skip):
                draft.problems.add(name, f"like's entry {leaf.reason}. Skip it.")
        elif has_value(leaf) and (
            statement
            or is_empty(leaf)
            or undoing
            or crossing.request.lenient
            or (lenient and not isinstance(leaf, LazyTensor))
        ):
            draft.keep(path, statement.reason if statement else "")
        elif isinstance(statement, Skip) or (statement and undoing):
            draft.omit(path, statement.reason)
        elif statement:
            draft.problems.add(
                name,
                "a Keep takes its value from like, where it is abstract. Give it a value there, or take it out.",
            )
        elif not crossing.matcher.has_failed(in_model.get(path) or crossing.slot_names.get(path, "")):
            word = "jax" if target.separator == "/" else "torch"
            near = nearest(name.replace(target.separator, crossing.source.separator), sources)
            draft.problems.add(
                name,
                f'like has it, and nothing fills it. Add a Rule, or Keep({word}="{in_model.get(path, name)}").{near}',
            )

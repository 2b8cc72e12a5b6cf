"""Further trees with the model's names, such as an EMA: plans those that Sections list, and names the others."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from bridge.core.box import Shape
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, dotted
from bridge.planning import weights
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.torch_form import TorchState
from bridge.planning.sections import StateSections
from bridge.rules.bound_rules import BoundRule


def plan_listed(context: PlanContext) -> None:
    """Move each listed copy as the model was moved. Where `like` lacks one, it is an entry with no place."""
    request = context.request
    for places in context.sections.copies:
        source = context.source.copies.get(places)
        target = context.target.copies.get(places) if context.target else None
        if source is None:
            if not request.undoing and request.selection.takes_all:
                place = places[0] if context.from_torch else places[1]
                context.builder.warn(f"Sections lists a copy of the model at {place}, and the source has none there.")
        elif target or context.target is None:
            weights.plan_model(context.for_copy(places, source, target), TorchState({}))


def warn_of_unlisted(context: PlanContext, passed: Iterable[KeyPath]) -> None:
    """Say which of the source's entries that the rules `passed` by look like the model that the rules have changed."""
    source, builder = context.source, context.builder
    tensors = [path for path in passed if isinstance(source.leaves[path], LazyTensor) and not source.in_optimizer(path)]
    if context.request.undoing or not tensors:  # an undo takes them back as they came
        return
    changed = _source_shapes(move for move in context.model_rules if _rearranges(move) or move.renames)
    found = _lookalikes(source, tensors, changed)
    landed = {origin: path for path, origins in builder.sources.items() if path in builder.values for origin in origins}
    if found:
        _name_by_names(
            context, {place: {landed[path] for path in paths if path in landed} for place, paths in found.items()}
        )
    named = {path for paths in found.values() for path in paths}
    _name_by_shapes(context, [path for path in tensors if path in landed and path not in named])


def _name_by_names(context: PlanContext, arrivals: Mapping[str, set[KeyPath]]) -> None:
    """`arrivals` has where the tensors of each copy went, if anywhere. Each message lists all the copies at once."""
    builder, in_like = context.builder, _lookalikes_in_like(context)
    unfilled = [place for place, paths in in_like.items() if not builder.values.keys() >= set(paths)]
    partners: dict[str, str | None] = {}  # each copy's place in like
    for place, paths in arrivals.items():
        if paths:
            partners[place] = next((other for other, theirs in in_like.items() if paths.intersection(theirs)), None)
        elif place in unfilled:
            partners[place] = place
    spare = [place for place in unfilled if place not in partners.values()]
    unpaired = [place for place in arrivals if place not in partners]
    partners.update(zip(unpaired, spare, strict=False))
    pairs = {place: other or place for place, other in partners.items()}
    remedy = f"To convert it too, add {_listing(context, pairs)}"
    if unpaired and spare and len(unpaired) + len(spare) > 2:
        remedy += ", after checking which copy goes with which"
    fault = "has the model's names, but the rules apply only to the model, so it keeps its old names and layouts."
    for place, partner in partners.items():
        if builder.problems and partner in unfilled:
            builder.problems.add(place, f"it {fault} {remedy}.")
        elif context.target and partner is None:
            builder.warn(f"{place} {fault} {remedy}, and give it the model's new names in like.")
        elif arrivals[place]:
            builder.warn(f"{place} {fault} {remedy}.")


def _rearranges(move: BoundRule) -> bool:
    return bool(move.layout) or move.changes_values()


def _source_shapes(moves: Iterable[BoundRule]) -> dict[str, Shape]:
    return {name: shape for move in moves for name, shape in move.source_shapes.items()}


def _lookalikes_in_like(context: PlanContext) -> dict[str, list[KeyPath]]:
    target = context.target
    if target is None:
        return {}
    claimed = target.names()
    others = [path for path in target.leaves if path not in claimed]
    free = [path for path in others if not context.skip_or_keep_for(target, [target.name(path)])]
    return _lookalikes(target, free, weights.template_shapes(target))


def _lookalikes(side: StateSections, paths: Iterable[KeyPath], shapes: Mapping[str, Shape]) -> dict[str, list[KeyPath]]:
    """The tensors that have one of the model's names and its shape, by the place of the tree that they are in."""
    found: dict[str, list[KeyPath]] = {}
    for path in paths:
        leaf = side.leaves[path]
        if not isinstance(leaf, LazyTensor) or side.in_optimizer(path):
            continue
        for place, name in _splits(side, path):
            if shapes.get(name) == leaf.shape:
                found.setdefault(place.removesuffix("/params") if side.collections else place, []).append(path)
                break
    return found


def _splits(side: StateSections, path: KeyPath) -> Iterator[tuple[str, str]]:
    """Each way to read `path` as a place, spelled as in Sections, and a name there. The longest name comes first."""
    keys = [str(key) for key in side.bare(path)]
    for depth, key in enumerate(keys):
        if depth:
            yield "/".join(keys[:depth]), side.separator.join(keys[depth:])
        for dot in re.finditer(r"\.", key):
            prefix, rest = key[: dot.end()], key[dot.end() :]
            yield "/".join([*keys[:depth], prefix]), side.separator.join([rest, *keys[depth + 1 :]])


def _listing(context: PlanContext, partners: Mapping[str, str]) -> str:
    """The Sections that list these copies, each with its place in the destination, and those already listed."""
    copies = []
    for source, target in partners.items():
        if context.from_torch and context.target is None and not context.stays_flat:
            target = target.removesuffix(".").replace(".", "/")
        copies.append((source, target) if context.from_torch else (target, source))
    kept = [pair for pair in context.sections.copies if pair[0 if context.from_torch else 1] not in partners]
    pairs = [f"({json.dumps(torch)}, {json.dumps(jax)})" for torch, jax in (*kept, *copies)]
    return f"Sections(copies=[{', '.join(pairs)}])"


def _name_by_shapes(context: PlanContext, paths: Iterable[KeyPath]) -> None:
    """Some trainers keep their average as a list, which has the model's shapes and none of its names."""
    rearranged = set(_source_shapes(filter(_rearranges, context.model_rules)).values())
    depth = max(len(context.source.root), 1)
    branches: dict[KeyPath, set[Shape]] = {}
    for path in paths:
        branches.setdefault(path[:depth], set()).add(context.source.leaves[path].shape)
    for branch, shapes in branches.items():
        if rearranged and rearranged <= shapes:
            context.builder.warn(
                f"{dotted(branch)} has the model's shapes under other names, so no rule applies to it and it keeps its "
                "old layouts. If it is a copy of the model, give it the model's names and list it in Sections' copies."
            )

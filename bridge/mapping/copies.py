"""Further trees with the model's names, such as an EMA: plans those that Sections list, and names the others."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from bridge.core.box import Shape
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Path, dotted
from bridge.mapping import weights
from bridge.mapping.crossing import Crossing
from bridge.mapping.moves import Move
from bridge.mapping.optimizers.torch_form import TorchState
from bridge.mapping.rules import Rules, Tie, of_kind
from bridge.mapping.sections import Side


def plan(crossing: Crossing) -> None:
    """Move each listed copy as the model was moved. Where `like` lacks one, it is an entry with no place."""
    request = crossing.request
    for places in crossing.sections.copies:
        source = crossing.source.copies.get(places)
        target = crossing.target.copies.get(places) if crossing.target else None
        if source is None:
            if not request.undoing and request.selection.takes_all:
                place = places[0] if crossing.forward else places[1]
                crossing.draft.warn(f"Sections lists a copy of the model at {place}, and the source has none there.")
        elif target or crossing.target is None:
            weights.plan_model(_crossing_of(crossing, places, source, target), TorchState({}))


def _crossing_of(model: Crossing, places: tuple[str, str], source: Side, target: Side | None) -> Crossing:
    """The model's crossing, turned on a copy. It shares the draft, and the ties that were found to hold."""
    ties = [
        replace(tie, optional=False)
        for tie in of_kind(model.rules, Tie)
        if tie.torch in model.aliases or not tie.optional
    ]
    names = {*model.source.model, *(tie.torch for tie in ties)}
    known = {name: path for name, path in source.model.items() if name in names or model.matcher.takes(name)}
    crossing = copy.copy(model)
    crossing.source = replace(source, model=known)  # what else it holds, such as its decay, passes through
    crossing.target = target
    crossing.sections = replace(model.sections, model=places)
    crossing.rules = Rules([*(statement for statement in model.rules if not isinstance(statement, Tie)), *ties])
    crossing.aliases = {}
    return crossing


def name_unlisted(crossing: Crossing, passed: Iterable[Path]) -> None:
    """Say which of the source's entries that the rules `passed` by look like the model that the rules have changed."""
    source, draft = crossing.source, crossing.draft
    tensors = [path for path in passed if isinstance(source.leaves[path], LazyTensor) and not source.in_optimizer(path)]
    if crossing.request.undoing or not tensors:  # an undo takes them back as they came
        return
    changed = _source_shapes(move for move in crossing.moves if _rearranges(move) or move.renames)
    found = _lookalikes(source, tensors, changed)
    landed = {origin: path for path, origins in draft.sources.items() if path in draft.values for origin in origins}
    if found:
        _name_by_names(
            crossing, {place: {landed[path] for path in paths if path in landed} for place, paths in found.items()}
        )
    named = {path for paths in found.values() for path in paths}
    _name_by_shapes(crossing, [path for path in tensors if path in landed and path not in named])


def _name_by_names(crossing: Crossing, arrivals: Mapping[str, set[Path]]) -> None:
    """`arrivals` has where the tensors of each copy went, if anywhere. Each message lists all the copies at once."""
    draft, in_like = crossing.draft, _lookalikes_in_like(crossing)
    unfilled = [place for place, paths in in_like.items() if not draft.values.keys() >= set(paths)]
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
    remedy = f"To convert it too, add {_listing(crossing, pairs)}"
    if unpaired and spare and len(unpaired) + len(spare) > 2:
        remedy += ", after checking which copy goes with which"
    fault = "has the model's names, but the rules apply only to the model, so it keeps its old names and layouts."
    for place, partner in partners.items():
        if draft.problems and partner in unfilled:
            draft.problems.add(place, f"it {fault} {remedy}.")
        elif crossing.target and partner is None:
            draft.warn(f"{place} {fault} {remedy}, and give it the model's new names in like.")
        elif arrivals[place]:
            draft.warn(f"{place} {fault} {remedy}.")


def _rearranges(move: Move) -> bool:
    return bool(move.layout) or move.changes_values()


def _source_shapes(moves: Iterable[Move]) -> dict[str, Shape]:
    return {name: shape for move in moves for name, shape in move.source_shapes.items()}


def _lookalikes_in_like(crossing: Crossing) -> dict[str, list[Path]]:
    target = crossing.target
    if target is None:
        return {}
    claimed = target.names()
    others = [path for path in target.leaves if path not in claimed]
    free = [path for path in others if not crossing.statement(target, [target.name(path)])]
    return _lookalikes(target, free, weights.template_shapes(target))


def _lookalikes(side: Side, paths: Iterable[Path], shapes: Mapping[str, Shape]) -> dict[str, list[Path]]:
    """The tensors that have one of the model's names and its shape, by the place of the tree that they are in."""
    found: dict[str, list[Path]] = {}
    for path in paths:
        leaf = side.leaves[path]
        if not isinstance(leaf, LazyTensor) or side.in_optimizer(path):
            continue
        for place, name in _splits(side, path):
            if shapes.get(name) == leaf.shape:
                found.setdefault(place.removesuffix("/params") if side.collections else place, []).append(path)
                break
    return found


def _splits(side: Side, path: Path) -> Iterator[tuple[str, str]]:
    """Each way to read `path` as a place, spelled as in Sections, and a name there. The longest name comes first."""
    keys = [str(key) for key in side.bare(path)]
    for depth, key in enumerate(keys):
        if depth:
            yield "/".join(keys[:depth]), side.separator.join(keys[depth:])
        for dot in re.finditer(r"\.", key):
            prefix, rest = key[: dot.end()], key[dot.end() :]
            yield "/".join([*keys[:depth], prefix]), side.separator.join([rest, *keys[depth + 1 :]])


def _listing(crossing: Crossing, partners: Mapping[str, str]) -> str:
    """The Sections that list these copies, each with its place in the destination, and those already listed."""
    copies = []
    for source, target in partners.items():
        if crossing.forward and crossing.target is None and not crossing.stays_flat:
            target = target.removesuffix(".").replace(".", "/")
        copies.append((source, target) if crossing.forward else (target, source))
    kept = [pair for pair in crossing.sections.copies if pair[0 if crossing.forward else 1] not in partners]
    pairs = [f"({json.dumps(torch)}, {json.dumps(jax)})" for torch, jax in (*kept, *copies)]
    return f"Sections(copies=[{', '.join(pairs)}])"


def _name_by_shapes(crossing: Crossing, paths: Iterable[Path]) -> None:
    """Some trainers keep their average as a list, which has the model's shapes and none of its names."""
    rearranged = set(_source_shapes(filter(_rearranges, crossing.moves)).values())
    depth = max(len(crossing.source.root), 1)
    branches: dict[Path, set[Shape]] = {}
    for path in paths:
        branches.setdefault(path[:depth], set()).add(crossing.source.leaves[path].shape)
    for branch, shapes in branches.items():
        if rearranged and rearranged <= shapes:
            crossing.draft.warn(
                f"{dotted(branch)} has the model's shapes under other names, so no rule applies to it and it keeps its "
                "old layouts. If it is a copy of the model, give it the model's names and list it in Sections' copies."
            )

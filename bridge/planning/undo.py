"""Plans the way back that bridge.json holds, and carries it over to a copy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError
from bridge.core.globs import glob_for
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.text import folded_lines
from bridge.core.tree import DROP, KeyPath, dotted, flatten, is_empty, walk
from bridge.planning import exclusions
from bridge.planning.attempts import sides
from bridge.planning.planner import Planned, best_attempt, make_plan
from bridge.planning.provenance import Provenance
from bridge.planning.request import Direction, Request
from bridge.planning.selection import Selection
from bridge.rules.statements import from_data


def _request(origin: Provenance) -> Request:
    direction = Direction.TO_JAX if origin.direction == "to_torch" else Direction.TO_TORCH
    return Request(direction, like=origin.tree, rules=from_data(origin.rules), sizes=origin.sizes, undoing=True)


def undo(tree: Any, origin: Provenance, selection: Selection, lr: Any, dtype: np.dtype | None) -> Planned:
    """The source that `tree` was converted from.

    The caller applies `selection` to the result, by the result's names. Here it serves for the `exclude` globs that
    match only the names in `tree`, and to get past a fault in what is not wanted anyway.
    """
    unmatched = selection.idle_excludes(map(dotted, flatten(origin.tree)))
    idle = Selection(exclude=unmatched).idle_excludes(map(dotted, flatten(tree)))
    own = [glob for glob in unmatched if glob not in idle]
    request = replace(_request(origin), selection=Selection(exclude=own), lr=lr, dtype=dtype)
    try:
        return make_plan(tree, request)
    except BridgeError:
        if selection.takes_all or not (unneeded := _unneeded(tree, request, selection)):
            raise
    return make_plan(tree, replace(request, selection=Selection(exclude=[*own, *unneeded])))


def _unneeded(tree: Any, request: Request, selection: Selection) -> Sequence[str]:
    """Globs for the entries of `tree` that make nothing but what `selection` leaves out."""
    context = best_attempt(tree, request)
    source, target = context.source, context.target
    assert target
    matcher = None if context.by_name else context.matcher.reversed()
    wanted = {path for path in target.leaves if selection.takes(dotted(path))}
    unwanted = target.leaves.keys() - wanted
    needed = exclusions.counterparts(wanted, target, source, matcher)
    unneeded = exclusions.counterparts(unwanted, target, source, matcher) - needed
    return folded_lines(glob_for(dotted(path)) for path in source.leaves if path in unneeded)


def for_copy(tree: Any, origin: Provenance, copy: Any) -> Provenance | None:
    """The way back from `copy`, which is `tree` with some entries left out or cast. None if there is no such way."""
    try:
        sources = make_plan(tree, _request(origin)).sources
        narrowed = _narrowed(origin, sources, flatten(tree), flatten(copy))
        if narrowed:
            make_plan(copy, _request(narrowed))
    except BridgeError:  # as where part of a fused tensor is left out
        return None
    return narrowed


def _narrowed(
    origin: Provenance,
    sources: Mapping[KeyPath, Sequence[KeyPath]],
    before: Mapping[KeyPath, Any],
    after: Mapping[KeyPath, Any],
) -> Provenance | None:
    """`origin`, with each entry left out or cast as its `sources` are."""
    left_out = {path for path, leaf in before.items() if not is_empty(leaf) and is_empty(after.get(path))}
    dropped = {path for path, paths in sources.items() if left_out.issuperset(paths)}
    home = sides(origin.tree, origin.direction == "to_torch", _request(origin), strict=False)[0]
    slots = set(filter(home.in_optimizer, sources))
    if slots & dropped:
        if not dropped.issuperset(path for path in slots if isinstance(home.leaves[path], LazyTensor)):
            return None
        # Its steps and settings are in bridge.json, and would pass for a whole optimizer.
        dropped.update(path for path in home.leaves if home.in_optimizer(path) or home.is_optax_step(path))
    recast: dict[LazyTensor, LazyTensor] = {}  # so that tied entries stay tied

    def outline(path: KeyPath, leaf: Any) -> Any:
        if path in dropped:
            return DROP
        if path in sources and isinstance(leaf, LazyTensor) and not home.in_optimizer(path):
            old, new = before[sources[path][0]], after.get(sources[path][0])
            if isinstance(new, LazyTensor) and new.dtype != old.dtype:
                return recast.setdefault(leaf, AbstractTensor(leaf.shape, new.dtype).in_role(leaf.role))
        return leaf

    return replace(origin, tree=walk(outline, origin.tree))

"""What `exclude` means for `like`: an entry whose source was excluded is treated as if a Skip covered it."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from bridge.core.globs import glob_for, matches
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted, is_empty
from bridge.planning.attempts import sides
from bridge.planning.context import PlanContext
from bridge.planning.request import Request
from bridge.planning.rows import Status
from bridge.planning.sections import Framework, StateSections
from bridge.planning.selection import without
from bridge.rules.binding import Matcher
from bridge.rules.statements import Rules, Skip

_REASON = "its source is excluded"


def relaxed(context: PlanContext, unexcluded: Any) -> Request | None:
    """The request of a failed `context`, no longer asking for what only the `unexcluded` source could fill."""
    request, target = context.request, context.target
    if target is None:
        return None
    whole = _reading_like(context.source, unexcluded, request)
    excluded = {path for path, leaf in whole.leaves.items() if context.source.leaves.get(path) is not leaf}
    vacated = counterparts(excluded, whole, target, None if context.by_name else context.matcher)
    vacated |= {path for path in target.leaves if matches(dotted(path), request.selection.exclude)}
    names = [target.name(path) for path in target.leaves if path in vacated and _is_open(context, path)]
    if not context.by_name:  # a Skip of a parameter's name covers its slots
        names += context.matcher.made_from(_owners(excluded, whole), target.model)
    if not names:
        return None
    word = str(target.framework)
    skips = [Skip(**{word: glob}, reason=_REASON) for glob in folded_lines(map(glob_for, names))]
    like = without(request.like, vacated) if request.undoing else request.like
    return replace(request, like=like, rules=Rules([*request.rules, *skips]), implied_skips=skips)


def _is_open(context: PlanContext, path: KeyPath) -> bool:
    assert context.target
    return path not in context.builder.sources and not is_empty(context.target.leaves[path])


def _reading_like(side: StateSections, tree: Any, request: Request) -> StateSections:
    detect_sections = sides(tree, side.framework is Framework.JAX, request, strict=False)
    alike = (other for other in detect_sections if (other.root, other.collections) == (side.root, side.collections))
    return next(alike, detect_sections[0])


def _owners(paths: Iterable[KeyPath], side: StateSections) -> set[str]:
    """The parameters that have a slot among `paths`. A slot's path holds its parameter's name."""
    names = {name.replace("/", "."): name for name in side.model}
    owners = set()
    for path in filter(side.in_optimizer, paths):
        steps = dotted(path).split(".")
        runs = [".".join(steps[start:stop]) for start in range(len(steps)) for stop in range(start + 1, len(steps) + 1)]
        if known := [run for run in runs if run in names]:
            owners.add(names[max(known, key=len)])
    return owners


def counterparts(
    paths: Collection[KeyPath], side: StateSections, other: StateSections, matcher: Matcher | None
) -> set[KeyPath]:
    """The entries of `other` that those of `side` at `paths` go to: by `matcher` in a model, and else by name."""
    ruled = side.names() if matcher else {}
    spellings = {dotted(side.bare(path)) for path in paths if path not in ruled}
    found = {path for path in other.leaves if dotted(other.bare(path)) in spellings}
    if matcher is None:
        return found
    copies = [(side.copies[places], other.copies[places]) for places in side.copies.keys() & other.copies.keys()]
    for ours, theirs in [(side, other), *copies]:
        names = [name for name, path in ours.model.items() if path in paths]
        found.update(theirs.model[name] for name in matcher.made_from(names, theirs.model))
    optimizer = [path for path in side.leaves if side.in_optimizer(path) and not is_empty(side.leaves[path])]
    if optimizer and all(path in paths for path in optimizer):
        found.update(path for path in other.leaves if other.in_optimizer(path) or other.is_optax_step(path))
    return found


def notes(context: PlanContext) -> list[str]:
    """What became of the entries of `like` that `relaxed` gave up."""
    outcomes = {Status.KEPT: "keep the values that like has", Status.SKIPPED: "get no values, since like has none"}
    given_up = [row.entry for row in context.builder.rows if row.statement in context.request.implied_skips]
    lines = []
    for status, outcome in outcomes.items():
        if names := [row.destination for row in given_up if row.destination and row.status == status]:
            lines.append(f"With their sources excluded, these {outcome}: {listed(folded_lines(names))}.")
    return lines

"""What `exclude` means for `like`: an entry whose source was excluded is treated as if a Skip covered it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from bridge.core.globs import glob_for, matches
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted, is_empty
from bridge.planning.context import PlanContext
from bridge.planning.request import Request
from bridge.planning.rows import Status
from bridge.planning.sections import Framework, StateSections
from bridge.planning.selection import without
from bridge.rules.binding import Matcher
from bridge.rules.rule_lists import Rules
from bridge.rules.statements import Skip

_REASON = "its source is excluded"
_OUTCOMES = {
    Status.KEPT: "keep the values that like has",
    Status.SKIPPED: "get no values, since like has none",
}


def relaxed(context: PlanContext, unexcluded: Any) -> Request | None:
    """The request of a failed `context`, no longer asking for what only the `unexcluded` source could fill.

    It is None if there is nothing of the kind.
    """
    request, source, target = context.request, context.source, context.target
    if target is None:
        return None
    whole = request.detect_as(source, unexcluded, strict=False)
    excluded = {path for path, leaf in whole.leaves.items() if source.leaves.get(path) is not leaf}
    matcher = None if context.by_name else context.matcher
    vacated = counterparts(excluded, whole, target, matcher)
    vacated.update(path for path in target.leaves if matches(dotted(path), request.selection.exclude))

    names = []
    for path, leaf in target.leaves.items():
        if path in vacated and path not in context.builder.sources and not is_empty(leaf):
            names.append(target.name(path))
    if matcher:  # a Skip of a parameter's name covers its slots
        names += matcher.made_from(_owners(excluded, whole), target.model)
    if not names:
        return None

    skips = [_skip(glob, target.framework) for glob in folded_lines(map(glob_for, names))]
    like = without(request.like, vacated) if request.undoing else request.like
    given = Rules([*request.given_rules, *skips]) if request.given_rules else None
    return replace(request, like=like, rules=Rules([*request.rules, *skips]), given_rules=given, implied_skips=skips)


def counterparts(
    paths: Collection[KeyPath], side: StateSections, other: StateSections, matcher: Matcher | None
) -> set[KeyPath]:
    """The entries of `other` that those of `side` at `paths` go to: by `matcher` in a model, and else by name."""
    in_models = side.names() if matcher else {}
    spellings = {dotted(side.bare(path)) for path in paths if path not in in_models}
    reached = {path for path in other.leaves if dotted(other.bare(path)) in spellings}
    if matcher is None:
        return reached

    models = [(side, other)]
    for places in side.copies.keys() & other.copies.keys():
        models.append((side.copies[places], other.copies[places]))
    for ours, theirs in models:
        names = [name for name, path in ours.model.items() if path in paths]
        reached.update(theirs.model[name] for name in matcher.made_from(names, theirs.model))

    optimizer = [path for path, leaf in side.leaves.items() if side.in_optimizer(path) and not is_empty(leaf)]
    if optimizer and all(path in paths for path in optimizer):
        reached.update(path for path in other.leaves if other.in_optimizer(path) or other.is_optax_step(path))
    return reached


def warnings(context: PlanContext) -> list[str]:
    """What became of the entries of `like` that `relaxed` gave up."""
    implied = context.request.implied_skips
    given_up = [row.entry for row in context.builder.rows if row.statement and row.statement in implied]
    lines = []
    for status, outcome in _OUTCOMES.items():
        names = [entry.destination for entry in given_up if entry.destination and entry.status == status]
        if names:
            lines.append(f"With their sources excluded, these {outcome}: {listed(folded_lines(names))}.")
    return lines


def _skip(glob: str, framework: Framework) -> Skip:
    if framework is Framework.JAX:
        return Skip(jax=glob, reason=_REASON)
    return Skip(torch=glob, reason=_REASON)


def _owners(paths: Iterable[KeyPath], side: StateSections) -> set[str]:
    """The parameters that have a slot among `paths`. A slot's path holds its parameter's name."""
    names = {name.replace("/", "."): name for name in side.model}
    owners = set()
    for path in filter(side.in_optimizer, paths):
        known = [run for run in _runs_of_steps(path) if run in names]
        if known:
            owners.add(names[max(known, key=len)])
    return owners


def _runs_of_steps(path: KeyPath) -> Iterator[str]:
    steps = dotted(path).split(".")
    for start in range(len(steps)):
        for stop in range(start + 1, len(steps) + 1):
            yield ".".join(steps[start:stop])

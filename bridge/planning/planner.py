"""The one planner: from a tree of lazy tensors to another, complete before any data moves."""

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core import dtypes
from bridge.core.remedies import excluding, option
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import DROP, KeyPath, dotted, flatten, is_empty, nest, walk
from bridge.core.values import Refused
from bridge.optimizers.algorithms import BOOKKEEPING
from bridge.planning import exclusions
from bridge.planning.attempts import attempts
from bridge.planning.casts import Roles
from bridge.planning.context import PlanContext
from bridge.planning.provenance import Provenance
from bridge.planning.request import NO_LIKE, Request
from bridge.planning.rows import Row, Status, describe
from bridge.planning.sections import StateSections
from bridge.reports.results import Entry
from bridge.rules.statements import as_data


@dataclass(frozen=True)
class Planned:
    tree: Any
    rows: list[Row]
    notes: list[str]
    targets: Mapping[KeyPath, Any] = field(default_factory=dict)  # what `like` has at each path of the tree
    origin: Provenance | None = None
    remarks: Sequence[str] = ()  # what the user asked for, and needs no warning of
    count: int | None = None  # the optimizer's steps
    sources: Mapping[KeyPath, Sequence[KeyPath]] = field(default_factory=dict)  # the source's entries behind each path

    @property
    def entries(self) -> list[Entry]:
        return [row.entry for row in self.rows]

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tree's tensors, by dotted name."""
        return {dotted(path): leaf for path, leaf in flatten(self.tree).items() if isinstance(leaf, LazyTensor)}

    def remedy(self, path: KeyPath) -> str:
        """How to do without the entry at `path`. Selection goes by the source's names, and not the destination's."""
        if path not in self.sources:
            return "Take it out of like." if path in self.targets else f"Leave it out with {excluding(dotted(path))}."
        return f"Leave it out with {excluding(*folded_lines(map(dotted, self.sources[path])))}."


def _tried(tree: Any, request: Request) -> list[PlanContext]:
    """The attempts, up to the first that has no problems."""
    tried = []
    for context in attempts(tree, request):
        request.selection.check(tree, context.builder.problems, ignore=context.skipped)
        tried.append(context)
        if not context.builder.problems:
            break
    return tried


def _best(tried: Sequence[PlanContext]) -> PlanContext:
    """Where all fail, the reading that got furthest is the one that the user meant."""
    if not tried[-1].builder.problems:
        return tried[-1]
    return max(tried, key=lambda attempt: (attempt.builder.placed, -len(attempt.builder.problems)))


def best_attempt(tree: Any, request: Request) -> PlanContext:
    return _best(_tried(tree, request))


def _past_exclusions(whole: Any, tree: Any, request: Request) -> PlanContext:
    """The best attempt at the selected `tree`. If `like` misses what was excluded from the `whole`, it does without."""
    tried = _tried(tree, request)
    if not tried[-1].builder.problems or not request.selection.exclude:
        return _best(tried)
    unexcluded, _, _ = replace(request.selection, exclude=()).apply(whole)
    for failed in list(tried):
        if relaxed := exclusions.relaxed(failed, unexcluded):
            tried += _tried(tree, relaxed)
            if not tried[-1].builder.problems:
                break
    return _best(tried)


def make_plan(tree: Any, request: Request) -> Planned:
    """Raises with every problem at once."""
    if request.dtype is not None or request.like is not NO_LIKE:
        roles = Roles.of(flatten(tree), request.selection.dotted_prefix, with_moments=request.dtype is not None)
        request = replace(request, roles=roles)
    elsewhere = list(request.earlier_names)
    if request.selection.exclude and request.like is not NO_LIKE:
        elsewhere += map(dotted, flatten(request.like))
    selected, left_out, notes = request.selection.apply(tree, elsewhere)
    context = _past_exclusions(tree, selected, request)
    builder = context.builder
    if not builder.problems:
        if not request.undoing:
            _check_dtype(context)
        builder.probe_casts()
    builder.problems.raise_any()

    unselected = [
        Row(describe(name, None, Status.SKIPPED, leaf, note="not selected"))
        for name, leaf in left_out.items()
        if not is_empty(leaf)
    ]
    if unplaced := [
        context.source.name(p) for p in context.unplaced if _is_missed(context.source.bare(p), context.target)
    ]:
        notes.append(f"The destination has no place for {listed(folded_lines(unplaced), 4)}.")
    if not request.undoing:
        notes += exclusions.notes(context)
    notes += context.casts.notes(builder.values, builder.sources)
    if context.stays_flat and context.source.torch_optimizers and any(move.renames for move in context.model_rules):
        notes.append("The optimizer's state is renamed with the model, but its param_groups still list the old names.")
    reasons = Counter(
        row.note
        for row in (row.entry for row in builder.rows)
        if row.status == Status.SKIPPED and row.note and row.source
    )
    remarks = [f"Skipped {count}: {reason}." for reason, count in reasons.items()]
    if request.lr is not None and not context.is_lr_used:
        notes.append("lr was not used: it applies only where Optax's state goes to torch.")
    mapped = (request.rules or request.like is not NO_LIKE) and not request.undoing
    origin = _origin(context) if mapped else None
    return Planned(
        _result(context),
        [*builder.rows, *unselected],
        notes + builder.warnings,
        builder.like,
        origin,
        remarks,
        context.count,
        builder.sources,
    )


def _is_missed(path: KeyPath, target: StateSections | None) -> bool:
    """Whether an entry with no place is worth a warning. Optax keeps torch's settings in its transformation."""
    steps = [step for key in path for step in re.split(r"[./]", str(key))]
    if "param_groups" not in steps:
        return True
    has_groups = target is not None and bool(target.torch_optimizers)
    return has_groups and not any(step in BOOKKEEPING for step in steps[-2:])


def _check_dtype(context: PlanContext) -> None:
    builder, dtype = context.builder, context.request.dtype
    if dtype is not None and not any(
        row.dtype == dtypes.name_of(dtype) for row in (row.entry for row in builder.rows) if row.destination
    ):
        if context.casts.has_spared:
            return builder.warn(
                f"{option('dtype', dtypes.name_of(dtype))} casts nothing: the selection has no weights."
            )
        if context.target is None:
            fault = "it casts the model's floating-point tensors, and the selection has none."
        else:
            fault = f"like decides the dtypes, and has no {dtypes.name_of(dtype)} tensor. Change like, or drop dtype."
        builder.problems.add("dtype", fault)


def _result(context: PlanContext) -> Any:
    values = context.builder.values
    if context.target is None and not context.by_name:
        return nest(values)
    template_side = context.target or context.source

    def fill(path: KeyPath, leaf: Any) -> Any:
        value = values.get(path, DROP)
        return copy.copy(value) if is_empty(value) else value

    tree = walk(fill, template_side.tree)
    for path, value in values.items():
        if path not in template_side.leaves:  # state that a fresh optimizer did not have yet
            node = tree
            for key in path[:-1]:
                node = node.setdefault(key, {}) if isinstance(node, dict) else node[key]
            node[path[-1]] = value
    return tree


def _origin(context: PlanContext) -> Provenance:
    request, builder = context.request, context.builder
    outlines: dict[LazyTensor, LazyTensor] = {}

    def outline(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Refused) or (path in context.skipped and not isinstance(leaf, LazyTensor)):
            return DROP
        if not isinstance(leaf, LazyTensor) or builder.is_remembered(path):
            return leaf
        return outlines.setdefault(leaf, AbstractTensor(leaf.shape, context.dtype_after_cast(leaf)).in_role(leaf.role))

    asked = str(as_data(request.rules))
    sizes = {name: size for name, size in context.sizes.items() if repr(name) in asked}
    direction = ("to_jax" if context.from_torch else "to_torch") if request.direction.changes_framework else None
    return Provenance(
        direction, as_data(request.rules), sizes, request.like is not NO_LIKE, walk(outline, context.source.tree)
    )

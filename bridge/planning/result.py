"""A finished plan, and how it is put together from what the builder has collected."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core.remedies import excluding
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.text import folded_lines
from bridge.core.tree import DROP, KeyPath, dotted, flatten, is_empty, nest, walk
from bridge.core.values import Refused
from bridge.planning import found_copies, notices
from bridge.planning.context import PlanContext
from bridge.planning.provenance import Provenance
from bridge.planning.request import Direction
from bridge.planning.rows import Row, Status, describe
from bridge.planning.selection import Selected
from bridge.reports.results import Entry
from bridge.rules.rule_lists import as_data, named_sizes


@dataclass(frozen=True)
class Planned:
    """A plan for one source, ready to be read or written.

    Attributes:
        tree: The destination, as lazy tensors over the source's, and plain values.
        rows: What becomes of each entry.
        notes: Warnings.
        targets: What `like` has at each path of the tree.
        origin: What the output is to remember of its source.
        remarks: What the user asked for, and needs no warning of.
        count: The optimizer's steps, if planning needed to know them.
        sources: The source's entries behind each path of the tree.
        step_offset: What the JAX trainer adds to the count to number a step folder, if the rules say.
    """

    tree: Any
    rows: list[Row]
    notes: list[str]
    targets: Mapping[KeyPath, Any] = field(default_factory=dict)
    origin: Provenance | None = None
    remarks: Sequence[str] = ()
    count: int | None = None
    sources: Mapping[KeyPath, Sequence[KeyPath]] = field(default_factory=dict)
    step_offset: int | None = None

    @property
    def entries(self) -> list[Entry]:
        """The rows, as the user sees them."""
        return [row.entry for row in self.rows]

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tree's tensors, by dotted name."""
        return {dotted(path): leaf for path, leaf in flatten(self.tree).items() if isinstance(leaf, LazyTensor)}

    def remedy(self, path: KeyPath) -> str:
        """How to do without the entry at `path`. Selection goes by the source's names, and not the destination's."""
        if path in self.sources:
            names = folded_lines(map(dotted, self.sources[path]))
            return f"Leave it out with {excluding(*names)}."
        if path in self.targets:
            return "Take it out of like."
        return f"Leave it out with {excluding(dotted(path))}."


def assemble(context: PlanContext, selected: Selected) -> Planned:
    """The plan of a `context` that has no problems."""
    builder = context.builder
    rows = list(builder.rows)
    for name, leaf in selected.left_out.items():
        if not is_empty(leaf):
            rows.append(Row(describe(name, None, Status.SKIPPED, leaf, note="not selected")))
    return Planned(
        tree=_destination(context),
        rows=rows,
        notes=[*selected.notes, *notices.warnings(context)],
        targets=builder.like,
        origin=_provenance(context),
        remarks=notices.remarks(context),
        count=context.count,
        sources=builder.sources,
        step_offset=context.sections.step_offset,
    )


def _destination(context: PlanContext) -> Any:
    """The planned values in the containers of `like`, or of the source if they went by name."""
    values = context.builder.values
    if context.target is None and not context.by_name:
        return nest(values)
    template = context.target or context.source

    def fill(path: KeyPath, _: Any) -> Any:
        value = values.get(path, DROP)
        return copy.copy(value) if is_empty(value) else value

    tree = walk(fill, template.tree)
    for path, value in values.items():
        if path not in template.leaves:  # state that a fresh optimizer did not have yet
            _insert(tree, path, value)
    return tree


def _insert(tree: Any, path: KeyPath, value: Any) -> None:
    node = tree
    for key in path[:-1]:
        node = node.setdefault(key, {}) if isinstance(node, dict) else node[key]
    node[path[-1]] = value


def _provenance(context: PlanContext) -> Provenance | None:
    """What the way back needs. A plain copy needs nothing, and neither does a plan that is itself the way back."""
    request = context.request
    if request.undoing or not (request.rules or request.has_like):
        return None
    ran_back_within_torch = request.within_torch and request.direction is Direction.TO_TORCH
    changes_side = request.direction.changes_framework and not ran_back_within_torch
    direction = f"to_{request.direction.target}" if changes_side else None
    given = replace(request, rules=request.given_rules or request.rules)
    # The way back finds the copies again, unless their names are those that they would have if they were not converted.
    rules = as_data(given.rules if found_copies.are_told_by_names(context) else given.rules_with_copies)
    wanted = named_sizes(request.rules)
    sizes = {name: size for name, size in context.sizes.items() if name in wanted}
    return Provenance(direction, rules, sizes, request.has_like, _abstract_source(context), request.trainer)


def _abstract_source(context: PlanContext) -> Any:
    """The source with abstract tensors, but for those whose values are nowhere else."""
    abstract: dict[LazyTensor, LazyTensor] = {}  # so that tied entries stay tied

    def outline(path: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, LazyTensor):
            return DROP if isinstance(leaf, Refused) or path in context.skipped else leaf
        if path in context.duplicates:
            return DROP
        if context.builder.is_remembered(path):
            return leaf
        if leaf not in abstract:
            abstract[leaf] = AbstractTensor(leaf.shape, context.dtype_after_cast(leaf)).in_role(leaf.role)
        return abstract[leaf]

    return walk(outline, context.source.tree)

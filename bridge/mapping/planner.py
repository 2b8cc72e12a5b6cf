"""The one planner: from a tree of lazy tensors to another, complete before any data moves."""

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core import dtypes
from bridge.core.remedies import excluding, option
from bridge.core.tensor import Abstract, LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import DROP, Path, dotted, flatten, is_empty, nest, walk
from bridge.core.values import Refused
from bridge.mapping import exclusions
from bridge.mapping.attempts import attempts
from bridge.mapping.casts import Roles
from bridge.mapping.crossing import Crossing
from bridge.mapping.draft import entry
from bridge.mapping.optimizers.algorithms import BOOKKEEPING
from bridge.mapping.origin import Origin
from bridge.mapping.request import NO_LIKE, Request
from bridge.mapping.rules import as_data
from bridge.mapping.sections import Side
from bridge.reports.results import Entry


@dataclass(frozen=True)
class Planned:
    tree: Any
    entries: list[Entry]
    notes: list[str]
    targets: Mapping[Path, Any] = field(default_factory=dict)  # what `like` has at each path of the tree
    origin: Origin | None = None
    remarks: Sequence[str] = ()  # what the user asked for, and needs no warning of
    count: int | None = None  # the optimizer's steps
    sources: Mapping[Path, Sequence[Path]] = field(default_factory=dict)  # the source's entries behind each path

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tree's tensors, by dotted name."""
        return {dotted(path): leaf for path, leaf in flatten(self.tree).items() if isinstance(leaf, LazyTensor)}

    def remedy(self, path: Path) -> str:
        """How to do without the entry at `path`. Selection goes by the source's names, and not the destination's."""
        if path not in self.sources:
            return "Take it out of like." if path in self.targets else f"Leave it out with {excluding(dotted(path))}."
        return f"Leave it out with {excluding(*folded_lines(map(dotted, self.sources[path])))}."


def _tried(tree: Any, request: Request) -> list[Crossing]:
    """The attempts, up to the first that has no problems."""
    tried = []
    for crossing in attempts(tree, request):
        request.selection.check(tree, crossing.draft.problems, ignore=crossing.skipped)
        tried.append(crossing)
        if not crossing.draft.problems:
            break
    return tried


def _best(tried: Sequence[Crossing]) -> Crossing:
    """Where all fail, the reading that got furthest is the one that the user meant."""
    if not tried[-1].draft.problems:
        return tried[-1]
    return max(tried, key=lambda attempt: (attempt.draft.placed, -len(attempt.draft.problems)))


def best_attempt(tree: Any, request: Request) -> Crossing:
    return _best(_tried(tree, request))


def _past_exclusions(whole: Any, tree: Any, request: Request) -> Crossing:
    """The best attempt at the selected `tree`. If `like` misses what was excluded from the `whole`, it does without."""
    tried = _tried(tree, request)
    if not tried[-1].draft.problems or not request.selection.exclude:
        return _best(tried)
    unexcluded, _, _ = replace(request.selection, exclude=()).apply(whole)
    for failed in list(tried):
        if relaxed := exclusions.relaxed(failed, unexcluded):
            tried += _tried(tree, relaxed)
            if not tried[-1].draft.problems:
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
    crossing = _past_exclusions(tree, selected, request)
    draft = crossing.draft
    if not draft.problems:
        if not request.undoing:
            _check_dtype(crossing)
        draft.probe()
    draft.problems.raise_any()

    unselected = [
        entry(name, None, "skipped", leaf, note="not selected") for name, leaf in left_out.items() if not is_empty(leaf)
    ]
    if homeless := [name for name in draft.homeless if _is_missed(name, crossing.target)]:
        notes.append(f"The destination has no place for {listed(folded_lines(homeless), 4)}.")
    if not request.undoing:
        notes += exclusions.notes(draft)
    notes += crossing.casts.notes(draft.values, draft.sources)
    if crossing.stays_flat and crossing.source.torch_optimizers and any(move.renames for move in crossing.moves):
        notes.append("The optimizer's state is renamed with the model, but its param_groups still list the old names.")
    reasons = Counter(row.note for row in draft.entries if row.status == "skipped" and row.note and row.source)
    remarks = [f"Skipped {count}: {reason}." for reason, count in reasons.items()]
    if request.lr is not None and not any(row.note == "from lr" for row in draft.entries):
        notes.append("lr was not used: it applies only where Optax's state goes to torch.")
    mapped = (request.rules or request.like is not NO_LIKE) and not request.undoing
    origin = _origin(crossing) if mapped else None
    return Planned(
        _result(crossing),
        draft.entries + unselected,
        notes + list(draft.notes),
        draft.like or {},
        origin,
        remarks,
        draft.count,
        draft.sources,
    )


def _is_missed(name: str, target: Side | None) -> bool:
    """Whether an entry with no place is worth a warning. Optax keeps torch's settings in its transformation."""
    steps = re.split(r"[./]", name)
    if "param_groups" not in steps:
        return True
    has_groups = target is not None and bool(target.torch_optimizers)
    return has_groups and not any(step in BOOKKEEPING for step in steps[-2:])


def _check_dtype(crossing: Crossing) -> None:
    draft, dtype = crossing.draft, crossing.request.dtype
    if dtype is not None and not any(row.dtype == dtypes.name_of(dtype) for row in draft.entries if row.destination):
        if crossing.casts.has_spared:
            return draft.warn(f"{option('dtype', dtypes.name_of(dtype))} casts nothing: the selection has no weights.")
        if draft.like is None:
            fault = "it casts the model's floating-point tensors, and the selection has none."
        else:
            fault = f"like decides the dtypes, and has no {dtypes.name_of(dtype)} tensor. Change like, or drop dtype."
        draft.problems.add("dtype", fault)


def _result(crossing: Crossing) -> Any:
    values = crossing.draft.values
    if crossing.target is None and not crossing.by_name:
        return nest(values)
    mould = crossing.target or crossing.source

    def fill(path: Path, leaf: Any) -> Any:
        value = values.get(path, DROP)
        return copy.copy(value) if is_empty(value) else value

    tree = walk(fill, mould.tree)
    for path, value in values.items():
        if path not in mould.leaves:  # state that a fresh optimizer did not have yet
            node = tree
            for key in path[:-1]:
                node = node.setdefault(key, {}) if isinstance(node, dict) else node[key]
            node[path[-1]] = value
    return tree


def _origin(crossing: Crossing) -> Origin:
    request, draft = crossing.request, crossing.draft
    outlines: dict[LazyTensor, LazyTensor] = {}

    def outline(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Refused) or (path in crossing.skipped and not isinstance(leaf, LazyTensor)):
            return DROP
        if not isinstance(leaf, LazyTensor) or path in draft.remembered:
            return leaf
        return outlines.setdefault(
            leaf, Abstract(leaf.shape, crossing.cast_to.get(leaf, leaf.dtype)).in_role(leaf.role)
        )

    asked = str(as_data(request.rules))
    sizes = {name: size for name, size in crossing.named.items() if repr(name) in asked}
    direction = ("to_jax" if request.forward else "to_torch") if request.crosses else None
    return Origin(
        direction, as_data(request.rules), sizes, request.like is not NO_LIKE, walk(outline, crossing.source.tree)
    )

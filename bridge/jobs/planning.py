"""From a verb's arguments to the planner's request."""

from dataclasses import dataclass, replace
from typing import Any

from bridge.core import dtypes
from bridge.core.errors import InvalidValue, nearest
from bridge.core.executor import parse_size
from bridge.core.tensor import LazyTensor
from bridge.core.tree import flatten
from bridge.jobs.sources import Source
from bridge.mapping.planner import Planned, make_plan, undo
from bridge.mapping.request import NO_LIKE, Request
from bridge.mapping.rules import Keep, Skip, as_data, collect
from bridge.mapping.selection import Selection, globs
from bridge.reports.results import Plan

FORMATS = ("orbax", "dcp", "safetensors", "torch")


@dataclass(frozen=True)
class Options:
    """The arguments that the verbs share, as the user gave them."""

    rules: Any = ()
    direction: str | None = None
    lr: Any = None
    subtree: str | None = None
    include: Any = ()
    exclude: Any = ()
    dtype: Any = None
    partial: bool = False
    lenient: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(self.subtree, globs(self.include), globs(self.exclude))


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise InvalidValue(f"{name} must be one of {', '.join(choices)}, not {value!r}.{nearest(str(value), choices)}")
    return value


def checked_options(options: Options, to: str | None, max_memory: int | str) -> Options:
    """Raise now for any value that is wrong whatever the source."""
    parse_size(max_memory)
    if to is not None:
        one_of("to", to, FORMATS)
    if options.dtype is not None:
        dtypes.parse_float(options.dtype)
    _direction(options)
    return options


def _direction(options: Options) -> str | None:
    return options.direction and one_of("direction", options.direction.replace("-", "_"), ("to_jax", "to_torch"))


def plan_for(source: Source, side: str, like: Source | None, options: Options) -> Planned:
    """The plan for a destination on this `side`, "torch" or "jax"."""
    planned = _plan(source, side, like, options)
    return replace(planned, notes=[*source.notes, *planned.notes])


def _plan(source: Source, side: str, like: Source | None, options: Options) -> Planned:
    rules = collect(options.rules)
    direction = _direction(options)
    renames = not all(isinstance(statement, Skip | Keep) for statement in rules)
    # A tree of NumPy arrays, as Orbax restores one, is on whichever side the destination is not.
    tree, source_side, before = source.tree, source.side or ("jax" if side == "torch" else ""), None
    sizes = (like.config() if like else {}) | source.config() if renames else {}

    origin = source.checkpoint and source.checkpoint.manifest.origin
    if origin and origin.direction:
        home = "torch" if origin.direction == "to_jax" else "jax"
        heading = direction.removeprefix("to_") if direction else (like and like.side) or side
        is_same = as_data(rules) == origin.rules
        if heading == home and (direction or source_side != home) and (is_same or not renames):
            before = undo(tree, origin, options.lr)
            tree, source_side, direction = before.tree, home, None
            rules, renames = (collect(()), False) if is_same else (rules, False)

    like_side = like and (like.side or side)
    if direction:
        forward = direction == "to_jax"
    elif renames:
        forward = not (source_side == "jax" and "torch" in (side, like_side) and like_side != "jax")
    else:
        forward = source_side == "torch" or (not source_side and (like_side or side) == "jax")
    crosses = bool(direction) or renames or ((like_side or side) == "jax") == forward
    dtype = None if options.dtype is None else dtypes.parse_float(options.dtype)
    template = like.tree if like else NO_LIKE
    lr = None if before else options.lr
    request = Request(
        forward,
        crosses,
        template,
        rules,
        options.selection,
        dtype,
        lr,
        sizes,
        options.partial,
        options.lenient,
        within_torch=source_side == side == "torch" and not direction,
    )
    planned = make_plan(tree, request)
    if before:
        return replace(planned, entries=_chained(before, planned), notes=before.notes + planned.notes)
    if origin and planned.origin is None and options.selection == Selection() and dtype is None and source.side == side:
        return replace(planned, origin=origin)  # a copy keeps the way back
    return planned


def _chained(first: Planned, second: Planned) -> list:
    """The entries of a way back that is followed by a selection or a cast, as one step."""
    earlier = {entry.destination: entry for entry in first.entries}
    entries = []
    for entry in second.entries:
        if (step := earlier.get(entry.source)) and entry.destination:
            status = step.status if entry.status == "exact" else entry.status
            entry = replace(entry, source=step.source, layout=step.layout, status=status, note=step.note)
        entries.append(entry)
    return entries + [entry for entry in first.entries if entry.destination is None or entry.status == "skipped"]


def summarised(planned: Planned, format: str) -> Plan:
    tensors = [leaf for leaf in flatten(planned.tree).values() if isinstance(leaf, LazyTensor)]
    return Plan(
        format, len(tensors), sum(t.nbytes for t in tensors), tuple(planned.entries), (*planned.remarks, *planned.notes)
    )

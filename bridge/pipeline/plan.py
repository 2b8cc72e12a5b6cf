"""From a verb's arguments to the planner's request."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.budget import parse_size
from bridge.core.errors import InvalidValue, nearest
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.core.tree import dotted, flatten
from bridge.pipeline.source import Source
from bridge.planning import undo
from bridge.planning.planner import Planned, make_plan
from bridge.planning.provenance import Provenance
from bridge.planning.request import NO_LIKE, Direction, Request
from bridge.planning.selection import Selection, globs
from bridge.reports.results import Plan
from bridge.rules.statements import Keep, Rules, Skip, as_data, collect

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
    allow_unused: bool = False
    allow_missing: bool = False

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


def plan_for(source: Source, side: str, like: Source | None, options: Options, *, written: bool = False) -> Planned:
    """The plan for a destination on this `side`, "torch" or "jax". One that is `written` has a bridge.json."""
    options = replace(options, rules=collect(options.rules), direction=_direction(options))
    source = source.named_as(options.selection)
    origin = source.checkpoint.manifest.origin if source.checkpoint else None
    if origin and _heads_home(origin, source, side, like, options):
        planned = _plan_way_back(origin, source, side, like, options)
    else:
        planned = make_plan(source.tree, _request(source, side, like, options))
        if origin and written:
            planned = _with_origin(planned, origin, source, side, options)
    return replace(planned, notes=[*source.notes, *planned.notes])


def _renames(rules: Rules) -> bool:
    return not all(isinstance(statement, Skip | Keep) for statement in rules)


def _dtype(options: Options) -> np.dtype | None:
    return None if options.dtype is None else dtypes.parse_float(options.dtype)


def _request(source: Source, side: str, like: Source | None, options: Options) -> Request:
    direction, renames = options.direction, _renames(options.rules)
    # A tree of NumPy arrays, as Orbax restores one, is on whichever side the destination is not.
    source_side = source.side or ("jax" if side == "torch" else "")
    sizes = (like.config(options.rules) if like else {}) | source.config(options.rules)
    like_side = like and (like.side or side)
    if direction:
        forward = direction == "to_jax"
    elif renames:
        forward = not (source_side == "jax" and "torch" in (side, like_side) and like_side != "jax")
    else:
        forward = source_side == "torch" or (not source_side and (like_side or side) == "jax")
    if direction or renames or ((like_side or side) == "jax") == forward:
        heading = Direction.TO_JAX if forward else Direction.TO_TORCH
    else:
        heading = Direction.WITHIN_TORCH if forward else Direction.WITHIN_JAX
    return Request(
        direction=heading,
        like=like.tree if like else NO_LIKE,
        rules=options.rules,
        selection=options.selection,
        dtype=_dtype(options),
        lr=options.lr,
        sizes=sizes,
        allow_unused=options.allow_unused,
        allow_missing=options.allow_missing,
        within_torch=source_side == side == "torch" and not direction,
    )


def _home(origin: Provenance) -> str:
    return "torch" if origin.direction == "to_jax" else "jax"


def _heads_home(origin: Provenance, source: Source, side: str, like: Source | None, options: Options) -> bool:
    """Whether the call leads to the side that `source` was converted from."""
    if origin.direction is None:
        return False
    if options.direction:
        return options.direction == f"to_{_home(origin)}"
    heading = like.side if like and like.side else side
    return heading == _home(origin) != source.side


def _plan_way_back(origin: Provenance, source: Source, side: str, like: Source | None, options: Options) -> Planned:
    """Undo the conversion that made `source`, unless other rules are given. The rest of the call applies after that."""
    is_same = as_data(options.rules) == origin.rules
    if _renames(options.rules) and not is_same:
        planned = make_plan(source.tree, _request(source, side, like, options))
        remark = "The way back in the source's bridge.json is not used, since other rules are given."
        return replace(planned, remarks=[remark, *planned.remarks])
    before = undo.undo(source.tree, origin, options.selection, options.lr, _dtype(options))
    rest = replace(options, rules=Rules() if is_same else options.rules, direction=None, lr=None)
    request = _request(replace(source, side=_home(origin)), side, like, rest)
    if options.selection.exclude:
        request = replace(
            request, earlier_names=[*map(dotted, flatten(source.tree)), *map(dotted, flatten(origin.tree))]
        )
    planned = make_plan(before.tree, request)
    remark = (
        "The way back in the source's bridge.json is applied, so names and layouts are those that it was made from. "
        f"To take it as it is stored, pass {option('direction', origin.direction)} and no rules."
    )
    return replace(
        planned,
        rows=_chained(before, planned),
        notes=before.notes + planned.notes,
        remarks=[remark, *planned.remarks],
    )


def _with_origin(planned: Planned, origin: Provenance, source: Source, side: str, options: Options) -> Planned:
    """A copy keeps the source's way back where that still holds. Any other plan says that it is lost."""
    is_copy = planned.origin is None and source.side == side and not options.selection.dotted_prefix
    if is_copy and options.selection.takes_all and options.dtype is None:
        return replace(planned, origin=origin)
    if origin.direction is None:  # it records a conversion that stayed on one side, which nothing undoes
        return planned
    if is_copy and (narrowed := undo.for_copy(source.tree, origin, planned.tree)):
        return replace(planned, origin=narrowed)
    note = (
        "The way back in the source's bridge.json does not hold for the output, and is not kept. Converting the output "
        f"to {'torch' if _home(origin) == 'torch' else 'JAX'} will not restore the old names and layouts without rules."
    )
    return replace(planned, notes=[*planned.notes, note])


def _chained(first: Planned, second: Planned) -> list:
    """The entries of a way back that is followed by a selection or a cast, as one step."""
    earlier = {row.destination: row for row in first.rows}
    rows = []
    for row in second.rows:
        if row.source is not None and row.destination is not None and row.source in earlier:
            step, entry = earlier[row.source].entry, row.entry
            status = step.status if entry.status == "exact" else entry.status
            entry = replace(entry, source=step.source, layout=step.layout, status=status, note=step.note)
            row = row._replace(entry=entry, source=earlier[row.source].source)
        rows.append(row)
    return rows + [row for row in first.rows if row.destination is None or row.entry.status == "skipped"]


def summarised(planned: Planned, format: str) -> Plan:
    tensors = [leaf for leaf in flatten(planned.tree).values() if isinstance(leaf, LazyTensor)]
    return Plan(
        format, len(tensors), sum(t.nbytes for t in tensors), tuple(planned.entries), (*planned.remarks, *planned.notes)
    )

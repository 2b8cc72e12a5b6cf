"""From a verb's arguments to a plan: which way it runs, and whether the source's bridge.json shows the way."""

from dataclasses import dataclass, replace
from typing import Any

from bridge.core import dtypes
from bridge.core.budget import parse_size
from bridge.core.errors import BridgeError, InvalidValue, if_readable, nearest
from bridge.core.remedies import opening_with, option
from bridge.core.tensor import LazyTensor
from bridge.core.tree import dotted, flatten
from bridge.formats import registry, safetensors
from bridge.formats.companions import CONFIG
from bridge.pipeline.assumptions import assumption_notes
from bridge.pipeline.checkpoints import whole_remedy
from bridge.pipeline.config_template import missing_heads, ties_head
from bridge.pipeline.opening_advice import opening_advice
from bridge.pipeline.preset_choice import choose_preset, ends_of, preset_advice
from bridge.pipeline.reading import AS_STORED, Reading
from bridge.pipeline.source import Source
from bridge.planning import undo
from bridge.planning.alternatives import may_run_back
from bridge.planning.clock import OPTIMIZER
from bridge.planning.planner import make_plan
from bridge.planning.provenance import Provenance
from bridge.planning.request import NO_LIKE, Direction, Request
from bridge.planning.result import Planned
from bridge.planning.rows import Row, Status
from bridge.planning.sections import Framework
from bridge.planning.selection import Selection, globs
from bridge.reports.results import Plan
from bridge.rules.rule_lists import Rules, collect, of_kind, sections_of
from bridge.rules.statements import Skip, Tie
from bridge.trainers import registry as trainers
from bridge.types import ByteSize, DTypeLike, LearningRate

_DIRECTIONS = {"to_jax": Direction.TO_JAX, "to_torch": Direction.TO_TORCH}


@dataclass(frozen=True)
class Options:
    """The arguments that the verbs share, as the user gave them. A batch's fingerprint is made from these values."""

    rules: Any = ()
    direction: str | None = None
    lr: LearningRate | None = None
    subtree: str | None = None
    include: Any = ()
    exclude: Any = ()
    dtype: DTypeLike | None = None
    allow_unused: bool = False
    allow_missing: bool = False
    reading: Reading = AS_STORED
    remarks: tuple[str, ...] = ()  # of a preset that was chosen

    @property
    def selection(self) -> Selection:
        """Which of the source's entries take part."""
        return Selection(self.subtree, globs(self.include), globs(self.exclude))

    def collected(self) -> "Options":
        """The same, with the rules read from their files and their iterators."""
        return replace(self, rules=collect(self.rules))

    def with_preset(self, source: Source, like: Source | None, side: str = "", format: str | None = None) -> "Options":
        """The same, with the preset that fits these ends in place of "auto". The rest is as in `choose_preset`."""
        rules, remarks = choose_preset(collect(self.rules), self.selection, source, like, side, format)
        return replace(self, rules=rules, remarks=(*self.remarks, *remarks))

    def stated_direction(self) -> Direction | None:
        """The direction that the user gave, if any."""
        if not self.direction:
            return None
        spelling = self.direction.replace("-", "_")
        return _DIRECTIONS[one_of("direction", spelling, tuple(_DIRECTIONS))]

    def request(self) -> Request:
        """These options in the planner's types. What depends on the source and the destination is still to be added."""
        return Request(
            rules=collect(self.rules),
            selection=self.selection,
            dtype=None if self.dtype is None else dtypes.parse_float(self.dtype),
            lr=self.lr,
            allow_unused=self.allow_unused,
            allow_missing=self.allow_missing,
        )


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    """`value`, if it is one of the `choices` for the argument `name`. Raises otherwise."""
    if value not in choices:
        raise InvalidValue(f"{name} must be one of {', '.join(choices)}, not {value!r}.{nearest(str(value), choices)}")
    return value


def checked_options(options: Options, to: str | None, max_memory: ByteSize) -> Options:
    """Raise now for any value that is wrong whatever the source."""
    parse_size(max_memory)
    if to is not None:
        one_of("to", to, registry.names())
    if options.dtype is not None:
        dtypes.parse_float(options.dtype)
    options.stated_direction()
    return options


def plan_for(source: Source, side: str, like: Source | None, options: Options, *, written: bool = False) -> Planned:
    """Plan a verb's call. This is not collective.

    Args:
        source: What is read.
        side: Whose the destination is: "torch" or "jax".
        like: The destination's template, if any.
        options: The call's other arguments.
        written: Whether the destination is a checkpoint, which has a bridge.json.

    Raises:
        BridgeError: With every problem at once.
    """
    options = options.with_preset(source, like, side)
    try:
        return _plan_for(source, side, like, options, written)
    except BridgeError as error:
        if not _needs_whole(source, like, options.request()):
            error.args += tuple(_advice(error, _Route.of(source, side, like, options), options.request()))
            raise
    source.reopen_whole()
    return _plan_for(source, side, like, options, written)


def format_of_rules(source: Source, like: Source | None, options: Options) -> str | None:
    """The format that the rules' Sections give the side which they lead to, if they give any."""
    request = options.request()
    formats = sections_of(request.rules).formats
    if formats is None:
        return None
    sides = [registry.named(one_of("formats", name, registry.names())).side for name in formats]
    side = Framework.TORCH if source.side == Framework.JAX else sides[1]
    route = _Route.of(source, side, like, options)
    request = route.aim(request)
    if may_run_back(request):
        request = ends_of(request, source, like).settle(request)
    return request.direction.target.pick(formats)


def _advice(error: BridgeError, route: "_Route", request: Request) -> list[str]:
    """Sentences to follow the error of a plan."""
    source, like = route.source, route.like
    of_like = _whole_advice(source, like, request) if type(error) in (BridgeError, InvalidValue) else []
    if not isinstance(error, InvalidValue):
        return of_like
    of_presets = []
    with if_readable():
        ends = ends_of(request, source, like)
        request = ends.settle(route.aim(request))
        of_presets = preset_advice(ends, source, like, request, route.side)
    return [*of_like, *opening_advice(str(error), source, like, request), *of_presets]


def _whole_advice(source: Source, like: Source | None, request: Request) -> list[str]:
    """A sentence, if `like` is a trainer's checkpoint, and has been read in part or whole where the source is not."""
    if like is None or not (like.run or like.is_part_of_run):
        return []
    with if_readable():
        selected = request.select(source.tree).tree
        sections = request.detect(selected, Framework(source.side or Framework.JAX), strict=False)[0]
        has_optimizer = bool(sections.torch_optimizers) or sections.optax is not None
        if like.is_part_of_run and has_optimizer and not _is_same(source, like):
            return [f"like is a trainer's checkpoint. {whole_remedy()}"]
        if like.run and not has_optimizer and like.folder and (like.folder / CONFIG).is_file():
            return [
                "like is read whole too, and the selection has no optimizer. For the weights alone, give "
                f"{option('like', str(like.folder / CONFIG))}."
            ]
    return []


def _is_same(source: Source, like: Source) -> bool:
    """Whether both are one checkpoint. Reading both whole then gives `like` nothing that it lacked."""
    if source.checkpoint is None or like.checkpoint is None:
        return False
    return source.checkpoint.location == like.checkpoint.location


def _needs_whole(source: Source, like: Source | None, request: Request) -> bool:
    """Whether a plan may have failed only because `like` wants an optimizer, and the trainer's folder was read in part.

    The part is tried first, since it is enough where the rules say what to do without the optimizer.
    """
    if like is None or not source.is_part_of_run:
        return False
    sections = sections_of(request.rules)
    goes_by_stored_names = request.selection.dotted_prefix or sections.model or sections.optimizer
    if goes_by_stored_names and Request().detect(source.tree, Framework.TORCH, strict=False)[0].torch_optimizers:
        return False
    if like.side == Framework.TORCH:
        return like.run is not None
    return request.detect(like.tree, Framework.JAX, strict=False)[0].optax is not None


def _plan_for(source: Source, side: str, like: Source | None, options: Options, written: bool) -> Planned:
    request = options.request()
    route = _Route.of(source, side, like, options)
    source = route.source
    origin = source.checkpoint.manifest.origin if source.checkpoint else None
    if origin and route.leads_back_to(origin):
        planned = _plan_way_back(route, request, origin)
    else:
        planned = make_plan(source.tree, route.aim(request))
        if origin and written:
            planned = _carry_origin(planned, route, request, origin)
    notes = [*source.notes, *planned.notes, *_stale_counters(planned, like), *_unused_names(source, like, request)]
    notes += assumption_notes(request.rules, source, like)
    if like and like.tree is NO_LIKE:
        notes += like.notes
    if not written:  # only warnings are shown
        return replace(planned, notes=[*options.remarks, *notes])
    return replace(planned, notes=notes, remarks=[*options.remarks, *planned.remarks])


def _unused_names(source: Source, like: Source | None, request: Request) -> list[str]:
    """A warning, if `param_names` would reorder an optimizer that got its names before, as from a trainer's config."""
    given = list(sections_of(request.rules).param_names)
    may_be_for_like = like is not None and like.side == Framework.TORCH and not like.run
    if not given or source.run or may_be_for_like:
        return []
    leaves = flatten(source.tree).items()
    names = [leaf for path, leaf in leaves if path[:2] == (OPTIMIZER, "param_groups") and path[3:4] == ("params",)]
    if names == given or set(map(str, names)) != set(given):
        return []
    return [
        "The source's optimizer is keyed by name already, in another order than Sections(param_names=...), which does "
        "not rename it. If its names are wrong, give these rules with the trainer's own folder as the source."
    ]


def _stale_counters(planned: Planned, like: Source | None) -> list[str]:
    """A warning, if the step at the top of a trainer's file has moved, and the trainer's other counters have not."""
    has_moved = any(row.destination == ("global_step",) and row.entry.status == Status.DERIVED for row in planned.rows)
    if not (has_moved and like and like.is_part_of_run):
        return []
    return [f"like is a trainer's checkpoint, and the counters that it resumes from are not moved. {whole_remedy()}"]


def summarised(planned: Planned, format: str) -> Plan:
    """The public report of a plan for a destination in this `format`."""
    tensors = [leaf for leaf in flatten(planned.tree).values() if isinstance(leaf, LazyTensor)]
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return Plan(format, len(tensors), nbytes, tuple(planned.entries), (*planned.remarks, *planned.notes))


@dataclass(frozen=True)
class _Route:
    """The two ends of a call, and the direction if the user has stated one."""

    source: Source
    side: str
    like: Source | None
    stated: Direction | None

    @classmethod
    def of(cls, source: Source, side: str, like: Source | None, options: Options) -> "_Route":
        """The route of a call with these `options`."""
        return cls(source.named_as(options.selection), side, like, options.stated_direction())

    def aim(self, request: Request) -> Request:
        """`request`, with all that follows from the two ends."""
        sizes = self.like.config(request.rules) if self.like else {}
        sizes |= self.source.config(request.rules)
        return replace(
            request,
            direction=self.stated or self._implied_direction(request.renames),
            like=self.like.tree if self.like else NO_LIKE,
            sizes=sizes,
            like_ties=() if request.allow_unused else self._like_ties(),
            clock=self.like.run.trainer if self.like and self.like.run else None,
            trainer=self.source.run.trainer.name if self.source.run else None,
            steps=trainers.steps_in(self.source.tree),
            within_torch=self.stated is None and self.source.side == self.side == Framework.TORCH,
        )

    def _like_ties(self) -> list[Tie]:
        """The head that `like` lacks, if it is a Hugging Face model whose config ties that."""
        like = self.like
        if like is None or like.format != safetensors.NAME or not isinstance(like.tree, dict):
            return []
        ties = missing_heads({str(key) for key in like.tree})
        with if_readable():
            if ties and ties_head(like.settings()):
                return ties
        return []

    def leads_back_to(self, origin: Provenance) -> bool:
        """Whether the call leads to the framework that the source was converted from."""
        if origin.direction is None:
            return False
        home = undo.home_of(origin)
        if self.stated:
            return self.stated.target is home
        return self._target is home and self.source.side != home

    @property
    def _target(self) -> Framework:
        """Whose names the destination has: those of `like`, if that shows it."""
        side = self.like.side if self.like and self.like.side else self.side
        return Framework.JAX if side == Framework.JAX else Framework.TORCH

    def _implied_direction(self, renames: bool) -> Direction:
        # A tree of NumPy arrays, as Orbax restores one, is on whichever side the destination is not.
        source_side = self.source.side
        if not source_side and self.side == Framework.TORCH:
            source_side = Framework.JAX
        if not renames:
            source = Framework(source_side) if source_side else self._target.other
            return Direction.between(source, self._target)
        # Rules run from their torch names to their JAX names, unless the call plainly goes the other way.
        if source_side == Framework.JAX and self._target is Framework.TORCH:
            return Direction.TO_TORCH
        return Direction.TO_JAX


def _plan_way_back(route: _Route, request: Request, origin: Provenance) -> Planned:
    """Undo the conversion that made the source, unless other rules are given. The rest of the call applies after."""
    stored = route.source.tree
    has_same_rules = origin.was_made_with(request.rules)
    if request.renames and not has_same_rules:
        planned = make_plan(stored, route.aim(request))
        remark = "The way back in the source's bridge.json is not used, since other rules are given."
        return replace(planned, remarks=[remark, *planned.remarks])

    restored = undo.undo(stored, origin, replace(request, clock=trainers.named(origin.trainer)))
    rest = replace(request, lr=None)
    if has_same_rules:  # what they skipped on the way out may still be in `like`
        skips = [skip for skip in of_kind(request.rules, Skip) if route.like and not skip.when]
        rest = replace(rest, rules=Rules(skips))
    if request.selection.exclude:
        earlier_paths = [*flatten(stored), *flatten(origin.tree)]
        rest = replace(rest, earlier_names=[dotted(path) for path in earlier_paths])
    at_home = replace(route.source, side=undo.home_of(origin))
    tree = restored.tree
    if route.like and route.like.run and not origin.trainer:
        tree = route.like.run.trainer.as_whole(tree, route.like.reading.param_names)
    planned = make_plan(tree, replace(route, source=at_home, stated=None).aim(rest))

    remark = (
        "The way back in the source's bridge.json is applied, so names and layouts are those that it was made from. "
        f"To take it as it is stored, pass {option('direction', origin.direction)} and no rules."
    )
    remarks = [remark]
    if origin.trainer and not (route.like and route.like.run):
        remarks.append(
            f"The source was made from a {origin.trainer} checkpoint. For one that the trainer resumes from, give the "
            f"original as {option('like')}, and {opening_with('whole')}."
        )
    return replace(
        planned,
        rows=_chained(restored.rows, planned.rows),
        notes=restored.notes + planned.notes,
        remarks=[*remarks, *planned.remarks],
    )


def _carry_origin(planned: Planned, route: _Route, request: Request, origin: Provenance) -> Planned:
    """A copy keeps the source's way back where that still holds. Any other plan says that it is lost."""
    source, selection = route.source, request.selection
    is_copy = planned.origin is None and source.side == route.side and not selection.dotted_prefix
    if is_copy and selection.takes_all and request.dtype is None:
        return replace(planned, origin=origin)
    if origin.direction is None:  # it records a conversion that stayed on one side, which nothing undoes
        return planned
    narrowed = undo.for_copy(source.tree, origin, planned.tree) if is_copy else None
    if narrowed:
        return replace(planned, origin=narrowed)
    home = "torch" if undo.home_of(origin) is Framework.TORCH else "JAX"
    note = (
        "The way back in the source's bridge.json does not hold for the output, and is not kept. Converting the output "
        f"to {home} will not restore the old names and layouts without rules."
    )
    return replace(planned, notes=[*planned.notes, note])


def _chained(first: list[Row], second: list[Row]) -> list[Row]:
    """The rows of a way back that is followed by a selection or a cast, as one step."""
    arrivals = {row.destination: row for row in first if row.destination is not None}
    rows = []
    for row in second:
        if row.source in arrivals and row.destination is not None:
            rows.append(_joined(arrivals[row.source], row))
        else:
            rows.append(row)
    left_behind = [row for row in first if row.destination is None or row.entry.status == Status.SKIPPED]
    return rows + left_behind


def _joined(first: Row, second: Row) -> Row:
    before, after = first.entry, second.entry
    status = before.status if after.status == Status.EXACT else after.status
    entry = replace(after, source=before.source, layout=before.layout, status=status, note=before.note)
    return second._replace(entry=entry, source=first.source)

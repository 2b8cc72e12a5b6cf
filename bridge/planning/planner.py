"""The one planner: from a tree of lazy tensors to another, complete before any data moves.

`make_plan` goes through these steps:

1. It applies the selection to the source, and chooses among the rules' alternatives.
2. It detects the sections of the source and of `like`, once for each. Mostly that gives one *reading* of the two.
   Where a key such as "model" or "params" is ambiguous there are a few, and the first that fits is taken.
   If no Sections list copies of the model, a reading is first tried with those that it is found to have.
3. It plans that reading: the model, its copies, the optimizer, all other entries, and last what `like` still lacks.
   With no rule that renames, it first tries to pair all entries by their whole names.
4. It raises with every problem at once, or puts the result together.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding
from bridge.core.tensor import AbstractTensor
from bridge.core.tree import Index, KeyPath, dotted, flatten, nest
from bridge.optimizers import torch_form
from bridge.optimizers.torch_form import TorchState
from bridge.planning import averages, copies, exclusions, found_copies, notices, passthrough, ties, weights
from bridge.planning.alternatives import settled
from bridge.planning.casts import Roles
from bridge.planning.context import PlanContext
from bridge.planning.optimizer import fresh_start, ownership, pairing, required, schedules, torch_to_torch
from bridge.planning.optimizer.optax_to_torch import FromOptax
from bridge.planning.optimizer.torch_to_optax import ToOptax, with_stateless_optimizer
from bridge.planning.request import Request
from bridge.planning.result import Planned, assemble
from bridge.planning.sections import Framework, StateSections, is_under, segments
from bridge.rules.rule_lists import sections_of


def make_plan(tree: Any, request: Request) -> Planned:
    """Plan the conversion of `tree`.

    Of its data, this reads only scalars such as step counts, and the start of tensors whose values may be refused.

    Args:
        tree: The source, as a tree of lazy tensors and plain values.
        request: What to make of it.

    Raises:
        BridgeError: With every problem at once.
    """
    request = _with_roles(request, tree)
    selected = request.select(tree, _other_names(request))
    context = _fit_despite_exclusions(selected.tree, tree, settled(selected.tree, request))
    builder = context.builder
    if not builder.problems:
        notices.check_dtype_applies(context)
        builder.probe()
        averages.warn_of_bare_averages(context, tree)
        fresh_start.warn_of_no_state(context, selected.left_out)
        ties.warn_of_replaced(context, selected.left_out)
        notices.warn_of_late_excludes(context, selected.left_out)
    builder.problems.raise_any()
    return assemble(context, selected)


def closest_attempt(tree: Any, request: Request) -> PlanContext:
    """The reading that fits `tree`, or else the one that comes closest, with its problems. No selection is applied."""
    return _best(_attempts(tree, settled(tree, request)))


def _with_roles(request: Request, tree: Any) -> Request:
    """Find the moments and scales now, since the selection may take away what shows them for what they are."""
    if request.dtype is None and not request.has_like:
        return request
    roles = Roles.of(flatten(tree), request.selection.dotted_prefix, with_moments=request.dtype is not None)
    return replace(request, roles=roles)


def _other_names(request: Request) -> list[str]:
    """The names beside the source's that `exclude` may mean."""
    names = list(request.earlier_names)
    if request.selection.exclude and request.has_like:
        names += map(dotted, flatten(request.like))
    return names


# Choosing a reading.


def _fit_despite_exclusions(tree: Any, whole: Any, request: Request) -> PlanContext:
    """The best attempt at the selected `tree`. If `like` misses what was excluded from the `whole`, it does without."""
    attempts = _attempts(tree, request)
    if _has_fit(attempts) or not request.selection.exclude:
        return _best(attempts)
    unexcluded = replace(request.selection, exclude=()).apply(whole).tree
    for failed in list(attempts):
        relaxed = exclusions.relaxed(failed, unexcluded)
        if relaxed is not None:
            attempts += _attempts(tree, relaxed)
        if _has_fit(attempts):
            break
    return _best(attempts)


def _has_fit(attempts: Sequence[PlanContext]) -> bool:
    return any(not attempt.builder.problems for attempt in attempts)


def _best(attempts: Sequence[PlanContext]) -> PlanContext:
    """The attempt that fits. Where all fail, the one that got furthest is the one that the user meant."""
    for attempt in attempts:
        if not attempt.builder.problems:
            return attempt
    return max(attempts, key=lambda attempt: (attempt.builder.placed, -len(attempt.builder.problems)))


def _attempts(tree: Any, request: Request) -> list[PlanContext]:
    """The plan of the first reading that fits, or else the failed plan of every reading.

    A reading that the rules' names speak against is not planned, unless its problems are needed for the error.
    """
    readings: list[PlanContext] = []
    failed: dict[PlanContext, PlanContext] = {}
    for reading in _readings(tree, request):
        readings.append(reading)
        if reading.by_name or weights.rules_may_fit(reading):
            attempt = _plan(reading)
            if not attempt.builder.problems:
                return [attempt]
            failed[reading] = attempt
    return [failed.get(reading) or _plan(reading) for reading in readings]


def _readings(tree: Any, request: Request) -> Iterator[PlanContext]:
    """A fresh context for each way to read the source and `like`, likeliest first."""
    sources = _source_sections(tree, request)
    targets = _target_sections(sources[0], request)
    if not request.renames:
        yield PlanContext(sources[0], targets[0], request, by_name=True)
        if not (request.has_like and request.direction.changes_framework):
            return
    for source in sources:
        for target in targets:
            plain = _by_sections(source, target, request)
            found = found_copies.with_copies(plain)
            if found is None:
                yield plain
            elif _has_copy_inside(source, found[0]):  # which may yet be a part of the model, with rules of its own
                yield from (plain, _by_sections(*found))
            else:
                yield from (_by_sections(*found), plain)


def _has_copy_inside(plain: StateSections, with_copies: StateSections) -> bool:
    return len(with_copies.model) < len(plain.model)


def _by_sections(source: StateSections, target: StateSections | None, request: Request) -> PlanContext:
    if target and source.framework is Framework.TORCH and _has_stateless_optimizer(source):
        target = with_stateless_optimizer(target)
    return PlanContext(source, target, request)


def _has_stateless_optimizer(source: StateSections) -> bool:
    return bool(source.torch_optimizers) and all(state.fresh for _, state in pairing.each_optimizer(source))


def _source_sections(tree: Any, request: Request) -> list[StateSections]:
    framework = request.direction.source
    if not (request.has_like or request.rules or request.dtype):  # a plain copy
        return [StateSections.undivided(tree, framework)]
    casts_the_model = request.dtype is not None and not request.has_like
    return request.detect(tree, framework, strict=request.renames or casts_the_model)


def _target_sections(source: StateSections, request: Request) -> Sequence[StateSections | None]:
    if not request.has_like:
        return [None]
    framework, like = request.direction.target, request.like
    if framework is Framework.TORCH and not request.undoing:
        if source.torch_optimizers:
            target = request.detect(like, framework, strict=False)[0]
            source = pairing.without_membership(source, target, sections_of(request.rules).param_names)
        like = passthrough.with_source_lists(like, source)
    return request.detect(like, framework, strict=request.renames)


# Planning one reading.


def _plan(context: PlanContext) -> PlanContext:
    """Plan a reading. The result is `context`, unless an outline has given it a `like`."""
    if context.by_name:
        _plan_by_name(context)
    else:
        context = _plan_by_sections(context)
    context.request.selection.check(context.source.leaves, context.builder.problems, ignore=context.skipped)
    return context


def _plan_by_name(context: PlanContext) -> None:
    if context.target:
        ties.place_tied_in_like(context)
        pairing.pair_by_name(context)
    _plan_the_rest(context, {})


def _plan_by_sections(context: PlanContext) -> PlanContext:
    source, builder = context.source, context.builder
    state = _torch_optimizer(context, source)
    template = _torch_optimizer(context, context.target)
    if not (state.named_by_sections or template.named_by_sections):
        for note in state.notes + template.notes:
            builder.warn(note)

    weights.plan_model(context, state if context.from_torch else template)
    model_paths = list(builder.values)
    copies.plan_listed(context)
    found_copies.warn_of_doubts(context)
    averages.plan_counts(context)

    wants_outline = context.target is None and context.from_torch and context.sections.outline
    if wants_outline and state.parameters and not builder.problems:
        target = context.request.detect(_outlined_like(context, model_paths), Framework.JAX)[0]
        return _plan_by_sections(_by_sections(source, target, context.request))

    slot_owners = {}
    for name, parameter in template.parameters.items():
        slot_owners.update(dict.fromkeys(parameter.slots.values(), name))
    _plan_optimizer(context, state, template)
    averages.start_averages(context)

    passed = [path for path in source.leaves if not builder.is_used(path)]
    _plan_the_rest(context, slot_owners)
    copies.warn_of_unlisted(context, [path for path in passed if path not in context.skipped])
    return context


def _torch_optimizer(context: PlanContext, side: StateSections | None) -> TorchState:
    """The optimizer state in torch's shape that `side` has. It is empty if there is none."""
    if side is None or not side.torch_optimizers:
        return TorchState({})
    given_names = context.sections.param_names
    if side.framework is Framework.TORCH:
        state = torch_form.read(side, given_names, allow_unnamed=True)
        if state.unnamed and state.fresh and context.source.optax is not None:
            raise BridgeError(f"{state.unnamed} {fresh_start.the_call()}")
        if state.unnamed:
            raise state.unnamed
        return state
    if side is context.target and torch_form.has_torch_keys(side):  # rules that go from torch to torch
        state = torch_form.read(side, allow_unnamed=True)
        return torch_form.read(side, given_names, allow_unnamed=True) if state.unnamed else state
    is_jax_name = context.matcher.gives if context.from_torch else context.matcher.takes
    return torch_form.read(side, given_names, is_jax_name)


def _plan_optimizer(context: PlanContext, state: TorchState, template: TorchState) -> None:
    """Choose the planner by the kinds of optimizer that the two ends have."""
    source, target = context.source, context.target
    has_optax = _has_optax_left(context)
    if has_optax and template.parameters:
        ownership.warn_of_other_owner(context, template)
        FromOptax(context, template).plan()
    elif has_optax and not context.request.allow_unused:
        _refuse_optax(context)
    elif source.torch_optimizers and target and target.optax is not None:
        ownership.warn_of_other_owner(context, state)
        ToOptax(context, state).plan()
    elif target and state.indexed and not state.parameters:
        pairing.pair_by_name(context)  # a JAX source whose state no rule has renamed
    elif source.torch_optimizers and (target is None or target.torch_optimizers):
        torch_to_torch.plan(context, state, template if target else None)


def _has_optax_left(context: PlanContext) -> bool:
    """Whether the source has Optax state that no Skip or Keep takes away."""
    source = context.source
    if source.optax is None:
        return False
    return not all(map(context.consume_if_skipped, filter(source.in_optimizer, source.leaves)))


def _refuse_optax(context: PlanContext) -> None:
    source = context.source
    assert source.optax is not None
    context.builder.mark_used(filter(source.in_optimizer, source.leaves))
    context.builder.problems.add(
        source.name(source.optax),
        f"torch's param_groups cannot be told from Optax's state, so like must have an optimizer's state. "
        f"{fresh_start.the_call()} A torch checkpoint that has an optimizer serves as like too. For the weights alone, "
        f"leave this out with {excluding(dotted(source.optax))}.",
    )


def _plan_the_rest(context: PlanContext, slot_owners: Mapping[KeyPath, str]) -> None:
    """Send on what is left of the source, and settle what is left of `like`."""
    passthrough.pass_through(context)
    if context.target is None:
        return
    if context.request.clock and context.source.torch_optimizers and context.target.torch_optimizers:
        with context.builder.problems.about("the counters"):
            schedules.follow(context, torch_form.read(context.target, allow_unnamed=True))
    passthrough.fill_from_like(context, slot_owners)
    if context.target.torch_optimizers and not context.request.undoing:
        groups = [group for _, state in pairing.each_optimizer(context.source) for group in state.groups]
        for _, template in pairing.each_optimizer(context.target, context.sections.param_names):
            required.check_slots(context, template, groups)


def _outlined_like(context: PlanContext, model_paths: Sequence[KeyPath]) -> Any:
    """A `like` with the model as it is planned, and the optimizer that `Sections.outline` describes."""
    entries: dict[KeyPath, Any] = {}
    for path, tensor in context.builder.values.items():
        entries[path] = AbstractTensor(tensor.shape, tensor.dtype)
    root = weights.Places(context).root
    apart = [segments(place) for place in (context.sections.collections or {}).values()]
    trained = [path for path in model_paths if not any(is_under(path, place) for place in apart)]
    parameters = {path[len(root) :]: entries[path] for path in trained}

    for line in context.sections.outline:
        path = tuple(Index(step) if step.isdecimal() else step for step in line.split("/"))
        if path[-1] == "*":  # a slot for each parameter, in at least float32
            for inner, parameter in parameters.items():
                dtype = np.dtype(f"f{max(parameter.dtype.itemsize, 4)}")
                entries[(*path[:-1], *inner)] = AbstractTensor(parameter.shape, dtype)
        elif path[-1] in ("count", "step"):
            entries[path] = AbstractTensor((), np.dtype(np.int32))
        else:
            entries[path] = None
    return nest(entries)

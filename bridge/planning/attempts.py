"""A plan for each way in which a source and its `like` can be read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding
from bridge.core.tensor import AbstractTensor
from bridge.core.tree import Index, KeyPath, dotted, flatten, nest
from bridge.planning import copies, passthrough, weights
from bridge.planning.context import PlanContext
from bridge.planning.optimizer import optax_form, pairing, required, torch_form, torch_to_torch
from bridge.planning.optimizer.optax_to_torch import FromOptax
from bridge.planning.optimizer.torch_form import TorchState
from bridge.planning.optimizer.torch_to_optax import ToOptax
from bridge.planning.request import NO_LIKE, Request
from bridge.planning.sections import Framework, StateSections, detect_sections
from bridge.rules.binding import Matcher
from bridge.rules.statements import Keep, Rule, Skip, of_kind, sections_of


def attempts(tree: Any, request: Request) -> Iterator[PlanContext]:
    """With no rule that renames, entries first go by their whole names. Then they go section by section."""
    has_like = request.like is not NO_LIKE
    by_name = all(isinstance(statement, Skip | Keep) for statement in request.rules)
    if by_name and not (has_like or request.rules or request.dtype):
        sources = [StateSections(tree, request.direction.source, flatten(tree))]
    else:
        sources = sides(
            tree,
            request.direction.source is not Framework.TORCH,
            request,
            strict=not by_name or (request.dtype is not None and not has_like),
        )
    targets: Sequence[StateSections | None] = [None]
    if has_like:
        in_jax = request.direction.target is Framework.JAX
        like = request.like if in_jax or request.undoing else _with_source_lists(sources[0], request)
        targets = sides(like, in_jax, request, strict=not by_name)

    if by_name:
        context = PlanContext(sources[0], targets[0], request, by_name=True)
        if has_like:
            pairing.pair_by_name(context)
        passthrough.pass_through(context)
        if has_like:
            passthrough.fill_from_like(context, {})
            _check_slots(context)
        yield context
    if not by_name or (has_like and request.direction.changes_framework):
        for source in sources:
            for target in targets:
                yield by_sections(source, target, request)


def _with_source_lists(source: StateSections, request: Request) -> Any:
    if source.torch_optimizers:
        like = sides(request.like, False, request, strict=False)[0]
        source = pairing.without_membership(source, like, sections_of(request.rules).param_names)
    return passthrough.with_source_lists(request.like, source)


def sides(tree: Any, in_jax: bool, request: Request, strict: bool = True) -> list[StateSections]:
    rules = of_kind(request.rules, Rule)
    spelled_out = Matcher([rule for rule in rules if rule.jax.endswith("value")], forward=False)
    collections = [rule.collection for rule in rules if rule.collection]
    subtree = None if in_jax == (request.direction.source is Framework.TORCH) else request.selection.dotted_prefix
    try:
        return detect_sections(tree, in_jax, sections_of(request.rules), collections, spelled_out.takes, subtree)
    except BridgeError:
        if strict:
            raise
        return [StateSections(tree, Framework.JAX if in_jax else Framework.TORCH, flatten(tree))]


def torch_shaped(side: StateSections | None, context: PlanContext) -> TorchState:
    if side is None or not side.torch_optimizers:
        return TorchState({})
    given_names = context.sections.param_names
    if side.framework is Framework.TORCH:
        return torch_form.read(side, given_names)
    if side is context.target and torch_form.has_torch_keys(side):  # rules that go from torch to torch
        state = torch_form.read(side, allow_unnamed=True)
        return torch_form.read(side, given_names, allow_unnamed=True) if state.unnamed else state
    return torch_form.read(side, given_names, context.matcher.gives if context.from_torch else context.matcher.takes)


def by_sections(source: StateSections, target: StateSections | None, request: Request) -> PlanContext:
    if target and (request.direction.source is Framework.TORCH) and _is_stateless(source):
        target = optax_form.with_stateless_optimizer(target)
    context = PlanContext(source, target, request)
    state, template = torch_shaped(source, context), torch_shaped(target, context)
    if not (state.named_by_sections or template.named_by_sections):
        for note in state.notes + template.notes:
            context.builder.warn(note)
    weights.plan_model(context, state if (request.direction.source is Framework.TORCH) else template)
    model = list(context.builder.values)
    copies.plan(context)
    is_outlined = (
        target is None
        and (request.direction.source is Framework.TORCH)
        and context.sections.outline
        and state.parameters
    )
    if is_outlined and not context.builder.problems:
        return by_sections(source, sides(_outlined(context, model), True, request)[0], request)

    holder = source.optax
    left = holder is not None and not all(
        context.consume_if_skipped(path) for path in source.leaves if source.in_optimizer(path)
    )
    slot_names = {path: name for name, known in template.parameters.items() for path in known.slots.values()}
    if holder is not None and left and template.parameters:
        FromOptax(context, template).plan()
    elif holder is not None and left and not request.allow_unused:
        context.builder.mark_used(filter(source.in_optimizer, source.leaves))
        context.builder.problems.add(
            source.name(holder),
            "torch's param_groups cannot be told from Optax's state. Give a torch checkpoint that has an optimizer as "
            f"like, or leave this out with {excluding(dotted(holder))}.",
        )
    elif source.torch_optimizers and target and target.optax is not None:
        ToOptax(context, state).plan()
    elif target and state.indexed and not state.parameters:
        pairing.pair_by_name(context)  # a JAX source whose state no rule has renamed
    elif source.torch_optimizers and (target is None or target.torch_optimizers):
        torch_to_torch.plan(context, state, template if target else None)
    passed = [path for path in source.leaves if not context.builder.is_used(path)]
    passthrough.pass_through(context)
    if target:
        passthrough.fill_from_like(context, slot_names)
        _check_slots(context)
    copies.name_unlisted(context, [path for path in passed if path not in context.skipped])
    return context


def _is_stateless(source: StateSections) -> bool:
    """Whether a source has a torch optimizer, and that has no slots."""
    return bool(source.torch_optimizers) and all(state.fresh for _, state in pairing.each_optimizer(source))


def _check_slots(context: PlanContext) -> None:
    assert context.target
    if context.request.undoing or not context.target.torch_optimizers:
        return
    groups = [group for _, state in pairing.each_optimizer(context.source) for group in state.groups]
    for _, template in pairing.each_optimizer(context.target, context.sections.param_names):
        required.check_slots(context, template, groups)


def _outlined(context: PlanContext, model_paths: Sequence[KeyPath]) -> Any:
    """A `like` with the model as it is planned, and the optimizer that `Sections.outline` describes."""
    entries: dict[KeyPath, Any] = {path: AbstractTensor(t.shape, t.dtype) for path, t in context.builder.values.items()}
    model = {path: entries[path] for path in model_paths}
    depth = len(weights.Places(context).root)
    for line in context.sections.outline:
        path = tuple(Index(step) if step.isdecimal() else step for step in line.split("/"))
        if path[-1] == "*":
            for at, tensor in model.items():
                entries[(*path[:-1], *at[depth:])] = AbstractTensor(
                    tensor.shape, np.dtype(f"f{max(tensor.dtype.itemsize, 4)}")
                )
        else:
            entries[path] = AbstractTensor((), np.dtype(np.int32)) if path[-1] in ("count", "step") else None
    return nest(entries)

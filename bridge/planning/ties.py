"""Plans tied weights: those that a Tie names, and those that the config of `like` ties.

The *alias* is the name that is done without. Where the source has a tensor of its own for it, the two are compared as
they are read.
"""

from collections.abc import Collection, Mapping

from bridge.core.box import Shape
from bridge.core.elementwise import Agreeing
from bridge.core.errors import BridgeError, nearest
from bridge.core.remedies import excluding, setting
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, dotted
from bridge.optimizers.torch_form import TorchState
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.rows import Status
from bridge.rules.rule_lists import of_kind
from bridge.rules.statements import Tie


def drop_aliases(
    context: PlanContext, tensors: dict[str, LazyTensor], optimizer: TorchState, wanted: Mapping[str, Shape]
) -> None:
    """From torch, take the alias of each tie that holds out of the model's `tensors`."""
    for tie in of_kind(context.rules, Tie):
        if _holds(context, tie, tensors, optimizer, wanted):
            _drop_alias(context, tie, tensors)


def add_aliases(context: PlanContext, made: dict[str, MappedTensor]) -> None:
    """Towards torch, have each tied tensor that the rules have `made` appear under its alias too."""
    for tie in of_kind(context.rules, Tie):
        if tie.to not in made or (tie.optional and tie.torch in made):
            continue
        context.record_tie(tie)
        if tie.torch in made:
            _merge(context, made, tie, _untied(tie))
        if context.target is None or tie.torch in context.target.model:
            made[tie.torch] = made[tie.to]._replace(status=Status.TIED, note=f"the same as {tie.to}")


def drop_tied_in_like(context: PlanContext, made: dict[str, MappedTensor]) -> None:
    """Take out of `made` each alias that the config of `like` ties, and that `like` therefore has no place for."""
    for tie in context.request.like_ties:
        if tie.torch not in made or tie.to not in made:
            continue
        remedy = excluding(*map(dotted, _sources(context, made[tie.torch])))
        fault = (
            f"{tie.torch} is not equal to {tie.to}, though like's config ties them. Give a like whose config has "
            f"tie_word_embeddings false, or leave it out with {remedy}."
        )
        _merge(context, made, tie, fault)


def place_tied_in_like(context: PlanContext) -> None:
    """Where entries go by name, place each tensor that the config of `like` ties, and drop its alias."""
    source, target = context.source, context.target
    if target is None or not context.request.like_ties:
        return
    names = {name.replace("/", "."): name for name in source.model_tensors()}
    for tie in context.request.like_ties:
        made = {}
        for key in (tie.torch, tie.to):
            name = names.get(key)
            if name and not context.consume_if_skipped(source.model[name], name):
                tensor = source.leaves[source.model[name]]
                made[key] = MappedTensor(tensor, [name], tensor.dtype)
        place = target.model.get(tie.to)
        if len(made) == 2 and place and not context.skip_or_keep_for(target, [tie.to]):
            drop_tied_in_like(context, made)
            context.put(place, made[tie.to], _sources(context, made[tie.to]), in_model=True)


def warn_of_replaced(context: PlanContext, left_out: Collection[str]) -> None:
    """Warn if an optional tie holds towards torch only because the alias's own tensor is skipped or `left_out`."""
    if context.from_torch or context.request.undoing:
        return
    for tie in of_kind(context.rules, Tie):
        if not tie.optional or tie.torch not in context.ties:
            continue
        if context.target and tie.torch not in context.target.model:
            continue
        absent = [f".{name}".removesuffix(".value") for name in (*left_out, *map(dotted, context.skipped))]
        for path in context.matcher.reversed().targets_of(tie.torch):
            ending = "." + path.replace("/", ".")
            if any(name.endswith(ending) for name in absent):
                context.builder.warn(
                    f"With {path} left out, {tie.torch} is tied to {tie.to}, and gets its values. If that is not "
                    f"meant, take the Tie out, or give a preset {setting('tied', False)}."
                )


def _holds(
    context: PlanContext,
    tie: Tie,
    tensors: Mapping[str, LazyTensor],
    optimizer: TorchState,
    wanted: Mapping[str, Shape],
) -> bool:
    """An optional tie holds if `like` has no place for its alias, or with no `like`, if the source shows it tied."""
    if not tie.optional or tie.torch not in tensors:
        return True
    if context.target:
        return not any(name in wanted for name in context.matcher.targets_of(tie.torch))
    if tensors[tie.torch] is tensors.get(tie.to):
        return True
    return len({tie.torch, tie.to} & optimizer.parameters.keys()) == 1


def _drop_alias(context: PlanContext, tie: Tie, tensors: dict[str, LazyTensor]) -> None:
    """Take a tie's alias out of `tensors`. If it is a tensor of its own, the two are compared as they are read."""
    context.record_tie(tie)
    if tie.torch not in tensors:
        return
    alias = tensors.pop(tie.torch)
    problems = context.builder.problems
    if tie.to in tensors:
        with problems.about(tie.torch):
            tensors[tie.to] = _checked_equal(tensors[tie.to], alias, _untied(tie))
    else:
        problems.add(tie.torch, f"it is tied to {tie.to}, which is missing.{nearest(tie.to, tensors)}")
    context.drop(context.source.model[tie.torch], Status.TIED, f"equal to {tie.to}")


def _merge(context: PlanContext, made: dict[str, MappedTensor], tie: Tie, fault: str) -> None:
    """Take a tie's alias out of `made`, and have its original refused with `fault` unless the two are equal."""
    alias, original = made.pop(tie.torch), made[tie.to]
    with context.builder.problems.about(tie.torch):
        tensor = _checked_equal(original.tensor, alias.tensor, fault)
        made[tie.to] = original._replace(tensor=tensor)
        if tensor is not original.tensor:
            context.builder.add_probe(tie.torch, tensor)
    for path in _sources(context, alias):
        context.drop_duplicate(path, f"equal to {tie.to}")


def _sources(context: PlanContext, mapped: MappedTensor) -> list[KeyPath]:
    return [context.source.model[name] for name in mapped.sources]


def _checked_equal(original: LazyTensor, alias: LazyTensor, fault: str) -> LazyTensor:
    """`original`, compared with `alias` as it is read. Raises `fault` now if their shapes or dtypes differ."""
    if alias is original:
        return original
    if alias.shape != original.shape or alias.dtype != original.dtype:
        raise BridgeError(fault)
    return Agreeing([original, alias], fault)


def _untied(tie: Tie) -> str:
    return (
        f"{tie.torch} is not equal to {tie.to}, so they are not tied. Give it a Rule in place of the Tie. With a "
        f"preset, give {setting('tied', False)}, and a like or a config whose head is not tied."
    )

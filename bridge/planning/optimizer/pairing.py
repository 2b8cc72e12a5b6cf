"""Pairs the parameters and groups of two torch optimizers by name, where either is keyed by index.

`load_state_dict` goes by position alone, so what is loaded must be in the order of the optimizer that loads it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import KeyPath, branch, dotted, flatten, is_empty
from bridge.optimizers import torch_form
from bridge.optimizers.torch_form import MEMBERSHIP, Group, TorchState, unwrapped
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.rows import Status
from bridge.planning.sections import StateSections
from bridge.rules.statements import Keep


def each_optimizer(side: StateSections, given_names: Sequence[str] = ()) -> Iterator[tuple[str, TorchState]]:
    """Each optimizer that can be read, by its name. Two optimizers may well use the same names for their parameters."""
    for root in side.torch_optimizers:
        try:
            state = torch_form.read(replace(side, torch_optimizers=[root]), given_names, allow_unnamed=True)
        except BridgeError:
            continue
        yield dotted(root), state


def without_membership(source: StateSections, like: StateSections, given_names: Sequence[str]) -> StateSections:
    """`source` without its groups' lists of parameters, if the lists of `like` are to stand."""
    states = [state for side in (source, like) for _, state in each_optimizer(side)]
    are_named = given_names or not any(state.unnamed for state in states)
    if not (are_named and any(state.indexed for state in states)):
        return source
    leaves = {path: leaf for path, leaf in source.leaves.items() if not _is_membership(source, path)}
    return replace(source, leaves=leaves)


def _is_membership(side: StateSections, path: KeyPath) -> bool:
    return side.in_optimizer(path) and any(key in MEMBERSHIP for key in path[-2:])


def pair_by_name(context: PlanContext) -> None:
    """Place the state of each optimizer that would land on other parameters if it went by its keys."""
    assert context.target
    given_names = context.sections.param_names
    templates = dict(each_optimizer(context.target, given_names))
    for name, state in each_optimizer(context.source, given_names):
        template = templates.get(name)
        if template is None or not (state.groups and template.groups):
            continue
        if not (state.indexed or template.indexed):
            continue
        label = name or "The optimizer"
        if state.unnamed or template.unnamed:
            _ask_for_names(context, label, state, template)
        elif _go_by_position(state, template):
            _note_renamed(context, label, state, template)
        else:
            owners = _namesakes(state.parameters, template.parameters)
            _place_slots(context, state, template, owners)
            place_groups(context, state, template, owners)


def _namesakes(names: Iterable[str], wanted: Iterable[str]) -> dict[str, list[str]]:
    """For each wanted name, the one of `names` that is the same but for wrappers."""
    exact = set(names)
    bare = {unwrapped(name): name for name in names}
    found = {name: name if name in exact else bare.get(unwrapped(name)) for name in wanted}
    return {name: [owner] for name, owner in found.items() if owner is not None}


def _names(state: TorchState) -> list[str]:
    return [unwrapped(name) for group in state.groups for name in group.names]


def _keys(state: TorchState) -> list[list[str]]:
    return [[str(key) for key in group.keys] for group in state.groups]


def _is_labelled(state: TorchState) -> bool:
    return any("param_names" in group.values for group in state.groups)


def _go_by_position(state: TorchState, template: TorchState) -> bool:
    """Whether the entries can go by their keys, and no name speaks against it."""
    if any(parameter.flat for side in (state, template) for parameter in side.parameters.values()):
        return False
    if [len(group.keys) for group in state.groups] != [len(group.keys) for group in template.groups]:
        return False
    if not template.fresh and _keys(state) != _keys(template):
        return False
    shared = set(_names(state)) & set(_names(template))
    pairs = zip(_names(state), _names(template), strict=True)
    return all(ours == theirs or not {ours, theirs} & shared for ours, theirs in pairs)


def _ask_for_names(context: PlanContext, label: str, state: TorchState, template: TorchState) -> None:
    """With no names on either side, the order is all there is, as it is for torch itself."""
    assert context.target
    target, builder = context.target, context.builder
    if state.unnamed and template.unnamed:
        return
    side = "the source" if state.unnamed else "like"
    remedy = f"To pair them by name, give Sections(param_names=[...]) in the order of {side}'s groups."
    labels = _leaves(target, [path for group in template.groups for path in group.paths.get("param_names", ())])
    are_kept = context.request.allow_missing or all(
        context.skip_or_keep_for(target, [target.name(path)]) for path in labels
    )
    if state.unnamed and not are_kept:
        builder.close(labels)
        builder.problems.add(label, f"like names its parameters, and the source does not. {remedy}")
    elif len(state.parameters) > 1:
        note = f"{label} was paired with like's by position, since {side} does not name its parameters. {remedy}"
        builder.warn(note)


def _note_renamed(context: PlanContext, label: str, state: TorchState, template: TorchState) -> None:
    pairs = zip(_names(state), _names(template), strict=True)
    if renamed := [f"{ours} with {theirs}" for ours, theirs in pairs if ours != theirs]:
        note = f"{label} has other names than like's, so it was paired by position: {listed(renamed)}."
        context.builder.warn(note)


def _place_slots(
    context: PlanContext, state: TorchState, template: TorchState, owners: Mapping[str, Sequence[str]]
) -> None:
    assert context.target
    source, target, builder = context.source, context.target, context.builder
    names = {owner: name for name, (owner,) in owners.items()}
    for owner, parameter in state.parameters.items():
        for slot, path in parameter.slots.items():
            if context.consume_if_skipped(path, owner):
                continue
            if owner not in names:
                _without_place(context, path, f"like's optimizer has no parameter {owner}.")
                continue
            wanted = template.parameters[names[owner]]
            place = wanted.slots.get(slot) or wanted.path(slot)
            if wanted.slots and slot not in wanted.slots:
                _without_place(context, path, f"like's optimizer has no {slot} for {owner}.")
            elif isinstance(context.skip_or_keep_for(target, [target.name(place)]), Keep):
                context.drop(path)
            else:
                _copy(context, path, place, names[owner])
    homes = {parameter.home for parameter in state.parameters.values()}
    for path, leaf in source.leaves.items():  # what is empty must not take the place of another parameter's state
        if is_empty(leaf) and (path in homes or path[:-1] in homes):
            builder.mark_used([path])


def _without_place(context: PlanContext, path: KeyPath, fault: str) -> None:
    builder, name = context.builder, context.source.name(path)
    if context.request.allow_unused:
        context.drop_unplaced(path)
    else:
        builder.mark_used([path])
        builder.problems.add(name, f"{fault} Leave it out with {excluding(dotted(path))}.")


def _copy(context: PlanContext, path: KeyPath, place: KeyPath, parameter: str = "") -> None:
    leaf = context.source.leaves[path]
    if isinstance(leaf, LazyTensor):
        context.add_slot(place, parameter, MappedTensor(leaf, [], leaf.dtype))
    context.copy_entry(place, path)


def pair_groups(
    context: PlanContext, state: TorchState, template: TorchState, renamed: Mapping[str, Sequence[str]]
) -> None:
    """Place the groups of a state whose slots rules have moved. `renamed` has the source's names for like's."""
    if state.unnamed or template.unnamed:
        return
    names, wanted = ([group.names for group in side.groups] for side in (state, template))
    if names == wanted and _keys(state) == _keys(template) and _is_labelled(state) == _is_labelled(template):
        return
    if context.from_torch:
        owners = renamed
    elif state.indexed or template.indexed:  # the groups have torch's names on both sides
        owners = _namesakes([name for group in names for name in group], template.parameters)
    else:
        return
    if any(name in owners for group in wanted for name in group):
        place_groups(context, state, template, owners)


def place_groups(
    context: PlanContext, state: TorchState, template: TorchState, owners: Mapping[str, Sequence[str]]
) -> None:
    """Each of like's groups keeps its parameters, and gets the settings that those have in the source."""
    source, builder = context.source, context.builder
    group_of = {name: group for group in state.groups for name in group.names}
    for wanted in template.groups:
        members = [owner for name in wanted.names for owner in owners.get(name, ()) if owner in group_of]
        givers = {group_of[owner]: owner for owner in members}
        for key, places in wanted.paths.items():
            if key in MEMBERSHIP or not givers:
                for place in _leaves(context.target, places):
                    builder.keep(place)
        settings = [key for group in givers for key in group.values if key not in MEMBERSHIP]
        for key in dict.fromkeys(settings):
            _place_setting(context, key, givers, wanted)
    for group in state.groups:
        for path in _leaves(source, [path for paths in group.paths.values() for path in paths]):
            if not context.consume_if_skipped(path):
                context.drop(path, Status.STORED, "like's groups stand")


def _leaves(side: StateSections | None, roots: Iterable[KeyPath]) -> list[KeyPath]:
    assert side
    return [(*root, *inner) for root in roots for inner in flatten(branch(side.tree, root))]


def _place_setting(context: PlanContext, key: str, givers: Mapping[Group, str], wanted: Group) -> None:
    assert context.target
    source, target, builder = context.source, context.target, context.builder
    giver = next(group for group in givers if key in group.values)
    origin = giver.paths[key][0]
    if context.skip_or_keep_for(source, [source.name(origin)]):
        return
    for place in wanted.places(key):
        if context.skip_or_keep_for(target, [target.name(place)]):
            continue
        if other := next((group for group in givers if group.values.get(key) != giver.values[key]), None):
            builder.close(_leaves(target, wanted.paths.get(key, ())))
            builder.problems.add(
                target.name(place),
                f"{givers[giver]} has {giver.values[key]} in the source, and {givers[other]} has "
                f"{other.values.get(key)}, so they cannot share a group. Build like with the source's groups.",
            )
        elif key in wanted.paths:
            for path in _leaves(source, [origin]):
                _copy(context, path, (*place, *path[len(origin) :]))
        else:  # such as initial_lr, which a fresh optimizer lacks
            builder.mark_used(_leaves(source, [origin]))
            context.put_value(place, giver.values[key], origin)

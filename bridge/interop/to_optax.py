"""Builds the Optax transformation that computes what a torch optimizer computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import optax

from bridge.core.errors import BridgeError, InvalidValue, Problems, nearest, warn
from bridge.core.globs import matches
from bridge.core.ranks import Ranks
from bridge.core.remedies import option
from bridge.core.tree import is_instance
from bridge.interop import optax_builders, untrained
from bridge.interop.partition import FROZEN, Branch, Partition
from bridge.optimizers import hyperparameters, membership, torch_form
from bridge.optimizers.torch_form import Group, TorchState
from bridge.optimizers.units import Units
from bridge.optimizers.updates import update_settings
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.plan import Options, plan_for
from bridge.pipeline.preset_choice import choose_preset
from bridge.pipeline.reading import Reading
from bridge.pipeline.source import open_source
from bridge.planning.alternatives import settled
from bridge.planning.preview import preview_parameters
from bridge.planning.request import NO_LIKE, Request
from bridge.planning.sections import Framework, StateSections
from bridge.planning.selection import Selection, globs
from bridge.rules.rule_lists import Rules, collect, from_data, of_kind, sections_of
from bridge.rules.statements import Rule
from bridge.storage.urls import is_path
from bridge.types import Globs, Like, Optimizer, ProcessGroup, RulesLike, Schedule, Source

_T = TypeVar("_T")

_NOT_BUILT = "No transformation was built."
_UNNAMED_SCALES = (
    "The rules scale or offset some parameters, and this optimizer has no names to tell which, so the transformation "
    "does not allow for it. Pass to_optax get_state(model, optimizer)."
)
# Settings that some Lions keep on the optimizer itself, and not in its state: each attribute, with its argument.
_OUTSIDE_THE_STATE = {"decoupled_wd": "decoupled_weight_decay", "maximize": "maximize"}


def to_optax(
    source: Source | Optimizer,
    *,
    like: Like | None = None,
    rules: RulesLike = (),
    schedule: Schedule | Sequence[Schedule] | None = None,
    decoupled: bool | None = None,
    frozen: Globs = (),
    max_grad_norm: float | None = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    group: ProcessGroup | None = None,
) -> optax.GradientTransformation:
    """Build the Optax transformation that computes what the torch optimizer in `source` computes.

    It knows SGD, Adam, AdamW, AMSGrad, Adamax, NAdam, RAdam, RMSprop, Adagrad, Adadelta, Rprop, Lion and
    TransformerEngine's FusedAdam, and approximates Adafactor and Muon. It reads settings and steps, and no moments: the
    transformation's state starts empty, as any other's does, and `to_jax(source, like=...)` fills it. It warns of each
    key in `param_groups` that it does not act on.

    A parameter whose rule has a `scale` or an `offset` moves as torch's would, so the loss curve is the same. What you
    chain around the result sees JAX's gradients, so clip such a model with `max_grad_norm`.

    With sharded live state this is collective: every rank of its mesh must call it.

    Args:
        source: A checkpoint's path, a state as `get_state` gives it, or a torch optimizer.
        like: The JAX model, where the rules need it to tell which parameters each group has.
        rules: The rules from torch's names to JAX's.
        schedule: The learning rate at a count: one function, or one for each group. With none, the stored rate stays.
        decoupled: Whether weight decay acts as in AdamW, where the state does not say.
        frozen: Globs on the torch names of parameters that must not move. Those that have no state while others do
            are frozen anyway.
        max_grad_norm: Clip the gradients first, as `torch.nn.utils.clip_grad_norm_` would clip torch's. The norm is
            over the parameters that the transformation trains, and leaves out the frozen ones.
        subtree: The branch of the source to read, as in `to_jax`.
        include: Globs on the source's entries to read. With none, all are.
        exclude: Globs on the source's entries to leave out.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.

    Returns:
        The transformation. Groups that differ, and parameters whose steps differ, get branches of `optax.partition`.

    Raises:
        BridgeError: If the source has no optimizer or one that Optax cannot compute, if the state does not say how
            its weight decay acts, or if the rules do not tell which JAX parameters each group has.

    Examples:
        Take one step in torch, and the next in Optax with the same momentum:

        >>> import bridge, jax.numpy as jnp, torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        >>> model.weight.grad = torch.ones(1, 1)
        >>> optimizer.step()
        >>> source = bridge.get_state(model, optimizer)
        >>> rules = [bridge.Rule("weight", "kernel", "o i -> i o")]
        >>> transformation = bridge.to_optax(source, rules=rules)
        >>> params = {"kernel": jnp.zeros((1, 1))}
        >>> like = {"params": params, "opt_state": transformation.init(params)}
        >>> state = bridge.to_jax(source, like=like, rules=rules)
        >>> gradients = {"kernel": jnp.ones((1, 1))}
        >>> updates, _ = transformation.update(gradients, state["opt_state"], state["params"])
        >>> updates["kernel"].item()
        -0.75
    """
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InvalidValue(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm}.")
    frozen = globs(frozen)
    tree = _as_tree(source)
    ranks = ranks_for([tree], group)
    template = NO_LIKE if like is None else open_source(like, ranks, "like").tree
    side, request, remarks = _open(tree, template, ranks, rules, Selection(subtree, globs(include), globs(exclude)))
    state = _read_optimizer(side, sections_of(request.rules).param_names)
    for note in (*remarks, *state.notes, *_unused(state, decoupled, frozen)):
        warn(note)

    labels, branches = _branches(state, _rates(state, schedule), decoupled, frozen)
    used = set(labels.values())
    live = untrained.live_parameters(source, state)
    trained = {name for name, label in labels.items() if label != FROZEN}
    untrained.warn_of_gradless(live, trained, is_named=not state.unnamed)
    knows_the_model = bool(side.model) and not state.unnamed
    held = None if knows_the_model else untrained.elements_held(state, live)
    if state.unnamed:
        if len(used) > 1:
            raise state.unnamed
        if any(rule.scale != 1 or rule.offset for rule in of_kind(request.rules, Rule)):
            warn(_UNNAMED_SCALES)
        if max_grad_norm is None:
            return untrained.checking_size(branches[used.pop()].transformation, held)
        partition = Partition(branches, {}, used, {}, max_grad_norm)
    else:
        targets: Sequence[StateSections | None] = [None]
        if like is not None:
            targets = request.detect(template, Framework.JAX)
        jax_labels, units = _in_jax(side, targets, request, state, labels)
        partition = Partition(branches, jax_labels, used, units, max_grad_norm)
    return untrained.checking_size(optax.GradientTransformationExtraArgs(partition.init, partition.update), held)


def _as_tree(source: Any) -> Source:
    if not is_instance(source, "torch.optim", "Optimizer"):
        return source
    for attribute, argument in _OUTSIDE_THE_STATE.items():
        if getattr(source, attribute, None) is True and argument not in source.defaults:
            warn(f"This optimizer keeps {argument}=True outside its param_groups, and it was not carried over.")
    return source.state_dict()


def _open(
    source: Source, like: Any, ranks: Ranks, given_rules: RulesLike, selection: Selection
) -> tuple[StateSections, Request, Sequence[str]]:
    """The selected part of the source in torch's form, the request to read it under, and the selection's warnings."""
    rules = collect(given_rules)
    reading = Reading(param_names=tuple(sections_of(rules).param_names))
    opened = open_source(source, ranks, selection=None if is_path(source) else selection, reading=reading)
    if opened.is_part_of_run and not _has_optimizer(opened.tree, rules):
        opened.reopen_whole()
    for note in opened.notes:
        warn(note)
    origin = opened.checkpoint.manifest.origin if opened.checkpoint else None
    if origin and origin.direction == "to_jax":  # we wrote it from a torch checkpoint, which it remembers
        opened.tree = plan_for(opened, Framework.TORCH, None, Options()).tree
        rules = rules or from_data(origin.rules)
    rules, choice = choose_preset(rules, selection, replace(opened, side=Framework.TORCH), None, Framework.JAX)
    tree, _, remarks = selection.apply(opened.tree)
    remembered_sizes = origin.sizes if origin else {}
    request = settled(tree, Request(like=like, rules=rules, sizes=opened.config(rules) | remembered_sizes))
    return request.detect(tree, Framework.TORCH)[0], request, [*choice, *remarks]


def _has_optimizer(tree: Any, rules: Rules) -> bool:
    """Whether a part of a trainer's checkpoint has an optimizer whose groups list their parameters."""
    side = Request(rules=rules).detect(tree, Framework.TORCH, strict=False)[0]
    return torch_form.read(side, allow_unnamed=True).grouped


def _read_optimizer(side: StateSections, names: Sequence[str]) -> TorchState:
    """The source's optimizer. Parameters with no names get numbers, which do as long as all are treated alike."""
    state = torch_form.read(side, names, allow_unnamed=not names)
    if state.unlisted:
        raise InvalidValue(f"{membership.unknown([group.values for group in state.groups])} {membership.ASK}.")
    if not state.grouped:
        raise InvalidValue(
            "The source has no optimizer with param_groups. Pass get_state(model, optimizer), or a checkpoint of it."
        )
    problems = Problems()
    for name, parameter in state.parameters.items():
        try:
            state.algorithm(name)
        except BridgeError as error:
            problems.add("the optimizer", str(error))
        if parameter.group and "lr" not in parameter.group.values:
            problems.add("the optimizer", "its param_groups have no lr.")
    problems.raise_any(_NOT_BUILT)
    return state


def _unused(state: TorchState, decoupled: bool | None, frozen: Sequence[str]) -> list[str]:
    """Warnings of the settings and arguments that the transformation will not act on."""
    notes = hyperparameters.unknown_notes(state)
    for name in state.parameters:
        algorithm = state.algorithm(name)
        group = state.settings(name)
        for setting in algorithm.ignored(group):
            notes.append(f"{algorithm.name}'s {setting} has no counterpart in Optax, and was not carried over.")
        is_overruled = decoupled is not None and algorithm.is_decoupled(group) not in (None, decoupled)
        if is_overruled and group.get("weight_decay"):
            notes.append(f"{option('decoupled', decoupled)} was not used: this {algorithm.name} state says otherwise.")
    for glob in frozen:
        if not any(matches(name, [glob]) for name in state.parameters):
            remedy = f" {state.unnamed}" if state.unnamed else nearest(glob, state.parameters)
            notes.append(f"{option('frozen', glob)} matches none of the optimizer's parameters.{remedy}")
    return list(dict.fromkeys(notes))


def _rates(state: TorchState, schedule: Schedule | Sequence[Schedule] | None) -> dict[Group | None, float | Schedule]:
    """The learning rate or the schedule of each group."""
    groups = state.groups
    if schedule is None:
        if any(group.values.get("initial_lr") is not None for group in groups):
            warn("A scheduler was driving this optimizer. With no schedule, its rate stays where it is.")
        return {group: group.values["lr"] for group in groups}
    if callable(schedule):
        first_rates = {group.values.get("initial_lr", group.values["lr"]) for group in groups}
        if len(first_rates) > 1:
            warn("The groups have different learning rates, and one schedule gives them all the same.")
        return dict.fromkeys(groups, schedule)
    schedules = list(schedule)
    if len(schedules) != len(groups):
        raise InvalidValue(f"schedule must be one function, or one for each of the {len(groups)} groups.")
    return dict(zip(groups, schedules, strict=True))


def _branches(
    state: TorchState, rates: Mapping[Group | None, float | Schedule], decoupled: bool | None, frozen: Sequence[str]
) -> tuple[dict[str, str], dict[str, Branch]]:
    """Each torch parameter's label, and each label's transformation. A label stands for one update at one step."""
    labels = {}
    branches = {FROZEN: Branch(optax.set_to_zero(), None)}
    kinds: dict[tuple[str, str], str] = {}
    for name, parameter in state.parameters.items():
        if matches(name, frozen) or _has_had_no_gradient(state, name):
            labels[name] = FROZEN
            continue
        settings = update_settings(state, name, rates[parameter.group], decoupled)
        kind = (settings.fingerprint(), repr(state.scalar(name)))
        label = kinds.setdefault(kind, f"group{len(kinds)}")
        if label not in branches:
            algorithm = state.algorithm(name)
            branches[label] = Branch(optax_builders.build(algorithm, settings), algorithm)
        labels[name] = label
    return labels, branches


def _has_had_no_gradient(state: TorchState, name: str) -> bool:
    """Whether a parameter has no state, though others have some and a step would have given it some too."""
    if state.parameters[name].slots or state.fresh:
        return False
    algorithm = state.algorithm(name)
    return algorithm.counts_steps or bool(algorithm.required(state.settings(name)))


def _in_jax(
    source: StateSections,
    targets: Sequence[StateSections | None],
    request: Request,
    state: TorchState,
    labels: Mapping[str, str],
) -> tuple[dict[str, str], dict[str, Units]]:
    """The label of each JAX name, and the units of those that a rule scales or offsets. Names are spelled with dots."""
    names, owners, units, outsiders, problems = preview_parameters(source, state, targets, request)
    jax_labels = dict.fromkeys(names, FROZEN)
    for name, parameters in owners.items():
        if len({labels[parameter] for parameter in parameters}) > 1:
            problems.add(name, f"it stacks {', '.join(parameters[:3])}, which differ in their group or step.")
        jax_labels[name] = labels[parameters[0]]
    problems.raise_any(_NOT_BUILT)
    untrained.warn_of_outsiders({name: rest for name, rest in outsiders.items() if jax_labels[name] != FROZEN})
    return _with_dots(jax_labels), _with_dots(units)


def _with_dots(by_name: Mapping[str, _T]) -> dict[str, _T]:
    return {name.replace("/", "."): value for name, value in by_name.items()}

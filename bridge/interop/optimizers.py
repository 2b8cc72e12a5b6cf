"""Builds the Optax transformation that computes what a torch optimizer computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax

from bridge.core.errors import BridgeError, InvalidValue, nearest, warn
from bridge.core.globs import matches
from bridge.core.tree import is_instance
from bridge.interop import transformations
from bridge.jobs.planning import Options, plan_for
from bridge.jobs.sources import open_source, team_for
from bridge.mapping import weights
from bridge.mapping.attempts import sides
from bridge.mapping.crossing import Crossing
from bridge.mapping.optimizers import torch_form
from bridge.mapping.optimizers.torch_form import TorchState
from bridge.mapping.optimizers.torch_to_torch import mover_from
from bridge.mapping.request import Request
from bridge.mapping.rules import collect, from_data, sections_of
from bridge.mapping.sections import Side
from bridge.mapping.selection import globs
from bridge.pytrees.structure import path_of

Schedule = Callable[[Any], Any]
FROZEN = "frozen"
_NOT_ARITHMETIC = ("param_names", "foreach", "fused", "capturable", "differentiable", "step")


def to_optax(
    source: Any,
    *,
    like: Any = None,
    rules: Any = (),
    schedule: Schedule | Sequence[Schedule] | None = None,
    decoupled: bool | None = None,
    frozen: str | Iterable[str] = (),
) -> optax.GradientTransformation:
    """The transformation for the optimizer in `source`: a checkpoint's path, or a state as `get_state` gives it.

    Its state starts empty, as any transformation's does; `to_jax(source, like=...)` fills it. `rules` and `like` (the
    model) tell which parameters each group has. `schedule` gives the learning rate at a count, for all groups or as
    a list. `decoupled` says how weight decay acts where the state does not. Parameters that the optimizer has never
    stepped do not move, nor do those that match the `frozen` globs on torch's names.
    """
    source = source.state_dict() if is_instance(source, "torch.optim", "Optimizer") else source
    team = team_for([source])
    opened, rules = open_source(source, team), collect(rules)
    origin = opened.checkpoint and opened.checkpoint.manifest.origin
    if origin and origin.direction == "to_jax":
        opened.tree, rules = plan_for(opened, "torch", None, Options()).tree, rules or from_data(origin.rules)
    request = Request(rules=rules, sizes=opened.config() | (origin.sizes if origin else {}))
    side = sides(opened.tree, False, request)[0]
    state, unnamed = _state(side, sections_of(rules).param_names)
    rates = _rates(state, schedule)

    labels: dict[str, str] = {}
    kinds: dict[str, str] = {}
    built = {FROZEN: optax.set_to_zero()}
    for name in state.parameters:
        labels[name] = FROZEN
        if not matches(name, globs(frozen)) and (state.parameters[name].slots or not _others_have_state(state, name)):
            settings = _settings(state, name, rates, decoupled)
            kind = repr(({k: v for k, v in settings.items() if k not in _NOT_ARITHMETIC}, state.scalar(name)))
            labels[name] = kinds.setdefault(kind, f"group{len(kinds)}")
            if labels[name] not in built:
                built[labels[name]] = _transformation(state, name, settings)
    if unnamed:
        if len(set(labels.values())) > 1:
            raise unnamed
        return built[next(iter(labels.values()))]
    targets = sides(open_source(like, team, "like").tree, True, request) if like is not None else [None]
    return _by_label(built, _jax_labels(side, targets, request, state, labels), set(labels.values()))


def _state(side: Side, names: Sequence[str]) -> tuple[TorchState, BridgeError | None]:
    """If the parameters have no names, they get numbers, which do as long as all are treated alike."""
    try:
        state, unnamed = torch_form.read(side, names), None
    except BridgeError as error:
        if names:
            raise
        count = sum("params" in path[-2:-1] and "param_groups" in path for path in side.leaves)
        state, unnamed = torch_form.read(side, [f"#{number}" for number in range(count)]), error
    if not state.groups:
        raise InvalidValue(
            "The source has no optimizer with param_groups. Pass get_state(model, optimizer), or a checkpoint of it."
        )
    return state, unnamed


def _others_have_state(state: TorchState, name: str) -> bool:
    """Whether a parameter with no state is one that has had no gradient, and not one of a stateless optimizer."""
    settings = state.settings(name) or {}
    return not state.fresh and (state.algorithm(name).has_step or bool(settings.get("momentum")))


def _rates(state: TorchState, schedule: Any) -> dict[Any, Any]:
    first = [group.values.get("initial_lr") for group in state.groups]
    if schedule is None:
        if any(rate is not None for rate in first):
            warn("A scheduler was driving this optimizer. With no schedule, its rate stays where it is.")
        return {group: group.values["lr"] for group in state.groups}
    if callable(schedule) and len({group.values.get("initial_lr", group.values["lr"]) for group in state.groups}) > 1:
        warn("The groups have different learning rates, and one schedule gives them all the same.")
    schedules = [schedule] * len(state.groups) if callable(schedule) else list(schedule)
    if len(schedules) != len(state.groups):
        raise InvalidValue(f"schedule must be one function, or one for each of the {len(state.groups)} groups.")
    return dict(zip(state.groups, schedules, strict=True))


def _settings(state: TorchState, name: str, rates: Mapping[Any, Any], decoupled: bool | None) -> dict[str, Any]:
    parameter, algorithm = state.parameters[name], state.algorithm(name)
    values = state.settings(name) or {}
    decay = values.get("weight_decay", 0)
    stated = algorithm.always_decoupled or values.get("decoupled_weight_decay")
    if stated is None and algorithm.name in ("Adam", "FusedAdam"):
        if decoupled is None and (decay or algorithm.name == "FusedAdam"):
            raise InvalidValue(
                f"This {algorithm.name} state does not say how its weight decay acts. Pass decoupled=True for AdamW "
                "(adam_w_mode=True, TransformerEngine's default), or decoupled=False for L2."
            )
        stated = decoupled
    product = state.leaves.get(parameter.slots.get("mu_product", ()))
    return values | {
        "lr": rates[parameter.group],
        "base_lr": values["lr"] if algorithm.name == "Rprop" else None,
        "initial_lr": None,
        "decoupled": decay if stated else None,
        "weight_decay": 0 if stated else decay,
        "fresh": not parameter.slots,
        "scalars": getattr(product, "dtype", np.float32),
    }


def _transformation(state: TorchState, name: str, settings: dict[str, Any]) -> optax.GradientTransformation:
    before = [optax.scale(-1)] * bool(settings.get("maximize"))
    before += [optax.add_decayed_weights(settings["weight_decay"])] * bool(settings["weight_decay"])
    core = state.algorithm(name).build(optax, transformations, SimpleNamespace(**settings))
    return optax.chain(*before, core) if before else core


def _jax_labels(
    source: Side, targets: Sequence[Side | None], request: Request, state: TorchState, labels: Mapping[str, str]
) -> dict[str, str]:
    """The label of each JAX name, spelled with dots."""
    for target in (*targets, None):
        crossing = Crossing(source, target, request)
        weights.bind_model(crossing, state)
        owners = mover_from(crossing, state, {}).owners
        if not crossing.draft.problems:
            break
    found = {name: FROZEN for move in crossing.moves for name in move.targets.values()}
    for name, parameters in owners.items():
        if len({labels[parameter] for parameter in parameters}) > 1:
            crossing.draft.problems.add(
                name, f"it stacks {', '.join(parameters[:3])}, which differ in their group or step."
            )
        found[name] = labels[parameters[0]]
    crossing.draft.problems.raise_any("No transformation was built.")
    return {name.replace("/", "."): label for name, label in found.items()}


def _by_label(built: Mapping[str, Any], labels: Mapping[str, str], used: set[str]) -> optax.GradientTransformation:
    """A partition by those labels, or where the parameters all have one label, that label's own transformation."""

    def label(keys: tuple, _: Any) -> str:
        name = ".".join(map(str, path_of(keys)))
        options = [
            bare for full in (name, name.removesuffix(".value")) for bare in (full, full.removeprefix("params."))
        ]
        options += [option.removeprefix("model.") for option in options]
        if (found := next((labels[option] for option in options if option in labels), None)) is None and len(used) > 1:
            raise BridgeError(
                f"The torch model has nothing for {name}. Pass to_optax the rules.{nearest(name, labels)}"
            )
        return found or next(iter(used))

    def chosen(params: Any) -> optax.GradientTransformation:
        tree = jax.tree_util.tree_map_with_path(label, params)
        present = sorted(set(jax.tree.leaves(tree)))
        return (
            built[present[0]]
            if len(present) == 1
            else optax.partition({key: built[key] for key in present}, lambda _: tree)
        )

    return optax.GradientTransformationExtraArgs(
        lambda params: chosen(params).init(params),
        lambda updates, state, params=None, **_: chosen(updates).update(updates, state, params),
    )

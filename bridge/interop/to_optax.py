"""Builds the Optax transformation that computes what a torch optimizer computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax

from bridge.core.errors import BridgeError, InvalidValue, Problems, nearest, warn
from bridge.core.globs import matches
from bridge.core.remedies import option
from bridge.core.tree import is_instance
from bridge.interop import transformations
from bridge.optimizers.algorithms import Algorithm
from bridge.pipeline.plan import Options, plan_for
from bridge.pipeline.source import open_source, ranks_for
from bridge.planning.optimizer import hyperparameters, torch_form
from bridge.planning.optimizer.torch_form import TorchState
from bridge.planning.preview import preview_parameters
from bridge.planning.request import Request
from bridge.planning.sections import Framework, StateSections
from bridge.planning.selection import Selection, globs
from bridge.pytrees.structure import path_of
from bridge.rules.statements import collect, from_data, sections_of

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
    subtree: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> optax.GradientTransformation:
    """The Optax transformation that computes what the torch optimizer in `source` computes.

    Its state starts empty, as any transformation's does, and `to_jax(source, like=...)` fills it. It warns of each
    key in `param_groups` that it does not act on. With sharded live state, every rank of its mesh must call this.

    Args:
        source: A checkpoint's path, a state as `get_state` gives it, or a torch optimizer.
        like: The JAX model, where the rules need it to tell which parameters each group has.
        rules: The rules from torch's names to JAX's.
        schedule: The learning rate at a count: one function, or one for each group. With none, the stored rate stays.
        decoupled: Whether weight decay acts as in AdamW, where the state does not say.
        frozen: Globs on the torch names of parameters that must not move. Those that have no state while others do
            are frozen anyway.
        subtree: The branch of the source to read, as in `to_jax`.
        include: Globs on the source's entries to read. With none, all are.
        exclude: Globs on the source's entries to leave out.

    Returns:
        The transformation. Groups that differ, and parameters whose steps differ, get branches of `optax.partition`.

    Raises:
        BridgeError: If the source has no optimizer or one that Optax cannot compute, if the state does not say how
            its weight decay acts, or if the rules do not tell which JAX parameters each group has.
    """
    source = source.state_dict() if is_instance(source, "torch.optim", "Optimizer") else source
    ranks = ranks_for([source])
    opened, rules = open_source(source, ranks), collect(rules)
    for note in opened.notes:
        warn(note)
    origin = opened.checkpoint and opened.checkpoint.manifest.origin
    if origin and origin.direction == "to_jax":
        opened.tree, rules = plan_for(opened, "torch", None, Options()).tree, rules or from_data(origin.rules)
    tree, _, remarks = Selection(subtree, globs(include), globs(exclude)).apply(opened.tree)
    request = Request(rules=rules, sizes=opened.config(rules) | (origin.sizes if origin else {}))
    side = request.detect(tree, Framework.TORCH)[0]
    state = _state(side, sections_of(rules).param_names)
    for note in (*remarks, *state.notes, *_unused(state, decoupled, globs(frozen))):
        warn(note)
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
    if state.unnamed:
        if len(set(labels.values())) > 1:
            raise state.unnamed
        return built[next(iter(labels.values()))]
    targets = request.detect(open_source(like, ranks, "like").tree, Framework.JAX) if like is not None else [None]
    return _by_label(built, _jax_labels(side, targets, request, state, labels), set(labels.values()))


def _state(side: StateSections, names: Sequence[str]) -> TorchState:
    """If the parameters have no names, they get numbers, which do as long as all are treated alike."""
    state = torch_form.read(side, names, allow_unnamed=not names)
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
    problems.raise_any("No transformation was built.")
    return state


def _unused(state: TorchState, decoupled: bool | None, frozen: Sequence[str]) -> list[str]:
    """Warnings of the settings and arguments that the transformation will not act on."""
    notes = hyperparameters.unknown_notes(state)
    for name in state.parameters:
        algorithm, values = state.algorithm(name), state.settings(name) or {}
        for setting in algorithm.ignored(values):
            notes.append(f"{algorithm.name}'s {setting} has no counterpart in Optax, and was not carried over.")
        is_decoupled = _is_decoupled(algorithm, values)
        if decoupled is not None and is_decoupled not in (None, decoupled) and values.get("weight_decay"):
            notes.append(f"{option('decoupled', decoupled)} was not used: this {algorithm.name} state says otherwise.")
    for glob in frozen:
        if not any(matches(name, [glob]) for name in state.parameters):
            remedy = f" {state.unnamed}" if state.unnamed else nearest(glob, state.parameters)
            notes.append(f"{option('frozen', glob)} matches none of the optimizer's parameters.{remedy}")
    return list(dict.fromkeys(notes))


def _is_decoupled(algorithm: Algorithm, values: Mapping[str, Any]) -> bool | None:
    """How the weight decay acts, or None if the state does not say."""
    if algorithm.always_decoupled:
        return True
    stated = values.get("decoupled_weight_decay")
    return None if stated is None and algorithm.either_decay else bool(stated)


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
    stated = _is_decoupled(algorithm, values)
    if stated is None:
        if decoupled is None and (decay or algorithm.always_asks):
            raise InvalidValue(
                f"This {algorithm.name} state does not say how its weight decay acts. Pass {option('decoupled', True)} "
                f"for AdamW (adam_w_mode=True, TransformerEngine's default), or {option('decoupled', False)} for L2."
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
    before = []
    if settings.get("maximize"):
        before.append(optax.scale(-1))
    if settings["weight_decay"]:
        before.append(optax.add_decayed_weights(settings["weight_decay"]))
    core = state.algorithm(name).build(optax, transformations, SimpleNamespace(**settings))
    return optax.chain(*before, core) if before else core


def _jax_labels(
    source: StateSections,
    targets: Sequence[StateSections | None],
    request: Request,
    state: TorchState,
    labels: Mapping[str, str],
) -> dict[str, str]:
    """The label of each JAX name, spelled with dots."""
    names, owners, problems = preview_parameters(source, state, targets, request)
    found = dict.fromkeys(names, FROZEN)
    for name, parameters in owners.items():
        if len({labels[parameter] for parameter in parameters}) > 1:
            problems.add(name, f"it stacks {', '.join(parameters[:3])}, which differ in their group or step.")
        found[name] = labels[parameters[0]]
    problems.raise_any("No transformation was built.")
    return {name.replace("/", "."): label for name, label in found.items()}


def _by_label(built: Mapping[str, Any], labels: Mapping[str, str], used: set[str]) -> optax.GradientTransformation:
    """A partition by those labels, or where the parameters all have one label, that label's own transformation."""

    def label(keys: tuple, _: Any) -> str:
        name = ".".join(map(str, path_of(keys)))
        spellings = [
            bare for full in (name, name.removesuffix(".value")) for bare in (full, full.removeprefix("params."))
        ]
        spellings += [spelling.removeprefix("model.") for spelling in spellings]
        found = next((labels[spelling] for spelling in spellings if spelling in labels), None)
        if found is None and len(used) > 1:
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

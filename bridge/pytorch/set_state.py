"""Loads a state into a model and its optimizers, once all of it is known to fit on every rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from bridge.core.box import Box
from bridge.core.errors import InvalidType, InvalidValue, warn
from bridge.core.ranks import Ranks
from bridge.core.tensor import AbstractTensor
from bridge.core.text import counted, folded_lines, listed
from bridge.core.tree import KeyPath, dotted, flatten, labels, walk
from bridge.planning.scales import scales_among
from bridge.pytorch import fsdp1, internals
from bridge.pytorch.hooks import LoadHooks
from bridge.pytorch.load_checks import is_tensor
from bridge.pytorch.load_plan import LoadPlan, Targets
from bridge.pytorch.optimizer_plan import OptimizerState
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards
from bridge.pytorch.tensors import HOST, numpy_dtype, resolved
from bridge.pytorch.tied import check_ties, tied_names
from bridge.pytorch.training_state import TrainingState
from bridge.pytorch.trial_step import StepCheck, load_slots
from bridge.types import Optimizers


def set_state(
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    state: Mapping[str, Any] | None,
    strict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """Load what `get_state` gives into a model and its optimizers. The state may be sharded in any way, or whole.

    This is collective if the model or the state is sharded, or with `broadcast_from_rank0`: every rank must call it.
    Each rank gets only the parts that it needs. Everything is checked on every rank before anything changes.

    The state is copied from and never changed, and the model and optimizers share no memory with it afterwards. A
    model on the meta device gets new tensors. The modules' load hooks run as in `load_state_dict`, so a state with the
    keys of an older release loads too.

    Weights are cast to the model's dtypes, with a warning unless those are wider. Optimizer slots keep their dtypes,
    as far as the optimizer can step with them: torch's own get narrow ones widened, and round wide ones at their next
    step.

    Args:
        model: A module, which may be wrapped by DDP, FSDP, `torch.compile` or activation checkpointing.
        optimizers: The optimizers of its parameters, if they are to be loaded too.
        state: `{"model": ..., "optim": ...}`, by the names that the model has without any wrappers. "optim" may also
            be in torch's flattened form.
        strict: If false, missing entries stay as they are and unknown ones are ignored.
        broadcast_from_rank0: Use the first rank's state, which must be whole. The others' is not looked at, and may be
            None.

    Returns:
        None. The model and the optimizers are changed in place.

    Raises:
        BridgeError: On every rank, if the state does not fit, has different values for a tied parameter, or has
            slots that the optimizer could not step from. The message lists the problems.

    Examples:
        >>> import torch
        >>> import bridge
        >>> trained = torch.nn.Linear(3, 2)
        >>> state = bridge.get_state(trained, torch.optim.Adam(trained.parameters(), lr=0.5))
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> bridge.set_state(model, optimizer, state=state)
        >>> torch.equal(model.weight, trained.weight)
        True
        >>> optimizer.param_groups[0]["lr"]
        0.5
    """
    training = TrainingState(model, optimizers)
    ranks = training.replicas() if broadcast_from_rank0 else training.ranks_with(state)
    ranks.run_checked(training.check_optimizers)
    given = _from_first_rank(state, ranks) if broadcast_from_rank0 else _taken_apart(state, ranks)

    load = _Load(training, given, ranks, strict)
    plan, hooks = ranks.run_checked(load.plan)
    weights, optimizer_states = plan.fetch(ranks)
    values, step_checks = ranks.run_checked(lambda: load.check(plan, weights, optimizer_states))

    load.apply(hooks, weights, values)
    for optimizer, new, step_check in zip(training.optimizers, optimizer_states, step_checks, strict=False):
        load_slots(optimizer, new.slots, new.groups)
        optimizer.state.update(new.global_state)
        step_check.round_at_next_step()


class _Load:
    """The steps of one load, and what they need to know of the live model. Making it is collective.

    In them, `weights` are the state's entries as this rank has fetched them, and `values` are what the model's entries
    get from those. The two differ only where load hooks rename or compute.
    """

    def __init__(self, training: TrainingState, state: Mapping[str, Any], ranks: Ranks, strict: bool) -> None:
        self._training = training
        self._state = state
        self._strict = strict
        self._state_dict, self._keys = training.state_dict()
        self._live = {name: self._state_dict[key] for name, key in self._keys.items()}
        self._targets = Targets.of(training, self._live, ranks)
        self._tied = tied_names(training.model, self._live, ranks)

    def plan(self) -> tuple[LoadPlan, LoadHooks]:
        """Check all that needs no data, and work out what to fetch."""
        versions = internals.versions_of(self._state_dict)
        hooks = LoadHooks(self._training.model, self._given_weights(), self._live, versions, self._strict)
        plan = LoadPlan(self._training, self._state, self._live, self._targets, hooks, self._strict)
        return plan, hooks

    def check(
        self, plan: LoadPlan, weights: Mapping[str, Any], optimizer_states: Sequence[OptimizerState]
    ) -> tuple[dict[str, Any], list[StepCheck]]:
        """Check the fetched data, and warn of what will not load exactly. Returns the values and the step checks."""
        values = plan.after_hooks(weights)
        check_ties(self._tied, values, self._live, self._targets.weights, plan.problems)
        step_checks = []
        for optimizer, new in zip(self._training.optimizers, optimizer_states, strict=False):
            step_check = StepCheck(optimizer, self._training.first_name, plan.problems)
            step_check.fit(new.slots, new.groups)
            step_checks.append(step_check)
        plan.problems.raise_any("Nothing was changed.")

        _warn_of_narrowing([name for name in values if plan.narrows(name)])
        _warn_of_lost_scales(self._given_weights(), values, self._live)
        for step_check in step_checks:
            step_check.warn()
        return values, step_checks

    def apply(self, hooks: LoadHooks, weights: dict[str, Any], values: Mapping[str, Any]) -> None:
        """Change the model. Collective under FSDP1."""
        for name, value in self._tied_values(values).items():
            if not hooks.covers(name):
                weights[name] = value
        model = self._training.model
        assign = self._training.is_meta
        with fsdp1.sharded_state_dicts(model):
            if hooks.are_needed:
                hooks.load(weights, self._targets.weights, values, assign=assign)
                return
            self._state_dict.update({self._keys[name]: value for name, value in weights.items()})
            dropped = fsdp1.drop_rowless(self._state_dict)
            model.load_state_dict(self._state_dict, strict=not dropped, assign=assign)

    def _given_weights(self) -> Mapping[str, Any]:
        weights = self._state.get("model", None if self._strict else {})
        if not isinstance(weights, Mapping):
            raise InvalidValue(
                'The state has no "model". Give it in the form that get_state returns. Nothing was changed.'
            )
        return weights

    def _tied_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """One value for all the names of each tied tensor, so that a name that is not given cannot undo the load."""
        parameter_names = set(self._training.names.values())
        shared: dict[str, Any] = {}
        for group in self._tied:
            given = [values[name] for name in group if name in values]
            if not given:
                continue
            value = given[0]
            if self._training.is_meta and not parameter_names.isdisjoint(group):
                value = nn.Parameter(value, requires_grad=False)  # assigning would make a parameter for each name
            shared |= dict.fromkeys(group, value)
        return shared


def _warn_of_narrowing(names: Sequence[str]) -> None:
    if names:
        verb = "is" if len(names) == 1 else "are"
        warn(f"{counted(len(names), 'tensor')}, such as {names[0]}, {verb} cast to the model's narrower dtype.")


def _warn_of_lost_scales(given: Mapping[str, Any], values: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Name the scales that are ignored while their quantised weights, which no hook has scaled, are widened."""
    outline = {}
    for name, value in given.items():
        dtype = numpy_dtype(value.dtype) if is_tensor(value) else None
        if isinstance(name, str) and dtype is not None:
            outline[name] = AbstractTensor(tuple(value.shape), dtype)

    lost = []
    for weight, scales in scales_among(outline).items():
        if weight not in values or not torch.is_tensor(live.get(weight)):
            continue
        is_as_given = values[weight].dtype == given[weight].dtype
        if is_as_given and live[weight].dtype != given[weight].dtype:
            lost += [scale for scale in scales if scale not in values]
    if lost:
        warn(
            "Quantised weights are cast to the model's dtype without their scales being applied: "
            f"{listed(folded_lines(lost), 10)}. The model has no such entries, and does not get its true weights. "
            "Multiply the weights by those scales first."
        )


def _as_mapping(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise InvalidType(f"state must be a dict as get_state returns it, not {type(state).__name__}.")
    return state


def _taken_apart(state: object, ranks: Ranks) -> Mapping[str, Any]:
    """The state, with `LiveShards` for each sharded tensor. Collective."""
    leaves = ranks.run_checked(lambda: flatten(_as_mapping(state)))
    names = labels(leaves)
    sharded = {names[path]: leaf for path, leaf in leaves.items() if isinstance(leaf, SHARDED)}
    shards = collect_shards(sharded, ranks)
    return walk(lambda path, leaf: shards.get(names[path], leaf), state)


def _from_first_rank(state: object, ranks: Ranks) -> Mapping[str, Any]:
    """The first rank's state, with each tensor as one shard that only it holds. Collective, but no tensor moves yet."""
    outline = ranks.run_on_root(lambda: walk(_outline, _as_mapping(state)))
    own_leaves = flatten(state) if ranks.rank == 0 else {}
    first_rank = ranks.members[0]

    def as_shard(path: KeyPath, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor) or not leaf.dim():
            return leaf
        box = Box.whole(leaf.shape)
        holders = ((box, (first_rank,)),)
        local = {box: resolved(own_leaves[path])} if own_leaves else {}
        return LiveShards(box.shape, leaf.dtype, HOST, holders, local)

    return walk(as_shard, outline)


def _outline(path: KeyPath, leaf: object) -> object:
    """What every rank is told of a leaf: a plain value or a scalar as it is, and any other tensor without its data."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, SHARDED) or leaf.is_meta:
        raise InvalidValue(f"{dotted(path)} is sharded or meta, and broadcast_from_rank0 needs whole tensors.")
    if leaf.dim():
        return torch.empty_like(leaf, device="meta")
    return leaf.cpu()

"""Loads a state into a model and its optimizers, once all of it is known to fit on every rank."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bridge.core.box import Box
from bridge.core.errors import InvalidType, InvalidValue, warn
from bridge.core.ranks import Ranks
from bridge.core.tensor import AbstractTensor
from bridge.core.text import counted, folded_lines, listed
from bridge.core.tree import KeyPath, dotted, flatten, labels, walk
from bridge.planning.scales import scales_among
from bridge.pytorch import fsdp1, internals
from bridge.pytorch.hooks import LoadHooks
from bridge.pytorch.load_plan import LoadPlan
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards
from bridge.pytorch.tensors import numpy_dtype, resolved
from bridge.pytorch.tied import check_ties, tied_names
from bridge.pytorch.training_state import TrainingState, members
from bridge.pytorch.trial_step import Stepping, load_slots


def set_state(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    *,
    state: Mapping[str, Any] | None,
    strict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """Load what `get_state` gives, sharded in any way or whole. Every rank of a sharded model must call it.

    Everything is checked before anything changes. The modules' load hooks run as in `load_state_dict`, so a state
    with the keys of an older release loads too. Optimizer slots keep their dtypes, as far as the optimizer can step
    with them: torch's own get narrow ones widened, and round wide ones at their next step.

    Args:
        model: A module, which may be wrapped by DDP, FSDP, `torch.compile` or activation checkpointing.
        optimizers: The optimizers of its parameters, if they are to be loaded too.
        state: `{"model": ..., "optim": ...}` by clean parameter names. "optim" may also be in torch's flattened
            form. It is copied from, and never changed.
        strict: If false, missing entries stay as they are and unknown ones are ignored.
        broadcast_from_rank0: Use the first rank's whole state. The others' `state` is not looked at.

    Raises:
        BridgeError: On every rank, if the state does not fit, has different values for a tied parameter, or has
            slots that the optimizer could not step from.
    """
    job = TrainingState(model, optimizers)
    ranks = job.replicas() if broadcast_from_rank0 else job.team_with(state)
    ranks.run_checked(job.check_optimizers)
    given = (
        _broadcast(state, ranks)
        if broadcast_from_rank0
        else _examined(ranks.run_checked(lambda: _checked(state)), ranks)
    )
    state_dict, keys = job.state_dict()
    live = {name: state_dict[key] for name, key in keys.items()}
    places = _places(job, live, ranks)
    tied = tied_names(model, live, ranks)

    def plan() -> tuple[LoadHooks, LoadPlan, Any]:
        hooks = LoadHooks(model, _model_of(given, strict), live, internals.versions_of(state_dict), strict)
        fitting = LoadPlan(job, places, hooks, strict)
        return hooks, fitting, fitting.plan(given, live)

    hooks, fitting, planned = ranks.run_checked(plan)
    weights, states = fitting.fetched(planned, ranks)
    steppers = [Stepping(one, lambda parameter: job.names_of(parameter)[0], fitting.problems) for one in job.optimizers]

    def check() -> dict[str, Any]:
        landed = fitting.landed(weights, live)
        check_ties(tied, landed, live, places, fitting.problems)
        for stepper, found in zip(steppers, states, strict=False):
            stepper.fit(found.slots, found.groups)
        fitting.problems.raise_any("Nothing was changed.")
        _warn_of_rounding(landed, live)
        _warn_of_lost_scales(_model_of(given, strict), landed, live)
        for stepper in steppers:
            stepper.warn()
        return landed

    landed = ranks.run_checked(check)
    weights |= {name: value for name, value in _tied_values(job, tied, landed).items() if not hooks.covers(name)}
    with fsdp1.sharded_state_dicts(model):
        if hooks:
            hooks.load(weights, places, landed, assign=job.is_meta)
        else:
            state_dict.update({keys[name]: value for name, value in weights.items()})
            is_complete = not fsdp1.drop_rowless(state_dict)
            model.load_state_dict(state_dict, strict=is_complete, assign=job.is_meta)
    for optimizer, stepper, found in zip(job.optimizers, steppers, states, strict=False):
        load_slots(optimizer, found.slots, found.groups)
        optimizer.state.update(found.extras)
        stepper.round_at_next_step()


def _places(job: TrainingState, live: Mapping[str, Any], ranks: Ranks) -> dict[str, TensorTarget]:
    """Where each of the model's tensors is, and each parameter of an optimizer. Collective."""
    targets = {f"model.{name}": value for name, value in live.items()}
    targets |= {f"optim.{job.names[p]}": p for one in job.optimizers for p in members(one) if p not in job.flattened}
    shards = collect_shards({name: tensor for name, tensor in targets.items() if isinstance(tensor, SHARDED)}, ranks)
    return {
        name: TensorTarget.of(tensor, shards.get(name)) for name, tensor in targets.items() if torch.is_tensor(tensor)
    }


def _tied_values(job: TrainingState, tied: Iterable[list[str]], landed: Mapping[str, Any]) -> dict[str, Any]:
    """One value for all the names of each tied tensor, so that a name which the state lacks cannot undo the load."""
    parameters = set(job.names.values())
    values: dict[str, Any] = {}
    for group in tied:
        if given := [landed[name] for name in group if name in landed]:
            value = given[0]
            if job.is_meta and not parameters.isdisjoint(group):  # assigning would make a parameter for each name
                value = nn.Parameter(value, requires_grad=False)
            values |= dict.fromkeys(group, value)
    return values


def _warn_of_rounding(landed: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    rounded = []
    for name, value in landed.items():
        own: Any = live.get(name)
        is_cast = torch.is_tensor(value) and torch.is_tensor(own) and value.dtype != own.dtype
        if is_cast and value.dtype.itemsize >= own.dtype.itemsize and not name.endswith("_extra_state"):
            rounded.append(name)
    if rounded:
        verb = "is" if len(rounded) == 1 else "are"
        warn(f"{counted(len(rounded), 'tensor')}, such as {rounded[0]}, {verb} cast to the model's narrower dtype.")


def _warn_of_lost_scales(given: Mapping[str, Any], landed: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Name the scales that are ignored while their quantised weights, which no hook has scaled, are widened."""
    outline = {
        name: AbstractTensor(tuple(value.shape), dtype)
        for name, value in given.items()
        if isinstance(name, str) and isinstance(value, torch.Tensor | LiveShards)
        if (dtype := numpy_dtype(value.dtype)) is not None
    }
    lost = []
    for weight, scales in scales_among(outline).items():
        if weight not in landed or not torch.is_tensor(live.get(weight)):
            continue
        is_as_given = landed[weight].dtype == given[weight].dtype
        if is_as_given and live[weight].dtype != given[weight].dtype:
            lost += [scale for scale in scales if scale not in landed]
    if lost:
        warn(
            "Quantised weights are cast to the model's dtype without their scales being applied: "
            f"{listed(folded_lines(lost), 10)}. The model has no such entries, and does not get its true weights. "
            "Multiply the weights by those scales first."
        )


def _checked(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise InvalidType(f"state must be a dict as get_state returns it, not {type(state).__name__}.")
    return state


def _model_of(state: Mapping[str, Any], strict: bool) -> Mapping[str, Any]:
    weights = state.get("model", None if strict else {})
    if not isinstance(weights, Mapping):
        raise InvalidValue('The state has no "model". Give it in the form that get_state returns. Nothing was changed.')
    return weights


def _examined(state: Mapping[str, Any], ranks: Ranks) -> Any:
    leaves = ranks.run_checked(lambda: flatten(state))
    names = labels(leaves)
    shards = collect_shards({names[path]: leaf for path, leaf in leaves.items() if isinstance(leaf, SHARDED)}, ranks)
    return walk(lambda path, leaf: shards.get(names[path], leaf), state)


def _broadcast(state: Any, ranks: Ranks) -> Any:
    """The first rank's state, with each tensor as one shard that it holds. The others will get only their boxes."""

    def describe(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, SHARDED) or (torch.is_tensor(leaf) and leaf.is_meta):
            raise InvalidValue(f"{dotted(path)} is sharded or meta, and broadcast_from_rank0 needs whole tensors.")
        return (
            leaf if not torch.is_tensor(leaf) else torch.empty_like(leaf, device="meta") if leaf.dim() else leaf.cpu()
        )

    outline = ranks.run_on_root(lambda: walk(describe, _checked(state)))
    mine = flatten(state) if ranks.rank == 0 else {}

    def held(path: KeyPath, leaf: Any) -> Any:
        if not torch.is_tensor(leaf) or not leaf.dim():
            return leaf
        box = Box.whole(leaf.shape)
        local = {box: resolved(mine[path])} if mine else {}
        return LiveShards(box.shape, leaf.dtype, torch.device("cpu"), ((box, (ranks.members[0],)),), local)

    return walk(held, outline)

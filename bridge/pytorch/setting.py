"""Loads a state into a model and its optimizers, once all of it is known to fit on every rank."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bridge.core.box import Box
from bridge.core.errors import InvalidType, InvalidValue
from bridge.core.team import Team
from bridge.core.tree import Path, dotted, flatten, labels, walk
from bridge.pytorch import flat
from bridge.pytorch.fitting import Fitting, OptimizerState
from bridge.pytorch.job import Job, members
from bridge.pytorch.placing import Place
from bridge.pytorch.shards import SHARDED, Shards, examine
from bridge.pytorch.tensors import resolved


def set_state(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    *,
    state: Mapping[str, Any] | None,
    strict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """Load what `get_state` gives, sharded in any way or whole. Every rank of a sharded model must call it.

    With `broadcast_from_rank0`, the first rank's whole state is used, and the others' `state` is not looked at. With
    `strict=False`, missing entries stay as they are and unknown ones are ignored. Optimizer slots keep their dtypes.
    `state` is copied from, and never changed.
    """
    job = Job(model, optimizers)
    team = job.replicas() if broadcast_from_rank0 else job.team
    team.local(job.check_optimizers)
    given = _broadcast(state, team) if broadcast_from_rank0 else _examined(team.local(lambda: _checked(state)), team)
    live, keys = job.state_dict()
    targets = {f"model.{name}": live[key] for name, key in keys.items()}
    targets |= {f"optim.{job.names[p]}": p for one in job.optimizers for p in members(one) if p not in job.flattened}
    shards = examine({name: tensor for name, tensor in targets.items() if isinstance(tensor, SHARDED)}, team)
    places = {name: Place.of(tensor, shards.get(name)) for name, tensor in targets.items() if torch.is_tensor(tensor)}

    fitting = Fitting(job, places, strict)
    planned = team.local(lambda: fitting.plan(given, {name: live[key] for name, key in keys.items()}))
    weights, states = fitting.fetched(planned, team)
    live.update({keys[name]: value for name, value in weights.items()})
    with flat.sharded_state_dicts(model):
        model.load_state_dict(live, assign=job.is_meta)
    for optimizer, found in zip(job.optimizers, states, strict=False):
        _load(optimizer, found)


def _checked(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise InvalidType(f"state must be a dict as get_state returns it, not {type(state).__name__}.")
    return state


def _examined(state: Mapping[str, Any], team: Team) -> Any:
    leaves = team.local(lambda: flatten(state))
    names = labels(leaves)
    shards = examine({names[path]: leaf for path, leaf in leaves.items() if isinstance(leaf, SHARDED)}, team)
    return walk(lambda path, leaf: shards.get(names[path], leaf), state)


def _broadcast(state: Any, team: Team) -> Any:
    """The first rank's state, with each tensor as one shard that it holds. The others will get only their boxes."""

    def describe(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, SHARDED) or (torch.is_tensor(leaf) and leaf.is_meta):
            raise InvalidValue(f"{dotted(path)} is sharded or meta, and broadcast_from_rank0 needs whole tensors.")
        return (
            leaf if not torch.is_tensor(leaf) else torch.empty_like(leaf, device="meta") if leaf.dim() else leaf.cpu()
        )

    outline = team.leader(lambda: walk(describe, _checked(state)))
    mine = flatten(state) if team.rank == 0 else {}

    def held(path: Path, leaf: Any) -> Any:
        if not torch.is_tensor(leaf) or not leaf.dim():
            return leaf
        box = Box.whole(leaf.shape)
        local = {box: resolved(mine[path])} if mine else {}
        return Shards(box.shape, leaf.dtype, torch.device("cpu"), ((box, (team.members[0],)),), local)

    return walk(held, outline)


def _load(optimizer: Optimizer, state: OptimizerState) -> None:
    parameters = members(optimizer)
    numbers = iter(range(len(parameters)))
    groups = [
        {**live, **settings, "params": [next(numbers) for _ in live["params"]]}
        for live, settings in zip(optimizer.param_groups, state.groups, strict=True)
    ]
    optimizer.load_state_dict(
        {"state": {n: slots for n, slots in enumerate(state.slots) if slots}, "param_groups": groups}
    )
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:  # which casts every slot to its parameter's dtype
        for parameter, slots in zip(parameters, state.slots, strict=True):
            if slots:
                optimizer.state[parameter].update({slot: value for slot, value in slots.items() if slot != "step"})
    optimizer.state.update(state.extras)

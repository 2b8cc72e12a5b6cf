"""Reads a model and its optimizers, without changing them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from bridge.core.errors import InvalidValue, Problems
from bridge.core.replicas import differing, warn_differing
from bridge.core.tree import flatten, labels, walk
from bridge.pytorch import internals
from bridge.pytorch.census import Census
from bridge.pytorch.flat_slots import unflatten_slots
from bridge.pytorch.fsdp1 import is_offloaded, row_target
from bridge.pytorch.gather import gather
from bridge.pytorch.ignored import ignored_names
from bridge.pytorch.model_parts import ModelParts
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.shards import SHARDED, local_tensors
from bridge.pytorch.tensors import HOST, TorchTensor, numpy_dtype
from bridge.pytorch.training_state import MEMBER_KEYS, Slots, TrainingState, global_state_of, has_axes, parameters_of
from bridge.types import Modules, Optimizers, ProcessGroup, TorchMesh


def get_state(
    model: Modules,
    optimizers: Optimizers = (),
    *,
    ignored_modules: Iterable[nn.Module] | None = None,
    ignored_states: Iterable[nn.Module] | Iterable[nn.Parameter] | None = None,
    group: ProcessGroup | None = None,
) -> dict[str, Any]:
    """Read the state of a model and its optimizers, by the names that the model has without any wrappers.

    Every rank of a sharded model must call it, and so must every rank of DDP if anything is given as ignored.
    Neither the model nor an optimizer is changed, so one that has not stepped yet has no slots.

    A rank gets what its own modules have, so the keys may differ between ranks, as for pipeline stages and experts.

    As with `state_dict()`, tensors are not copied: they may share memory with the live ones, and change at the next
    step. The dicts that hold them are new, and the hyperparameters are copies. Sharded tensors stay sharded, as
    DTensors. That holds for FSDP1 too, whose flat slots are copied into their parameters' shapes.

    Args:
        model: A module, which may be wrapped by DDP, FSDP, `torch.compile` or activation checkpointing, or be
            tensor-parallel. Or a list of such modules, the rank's stages of a pipeline, each of which has its
            entries under their names in the whole model.
        optimizers: One optimizer of its parameters, or several that share none.
        ignored_modules: The modules that FSDP was told to ignore. Their tensors and slots are given whole and plain.
            A warning names any tensors that are not sharded and differ between the ranks.
        ignored_states: The same, as either modules or parameters. Give at most one of the two.
        group: All the ranks that hold the model, which must then all call. By default, the ranks of its meshes take
            part, and each stage of a pipeline is by itself.

    Returns:
        `{"model": {name: tensor}, "optim": {"state": {name: slots}, "param_groups": [...]}}`, where each group lists
        its parameters by name. With no optimizer, "optim" is `{}`. `set_state` loads this form.

    Raises:
        BridgeError: On every rank, if an optimizer has a parameter that is not the model's or that another has too,
            if a slot's sharding cannot be told, if two modules or ranks have different tensors under one name, or if
            the ignored modules or states are not valid.

    Examples:
        >>> import torch
        >>> import bridge
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> state = bridge.get_state(model, optimizer)
        >>> list(state["model"])
        ['weight', 'bias']
        >>> list(state["optim"]["state"]["weight"])
        ['step', 'exp_avg', 'exp_avg_sq']
        >>> state["optim"]["param_groups"][0]["params"]
        ['weight', 'bias']
    """
    training = TrainingState(model, optimizers, group)

    def validate() -> set[str]:
        training.check_optimizers()
        return ignored_names(training.modules, ignored_modules, ignored_states)

    ignored = training.ranks.run_checked(validate)
    weights = _weights(training)
    state, groups = _optimizer_state(training)
    training.ranks.run_checked(lambda: _add_global_state(training, state, weights))
    _make_whole(ignored, weights, state)
    _compare_ranks(training, weights, state, ignored)
    optim = {"state": state, "param_groups": groups} if training.optimizers else {}
    return {"model": weights, "optim": optim}


def _weights(training: TrainingState) -> dict[str, Any]:
    """The model's state dict by clean names, with DTensors for the ShardedTensors that FSDP1 gives without a mesh."""
    weights = training.ranks.run_checked(lambda: ModelParts(training.modules, copies_must_be_equal=True)).entries
    meshes = {part.name: part.mesh for parts in training.flat_parts.values() for part in parts}
    any_mesh = next((mesh for mesh in meshes.values() if mesh is not None), None)
    if any_mesh is None:
        return weights
    # FSDP1 offloads them itself, unless its group has a back end for the CPU too: it then takes them to be there.
    device = HOST if any(map(is_offloaded, training.modules)) else torch.device(any_mesh.device_type)
    for name, tensor in weights.items():
        if isinstance(tensor, internals.ShardedTensor):
            mesh = meshes.get(name, any_mesh)  # the later names of a tied parameter have no part
            weights[name] = _as_dtensor(tensor, mesh, device)
    return weights


def _as_dtensor(tensor: internals.ShardedTensor, mesh: TorchMesh | None, device: torch.device) -> torch.Tensor:
    shape = tuple(tensor.size())
    shards = [shard.cpu() if device == HOST else shard for shard in local_tensors(tensor)]
    target = row_target(shape, mesh, shards[0].device if shards else device)
    pieces = dict(zip(target.boxes(shape), shards, strict=False))
    return target.assemble(pieces, tensor.dtype)


def _optimizer_state(training: TrainingState) -> tuple[dict[Any, Any], list[dict[str, Any]]]:
    """The slots of each parameter that has any, in the order of the groups, and the groups. Collective."""
    slots = training.ranks.run_checked(lambda: _live_slots(training.optimizers))
    not_flat = {parameter: own for parameter, own in slots.items() if parameter not in training.flat_parts}
    named = unflatten_slots(training, slots) | _with_dtensors(training, not_flat)

    groups = [_named_group(training, group) for optimizer in training.optimizers for group in optimizer.param_groups]
    state = {}
    for group in groups:
        for name in group["params"]:
            if named.get(name):
                state[name] = named[name]
    return state, groups


def _live_slots(optimizers: Iterable[Optimizer]) -> dict[nn.Parameter, Slots]:
    """Each parameter's slots, in a new dict."""
    slots: dict[nn.Parameter, Slots] = {}
    for optimizer in optimizers:
        parameters = parameters_of(optimizer)
        other_keys = optimizer.state.keys() - set(parameters)
        if any(isinstance(key, torch.Tensor) for key in other_keys):
            raise InvalidValue(
                "The optimizer has state under a tensor that is in none of its groups. Key it by a string."
            )
        if type(optimizer).state_dict is Optimizer.state_dict:
            slots |= {parameter: dict(optimizer.state.get(parameter, {})) for parameter in parameters}
        else:  # such an optimizer may keep its live state in a private form
            saved = optimizer.state_dict()["state"]
            slots |= {parameter: dict(saved.get(index, {})) for index, parameter in enumerate(parameters)}
    return slots


def _named_group(training: TrainingState, group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a parameter group that lists clean names."""
    names = training.group_names(group)
    named = {}
    for key, value in group.items():
        named[key] = list(names) if key in MEMBER_KEYS else copy.deepcopy(value)
    return named


def _add_global_state(training: TrainingState, state: dict[Any, Any], weights: Mapping[str, Any]) -> None:
    for optimizer in training.optimizers:
        for key, value in global_state_of(optimizer).items():
            if key in state or key in weights:
                raise InvalidValue(
                    f"The optimizer's own state {key!r} has the name of a parameter or of other state. Rename it."
                )
            state[key] = walk(lambda _, leaf: leaf, value)  # new containers around the same leaves


def _make_whole(ignored: set[str], weights: dict[str, Any], state: dict[Any, Any]) -> None:
    """Gather the ignored tensors that are sharded all the same, with their slots. Collective."""
    sharded = {}
    for name in ignored:
        if isinstance(weights.get(name), SHARDED):
            sharded[name] = weights[name], state.get(name)
    if not sharded:
        return
    for name, (weight, slots) in gather(sharded).items():
        weights[name] = weight
        if slots:
            state[name] = slots


def _with_dtensors(training: TrainingState, slots: Mapping[nn.Parameter, Slots]) -> dict[str, Slots]:
    """The slots by clean name. Collective.

    A DTensor parameter's plain slot becomes a DTensor if on every rank it is shaped as the local shard is. Any other
    plain slot must be the same on every rank.
    """
    state = {training.names[parameter]: own for parameter, own in slots.items()}
    plain = _plain_slots(training, slots)
    own_report = {}
    for key, (parameter, value) in plain.items():
        own_report[key] = value.shape == internals.local_tensor(parameter).shape
    reports = training.ranks.all_gather(own_report)

    must_agree: dict[str, object] = {}
    for key in dict.fromkeys(key for report in reports for key in report):
        name, slot = key
        if name not in state:  # it is another stage's, or another rank's expert
            continue
        is_local_shard = all(report.get(key, True) for report in reports)
        if is_local_shard and key in plain:
            state[name][slot] = _sharded_as(*plain[key])
        elif not is_local_shard and key in plain and _may_be_replicated(*plain[key]):
            must_agree[f"{name}.{slot}"] = _comparable(state[name][slot])
        elif not is_local_shard:
            must_agree[f"{name}.{slot}"] = own_rank()  # which no other rank's value equals

    problems = Problems()
    for label in differing(must_agree, training.ranks):
        problems.add(
            label,
            "it is a plain tensor, and neither its parameter's local shard nor alike on all ranks. Make it a DTensor.",
        )
    problems.raise_any("The state cannot be read.")
    return state


def _plain_slots(
    training: TrainingState, slots: Mapping[nn.Parameter, Slots]
) -> dict[tuple[str, str], tuple[DTensor, torch.Tensor]]:
    """The plain tensors among the slots of DTensors, each with its parameter, by the names of the two."""
    plain = {}
    for parameter, own in slots.items():
        if not isinstance(parameter, DTensor):
            continue
        for slot, value in own.items():
            if has_axes(value) and not isinstance(value, DTensor):
                plain[training.names[parameter], slot] = parameter, value
    return plain


def _sharded_as(parameter: DTensor, local: torch.Tensor) -> DTensor:
    spec = internals.dtensor_spec(parameter.device_mesh, parameter.placements, tuple(parameter.shape), local.dtype)
    return internals.dtensor(local.detach(), spec)


def _may_be_replicated(parameter: DTensor, value: torch.Tensor) -> bool:
    return value.shape in (parameter.shape, (1,))


def _comparable(tensor: torch.Tensor) -> object:
    """A tensor in the form in which `differing` compares it in bounded memory, if its dtype allows."""
    dtype = numpy_dtype(tensor.dtype)
    return tensor if dtype is None else TorchTensor(tensor, dtype)


def _compare_ranks(
    training: TrainingState, weights: Mapping[str, Any], state: Mapping[Any, Any], ignored: set[str]
) -> None:
    """Refuse tensors that the ranks disagree on, and warn of plain ones that have different values. Collective."""
    ranks = training.ranks
    if ranks.size == 1 and ignored and training.ddp_group:
        ranks = training.replicas()
    if ranks.size == 1 and training.group is None:
        return
    tensors = _tensors(weights, state)
    census = Census(tensors, ranks, is_whole_model=training.group is not None)

    # DDP's buffers differ as a rule, so among its ranks only what is ignored is worth reading.
    is_only_ddp = training.ddp_group is not None and not training.meshes()
    trusted = set(dist.get_process_group_ranks(training.ddp_group)) if is_only_ddp else {own_rank()}
    ignored_weights = {name: weights[name] for name in ignored if name in weights}
    ignored_slots = {name: state[name] for name in ignored if name in state}
    of_ignored = _tensors(ignored_weights, ignored_slots)
    plain = {}
    for label, tensor in tensors.items():
        if not isinstance(tensor, SHARDED) and (label in of_ignored or not census.holders(label) <= trusted):
            plain[label] = _comparable(tensor)
    consequence = "Each rank's state has its own, and a checkpoint will get the first rank's."
    if census.has_stages():
        consequence = (
            "Each rank's state has its own. A checkpoint is refused if they differ between ranks with different keys, "
            "and otherwise gets the first rank's."
        )
    warn_differing(differing(plain, ranks), consequence)


def _tensors(weights: Mapping[str, Any], state: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The tensors among the weights and slots, by their dotted keys in the whole state."""
    leaves = flatten({"model": weights, "optim": {"state": state}})
    names = labels(leaves)
    return {names[path]: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}

"""Reads a model and its optimizers, without changing them."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from bridge.core.box import Box
from bridge.core.errors import InvalidValue, Problems
from bridge.core.replicas import differing, warn_differing
from bridge.core.tree import flatten, labels, walk
from bridge.pytorch import internals
from bridge.pytorch.fsdp1 import Flattened
from bridge.pytorch.gather import gather
from bridge.pytorch.ignored import ignored_names
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.reshard import BoxRequest, fetch
from bridge.pytorch.shards import SHARDED, LiveShards
from bridge.pytorch.tensors import TorchTensor, numpy_dtype
from bridge.pytorch.training_state import TrainingState, as_run, extras, members, row_target

Slots = dict[str, Any]


def get_state(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    *,
    ignored_modules: Iterable[nn.Module] | None = None,
    ignored_states: Iterable[nn.Module] | Iterable[nn.Parameter] | None = None,
) -> dict[str, Any]:
    """`{"model": ..., "optim": ...}`, keyed by clean parameter names. Every rank of a sharded model must call it.

    Sharded tensors are DTensors, for FSDP1 too. As with `state_dict()`, tensors may share memory with the live ones.
    Ignored parameters are whole plain tensors; it warns if such tensors differ between the ranks.
    """
    job = TrainingState(model, optimizers)

    def validate() -> set[str]:
        job.check_optimizers()
        return ignored_names(model, ignored_modules, ignored_states)

    ignored = job.ranks.run_checked(validate)
    raw, keys = job.state_dict()
    parts = {part.name: part for found in job.flattened.values() for part in found}
    meshes = [part.mesh for part in parts.values() if part.mesh is not None]
    weights = {name: _as_dtensor(raw[key], parts.get(name), meshes) for name, key in keys.items()}

    slots = job.ranks.run_checked(lambda: {p: s for optimizer in job.optimizers for p, s in _slots(optimizer).items()})
    state = _unflattened(job, slots) | _wrapped(job, {p: s for p, s in slots.items() if p not in job.flattened})
    groups = [_group(job, group) for optimizer in job.optimizers for group in optimizer.param_groups]
    state = {name: state[name] for group in groups for name in group["params"] if state.get(name)}
    for key, value in (pair for optimizer in job.optimizers for pair in extras(optimizer).items()):
        if key in state or key in weights:
            raise InvalidValue(
                f"The optimizer's own state {key!r} has the name of a parameter or of other state. Rename it."
            )
        state[key] = walk(lambda _, leaf: leaf, value)

    if whole := {name: (weights[name], state.get(name)) for name in ignored if isinstance(weights.get(name), SHARDED)}:
        for name, (weights[name], found) in gather(whole).items():
            state |= {name: found} if found else {}
    _warn_of_differences(job, weights, state, ignored)
    return {"model": weights, "optim": {"state": state, "param_groups": groups} if job.optimizers else {}}


def _slots(optimizer: Optimizer) -> dict[nn.Parameter, Slots]:
    parameters = members(optimizer)
    if any(isinstance(key, torch.Tensor) for key in optimizer.state.keys() - set(parameters)):
        raise InvalidValue("The optimizer has state under a tensor that is in none of its groups. Key it by a string.")
    if type(optimizer).state_dict is Optimizer.state_dict:
        return {parameter: dict(optimizer.state.get(parameter, {})) for parameter in parameters}
    saved = optimizer.state_dict()["state"]  # such an optimizer may keep its live state in a private form
    return {parameter: dict(saved.get(number, {})) for number, parameter in enumerate(parameters)}


def _group(job: TrainingState, group: dict[str, Any]) -> dict[str, Any]:
    names = job.group_names(group)
    return {
        key: list(names) if key in ("params", "param_names") else copy.deepcopy(value) for key, value in group.items()
    }


def _as_dtensor(tensor: Any, part: Flattened | None, meshes: list[Any]) -> Any:
    """FSDP1 gives ShardedTensors unless it has a mesh. An alias of a tied parameter has no `part`."""
    if not isinstance(tensor, internals.ShardedTensor) or not meshes:
        return tensor
    shape = tuple(tensor.size())
    shards = [shard.tensor for shard in tensor.local_shards()]
    device = shards[0].device if shards else torch.device(meshes[0].device_type)
    place = row_target(part or Flattened("", shape, (), None, meshes[0]), device)
    return place.assemble(dict(zip(place.boxes(shape), shards, strict=False)), tensor.dtype)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _unflattened(job: TrainingState, slots: dict[nn.Parameter, Slots]) -> dict[str, Slots]:
    """FSDP1's slots in their parameters' shapes. A rank with no element of a parameter may have no state for it."""
    if not job.flattened:
        return {}
    parts = [(part, parameter) for parameter in slots for part in job.flattened.get(parameter, ())]

    def report() -> dict[str, Slots]:
        for part, parameter in parts:
            for slot, value in slots[parameter].items():
                if _is_array(value) and value.shape != parameter.shape:
                    raise InvalidValue(
                        f"{part.name}: its {slot} is not shaped as its flat parameter is, so it cannot be unflattened."
                    )
        return {
            part.name: {
                s: v.dtype if _is_array(v) else v.cpu() if torch.is_tensor(v) else v for s, v in slots[p].items()
            }
            for part, p in parts
            if slots[p] and (part.run or not part.holders)  # nobody holds a parameter of no elements
        }

    known = {name: found for reports in reversed(job.ranks.run_and_gather(report)) for name, found in reports.items()}
    state = {part.name: copy.deepcopy(known[part.name]) for part, _ in parts if part.name in known}
    requests, places = [], []
    for part, parameter in parts:
        for slot, dtype in state.get(part.name, {}).items():
            if isinstance(dtype, torch.dtype):
                local, start = {}, part.start or 0
                if run := part.run:
                    local[run] = slots[parameter][slot].reshape(-1)[start : start + run.size]
                shards = LiveShards(
                    (Box.whole(part.shape).size,), dtype, parameter.device, part.holders, local, replica=part.copy
                )
                place = row_target(part, parameter.device)
                boxes = place.boxes(part.shape)
                requests.append(
                    BoxRequest(f"{part.name}.{slot}", shards, [as_run(box, part) for box in boxes], parameter.device)
                )
                places.append((part.name, slot, dtype, place, boxes))
    for (name, slot, dtype, place, boxes), runs in zip(places, fetch(requests, job.ranks), strict=True):
        state[name][slot] = place.assemble(
            {b: run.view(b.shape) for b, run in zip(boxes, runs.values(), strict=True)}, dtype
        )
    return state


def _wrapped(job: TrainingState, slots: dict[nn.Parameter, Slots]) -> dict[str, Slots]:
    """A DTensor parameter's plain slots become DTensors if on every rank they are shaped as its local shard is."""
    plain = {
        (job.names[parameter], slot): (parameter, value)
        for parameter, found in slots.items()
        for slot, value in found.items()
        if isinstance(parameter, DTensor) and _is_array(value) and not isinstance(value, DTensor)
    }
    reports = job.ranks.all_gather(
        {key: value.shape == internals.local_tensor(p).shape for key, (p, value) in plain.items()}
    )
    state, problems = {job.names[parameter]: found for parameter, found in slots.items()}, Problems()
    doubtful = {}
    for name, slot in dict.fromkeys(key for report in reports for key in report):
        parameter, value = plain.get((name, slot), (None, None))
        if all(report.get((name, slot), True) for report in reports):
            if parameter is not None:
                spec = {"shape": parameter.shape, "stride": parameter.stride()}
                state[name][slot] = DTensor.from_local(value, parameter.device_mesh, parameter.placements, **spec)
        else:
            is_whole = parameter is not None and (value.shape == parameter.shape or value.shape == (1,))
            doubtful[f"{name}.{slot}"] = _comparable(value) if is_whole else own_rank()
    for name in differing(doubtful, job.ranks):
        problems.add(
            name,
            "it is a plain tensor, and neither its parameter's local shard nor alike on all ranks. Make it a DTensor.",
        )
    problems.raise_any("The state cannot be read.")
    return state


def _comparable(value: Any) -> Any:
    dtype = numpy_dtype(value.dtype) if isinstance(value, torch.Tensor) else None
    return value if dtype is None else TorchTensor(value, dtype)


def _warn_of_differences(job: TrainingState, weights: dict[str, Any], state: dict[Any, Any], ignored: set[str]) -> None:
    if job.ranks.size == 1:  # DDP's buffers differ as a rule, so only what is ignored is worth a collective
        if not (ignored and job.ddp_group):
            return
        weights, state = ({name: found[name] for name in found if name in ignored} for found in (weights, state))
    leaves = flatten({"model": weights, "optim": {"state": state}})
    names = labels(leaves)
    plain = {
        names[p]: _comparable(t)
        for p, t in leaves.items()
        if isinstance(t, torch.Tensor) and not isinstance(t, SHARDED)
    }
    warn_differing(
        differing(plain, job.replicas()), "Each rank's state has its own, and a checkpoint will get the first rank's."
    )

"""FSDP1's flat parameters: which slice of each real parameter a rank holds. Uses FSDP1's private attributes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from bridge.core.box import Box, Shape
from bridge.core.sharding import Holders
from bridge.pytorch import names
from bridge.pytorch.internals import ShardedTensor
from bridge.pytorch.process_groups import own_rank


class Flattened(NamedTuple):
    """A real parameter inside a flat one. `holders` has each rank's run of its elements, counted in C order."""

    name: str
    shape: Shape
    holders: Holders
    start: int | None  # of this rank's run in its shard of the flat parameter, if the optimizer holds that
    mesh: Any  # None if it is not sharded

    @property
    def copy(self) -> int:
        """Tells HSDP's replicas apart."""
        return self.holders[0][1][0] if self.holders else 0

    @property
    def run(self) -> Box | None:
        return next((box for box, ranks in self.holders if own_rank() in ranks), None)


def units(model: nn.Module) -> list[FullyShardedDataParallel]:
    return [module for module in model.modules() if isinstance(module, FullyShardedDataParallel)]


@contextmanager
def sharded_state_dicts(model: nn.Module) -> Iterator[None]:
    if not units(model):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(deprecat|use DTensor instead)")  # FSDP1 warns of its own calls
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            yield


def drop_rowless(state_dict: dict[str, Any]) -> list[str]:
    """Take out the ShardedTensors that have no rows, which FSDP1's load hook divides by. Returns their keys."""
    keys = [key for key, value in state_dict.items() if isinstance(value, ShardedTensor) and not value.size(0)]
    for key in keys:
        del state_dict[key]
    return keys


def meshes(model: nn.Module) -> dict[Any, Any]:
    """Each unit's DeviceMesh, made from its groups if it was given none. Collective under HSDP."""
    made: dict[tuple, Any] = {}
    for unit in units(model):
        groups = (getattr(unit, "_inter_node_pg", None), unit.process_group)
        if groups in made:
            continue
        if unit._device_mesh is not None:
            made[groups] = unit._device_mesh
        elif groups[0] is None:
            made[groups] = dist.DeviceMesh.from_group(groups[1], unit.compute_device.type, mesh_dim_names=("shard",))
        else:
            rows = [None] * dist.get_world_size(groups[0])
            dist.all_gather_object(rows, dist.get_process_group_ranks(groups[1]), groups[0])
            made[groups] = dist.DeviceMesh.from_group(
                list(groups), unit.compute_device.type, torch.tensor(rows), mesh_dim_names=("replicate", "shard")
            )
    return {unit: made[getattr(unit, "_inter_node_pg", None), unit.process_group] for unit in units(model)}


def flattened(model: nn.Module, unit_meshes: dict[Any, Any]) -> dict[nn.Parameter, list[Flattened]]:
    """What each parameter that an optimizer can hold stands for: one real parameter, or all those of a unit."""
    module_names = {module: name for name, module in reversed(names.modules(model).items())}
    found: dict[nn.Parameter, list[Flattened]] = {}
    for unit, mesh in unit_meshes.items():
        if (handle := unit._handle) is None:
            continue
        flat, is_sharded = handle.flat_param, handle.uses_sharded_strategy
        ranks = dist.get_process_group_ranks(unit.process_group) if is_sharded else [own_rank()]
        length = flat._sharded_size.numel()
        starts = torch.tensor([0, *flat._numels_with_padding]).cumsum(0).tolist()
        starts = [start for start, padding in zip(starts, flat._is_padding_mask, strict=False) if not padding]
        for number, (start, info, shape) in enumerate(zip(starts, flat._param_infos, flat._shapes, strict=True)):
            whole = Box((start,), (start + shape.numel(),))
            runs = [(Box((n * length,), ((n + 1) * length,)).overlap(whole), rank) for n, rank in enumerate(ranks)]
            holders = tuple((run.within(whole), (rank,)) for run, rank in runs if run.size)
            inside = None if handle._use_orig_params else max(start - ranks.index(own_rank()) * length, 0)
            name = f"{module_names[info.module]}.{info.param_name}".lstrip(".")
            found.setdefault(flat._params[number] if handle._use_orig_params else flat, []).append(
                Flattened(name, tuple(shape), holders, inside, mesh if is_sharded else None)
            )
    return found

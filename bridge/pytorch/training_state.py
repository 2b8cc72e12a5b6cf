"""A model and its optimizers, seen by clean names: what `get_state` and `set_state` share."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bridge.core.box import Box
from bridge.core.errors import InvalidType, InvalidValue
from bridge.core.ranks import Ranks
from bridge.core.sharding import ShardDim, Sharding
from bridge.core.tree import flatten
from bridge.pytorch import fsdp1, names
from bridge.pytorch.fsdp1 import Flattened
from bridge.pytorch.placements import dtensor_sharding, mesh_spec
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED, ranks_holding


class TrainingState:
    def __init__(self, model: nn.Module, optimizers: Optimizer | Iterable[Optimizer]) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidType(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model, self._optimizers = model, optimizers
        meshes = fsdp1.meshes(model)
        self.flattened = fsdp1.flattened(model, meshes)
        self.names = names.parameters(model)
        self.is_meta = any(parameter.is_meta for parameter in self.names)
        self._spread = [*self.names, *meshes.values()]
        self.ranks = ranks_holding(self._spread)

    def team_with(self, state: Any) -> Ranks:
        """The ranks that hold the model and `state` together. A state may be sharded where the model is not."""
        sharded = [leaf for leaf in flatten(state).values() if _is_cut(leaf)]
        return ranks_holding([*self._spread, *sharded]) if sharded else self.ranks

    def replicas(self) -> Ranks:
        """The team, or for a model that is not sharded, DDP's ranks or else all."""
        if self.ranks.size > 1 or not dist.is_initialized():
            return self.ranks
        return ranks_holding([], self.ddp_group or dist.group.WORLD)

    @property
    def ddp_group(self) -> Any:
        return next((m.process_group for m in self.model.modules() if isinstance(m, DistributedDataParallel)), None)

    def check_optimizers(self) -> None:
        given = self._optimizers
        self.optimizers = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
        seen: set[nn.Parameter] = set()
        for optimizer in self.optimizers:
            if not isinstance(optimizer, Optimizer):
                raise InvalidType(f"optimizers must be torch optimizers, not {type(optimizer).__name__}.")
            for parameter in members(optimizer):
                if parameter not in self.names and parameter not in self.flattened:
                    raise InvalidValue(
                        f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is not in the model. "
                        "Create the optimizer after wrapping the model, or pass a module that holds them both."
                    )
                if parameter in seen:
                    raise InvalidValue(
                        f"{self.names_of(parameter)[0]} is in two optimizers, so its state is ambiguous."
                    )
                seen.add(parameter)

    def names_of(self, parameter: nn.Parameter) -> list[str]:
        parts = self.flattened.get(parameter)
        return [part.name for part in parts] if parts else [self.names[parameter]]

    def group_names(self, group: dict[str, Any]) -> list[str]:
        return [name for parameter in group["params"] for name in self.names_of(parameter)]

    def state_dict(self) -> tuple["OrderedDict[str, Any]", dict[str, str]]:
        """The model's own sharded state dict, and its key for each clean name."""
        with fsdp1.sharded_state_dicts(self.model):
            state = self.model.state_dict()
        return state, {names.clean(self.model, key): key for key in state}


def _is_cut(leaf: Any) -> bool:
    if isinstance(leaf, DTensor):
        return any(dtensor_sharding(leaf).placements)
    return isinstance(leaf, SHARDED)


def members(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def extras(optimizer: Optimizer) -> dict[Any, Any]:
    """State that belongs to no parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}


def row_target(part: Flattened, device: torch.device) -> TensorTarget:
    """How a parameter of FSDP1 is sharded in a state: by rows, as FSDP2 would have it."""
    if part.mesh is None:
        return TensorTarget(device)
    cuts = (*[None] * (part.mesh.ndim - 1), ShardDim(0))
    return TensorTarget(device, Sharding(part.shape, mesh_spec(part.mesh), cuts), part.mesh)


def as_run(box: Box, part: Flattened) -> Box:
    """Whole rows of a parameter, as the run of elements that they are."""
    row = Box.whole(part.shape[1:]).size
    return Box((box.start[0] * row,), (box.stop[0] * row,))

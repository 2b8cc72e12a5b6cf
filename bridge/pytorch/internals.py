"""Every private name of torch that we use, apart from FSDP1's flat parameters."""

from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["LocalShard", "ShardedTensor", "StridedShard"]

# The child that each wrapper wraps, by the name of a class that it inherits from.
WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def default_store() -> Any:
    """A connection of its own, since waiting on the shared one would block other threads."""
    return distributed_c10d._get_default_store().clone()


def local_tensor(tensor: Any) -> torch.Tensor:
    """`to_local`, without its autograd function, which costs more than gathering a small tensor."""
    local = tensor._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def group_of(tensor: ShardedTensor) -> Any:
    return tensor._process_group


def sharded_like(template: ShardedTensor, shards: list[LocalShard], metadata: Any) -> ShardedTensor:
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, process_group=group_of(template))


def child(module: Any, name: str) -> Any:
    return getattr(module, "_modules", {}).get(name)


def fsdp2_parameters(model: torch.nn.Module) -> list[tuple[Any, torch.nn.Module, str]]:
    """Each sharded parameter of FSDP2, with the module and the name that it belongs to."""
    states = {module._get_fsdp_state() for module in model.modules() if hasattr(type(module), "_get_fsdp_state")}
    groups = [
        group for state in states for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    ]
    found = [parameter for group in groups if group for parameter in group.fsdp_params]
    return [(one.sharded_param, one._module_info.module, one._module_info.param_name) for one in found]


def saved_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The module's own parameters and the buffers that its state dict has."""
    found = {**module._parameters, **module._buffers}
    hidden = {*module._non_persistent_buffers_set, "_flat_param"}
    return {name: tensor for name, tensor in found.items() if tensor is not None and name not in hidden}


def fsdp1_parameters(model: torch.nn.Module) -> dict[torch.nn.Module, dict[str, tuple[tuple[int, ...], object]]]:
    """For each module, the parameters that FSDP1 has flattened: their whole shapes, and a value equal for tied ones."""
    found: dict[torch.nn.Module, dict[str, Any]] = {}
    for flat in (handle.flat_param for module in model.modules() if (handle := vars(module).get("_handle"))):
        for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
            found.setdefault(info.module, {})[info.param_name] = tuple(shape), (info.module, info.param_name)
        for info in flat._shared_param_infos:
            found.setdefault(info.module, {})[info.param_name] = found[info.prim_module][info.prim_param_name]
    return found

"""Every private name of torch that we use, apart from FSDP1's flat parameters."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.distributed._shard.sharded_tensor import Shard as ShardedTensorShard
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["ShardedTensor", "ShardedTensorShard", "StridedShard"]

# The child that each wrapper wraps, by the name of a class that it inherits from.
WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # the children whose names state dicts leave out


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


def sharded_like(template: ShardedTensor, shards: list[ShardedTensorShard], metadata: Any) -> ShardedTensor:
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


def with_local(template: Any, local: torch.Tensor) -> Any:
    """A DTensor like `template` with another shard. `from_local` would move the shard to the mesh's device."""
    return type(template)(local, template._spec, requires_grad=False)


def _users(hooks: Mapping[int, Any]) -> dict[int, Any]:
    """The hooks that are not FSDP's own."""
    return {
        number: hook
        for number, hook in hooks.items()
        if not str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
    }


def has_load_pre_hooks(module: torch.nn.Module) -> bool:
    """Whether code of the module's own sees a state dict before its tensors are copied."""
    is_overridden = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return is_overridden or bool(_users(module._load_state_dict_pre_hooks))


def load_post_hooks(module: torch.nn.Module) -> list[Any]:
    return list(_users(module._load_state_dict_post_hooks).values())


def register_first_load_pre_hook(module: torch.nn.Module, hook: Callable[..., None]) -> Any:
    handle = module.register_load_state_dict_pre_hook(hook)
    module._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)
    return handle


def versions_of(state_dict: Any) -> Mapping[str, Any]:
    """What `state_dict()` noted of each module, by its path. A plain dict has lost that."""
    return getattr(state_dict, "_metadata", None) or {}


def with_versions(entries: Mapping[str, Any], versions: Mapping[str, Any]) -> "OrderedDict[str, Any]":
    state_dict = OrderedDict(entries)
    vars(state_dict)["_metadata"] = {path: dict(noted) for path, noted in versions.items()}  # loading writes to these
    return state_dict


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """As `named_children`, but a child that has two names is there under both."""
    return {name: child for name, child in module._modules.items() if child is not None}


def stand_in(
    module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], children: Mapping[str, torch.nn.Module]
) -> torch.nn.Module:
    """A shallow copy of `module` with these tensors and children. Its load pre-hooks act on the copy."""
    double = object.__new__(type(module))
    attributes = vars(double)
    attributes.update({name: value for name, value in vars(module).items() if name not in tensors})
    buffers = {name: tensors.get(name, buffer) for name, buffer in module._buffers.items()}
    absent = {name: None for name, parameter in module._parameters.items() if parameter is None}
    attributes.update(
        _parameters=absent | {name: tensor for name, tensor in tensors.items() if name not in buffers},
        _buffers=buffers,
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
        _modules=dict(children),
        _load_state_dict_pre_hooks=OrderedDict(),
        _load_state_dict_post_hooks=OrderedDict(),
        set_extra_state=lambda state: None,
    )
    for wrapped in _users(module._load_state_dict_pre_hooks).values():
        hook = getattr(wrapped, "hook", wrapped)
        if getattr(hook, "__self__", None) is module:
            hook = MethodType(hook.__func__, double)
        double._register_load_state_dict_pre_hook(hook, with_module=getattr(wrapped, "with_module", False))
    return double

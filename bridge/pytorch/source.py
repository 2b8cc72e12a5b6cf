"""Live torch state as lazy tensors."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from bridge.core.box import Box
from bridge.core.distributed import DistributedTensor
from bridge.core.ranks import Ranks
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, labels
from bridge.core.values import Refused
from bridge.pytorch import internals
from bridge.pytorch.placements import describe
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards
from bridge.pytorch.tensors import TorchTensor, is_wrapper, numpy_dtype, resolved, twins


class TorchDistributed(DistributedTensor):
    def __init__(self, shards: LiveShards, live: Any = None) -> None:
        dtype = numpy_dtype(shards.dtype)
        assert dtype is not None

        def local(box: Box) -> LazyTensor | None:
            return TorchTensor(shards.local[box], dtype) if box in shards.local else None

        super().__init__(shards.shape, dtype, shards.holders, local)
        self.shards, self.live, self.abstract = shards, live, shards.device.type == "meta"
        self.sharding = describe(shards.sharding) if shards.sharding else self.describe("shard")


def data_of(tensor: LazyTensor) -> Any:
    """A live torch tensor's own data, as a tensor or as LiveShards. None for any other tensor."""
    if isinstance(tensor, TorchDistributed):
        return tensor.shards
    return resolved(tensor.live) if isinstance(tensor, TorchTensor) else None


def _memory(tensor: torch.Tensor) -> Hashable | None:
    """A value that is equal for tensors that show the same memory in the same way, or None if that cannot be told."""
    if isinstance(tensor, SHARDED) or tensor.layout != torch.strided or tensor.is_nested or is_lazy(tensor):
        return None
    if is_wrapper(tensor):
        inner = {name: _memory(value) for name, value in vars(tensor).items() if isinstance(value, torch.Tensor)}
        if not inner or None in inner.values():
            return None
        attributes = tuple((name, inner.get(name, id(value))) for name, value in vars(tensor).items())
        return id(type(tensor)), tensor.shape, attributes
    if not (pointer := tensor.data_ptr()):
        return None
    return pointer, tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def identity(tensor: torch.Tensor) -> Hashable:
    """A value that is equal for tied tensors, even once `state_dict` has detached them."""
    if not isinstance(tensor, DTensor):
        return _memory(tensor) or id(tensor)
    memory = _memory(internals.local_tensor(tensor))
    return (memory, tensor.shape, tensor.placements) if memory else id(tensor)


def ties(tensors: Mapping[str, Any], ranks: Ranks) -> dict[str, str]:
    """For each name, the first that is the same tensor on every rank where it can be told. An empty shard cannot."""
    first: dict[Any, str] = {}
    mine = {name: first.setdefault(identity(tensors[name]), name) for name in sorted(tensors)}
    mute = {name for name, t in tensors.items() if isinstance(t, DTensor) and not internals.local_tensor(t).numel()}
    reports = ranks.all_gather(({name: to for name, to in mine.items() if to != name}, mute))
    claims = {name: to for found, _ in reports for name, to in found.items()}
    held = {
        name: to for name, to in claims.items() if all(found.get(name) == to or name in mute for found, mute in reports)
    }
    return {name: held.get(name, name) for name in tensors}


def lazy_tensors(tensors: Mapping[KeyPath, Any], ranks: Ranks) -> dict[KeyPath, Any]:
    """Collective over `ranks`."""
    names = labels(tensors)
    named = {names[path]: tensor for path, tensor in tensors.items()}
    sharded = {name: tensor for name, tensor in named.items() if isinstance(tensor, SHARDED)}
    shards = collect_shards(sharded, ranks)
    originals = ties(named, ranks)
    lazy = {
        name: _lazy(named[name], shards.get(name))
        for name in named
        if originals[name] == name or originals[name] not in named
    }
    return {path: lazy.get(originals[name]) or lazy[name] for path, name in names.items()}


def refusal_of(tensor: torch.Tensor) -> Refused | None:
    """Why a tensor's values cannot be read, if they cannot."""
    if numpy_dtype(tensor.dtype) is None:
        return Refused(f"has the dtype {tensor.dtype}, which JAX lacks")
    if isinstance(tensor, SHARDED):
        return None
    if tensor.layout != torch.strided or tensor.is_nested:
        return Refused("is a sparse or nested tensor")
    if hasattr(tensor, "__tensor_flatten__") and not twins(tensor):
        return Refused(f"is a {type(tensor).__name__}, whose data is not plain until you dequantize it")
    return None


def _lazy(tensor: Any, shards: LiveShards | None) -> LazyTensor | Refused:
    if refused := refusal_of(tensor):
        return refused
    lazy: LazyTensor
    if shards:
        lazy = TorchDistributed(shards, tensor)
    else:
        dtype = numpy_dtype(tensor.dtype)
        assert dtype is not None
        lazy = TorchTensor(tensor.wait() if hasattr(tensor, "wait") else tensor, dtype)
    lazy.role = Role.PARAMETER if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad else Role.TENSOR
    return lazy

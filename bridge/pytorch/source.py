"""Live torch state as lazy tensors."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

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
from bridge.pytorch.tensors import (
    TorchTensor,
    full_size_attributes,
    is_wrapper,
    lists_inner_tensors,
    numpy_dtype,
    resolved,
)


class TorchDistributed(DistributedTensor):
    """A DTensor or a ShardedTensor, as a lazy tensor."""

    def __init__(self, shards: LiveShards, live: torch.Tensor | None = None) -> None:
        dtype = numpy_dtype(shards.dtype)
        assert dtype is not None

        def local(box: Box) -> LazyTensor | None:
            return TorchTensor(shards.local[box], dtype) if box in shards.local else None

        super().__init__(shards.shape, dtype, shards.holders, local)
        self.shards = shards
        self.live = live
        self.abstract = shards.device.type == "meta"
        self.sharding = describe(shards.sharding) if shards.sharding else self.describe("shard")


def lazy_tensors(tensors: Mapping[KeyPath, torch.Tensor], ranks: Ranks) -> dict[KeyPath, LazyTensor | Refused]:
    """A lazy tensor for each of torch's, and the same one for those that are tied. Collective."""
    names = labels(tensors)
    named = {names[path]: tensor for path, tensor in tensors.items()}
    sharded = {name: tensor for name, tensor in named.items() if isinstance(tensor, SHARDED)}
    shards = collect_shards(sharded, ranks)
    first_names = ties(named, ranks)

    lazy = {}
    for name, tensor in named.items():
        first = first_names[name]
        if first == name or first not in named:  # the first name may be one that only other ranks have
            lazy[name] = _lazy(tensor, shards.get(name))
    return {path: lazy.get(first_names[name]) or lazy[name] for path, name in names.items()}


def _lazy(tensor: torch.Tensor, shards: LiveShards | None) -> LazyTensor | Refused:
    if refused := refusal_of(tensor):
        return refused
    lazy: LazyTensor
    if shards:
        lazy = TorchDistributed(shards, tensor)
    else:
        dtype = numpy_dtype(tensor.dtype)
        assert dtype is not None
        lazy = TorchTensor(internals.waited(tensor), dtype)
    is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    lazy.role = Role.PARAMETER if is_trained else Role.TENSOR
    return lazy


def refusal_of(tensor: torch.Tensor) -> Refused | None:
    """Why a tensor's values cannot be read, if they cannot."""
    if numpy_dtype(tensor.dtype) is None:
        return Refused(f"has the dtype {tensor.dtype}, which JAX lacks")
    if isinstance(tensor, SHARDED):
        return None
    if tensor.layout != torch.strided or tensor.is_nested:
        return Refused("is a sparse or nested tensor")
    if lists_inner_tensors(tensor) and not full_size_attributes(tensor):
        return Refused(f"is a {type(tensor).__name__}, whose data is not plain until you dequantize it")
    return None


def data_of(tensor: LazyTensor) -> torch.Tensor | LiveShards | None:
    """The data behind a lazy tensor that stands for a live torch one. None for any other."""
    if isinstance(tensor, TorchDistributed):
        return tensor.shards
    if isinstance(tensor, TorchTensor):
        return resolved(tensor.live)
    return None


class _TieReport(NamedTuple):
    """The ties that one rank sees."""

    aliases: dict[str, str]  # each later name of a tensor, with its first
    empty: set[str]  # the DTensors of which it holds no elements, and so cannot tell

    def allows(self, name: str, first: str) -> bool:
        """Whether this rank has nothing against `name` being tied to `first`."""
        return self.aliases.get(name) == first or name in self.empty


def ties(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> dict[str, str]:
    """For each name, the first name that is the same tensor on every rank that can tell. Collective."""
    own = _TieReport({}, set())
    first_with: dict[Hashable, str] = {}
    for name in sorted(tensors):
        tensor = tensors[name]
        first = first_with.setdefault(identity(tensor), name)
        if first != name:
            own.aliases[name] = first
        if isinstance(tensor, DTensor) and not internals.local_tensor(tensor).numel():
            own.empty.add(name)

    reports = ranks.all_gather(own)
    claimed: dict[str, str] = {}
    for report in reports:
        claimed |= report.aliases
    agreed = {}
    for name, first in claimed.items():
        if all(report.allows(name, first) for report in reports):
            agreed[name] = first
    return {name: agreed.get(name, name) for name in tensors}


def identity(tensor: torch.Tensor) -> Hashable:
    """A value that is equal for tied tensors, even once `state_dict` has detached them."""
    if not isinstance(tensor, DTensor):
        return _memory(tensor) or id(tensor)
    memory = _memory(internals.local_tensor(tensor))
    if memory is None:
        return id(tensor)
    return memory, tensor.shape, tensor.placements


def _memory(tensor: torch.Tensor) -> Hashable | None:
    """A value that is equal for tensors that show the same memory in the same way, or None if that cannot be told."""
    if isinstance(tensor, SHARDED) or tensor.layout != torch.strided or tensor.is_nested or is_lazy(tensor):
        return None
    if is_wrapper(tensor):
        return _wrapper_memory(tensor)
    pointer = tensor.data_ptr()
    if not pointer:
        return None
    return pointer, tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _wrapper_memory(tensor: torch.Tensor) -> Hashable | None:
    """Wrappers are the same if their inner tensors' memory is, and their other attributes are the same objects."""
    attributes = vars(tensor)
    inner = {name: _memory(value) for name, value in attributes.items() if isinstance(value, torch.Tensor)}
    if not inner or None in inner.values():
        return None
    contents = tuple((name, inner.get(name, id(value))) for name, value in attributes.items())
    return id(type(tensor)), tensor.shape, contents

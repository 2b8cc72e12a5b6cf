"""Live torch state as lazy tensors."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from bridge.core.box import Box
from bridge.core.spread import Spread
from bridge.core.team import Team
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Path, labels
from bridge.core.values import Refused
from bridge.pytorch import internals
from bridge.pytorch.shards import SHARDED, Shards, examine
from bridge.pytorch.tensors import TorchTensor, numpy_dtype, resolved


class TorchSpread(Spread):
    def __init__(self, shards: Shards, live: Any = None) -> None:
        dtype = numpy_dtype(shards.dtype)
        assert dtype is not None

        def local(box: Box) -> LazyTensor | None:
            return TorchTensor(shards.local[box], dtype) if box in shards.local else None

        super().__init__(shards.shape, dtype, shards.holders, local)
        self.shards, self.live, self.abstract = shards, live, shards.device.type == "meta"
        self.sharding = str(shards.layout) if shards.layout else self.describe("shard")


def data_of(tensor: LazyTensor) -> Any:
    """A live torch tensor's own data, as a tensor or as Shards. None for any other tensor."""
    if isinstance(tensor, TorchSpread):
        return tensor.shards
    return resolved(tensor.live) if isinstance(tensor, TorchTensor) else None


def _identities(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Values that are equal for tied tensors, even once `state_dict` has detached them."""
    local = {name: internals.local_tensor(t) if isinstance(t, DTensor) else t for name, t in tensors.items()}
    is_plain = {
        name: type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided for name, t in local.items()
    }
    pointers = {name: is_plain[name] and tensor.data_ptr() for name, tensor in local.items()}
    uses = Counter(pointers.values())

    def identity(name: str) -> Any:
        tensor, data = tensors[name], local[name]
        if not pointers[name] or uses[pointers[name]] == 1:
            return id(tensor)
        view = pointers[name], data.dtype, data.device, data.shape, data.stride(), data.is_conj(), data.is_neg()
        return (*view, tensor.shape, getattr(tensor, "placements", None))

    return {name: identity(name) for name in sorted(tensors)}


def ties(tensors: Mapping[str, Any], team: Team) -> dict[str, str]:
    """For each name, the first that is the same tensor on every rank where it can be told. An empty shard cannot."""
    first: dict[Any, str] = {}
    mine = {name: first.setdefault(identity, name) for name, identity in _identities(tensors).items()}
    mute = {name for name, t in tensors.items() if isinstance(t, DTensor) and not internals.local_tensor(t).numel()}
    reports = team.exchange(({name: to for name, to in mine.items() if to != name}, mute))
    claims = {name: to for found, _ in reports for name, to in found.items()}
    held = {
        name: to for name, to in claims.items() if all(found.get(name) == to or name in mute for found, mute in reports)
    }
    return {name: held.get(name, name) for name in tensors}


def lazy_tensors(tensors: Mapping[Path, Any], team: Team) -> dict[Path, Any]:
    """Collective over `team`."""
    names = labels(tensors)
    named = {names[path]: tensor for path, tensor in tensors.items()}
    sharded = {name: tensor for name, tensor in named.items() if isinstance(tensor, SHARDED)}
    shards = examine(sharded, team)
    originals = ties(named, team)
    lazy = {
        name: _lazy(named[name], shards.get(name))
        for name in named
        if originals[name] == name or originals[name] not in named
    }
    return {path: lazy.get(originals[name]) or lazy[name] for path, name in names.items()}


def _lazy(tensor: Any, shards: Shards | None) -> LazyTensor | Refused:
    if (dtype := numpy_dtype(tensor.dtype)) is None:
        return Refused(f"has the dtype {tensor.dtype}, which JAX lacks")
    lazy: LazyTensor
    if shards:
        lazy = TorchSpread(shards, tensor)
    elif tensor.layout != torch.strided or tensor.is_nested:
        return Refused("is a sparse or nested tensor")
    elif hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "wait"):
        return Refused(f"is a {type(tensor).__name__}, whose data is not plain. Dequantize it")
    else:
        lazy = TorchTensor(tensor.wait() if hasattr(tensor, "wait") else tensor, dtype)
    lazy.role = "parameter" if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad else "tensor"
    return lazy

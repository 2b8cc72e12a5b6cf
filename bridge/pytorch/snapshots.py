"""A copy of a live state on the host, which training can no longer change."""

import copy
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from bridge.core.tree import dotted, is_instance, walk
from bridge.pytorch import internals
from bridge.pytorch.source import identity, refusal_of
from bridge.pytorch.tensors import plain_copy, twins

_HOST = torch.device("cpu")


def snapshot(state: Any, is_wanted: Callable[[str], bool]) -> Any:
    """Tied tensors stay tied, and wrapper subclasses become plain. An entry that is not wanted is not copied."""
    copies: dict[Hashable, Any] = {}

    def copied(path: tuple, leaf: Any) -> Any:
        if not is_wanted(dotted(path)) or is_instance(leaf, "jax", "Array"):
            return leaf
        if not torch.is_tensor(leaf):
            return copy.deepcopy(leaf)
        if (key := identity(leaf)) not in copies:
            copies[key] = _on_host(leaf)
        return copies[key]

    return walk(copied, state)


def _on_host(tensor: Any) -> Any:
    if isinstance(tensor, internals.ShardedTensor):
        moved = tensor.cpu()
        return copy.deepcopy(tensor) if moved is tensor else moved
    if refusal_of(tensor) or tensor.is_meta:  # the writer will name it
        return tensor
    if isinstance(tensor, DTensor):
        result = internals.with_local(tensor, plain_copy(internals.local_tensor(tensor), _HOST))
    else:
        result = plain_copy(tensor, _HOST)
    return torch.nn.Parameter(result, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else result


def is_hollow(leaf: Any) -> bool:
    """Whether it looks like what torch's DefaultStager makes of a wrapper subclass.

    That is a plain tensor whose memory was never filled, with the wrapper's attributes.
    """
    local = internals.local_tensor(leaf) if isinstance(leaf, DTensor) else leaf
    if type(local) is not torch.Tensor:
        return False
    if threading.current_thread() is threading.main_thread():  # as in a plain save, where a user may have set one
        return any(name.startswith("_") for name in twins(local))
    return bool(twins(local))

"""The weights of a whole tree as DeepSpeed saves them: each tie once, and a copy in the training dtype."""

import copy
from collections.abc import Mapping
from typing import Any

from bridge.core.elementwise import cast
from bridge.core.tensor import LazyTensor
from bridge.trainers.deepspeed.contents import Contents
from bridge.trainers.ties import tied_as


def retied(like: Contents, model: Mapping[str, Any]) -> dict[str, Any]:
    """`model` with one tensor under the names that are tied in `like`. Reading it raises if they had come apart."""
    tensors = {name: leaf for name, leaf in like.model.items() if isinstance(leaf, LazyTensor) and leaf.nbytes}
    return tied_as({name: leaf for name, leaf in tensors.items() if name in model}, dict(model), _tie_fault)


def _tie_fault(names: list[str]) -> str:
    return f"{' and '.join(names)} are one parameter in DeepSpeed, and their values differ. Give a Tie."


def module_for(like: Contents, model: Mapping[str, Any]) -> dict[str, Any]:
    """`model` in the dtypes of like's module, and in a mapping of that kind, with the layers' versions."""
    module: Any = copy.copy(like.states.module)
    module.clear()
    rounded: dict[tuple, LazyTensor] = {}
    for name, leaf in model.items():
        old = like.states.module.get(name)
        if isinstance(leaf, LazyTensor) and isinstance(old, LazyTensor):
            leaf = rounded.setdefault((leaf, old.dtype), cast(leaf, old.dtype))
        module[name] = leaf
    return module

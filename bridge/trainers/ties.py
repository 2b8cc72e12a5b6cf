"""Ties again the weights that are one parameter in a trainer. Of two that differ, the last loaded would win."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from bridge.core.elementwise import Agreeing
from bridge.core.tensor import LazyTensor


def tied_as(like: Mapping[str, Any], weights: dict[str, Any], fault: Callable[[list[str]], str]) -> dict[str, Any]:
    """`weights`, with one tensor under the names that have one in `like`.

    Reading that tensor raises `fault(names)` if their values have come apart.
    """
    ties: dict[LazyTensor, list[str]] = {}
    for name, leaf in like.items():
        if isinstance(leaf, LazyTensor):
            ties.setdefault(leaf, []).append(name)
    tied = copy.copy(weights)
    for names in ties.values():
        tensors = list(dict.fromkeys(weights[name] for name in names))
        if len(tensors) > 1:
            tied.update(dict.fromkeys(names, Agreeing(tensors, fault(names))))
    return tied

"""Checks that a tensor which a model has under several names is given only one value."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from bridge.core.errors import Problems
from bridge.core.ranks import Ranks
from bridge.pytorch.model_parts import ModelParts
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED, same_locally
from bridge.pytorch.source import ties


def tied_names(model: ModelParts) -> list[list[str]]:
    """Each set of entries that are one tensor, or share all their memory on this rank.

    A name that several modules have is such a set by itself.
    """
    tensors = {name: value for name, value in model.entries.items() if torch.is_tensor(value)}
    groups: dict[Hashable, list[str]] = {}
    for name, first in ties(tensors, Ranks()).items():
        groups.setdefault(model.identities.get(first, first), []).append(name)
    return [group for group in groups.values() if len(group) > 1 or group[0] in model.shared]


def check_ties(
    groups: Iterable[list[str]],
    values: Mapping[str, Any],
    live: Mapping[str, Any],
    targets: Mapping[str, TensorTarget],
    problems: Problems,
) -> None:
    """Add a problem for each tied entry whose value differs in this rank's shards, once it has the model's dtype."""
    for group in groups:
        given = [name for name in group if name in values]
        for name in given[1:]:
            own = distributed(values[name], targets[name])
            first = distributed(values[given[0]], targets[name])
            if not same_locally(own, first, live[name].dtype):
                problems.add(
                    f"model.{name}",
                    f"the model ties it to {given[0]}, and the state has different values for the two. Untie them "
                    "in the model, or give both the same tensor.",
                )


def distributed(value: torch.Tensor, target: TensorTarget) -> torch.Tensor:
    """A value as `target` has it. It is so already, or a load hook has made it whole."""
    return value if isinstance(value, SHARDED) else target.distribute(value)

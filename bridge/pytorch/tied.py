"""A tensor that a model has under several names can take only one value."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from bridge.core.errors import Problems, warn
from bridge.core.ranks import Ranks
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted, flatten
from bridge.pytorch import internals, names
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED
from bridge.pytorch.source import identity, ties
from bridge.pytorch.tensors import as_bytes, resolved, unwrapped


def tied_names(model: nn.Module, live: Mapping[str, Any], ranks: Ranks) -> list[list[str]]:
    """Each set of entries that are one tensor, or share all their memory. Collective."""
    by_memory = ties({name: value for name, value in live.items() if torch.is_tensor(value)}, ranks)
    _, by_object = names.tensors(model)
    found: dict[object, list[str]] = {}
    for name, first in by_memory.items():
        found.setdefault(by_object.get(first, first), []).append(name)
    return [group for group in found.values() if len(group) > 1]


def check_ties(
    groups: Iterable[list[str]],
    values: Mapping[str, Any],
    live: Mapping[str, Any],
    places: Mapping[str, TensorTarget],
    problems: Problems,
) -> None:
    """Name the tied entries whose values differ in this rank's shards, once they have the model's dtype."""
    for group in groups:
        given = [name for name in group if name in values]
        for name in given[1:]:
            place, dtype = places[f"model.{name}"], live[name].dtype
            ours, theirs = _shards(values[name], place), _shards(values[given[0]], place)
            if not all(_same_bits(one, other, dtype) for one, other in zip(ours, theirs, strict=True)):
                problems.add(
                    f"model.{name}",
                    f"the model ties it to {given[0]}, and the state has different values for the two. Untie them "
                    "in the model, or give both the same tensor.",
                )


def warn_of_lost_ties(like: Any, result: Any, ranks: Ranks) -> None:
    """Name the entries that `like` ties and `result` has different values for. Collective."""
    found = ranks.run_and_gather(lambda: _lost_ties(flatten(like), flatten(result)))
    if pairs := sorted(set().union(*found)):
        warn(
            f"like ties tensors that get different values: {listed(folded_lines(pairs), 10)}. The result has both, "
            "and load_state_dict would keep only the later. Untie them in the model, or give both the same tensor."
        )


def _lost_ties(like: Mapping[KeyPath, Any], result: Mapping[KeyPath, Any]) -> list[str]:
    firsts: dict[object, KeyPath] = {}
    pairs = []
    for path, template in like.items():
        if not (torch.is_tensor(template) and torch.is_tensor(result.get(path))):
            continue
        first = firsts.setdefault(identity(template), path)
        # `state_dict` detaches a tied tensor once for each name. One plain tensor that is used twice is a placeholder.
        is_tie = like[first] is not template or isinstance(template, nn.Parameter)
        if is_tie and result[first] is not result[path]:
            shards = zip(_local(result[first]), _local(result[path]), strict=True)
            if not all(_same_bits(one, other, template.dtype) for one, other in shards):
                pairs.append(f"{dotted(first)} and {dotted(path)}")
    return pairs


def _shards(value: Any, place: TensorTarget) -> list[torch.Tensor]:
    return _local(value if isinstance(value, SHARDED) else place.cut(value))


def _local(placed: Any) -> list[torch.Tensor]:
    if isinstance(placed, DTensor):
        return [internals.local_tensor(placed)]
    return [shard.tensor for shard in placed.local_shards()] if isinstance(placed, SHARDED) else [placed]


def _same_bits(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(*(as_bytes(resolved(unwrapped(tensor)).to(dtype)) for tensor in (first, second)))

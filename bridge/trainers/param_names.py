"""Gives names to the state of an optimizer that is keyed by index, and takes them away again."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError, Problems, nearest
from bridge.core.tensor import LazyTensor
from bridge.core.text import counted
from bridge.optimizers.torch_form import MEMBERSHIP, unwrapped

ASK = "Give Sections(param_names=[...]) with every name, in the order of its groups"


def indices(optimizer: Mapping[str, Any]) -> list[Any]:
    """The keys of an optimizer's parameters, in the order of its groups."""
    return [key for group in optimizer["param_groups"] for key in group["params"]]


def recorded_names(optimizer: Mapping[str, Any], model: Mapping[str, Any]) -> list[str] | None:
    """The names in the groups of an optimizer that was built from `named_parameters()`, as `model` spells them."""
    names = [name for group in optimizer["param_groups"] for name in group.get("param_names", ())]
    if len(names) != len(indices(optimizer)):
        return None
    spelled = [name if name in model else unwrapped(name) for name in names]
    return spelled if all(name in model for name in spelled) else None


def by_name(optimizer: Mapping[str, Any], names: Sequence[str], model: Mapping[str, Any], where: object) -> dict:
    """An optimizer's state dict with `names` in place of its indices.

    Args:
        optimizer: The state dict.
        names: Its parameters, in the order of its groups.
        model: The weights, by name.
        where: The optimizer's file, for messages.

    Raises:
        BridgeError: If the names are too few or too many, are not the model's, or do not fit the moments' shapes.
    """
    keys = indices(optimizer)
    if len(names) != len(keys):
        raise BridgeError(f"{where} has {counted(len(keys), 'parameter')}, and there are {len(names)} names. {ASK}.")
    name_of = dict(zip(keys, names, strict=True))
    problems = Problems()
    seen = set()
    for key, name in name_of.items():
        if name in seen:
            problems.add(name, f"it is named twice. {ASK}.")
        elif name not in model:
            problems.add(name, f"the model has no such weight. {ASK}.{nearest(name, model)}")
        elif misfit := _misfit(optimizer["state"].get(key, {}), model[name]):
            problems.add(name, f"it is {model[name]!r}, and parameter {key} of {where} has {misfit}. {ASK}.")
        seen.add(name)
    for key in optimizer["state"].keys() - name_of.keys():
        problems.add(str(where), f"it has state for {key}, which is in none of its groups.")
    problems.raise_any("The optimizer was not read.")
    return _rekeyed(optimizer, name_of)


def by_index(optimizer: Mapping[str, Any]) -> dict:
    """An optimizer's state dict as `Optimizer.state_dict` gives it, whether it is keyed by name or by index."""
    return _rekeyed(optimizer, {key: index for index, key in enumerate(indices(optimizer))})


def with_members_of(saved: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `group`, with the parameters as the group `saved` lists them."""
    members = {key: saved[key] for key in MEMBERSHIP if key in saved}
    return {**group, **members}


def _misfit(slots: Mapping[str, Any], weight: Any) -> str:
    """A moment that cannot be this weight's. Those that are factored or flattened have their own shapes."""
    if not isinstance(weight, LazyTensor):
        return ""
    for slot in ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"):
        tensor = slots.get(slot)
        if isinstance(tensor, LazyTensor) and tensor.shape != weight.shape:
            return f"an {slot} of {tensor!r}"
    return ""


def _rekeyed(optimizer: Mapping[str, Any], new_keys: Mapping[Any, Any]) -> dict:
    state = {new_keys[key]: slots for key, slots in optimizer.get("state", {}).items()}
    groups = [{**group, "params": [new_keys[key] for key in group["params"]]} for group in optimizer["param_groups"]]
    return {**optimizer, "state": state, "param_groups": groups}

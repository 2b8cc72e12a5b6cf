"""Torch's flattened optimizer state, as `flatten_optimizer_state_dict=True` gives it: one dotted key for each value."""

from collections.abc import Collection, Mapping
from typing import Any

_STATE = "state."
_GROUPS = "param_groups."


def is_flattened(optim: Mapping[Any, Any]) -> bool:
    """Whether an optimizer's state is in this form."""
    return "param_groups" not in optim and any(str(key).startswith(_GROUPS) for key in optim)


def unflattened(optim: Mapping[Any, Any]) -> tuple[dict[str, Any], list[str]]:
    """The state as `get_state` gives it, but with a group for each parameter, and the keys that belong to none."""
    groups: dict[str, dict[str, Any]] = {}
    others = {}
    for key, value in optim.items():
        if str(key).startswith(_GROUPS):
            name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
            group = groups.setdefault(name, {"params": [name]})
            group[setting] = value
        else:
            others[key] = value

    state: dict[str, Any] = {}
    unknown = []
    for key, value in others.items():
        steps = _slot_steps(str(key), groups)
        if not steps:
            unknown.append(key)
            continue
        node = state
        for step in steps[:-1]:
            node = node.setdefault(step, {})
        node[steps[-1]] = value
    return {"state": state, "param_groups": list(groups.values())}, unknown


def _slot_steps(key: str, parameters: Collection[str]) -> list[str]:
    """A parameter's name and the keys below it, which are several where a slot is a dict. Empty if it is no slot."""
    if not key.startswith(_STATE):
        return []
    steps = key.removeprefix(_STATE).split(".")
    for depth in range(len(steps) - 1, 0, -1):
        name = ".".join(steps[:depth])
        if name in parameters:
            return [name, *steps[depth:]]
    return []

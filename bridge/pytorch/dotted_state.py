"""Torch's flattened optimizer state, as `flatten_optimizer_state_dict=True` gives it: one dotted key for each value."""

from collections.abc import Collection, Mapping
from typing import Any

_STATE, _GROUPS = "state.", "param_groups."


def is_flattened(optim: Mapping[Any, Any]) -> bool:
    return "param_groups" not in optim and any(str(key).startswith(_GROUPS) for key in optim)


def unflattened(optim: Mapping[Any, Any]) -> tuple[dict[str, Any], list[str]]:
    """The state as `get_state` gives it, but with a group for each parameter, and the keys that belong to none."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in optim.items():
        if str(key).startswith(_GROUPS):
            name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
            groups.setdefault(name, {"params": [name]})[setting] = value

    state: dict[str, Any] = {}
    strays = []
    for key, value in optim.items():
        if str(key).startswith(_STATE) and (path := _slot_path(key.removeprefix(_STATE), groups)):
            node = state
            for step in path[:-1]:
                node = node.setdefault(step, {})
            node[path[-1]] = value
        elif not str(key).startswith(_GROUPS):
            strays.append(key)
    return {"state": state, "param_groups": list(groups.values())}, strays


def _slot_path(key: str, parameters: Collection[str]) -> list[str]:
    """A parameter's name, and the keys below it: more than one where a slot is a dict."""
    steps = key.split(".")
    for depth in range(len(steps) - 1, 0, -1):
        if (name := ".".join(steps[:depth])) in parameters:
            return [name, *steps[depth:]]
    return []

"""Makes one list of `param_groups` of those that several stages have, each for its own parameters."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from bridge.core.errors import InvalidValue
from bridge.core.key_order import merged_order
from bridge.core.tree import KeyPath, children
from bridge.optimizers.torch_form import MEMBERSHIP

GROUPS = "param_groups"

ParamGroup = Mapping[str, Any]


def are_groups(node: Any) -> bool:
    """Whether `node` is a list of groups that list their parameters."""
    if not isinstance(node, list | tuple):
        return False
    return all(isinstance(group, Mapping) and children(group.get("params")) is not None for group in node)


def are_named(groups: Sequence[ParamGroup]) -> bool:
    """Whether the groups list their parameters by name, and not by index."""
    return all(isinstance(name, str) for group in groups for name in group["params"])


def is_flat_setting(path: KeyPath) -> bool:
    """Whether this is one parameter's setting in torch's flattened form, `param_groups.<parameter>.<setting>`."""
    key = path[-1] if path else None
    return isinstance(key, str) and key.startswith(f"{GROUPS}.") and key.rpartition(".")[2] not in MEMBERSHIP


def listed_parameter(path: KeyPath, leaf: Any) -> str | None:
    """What an entry says of which parameters an optimizer has, in either form, if it says anything."""
    if isinstance(leaf, str) and len(path) >= 4 and path[-4] == GROUPS and path[-2] == "params":
        return leaf
    if is_flat_setting(path):
        return path[-1].rpartition(".")[0]
    return None


def merged_groups(
    place: str, stages: Sequence[Sequence[ParamGroup]], fingerprint: Callable[[Any], Hashable]
) -> list[dict[str, Any]]:
    """Groups in which each parameter of any stage has its own settings. Those with equal settings become one.

    Args:
        place: What messages call the groups.
        stages: The groups of each stage.
        fingerprint: Gives equal values for equal settings.

    Raises:
        InvalidValue: If the parameters go by index, or one of them has different settings on two stages.
    """
    if not all(map(are_named, stages)):
        raise InvalidValue(
            f"{place} lists its parameters by index, and each stage counts its own from 0, so they collide. Use "
            "bridge.get_state(model, optimizer) in place of optimizer.state_dict()."
        )
    alike: dict[Hashable, list[ParamGroup]] = {}
    orders = []
    for groups in stages:
        keys = [_settings_key(group, fingerprint) for group in groups]
        for key, group in zip(keys, groups, strict=True):
            alike.setdefault(key, []).append(group)
        known = list(alike)
        orders.append([known.index(key) for key in dict.fromkeys(keys)])

    kinds = list(alike.values())
    merged = [_joined(kinds[index]) for index in merged_order(orders)]
    _check_one_group_each(place, merged)
    return merged


def _settings_key(group: ParamGroup, fingerprint: Callable[[Any], Hashable]) -> Hashable:
    return frozenset((key, fingerprint(value)) for key, value in group.items() if key not in MEMBERSHIP)


def _joined(groups: Sequence[ParamGroup]) -> dict[str, Any]:
    """One group with the parameters of all these, whose settings are equal."""
    names = merged_order(group["params"] for group in groups)
    joined = {**groups[0], "params": names}
    if any("param_names" in group for group in groups):
        labels: dict[str, str] = {}
        for group in groups:
            labels.update(zip(group["params"], group.get("param_names", ()), strict=False))
        joined["param_names"] = [labels.get(name, name) for name in names]
    return joined


def _check_one_group_each(place: str, groups: Sequence[ParamGroup]) -> None:
    seen = set()
    for name in (name for group in groups for name in group["params"]):
        if name in seen:
            raise InvalidValue(
                f"{place} has different settings for {name} on different ranks. Give it the same on all, or if those "
                "are different parameters, give each its name in the whole model."
            )
        seen.add(name)

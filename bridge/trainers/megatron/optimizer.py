"""Megatron's optimizer: its slots in the DCP, and its groups and its step in the common state.

A wrapper nests the optimizer's dict inside its own, and a chain has several wrappers. All are read as one optimizer.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError, Problems
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.text import listed
from bridge.core.tree import DROP, KeyPath, branch, flatten, walk
from bridge.optimizers import membership
from bridge.optimizers.algorithms import FUSED_ADAM

_KEY = re.compile(r"(chained_\d+\.)?optimizer\.(?P<rest>.+)")
_SLOT = re.compile(r"state\.(?P<slot>\w+)\.(?P<name>.+)")
_NOWHERE = ("", "")  # the place of a key that is no slot of a parameter
_MASTERS = ("fp32_param", "param")  # the second is the distributed optimizer's
_RESHARDABLE = "fully_reshardable"
_SHARDING = "param_state_sharding_type"
_COMMON_STEP = "common_step"
# The keys by which Megatron tells its groups apart. What they cause shows in `lr` and `weight_decay`.
_LABELS = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr", "default_config")
_INSTEAD = (
    "Have Megatron save it again with --dist-ckpt-optim-fully-reshardable. For the weights in their training "
    "precision, read the iteration's folder without whole, and exclude the optimizer."
)


def is_its_key(key: str) -> bool:
    """Whether this entry of the DCP is the optimizer's."""
    return bool(_KEY.fullmatch(key))


class Optimizer:
    """The optimizer of one checkpoint.

    Args:
        entries: Its entries in the DCP.
        common: Its part of the common state.
        weights: The model's tensors.
        where: The folder, for messages.

    Raises:
        BridgeError: If its slots do not lie as the weights do.
    """

    def __init__(self, entries: Mapping[str, Any], common: Any, weights: Mapping[str, Any], where: object) -> None:
        self._entries = entries
        self._common = common
        self._weights = weights
        self._where = where
        self._homes = list(_homes_in(common))
        self._check_is_in_model_space()
        self._places = {key: _place_of(key) for key in entries}
        self._check_shapes()

    def masters(self) -> dict[str, Any]:
        """The master weights, by name."""
        return {name: self._entries[key] for key, (name, slot) in self._places.items() if slot in _MASTERS}

    def state_dict(self) -> dict[str, Any]:
        """As torch has it. The groups list their parameters only if it cannot matter which has which."""
        state: dict[str, dict[str, Any]] = {}
        for key, (name, slot) in self._places.items():
            slots = state.setdefault(name, {})
            if slot not in _MASTERS:
                slots[slot] = self._entries[key]
        groups = [dict(group) for home in self._homes for group in branch(self._common, home)["param_groups"]]
        step = self._step(groups)
        if step is not None and not any(map(FUSED_ADAM.is_marked, groups)):
            for slots in state.values():
                slots["step"] = _scalar(step)
        if _are_alike(groups):
            fullest = max(groups, key=len)  # one that has no parameters may lack a step
            groups = [{**group, "params": list(state) if group is fullest else []} for group in groups]
        return {"state": state, "param_groups": groups}

    def wrapper(self) -> Any:
        """All else in its part of the common state."""
        return walk(lambda path, leaf: DROP if self._is_torch_part(path) else leaf, self._common)

    def as_saved(self, model: Mapping[str, Any], optim: Mapping[str, Any], wrapper: Any) -> tuple[dict[str, Any], Any]:
        """The DCP's entries and the part of the common state, for another state of this one's structure."""
        state = optim.get("state", {})
        slots = {(name, slot): value for name in state for slot, value in state[name].items() if slot != "step"}
        entries = {}
        missing = []
        for key, (name, slot) in self._places.items():
            entries[key] = model.get(name) if slot in _MASTERS else slots.pop((name, slot), None)
            if entries[key] is None:
                missing.append(key)
        if missing:
            raise BridgeError(
                f"Megatron cannot resume without {listed(missing)}. Do not leave that out, or Keep like's."
            )
        if slots:
            stray = [f"the {slot} of {name}" for name, slot in slots]
            raise BridgeError(f"like has no place for {listed(stray)}. Give one that has taken a step with those.")
        return entries, self._common_for(optim, wrapper)

    def _common_for(self, optim: Mapping[str, Any], wrapper: Any) -> Any:
        new = flatten(wrapper)
        common = walk(lambda path, leaf: new.get(path, leaf), self._common)
        groups = [{key: group[key] for key in group if key != "params"} for group in optim.get("param_groups", ())]
        sizes = [len(branch(common, home)["param_groups"]) for home in self._homes]
        if len(groups) != sum(sizes):
            raise BridgeError(f"Megatron cannot resume without its {sum(sizes)} param_groups. Keep like's.")
        steps = {number(slots["step"]) for slots in optim.get("state", {}).values() if "step" in slots}
        if len(steps) > 1:
            raise BridgeError(f"Megatron has one step for all parameters, and these are at {sorted(steps)}.")
        for home, size in zip(self._homes, sizes, strict=True):
            inner = branch(common, home)
            inner["param_groups"] = groups[:size]
            groups = groups[size:]
            if _COMMON_STEP in inner.get("state", ()):
                if not steps:
                    raise BridgeError("Megatron cannot resume without the optimizer's step. Do not leave that out.")
                inner["state"][_COMMON_STEP] = _in_form_of(inner["state"][_COMMON_STEP], *steps)
        return common

    def _is_torch_part(self, path: KeyPath) -> bool:
        return any(path[: len(home) + 1] in ((*home, "state"), (*home, "param_groups")) for home in self._homes)

    def _step(self, groups: list[dict[str, Any]]) -> float | None:
        steps = [branch(self._common, home).get("state", {}).get(_COMMON_STEP) for home in self._homes]
        steps += [group.get("step") for group in groups]
        distinct = {number(step) for step in steps} - {None}
        if len(distinct) > 1:
            raise BridgeError(f"The optimizers of {self._where} are at different steps: {sorted(distinct)}.")
        return next(iter(distinct), None)

    def _check_is_in_model_space(self) -> None:
        kinds = {leaf for path, leaf in flatten(self._common).items() if path[-1:] == (_SHARDING,)} - {_RESHARDABLE}
        others = [key for key in self._entries if _place_of(key) == _NOWHERE]
        if kinds or others:
            raise BridgeError(
                f"{self._where} has the distributed optimizer's state as {listed(sorted(kinds) or others, 2)}: in flat "
                f"pieces, and nothing there says which weight each belongs to. {_INSTEAD}"
            )
        if not self._homes:
            raise BridgeError(f"{self._where} has an optimizer with no param_groups. Read it without whole.")

    def _check_shapes(self) -> None:
        problems = Problems()
        for key, (name, slot) in self._places.items():
            tensor, weight = self._entries[key], self._weights.get(name)
            if weight is None:
                problems.add(key, f"the model has no {name}.")
            elif not isinstance(tensor, LazyTensor) or not isinstance(weight, LazyTensor):
                continue
            elif tensor.shape != weight.shape:
                problems.add(key, f"it is {tensor!r}, and its weight {weight!r}, so it is flattened. {_INSTEAD}")
            elif slot in _MASTERS and tensor.dtype != np.float32:
                problems.add(key, f"it is {tensor!r}, and only float32 masters are read. Read it without whole.")
        problems.raise_any("The optimizer was not read.")


def _place_of(key: str) -> tuple[str, str]:
    """The parameter and the slot that a key of the DCP stands for."""
    outer = _KEY.fullmatch(key)
    inner = _SLOT.fullmatch(outer["rest"]) if outer else None
    return (inner["name"], inner["slot"]) if inner else _NOWHERE


def _homes_in(node: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The path of each torch optimizer's dict."""
    if not isinstance(node, Mapping):
        return
    if "param_groups" in node:
        yield path
        return
    for key, child in node.items():
        yield from _homes_in(child, (*path, key))


def _are_alike(groups: list[dict[str, Any]]) -> bool:
    shared = membership.common_settings(groups)
    return bool(groups) and all(key in shared or key in _LABELS for group in groups for key in group)


def _scalar(step: float) -> LazyTensor:
    return NumpyTensor(np.asarray(step, np.float32))


def _in_form_of(like: Any, step: float) -> Any:
    if isinstance(like, LazyTensor):
        return NumpyTensor(np.full(like.shape, step, like.dtype))
    return type(like)(step)

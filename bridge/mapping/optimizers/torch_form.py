"""Reads torch's optimizer state in any of its forms: keyed by name, flattened, or keyed by index."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Path, branch, children, dotted, walk
from bridge.mapping.draft import number
from bridge.mapping.optimizers.algorithms import SCALARS, Algorithm, identify
from bridge.mapping.sections import Side

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass(eq=False)
class Group:
    values: dict[str, Any]
    paths: dict[str, list[Path]]  # the flattened form repeats a group for each parameter


@dataclass
class Parameter:
    """`home` is the path of its dict of slots. If it is `flat`, the last key is only the start of each slot's key."""

    home: Path
    flat: bool = False
    group: Group | None = None
    slots: dict[str, Path] = field(default_factory=dict)

    def path(self, slot: str) -> Path:
        return (*self.home[:-1], f"{self.home[-1]}.{slot}") if self.flat else (*self.home, slot)


@dataclass
class TorchState:
    leaves: Mapping[Path, Any]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)

    def settings(self, name: str) -> dict[str, Any] | None:
        group = self.parameters[name].group
        return group.values if group else None

    def algorithm(self, name: str) -> Algorithm:
        return identify(self.settings(name), self.parameters[name].slots)

    def scalar(self, name: str, slot: str = "step") -> Any:
        """A parameter's number. TransformerEngine keeps the step in the group."""
        slots = self.parameters[name].slots
        return number(self.leaves[slots[slot]]) if slot in slots else (self.settings(name) or {}).get(slot)

    def is_tensor(self, slot: str, path: Path) -> bool:
        return isinstance(self.leaves[path], LazyTensor) and slot not in SCALARS

    @property
    def fresh(self) -> bool:
        return not any(parameter.slots for parameter in self.parameters.values())


def _numbers(value: Any) -> Any:
    return walk(lambda _, leaf: leaf if (found := number(leaf)) is None else found, value)


def read(side: Side, given_names: Sequence[str] = (), is_parameter: Callable[[str], bool] | None = None) -> TorchState:
    """Every optimizer of a side, as one. On the JAX side, where groups have torch's names, `is_parameter` tells."""
    state = TorchState(side.leaves)
    names = iter(given_names)
    for root in side.torch_optimizers:
        node = branch(side.tree, root)
        flat = not {"state", "param_groups"} & node.keys()
        keys: dict[str, str] = {}  # what each parameter's key in "state" stands for
        members = _flat_groups(node, root) if flat else _groups(node, root)
        for group, listed in members:
            state.groups.append(group)
            labels = group.values.get("param_names")
            for position, key in enumerate(listed if is_parameter is None else ()):
                name = key if isinstance(key, str) else next(names, None) or _label(labels, position, side.model, root)
                keys[str(key)] = name
                if name in state.parameters:
                    raise BridgeError(f"{name} is in two of the optimizer's groups, so its state is ambiguous.")
                home = (*root, f"state.{key}") if flat else (*root, "state", key)
                state.parameters[name] = Parameter(home, flat, group)

        for path, leaf in side.leaves.items():
            inner = path[len(root) :]
            if path[: len(root)] != root or leaf is None:
                continue
            if flat and str(inner[0]).startswith("state."):
                key, _, slot = dotted(inner)[6:].rpartition(".")
                home = (*root, f"state.{key}")
            elif inner[0] == "state" and len(inner) > 2:
                depth = 2 if is_parameter is None else len(inner) - 1
                key, slot, home = (
                    side.separator.join(map(str, inner[1:depth])),
                    dotted(inner[depth:]),
                    path[: len(root) + depth],
                )
            else:
                continue
            if key in keys or (is_parameter(key) if is_parameter else not members):
                parameter = state.parameters.setdefault(keys.get(key, key), Parameter(home, flat))
                parameter.home, parameter.slots[slot] = home, path
    if given_names and (next(names, "") or not set(given_names) <= state.parameters.keys()):
        raise BridgeError(
            f"Sections has {len(given_names)} param_names, and the optimizer {len(state.parameters)} parameters."
        )
    return state


def _groups(node: Mapping, root: Path) -> list[tuple[Group, Sequence[Any]]]:
    found = []
    for position, group in children(node.get("param_groups", [])) or ():
        paths = {key: [(*root, "param_groups", position, key)] for key in group}
        values = {key: _numbers(value) for key, value in group.items() if key != "params"}
        found.append((Group(values, paths), _numbers(group.get("params") or [])))
    return found


def _flat_groups(node: Mapping, root: Path) -> list[tuple[Group, Sequence[Any]]]:
    """Parameters with equal settings count as one group."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in node.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(name, {})[setting] = _numbers(value)
    groups: dict[str, tuple[Group, list[str]]] = {}
    for name, values in settings.items():
        group, names = groups.setdefault(repr(sorted(values.items())), (Group(values, {}), []))
        names.append(name)
        for setting in values:
            group.paths.setdefault(setting, []).append((*root, f"param_groups.{name}.{setting}"))
    return list(groups.values())


def _label(labels: Sequence[str] | None, position: int, model: Collection[str], root: Path) -> str:
    if not labels:
        raise BridgeError(
            f"{dotted(root) or 'The optimizer'} is keyed by index, and naming its parameters would be a guess. Give "
            "Sections(param_names=[...]) with every name in the order of its groups, or build the optimizer from "
            "named_parameters()."
        )
    clean = _WRAPPERS.sub("", labels[position])
    return next((name for name in (labels[position], clean, clean.removeprefix("module.")) if name in model), clean)

"""Reads torch's optimizer state in any of its forms: keyed by name, flattened, or keyed by index."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import counted
from bridge.core.tree import KeyPath, branch, children, dotted, walk
from bridge.optimizers.algorithms import SCALARS, Algorithm, identify
from bridge.planning.builder import number
from bridge.planning.sections import StateSections

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
MEMBERSHIP = ("params", "param_names")  # the keys of a group that list its parameters


@dataclass(eq=False)
class Group:
    """One of the `param_groups` of the optimizer at `root`."""

    root: KeyPath
    values: dict[str, Any]
    paths: dict[str, list[KeyPath]]  # the flattened form repeats a group for each parameter
    keys: list[Any]  # its parameters as it lists them: by index or by name
    position: int | None = None  # None in the flattened form
    names: list[str] = field(default_factory=list)  # torch's

    def places(self, key: str) -> list[KeyPath]:
        """Where a setting is, or would be."""
        if self.position is None:
            return [(*self.root, f"param_groups.{name}.{key}") for name in self.keys]
        return [(*self.root, "param_groups", self.position, key)]


@dataclass
class Parameter:
    """`home` is the path of its dict of slots. If it is `flat`, the last key is only the start of each slot's key."""

    home: KeyPath
    flat: bool = False
    group: Group | None = None
    slots: dict[str, KeyPath] = field(default_factory=dict)

    def path(self, slot: str) -> KeyPath:
        return (*self.home[:-1], f"{self.home[-1]}.{slot}") if self.flat else (*self.home, slot)


@dataclass
class TorchState:
    """One or more optimizers, by their parameters' names."""

    leaves: Mapping[KeyPath, Any]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    unnamed: BridgeError | None = None  # what asks for names, if numbers had to stand in for them
    named_by_sections: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def indexed(self) -> bool:
        return any(not isinstance(key, str) for group in self.groups for key in group.keys)

    @property
    def grouped(self) -> bool:
        """Whether the groups list the parameters. Where those go by JAX's paths, they do not."""
        return any(parameter.group for parameter in self.parameters.values())

    def settings(self, name: str) -> dict[str, Any] | None:
        group = self.parameters[name].group
        return group.values if group else None

    def algorithm(self, name: str) -> Algorithm:
        return identify(self.settings(name), self.parameters[name].slots)

    def scalar(self, name: str, slot: str = "step") -> Any:
        """A parameter's number. TransformerEngine keeps the step in the group."""
        slots = self.parameters[name].slots
        return number(self.leaves[slots[slot]]) if slot in slots else (self.settings(name) or {}).get(slot)

    def is_tensor(self, slot: str, path: KeyPath) -> bool:
        return isinstance(self.leaves[path], LazyTensor) and slot not in SCALARS

    def tensor_settings(self) -> list[KeyPath]:
        """Where the groups hold a number as a tensor, as they may `lr` and `betas`."""
        roots = {path for group in self.groups for paths in group.paths.values() for path in paths}
        return [
            path
            for path, leaf in self.leaves.items()
            if isinstance(leaf, LazyTensor) and leaf.box.size == 1 and (path in roots or path[:-1] in roots)
        ]

    @property
    def fresh(self) -> bool:
        return not any(parameter.slots for parameter in self.parameters.values())


def shared(values: Mapping[str, Any], what: str) -> Any:
    """The one value that these parameters have, where Optax has room for only one."""
    distinct = {repr(value): (owner, value) for owner, value in values.items()}
    if len(distinct) > 1:
        (first, one), (second, other), *_ = distinct.values()
        raise BridgeError(
            f"{first} has the {what} {one}, and {second} has {other}, so they cannot share it. Give each its own "
            "branch of optax.partition, as to_optax does."
        )
    return next(iter(values.values()), None)


def _numbers(value: Any) -> Any:
    return walk(lambda _, leaf: leaf if (found := number(leaf)) is None else found, value)


def read(
    side: StateSections,
    given_names: Sequence[str] = (),
    is_parameter: Callable[[str], bool] | None = None,
    *,
    allow_unnamed: bool = False,
) -> TorchState:
    """Every optimizer of a side, as one. On the JAX side, where groups have torch's names, `is_parameter` tells."""
    state = TorchState(side.leaves)
    state.groups = [group for root in side.torch_optimizers for group in _groups(side, root)]
    _name_members(state, side.model, given_names)
    if state.unnamed and not allow_unnamed and is_parameter is None:
        raise state.unnamed
    for root in side.torch_optimizers:
        flat = _is_flat(branch(side.tree, root))
        groups = [group for group in state.groups if group.root == root]
        keys: dict[str, str] = {}  # what each parameter's key in "state" stands for
        for group in groups if is_parameter is None else ():
            for key, name in zip(group.keys, group.names, strict=True):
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
            if key in keys or (is_parameter(key) if is_parameter else not groups):
                parameter = state.parameters.setdefault(keys.get(key, key), Parameter(home, flat))
                parameter.home, parameter.slots[slot] = home, path
    return state


def has_torch_keys(side: StateSections) -> bool:
    """Whether the state is keyed as its groups list their parameters, and not by JAX's paths."""
    for root in side.torch_optimizers:
        node = branch(side.tree, root)
        listed = [key for group in _groups(side, root) for key in group.keys]
        if not listed or any(str(key) in side.model for key in listed if not isinstance(key, str)):
            return False
        keys = set(map(str, listed))
        for key, slots in children(node.get("state", {})) or ():
            if str(key) not in keys or any(isinstance(slot, Mapping) for _, slot in children(slots) or ()):
                return False
    return True


def _is_flat(node: Mapping) -> bool:
    return not {"state", "param_groups"} & node.keys()


def _groups(side: StateSections, root: KeyPath) -> list[Group]:
    node = branch(side.tree, root)
    if _is_flat(node):
        return _flat_groups(node, root)
    found = []
    for position, group in children(node.get("param_groups", [])) or ():
        if not isinstance(group, Mapping):  # a selection has left it out
            continue
        paths = {key: [(*root, "param_groups", position, key)] for key in group}
        values = {key: _numbers(value) for key, value in group.items() if key != "params"}
        keys = [_numbers(key) for _, key in children(group.get("params")) or ()]
        found.append(Group(root, values, paths, keys, position))
    return found


def _flat_groups(node: Mapping, root: KeyPath) -> list[Group]:
    """Parameters with equal settings count as one group."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in node.items():
        if str(key).startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(name, {})[setting] = _numbers(value)
    groups: dict[str, Group] = {}
    for name, values in settings.items():
        group = groups.setdefault(repr(sorted(values.items())), Group(root, values, {}, []))
        group.keys.append(name)
        for setting in values:
            group.paths.setdefault(setting, []).append((*root, f"param_groups.{name}.{setting}"))
    return list(groups.values())


def _name_members(state: TorchState, model: Collection[str], given: Sequence[str]) -> None:
    """Name each group's parameters: by their keys, by the group's `param_names`, or as Sections says."""
    labels = [
        _label(group, position, model)
        for group in state.groups
        for position, key in enumerate(group.keys)
        if not isinstance(key, str)
    ]
    own = set(labels)
    are_reordered = len(own) == len(labels) and None not in own and (own <= set(given) or own >= set(given))
    if are_reordered and labels and list(given) not in ([], labels):
        state.notes.append(
            "Sections(param_names=...) disagrees with the param_names in the optimizer's groups, which were used."
        )
    elif not are_reordered and given:
        state.named_by_sections = True
        if len(given) > len(labels) or None in labels[len(given) :]:
            state.unnamed = BridgeError(
                f"Sections has {len(given)} param_names, and the optimizer {counted(len(labels), 'parameter')}."
            )
        labels = [*given, *labels[len(given) :]]

    remaining = enumerate(labels)
    for group in state.groups:
        for key in group.keys:
            index, name = (0, key) if isinstance(key, str) else next(remaining)
            group.names.append(f"#{index}" if name is None else name)
            if name is None and not state.unnamed:
                state.unnamed = BridgeError(
                    f"{dotted(group.root) or 'The optimizer'} is keyed by index, and naming its parameters would be a "
                    "guess. Give Sections(param_names=[...]) with every name in the order of its groups, or build the "
                    "optimizer from named_parameters()."
                )


def _label(group: Group, position: int, model: Collection[str]) -> str | None:
    labels = [label for _, label in children(group.values.get("param_names")) or ()]
    if len(labels) != len(group.keys) or not isinstance(label := labels[position], str):
        return None
    clean = _WRAPPERS.sub("", label)
    return next((name for name in (label, clean, unwrapped(label)) if name in model), clean)


def unwrapped(name: str) -> str:
    """A parameter's name without what DDP, FSDP1, compilation and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name).removeprefix("module.")

"""Reads torch's optimizer state in any of its forms: keyed by name, flattened, or keyed by index."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.core.text import counted
from bridge.core.tree import KeyPath, branch, children, dotted, slashed, walk
from bridge.optimizers import membership
from bridge.optimizers.algorithm import Algorithm
from bridge.optimizers.algorithms import SCALARS, identify
from bridge.optimizers.sections import SectionedTree

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
MEMBERSHIP = ("params", "param_names")  # the keys of a group that list its parameters


@dataclass(eq=False)
class Group:
    """One of an optimizer's `param_groups`.

    Attributes:
        root: The path of its optimizer.
        values: Its settings, with plain numbers in place of tensors.
        paths: Where each key is. The flattened form repeats a group for each parameter, so there may be several.
        keys: Its parameters as it lists them: by index or by name.
        position: Its place in `param_groups`, or None in the flattened form.
        names: Torch's names for its parameters.
    """

    root: KeyPath
    values: dict[str, Any]
    paths: dict[str, list[KeyPath]]
    keys: list[int | str]
    position: int | None = None
    names: list[str] = field(default_factory=list)

    def places(self, key: str) -> list[KeyPath]:
        """Where a setting is, or would be."""
        if self.position is None:
            return [(*self.root, f"param_groups.{name}.{key}") for name in self.keys]
        return [(*self.root, "param_groups", self.position, key)]

    def all_paths(self) -> list[KeyPath]:
        """Where all its keys are."""
        return [path for paths in self.paths.values() for path in paths]


@dataclass
class Parameter:
    """One parameter's share of an optimizer's state.

    Attributes:
        home: The path of its dict of slots.
        flat: Whether the state is flattened, so that the last key of `home` is only the start of each slot's key.
        group: The group that lists it, if any does.
        slots: The path of each of its slots and scalars, by key.
    """

    home: KeyPath
    flat: bool = False
    group: Group | None = None
    slots: dict[str, KeyPath] = field(default_factory=dict)

    def path(self, slot: str) -> KeyPath:
        """Where a slot is, or would be."""
        if slot in self.slots:
            return self.slots[slot]
        if self.flat:
            return (*self.home[:-1], f"{self.home[-1]}.{slot}")
        return (*self.home, slot)


@dataclass
class TorchState:
    """The state of one or more torch optimizers, by their parameters' names.

    Attributes:
        leaves: Every leaf of the tree that holds them.
        parameters: Each parameter's share of the state.
        groups: The groups of all the optimizers.
        unnamed: The error that asks for names, if numbers had to stand in for them.
        named_by_sections: Whether the names came from `Sections(param_names=...)`.
        notes: Warnings of how the state was read.
    """

    leaves: Mapping[KeyPath, Any]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    unnamed: BridgeError | None = None
    named_by_sections: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def indexed(self) -> bool:
        """Whether any parameter is keyed by its index."""
        return any(not isinstance(key, str) for group in self.groups for key in group.keys)

    @property
    def grouped(self) -> bool:
        """Whether the groups list the parameters. Where those go by JAX's paths, they do not."""
        return any(parameter.group for parameter in self.parameters.values())

    @property
    def unlisted(self) -> bool:
        """Whether there are groups, and nothing says which parameters they have."""
        return _are_unlisted(self.groups)

    @property
    def fresh(self) -> bool:
        """Whether no parameter has any state, as before the first step."""
        return not any(parameter.slots for parameter in self.parameters.values())

    def settings(self, name: str) -> dict[str, Any]:
        """The settings of a parameter's group, or if that is not known, those that all groups share."""
        group = self.parameters[name].group
        if group:
            return group.values
        return membership.common_settings([group.values for group in self.groups]) if self.unlisted else {}

    def algorithm(self, name: str) -> Algorithm:
        """A parameter's entry in the table of optimizers. It is an error if there is none."""
        parameter = self.parameters[name]
        group = parameter.group or (self.groups[0] if self.unlisted else None)
        return identify(group.values if group else None, parameter.slots)

    def scalar(self, name: str, key: str = "step") -> Any:
        """A number in a parameter's state, or else in its group, where some optimizers keep the step."""
        slots = self.parameters[name].slots
        if key in slots:
            return number(self.leaves[slots[key]])
        return self.settings(name).get(key)

    def steps(self) -> list[float]:
        """The step of each parameter that has one."""
        steps = map(self.scalar, self.parameters)
        return [step for step in steps if step is not None]

    def is_tensor(self, slot: str, path: KeyPath) -> bool:
        """Whether an entry of a parameter's state is a true slot, and no scalar."""
        return isinstance(self.leaves[path], LazyTensor) and slot not in SCALARS

    def tensor_settings(self) -> list[KeyPath]:
        """Where the groups hold a number as a tensor, as they may `lr` and `betas`."""
        settings = {path for group in self.groups for path in group.all_paths()}
        paths = []
        for path, leaf in self.leaves.items():
            is_setting = path in settings or path[:-1] in settings
            if is_setting and isinstance(leaf, LazyTensor) and leaf.box.size == 1:
                paths.append(path)
        return paths

    def shapes(self, model: Mapping[str, KeyPath]) -> dict[str, Shape | None]:
        """Each parameter's shape: the model's, or else that of its largest slot."""
        shapes = {}
        for name, parameter in self.parameters.items():
            if name in model:
                paths = [model[name]]
            else:
                paths = [path for slot, path in parameter.slots.items() if slot not in SCALARS]
            shapes[name] = largest_shape([self.leaves[path] for path in paths])
        return shapes


def largest_shape(leaves: Sequence[Any]) -> Shape | None:
    """The shape of the largest tensor among `leaves`, if there is any."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, LazyTensor)]
    if not tensors:
        return None
    return max(tensors, key=lambda tensor: tensor.box.size).shape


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


def unwrapped(name: str) -> str:
    """A parameter's name without what DDP, FSDP1, compilation and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name).removeprefix("module.")


def read(
    side: SectionedTree,
    given_names: Sequence[str] = (),
    is_parameter: Callable[[str], bool] | None = None,
    *,
    allow_unnamed: bool = False,
) -> TorchState:
    """Read every torch optimizer of a tree, as one.

    Args:
        side: The tree.
        given_names: The names from `Sections(param_names=...)`, for a state that is keyed by index.
        is_parameter: Tells the parameters' names where the state is keyed by JAX's paths, and the groups are not.
        allow_unnamed: Whether numbers may stand in for names that are not known.
    """
    state = TorchState(side.leaves)
    for root in side.torch_optimizers:
        state.groups += _groups(side, root)
    _name_members(state, side.model, given_names)
    if state.unnamed and not allow_unnamed and is_parameter is None:
        raise state.unnamed
    for root in side.torch_optimizers:
        _read_optimizer(state, side, root, is_parameter)
    return state


def has_torch_keys(side: SectionedTree) -> bool:
    """Whether the state is keyed as its groups list their parameters, and not by JAX's paths."""
    for root in side.torch_optimizers:
        listed = [key for group in _groups(side, root) for key in group.keys]
        indices = [key for key in listed if not isinstance(key, str)]
        if not listed or any(str(index) in side.model for index in indices):
            return False
        keys = set(map(str, listed))
        state = branch(side.tree, root).get("state", {})
        for key, slots in children(state) or ():
            is_nested = any(isinstance(slot, Mapping) for _, slot in children(slots) or ())
            if str(key) not in keys or is_nested:
                return False
    return True


class _SlotPath(NamedTuple):
    """A path into "state", taken apart."""

    key: str  # of the parameter
    slot: str
    home: KeyPath


def _read_optimizer(
    state: TorchState, side: SectionedTree, root: KeyPath, is_parameter: Callable[[str], bool] | None
) -> None:
    """Add to `state` the parameters of the optimizer at `root`, and their slots."""
    flat = _is_flat(branch(side.tree, root))
    groups = [group for group in state.groups if group.root == root]
    names = _add_members(state, groups, flat) if is_parameter is None else {}
    has_members = bool(groups) and not state.unlisted
    for path, leaf in side.leaves.items():
        if path[: len(root)] != root or leaf is None:
            continue
        parts = _take_apart(side, root, path, flat, by_jax_path=is_parameter is not None)
        if parts is None:
            continue
        is_member = parts.key in names or not has_members
        is_known = is_parameter(parts.key) if is_parameter else is_member
        if is_known:
            name = names.get(parts.key, parts.key)
            parameter = state.parameters.setdefault(name, Parameter(parts.home, flat))
            parameter.home = parts.home
            parameter.slots[parts.slot] = path


def _add_members(state: TorchState, groups: Sequence[Group], flat: bool) -> dict[str, str]:
    """Add the parameters that the groups list. Returns the name that each key in "state" stands for."""
    names = {}
    for group in groups:
        for key, name in zip(group.keys, group.names, strict=True):
            if name in state.parameters:
                raise _held_twice(name, state.parameters[name].group or group, group)
            home = (*group.root, f"state.{key}") if flat else (*group.root, "state", key)
            state.parameters[name] = Parameter(home, flat, group)
            names[str(key)] = name
    return names


def _held_twice(name: str, first: Group, second: Group) -> BridgeError:
    if first.root == second.root:
        return BridgeError(f"{name} is in two of the optimizer's groups, so its state is ambiguous.")
    return BridgeError(
        f"{name} is in two optimizers, {slashed(first.root)} and {slashed(second.root)}, so its state is ambiguous. "
        f'Say which is the model\'s, and where it is in JAX, as in Sections(optimizer=("{slashed(first.root)}", '
        '"opt_state")).'
    )


def _take_apart(side: SectionedTree, root: KeyPath, path: KeyPath, flat: bool, by_jax_path: bool) -> _SlotPath | None:
    inner = path[len(root) :]
    if flat and str(inner[0]).startswith("state."):
        key, _, slot = dotted(inner).removeprefix("state.").rpartition(".")
        return _SlotPath(key, slot, (*root, f"state.{key}"))
    if inner[0] != "state" or len(inner) <= 2:
        return None
    depth = len(inner) - 1 if by_jax_path else 2
    key = side.separator.join(map(str, inner[1:depth]))
    return _SlotPath(key, dotted(inner[depth:]), path[: len(root) + depth])


def _is_flat(optimizer: Mapping[Any, Any]) -> bool:
    return "state" not in optimizer and "param_groups" not in optimizer


def _with_plain_numbers(value: Any) -> Any:
    def plain(_: KeyPath, leaf: Any) -> Any:
        held = number(leaf)
        return leaf if held is None else held

    return walk(plain, value)


def _groups(side: SectionedTree, root: KeyPath) -> list[Group]:
    optimizer = branch(side.tree, root)
    if _is_flat(optimizer):
        return _flat_groups(optimizer, root)
    groups = []
    for position, group in children(optimizer.get("param_groups", [])) or ():
        if not isinstance(group, Mapping):  # a selection has left it out
            continue
        paths = {key: [(*root, "param_groups", position, key)] for key in group}
        values = {key: _with_plain_numbers(value) for key, value in group.items() if key != "params"}
        keys = [_with_plain_numbers(key) for _, key in children(group.get("params")) or ()]
        groups.append(Group(root, values, paths, keys, position))
    if side.param_groups and _are_unlisted(groups):
        names = [str(key) for key, slots in children(optimizer.get("state")) or () if isinstance(slots, Mapping)]
        for group, members in zip(groups, membership.assigned(names, side.param_groups, len(groups)), strict=True):
            group.keys += members
    return groups


def _are_unlisted(groups: Sequence[Group]) -> bool:
    return bool(groups) and not any(group.keys or "params" in group.paths for group in groups)


def _flat_groups(optimizer: Mapping[Any, Any], root: KeyPath) -> list[Group]:
    """The groups of the flattened form, in which parameters with equal settings count as one group."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in optimizer.items():
        if str(key).startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(name, {})[setting] = _with_plain_numbers(value)
    groups: dict[str, Group] = {}
    for name, values in settings.items():
        fingerprint = repr(sorted(values.items()))
        group = groups.setdefault(fingerprint, Group(root, values, paths={}, keys=[]))
        group.keys.append(name)
        for setting in values:
            path = (*root, f"param_groups.{name}.{setting}")
            group.paths.setdefault(setting, []).append(path)
    return list(groups.values())


def _name_members(state: TorchState, model: Collection[str], given: Sequence[str]) -> None:
    """Name each group's parameters: by their keys, by the group's `param_names`, or as Sections says."""
    recorded = []
    for group in state.groups:
        recorded += _recorded_names(group, model)
    remaining = enumerate(_with_given_names(state, recorded, given))
    for group in state.groups:
        for key in group.keys:
            if isinstance(key, str):
                group.names.append(key)
                continue
            index, name = next(remaining)
            group.names.append(f"#{index}" if name is None else name)
            if name is None and not state.unnamed:
                state.unnamed = BridgeError(
                    f"{dotted(group.root) or 'The optimizer'} is keyed by index, and naming its parameters would be a "
                    "guess. Give Sections(param_names=[...]) with every name in the order of its groups, or build the "
                    "optimizer from named_parameters()."
                )


def _recorded_names(group: Group, model: Collection[str]) -> list[str | None]:
    """What the group's `param_names` says of each parameter that is keyed by index, spelled as the model has it."""
    labels = [label for _, label in children(group.values.get("param_names")) or ()]
    if len(labels) != len(group.keys):
        labels = [None] * len(group.keys)
    names = []
    for key, label in zip(group.keys, labels, strict=True):
        if not isinstance(key, str):
            names.append(_as_in_model(label, model) if isinstance(label, str) else None)
    return names


def _as_in_model(label: str, model: Collection[str]) -> str:
    clean = _WRAPPERS.sub("", label)
    for name in (label, clean, unwrapped(label)):
        if name in model:
            return name
    return clean


def _with_given_names(state: TorchState, recorded: list[str | None], given: Sequence[str]) -> list[str | None]:
    """The names to use. Those that Sections gives win, unless they only reorder what the groups have recorded."""
    if not given:
        return recorded
    distinct = set(recorded)
    is_complete = len(distinct) == len(recorded) and None not in distinct
    if is_complete and (distinct <= set(given) or distinct >= set(given)):
        if recorded and list(given) != recorded:
            state.notes.append(
                "Sections(param_names=...) disagrees with the param_names in the optimizer's groups, which were used."
            )
        return recorded
    state.named_by_sections = True
    rest = recorded[len(given) :]
    if len(given) > len(recorded) or None in rest:
        state.unnamed = BridgeError(
            f"Sections has {len(given)} param_names, and the optimizer {counted(len(recorded), 'parameter')}."
        )
    return [*given, *rest]

"""Loads a state that only the modules' own load hooks can make fit, such as one with the keys of an older release.

The hooks first run on stand-ins for their modules, so that the outcome is checked before anything changes. Then
`load_state_dict` runs them on the model, with the same keys. A *branch* is a module that has load hooks and no such
module above it, with all that is below it. It goes by that module's clean name.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parameter import is_lazy

from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.core.text import listed
from bridge.pytorch import fsdp1, internals, names
from bridge.pytorch.internals import ParameterInfo, Versions
from bridge.pytorch.load_checks import check_tensor, is_tensor
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED
from bridge.pytorch.tensors import HOST


class Rehearsal(NamedTuple):
    """What the hooks make of a state, by clean names."""

    values: dict[str, Any]  # what each of the model's tensors gets
    shapes: dict[str, Shape]  # that those tensors have by then
    missing: list[str]
    unexpected: list[str]
    failures: dict[str, str]  # the error of each branch whose hooks raised


class LoadHooks:
    """The branches of a model whose load hooks must run, because a state is not as they would save it now.

    Args:
        model: The model, with any wrappers.
        given: The state's "model".
        live: The model's entries, by clean name.
        versions: What the model's own state dict notes of each module.
        others: The names that only other stages have. The hooks do not see those.
        strict: Whether a missing or an unexpected key is a fault.
    """

    def __init__(
        self,
        model: nn.Module,
        given: Mapping[Any, Any],
        live: Mapping[str, Any],
        versions: Versions,
        others: Container[str],
        strict: bool,
    ) -> None:
        self._model = model
        self._live = live
        self._others = others
        self._strict = strict
        self._live_versions = versions
        self._saved_versions = internals.versions_of(given)
        self._modules = names.modules(model)
        self._hooked = {name for name, module in self._modules.items() if _has_hooks(module, strict)}
        self._clean_names = {}  # of the modules, by the names that show the wrappers
        for wrapped_name, module in model.named_modules(remove_duplicate=False):
            if not names.wrapped_child(module):
                self._clean_names[wrapped_name] = names.clean(model, wrapped_name)

        # An entry is foreign if the model would not save it so.
        entries = {key: value for key, value in given.items() if isinstance(key, str) and key not in others}
        foreign = [key for key, value in entries.items() if key not in live or not _fits(value, live[key])]
        foreign += map(_version_key, self._outdated())
        missing = [key for key in live if key not in entries]
        self._branches = self._branches_of([*foreign, *missing])
        self._foreign_branches = self._branches_of(foreign)
        self._foreign_parents = set(map(_parent, foreign))

        self._of_unknown_version: set[str] = set()
        for key in (*foreign, *missing):
            # A state that is merely partial, as strict=False allows, is no sign of an older version.
            if strict or self._branch(key) in self._foreign_branches:
                self._of_unknown_version.update(names.ancestors(key))

    @property
    def are_needed(self) -> bool:
        """Whether there is any such branch. If not, the state can be loaded under the model's own keys."""
        return bool(self._branches)

    def covers(self, key: object) -> bool:
        """Whether it is for the hooks to say if this entry is missing, unknown or of the wrong shape."""
        if not self._branches or not isinstance(key, str) or key in self._others:
            return False
        return self._branch(key) in self._branches

    def needs_whole(self, key: str) -> bool:
        """Whether a hook may compute with this entry, so that it cannot be cut into shards beforehand."""
        return self.covers(key) and _parent(key) in self._foreign_parents

    def rehearse(self, weights: Mapping[str, Any]) -> Rehearsal:
        """Run the hooks on copies of the entries that they cover. The model is not changed."""
        result = Rehearsal({}, {}, [], [], {})
        if not self._branches:
            return result
        versions = {}
        for wrapped_name, noted in self._versions().items():
            if wrapped_name in self._clean_names:
                versions[self._clean_names[wrapped_name]] = noted
        by_branch: dict[str | None, dict[str, Any]] = {}
        for key, value in weights.items():
            if self.covers(key):
                by_branch.setdefault(self._branch(key), {})[key] = value

        flattened = internals.fsdp1_parameters(self._model)
        for branch in sorted(self._branches):
            stand_ins = _StandIns(self._modules[branch], flattened)
            try:
                missing, unexpected = stand_ins.load(branch, by_branch.get(branch, {}), versions, self._strict)
            except Exception as error:
                if self._strict or branch in self._foreign_branches:
                    one_line = " ".join(str(error).split())
                    result.failures[branch] = f"{type(error).__name__}: {one_line[:500]}"
                else:  # the hooks cannot do with a part, so they get the model's own values for the rest
                    self._branches.remove(branch)
                continue
            result.values.update(stand_ins.values)
            result.shapes.update(stand_ins.shapes)
            result.missing.extend(missing)
            result.unexpected.extend(key for key in unexpected if key not in self._others)
        return result

    def load(
        self, weights: Mapping[str, Any], targets: Mapping[str, TensorTarget], expected: Iterable[str], assign: bool
    ) -> None:
        """Load the model by clean names. `expected` names the tensors that got a value in the rehearsal."""
        sharder = _Sharder(self._model, targets)
        entries = {key: value for key, value in self._live.items() if not self.covers(key)}
        entries.update(weights)
        with ExitStack() as handles:
            for module in self._model.modules():
                if isinstance(module, FullyShardedDataParallel):
                    _Fsdp1Detour().install(module, handles)
                elif names.is_shown_wrapper(module):
                    handles.enter_context(module.register_load_state_dict_pre_hook(_add_wrapper_name))
                else:
                    handles.enter_context(module.register_load_state_dict_pre_hook(sharder.shard_entries))
            state_dict = internals.with_versions(entries, self._versions())
            dropped = fsdp1.drop_rowless(state_dict)
            self._model.load_state_dict(state_dict, strict=False, assign=assign)

        loaded = sharder.seen.union(dropped)
        lost = sorted(key for key in expected if self.covers(key) and key not in loaded)
        if lost:
            raise BridgeError(
                f"The model is only partly loaded: its load hooks gave {listed(lost)} a value when they were tried, "
                "and then none. Give the state the model's own keys, and load it again."
            )

    def _outdated(self) -> Iterator[str]:
        """The modules with hooks that the state has another version of."""
        for wrapped_name, name in self._clean_names.items():
            if name not in self._hooked or name not in self._saved_versions:
                continue
            saved = self._saved_versions[name]
            current = self._live_versions.get(wrapped_name, {})
            if any(saved.get(key) != value for key, value in current.items()):
                yield name

    def _branch(self, key: str) -> str | None:
        """The outermost module with hooks that would see this entry."""
        return next((name for name in names.ancestors(key) if name in self._hooked), None)

    def _branches_of(self, keys: Iterable[str]) -> set[str]:
        return {branch for branch in map(self._branch, keys) if branch is not None}

    def _versions(self) -> Versions:
        """The version that each module is told the state has, by the name that shows the wrappers."""
        versions = dict(self._live_versions)
        for wrapped_name, name in self._clean_names.items():
            if not self.covers(_version_key(name)):
                continue
            if name in self._saved_versions:
                versions[wrapped_name] = self._saved_versions[name]
            elif name in self._of_unknown_version:
                versions[wrapped_name] = {}
        return versions


def _has_hooks(module: nn.Module, strict: bool) -> bool:
    """Post-hooks can only excuse missing and unexpected keys, so they matter only to a strict load."""
    if internals.has_load_pre_hooks(module):
        return True
    return strict and bool(internals.load_post_hooks(module))


def _parent(key: str) -> str:
    return key.rpartition(".")[0]


def _version_key(module_name: str) -> str:
    """A key for a module's version, so that it can be treated as one of the module's entries."""
    return names.joined(module_name, "version")


def _fits(value: object, own: object) -> bool:
    if not isinstance(own, torch.Tensor):  # extra state
        return True
    if not is_tensor(value) or is_lazy(own):
        return False
    return check_tensor(value, own.size(), own.dtype).mismatch is None


class _StandIns:
    """Copies of a module and all below it, without wrappers, that note what they are given and load nothing."""

    def __init__(self, module: nn.Module, flattened: Mapping[nn.Module, Mapping[str, ParameterInfo]]) -> None:
        self.values: dict[str, Any] = {}
        self.shapes: dict[str, Shape] = {}
        self._flattened = flattened
        self._post_hooks: list[tuple[Callable[..., None], nn.Module]] = []
        self._root = self._copy(module)

    def load(
        self, name: str, entries: Mapping[str, Any], versions: Versions, strict: bool
    ) -> tuple[list[str], list[str]]:
        """Run the hooks, for a module that has this name in its model. Returns the missing and the unexpected keys."""
        root = self._root
        steps = name.split(".") if name else []
        for step in reversed(steps):
            parent = nn.Module()
            parent.add_module(step, root)
            root = parent
        copies = {key: _private_copy(value) for key, value in entries.items()}  # a hook may work in place
        keys = nn.Module.load_state_dict(root, internals.with_versions(copies, versions), strict=False)
        for hook, stand_in in self._post_hooks:
            if strict and (keys.missing_keys or keys.unexpected_keys):  # such a hook may excuse them
                hook(stand_in, keys)
        return keys.missing_keys, keys.unexpected_keys

    def _copy(self, module: nn.Module) -> nn.Module:
        while inner := names.wrapped_child(module):
            module = internals.child(module, inner)
        tensors = {name: _blank(tensor) for name, tensor in internals.saved_tensors(module).items()}
        for name, info in self._flattened.get(module, {}).items():
            tensors[name] = torch.empty(info.shape, device="cpu")
        children = {name: self._copy(child) for name, child in internals.children(module).items()}
        stand_in = internals.stand_in(module, tensors, children)
        stand_in.register_load_state_dict_pre_hook(self._note)
        self._post_hooks += [(hook, stand_in) for hook in internals.load_post_hooks(module)]
        return stand_in

    def _note(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
        for name, own in internals.saved_tensors(module).items():
            key = prefix + name
            if key in state_dict:
                self.values[key] = state_dict[key]
                self.shapes[key] = tuple(own.shape)
                state_dict[key] = own  # copying a tensor to itself touches no memory


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    """A whole tensor of the same kind on the host, whose memory is never touched."""
    if is_lazy(tensor):
        return type(tensor)(device="cpu", dtype=tensor.dtype)
    blank = torch.empty(tuple(tensor.size()), dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(blank, requires_grad=False)
    return blank


def _private_copy(value: object) -> object:
    if isinstance(value, torch.Tensor) and not isinstance(value, internals.ShardedTensor):
        return value.clone()
    return value


class _Sharder:
    """Each module's last load pre-hook. It shards the whole tensors that the module's own hooks have made."""

    def __init__(self, model: nn.Module, targets: Mapping[str, TensorTarget]) -> None:
        self._model = model
        self._targets = targets
        self.seen: set[str] = set()  # the clean names of the entries that have reached their modules

    def shard_entries(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
        """Shard the module's own entries as its tensors are."""
        module_name = prefix[:-1]
        own_keys = [key for key in state_dict if _parent(key) == module_name]
        for key in own_keys:
            name = names.clean(self._model, key)
            self.seen.add(name)
            own = internals.saved_tensors(module).get(key.removeprefix(prefix))
            if own is None or name not in self._targets or isinstance(state_dict[key], SHARDED):
                continue
            if isinstance(own, SHARDED) or (own.is_meta and self._targets[name].device != HOST):
                state_dict[key] = self._targets[name].distribute(state_dict[key])


def _key_inside(wrapper: nn.Module, prefix: str, key: str) -> str:
    """The key under which the module in `wrapper` looks for an entry."""
    return f"{prefix}{names.wrapped_child(wrapper)}.{key.removeprefix(prefix)}"


def _add_wrapper_name(wrapper: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    keys = [key for key in state_dict if key.startswith(prefix)]
    moved = {_key_inside(wrapper, prefix, key): state_dict.pop(key) for key in keys}
    state_dict.update(moved)


class _Fsdp1Detour:
    """FSDP1's own load hook takes only shards. This leads whole tensors round it, to the unsharded parameters."""

    def __init__(self) -> None:
        self._aside: dict[str, Any] = {}

    def install(self, unit: FullyShardedDataParallel, handles: ExitStack) -> None:
        """Put one hook before the unit's own and one after, until `handles` is closed."""
        handles.enter_context(internals.register_first_load_pre_hook(unit, self._take_out))
        handles.enter_context(unit.register_load_state_dict_pre_hook(self._put_back))

    def _take_out(self, unit: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
        for key in list(state_dict):
            if key.startswith(prefix) and not isinstance(state_dict[key], SHARDED):
                self._aside[_key_inside(unit, prefix, key)] = state_dict.pop(key)

    def _put_back(self, unit: nn.Module, state_dict: dict[str, Any], *_: object) -> None:
        state_dict.update(self._aside)
        self._aside.clear()

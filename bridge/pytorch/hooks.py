"""Loads a state that only the modules' own load hooks can make fit, such as one with the keys of an older release.

The hooks first run on stand-ins for their modules, so that the outcome is checked before anything changes. Then
`load_state_dict` runs them on the model, with the same keys.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parameter import is_lazy

from bridge.core.errors import BridgeError
from bridge.core.text import listed
from bridge.pytorch import fsdp1, internals, names
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED, LiveShards


class Rehearsal(NamedTuple):
    """What the hooks make of a state, by clean names."""

    landed: dict[str, Any]  # the value that each of the model's tensors gets
    shapes: dict[str, tuple[int, ...]]  # that those tensors have by then
    missing: list[str]
    unexpected: list[str]
    failures: dict[str, str]  # by the path of the module


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _ancestors(name: str) -> Iterator[str]:
    """The paths of the modules above an entry, from the root down."""
    steps = name.split(".")
    return (".".join(steps[:depth]) for depth in range(len(steps)))


def _fits(value: Any, own: Any) -> bool:
    if not torch.is_tensor(own):  # extra state
        return True
    return isinstance(value, torch.Tensor | LiveShards) and not is_lazy(own) and tuple(value.shape) == tuple(own.size())


class LoadHooks:
    """The branches of a model that have load hooks, and a state that is not as they would save it now."""

    def __init__(
        self, model: nn.Module, given: Mapping[Any, Any], live: Mapping[str, Any], versions: Mapping, strict: bool
    ) -> None:
        self._model, self._live, self._strict = model, live, strict
        self._modules = names.modules(model)
        self._hooked = {
            path
            for path, module in self._modules.items()
            if internals.has_load_pre_hooks(module) or (strict and internals.load_post_hooks(module))
        }
        self._live_versions, self._saved_versions = versions, internals.versions_of(given)
        self._paths = {  # each module's clean path, by the path that shows the wrappers
            path: names.clean(model, path)
            for path, module in model.named_modules(remove_duplicate=False)
            if not names.wrapped_child(module)
        }
        entries = {name: value for name, value in given.items() if isinstance(name, str)}
        foreign = [name for name, value in entries.items() if name not in live or not _fits(value, live[name])]
        foreign += [f"{path}.version".lstrip(".") for path in self._outdated()]
        missing = [name for name in live if name not in entries]
        self._branches = self._branches_of([*foreign, *missing])
        self._foreign_branches = self._branches_of(foreign)
        self._foreign_parents = set(map(_parent, foreign))
        # A state that is merely partial, as strict=False allows, is no sign of an older version.
        signs = [name for name in (*foreign, *missing) if strict or self._branch(name) in self._foreign_branches]
        self._of_unknown_version = {path for name in signs for path in _ancestors(name)}

    def __bool__(self) -> bool:
        return bool(self._branches)

    def _outdated(self) -> Iterator[str]:
        for shown, path in self._paths.items():
            if path in self._hooked and path in self._saved_versions:
                saved = self._saved_versions[path]
                if any(saved.get(key) != value for key, value in self._live_versions.get(shown, {}).items()):
                    yield path

    def _branch(self, name: str) -> str | None:
        """The outermost module with hooks that would see this entry."""
        return next((path for path in _ancestors(name) if path in self._hooked), None)

    def _branches_of(self, entries: Iterable[str]) -> set[str]:
        return {branch for name in entries if (branch := self._branch(name)) is not None}

    def covers(self, name: Any) -> bool:
        """Whether it is for the hooks to say if this entry is missing, unknown or of the wrong shape."""
        return bool(self._branches) and isinstance(name, str) and self._branch(name) in self._branches

    def needs_whole(self, name: Any) -> bool:
        """Whether a hook may compute with this entry, so that it cannot be cut into shards beforehand."""
        return self.covers(name) and _parent(name) in self._foreign_parents

    def _versions(self) -> dict[str, Any]:
        """The version that each module is told the state has, by the path that shows the wrappers."""
        versions = dict(self._live_versions)
        for shown, path in self._paths.items():
            if self.covers(f"{path}.version".lstrip(".")):
                if path in self._saved_versions:
                    versions[shown] = self._saved_versions[path]
                elif path in self._of_unknown_version:
                    versions[shown] = {}
        return versions

    def rehearse(self, weights: Mapping[str, Any]) -> Rehearsal:
        """Run the hooks on copies of the entries that they cover. The model is not changed."""
        result = Rehearsal({}, {}, [], [], {})
        if not self._branches:
            return result
        versions = {self._paths[shown]: noted for shown, noted in self._versions().items() if shown in self._paths}
        flattened = internals.fsdp1_parameters(self._model)
        entries: dict[str | None, dict[str, Any]] = {}
        for name, value in weights.items():
            entries.setdefault(self._branch(name), {})[name] = value
        for branch in sorted(self._branches):
            stand_ins = _StandIns(self._modules[branch], flattened)
            try:
                missing, unexpected = stand_ins.load(branch, entries.get(branch, {}), versions, self._strict)
            except Exception as error:
                if self._strict or branch in self._foreign_branches:
                    result.failures[branch] = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
                else:  # the hooks cannot do with a part, so they get the model's own values for the rest
                    self._branches.remove(branch)
                continue
            result.landed.update(stand_ins.landed)
            result.shapes.update(stand_ins.shapes)
            result.missing.extend(missing)
            result.unexpected.extend(unexpected)
        return result

    def load(
        self, weights: Mapping[str, Any], places: Mapping[str, TensorTarget], expected: Iterable[str], assign: bool
    ) -> None:
        """Load by clean names. `expected` names the tensors that got a value in the rehearsal."""
        landed: set[str] = set()

        def place(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
            for key in [key for key in state if _parent(key) == prefix[:-1]]:
                landed.add(name := names.clean(self._model, key))
                is_sharded = isinstance(internals.saved_tensors(module).get(key.removeprefix(prefix)), SHARDED)
                if is_sharded and not isinstance(state[key], SHARDED):
                    state[key] = places[f"model.{name}"].cut(state[key])

        kept = {name: value for name, value in self._live.items() if not self.covers(name)}
        with ExitStack() as handles:
            for module in self._model.modules():
                if isinstance(module, FullyShardedDataParallel):
                    _lead_past_fsdp1(module, handles)
                elif names.is_shown_wrapper(module):
                    handles.enter_context(module.register_load_state_dict_pre_hook(_add_wrapper_name))
                else:
                    handles.enter_context(module.register_load_state_dict_pre_hook(place))
            state = internals.with_versions(kept | dict(weights), self._versions())
            landed.update(fsdp1.drop_rowless(state))
            self._model.load_state_dict(state, strict=False, assign=assign)
        if lost := sorted(name for name in expected if self.covers(name) and name not in landed):
            raise BridgeError(
                f"The model is only partly loaded: its load hooks gave {listed(lost)} a value when they were tried, "
                "and then none. Give the state the model's own keys, and load it again."
            )


class _StandIns:
    """Copies of a module and all below it, without wrappers, that note what they are given and load nothing."""

    def __init__(self, module: nn.Module, flattened: Mapping[nn.Module, Mapping[str, Any]]) -> None:
        self.landed: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._flattened = flattened
        self._post_hooks: list[tuple[Any, nn.Module]] = []
        self._root = self._copy(module)

    def _copy(self, module: nn.Module) -> nn.Module:
        while inner := names.wrapped_child(module):
            module = internals.child(module, inner)
        tensors = {name: _blank(tensor) for name, tensor in internals.saved_tensors(module).items()}
        for name, (shape, _) in self._flattened.get(module, {}).items():
            tensors[name] = torch.empty(shape, device="cpu")
        children = {name: self._copy(child) for name, child in internals.children(module).items()}
        double = internals.stand_in(module, tensors, children)
        double.register_load_state_dict_pre_hook(self._note)
        self._post_hooks += [(hook, double) for hook in internals.load_post_hooks(module)]
        return double

    def _note(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, own in internals.saved_tensors(module).items():
            if (key := prefix + name) in state:
                self.landed[key], self.shapes[key] = state[key], tuple(own.shape)
                state[key] = own  # copying a tensor to itself touches no memory

    def load(self, path: str, entries: Mapping[str, Any], versions: Mapping, strict: bool) -> tuple[list, list]:
        """The missing and the unexpected keys, for a module that is at `path` in its model."""
        root = self._root
        for step in reversed(path.split(".") if path else []):
            holder = nn.Module()
            holder.add_module(step, root)
            root = holder
        copies = {name: _own_copy(value) for name, value in entries.items()}  # a hook may work in place
        keys = nn.Module.load_state_dict(root, internals.with_versions(copies, versions), strict=False)
        for hook, double in self._post_hooks:
            if strict and (keys.missing_keys or keys.unexpected_keys):  # such a hook may excuse them
                hook(double, keys)
        return keys.missing_keys, keys.unexpected_keys


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if is_lazy(tensor):
        return type(tensor)(device="cpu", dtype=tensor.dtype)
    blank = torch.empty(tuple(tensor.size()), dtype=tensor.dtype, device="cpu")
    return nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank


def _own_copy(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) and not isinstance(value, internals.ShardedTensor) else value


def _inside(wrapper: nn.Module, prefix: str, key: str) -> str:
    return f"{prefix}{names.wrapped_child(wrapper)}.{key.removeprefix(prefix)}"


def _add_wrapper_name(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    moved = {_inside(wrapper, prefix, key): state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update(moved)


def _lead_past_fsdp1(unit: nn.Module, handles: ExitStack) -> None:
    """FSDP1's own hook takes only shards. Whole tensors go round it, to the parameters that it has made whole."""
    aside: dict[str, Any] = {}

    def take_out(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in [key for key, value in state.items() if key.startswith(prefix) and not isinstance(value, SHARDED)]:
            aside[_inside(unit, prefix, key)] = state.pop(key)

    def put_back(_: nn.Module, state: dict[str, Any], *rest: Any) -> None:
        state.update(aside)
        aside.clear()

    handles.enter_context(internals.register_first_load_pre_hook(unit, take_out))
    handles.enter_context(unit.register_load_state_dict_pre_hook(put_back))

"""Checks a state against a live job, and works out which boxes of it this rank needs."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from bridge.core.box import Box
from bridge.core.errors import InvalidValue, Problems, nearest
from bridge.core.ranks import Ranks
from bridge.core.tree import dotted, is_instance, walk
from bridge.pytorch.dotted_state import is_flattened, unflattened
from bridge.pytorch.fsdp1 import Flattened
from bridge.pytorch.hooks import LoadHooks
from bridge.pytorch.reshard import BoxRequest, TensorTarget, fetch
from bridge.pytorch.shards import LiveShards
from bridge.pytorch.tensors import as_bits, resolved
from bridge.pytorch.training_state import TrainingState, extras, members

Pieces = dict[Box, torch.Tensor]
_TENSORS: Any = (torch.Tensor, LiveShards)
_NOT_SETTINGS = {"params", "param_names", "initial_lr"}
_COUNTERS = ("step", "mu_product", "eta", "mu")  # the slots that torch keeps as plain scalars, whatever the parameter
_UNEXPECTED = "the model has no such entry. Remove it"
_MISSING = "it is missing from the state. Add it"
_HOST = torch.device("cpu")


@dataclass
class _Pending:
    """A tensor that `finish` will make from the results of some requests."""

    requests: Sequence[int]
    finish: Callable[..., torch.Tensor]


class OptimizerState(NamedTuple):
    slots: list[dict[str, Any]]  # for each of its parameters
    groups: list[dict[str, Any]]
    extras: dict[Any, Any]


class LoadPlan:
    """One rank's checks of one state. `places` has the layout of each "model.<name>" and "optim.<name>"."""

    def __init__(self, job: TrainingState, places: Mapping[str, TensorTarget], hooks: LoadHooks, strict: bool) -> None:
        self._job, self._places, self._hooks, self._strict = job, places, hooks, strict
        self.problems = Problems()
        self._requests: list[BoxRequest] = []

    def plan(self, state: Mapping[str, Any], live: Mapping[str, Any]) -> tuple[dict[str, Any], list[OptimizerState]]:
        """The model's and the optimizers' new state, with tensors still to be fetched. Raises with every problem."""
        weights, states = self._model(state.get("model", {}), live), []
        if self._job.optimizers and self._job.is_meta:
            self.problems.add("model", "it is on the meta device. Call to_empty before you create the optimizer.")
        elif self._job.optimizers and state.get("optim"):
            states = self._optimizers(state["optim"])
        elif self._job.optimizers and self._strict:
            self.problems.add("optim", "it is missing from the state. Pass no optimizer, or strict=False.")
        self.problems.raise_any("Nothing was changed.")
        return weights, states

    def fetched(self, planned: Any, ranks: Ranks) -> Any:
        ranks.agree(
            {request.name: "a sharded tensor" for request in self._requests if isinstance(request.source, LiveShards)}
        )
        results = fetch(self._requests, ranks, share=True)

        def finish(_: object, leaf: Any) -> Any:
            return leaf.finish(*(results[number] for number in leaf.requests)) if isinstance(leaf, _Pending) else leaf

        return ranks.run_checked(lambda: walk(finish, planned))

    def _ask(self, name: str, value: Any, boxes: Sequence[Box], device: torch.device) -> int:
        if value.device.type == "meta":
            self.problems.add(name, "it is on the meta device, so it has no values.")
        self._requests.append(
            BoxRequest(name, value if isinstance(value, LiveShards) else resolved(value), boxes, device)
        )
        return len(self._requests) - 1

    def _placed(self, name: str, value: Any, place: TensorTarget, own_memory: bool = True) -> _Pending:
        def finish(pieces: Pieces) -> torch.Tensor:
            copies = {
                box: piece.clone(memory_format=torch.contiguous_format) if own_memory else piece
                for box, piece in pieces.items()
            }
            pieces.clear()
            return place.assemble(copies, value.dtype)

        return _Pending([self._ask(name, value, place.boxes(value.shape), place.device)], finish)

    def _copied(self, name: str, value: Any, device: torch.device | None = None) -> Any:
        """State that has no layout to follow. Its tensors are whole."""

        def copied(path: tuple, leaf: Any) -> Any:
            if is_instance(leaf, "jax", "Array"):
                self.problems.add(name, "it is a jax.Array. Convert the state with to_torch.")
            if not isinstance(leaf, _TENSORS) or (not leaf.shape and torch.is_tensor(leaf)):
                return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)
            return self._placed(dotted((name, *path)), leaf, TensorTarget(device or leaf.device))

        return walk(copied, value)

    def _unknown(self, section: str, given: Iterable[Any], known: Iterable[Any], fault: str) -> None:
        others = set(known)
        for name in given if self._strict else ():
            if name not in others:
                self.problems.add(
                    f"{section}.{name}", f"{fault}, or pass strict=False.{nearest(str(name), map(str, others))}"
                )

    def _model(self, given: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        hooks = self._hooks
        self._unknown("model", [name for name in given if not hooks.covers(name)], live, _UNEXPECTED)
        self._unknown("model", [name for name in live if not hooks.covers(name)], given, _MISSING)
        weights = {}
        for name, value in given.items():
            label = f"model.{name}"
            if hooks.needs_whole(name):
                weights[name] = self._copied(label, value, _HOST if isinstance(value, LiveShards) else None)
            elif name not in live:
                continue
            elif name.endswith("_extra_state"):
                weights[name] = self._copied(label, value)
            elif self._is_tensor_of(name, value, tuple(live[name].size())):
                weights[name] = self._placed(label, value, self._places[label], own_memory=self._job.is_meta)
        return weights

    def _is_tensor_of(self, name: str, value: Any, shape: tuple[int, ...]) -> bool:
        """Records a problem if it is not."""
        if not isinstance(value, _TENSORS):
            fault = f"it is a {type(value).__name__}, not a tensor. Convert the state with to_torch."
        elif tuple(value.shape) != shape:
            fault = f"the state has {tuple(value.shape)}, and the model {shape}."
        else:
            return True
        self.problems.add(f"model.{name}", fault)
        return False

    def landed(self, weights: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """The value that each of the model's entries gets from the fetched `weights`, once its load hooks have run."""
        rehearsal = self._hooks.rehearse(weights)
        for path, error in rehearsal.failures.items():
            self.problems.add(f"model.{path}".rstrip("."), f"its load hooks fail on this state. {error}")
        self._unknown("model", rehearsal.unexpected, live.keys() - rehearsal.unexpected, _UNEXPECTED)
        self._unknown("model", rehearsal.missing, weights.keys() - rehearsal.missing, _MISSING)
        landed = {name: value for name, value in weights.items() if not self._hooks.covers(name)}
        for name, value in rehearsal.landed.items():
            if self._is_tensor_of(name, value, rehearsal.shapes[name]):
                landed[name] = value
        return landed

    def _optimizers(self, given: Mapping[str, Any]) -> list[OptimizerState]:
        if is_flattened(given):
            given, strays = unflattened(given)
            self._unknown("optim", strays, (), "it belongs to no parameter of the state's param_groups. Remove it")
        job, state = self._job, given.get("state", {})
        groups = {name: group for group in given.get("param_groups", ()) for name in group.get("params", ())}
        if not groups or not all(isinstance(name, str) for name in groups):
            raise InvalidValue(
                "optim must have param_groups that list parameter names, as get_state gives them. Load a state that is "
                "keyed by index with optimizer.load_state_dict. Nothing was changed."
            )
        names = [name for one in job.optimizers for group in one.param_groups for name in job.group_names(group)]
        self._unknown("optim", groups, names, "no optimizer has this parameter. Remove it")
        self._unknown("optim", names, groups, "it is in none of the state's param_groups. Add it")
        found = [
            OptimizerState(
                [self._slots(one, parameter, state, groups) for parameter in members(one)],
                [self._settings(job.group_names(group), group, groups) for group in one.param_groups],
                {},
            )
            for one in job.optimizers
        ]
        parameters = {*job.names.values(), *groups, *names}
        for key, value in state.items():
            if key not in parameters:
                owner = next((number for number, one in enumerate(job.optimizers) if key in extras(one)), 0)
                found[owner].extras[key] = self._copied(f"optim.{key}", value)
        return found

    def _settings(self, names: list[str], live: Mapping[str, Any], groups: Mapping[str, Mapping[str, Any]]) -> dict:
        """The hyperparameters of the state's group that has these parameters."""
        options = {id(groups[name]): (name, groups[name]) for name in names if name in groups}
        found = [
            (name, {k: v for k, v in group.items() if k not in ("params", "param_names")})
            for name, group in options.values()
        ]
        for name, settings in found[1:]:
            if _described(settings) != _described(found[0][1]):
                self.problems.add(
                    f"optim.{name}", f"it shares a group with {found[0][0]}, but not in the state. Group them alike."
                )
        for name, settings in found[:1] if self._strict else ():
            # Releases of torch add a setting now and then, and schedulers add theirs, but never both ways at once.
            mine, theirs = live.keys() - settings.keys() - _NOT_SETTINGS, settings.keys() - live.keys() - _NOT_SETTINGS
            if len(mine) > 1 and theirs:
                self.problems.add(
                    f"optim.{name}",
                    f"its group is another optimizer's: it has {sorted(theirs)}, and not {sorted(mine)}. "
                    "Load the state into the kind of optimizer that made it, or pass no optimizer.",
                )
        return self._copied(f"optim.{found[0][0]}.group", found[0][1]) if found else {}

    def _slots(self, optimizer: Optimizer, parameter: nn.Parameter, state: Mapping[str, Any], listed: Mapping) -> dict:
        names = self._job.names_of(parameter)
        if not any(name in listed for name in names):
            return dict(optimizer.state.get(parameter, {}))
        if parts := self._job.flattened.get(parameter):
            return self._flat_slots(parameter, parts, [state.get(name, {}) for name in names])
        (name,), slots = names, {}
        for slot, value in state.get(name, {}).items():
            label, before = f"optim.{name}.{slot}", optimizer.state.get(parameter, {}).get(slot)
            place = self._places[f"optim.{name}"]
            if not isinstance(value, _TENSORS) or (not value.shape and slot in _COUNTERS):
                slots[slot] = self._copied(label, value, parameter.device)
            elif tuple(value.shape) == tuple(parameter.shape):
                slots[slot] = self._placed(label, value, place)
            elif not _may_differ(value, parameter, before):
                self.problems.add(
                    label, f"the state has {tuple(value.shape)}, and its parameter {tuple(parameter.shape)}."
                )
            else:
                slots[slot] = self._copied(label, value, parameter.device)
        return slots

    def _flat_slots(self, parameter: nn.Parameter, parts: list[Flattened], states: list[Mapping[str, Any]]) -> dict:
        """FSDP1's slots: this rank's runs of every part, side by side as in the parameter."""
        if any(state.keys() != states[0].keys() for state in states):
            self.problems.add(
                f"optim.{parts[0].name}",
                "the parameters of its FSDP unit must all have the same slots. Use use_orig_params=True.",
            )
            return {}
        slots = {}
        for slot, first in states[0].items():
            values = [state[slot] for state in states]
            label = f"optim.{parts[0].name}.{slot}"
            if not (isinstance(first, _TENSORS) and first.shape):
                if len(set(map(repr, values))) > 1:
                    self.problems.add(
                        label, "it differs between the parameters of one FSDP unit. Use use_orig_params=True."
                    )
                slots[slot] = self._copied(label, first)
            elif [(tuple(value.shape), value.dtype) for value in values] != [
                (part.shape, first.dtype) for part in parts
            ]:
                self.problems.add(
                    label, "the slots of its FSDP unit must have their parameters' shapes, and one dtype."
                )
            else:
                asked = [
                    self._ask(f"optim.{p.name}.{slot}", v, _rows(p), parameter.device)
                    for p, v in zip(parts, values, strict=True)
                ]
                slots[slot] = _Pending(
                    asked, lambda *found, dtype=first.dtype: _side_by_side(parameter, parts, found, dtype)
                )
        return slots


def _described(settings: Mapping[str, Any]) -> dict[str, str]:
    """A group's settings, in a form that can be compared."""
    return {key: repr(value.tolist() if torch.is_tensor(value) else value) for key, value in settings.items()}


def _may_differ(value: Any, parameter: nn.Parameter, before: Any) -> bool:
    """Whether a slot need not have its parameter's shape: a scalar, a factored statistic, or one like the live one."""
    if torch.is_tensor(before):
        return tuple(before.shape) == tuple(value.shape)
    sizes = zip(value.shape, parameter.shape, strict=False)
    return len(value.shape) != parameter.dim() or all(size in (1, full) for size, full in sizes)


def _rows(part: Flattened) -> list[Box]:
    """The whole rows that hold this rank's run."""
    if (run := part.run) is None:
        return []
    row = Box.whole(part.shape[1:]).size
    return [Box((run.start[0] // row, *[0] * len(part.shape[1:])), (-(-run.stop[0] // row), *part.shape[1:]))]


def _side_by_side(
    parameter: nn.Parameter, parts: list[Flattened], found: Sequence[Pieces], dtype: torch.dtype
) -> torch.Tensor:
    whole = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    for part, pieces in zip(parts, found, strict=True):
        if run := part.run:
            rows, skipped, start = pieces.popitem()[1], run.start[0] % Box.whole(part.shape[1:]).size, part.start or 0
            as_bits(whole).view(-1)[start : start + run.size] = as_bits(rows).reshape(-1)[skipped : skipped + run.size]
    return whole

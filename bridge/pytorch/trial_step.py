"""Makes sure that an optimizer can step from the state that it is about to get.

What each of torch's optimizers needs is not listed here. A new one takes a step on a parameter of a few elements.
"""

import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from bridge.core.box import Shape
from bridge.core.errors import Problems, warn
from bridge.core.text import counted, listed
from bridge.core.tree import KeyPath, walk
from bridge.pytorch.training_state import Slots, has_axes, hyperparameters_of, parameters_of

_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # these suit a device, and leave the algorithm as it is

Group = Mapping[str, Any]  # the hyperparameters of a parameter group


def load_slots(optimizer: Optimizer, slots: list[Slots], groups: Sequence[Group]) -> None:
    """`load_state_dict`, with slots for each parameter and settings for each group. The slots keep their dtypes."""
    parameters = parameters_of(optimizer)
    indices = itertools.count()
    param_groups = []
    for live, settings in zip(optimizer.param_groups, groups, strict=True):
        members = [next(indices) for _ in live["params"]]
        param_groups.append({**live, **settings, "params": members})
    state = {index: own for index, own in enumerate(slots) if own}
    state_dict = {"state": state, "param_groups": param_groups}
    if _loads_by_itself(optimizer):
        optimizer.load_state_dict(state_dict)
        return

    # Torch casts every slot but the step to its parameter's dtype and device. That is undone, so it needs no warning.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts", FutureWarning)
        optimizer.load_state_dict(state_dict)
    for parameter, own in zip(parameters, slots, strict=True):
        for slot, value in own.items():
            was_kept = torch.is_tensor(value) and value.dtype == parameter.dtype and value.device == parameter.device
            if slot != "step" and not was_kept:
                optimizer.state[parameter][slot] = value


def _loads_by_itself(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict


class StepCheck:
    """Fits a new state to one optimizer, so that it can step.

    Args:
        optimizer: The live optimizer, which is not changed until `round_at_next_step`.
        name: Gives a parameter's name, for messages.
        problems: Takes a problem for each parameter that could not step.
    """

    def __init__(self, optimizer: Optimizer, name: Callable[[nn.Parameter], str], problems: Problems) -> None:
        self._optimizer = optimizer
        self._name = name
        self._problems = problems
        classes: Sequence[type[Optimizer]] = type(optimizer).__mro__
        self._stock = next(kind for kind in classes if kind.__module__.startswith("torch.optim"))
        self._has_stock_step = inspect.unwrap(type(optimizer).step) is inspect.unwrap(self._stock.step)
        self._trials = _Trials(self._stock)
        self._too_wide: list[tuple[nn.Parameter, str]] = []  # the slots to round at the next step
        self._doubts: dict[str, list[str]] = {}  # each warning, with the parameters that it is about

    def fit(self, slots: list[Slots], groups: list[dict[str, Any]]) -> None:
        """Cast what can be cast, in these very dicts, and add a problem for each parameter that still cannot step."""
        remaining = iter(slots)
        for live, settings in zip(self._optimizer.param_groups, groups, strict=True):
            own = hyperparameters_of(live)
            for parameter in live["params"]:
                if self._can_try(parameter, own):
                    group = self._working_group(parameter, own, settings)
                    self._fit_stock(parameter, next(remaining), group)
                else:
                    self._fit_unknown(parameter, next(remaining))

    def warn(self) -> None:
        """Say what `fit` has left in doubt, or has put off."""
        for text, names in self._doubts.items():
            warn(f"For {counted(len(names), 'parameter')}, such as {names[0]}, {text}.")
        if self._too_wide:
            parameter, slot = self._too_wide[0]
            warn(
                f"{type(self._optimizer).__name__} cannot step with slots that are wider than their parameters, so "
                f"its next step rounds {counted(len(self._too_wide), 'slot')}, such as {self._name(parameter)}.{slot}, "
                f"to {parameter.dtype}. Widen the model to keep them."
            )

    def round_at_next_step(self) -> None:
        """Have the slots that are too wide rounded. Until then, the state can be saved or converted exactly."""
        pending = self._too_wide

        def round_slots(optimizer: Optimizer, *_: object) -> None:
            while pending:
                parameter, slot = pending.pop()
                slots = optimizer.state.get(parameter, {})
                if slot in slots:
                    slots[slot] = slots[slot].to(parameter.dtype)

        if pending:
            self._optimizer.register_step_pre_hook(round_slots)

    def _can_try(self, parameter: nn.Parameter, own: Group) -> bool:
        """Whether a trial tells anything. It does not for another library's optimizer, or one that needs a closure."""
        return self._stock is not Optimizer and not self._trials.run(parameter, own).error

    def _working_group(self, parameter: nn.Parameter, own: Group, settings: dict[str, Any]) -> Group:
        """The group after the load. `settings` gets the optimizer's own choice of kernel, if only that works."""
        loaded = {**own, **settings}
        if not self._trials.run(parameter, loaded).error:
            return loaded
        choices = {key: own[key] for key in _KERNEL_CHOICES if key in own}
        if self._trials.run(parameter, loaded | choices).error:
            return loaded
        self._doubt(parameter, f"the state's {', '.join(choices)} do not work here, so the optimizer's stay")
        settings.update(choices)
        return loaded | choices

    def _fit_stock(self, parameter: nn.Parameter, slots: Slots, group: Group) -> None:
        fresh = self._trials.run(parameter, group).slots
        self._widen(parameter, slots, fresh)
        if not self._trials.run(parameter, group, slots).error:
            return

        rounded = {}
        for slot, value in slots.items():
            if slot != "step" and _is_wider(value, fresh.get(slot)):
                rounded[slot] = replace(_Miniature.of(value), dtype=fresh[slot].dtype)
        error = self._trials.run(parameter, group, slots | rounded).error
        if error:
            self._cannot_step(parameter, slots, fresh, error)
        elif self._has_stock_step:
            self._too_wide += [(parameter, slot) for slot in rounded]

    def _cannot_step(self, parameter: nn.Parameter, slots: Slots, fresh: Slots, error: str) -> None:
        """Refuse the slots, or only warn where the user or a subclass may still make them work."""
        kind = type(self._optimizer).__name__
        missing = sorted(fresh.keys() - slots.keys())
        fault = f"{kind} cannot step from this state ({error})"
        if missing:
            fault = f"{kind} cannot step without {listed(missing)}"

        if missing and "step" in slots and slots.keys() <= fresh.keys():  # this optimizer's own state, in part
            self._doubt(parameter, f"{fault}. Add that to its state before the next step")
        elif self._has_stock_step:
            remedy = "Load the state into the kind of optimizer that made it, or pass no optimizer."
            self._problems.add(f"optim.{self._name(parameter)}", f"{fault}. {remedy}")
        else:
            self._doubt(parameter, f"{fault}, unless its own step sees to that")

    def _fit_unknown(self, parameter: nn.Parameter, slots: Slots) -> None:
        """Only the live state can tell what an optimizer of another library needs."""
        if _loads_by_itself(self._optimizer):  # it knows best
            return
        live = self._optimizer.state.get(parameter, {})
        self._widen(parameter, slots, live)
        missing = sorted(live.keys() - slots.keys()) if slots else []
        if missing:
            self._doubt(parameter, f"the state lacks {listed(missing)}, which the optimizer had")
        for slot, value in slots.items():
            is_moment = has_axes(value) and value.is_floating_point()
            if is_moment and slot not in live and value.dtype.itemsize < parameter.dtype.itemsize:
                self._doubt(parameter, f"{slot} stays {value.dtype}, which is narrower than its parameter")

    def _widen(self, parameter: nn.Parameter, slots: Slots, fresh: Slots) -> None:
        """Give slots the dtypes that the optimizer makes them in, where that loses nothing."""
        live = self._optimizer.state.get(parameter, {})
        for slot, value in slots.items():
            wanted = fresh.get(slot)
            if not (isinstance(value, torch.Tensor) and isinstance(wanted, torch.Tensor)):
                continue
            if not wanted.is_floating_point() or _is_wider(value, wanted):
                continue
            current = live.get(slot)
            is_as_live = isinstance(current, torch.Tensor) and current.dtype == value.dtype
            if slot == "step":
                slots[slot] = value.to(wanted.device, wanted.dtype)
            elif not is_as_live:  # a trainer may have chosen a narrow one
                slots[slot] = value.to(wanted.dtype)

    def _doubt(self, parameter: nn.Parameter, text: str) -> None:
        self._doubts.setdefault(text, []).append(self._name(parameter))


def _is_wider(value: object, wanted: object) -> bool:
    """Whether a slot has values that the dtype of `wanted` cannot hold."""
    if not (isinstance(value, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return False
    if value.dtype == wanted.dtype or not (value.is_floating_point() or value.is_complex()):
        return False
    return value.dtype.itemsize >= wanted.dtype.itemsize


@dataclass(frozen=True)
class _Miniature:
    """Describes a tensor like a given one, with every axis cut down to at most two elements."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Miniature":
        """The miniature of a real tensor."""
        shape = tuple(min(size, 2) for size in tensor.shape)
        return cls(shape, tensor.dtype, tensor.device)

    def ones(self) -> torch.Tensor:
        """A new tensor as described."""
        return torch.ones(self.shape, dtype=self.dtype, device=self.device)


def _shrunk(_: KeyPath, leaf: object) -> object:
    return _Miniature.of(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _filled(_: KeyPath, leaf: object) -> object:
    return leaf.ones() if isinstance(leaf, _Miniature) else leaf


class _Trial(NamedTuple):
    """The outcome of one step: the slots after it, or why it failed."""

    slots: Slots
    error: str = ""


class _Trials:
    """Steps of one of torch's optimizer classes on miniatures. Parameters that look alike share one trial."""

    def __init__(self, kind: type[Optimizer]) -> None:
        self._kind = kind
        self._outcomes: dict[str, _Trial] = {}

    def run(self, parameter: nn.Parameter, group: Group, slots: Slots | None = None) -> _Trial:
        """One step from slots like these, or with None, a new optimizer's first."""
        miniature = _Miniature.of(parameter)
        small_slots = walk(_shrunk, slots)
        gradient_dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype  # older releases of torch lack it
        key = repr((miniature, gradient_dtype, group, small_slots))
        if key not in self._outcomes:
            try:
                with warnings.catch_warnings(action="ignore"), torch.no_grad():
                    outcome = _Trial(self._step(miniature, gradient_dtype, group, small_slots))
            except Exception as error:
                one_line = " ".join(str(error).split())
                outcome = _Trial({}, f"{type(error).__name__}: {one_line[:200]}")
            self._outcomes[key] = outcome
        return self._outcomes[key]

    def _step(self, miniature: _Miniature, gradient_dtype: torch.dtype, group: Group, slots: Slots | None) -> Slots:
        parameter = nn.Parameter(miniature.ones())
        if gradient_dtype != parameter.dtype:
            parameter.grad_dtype = gradient_dtype
        parameter.grad = miniature.ones().to(gradient_dtype)
        optimizer = self._kind([parameter])
        if slots is None:
            optimizer.param_groups[0].update(group)
        else:
            load_slots(optimizer, [walk(_filled, slots)], [group])
        inspect.unwrap(self._kind.step)(optimizer)  # past the hooks that watch every optimizer's steps
        return dict(optimizer.state[parameter])

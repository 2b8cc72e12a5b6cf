"""Makes sure that an optimizer can step from the state that it is about to get.

What each of torch's optimizers needs is not listed here. A new one takes a step on a parameter of a few elements.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from bridge.core.errors import Problems, warn
from bridge.core.text import counted, listed
from bridge.core.tree import walk

_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # these suit a device, and leave the algorithm as it is

Slots = dict[str, Any]


@dataclass(frozen=True)
class _Outline:
    """A tensor with every axis cut down to at most two elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Outline":
        return cls(tuple(min(size, 2) for size in tensor.shape), tensor.dtype, tensor.device)

    def ones(self) -> torch.Tensor:
        return torch.ones(self.shape, dtype=self.dtype, device=self.device)


class _Trial(NamedTuple):
    slots: Slots  # after the step
    error: str = ""


def load_slots(optimizer: Optimizer, slots: list[Slots], groups: Sequence[Mapping[str, Any]]) -> None:
    """`load_state_dict`, with slots for each parameter and settings for each group. The slots keep their dtypes."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = iter(range(len(parameters)))
    merged = [
        {**live, **settings, "params": [next(numbers) for _ in live["params"]]}
        for live, settings in zip(optimizer.param_groups, groups, strict=True)
    ]
    state = {number: found for number, found in enumerate(slots) if found}
    optimizer.load_state_dict({"state": state, "param_groups": merged})
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return
    for parameter, found in zip(parameters, slots, strict=True):
        for slot, value in found.items():
            was_kept = torch.is_tensor(value) and value.dtype == parameter.dtype and value.device == parameter.device
            if slot != "step" and not was_kept:
                optimizer.state[parameter][slot] = value


class Stepping:
    """Fits a new state to one optimizer, in the state's own dicts. `name` gives a parameter's name."""

    def __init__(self, optimizer: Optimizer, name: Callable[[nn.Parameter], str], problems: Problems) -> None:
        self._optimizer, self._name, self._problems = optimizer, name, problems
        classes: Sequence[Any] = type(optimizer).__mro__
        self._stock = next(kind for kind in classes if kind.__module__.startswith("torch.optim"))
        self._has_stock_step = inspect.unwrap(classes[0].step) is inspect.unwrap(self._stock.step)
        self._trials: dict[str, _Trial] = {}
        self._too_wide: list[tuple[nn.Parameter, str]] = []
        self._doubts: dict[str, list[str]] = {}

    def fit(self, slots: list[Slots], groups: list[dict[str, Any]]) -> None:
        """Cast what can be cast, and record a problem for each parameter that still could not step."""
        remaining = iter(slots)
        for live, settings in zip(self._optimizer.param_groups, groups, strict=True):
            own = {key: value for key, value in live.items() if key not in ("params", "param_names")}
            for parameter in live["params"]:
                self._fit(parameter, next(remaining), own, settings)

    def _fit(self, parameter: nn.Parameter, slots: Slots, own: Mapping[str, Any], settings: dict[str, Any]) -> None:
        if self._stock is Optimizer or self._try(parameter, own).error:  # such as LBFGS, which needs a closure
            self._fit_unknown(parameter, slots)
            return
        if self._try(parameter, {**own, **settings}).error:
            choices = {key: own[key] for key in _KERNEL_CHOICES if key in own}
            if not self._try(parameter, {**own, **settings, **choices}).error:
                self._doubt(parameter, f"the state's {', '.join(choices)} do not work here, so the optimizer's stay")
                settings.update(choices)
        group = {**own, **settings}
        fresh = self._try(parameter, group).slots
        self._widen(parameter, slots, fresh)
        if not self._try(parameter, group, slots).error:
            return
        wide = [slot for slot, value in slots.items() if slot != "step" and _is_wider(value, fresh.get(slot))]
        error = self._try(parameter, group, slots | {slot: _narrowed(slots[slot], fresh[slot]) for slot in wide}).error
        if not error:
            if self._has_stock_step:
                self._too_wide += [(parameter, slot) for slot in wide]
            return
        kind = type(self._optimizer).__name__
        if missing := sorted(fresh.keys() - slots.keys()):
            fault = f"{kind} cannot step without {listed(missing)}"
        else:
            fault = f"{kind} cannot step from this state ({error})"
        if missing and "step" in slots and slots.keys() <= fresh.keys():  # this optimizer's own state, in part
            self._doubt(parameter, f"{fault}. Add that to its state before the next step")
        elif self._has_stock_step:
            remedy = "Load the state into the kind of optimizer that made it, or pass no optimizer."
            self._problems.add(f"optim.{self._name(parameter)}", f"{fault}. {remedy}")
        else:
            self._doubt(parameter, f"{fault}, unless its own step sees to that")

    def _widen(self, parameter: nn.Parameter, slots: Slots, fresh: Slots) -> None:
        """Give slots the dtypes that the optimizer makes them in, where that loses nothing."""
        live = self._optimizer.state.get(parameter, {})
        for slot, value in slots.items():
            wanted: Any = fresh.get(slot)
            if not (torch.is_tensor(value) and torch.is_tensor(wanted) and wanted.is_floating_point()):
                continue
            if _is_wider(value, wanted):
                continue
            if slot == "step":
                slots[slot] = value.to(wanted.device, wanted.dtype)
            elif getattr(live.get(slot), "dtype", None) != value.dtype:  # a trainer may have chosen a narrow one
                slots[slot] = value.to(wanted.dtype)

    def _fit_unknown(self, parameter: nn.Parameter, slots: Slots) -> None:
        """Only the live state can tell what an optimizer of another library needs."""
        live = self._optimizer.state.get(parameter, {})
        if type(self._optimizer).load_state_dict is not Optimizer.load_state_dict:  # it knows best
            return
        self._widen(parameter, slots, live)
        if slots and (missing := sorted(live.keys() - slots.keys())):
            self._doubt(parameter, f"the state lacks {listed(missing)}, which the optimizer had")
        for slot, value in slots.items():
            is_moment = torch.is_tensor(value) and value.is_floating_point() and value.dim() > 0
            if is_moment and slot not in live and value.dtype.itemsize < parameter.dtype.itemsize:
                self._doubt(parameter, f"{slot} stays {value.dtype}, which is narrower than its parameter")

    def _doubt(self, parameter: nn.Parameter, text: str) -> None:
        self._doubts.setdefault(text, []).append(self._name(parameter))

    def _try(self, parameter: nn.Parameter, group: Mapping[str, Any], slots: Slots | None = None) -> _Trial:
        """One step from slots like these, or with None, a new optimizer's first."""
        outline = walk(lambda _, leaf: _Outline.of(leaf) if torch.is_tensor(leaf) else leaf, slots)
        gradient_dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        key = repr((_Outline.of(parameter), gradient_dtype, group, outline))
        if key not in self._trials:
            try:
                with warnings.catch_warnings(action="ignore"), torch.no_grad():
                    self._trials[key] = _Trial(self._step(_Outline.of(parameter), gradient_dtype, group, outline))
            except Exception as error:
                self._trials[key] = _Trial({}, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        return self._trials[key]

    def _step(self, outline: _Outline, gradient_dtype: torch.dtype, group: Mapping[str, Any], slots: Any) -> Slots:
        small = nn.Parameter(outline.ones())
        if gradient_dtype != small.dtype:
            small.grad_dtype = gradient_dtype
        small.grad = outline.ones().to(gradient_dtype)
        optimizer = self._stock([small])
        if slots is None:
            optimizer.param_groups[0].update(group)
        else:
            made = walk(lambda _, leaf: leaf.ones() if isinstance(leaf, _Outline) else leaf, slots)
            load_slots(optimizer, [made], [group])
        inspect.unwrap(self._stock.step)(optimizer)  # past the hooks that watch every optimizer's steps
        return dict(optimizer.state[small])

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
        """Until then, the state can still be saved or converted without loss."""
        pending = self._too_wide

        def narrow(optimizer: Optimizer, *_: Any) -> None:
            while pending:
                parameter, slot = pending.pop()
                slots = optimizer.state.get(parameter, {})
                if slot in slots:
                    slots[slot] = slots[slot].to(parameter.dtype)

        if pending:
            self._optimizer.register_step_pre_hook(narrow)


def _narrowed(value: torch.Tensor, wanted: torch.Tensor) -> _Outline:
    return replace(_Outline.of(value), dtype=wanted.dtype)


def _is_wider(value: Any, wanted: Any) -> bool:
    """Whether a slot has values that the dtype of `wanted` cannot hold."""
    if not (torch.is_tensor(value) and torch.is_tensor(wanted)) or value.dtype == wanted.dtype:
        return False
    if not (value.is_floating_point() or value.is_complex()):
        return False
    return value.dtype.itemsize >= wanted.dtype.itemsize

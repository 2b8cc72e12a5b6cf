"""Finds the parameters behind the indices of the Trainer's own optimizer, where only one choice fits."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.box import Shape
from bridge.core.tensor import LazyTensor
from bridge.trainers.hugging_face.architecture import Architecture, Unknown

_FULL_SIZE_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "state1")


def trainers_order(optimizer: Mapping[str, Any], model: Mapping[str, Any], architecture: Architecture) -> list[str]:
    """The names of the optimizer's parameters, in the order of its groups.

    The Trainer makes two groups, with and without weight decay. Each has its parameters in the model's order, but for
    those that are frozen, and the folder does not say which those are.

    Raises:
        Unknown: If the groups are not the Trainer's, or if their shapes fit the model in no way or in several.
    """
    groups = optimizer["param_groups"]
    if len(groups) != 2 or groups[1].get("weight_decay") != 0:
        raise Unknown("its groups are not the two that the Trainer makes")
    first_names: dict[int, str] = {}
    for name, weight in architecture.items():
        if weight.is_parameter and name in model:
            first_names.setdefault(id(model[name]), name)

    names = []
    for group, decays in zip(groups, (True, False), strict=True):
        shapes = {
            name: architecture[name].shape for name in first_names.values() if architecture[name].decays == decays
        }
        saved = [_shape_of(optimizer["state"].get(index, {})) for index in group["params"]]
        names += _only_fit(saved, list(shapes.items()))
    return names


def _shape_of(slots: Mapping[str, Any]) -> Shape | None:
    """The shape of the parameter that has these slots, if they show it."""
    tensors = {slot: tensor for slot, tensor in slots.items() if isinstance(tensor, LazyTensor)}
    if "exp_avg_sq_row" in tensors and "exp_avg_sq_col" in tensors:  # Adafactor's
        return (*tensors["exp_avg_sq_row"].shape, tensors["exp_avg_sq_col"].shape[-1])
    return next((tensors[slot].shape for slot in _FULL_SIZE_SLOTS if slot in tensors), None)


def _only_fit(saved: Sequence[Shape | None], parameters: Sequence[tuple[str, Shape]]) -> list[str]:
    """Every fit lies between the earliest and the latest, so there is only one if those two are the same."""
    earliest = _earliest_fit(saved, parameters)
    latest = _earliest_fit(saved[::-1], parameters[::-1])[::-1]
    for early, late in zip(earliest, latest, strict=True):
        if early != late:
            raise Unknown(f"some parameters were frozen, and the same moments would fit {early} and {late}")
    return earliest


def _earliest_fit(saved: Sequence[Shape | None], parameters: Sequence[tuple[str, Shape]]) -> list[str]:
    remaining = iter(parameters)
    names = []
    for wanted in saved:
        name = next((name for name, shape in remaining if wanted in (None, shape)), None)
        if name is None:
            raise Unknown("its moments do not have the shapes of the model's parameters in the Trainer's order")
        names.append(name)
    return names

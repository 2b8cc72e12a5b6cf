"""Works out from one of torch's groups all that decides a parameter's update, for the builders in interop/."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from bridge.core.errors import InvalidValue
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.optimizers.algorithm import KERNEL_KEYS, Algorithm, GroupValues, WeightDecay
from bridge.optimizers.torch_form import TorchState
from bridge.types import Schedule

_NOT_ARITHMETIC = ("param_names", "step", *KERNEL_KEYS)
_SUPERSEDED = ("lr", "initial_lr", "weight_decay")  # by the fields of UpdateSettings


@dataclass(frozen=True)
class UpdateSettings:
    """All that decides one parameter's update.

    Attributes:
        group: The settings of its group, as torch has them.
        learning_rate: The stored rate, or the schedule that the user gave.
        starting_rate: The stored rate, if one of the algorithm's slots starts at it.
        coupled_decay: The weight decay that is added to the gradient.
        decoupled_decay: The weight decay that acts as in AdamW, or None if the decay is not of that kind.
        is_fresh: Whether the parameter has no state yet.
        scalar_dtype: The dtype in which torch keeps the algorithm's scalars.
    """

    group: GroupValues
    learning_rate: float | Schedule
    starting_rate: float | None
    coupled_decay: float
    decoupled_decay: float | None
    is_fresh: bool
    scalar_dtype: DTypeLike

    def fingerprint(self) -> str:
        """Text that is equal for parameters that can share one transformation."""
        group = {}
        for key, value in self.group.items():
            if key not in _NOT_ARITHMETIC:
                group[key] = None if key in _SUPERSEDED else value
        return repr(replace(self, group=group))


def update_settings(
    state: TorchState, name: str, learning_rate: float | Schedule, decoupled: bool | None
) -> UpdateSettings:
    """The settings of the parameter `name`. `decoupled` is the user's word on its weight decay, if they gave one.

    Raises:
        BridgeError: If it matters how the weight decay acts, and neither the state nor the user says.
    """
    algorithm = state.algorithm(name)
    group = state.settings(name)
    decay = group.get("weight_decay", 0)
    is_decoupled = _is_decoupled(algorithm, group, decoupled)
    needs_starting_rate = any(slot.starts_at_rate for slot in algorithm.slots)
    return UpdateSettings(
        group=group,
        learning_rate=learning_rate,
        starting_rate=group["lr"] if needs_starting_rate else None,
        coupled_decay=0 if is_decoupled else decay,
        decoupled_decay=decay if is_decoupled else None,
        is_fresh=not state.parameters[name].slots,
        scalar_dtype=_scalar_dtype(state, name, algorithm),
    )


def _is_decoupled(algorithm: Algorithm, group: GroupValues, decoupled: bool | None) -> bool:
    stated = algorithm.is_decoupled(group)
    if stated is not None:
        return stated
    matters = group.get("weight_decay") or algorithm.weight_decay is WeightDecay.ALWAYS_ASK
    if decoupled is None and matters:
        raise InvalidValue(
            f"This {algorithm.name} state does not say how its weight decay acts. Pass {option('decoupled', True)} "
            f"for AdamW (adam_w_mode=True, TransformerEngine's default), or {option('decoupled', False)} for L2."
        )
    return bool(decoupled)


def _scalar_dtype(state: TorchState, name: str, algorithm: Algorithm) -> DTypeLike:
    for key, path in state.parameters[name].slots.items():
        leaf = state.leaves[path]
        if key in algorithm.scalars and isinstance(leaf, LazyTensor | np.generic):
            return leaf.dtype
    return np.float32

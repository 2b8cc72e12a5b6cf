"""An optimizer by the parameters' names, from the one that ZeRO runs on its flat tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import Damaged
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.trainers.deepspeed.model_states import ModelStates

STEP = "step"
MOMENTS = ("exp_avg", "exp_avg_sq")
# The entries beside ZeRO's optimizer that change as it runs. A whole tree has them under these keys.
LOSS_SCALING = ("loss_scaler", "dynamic_loss_scale", "overflow")


def named_groups(groups: Sequence[Mapping[str, Any]], states: ModelStates) -> list[dict[str, Any]]:
    """The groups with their parameters' names in place of the numbers of their flat tensors."""
    numbers = [index for group in groups for index in group["params"]]
    if numbers != list(range(len(states.flat_groups))):
        raise Damaged(states.location, f"it has {len(states.flat_groups)} flat groups, and the optimizer has {numbers}")
    named = []
    for group in groups:
        names = [name for index in group["params"] for name in states.flat_groups[index]]
        named.append({**with_decay_stated(group, states), "params": names})
        if "param_names" in group:  # ZeRO drops and reorders parameters, and leaves this list as it was
            named[-1]["param_names"] = list(names)
    return named


def with_decay_stated(group: Mapping[str, Any], states: ModelStates) -> dict[str, Any]:
    """A group of DeepSpeed's own Adams, with the kind of its weight decay if the config tells it.

    Those Adams do not save it. The type "Adam" alone tells nothing, since older releases delete `adam_w_mode` from
    the config before they save it.
    """
    kind = str(states.setting("optimizer", "type")).lower()
    stated = None
    if kind == "adamw":
        stated = True
    elif kind == "adam":
        stated = states.setting("optimizer", "params", "adam_w_mode")
    if "bias_correction" in group and isinstance(stated, bool):
        return {"decoupled_weight_decay": stated, **group}
    return dict(group)


def own_copy(scalar: Any) -> Any:
    """A flat tensor's step for one parameter. A shared tensor would be a tie, which torch counts up once for each."""
    return NumpyTensor(scalar.load()) if isinstance(scalar, LazyTensor) else scalar


def loss_scaling_in(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The loss scaler and its flags, among ZeRO's entries or a whole tree's."""
    return {key: entries[key] for key in LOSS_SCALING if key in entries}

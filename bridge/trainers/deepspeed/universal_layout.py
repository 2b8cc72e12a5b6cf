"""Lays out a whole tree as a universal checkpoint, which DeepSpeed loads at stage 1, 2 or 3 on any number of ranks.

Stages 1 and 2 read other files and keys than stage 3 does, so the checkpoint has both.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor, NumpyTensor, filled
from bridge.core.text import counted, folded_lines, listed
from bridge.core.values import Pickled
from bridge.core.views import UnitAxes
from bridge.formats.codec import same_value
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.deepspeed.contents import Contents
from bridge.trainers.deepspeed.flat import partition_length
from bridge.trainers.deepspeed.folders import MODEL_STATES, UNIVERSAL, rank_model_states
from bridge.trainers.deepspeed.optimizer import MOMENTS, STEP, loss_scaling_in
from bridge.trainers.deepspeed.universal import MASTER, OPTIMIZER_STATE, TENSOR
from bridge.trainers.deepspeed.weights import module_for

_SUB_GROUP_SIZE = 10**9  # DeepSpeed's default
_KEPT = ("zero_stage", "clip_grad", "partition_count", "ds_version", "universal_checkpoint_info")


def universal_files(like: Contents, tree: Mapping[str, Any]) -> dict[str, Any]:
    """What each torch.save file holds, by its name in the tag folder."""
    model = tree[MODEL]
    groups = tree[OPTIMIZER]["param_groups"]
    state = tree[OPTIMIZER].get("state", {})
    files: dict[str, Any] = {}
    for name in _trained(groups):
        values = {MASTER: model[name], **state.get(name, {})}
        for key, value in values.items():
            content = value if key == STEP else _wrapped(name, key, value, model[name])
            files[f"{UNIVERSAL}/{name}/{key}.pt"] = content
    files[f"{UNIVERSAL}/{OPTIMIZER_STATE}"] = _optimizer_state(like, tree)
    files[MODEL_STATES] = _model_states(like, tree)
    files[rank_model_states(0)] = _with_placeholders(like, files[MODEL_STATES])
    return files


def universal_notes(like: Contents) -> list[str]:
    """How to resume from the output, and what DeepSpeed does not take from it."""
    notes = ['The output is a universal checkpoint. Resume with "checkpoint": {"load_universal": true} in the config.']
    if like.states.is_shuffled:
        notes.append("Turn round_robin_gradients off to resume. With it, DeepSpeed scrambles a universal checkpoint.")
    if not isinstance(like.optimizer, Mapping):
        return notes
    groups = like.optimizer["param_groups"]
    frozen = _frozen(like, like.model, groups)
    if frozen:
        notes.append(
            f"DeepSpeed loads no frozen parameter from a universal checkpoint. {listed(folded_lines(frozen))} will be "
            f"as the training script makes them, though {MODEL_STATES} has their values."
        )
    if not like.optimizer["state"]:
        notes.append("If the optimizer has no state, as like's has none, resume at stage 1 or 2. Stage 3 needs some.")
    if any(slots.keys() != {STEP, *MOMENTS} for slots in like.optimizer["state"].values()):
        notes.append("Resume at stage 1 or 2. Stage 3 loads only Adam's two moments from a universal checkpoint.")
    elif "lr" not in _shared_settings(groups):
        notes.append(
            "At stage 3, DeepSpeed loads only the settings that all groups share from a universal checkpoint. The "
            "groups' learning rates differ, so have the training script set them before its first step."
        )
    return notes + _small_group_notes(like, groups)


def _small_group_notes(like: Contents, groups: list[Mapping[str, Any]]) -> list[str]:
    """Warn of each group of which the last of like's ranks would hold only padding, at stage 1 or 2."""
    ranks = like.states.entries.get("dp_world_size") or 1
    shapes = like.states.trained
    notes = []
    for index, group in enumerate(groups):
        elements = sum(math.prod(shapes[name]) for name in group["params"])
        if 0 < elements <= (ranks - 1) * partition_length(elements, ranks):
            notes.append(
                f"Group {index} has {counted(elements, 'element')}, so the last of {ranks} ranks gets none, and stages "
                "1 and 2 then fail to load a universal checkpoint. Resume on fewer ranks, or at stage 3."
            )
    return notes


def _trained(groups: list[Mapping[str, Any]]) -> list[str]:
    return [name for group in groups for name in group["params"]]


def _frozen(like: Contents, model: Mapping[str, Any], groups: list[Mapping[str, Any]]) -> list[str]:
    """The parameters that are not trained, each under its first name."""
    others = {*_trained(groups), *like.states.buffers, *like.states.owners}
    return [name for name, leaf in model.items() if isinstance(leaf, LazyTensor) and name not in others]


def _wrapped(name: str, key: str, value: Any, weight: LazyTensor) -> dict[str, Any]:
    if not isinstance(value, LazyTensor) or value.shape != weight.shape:
        raise BridgeError(
            f"The optimizer's {key} for {name} is {value!r}. A universal checkpoint holds only the step, and slots of "
            "the parameter's shape. Write an ordinary checkpoint, with no like."
        )
    if not value.shape:  # stages 1 and 2 cut each tensor along its first axis, so it needs one
        value = UnitAxes(value, (1,))
    return {TENSOR: value, "cat_dim": 0}


def _sizes(model: Mapping[str, Any], names: list[str]) -> OrderedDict[str, Pickled]:
    return OrderedDict((name, Pickled("torch.Size", (model[name].shape,))) for name in names)


def _model_states(like: Contents, tree: Mapping[str, Any]) -> dict[str, Any]:
    """The model states of stage 2, with one flat tensor for each group."""
    groups = tree[OPTIMIZER]["param_groups"]
    module = module_for(like, tree[MODEL])
    for name in like.states.tied_buffers:  # the loader fails on any name of a buffer but its first
        module.pop(name, None)
    frozen = _frozen(like, module, groups)
    return {
        **like.states.entries_for(tree),
        "module": module,
        "optimizer": None,
        "param_shapes": [_sizes(module, group["params"]) for group in groups],
        "shared_params": {name: owner for name, owner in like.states.owners.items() if owner in module},
        "frozen_param_shapes": _sizes(module, frozen),
        "frozen_param_fragments": OrderedDict((name, module[name]) for name in frozen),
    }


def _with_placeholders(like: Contents, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The model states of stage 3, which do not repeat the parameters."""
    module = copy.copy(entries["module"])
    for name, leaf in module.items():
        if isinstance(leaf, LazyTensor) and name not in like.states.buffers:
            module[name] = filled((0,), leaf.dtype)
    return {**entries, "module": module, "frozen_param_shapes": None, "frozen_param_fragments": None}


def _optimizer_state(like: Contents, tree: Mapping[str, Any]) -> dict[str, Any]:
    groups = tree[OPTIMIZER]["param_groups"]
    return {
        "ds_version": like.states.entries.get("ds_version"),
        **{key: like.wrapper[key] for key in _KEPT if key in like.wrapper},
        **loss_scaling_in(tree),
        "param_groups": [{**group, "params": [index]} for index, group in enumerate(groups)],
        "optimizer_state_dict": _for_stage_3(like, tree),
    }


def _for_stage_3(like: Contents, tree: Mapping[str, Any]) -> dict[str, Any]:
    """The step and the settings, in a form that stage 3 resumes rightly from.

    It gives the first group's settings to every group. So only those that all share are here, and each group keeps
    the others, such as its weight decay, as the training script has set them.

    It also gives one step tensor to all its flat tensors, which torch would then count up once for each. Only for a
    fused optimizer does it convert the step to float32, and that gives each its own.
    """
    groups = tree[OPTIMIZER]["param_groups"]
    settings = _shared_settings(groups)
    step = _only_step(tree[OPTIMIZER].get("state", {}))
    if isinstance(step, LazyTensor) and "fused" in settings and _may_have_sub_groups(like, tree):
        settings |= {"fused": True, "foreach": None}
        step = NumpyTensor(np.array(number(step) or 0, np.float64))
    return {
        "state": {} if step is None else {0: {STEP: step}},
        "param_groups": [{**settings, "params": [index]} for index in range(len(groups))],
    }


def _shared_settings(groups: list[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = groups
    return {key: value for key, value in first.items() if all(_is_same(value, other.get(key)) for other in others)}


def _is_same(one: Any, other: Any) -> bool:
    if number(one) is None:
        return same_value(one, other)
    return number(one) == number(other)


def _only_step(state: Mapping[str, Mapping[str, Any]]) -> Any:
    steps = {number(slots[STEP]): name for name, slots in state.items() if STEP in slots}
    if len(steps) > 1:
        (one, first), (other, second), *_ = steps.items()
        raise BridgeError(f"{first} is at step {one} and {second} at step {other}, and ZeRO has one step for all.")
    return next((state[name][STEP] for name in steps.values()), None)


def _may_have_sub_groups(like: Contents, tree: Mapping[str, Any]) -> bool:
    """Whether stage 3 has more than one flat tensor, on some number of ranks."""
    groups = tree[OPTIMIZER]["param_groups"]
    elements = sum(tree[MODEL][name].box.size for name in _trained(groups))
    size = number(like.states.setting("zero_optimization", "sub_group_size")) or _SUB_GROUP_SIZE
    return len(groups) > 1 or elements > size

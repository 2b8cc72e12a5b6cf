"""Reads a universal checkpoint, which has a file for each parameter's master weight and for each of its slots."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, Damaged, Unfinished
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.values import Refused
from bridge.optimizers.algorithms import identify
from bridge.trainers.deepspeed import one_save
from bridge.trainers.deepspeed.contents import Contents
from bridge.trainers.deepspeed.flat import Flat
from bridge.trainers.deepspeed.folders import MODEL_STATES, UNIVERSAL, Tag, not_read, rank_model_states
from bridge.trainers.deepspeed.model_states import ModelStates
from bridge.trainers.deepspeed.optimizer import MOMENTS, STEP, loss_scaling_in, named_groups, own_copy
from bridge.trainers.deepspeed.rank_states import read_frozen

OPTIMIZER_STATE = "optimizer_state.pt"
MASTER = "fp32"
TENSOR = "param"  # its key in a file, unless the file is of stage 3 and has the tensor alone


def read_universal(tag: Tag, states: ModelStates) -> Contents:
    """The step in this folder."""
    wrapper = tag.files.tree(tag.path(UNIVERSAL, OPTIMIZER_STATE))
    groups = named_groups(wrapper["param_groups"], states)
    masters = {name: _tensor(tag, name, MASTER, shape) for name, shape in states.trained.items()}
    if states.is_shuffled and not one_save.module_is_rounded(states, masters):
        raise BridgeError(
            f"The master weights in {tag.location} are not its model's: ds_to_universal scrambles a run that has "
            "round_robin_gradients. Convert the ZeRO checkpoint that it was made from."
        )
    state = _state(tag, groups, states.trained, wrapper)
    optimizer = _lost_slots(tag, groups, state) or {"state": state, "param_groups": groups}

    is_stage_3 = states.location.name != MODEL_STATES
    frozen: dict[str, Any] = {}
    if is_stage_3 and _has_step_files(tag, masters):
        raise Unfinished(tag.location, f"{MODEL_STATES} is missing")
    if is_stage_3:
        frozen, notes = read_frozen(tag, states, wrapper["partition_count"])
    else:
        notes = []
        # These only repeat `module`: for a loader at stage 3, and for each name that the optimizer lacks.
        copies = [tag.path(UNIVERSAL, name, f"{MASTER}.pt") for name in states.module if name not in masters]
        tag.files.claim(tag.path(rank_model_states(0)), *copies)
    notes += one_save.check_same_step(states, masters, optimizer)
    return Contents(
        states=states,
        model=states.model(masters | frozen, has_placeholders=is_stage_3),
        optimizer=optimizer,
        wrapper=wrapper,
        beside=loss_scaling_in(wrapper),
        notes=notes,
    )


def _has_step_files(tag: Tag, names: Iterable[str]) -> bool:
    """Whether it has the steps where stages 1 and 2 look for them. ds_to_universal writes none for stage 3."""
    return any(STEP in _slots_of(tag, name) for name in names)


def _state(tag: Tag, groups: list[dict], shapes: Mapping[str, Shape], wrapper: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter's slots. One that others in its group have, or one of Adam's that any has, must be there."""
    found = {name: _slots_of(tag, name) for name in shapes}
    everywhere = {STEP, *MOMENTS}.intersection(key for keys in found.values() for key in keys)
    shared_step = wrapper.get("optimizer_state_dict", {}).get("state", {}).get(0, {}).get(STEP)
    state: dict[str, Any] = {}
    for group in groups:
        keys = everywhere.union(*(found[name] for name in group["params"]))
        if not keys:
            continue
        for name in group["params"]:
            slots = state[name] = {}
            if STEP in keys:
                slots[STEP] = tag.files.tree(tag.path(UNIVERSAL, name, f"{STEP}.pt"))
            elif shared_step is not None:
                slots[STEP] = own_copy(shared_step)
            slots |= {key: _tensor(tag, name, key, shapes[name]) for key in sorted(keys - {STEP})}
        group_steps = {number(state[name].get(STEP)) for name in group["params"]}
        if len(group_steps) > 1:
            raise Damaged(tag.location, "the parameters of one group are at different steps")
    steps = {number(slots.get(STEP)) for slots in state.values()}
    if shared_step is not None and steps and number(shared_step) not in steps:
        raise Damaged(tag.location, f"{UNIVERSAL}/{OPTIMIZER_STATE} is at another step than the parameters")
    return state


def _lost_slots(tag: Tag, groups: list[dict], state: Mapping[str, Mapping[str, Any]]) -> Refused | None:
    """A refusal if the groups' settings call for a slot that no parameter has a file for."""
    for group in groups:
        slots = next((state[name] for name in group["params"] if name in state), None)
        if slots is None:
            continue
        try:
            required = identify(group, slots).required(group)
        except BridgeError:  # nothing tells which slots an unknown optimizer needs
            continue
        lost = [f"{key}.pt" for key in required if key not in slots]
        if lost:
            return Refused(
                f"has no {listed(lost)} in {tag.location}. Either those files are lost, or ds_to_universal left them "
                "out, since it takes only Adam's two moments. Convert the ZeRO checkpoint that it was made from"
            )
    return None


def _slots_of(tag: Tag, name: str) -> set[str]:
    files = (tag.location / UNIVERSAL / name).names("[!.]*.pt")
    return {file.removesuffix(".pt") for file in files} - {MASTER}


def _tensor(tag: Tag, name: str, key: str, shape: Shape) -> LazyTensor:
    path = tag.path(UNIVERSAL, name, f"{key}.pt")
    saved = tag.files.tree(path)
    if isinstance(saved, Mapping):
        if saved.get("vocab_tensor") or saved.get("is_expert_param"):
            raise not_read(tag.location, f"a padded vocabulary or a mixture of experts ({name})")
        saved = saved[TENSOR]
    if isinstance(saved, LazyTensor) and saved.shape == shape:
        return saved
    if isinstance(saved, LazyTensor) and saved.shape != (math.prod(shape),):
        raise Damaged(tag.files.location / path, f"it has {saved!r}, and the parameter's shape is {list(shape)}")
    return Flat([saved], tag.files.location / path, name).cut_by_parameter({name: shape})[name]

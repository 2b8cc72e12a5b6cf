"""Reads and lays out what DeepSpeed saves without ZeRO: one file, with an optimizer that is keyed by index."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers import param_names as naming
from bridge.trainers.deepspeed.contents import Contents
from bridge.trainers.deepspeed.folders import not_read
from bridge.trainers.deepspeed.model_states import ModelStates
from bridge.trainers.deepspeed.optimizer import with_decay_stated
from bridge.trainers.deepspeed.weights import module_for

# In bf16 and fp16, a wrapper saves these two, and its loss scale.
_INNER = "optimizer_state_dict"
_MASTERS = "fp32_groups"
_SCALING = "loss_scaler"


def read_unpartitioned(states: ModelStates, param_names: Sequence[str]) -> Contents:
    """The step in this file. `param_names` are the user's, if any."""
    saved = states.entries.get("optimizer")
    contents = Contents(states=states, model=dict(states.module), optimizer=None, wrapper={}, beside={})
    if saved is None:
        return contents
    if _INNER in saved:
        if _MASTERS not in saved:
            raise not_read(states.location.parent, "FusedAdam in 16 bits and no ZeRO, which records no names or shapes")
        contents.wrapper = saved
        contents.beside[_SCALING] = {key: value for key, value in saved.items() if key not in (_INNER, _MASTERS)}
    optimizer = saved.get(_INNER, saved)
    groups = [with_decay_stated(group, states) for group in optimizer["param_groups"]]
    optimizer = {**optimizer, "param_groups": groups}
    masters = [master for group in saved.get(_MASTERS, ()) for master in group]

    names = param_names or naming.recorded_names(optimizer, states.module)
    if not names:
        contents.optimizer = optimizer
        contents.notes.append(f"The optimizer in {states.location} is keyed by index. {naming.ASK}.")
        if masters:
            contents.beside[_MASTERS] = saved[_MASTERS]
            contents.notes.append(f"Without those names, the model is the rounded copy of the weights in {_MASTERS}.")
        return contents
    contents.optimizer = naming.by_name(optimizer, names, states.module, states.location)
    if masters:
        replaced = dict(zip(map(states.module.get, names), masters, strict=True))
        for name, leaf in states.module.items():
            if isinstance(leaf, LazyTensor) and leaf in replaced:
                contents.model[name] = _fitting(replaced[leaf], leaf, name)
    return contents


def unpartitioned_entries(like: Contents, tree: Mapping[str, Any]) -> dict[str, Any]:
    """What the one file holds for a whole `tree`."""
    if _MASTERS in like.beside:
        raise BridgeError(
            f"{like.states.location} does not name the master weights that it resumes from. {naming.ASK}."
        )
    entries = like.states.entries_for(tree)
    entries["module"] = module_for(like, tree[MODEL])
    if OPTIMIZER not in tree:
        return entries
    entries["optimizer"] = naming.by_index(tree[OPTIMIZER])
    if like.wrapper:
        masters = [[tree[MODEL][name] for name in group["params"]] for group in tree[OPTIMIZER]["param_groups"]]
        entries["optimizer"] = {**tree[_SCALING], _INNER: entries["optimizer"], _MASTERS: masters}
    return entries


def _fitting(master: LazyTensor, weight: LazyTensor, name: str) -> LazyTensor:
    if master.shape != weight.shape:
        raise BridgeError(f"{name} is {weight!r}, and the master weight in its place is {master!r}. {naming.ASK}.")
    return master

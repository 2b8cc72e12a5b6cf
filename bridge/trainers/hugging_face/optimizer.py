"""A run's optimizer, which FSDP keys by name, and all else by index."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError
from bridge.core.scalars import number
from bridge.core.text import listed
from bridge.core.values import raise_faults
from bridge.optimizers import schedulers
from bridge.optimizers.torch_form import unwrapped
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.hugging_face.architecture import Unknown
from bridge.trainers.hugging_face.saved_state import SavedState
from bridge.trainers.param_names import ASK, by_index, by_name, indices, recorded_names, with_members_of
from bridge.trainers.parts import Part, dcp_part, torch_part

ACCELERATES_FILE = "optimizer.bin"
FSDP_OPTIMIZER_FOLDER = "optimizer_0"
_IN_FOLDER = "optimizer"  # the one key of that folder


def no_order(reason: str) -> Callable[[Mapping[str, Any]], list[str]]:
    """The `order` of a folder that does not show it, for this reason."""

    def order(optimizer: Mapping[str, Any]) -> list[str]:
        raise Unknown(reason)

    return order


class Naming(NamedTuple):
    """What a folder's weights tell of its optimizer's parameters.

    Attributes:
        order: Gives an optimizer's names in the order of its groups, or raises `Unknown`.
        respell: From a name that the user gave to its key in "model".
    """

    order: Callable[[Mapping[str, Any]], list[str]] = no_order("the folder does not record their order")
    respell: Callable[[str], str] = str


def add_optimizer(state: SavedState, name: str, given: Sequence[str], naming: Naming) -> None:
    """Add the optimizer in the file or folder of this name, keyed by name if its names are known or `given`."""
    where = state.location / name
    optimizer = state.files.tree(name)
    if name == FSDP_OPTIMIZER_FOLDER and list(optimizer) == [_IN_FOLDER]:
        optimizer = {"state": {}, **optimizer[_IN_FOLDER]}
    if not isinstance(optimizer, Mapping) or not {"state", "param_groups"} <= optimizer.keys():
        raise BridgeError(
            f"{where} is not a torch optimizer's state dict, with state and param_groups. Name one of the folder's "
            f"parts by itself: {listed(sorted(state.names), 10)}."
        )
    raise_faults(optimizer["param_groups"])

    is_indexed = not all(isinstance(key, str) for key in indices(optimizer))
    if is_indexed:
        try:
            optimizer = by_name(optimizer, _names(state, optimizer, given, naming), state.tree[MODEL], where)
        except Unknown as reason:
            state.notes.append(f"{where} is keyed by index, and its parameters are not named, since {reason}. {ASK}.")
        except BridgeError as error:
            error.args += tuple(state.notes)  # they say why the weights may not have the live model's names
            raise
    state.add({OPTIMIZER: optimizer}, partial(_layout, name=name, like=optimizer, is_indexed=is_indexed), OPTIMIZER)


def steps_taken(optimizer: Any) -> int | None:
    """How often an optimizer has stepped, if it keeps count."""
    if not isinstance(optimizer, Mapping):
        return None
    holders = [*optimizer.get("state", {}).values(), *optimizer.get("param_groups", ())]
    steps = [number(holder.get("step")) for holder in holders if isinstance(holder, Mapping)]
    return max((int(step) for step in steps if step is not None), default=None)


def rates_differ(optimizer: Mapping[str, Any], scheduler: Mapping[str, Any]) -> bool:
    """Whether the groups' rates are not those that the scheduler last gave them."""
    rates = [number(group.get("lr")) for group in optimizer["param_groups"]]
    pairs = zip(rates, schedulers.last_rates(scheduler), strict=False)
    return any(None not in pair and not math.isclose(*pair, rel_tol=1e-6) for pair in pairs)


def _names(state: SavedState, optimizer: Mapping[str, Any], given: Sequence[str], naming: Naming) -> list[str]:
    model = state.tree[MODEL]
    recorded = recorded_names(optimizer, model)
    if not given:
        return recorded or naming.order(optimizer)

    wrapped = {unwrapped(key): key for key in model}
    respelled = [naming.respell(name) for name in given]
    names = [name if name in model else wrapped.get(unwrapped(name), name) for name in respelled]
    try:
        known = recorded or naming.order(optimizer)
    except Unknown:
        return names
    if names != known:
        state.notes.append(f"Sections(param_names=...) is used, and is not the order that {state.location} suggests.")
    return names


def _layout(tree: Any, name: str, like: Mapping[str, Any], is_indexed: bool) -> dict[str, Part]:
    optimizer = _in_order_of(like, tree[OPTIMIZER])
    if name == FSDP_OPTIMIZER_FOLDER:
        return {name: dcp_part({_IN_FOLDER: optimizer})}
    return {name: torch_part(by_index(optimizer) if is_indexed else optimizer)}


def _in_order_of(like: Mapping[str, Any], optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """torch pairs a saved group with a live one by position, and so it does with their parameters."""
    groups = optimizer.get("param_groups", [])
    wanted = [group["params"] for group in like["param_groups"]]
    members = [set(group.get("params", ())) if group else None for group in groups]
    if members != list(map(set, wanted)) or not optimizer.get("state", {}).keys() <= set(indices(like)):
        raise BridgeError(
            "The optimizer's groups do not have the parameters that like's have, so the run would not resume rightly. "
            f"Use Keep to take {OPTIMIZER}.param_groups from like."
        )
    if like["state"] and not optimizer.get("state"):
        raise BridgeError(f"The run would resume with a fresh optimizer. Do not leave out {OPTIMIZER}.state.")
    in_order = [with_members_of(own, group) for own, group in zip(like["param_groups"], groups, strict=True)]
    return {"state": {}, **optimizer, "param_groups": in_order}

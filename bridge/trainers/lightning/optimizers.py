"""Lightning's list of optimizers, with names for their parameters and back as it loads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.text import counted, listed
from bridge.core.values import raise_faults
from bridge.trainers.param_names import ASK, by_name, indices, recorded_names, with_members_of

State = Mapping[str, Any]  # an optimizer's state dict


@dataclass(frozen=True)
class Optimizer:
    """One optimizer, as it is `saved` and as the whole state has it, `named` if its names are known."""

    saved: State
    named: State

    @property
    def lacks_names(self) -> bool:
        """Whether it is still keyed by index."""
        return not _has_names(self.named)

    def as_saved(self, state: State) -> dict[str, Any]:
        """`state` with the saved keys, in their order: a loader pairs them with its parameters by position alone."""
        groups = state.get("param_groups", ())
        members = [set(group.get("params", ())) for group in groups]
        if members != [set(group["params"]) for group in self.named["param_groups"]]:
            raise BridgeError("The optimizer's groups have other parameters than like's, so Lightning cannot load it.")
        slots = state.get("state", {})
        saved_keys = dict(zip(indices(self.named), indices(self.saved), strict=True))
        stray = [str(key) for key in slots if key not in saved_keys]
        if stray:
            raise BridgeError(f"The optimizer has state for {listed(stray)}, and like's has no such parameter.")
        return {
            **state,
            "state": {saved_keys[key]: slots[key] for key in slots},
            "param_groups": list(map(with_members_of, self.saved["param_groups"], groups)),
        }


def read(
    states: Sequence[State], model: Mapping[str, Any], given: Sequence[str], where: object
) -> tuple[list[Optimizer], list[str]]:
    """The optimizers, and warnings of their names. The `given` names are those of all of them, one after another."""
    states = [_with_all_keys(state) for state in states]
    sizes = [0 if _has_names(state) else len(indices(state)) for state in states]
    if given and any(sizes) and len(given) != sum(sizes):
        raise BridgeError(f"{where} has {counted(sum(sizes), 'parameter')}, and there are {len(given)} names. {ASK}.")
    optimizers = []
    notes = []
    for position, (state, size) in enumerate(zip(states, sizes, strict=True)):
        start = sum(sizes[:position])
        names = list(given[start : start + size])
        recorded = None
        if size:
            recorded = recorded_names(state, model) or _names_in_submodule(state, model)
        if recorded and (not names or set(names) == set(recorded)):
            if names and names != recorded:
                notes.append("Sections(param_names=...) disagrees with the optimizer's own names, which were used.")
            names = recorded
        named = by_name(state, names, model, where) if names else state
        optimizers.append(Optimizer(state, named))
    if any(optimizer.lacks_names for optimizer in optimizers):
        notes.append(f"The optimizer of {where} stays keyed by index, since Lightning does not record names. {ASK}.")
    return optimizers, notes


def _names_in_submodule(state: State, model: Mapping[str, Any]) -> list[str] | None:
    """The full names for an optimizer of `self.net.named_parameters()`, if only one submodule has them all."""
    names = [name for group in state["param_groups"] for name in group.get("param_names", ())]
    if len(set(names)) != len(indices(state)):
        return None
    prefixes = [key.removesuffix(names[0]) for key in model if str(key).endswith(f".{names[0]}")]
    fitting = [prefix for prefix in prefixes if all(prefix + name in model for name in names)]
    return [fitting[0] + name for name in names] if len(fitting) == 1 else None


def _has_names(state: State) -> bool:
    return all(isinstance(key, str) for key in indices(state))


def _with_all_keys(state: Any) -> State:
    """DCP stores nothing for an empty `state`."""
    groups = state.get("param_groups") if isinstance(state, Mapping) else None
    raise_faults(groups)
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) and "params" in group for group in groups):
        raise BridgeError("Its optimizer's state has no param_groups that list parameters. Read it without whole.")
    return {"state": {}, **state}

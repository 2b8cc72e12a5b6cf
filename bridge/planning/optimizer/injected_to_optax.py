"""Fills the values of `optax.inject_hyperparams` from torch's groups."""

import math
from collections.abc import Collection, Sequence

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import KeyPath
from bridge.optimizers.algorithms import Setting
from bridge.planning.builder import has_value, number
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.hyperparameters import (
    DECAY,
    INITIAL,
    MASK_NOTE,
    NEUTRAL,
    decay_note,
    doubt_about,
    not_injected,
    rounded,
    setting_for,
)
from bridge.planning.optimizer.notes import add_note
from bridge.planning.optimizer.optax_form import OptaxState
from bridge.planning.optimizer.torch_form import Group, TorchState, shared


class FromGroups:
    """Gives each injected hyperparameter torch's value, and warns of what only one side has."""

    def __init__(self, context: PlanContext, state: TorchState, template: OptaxState) -> None:
        assert context.target
        self._context, self._target, self._state, self._template = context, context.target, state, template
        self._injected: dict[Group, set[Setting]] = {}

    def fill(self, bare: KeyPath, owners: Sequence[str]) -> None:
        """Plan the hyperparameter at `bare`, which serves the torch parameters `owners`."""
        path = self._template.scalars[bare]
        wanted = self._target.leaves[path]
        algorithm = self._state.algorithm(owners[0])
        setting = setting_for(self._template, bare, algorithm)
        groups = {owner: self._state.settings(owner) or {} for owner in owners}
        values = {owner: setting.read(group) for owner, group in groups.items()}
        doubt = doubt_about(self._template, bare, algorithm, number(wanted))
        if doubt and any(value is not None for value in values.values()):
            if has_value(wanted):
                return self._in_doubt(path, setting, values.values(), doubt)
            note = f"{self._target.name(path)} is abstract in like, so it gets torch's {setting.key}, but {doubt}."
            add_note(self._context, note)
        if setting == DECAY and any(values.values()) and not all(values.values()):
            values = {owner: value for owner, value in values.items() if value}
            if not self._template.has_mask(bare[:-2]):
                add_note(self._context, MASK_NOTE)
        if (value := shared(values, setting.key)) is None:
            return self._without_setting(str(bare[-1]), path)
        for owner in owners:
            if group := self._state.parameters[owner].group:
                self._injected.setdefault(group, set()).add(setting)

        if setting.caveat:
            add_note(self._context, setting.caveat)
        if value and setting == DECAY:
            for owner in values:
                if caveat := decay_note(self._template, bare, algorithm, groups[owner]):
                    add_note(self._context, caveat)
        if not math.isclose(held := rounded(value, wanted), value, rel_tol=1e-6):
            name = self._target.name(path)
            note = f"{name} is {wanted.dtype}, which turns torch's {value} into {held}. Make it float32 in like."
            add_note(self._context, note)
        if isinstance(wanted, LazyTensor) and dtypes.is_float(wanted.dtype):
            value = float(value)
        return self._context.builder.derive(path, value, "from param_groups")

    def _in_doubt(self, path: KeyPath, setting: Setting, values: Collection[float | None], doubt: str) -> None:
        wanted = self._target.leaves[path]
        if number(wanted) or any(values):
            theirs = listed(list(dict.fromkeys(map(str, values))))
            note = (
                f"{self._target.name(path)} keeps its value from like, and does not get torch's {setting.key} "
                f"({theirs}): {doubt}. If they are the same setting, set it in like."
            )
            add_note(self._context, note)
        return self._context.builder.keep(path, "it may not be torch's setting")

    def _without_setting(self, field: str, path: KeyPath) -> None:
        builder, wanted, neutral = self._context.builder, self._target.leaves[path], NEUTRAL.get(field)
        if has_value(wanted):
            if field not in INITIAL and (neutral is None or number(wanted) != neutral):
                name = self._target.name(path)
                add_note(self._context, f"{name} keeps its value from like: torch's optimizer has no such setting.")
            return builder.keep(path, "torch has no such setting")
        if neutral is None:
            raise BridgeError("torch's optimizer has no such setting. Give it a value in like, where it is abstract.")
        return builder.derive(path, neutral, "torch has no such setting")

    def note_the_rest(self) -> None:
        """Where some of a group's settings were injected, name those that were not."""
        members = {parameter.group: name for name, parameter in self._state.parameters.items()}
        for group, injected in self._injected.items():
            if left := not_injected(group, self._state.algorithm(members[group]), injected):
                note = (
                    f"like's injected hyperparameters have no place for torch's {listed(left, most=12)}. The "
                    "transformation must have the same built in, as to_optax's has."
                )
                add_note(self._context, note)

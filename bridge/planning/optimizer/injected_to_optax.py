"""Fills the values of `optax.inject_hyperparams` from torch's groups."""

import math
from collections.abc import Collection, Mapping, Sequence

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import KeyPath
from bridge.optimizers import hyperparameters
from bridge.optimizers.algorithm import DECAY, Algorithm, Setting
from bridge.optimizers.hyperparameters import INITIAL, MASK_NOTE, NEUTRAL
from bridge.optimizers.optax_form import OptaxState, injection_of
from bridge.optimizers.torch_form import Group, TorchState, shared
from bridge.planning.builder import has_value
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.notes import add_note


class FromGroups:
    """Gives each injected hyperparameter torch's value, and warns of what only one side has."""

    def __init__(self, context: PlanContext, state: TorchState, template: OptaxState) -> None:
        assert context.target
        self._context = context
        self._target = context.target
        self._state = state
        self._template = template
        self._injected: dict[Group, set[Setting]] = {}

    def fill(self, bare: KeyPath, owners: Sequence[str]) -> None:
        """Plan the hyperparameter at `bare`, which serves the torch parameters `owners`."""
        path = self._template.scalars[bare]
        wanted = self._target.leaves[path]
        algorithm = self._state.algorithm(owners[0])
        setting = hyperparameters.setting_for(self._template, bare, algorithm)
        values = {owner: setting.read(self._state.settings(owner)) for owner in owners}

        doubt = hyperparameters.doubt_about(self._template, bare, algorithm, number(wanted))
        if doubt and any(value is not None for value in values.values()):
            if has_value(wanted):
                self._keep_in_doubt(path, setting, values.values(), doubt)
                return
            name = self._target.name(path)
            self._note(f"{name} is abstract in like, so it gets torch's {setting.key}, but {doubt}.")
        if setting == DECAY:
            values = self._without_exempt(bare, values)
        value = shared(values, setting.key)
        if value is None:
            self._fill_without_setting(str(bare[-1]), path)
            return
        self._record(owners, setting)
        if setting.caveat:
            self._note(setting.caveat)
        if value and setting == DECAY:
            self._note_kind_of_decay(bare, algorithm, values)
        self._put(path, value)

    def note_the_rest(self) -> None:
        """Where some of a group's settings were injected, name those that were not."""
        members = {parameter.group: name for name, parameter in self._state.parameters.items()}
        for group, injected in self._injected.items():
            algorithm = self._state.algorithm(members[group])
            left = hyperparameters.not_injected(group, algorithm, injected)
            if left:
                self._note(
                    f"like's injected hyperparameters have no place for torch's {listed(left, most=12)}. The "
                    "transformation must have the same built in, as to_optax's has."
                )

    def _note(self, note: str) -> None:
        add_note(self._context, note)

    def _record(self, owners: Sequence[str], setting: Setting) -> None:
        for owner in owners:
            group = self._state.parameters[owner].group
            if group:
                self._injected.setdefault(group, set()).add(setting)

    def _without_exempt(self, bare: KeyPath, decays: dict[str, float | None]) -> dict[str, float | None]:
        """If only some parameters decay, the others are taken to be masked."""
        if all(decays.values()) or not any(decays.values()):
            return decays
        if not self._template.has_mask(injection_of(bare)):
            self._note(MASK_NOTE)
        return {owner: decay for owner, decay in decays.items() if decay}

    def _note_kind_of_decay(self, bare: KeyPath, algorithm: Algorithm, decays: Mapping[str, float | None]) -> None:
        for owner in decays:
            note = hyperparameters.decay_note(self._template, bare, algorithm, self._state.settings(owner))
            if note:
                self._note(note)

    def _put(self, path: KeyPath, value: float) -> None:
        wanted = self._target.leaves[path]
        held = hyperparameters.rounded(value, wanted)
        if not math.isclose(held, value, rel_tol=1e-6):
            name = self._target.name(path)
            self._note(f"{name} is {wanted.dtype}, which turns torch's {value} into {held}. Make it float32 in like.")
        if isinstance(wanted, LazyTensor) and dtypes.is_float(wanted.dtype):
            value = float(value)
        self._context.builder.derive(path, value, "from param_groups")

    def _keep_in_doubt(self, path: KeyPath, setting: Setting, values: Collection[float | None], doubt: str) -> None:
        if number(self._target.leaves[path]) or any(values):
            distinct = dict.fromkeys(map(str, values))
            self._note(
                f"{self._target.name(path)} keeps its value from like, and does not get torch's {setting.key} "
                f"({listed(list(distinct))}): {doubt}. If they are the same setting, set it in like."
            )
        self._context.builder.keep(path, "it may not be torch's setting")

    def _fill_without_setting(self, field: str, path: KeyPath) -> None:
        wanted = self._target.leaves[path]
        neutral = NEUTRAL.get(field)
        if has_value(wanted):
            is_neutral = neutral is not None and number(wanted) == neutral
            if field not in INITIAL and not is_neutral:
                name = self._target.name(path)
                self._note(f"{name} keeps its value from like: torch's optimizer has no such setting.")
            self._context.builder.keep(path, "torch has no such setting")
        elif neutral is None:
            raise BridgeError("torch's optimizer has no such setting. Give it a value in like, where it is abstract.")
        else:
            self._context.builder.derive(path, neutral, "torch has no such setting")

"""The settings in torch's groups, and those that `optax.inject_hyperparams` keeps in Optax's state."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.globs import glob_for
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import Index, Path, dotted
from bridge.mapping.crossing import Crossing
from bridge.mapping.draft import number
from bridge.mapping.optimizers import traces
from bridge.mapping.optimizers.algorithms import Algorithm, Setting
from bridge.mapping.optimizers.optax_form import OptaxState
from bridge.mapping.optimizers.torch_form import Group, TorchState

DECAY = Setting("weight_decay")
RATE = Setting("lr")
# Optax's settings that torch lacks, with the values at which they do nothing.
NEUTRAL = {"eps_root": 0.0, "initial_scale": 0.0, "decay_offset": 0}
INITIAL = ("initial_scale", "initial_accumulator_value")  # these act only on a state that has taken no step
MASK_NOTE = (
    "Some of torch's groups have no weight_decay, and Optax's state has one weight_decay for all. It was paired with "
    "the groups that have one, which is right only if the transformation masks the others."
)
COUPLED_NOTE = (
    "torch's optimizer adds its weight_decay to the gradient, and optax.adamw does not. The value was carried over, "
    "which is right only if the transformation applies add_decayed_weights before its moments."
)


def unknown_notes(state: TorchState) -> list[str]:
    """Warnings of the keys in torch's groups that their algorithms do not have."""
    notes: dict[str, None] = {}
    algorithms = {parameter.group: state.algorithm(name) for name, parameter in state.parameters.items()}
    for group, algorithm in algorithms.items():
        for key in algorithm.unknown(group.values) if group else ():
            assert group
            glob = f"{glob_for(dotted((*group.root, 'param_groups')))}.*.{glob_for(str(key))}"
            note = (
                f"param_groups has {key}, which is no setting of {algorithm.name} and was not carried over. If the "
                f"trainer acts on it, do the same in Optax. If not, leave it out with {option('exclude', glob)}."
            )
            notes[note] = None
    return list(notes)


def setting_for(state: OptaxState, bare: Path, algorithm: Algorithm) -> Setting:
    """Where torch keeps an injected hyperparameter. One that Optax has no name for may go by torch's."""
    name = str(bare[-1])
    if name == "decay" and {slot.field for slot in state.scope(bare[:-1])} == {traces.FIELD}:
        return Setting("momentum")  # of optax.trace
    return algorithm.hyperparameters.get(name, Setting(name))


def is_coupled(setting: Setting, group: Mapping[str, Any]) -> bool:
    return setting == DECAY and group.get("decoupled_weight_decay") is False


def rounded(value: float, like: Any) -> float:
    """`value` as the leaf `like` would hold it."""
    if isinstance(like, LazyTensor) and dtypes.is_float(like.dtype):
        return float(np.asarray(value, like.dtype))
    return value


def not_injected(group: Group, algorithm: Algorithm, injected: Collection[Setting]) -> list[str]:
    """The settings of a group that act on the update, and that none of the injected values stands for."""
    switches = {slot.switch for slot in algorithm.slots.values()}
    found = []
    for key in ("lr", *algorithm.settings.split(), "weight_decay", "maximize"):
        value = group.values.get(key)
        is_structural = isinstance(value, bool) and key in (*switches, "decoupled_weight_decay", "bias_correction")
        parts = len(value) if isinstance(value, list | tuple) else 1
        if value and not is_structural and key not in INITIAL and sum(one.key == key for one in injected) < parts:
            found.append(f"{key}={value}")
    return found


class IntoGroups:
    """Writes the injected hyperparameters of an Optax state into like's groups, and warns of those that it cannot."""

    def __init__(
        self, crossing: Crossing, state: OptaxState, template: TorchState, owners: Mapping[str, list[str]]
    ) -> None:
        self._crossing, self._state, self._template, self._owners = crossing, state, template, owners
        # What each group is to have for a setting: by the hyperparameter's path, the parameters that it covers.
        self._claims: dict[tuple[Group, Setting], dict[Path, set[str]]] = {}

    def plan(self, injected: Iterable[Path], algorithms: Mapping[str, Algorithm]) -> None:
        for bare in injected:
            self._claim(bare, algorithms)
        for (group, setting), claims in self._claims.items():
            self._settle(group, setting, claims)

    def _warn(self, note: str) -> None:
        if not self._crossing.request.undoing:  # the way there has said it
            self._crossing.draft.notes[note] = None

    def _leaf(self, bare: Path) -> Any:
        return self._crossing.source.leaves[self._state.scalars[bare]]

    def _name(self, bare: Path) -> str:
        return self._crossing.source.name(self._state.scalars[bare])

    def _value(self, bare: Path) -> Any:
        """The shortest number that the leaf holds, so that float32's 0.95 is 0.95."""
        leaf = self._leaf(bare)
        value = number(leaf)
        if not isinstance(value, float):
            return value
        candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next((candidate for candidate in candidates if rounded(candidate, leaf) == value), value)

    def _agrees(self, bare: Path, group: Group, setting: Setting) -> bool:
        theirs, leaf = setting.read(group.values), self._leaf(bare)
        return theirs is not None and rounded(theirs, leaf) == number(leaf)

    def _shown(self, bare: Path) -> str:
        value = self._value(bare)
        return self._name(bare) if value is None else f"{self._name(bare)} ({value})"

    def _claim(self, bare: Path, algorithms: Mapping[str, Algorithm]) -> None:
        value = self._value(bare)
        if bare[-1] in INITIAL or (bare[-1] in NEUTRAL and value == NEUTRAL[bare[-1]]):
            return
        covered = {slot.name for slot in self._state.scope(bare[:-1])}
        if covered:
            names = [name for name in algorithms if covered.intersection(self._owners.get(name, ()))]
        else:
            names = [name for name in algorithms if name not in self._owners]
        places: dict[tuple[Group, Setting], set[str]] = {}
        for name in names:
            group, setting = self._template.parameters[name].group, setting_for(self._state, bare, algorithms[name])
            if group and value is not None and setting.read(group.values) is not None:
                places.setdefault((group, setting), set()).add(name)
            elif value != 0 or setting != DECAY:
                self._warn(f"{self._shown(bare)} was not carried over: like's optimizer has no such setting.")
        if covered or not self._state.is_in_branch(bare):
            for place, members in places.items():
                self._claims.setdefault(place, {})[bare] = members
        elif places and not any(self._agrees(bare, *place) for place in places):
            self._warn(
                f"{self._shown(bare)} was not carried over: its branch has no state that tells which parameters are "
                "its own. Set it in like's groups."
            )

    def _settle(self, group: Group, setting: Setting, claims: Mapping[Path, set[str]]) -> None:
        bare = next(iter(claims))
        if setting == RATE and (self._crossing.request.lr is not None or self._state.scheduled):
            return
        if self._state.is_scheduled(bare):
            self._warn(f"{self._name(bare)} follows a schedule. torch gets its last value, and keeps to it.")
        if setting.caveat:
            self._warn(setting.caveat)
        if is_coupled(setting, group.values) and self._value(bare):
            self._warn(COUPLED_NOTE)
        if setting == DECAY and self._value(bare) and self._is_exempt(group, bare):
            return
        differing = [other for other in claims if not self._agrees(other, group, setting)]
        if not differing:
            return
        covered = set().union(*claims.values())
        is_whole = all(name in covered for name in group.names if name in self._owners)
        shown, stays = listed([self._shown(other) for other in differing]), setting.read(group.values)
        if not is_whole or len({self._value(other) for other in claims}) > 1:
            self._warn(
                f"{shown} was not carried over: like's group of {group.names[0]} also has parameters that go by "
                f"another, and keeps its {setting.key} of {stays}. Give like a group for each branch."
            )
        elif setting == RATE:
            self._warn(
                f"{shown} was not carried over: like's group of {group.names[0]} keeps its rate of {stays}. Pass "
                f"{option('lr')} with one rate for each group."
            )
        else:
            self._write(group, setting, bare)

    def _is_exempt(self, group: Group, bare: Path) -> bool:
        """Whether a group is one that like keeps free of the weight decay that its others have."""
        others = [other for (other, setting), claims in self._claims.items() if setting == DECAY and bare in claims]
        decays = [other.values[DECAY.key] for other in others]
        is_masked = self._state.has_mask(bare[:-2])
        if any(decays) and not all(decays):
            if not is_masked:
                self._warn(MASK_NOTE)
            return not group.values[DECAY.key]
        if is_masked and not self._agrees(bare, group, DECAY):
            self._warn(f"{self._shown(bare)} went to all of like's groups, though the transformation has a mask.")
        return False

    def _write(self, group: Group, setting: Setting, bare: Path) -> None:
        crossing = self._crossing
        assert crossing.target
        for path in group.paths[setting.key]:
            place = path if setting.position is None else (*path, Index(setting.position))
            if not crossing.statement(crossing.target, [crossing.target.name(place)]):
                value = setting.sign * self._value(bare)
                crossing.draft.put(place, value, self._name(bare), "derived", note="from Optax's hyperparams")

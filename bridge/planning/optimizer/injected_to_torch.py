"""Takes the values of `optax.inject_hyperparams` into torch's groups."""

from collections.abc import Iterable, Mapping
from typing import Any

from bridge.core.remedies import option
from bridge.core.text import listed
from bridge.core.tree import Index, KeyPath
from bridge.optimizers.algorithms import Algorithm, Setting
from bridge.planning.builder import number
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.hyperparameters import (
    DECAY,
    INITIAL,
    MASK_NOTE,
    NEUTRAL,
    RATE,
    decay_note,
    doubt_about,
    is_own,
    not_injected,
    rounded,
    setting_for,
)
from bridge.planning.optimizer.notes import add_note
from bridge.planning.optimizer.optax_form import OptaxState
from bridge.planning.optimizer.torch_form import Group, TorchState
from bridge.planning.rows import Status


class IntoGroups:
    """Writes the injected hyperparameters of an Optax state into like's groups, and warns of those that it cannot."""

    def __init__(
        self, context: PlanContext, state: OptaxState, template: TorchState, owners: Mapping[str, list[str]]
    ) -> None:
        self._context, self._state, self._template, self._owners = context, state, template, owners
        # What each group is to have for a setting: by the hyperparameter's path, the parameters that it covers.
        self._claims: dict[tuple[Group, Setting], dict[KeyPath, set[str]]] = {}

    def plan(self, injected: Iterable[KeyPath], algorithms: Mapping[str, Algorithm]) -> None:
        for bare in injected:
            self._claim(bare, algorithms)
        for (group, setting), claims in self._claims.items():
            self._settle(group, setting, claims)
        self._note_the_rest(algorithms)

    def _note_the_rest(self, algorithms: Mapping[str, Algorithm]) -> None:
        """Where some of a group's settings were injected, name those that were not. A skipped one counts too."""
        claimed = {group for group, _ in self._claims}
        injected: dict[Group, set[Setting]] = {}
        kinds: dict[Group, Algorithm] = {}
        for bare in self._state.injected:
            for group, own in self._members(bare, algorithms).items():
                algorithm = algorithms[own[0]]
                if group and group in claimed and is_own(self._state, bare, algorithm):
                    injected.setdefault(group, set()).add(setting_for(self._state, bare, algorithm))
                    kinds[group] = algorithm
        for group, settings in injected.items():
            if left := not_injected(group, kinds[group], {RATE, *settings}):
                note = (
                    f"The injected hyperparameters have nothing for like's {listed(left, most=12)}, which torch will "
                    "go on with. That is right only if the transformation has the same built in."
                )
                add_note(self._context, note)

    def _leaf(self, bare: KeyPath) -> Any:
        return self._context.source.leaves[self._state.scalars[bare]]

    def _name(self, bare: KeyPath) -> str:
        return self._context.source.name(self._state.scalars[bare])

    def _value(self, bare: KeyPath) -> Any:
        """The shortest number that the leaf holds, so that float32's 0.95 is 0.95."""
        leaf = self._leaf(bare)
        value = number(leaf)
        if not isinstance(value, float):
            return value
        candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next((candidate for candidate in candidates if rounded(candidate, leaf) == value), value)

    def _agrees(self, bare: KeyPath, group: Group, setting: Setting) -> bool:
        theirs, leaf = setting.read(group.values), self._leaf(bare)
        return theirs is not None and rounded(theirs, leaf) == number(leaf)

    def _shown(self, bare: KeyPath) -> str:
        value = self._value(bare)
        return self._name(bare) if value is None else f"{self._name(bare)} ({value})"

    def _members(self, bare: KeyPath, algorithms: Mapping[str, Algorithm]) -> dict[Group | None, list[str]]:
        """The parameters that an injected value serves, by their groups."""
        covered = {slot.name for slot in self._state.scope(bare[:-1])}
        if covered:
            names = [name for name in algorithms if covered.intersection(self._owners.get(name, ()))]
        else:
            names = [name for name in algorithms if name not in self._owners]
        members: dict[Group | None, list[str]] = {}
        for name in names:
            members.setdefault(self._template.parameters[name].group, []).append(name)
        return members

    def _claim(self, bare: KeyPath, algorithms: Mapping[str, Algorithm]) -> None:
        value = self._value(bare)
        if bare[-1] in INITIAL or (bare[-1] in NEUTRAL and value == NEUTRAL[bare[-1]]):
            return
        places: dict[tuple[Group, Setting], set[str]] = {}
        for group, own in self._members(bare, algorithms).items():
            setting = setting_for(self._state, bare, algorithms[own[0]])
            if group and value is not None and setting.read(group.values) is not None:
                if doubt := doubt_about(self._state, bare, algorithms[own[0]], value):
                    self._note_doubt(bare, group, setting, doubt)
                else:
                    places[group, setting] = set(own)
            elif value != 0 or setting != DECAY:
                add_note(
                    self._context, f"{self._shown(bare)} was not carried over: like's optimizer has no such setting."
                )
        if self._state.scope(bare[:-1]) or not self._state.is_in_branch(bare):
            for place, claimed in places.items():
                self._claims.setdefault(place, {})[bare] = claimed
        elif places and not any(self._agrees(bare, *place) for place in places):
            add_note(
                self._context,
                f"{self._shown(bare)} was not carried over: its branch has no state that tells which parameters are "
                "its own. Set it in like's groups.",
            )

    def _note_doubt(self, bare: KeyPath, group: Group, setting: Setting, doubt: str) -> None:
        if self._value(bare) or setting.read(group.values):
            note = (
                f"{self._shown(bare)} was not carried over to torch's {setting.key}: {doubt}. If they are the same "
                "setting, set it in like's groups."
            )
            add_note(self._context, note)

    def _settle(self, group: Group, setting: Setting, claims: Mapping[KeyPath, set[str]]) -> None:
        bare = next(iter(claims))
        if setting == RATE and (self._context.request.lr is not None or self._state.scheduled):
            return
        if self._state.is_scheduled(bare):
            add_note(
                self._context, f"{self._name(bare)} follows a schedule. torch gets its last value, and keeps to it."
            )
        if setting.caveat:
            add_note(self._context, setting.caveat)
        if setting == DECAY and self._value(bare):
            algorithm = self._template.algorithm(next(iter(claims[bare])))
            if caveat := decay_note(self._state, bare, algorithm, group.values):
                add_note(self._context, caveat)
        if setting == DECAY and self._value(bare) and self._is_exempt(group, bare):
            return
        differing = [other for other in claims if not self._agrees(other, group, setting)]
        if not differing:
            return
        covered = set().union(*claims.values())
        is_whole = all(name in covered for name in group.names if name in self._owners)
        shown = listed([self._shown(other) for other in differing])
        if not is_whole or len({self._value(other) for other in claims}) > 1:
            add_note(
                self._context,
                f"{shown} was not carried over: a group of like's spans branches that differ in it, and keeps its own "
                f"{setting.key}. Give like a group for each branch.",
            )
        elif setting == RATE:
            add_note(
                self._context,
                f"{shown} was not carried over to the groups that have another rate in like. Pass {option('lr')} with "
                "one rate for each group.",
            )
        else:
            self._write(group, setting, bare)

    def _is_exempt(self, group: Group, bare: KeyPath) -> bool:
        """Whether a group is one that like keeps free of the weight decay that its others have."""
        others = [other for (other, setting), claims in self._claims.items() if setting == DECAY and bare in claims]
        decays = [other.values[DECAY.key] for other in others]
        is_masked = self._state.has_mask(bare[:-2])
        if any(decays) and not all(decays):
            if not is_masked:
                add_note(self._context, MASK_NOTE)
            return not group.values[DECAY.key]
        if is_masked and not self._agrees(bare, group, DECAY):
            add_note(
                self._context,
                f"{self._shown(bare)} went to all of like's groups, though the transformation has a mask.",
            )
        return False

    def _write(self, group: Group, setting: Setting, bare: KeyPath) -> None:
        context = self._context
        assert context.target
        for path in group.paths[setting.key]:
            place = path if setting.position is None else (*path, Index(setting.position))
            if not context.skip_or_keep_for(context.target, [context.target.name(place)]):
                value = setting.sign * self._value(bare)
                context.put_value(place, value, self._state.scalars[bare], Status.DERIVED, "from Optax's hyperparams")

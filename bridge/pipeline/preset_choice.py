"""Finds the built-in presets that fit the two ends of a call: to choose one, or to suggest one."""

from collections.abc import Sequence
from typing import NamedTuple

from bridge.core.errors import BridgeError, InvalidValue
from bridge.core.remedies import naming_preset
from bridge.core.text import folded_lines, listed
from bridge.formats import dcp, orbax, registry, safetensors
from bridge.pipeline.opening_advice import opening_advice
from bridge.pipeline.source import Source
from bridge.planning.alternatives import Coverage, Ends
from bridge.planning.request import NO_LIKE, Direction, Request
from bridge.planning.sections import Framework
from bridge.planning.selection import Selection
from bridge.rules.presets import make_preset
from bridge.rules.presets.registry import BUILT_IN, Program
from bridge.rules.presets.settings import takes
from bridge.rules.rule_lists import Rules, of_kind
from bridge.rules.statements import AutoPreset, Sections


class _Candidate(NamedTuple):
    """A preset that runs from the source's framework to the destination's, and how well its names fit."""

    name: str
    source: Program
    target: Program
    coverage: Coverage

    @property
    def has_the_names(self) -> bool:
        """Whether it has a rule for every tensor, and finds those that it expects."""
        return self.coverage.matched > 0 and not self.coverage.unmatched and not self.coverage.absent

    @property
    def only_lacks(self) -> bool:
        """Whether it has a rule for every tensor, but does not find some that it expects."""
        return self.coverage.absent and not self.coverage.unmatched

    def is_for(self, model_types: Sequence[str]) -> bool:
        """Whether it is for models of all these types."""
        return set(model_types) <= set(BUILT_IN[self.name].model_types)


class Choice(NamedTuple):
    """The rules with a preset in place of "auto", and the sentence that says which."""

    rules: Rules
    remarks: tuple[str, ...] = ()


def choose_preset(
    rules: Rules, selection: Selection, source: Source, like: Source | None, side: str = "", format: str | None = None
) -> Choice:
    """`rules`, with the preset that fits in place of any "auto".

    Args:
        rules: The call's rules.
        selection: The source's entries that take part.
        source: The source.
        like: The template, if any.
        side: The destination's framework, if the call says.
        format: The destination's format, if the call says.

    Raises:
        BridgeError: If no preset fits, or several do, or the one that does needs a setting.
    """
    autos = of_kind(rules, AutoPreset)
    if not autos:
        return Choice(rules)
    others = Rules(statement for statement in rules if not isinstance(statement, AutoPreset))
    model_types = _model_types(source, like)
    ends = ends_of(Request(rules=rules, selection=selection), source, like)
    candidates = _candidates(others, ends, source, like, registry.named(format).side if format else side)
    preferred = Program.TORCHTITAN if format == dcp.NAME else Program.HUGGING_FACE
    try:
        chosen = _only_one(candidates, model_types, preferred)
    except InvalidValue as error:
        error.args += tuple(opening_advice(str(error), source, like, Request(rules=others)))
        raise

    evidence = f"the names and config.json's model_type, {model_types[0]}" if model_types else "the names alone"
    remark = f"The preset auto chose {chosen.name}, from {chosen.source.value} to {chosen.target.value}, by {evidence}."
    settings = {name: value for auto in autos for name, value in auto.settings.items()}
    idle = [name for name in settings if not takes(BUILT_IN[chosen.name].function, name)]
    if idle:
        remark += f" It has no use for {listed(idle)}."
    try:
        preset = make_preset(chosen.name, {name: settings[name] for name in settings if name not in idle})
    except BridgeError as error:
        raise InvalidValue(f"{remark} {error}") from None
    if (chosen.source, chosen.target) == (Program.MAXTEXT, Program.HUGGING_FACE):
        preset.append(Sections(formats=(safetensors.NAME, orbax.NAME)))
    return Choice(Rules([*preset, *others]), (remark,))


def preset_advice(ends: Ends, source: Source, like: Source | None, request: Request, side: str) -> list[str]:
    """A sentence that names the presets which fit, if a settled `request` has failed with tensors that have no rule."""
    if not (request.renames or like) or not ends.coverage(request).unmatched:
        return []
    model_types = _model_types(source, like)
    candidates = _candidates(Rules(), ends, source, like, like.side if like else side)
    if like and like.side == source.side:
        candidates = [one for one in candidates if BUILT_IN[one.name].is_within_torch]
    fitting = [naming_preset(one.name) for one in candidates if one.has_the_names and one.is_for(model_types)]
    if not fitting:
        return []
    return [f"A preset has a rule for every tensor: {' or '.join(fitting)}."]


def _model_types(source: Source, like: Source | None) -> list[str]:
    stated = [end.settings().get("model_type") for end in (source, like) if end]
    return list(dict.fromkeys(name for name in stated if isinstance(name, str)))


def ends_of(request: Request, source: Source, like: Source | None) -> Ends:
    """What `request` selects of the source, and `like`, for trying rules on."""
    selected = request.select(source.named_as(request.selection).tree)
    return Ends(selected.tree, like.tree if like else NO_LIKE)


def _candidates(others: Rules, ends: Ends, source: Source, like: Source | None, side: str) -> list[_Candidate]:
    """Each preset between the two ends' frameworks, tried together with the user's `others`."""
    target = like.side if like and like.side else side
    if source.side == target == Framework.JAX:
        return []
    runs_back = source.side == Framework.JAX or (not source.side and target == Framework.TORCH)
    within_torch = source.side == target == Framework.TORCH
    direction = Direction.TO_TORCH if runs_back else Direction.TO_JAX

    presets = {name: preset for name, preset in BUILT_IN.items() if preset.is_within_torch == within_torch}
    settings = {} if within_torch else {"rope": "default"}  # which some need, and which changes no name

    candidates = []
    for name, preset in presets.items():
        rules = Rules([*make_preset(name, settings), *others])
        sizes = (like.config(rules) if like else {}) | source.config(rules)
        request = ends.settle(Request(direction, rules=rules, sizes=sizes, within_torch=within_torch))
        sides = preset.sides if request.direction is Direction.TO_JAX else preset.sides[::-1]
        candidates.append(_Candidate(name, *sides, ends.coverage(request)))
    return candidates


def _only_one(candidates: Sequence[_Candidate], model_types: Sequence[str], preferred: Program) -> _Candidate:
    """The one that fits. MaxText's names fit two, and then it is the one that leads to the `preferred` program."""
    by_names = [one for one in candidates if one.has_the_names]
    fitting = [one for one in by_names if one.is_for(model_types)]
    fitting = [one for one in fitting if one.target is preferred] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        names = listed([one.name for one in fitting], len(fitting))
        raise InvalidValue(f"The preset auto cannot choose among {names}, which all fit. Name one of them.")
    named = [one for one in candidates if one.is_for(model_types) and one.only_lacks]
    if model_types and named:
        raise InvalidValue(
            f"By config.json the preset is {named[0].name}, and tensors that it expects are missing. To convert "
            f"what there is, give {naming_preset(named[0].name)}."
        )
    if by_names:
        raise InvalidValue(
            f"No preset is for the model_type in config.json, {listed(model_types)}. The names are those of "
            f"{by_names[0].name}. If the model computes what that architecture does, give "
            f"{naming_preset(by_names[0].name)}."
        )
    raise InvalidValue(f"No preset fits the source and the destination.{_nearest(candidates, model_types)}")


def _nearest(candidates: Sequence[_Candidate], model_types: Sequence[str]) -> str:
    """What keeps the closest preset from fitting, if any comes close."""
    near = [one for one in candidates if one.coverage.matched > len(one.coverage.unmatched) > 0]
    if not near:
        return " Write rules, or start from the draft that infer_rules or `statebridge rules` gives."
    nearest = min(near, key=lambda one: (not one.is_for(model_types), one.coverage.absent, -one.coverage.matched))
    lacking = listed(folded_lines(nearest.coverage.unmatched), 4)
    return (
        f" The nearest is {nearest.name}, which has no rule for {lacking} and their like. Add rules for those, or "
        "leave them out."
    )

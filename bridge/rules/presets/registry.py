"""Finds presets by name: the built-in ones, and those that other packages declare as entry points."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from bridge.core.errors import BridgeError, InvalidValue, nearest
from bridge.rules.presets import maxtext
from bridge.types import RulesLike

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PresetFunction = Callable[..., RulesLike]  # its parameters are the preset's settings

ENTRY_POINT_GROUP = "statebridge.presets"
BUILT_IN: dict[str, PresetFunction] = {
    "torchtitan-llama-maxtext": maxtext.torchtitan_llama,
    "hf-llama-maxtext": maxtext.hf_llama,
    "hf-qwen3-maxtext": maxtext.hf_qwen3,
    "hf-mixtral-maxtext": maxtext.hf_mixtral,
}


def load(name: str) -> PresetFunction:
    """The function of a preset. A built-in name wins, and then no installed package is looked at."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    installed = _installed()
    if name not in installed:
        known = [*BUILT_IN, *installed]
        raise InvalidValue(f"There is no preset {name!r}. The presets are {', '.join(known)}.{nearest(name, known)}")
    return _import(name, installed[name])


def descriptions() -> dict[str, str]:
    """One line about each preset: the start of its function's docstring, or why it cannot be loaded."""
    lines = {name: _summary(function) for name, function in BUILT_IN.items()}
    for name, entry_points in _installed().items():
        try:
            lines[name] = _summary(_import(name, entry_points))
        except BridgeError as error:
            lines[name] = str(error)
    return lines


def _summary(function: PresetFunction) -> str:
    docstring = inspect.getdoc(function) or ""
    return docstring.partition("\n")[0]


def _installed() -> dict[str, list["EntryPoint"]]:
    """The entry points of other packages, by name. None of them is imported yet."""
    from importlib import metadata

    by_name: dict[str, list[EntryPoint]] = {}
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.name not in BUILT_IN:
            by_name.setdefault(entry_point.name, []).append(entry_point)
    return dict(sorted(by_name.items()))


def _import(name: str, entry_points: list["EntryPoint"]) -> PresetFunction:
    origins = " and ".join(sorted(map(_origin, entry_points)))
    if len({entry_point.value for entry_point in entry_points}) > 1:
        raise BridgeError(f"The preset {name} is declared more than once, as {origins}. Uninstall all but one.")

    failure = f"The preset {name} cannot be loaded from {origins}"
    try:
        function = entry_points[0].load()
    except (Exception, SystemExit) as error:
        raise BridgeError(f"{failure}: {type(error).__name__}: {error}. Mend or reinstall that package.") from error
    if not callable(function):
        raise BridgeError(f"{failure}: it must be a function that returns rules, not a {type(function).__name__}.")
    return function


def _origin(entry_point: "EntryPoint") -> str:
    if entry_point.dist is None:
        return entry_point.value
    return f"{entry_point.value} in the package {entry_point.dist.name}"

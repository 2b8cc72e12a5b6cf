"""Which parameters an optimizer's groups have, where the groups do not list them."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError, Problems, nearest
from bridge.core.globs import matches
from bridge.core.text import counted

ASK = 'Give Sections(param_groups=[...]) with a list of globs for each group, as in [["*"], ["*.bias", "*norm*"]]'
_THE_REST = ("*",)


def assigned(names: Sequence[str], globs: Sequence[Sequence[str]], groups: int) -> list[list[str]]:
    """The parameters of each of so many `groups`, given the `globs` of each.

    Raises:
        BridgeError: If a glob matches nothing, or a parameter is not in exactly one group.
    """
    if len(globs) != groups:
        raise BridgeError(f"The optimizer has {counted(groups, 'group')}, and Sections has {len(globs)}. {ASK}.")
    problems = Problems()
    for glob in (glob for group in globs for glob in group):
        if names and not any(matches(name, [glob]) for name in names):
            problems.add(glob, f"it is in Sections' param_groups, and matches no parameter.{nearest(glob, names)}")
    members: list[list[str]] = [[] for _ in globs]
    for name in names:
        matching = [position for position, group in enumerate(globs) if matches(name, group)]
        specific = [position for position in matching if tuple(globs[position]) != _THE_REST]
        takers = specific or matching
        if len(takers) == 1:
            members[takers[0]].append(name)
        else:
            problems.add(name, f"Sections' param_groups put it in {len(takers)} groups, and it must be in one.")
    problems.raise_any("The optimizer was not read.")
    return members


def unknown(groups: Sequence[Mapping[str, Any]]) -> str:
    """The sentence that says that the groups do not list their parameters, and how they differ."""
    shared = common_settings(groups)
    differences = [str({key: group[key] for key in group if key not in shared}) for group in groups]
    return f"The optimizer does not record which parameters are in which of its groups: {', '.join(differences)}."


def common_settings(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings that hold for a parameter whichever group it is in. A group with no parameters may lack a step."""
    settings = {key: value for group in groups for key, value in group.items()}
    return {key: value for key, value in settings.items() if all(group.get(key, value) == value for group in groups)}

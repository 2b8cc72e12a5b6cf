"""Layouts: the einops patterns, such as "(h d) e -> e h d", that say how a rule rearranges a tensor."""

import re
from functools import lru_cache

from bridge.core.errors import BridgeError

Group = tuple[str, ...]  # the named axes that one axis of a tensor is made of
Axes = tuple[Group, ...]  # one side of a layout: a group for each axis of the tensor
REST = "..."

_AXIS = r"(?:[^\W\d]\w*\b|1\b|\.\.\.)"
_SIDE = rf"(?:\s|{_AXIS}|\((?:\s|{_AXIS})*\))*"
_GROUP = rf"\((.*?)\)|({_AXIS})"


@lru_cache(maxsize=1024)  # thousands of inferred rules share a few
def parse(layout: str) -> tuple[Axes, Axes]:
    """The axes before and after the arrow."""
    sides = layout.replace("…", REST).replace("→", "->").split("->")
    if len(sides) != 2:
        raise BridgeError(f'{layout!r} needs one arrow, as in "o i -> i o".')
    return _parse_side(sides[0]), _parse_side(sides[1])


def _parse_side(text: str) -> Axes:
    if not re.fullmatch(_SIDE, text):
        raise BridgeError(f"{text.strip()!r} is not a list of axes, such as: (h d) e. Give numbers in sizes.")

    groups = []
    for bracketed, single in re.findall(_GROUP, text, re.DOTALL):
        words = (bracketed or single).split()
        groups.append(tuple(word for word in words if word != "1"))
    axes = tuple(groups)

    all_names = names(axes)
    if len(all_names) != len(set(all_names)):
        raise BridgeError(f"{text.strip()!r} names an axis twice.")
    if any(REST in group and len(group) > 1 for group in axes):
        raise BridgeError(f"{text.strip()!r} has ... inside brackets, which cannot be undone. Name those axes.")
    return axes


def names(axes: Axes) -> list[str]:
    """The named axes in order, without their grouping."""
    return [name for group in axes for name in group]


def spelled_out(axes: Axes, count: int) -> Axes:
    """`axes`, with `count` named axes in place of the dots."""
    groups: list[Group] = []
    for group in axes:
        if REST in group:
            groups += [(f"{REST}{number}",) for number in range(count)]
        else:
            groups.append(group)
    return tuple(groups)


def show(axes: Axes) -> str:
    """One side of a layout, as a user would write it."""
    return " ".join(map(_show_group, axes))


def _show_group(group: Group) -> str:
    if not group:
        return "1"
    if len(group) == 1:
        return group[0]
    return f"({' '.join(group)})"

"""Layouts in einops notation."""

import re

from bridge.core.errors import BridgeError

Axes = tuple[tuple[str, ...], ...]  # for each axis of a tensor, the named axes that it is made of
REST = "..."


def parse(layout: str) -> tuple[Axes, Axes]:
    sides = layout.replace("…", REST).replace("→", "->").split("->")
    if len(sides) != 2:
        raise BridgeError(f'{layout!r} needs one arrow, as in "o i -> i o".')
    return _parse_side(sides[0]), _parse_side(sides[1])


def _parse_side(text: str) -> Axes:
    axis = r"(?:[^\W\d]\w*\b|1\b|\.\.\.)"
    if not re.fullmatch(rf"(?:\s|{axis}|\((?:\s|{axis})*\))*", text):
        raise BridgeError(f"{text.strip()!r} is not a list of axes, such as: (h d) e. Give numbers in sizes.")
    groups = [(inner or single).split() for inner, single in re.findall(rf"\((.*?)\)|({axis})", text, re.DOTALL)]
    axes = tuple(tuple(name for name in group if name != "1") for group in groups)
    if len(flat := names(axes)) != len(set(flat)):
        raise BridgeError(f"{text.strip()!r} names an axis twice.")
    if any(REST in group and len(group) > 1 for group in axes):
        raise BridgeError(f"{text.strip()!r} has ... inside brackets, which cannot be undone. Name those axes.")
    return axes


def names(axes: Axes) -> list[str]:
    return [name for group in axes for name in group]


def spelled_out(axes: Axes, count: int) -> Axes:
    """With `count` axes of their own in place of the dots."""
    return tuple(
        new for group in axes for new in ([(f"{REST}{n}",) for n in range(count)] if REST in group else [group])
    )


def show(axes: Axes) -> str:
    return " ".join(group[0] if len(group) == 1 else f"({' '.join(group)})" if group else "1" for group in axes)

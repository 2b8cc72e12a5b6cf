"""Statements for messages to suggest. Each is valid as it is printed, even once its line is folded over layers."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.core.errors import closest
from bridge.core.globs import glob_for
from bridge.rules.patterns import INDEX, Pattern, numbered

_MOST_FAMILIES = 200  # more than an error shows


def one_sided(kind: str, separator: str, name: str) -> str:
    """A Skip or a Keep for `name`, on the side that has this separator."""
    word = "jax" if separator == "/" else "torch"
    return f"{kind}({word}={_quoted(glob_for(name))})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Neighbours:
    """Offers the closest of some names. All layers get the same answer, so that it is quick and their lines fold."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = names
        self._answers: dict[str, str | None] = {}

    @cached_property
    def _shown(self) -> dict[str, str]:
        """By each outline, the one name that has it, or else the outline itself."""
        shown: dict[str, str] = {}
        for name in self._names:
            outline = numbered(name)
            shown[outline] = outline if outline in shown else name
        return shown

    def nearest(self, name: str, noun: str = "nearest") -> str:
        """A sentence with a leading space, or nothing."""
        outline = numbered(name)
        if outline not in self._answers:
            self._answers[outline] = closest(outline, self._shown)
        close = self._answers[outline]
        return f" The {noun} is {self._shown[close]}." if close else ""


class Names(NamedTuple):
    """One side of a plan: all of its model's shapes, and the names that no rule has taken."""

    shapes: Mapping[str, Shape]
    free: Sequence[str]
    separator: str


def fitting_rules(source: Names, target: Names) -> dict[str, str]:
    """For the free names of `source` that have a likely partner in `target`, a sentence with the Rule for them."""
    partners = _families(target.free)
    sentences: dict[str, str] = {}
    families = _families(source.free)
    for outline, names in list(families.items())[:_MOST_FAMILIES]:
        alike = [other for other, theirs in partners.items() if _pairs(names, theirs, source, target)]
        partner = closest(outline.replace(source.separator, target.separator), alike)
        if len(families) == len(alike) == 1:  # nothing else is left, however unlike their names are
            partner = alike[0]
        if partner:
            pairs = _pairs(names, partners.pop(partner), source, target)
            sentences |= _sentences(pairs, source, target)
    return sentences


def _families(names: Iterable[str]) -> dict[str, list[str]]:
    """The names that a Rule can spell, by what they are with placeholders for their numbers."""
    families: dict[str, list[str]] = {}
    for name in names:
        if name and not set(name) & set("{}*"):
            families.setdefault(numbered(name), []).append(name)
    return families


def _pairs(names: Sequence[str], others: Sequence[str], source: Names, target: Names) -> dict[str, str]:
    """Each name's partner: the one with the same numbers in it, and the same sizes in some order."""
    if len(names) == len(others) == 1:
        candidates = {names[0]: others[0]}
    else:
        by_numbers = {tuple(INDEX.findall(other)): other for other in others}
        candidates = {name: by_numbers.get(tuple(INDEX.findall(name)), "") for name in names}
    return {
        name: other
        for name, other in candidates.items()
        if other and sorted(source.shapes[name]) == sorted(target.shapes[other])
    }


def _sentences(pairs: Mapping[str, str], source: Names, target: Names) -> dict[str, str]:
    if source.separator == "/":
        reverse = _sentences({other: name for name, other in pairs.items()}, target, source)
        return {name: reverse[other] for name, other in pairs.items()}
    layouts = {name: _layout(source.shapes[name], target.shapes[other]) for name, other in pairs.items()}
    is_general = len(set(layouts.values())) == 1 and _are_all(pairs, source) and _are_all(pairs.values(), target)
    sentences = {}
    for name, other in pairs.items():
        arguments = [_quoted(numbered(end) if len(pairs) > 1 else end) for end in (name, other)]
        if layouts[name]:
            arguments.append(_quoted(layouts[name]))
        if len(pairs) > 1 and not is_general:
            arguments.append(f"sizes={_labels(name)}")
        sentences[name] = f"Rule({', '.join(arguments)}) would fit its shape.{_doubt(source.shapes[name])}"
    return sentences


def _are_all(names: Collection[str], side: Names) -> bool:
    """Whether the pattern that stands for `names` matches no other name of their side."""
    pattern = Pattern(numbered(next(iter(names))), side.separator, {})
    return sum(pattern.match(name) is not None for name in side.shapes) == len(names)


def _labels(name: str) -> str:
    """Sizes that hold each placeholder to its number in `name`. Unlike a number in a name, they are never folded."""
    placeholders = Pattern(numbered(name), ".", {}).names
    return json.dumps({key: [number] for key, number in zip(placeholders, INDEX.findall(name), strict=True)})


def _layout(torch: Shape, jax: Shape) -> str:
    if torch == jax:
        return ""
    axes = ["o", "i", *(f"k{axis}" for axis in range(len(torch) - 2))]
    unused = list(range(len(torch)))
    usual = [*unused[2:], 1, 0]  # as for a Linear or a convolution
    if tuple(torch[axis] for axis in usual) == jax:
        order = usual
    else:
        order = [unused.pop([torch[axis] for axis in unused].index(size)) for size in jax]
    return f"{' '.join(axes)} -> {' '.join(axes[axis] for axis in order)}"


def _doubt(shape: Shape) -> str:
    sizes = [size for size in shape if size > 1]
    if len(set(sizes)) == len(sizes):
        return ""
    return " Some of its axes are equally long, so check the layout: the shape cannot tell."

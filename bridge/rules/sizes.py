"""Solves for the sizes of a rule's axes.

A placeholder `n` that is an axis has more unknowns than its length. `n#` is how many tensors lie along it, and `n=` how
much of it each holds; where they hold unequal shares, that is `n=LABEL`.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.core.remedies import setting
from bridge.rules import layouts
from bridge.rules.layouts import REST, Axes
from bridge.rules.rule_sides import RuleSide, StackIndex
from bridge.rules.statements import Size

Product = tuple[Sequence[str], int | str]  # factors, and the number or the unknown that they multiply to


class Sizes(dict[str, int]):
    """All that follows from the rule's `stated` sizes, the `named` ones, the sources' shapes, and then the targets'."""

    def __init__(
        self,
        stated: Mapping[str, Size],
        named: Mapping[str, int],
        source: tuple[RuleSide, Mapping[StackIndex, Shape]],
        target: tuple[RuleSide, Mapping[StackIndex, Shape]],
    ) -> None:
        self._stated, self._ends = stated, (source[0], target[0])
        has_dots = REST in layouts.names(source[0].axes)
        self._rest = max(len(next(iter(source[1].values()))) - len(source[0].axes) + 1, 0) * has_dots
        given = dict(self._given())
        self.aliases = {name: size for name, size in given.items() if isinstance(size, str)}
        super().__init__({name: size for name, size in given.items() if isinstance(size, int)})
        self.update({name: named[alias] for name, alias in self.aliases.items() if alias in named})

        own = [name for end in self._ends for name in end.own]
        sums = {name: self._widths(name) for name in own if isinstance(stated.get(name), Mapping)}
        products: list[Product] = [((f"{name}#", f"{name}="), name) for name in own if name not in sums]
        for end, shapes in (source, target):
            for name, column in zip(end.own, zip(*shapes, strict=True), strict=False):
                self.setdefault(f"{name}#", len(set(column)))
            for member, shape in shapes.items():
                if len(axes := self.member_axes(end, member)) == len(shape):
                    products += zip(axes, shape, strict=True)
            self._solve(products, sums)

    def _given(self) -> Iterator[tuple[str, int | str]]:
        for name, size in self._stated.items():
            if isinstance(size, int | str):
                yield name, size
            elif isinstance(size, Mapping):
                yield from ((f"{name}={label}", width) for label, width in size.items())
            else:
                yield f"{name}#", len(size)
        for end in self._ends:
            yield from ((f"{name}=", 1) for name in end.own if name not in layouts.names(end.axes))

    def _solve(self, products: Sequence[Product], sums: Mapping[str, Sequence[str]]) -> None:
        known = -1
        while known < (known := len(self)):
            for factors, result in products:
                unknown, rest = [name for name in factors if name not in self], self._product(factors)
                total = self.get(result) if isinstance(result, str) else result
                if total is None and not unknown:
                    self[str(result)] = rest
                elif total is not None and len(unknown) == 1 and rest and total % rest == 0:
                    self[unknown[0]] = total // rest
            for name, terms in sums.items():
                unknown, rest = [term for term in terms if term not in self], sum(self.get(term, 0) for term in terms)
                if not unknown:
                    self.setdefault(name, rest)
                elif len(unknown) == 1 and self.get(name, -1) >= rest:
                    self[unknown[0]] = self[name] - rest

    def _product(self, names: Sequence[str]) -> int:
        return math.prod(self.get(name, 1) for name in names)

    def _widths(self, name: str) -> list[str]:
        size = self._stated.get(name)
        return [f"{name}={label}" for label in size] if isinstance(size, Mapping) else [f"{name}="]

    def width(self, name: str, label: str) -> str:
        """The unknown for how much of the axis `name` the tensor with this label holds."""
        return f"{name}={label}" if isinstance(self._stated.get(name), Mapping) else f"{name}="

    def labels(self, name: str) -> list[str]:
        size = self._stated.get(name)
        if size is None or isinstance(size, int | str):
            return list(map(str, range(self[name] // max(self[f"{name}="], 1))))
        return list(size)

    def members(self, end: RuleSide) -> list[StackIndex]:
        return list(itertools.product(*map(self.labels, end.own)))

    def axes(self, end: RuleSide) -> Axes:
        return layouts.spelled_out(end.axes, self._rest)

    def member_axes(self, end: RuleSide, member: StackIndex) -> Axes:
        widths = {name: self.width(name, label) for name, label in zip(end.own, member, strict=True)}
        return tuple(tuple(widths.get(name, name) for name in group) for group in self.axes(end))

    def shape(self, end: RuleSide, member: StackIndex) -> Shape:
        return tuple(map(self._product, self.member_axes(end, member)))

    def __str__(self) -> str:
        return ", ".join(f"{name} = {size}" for name, size in self.items() if name.isidentifier())

    def check_fit(self, name: str, member: StackIndex, shape: Shape) -> None:
        """Raise unless a source's shape agrees with what is known."""
        axes, layout = self.member_axes(self._ends[0], member), layouts.show(self._ends[0].axes)
        if len(axes) != len(shape):
            raise BridgeError(f'{name} has the shape {shape}, but "{layout}" has {len(axes)} axes.')
        for group, length in zip(axes, shape, strict=True):
            known = self._product(group)
            if known != length and (all(axis in self for axis in group) or not known or length % known):
                raise BridgeError(f'{name} has the shape {shape}, which is not "{layout}" with {self}.')

    def check_solved(self) -> None:
        own = [name for end in self._ends for name in end.own]
        needed = [*layouts.names(self.axes(self._ends[0])), *own, *(w for name in own for w in self._widths(name))]
        unknown = [name for name in dict.fromkeys(needed) if name not in self]
        if named := [self.aliases[name] for name in unknown if name in self.aliases]:
            example = setting(named[-1], 64)
            raise BridgeError(
                f"{' or '.join(named)} cannot be read. Give like, or give its value: in the rule's sizes, or to a "
                f"preset as in {example}."
            )
        if unknown:
            axes = " and ".join(dict.fromkeys(name.partition("=")[0] for name in unknown))
            raise BridgeError(f"the size of {axes} cannot be solved. Give it in the rule's sizes, or give like.")
        for name in own:
            if sum(self[self.width(name, label)] for label in self.labels(name)) != self[name]:
                raise BridgeError(f"the parts of {name} do not add up to its length, {self[name]}.")

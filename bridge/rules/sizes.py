"""Solves for the lengths of a rule's axes.

Each named axis is an unknown. A placeholder `n` that is an axis brings two more: `n#` is how many tensors lie along it,
and `n=` is their width, or how much of the axis each holds. Where the widths differ, each has its own, `n=LABEL`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from bridge.core.box import Shape, Span
from bridge.core.errors import BridgeError
from bridge.core.remedies import setting
from bridge.rules import layouts
from bridge.rules.checks import OR, Size
from bridge.rules.layouts import REST, Axes
from bridge.rules.rule_sides import RuleSide, StackIndex

T = TypeVar("T")
_ShapedSide = tuple[RuleSide, Mapping[StackIndex, Shape]]  # a side, and the shapes of its tensors that are known


class _Product(NamedTuple):
    """The equation that some unknowns multiply to a number, or to another unknown."""

    factors: Sequence[str]
    total: int | str


def _count(axis: str) -> str:
    return f"{axis}#"


def _width(axis: str, label: str = "") -> str:
    return f"{axis}={label}"


class Sizes(dict[str, int]):
    """The unknowns of a rule that could be solved, with their values.

    They follow from the rule's `stated` sizes, the `named` ones, the sources' shapes and the targets', in that order.
    """

    def __init__(
        self, stated: Mapping[str, Size], named: Mapping[str, int], source: _ShapedSide, target: _ShapedSide
    ) -> None:
        super().__init__()
        self._stated = stated
        self._source, source_shapes = source
        self._target, _ = target
        self._stacking = self._source.own + self._target.own
        self._unequal = {axis for axis, size in stated.items() if isinstance(size, Mapping)}
        self._rest_rank = _rank_of_rest(self._source, source_shapes)

        self._aliases: dict[str, str] = {}  # the unknowns that the rule gives as the name of a size
        self.stand_ins: dict[str, int] = {}  # for each name that is not known, the number that is used in its place
        for unknown, given in dict(self._given()).items():
            size = self._name_or_stand_in(given, named) if isinstance(given, str) else given
            if isinstance(size, str):
                self._aliases[unknown] = size
            else:
                self[unknown] = size
        for unknown, alias in self._aliases.items():
            if alias in named:
                self[unknown] = named[alias]

        products, sums = self._stack_equations()
        for side, shapes in (source, target):
            self._count_tensors(side, shapes)
            products += self._shape_equations(side, shapes)
            self._solve(products, sums)

    def __str__(self) -> str:
        return ", ".join(f"{name} = {size}" for name, size in self.items() if name.isidentifier())

    def _name_or_stand_in(self, size: str, named: Mapping[str, int]) -> str | int:
        name, *others = size.split(OR)
        if name in named:
            return name
        for other in others:
            number = int(other) if other.isdecimal() else named.get(other)
            if number is not None:
                self.stand_ins[name] = number
                return number
        return name

    def _given(self) -> Iterator[tuple[str, int | str]]:
        """The unknowns that the rule itself gives, each as a number or as the name of a size."""
        for axis, size in self._stated.items():
            if isinstance(size, int | str):
                yield axis, size
            elif isinstance(size, Mapping):
                for label, width in size.items():
                    yield _width(axis, label), width
            else:
                yield _count(axis), len(size)
        for side in (self._source, self._target):
            for axis in side.own:
                if axis not in layouts.names(side.axes):
                    yield _width(axis), 1

    def _stack_equations(self) -> tuple[list[_Product], dict[str, list[str]]]:
        """A stacking axis is as long as its count times its width, or as the sum of its widths."""
        products = []
        sums = {}
        for axis in self._stacking:
            if axis in self._unequal:
                sums[axis] = self._all_widths(axis)
            else:
                products.append(_Product((_count(axis), _width(axis)), axis))
        return products, sums

    def _count_tensors(self, side: RuleSide, shapes: Mapping[StackIndex, Shape]) -> None:
        if not shapes:
            return
        for position, axis in enumerate(side.own):
            labels = {index[position] for index in shapes}
            self.setdefault(_count(axis), len(labels))

    def _shape_equations(self, side: RuleSide, shapes: Mapping[StackIndex, Shape]) -> list[_Product]:
        """Each axis of a tensor is as long as the product of its group."""
        products: list[_Product] = []
        for (_, shape), index in self.kinds(side, shapes).items():
            groups = self._axes_at(side, index)
            if len(groups) == len(shape):
                products += map(_Product, groups, shape)
        return products

    def _solve(self, products: Sequence[_Product], sums: Mapping[str, Sequence[str]]) -> None:
        """Solve each equation that has one unknown left, until no more can be."""
        while True:
            known_before = len(self)
            for factors, total in products:
                self._solve_product(factors, total)
            for axis, terms in sums.items():
                self._solve_sum(terms, axis)
            if len(self) == known_before:
                return

    def _solve_product(self, factors: Sequence[str], total: int | str) -> None:
        unknown = [name for name in factors if name not in self]
        if isinstance(total, str):
            if total not in self:
                if not unknown:
                    self[total] = self._product(factors)
                return
            total = self[total]
        if len(unknown) == 1:
            known = self._product(factors)
            if known and total % known == 0:
                self[unknown[0]] = total // known

    def _solve_sum(self, terms: Sequence[str], total: str) -> None:
        unknown = [term for term in terms if term not in self]
        known = sum(self.get(term, 0) for term in terms)
        if not unknown:
            self.setdefault(total, known)
        elif len(unknown) == 1 and total in self and self[total] >= known:
            self[unknown[0]] = self[total] - known

    def _product(self, names: Sequence[str]) -> int:
        """The product of those of `names` that are known."""
        return math.prod(self.get(name, 1) for name in names)

    def _all_widths(self, axis: str) -> list[str]:
        size = self._stated.get(axis)
        if isinstance(size, Mapping):
            return [_width(axis, label) for label in size]
        return [_width(axis)]

    def _width_of(self, axis: str, label: str) -> str:
        """The unknown for how much of `axis` the tensor with this label holds."""
        if axis in self._unequal:
            return _width(axis, label)
        return _width(axis)

    def kind(self, side: RuleSide, index: StackIndex) -> StackIndex:
        """What the tensors of a stack have in common that have the same widths as the one at `index`."""
        if not self._unequal:
            return ()
        return tuple(label for axis, label in zip(side.own, index, strict=True) if axis in self._unequal)

    def kinds(self, side: RuleSide, shapes: Mapping[StackIndex, Shape]) -> dict[tuple[StackIndex, Shape], StackIndex]:
        """The first index of each kind and shape. Whatever holds for its size holds for all the others'."""
        first: dict[tuple[StackIndex, Shape], StackIndex] = {}
        for index, shape in shapes.items():
            first.setdefault((self.kind(side, index), shape), index)
        return first

    def widths_at(self, side: RuleSide, index: StackIndex) -> dict[str, str]:
        """For each axis that a side stacks along, the unknown that stands for it in the tensor at `index`."""
        return {axis: self._width_of(axis, label) for axis, label in zip(side.own, index, strict=True)}

    def labels(self, axis: str) -> list[str]:
        """The values that a stacking placeholder takes, in order."""
        size = self._stated.get(axis)
        if size is None or isinstance(size, int | str):
            count = self[axis] // max(self[_width(axis)], 1)
            return list(map(str, range(count)))
        return list(size)

    def spans(self, axis: str) -> dict[str, Span]:
        """Where along `axis` the tensor with each label starts and stops."""
        labels = self.labels(axis)
        edges = itertools.accumulate((self[self._width_of(axis, label)] for label in labels), initial=0)
        return dict(zip(labels, itertools.pairwise(edges), strict=True))

    def stack_indices(self, side: RuleSide) -> list[StackIndex]:
        """The index of each tensor that a side has."""
        return list(itertools.product(*map(self.labels, side.own)))

    def axes(self, side: RuleSide) -> Axes:
        """A side's axes, with the dots spelled out."""
        return layouts.spelled_out(side.axes, self._rest_rank)

    def _axes_at(self, side: RuleSide, index: StackIndex) -> Axes:
        """The axes of the tensor at `index`, which has only its own width of each stacking axis."""
        widths = self.widths_at(side, index)
        groups = []
        for group in self.axes(side):
            groups.append(tuple(widths.get(name, name) for name in group))
        return tuple(groups)

    def shape(self, side: RuleSide, index: StackIndex) -> Shape:
        """The shape of a side's tensor at `index`."""
        return tuple(map(self._product, self._axes_at(side, index)))

    def newly_named(self, named: Mapping[str, int]) -> dict[str, int]:
        """The sizes that the rule asks for by name, that `named` lacks, and that the shapes have given."""
        solved = {}
        for unknown, alias in self._aliases.items():
            if unknown in self and alias not in named:
                solved[alias] = self[unknown]
        return solved

    def shapes(self, side: RuleSide, indices: Iterable[StackIndex]) -> list[Shape]:
        """The shapes of a side's tensors at these indices."""
        return list(map(self.by_kind(side, partial(self.shape, side)), indices))

    def by_kind(self, side: RuleSide, work: Callable[[StackIndex], T]) -> Callable[[StackIndex], T]:
        """`work`, done only once for each kind of tensor in a stack."""
        results: dict[StackIndex, T] = {}

        def once(index: StackIndex) -> T:
            kind = self.kind(side, index)
            if kind not in results:
                results[kind] = work(index)
            return results[kind]

        return once

    def check_fit(self, name: str, index: StackIndex, shape: Shape) -> None:
        """Raise unless a source's shape agrees with what is known."""
        groups = self._axes_at(self._source, index)
        layout = layouts.show(self._source.axes)
        if len(groups) != len(shape):
            raise BridgeError(f'{name} has the shape {shape}, but "{layout}" has {len(groups)} axes.')
        for group, length in zip(groups, shape, strict=True):
            if not self._may_multiply_to(group, length):
                raise BridgeError(f'{name} has the shape {shape}, which is not "{layout}" with {self}.')

    def _may_multiply_to(self, group: Sequence[str], length: int) -> bool:
        known = self._product(group)
        if known == length:
            return True
        has_unknown = any(axis not in self for axis in group)
        return has_unknown and known != 0 and length % known == 0

    def check_solved(self, factors: Sequence[str]) -> None:
        """Raise unless every axis and each of the scale's `factors` has a value, and each stack fills its axis."""
        needed = [*layouts.names(self.axes(self._source)), *self._stacking, *factors]
        for axis in self._stacking:
            needed += self._all_widths(axis)
        unknown = [name for name in dict.fromkeys(needed) if name not in self]
        if unknown:
            raise self._unsolved(unknown)

        for axis in self._stacking:
            widths = [self[self._width_of(axis, label)] for label in self.labels(axis)]
            if sum(widths) != self[axis]:
                raise BridgeError(f"the parts of {axis} do not add up to its length, {self[axis]}.")

    def _unsolved(self, unknown: Sequence[str]) -> BridgeError:
        aliases = [self._aliases[name] for name in unknown if name in self._aliases]
        if aliases:
            return BridgeError(
                f"{' or '.join(aliases)} cannot be read. Give like, or give its value: in the rule's sizes, or to a "
                f"preset as in {setting(aliases[-1], 64)}."
            )
        axes = dict.fromkeys(name.partition("=")[0] for name in unknown)
        return BridgeError(
            f"the size of {' and '.join(axes)} cannot be solved. Give it in the rule's sizes, or give like."
        )


def _rank_of_rest(side: RuleSide, shapes: Mapping[StackIndex, Shape]) -> int:
    """How many axes the dots in a side's layout stand for."""
    if REST not in layouts.names(side.axes):
        return 0
    shape = next(iter(shapes.values()))
    other_axes = len(side.axes) - 1
    return max(len(shape) - other_axes, 0)

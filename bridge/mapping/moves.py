"""A rule, bound to the tensors that it matches: which become which, and how. It is the same code in both directions."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.box import Box, Shape
from bridge.core.elementwise import Computed, widened
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor, filled
from bridge.core.views import Flipped, Joined, Merged, Sliced, Split, reshaped, transposed
from bridge.mapping import layouts
from bridge.mapping.layouts import REST, Axes
from bridge.mapping.patterns import Pattern, placeholders
from bridge.mapping.rules import ROOT_SCALE, Rule

Member = tuple[str, ...]  # the values of one side's own placeholders


class End(NamedTuple):
    """One side of a rule. Its `own` placeholders are axes on the other side."""

    pattern: Pattern
    axes: Axes
    own: tuple[str, ...]


def ends(rule: Rule, jax_prefix: str = "", jax_separator: str = "/") -> tuple[End, End]:
    """The torch end and the JAX end."""
    in_torch, in_jax = placeholders(rule.torch), placeholders(rule.jax)
    choices: dict[str, Sequence[str] | None] = dict.fromkeys(in_torch.keys() ^ in_jax.keys())
    choices |= {name: list(size) for name, size in rule.sizes.items() if not isinstance(size, int | str)}
    left, right = rule._axes()
    return (
        End(Pattern(rule.torch, ".", choices), left, tuple(name for name in in_torch if name not in in_jax)),
        End(
            Pattern(jax_prefix + rule.jax, jax_separator, choices), right, tuple(n for n in in_jax if n not in in_torch)
        ),
    )


class Scaling(NamedTuple):
    """How a slot follows its parameter's scale s: by s to this `power`, or by |s| if it is a `magnitude`."""

    power: int
    magnitude: bool = False
    offset: bool = False


WEIGHT = Scaling(1, offset=True)


@dataclass
class Move:
    """The tensors that one rule takes together: one, or a stack of layers, or the parts of a fused projection."""

    rule: Rule
    source: End
    target: End
    forward: bool
    shared: dict[str, str]
    sources: dict[Member, str] = field(default_factory=dict)
    targets: dict[Member, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    _rest: int = 0  # how many axes the dots stand for

    @property
    def name(self) -> str:
        return _filled_in(self.source.pattern, self.shared)

    @property
    def layout(self) -> str:
        same = self.source.axes == self.target.axes
        text = "" if same else f"{layouts.show(self.source.axes)} -> {layouts.show(self.target.axes)}"
        return ", ".join(filter(None, [text, self.rule.flip and f"flip {' '.join(self.rule.flip)}"]))

    @property
    def source_shapes(self) -> dict[str, Shape]:
        return self._shapes(self.source, self.sources)

    @property
    def target_shapes(self) -> dict[str, Shape]:
        return self._shapes(self.target, self.targets)

    def _shapes(self, end: End, names: Mapping[Member, str]) -> dict[str, Shape]:
        return {name: layouts.shape_of(self._member_axes(end, member), self.sizes) for member, name in names.items()}

    @property
    def scale(self) -> float:
        if isinstance(scale := self.rule.scale, str):
            root = ROOT_SCALE.fullmatch(scale)
            assert root
            return math.prod(self.sizes[name] for name in root[2].split()) ** (-0.5 if root[1] else 0.5)
        return scale

    def _labels(self, name: str) -> list[str]:
        size = self.rule.sizes.get(name)
        if size is None or isinstance(size, int | str):
            return list(map(str, range(self.sizes[name] // self.sizes.get(f"{name}=", 1))))
        return list(size)

    def _width(self, name: str, label: str) -> str:
        """The variable for how much of the axis `name` the tensor with this label holds."""
        return f"{name}={label}" if isinstance(self.rule.sizes.get(name), Mapping) else f"{name}="

    def _member_axes(self, end: End, member: Member) -> Axes:
        widths = {name: self._width(name, label) for name, label in zip(end.own, member, strict=True)}
        return tuple(
            tuple(widths.get(name, name) for name in group) for group in layouts.spelled_out(end.axes, self._rest)
        )

    def solve(self, shapes: Mapping[str, Shape], hints: Mapping[Member, Shape], named: dict[str, int]) -> None:
        """Find every size, from the rule, the sources' `shapes`, `named` sizes, and `hints` at the targets' shapes.

        Sizes that the rule names and that are found here are added to `named`.
        """
        sizes, aliases, sums = self._given(named)
        self.sizes = sizes
        first = shapes[next(iter(self.sources.values()))]
        dots = REST in layouts.names(self.source.axes)
        self._rest = max(len(first) - len(self.source.axes) + 1, 0) if dots else 0

        def equations(end: End, found: Mapping[Member, Shape]) -> Iterator[tuple[Sequence[str], int]]:
            for member, shape in found.items():
                if len(axes := self._member_axes(end, member)) == len(shape):
                    yield from zip(axes, shape, strict=True)
            for name, count in self._counts(end, found).items():
                sizes.setdefault(f"{name}#", count)
            for name in end.own:
                if name in sizes and not isinstance(self.rule.sizes.get(name), Mapping):
                    yield (f"{name}#", f"{name}="), sizes[name]

        for end, found in ((self.source, {m: shapes[name] for m, name in self.sources.items()}), (self.target, hints)):
            for _ in range(2):  # an axis that is cut into equal parts links the two sides both ways
                layouts.solve(sizes, [*equations(end, found), *equations(self.target, {})], sums)
                for name in (*self.source.own, *self.target.own):
                    if f"{name}#" in sizes and f"{name}=" in sizes:
                        sizes.setdefault(name, sizes[f"{name}#"] * sizes[f"{name}="])
            layouts.solve(sizes, equations(self.source, {m: shapes[name] for m, name in self.sources.items()}), sums)
        named |= {alias: sizes[name] for name, alias in aliases.items() if name in sizes and alias not in named}
        self._check(shapes, aliases)
        members = itertools.product(*map(self._labels, self.target.own))
        self.targets = {
            m: self.target.pattern.format(self.shared | dict(zip(self.target.own, m, strict=True))) for m in members
        }

    def _given(self, named: Mapping[str, int]) -> tuple[dict[str, int], dict[str, str], list[tuple[str, list[str]]]]:
        """The sizes that are stated, those that are stated by name, and the axes that are sums of unequal parts."""
        stated: dict[str, int | str] = {}
        sums = []
        for name, size in self.rule.sizes.items():
            if isinstance(size, int | str):
                stated[name] = size
            elif isinstance(size, Mapping):
                stated |= {f"{name}={label}": width for label, width in size.items()}
                sums.append((name, [f"{name}={label}" for label in size]))
            else:
                stated[f"{name}#"] = len(size)
        for end in (self.source, self.target):
            stated |= {f"{name}=": 1 for name in end.own if name not in layouts.names(end.axes)}
        aliases = {name: size for name, size in stated.items() if isinstance(size, str)}
        sizes = {name: named.get(size, 0) if isinstance(size, str) else size for name, size in stated.items()}
        return {name: size for name, size in sizes.items() if size}, aliases, sums

    @staticmethod
    def _counts(end: End, members: Mapping[Member, Shape]) -> dict[str, int]:
        return {name: len(set(column)) for name, column in zip(end.own, zip(*members, strict=True), strict=False)}

    def _check(self, shapes: Mapping[str, Shape], aliases: Mapping[str, str]) -> None:
        stated = ", ".join(f"{name} = {size}" for name, size in self.sizes.items() if name.isidentifier())
        for member, name in self.sources.items():
            axes = self._member_axes(self.source, member)
            if len(axes) != len(shapes[name]):
                raise BridgeError(
                    f'{name} has the shape {shapes[name]}, but "{layouts.show(self.source.axes)}" has {len(axes)} axes.'
                )
            for group, length in zip(axes, shapes[name], strict=True):
                known = math.prod(self.sizes.get(axis, 1) for axis in group)
                if known != length and (all(axis in self.sizes for axis in group) or not known or length % known):
                    raise BridgeError(
                        f'{name} has the shape {shapes[name]}, which is not "{layouts.show(self.source.axes)}" with {stated}.'
                    )
        needed = [*layouts.names(layouts.spelled_out(self.source.axes, self._rest)), *self.source.own]
        for end in (self.source, self.target):
            for name in end.own:
                size = self.rule.sizes.get(name)
                needed += [f"{name}={label}" for label in size] if isinstance(size, Mapping) else [f"{name}="]
        if unknown := [name for name in dict.fromkeys(needed) if name not in self.sizes]:
            if named := [aliases[name] for name in unknown if name in aliases]:
                raise BridgeError(
                    f"{' or '.join(named)} cannot be read. Give it, as in --set {named[-1]}=N, or give like."
                )
            axes_ = " and ".join(dict.fromkeys(name.partition("=")[0] for name in unknown))
            raise BridgeError(f"the size of {axes_} cannot be solved. Give it in the rule's sizes, or give like.")
        for end in (self.source, self.target):
            for name in end.own:
                if sum(self.sizes[self._width(name, label)] for label in self._labels(name)) != self.sizes[name]:
                    raise BridgeError(f"the parts of {name} do not add up to its length, {self.sizes[name]}.")
        expected = set(itertools.product(*map(self._labels, self.source.own)))
        if missing := sorted(expected - self.sources.keys()):
            name = self.source.pattern.format(self.shared | dict(zip(self.source.own, missing[0], strict=True)))
            raise BridgeError(
                f"{name} is missing. Stacked indices must run from 0 with no gaps, and every label is needed."
            )
        if extra := sorted(self.sources.keys() - expected):
            raise BridgeError(f"{self.sources[extra[0]]} is beyond the stack's length, with {stated}.")

    def apply(self, tensors: Mapping[str, LazyTensor], scaling: Scaling | None = WEIGHT) -> dict[str, LazyTensor]:
        """The targets, by name. A scaled one is at least float32, so that it is rounded only once."""
        for name, shape in self.source_shapes.items():
            if name not in tensors:
                raise BridgeError(f"{name} has none, while others that are stacked with it do.")
            if tensors[name].shape != shape:
                raise BridgeError(f"it has the shape {tensors[name].shape}, and its parameter {shape}.")
        kinds = {tensors[name].dtype for name in self.sources.values()}
        if len(kinds) > 1:
            raise BridgeError(
                "tensors of different dtypes cannot be stacked. Convert with dtype first, then with rules."
            )
        whole, axes = self._stacked(tensors, (), self.source.own)
        if self.rule.flip:
            whole = Flipped(whole, [axes.index(name) for name in self.rule.flip])
        return {name: self._scaled(self._cut(whole, axes, member), scaling) for member, name in self.targets.items()}

    def _factored(self, end: End) -> list[tuple[str, ...]]:
        """The end's axes, with its stacking placeholders joined to the first, where they take up no room."""
        axes = list(layouts.spelled_out(end.axes, self._rest))
        extra = tuple(name for name in end.own if name not in layouts.names(end.axes))
        return [extra + axes[0], *axes[1:]] if axes else [extra] * bool(extra)

    def _factors(self, end: End, member: Member) -> list[Shape]:
        sizes = self.sizes | {n: self.sizes[self._width(n, label)] for n, label in zip(end.own, member, strict=True)}
        return [tuple(sizes[name] for name in group) for group in self._factored(end)]

    def _stacked(
        self, tensors: Mapping[str, LazyTensor], member: Member, left: Sequence[str]
    ) -> tuple[LazyTensor, list[str]]:
        """All the sources as one tensor with an axis for each name, and those names."""
        axes = [name for group in self._factored(self.source) for name in group]
        if not left:
            return reshaped(tensors[self.sources[member]], self._factors(self.source, member), Split), axes
        parts = [self._stacked(tensors, (*member, label), left[1:])[0] for label in self._labels(left[0])]
        return Joined(parts, axes.index(left[0])), axes

    def _cut(self, whole: LazyTensor, axes: list[str], member: Member) -> LazyTensor:
        """One target: its share of the whole, with the axes in its order and merged."""
        ranges = whole.box.ranges
        for name, label in zip(self.target.own, member, strict=True):
            labels = self._labels(name)
            widths = [self.sizes[self._width(name, other)] for other in labels[: labels.index(label) + 1]]
            ranges[axes.index(name)] = sum(widths[:-1]), sum(widths)
        part = Sliced(whole, Box.of(ranges)) if member else whole
        order = [axes.index(name) for group in self._factored(self.target) for name in group]
        merged = reshaped(transposed(part, order), self._factors(self.target, member), Merged)
        if not layouts.spelled_out(self.target.axes, self._rest) and merged.shape:
            merged = reshaped(merged, [()], Split)
        return merged if merged.nbytes else filled(merged.shape, merged.dtype)

    def changes_values(self, scaling: Scaling | None = WEIGHT) -> bool:
        return self.scale != 1 or bool(self.rule.offset and scaling and scaling.offset)

    def _scaled(self, tensor: LazyTensor, scaling: Scaling | None) -> LazyTensor:
        if not self.changes_values(scaling):
            return tensor
        if scaling is None:
            raise BridgeError("its parameter is scaled, and it is not known how this slot follows a scale. Skip it.")
        if not dtypes.is_float(tensor.dtype):
            raise BridgeError("only floating-point tensors can take a scale or an offset.")
        factor = (abs(self.scale) if scaling.magnitude else self.scale) ** scaling.power
        offset, tensor = self.rule.offset * scaling.offset, widened(tensor)
        if self.forward:
            return Computed([tensor], tensor.dtype, lambda x: x * factor + offset if offset else x * factor)
        return Computed([tensor], tensor.dtype, lambda x: (x - offset) / factor)


def _filled_in(pattern: Pattern, values: Mapping[str, str]) -> str:
    return pattern.format({name: f"{{{name}}}" for name in pattern.names} | dict(values))

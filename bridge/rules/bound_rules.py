"""A rule, bound to the tensors that it matches: which become which, and how. It is the same code in both directions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.box import Box, Shape
from bridge.core.elementwise import Computed, widened
from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor, filled
from bridge.core.views import Flipped, Joined, Merged, Sliced, Split, reshaped, transposed
from bridge.rules import layouts
from bridge.rules.rule_sides import RuleSide, StackIndex
from bridge.rules.sizes import Sizes
from bridge.rules.statements import ROOT_SCALE, Rule


class Scaling(NamedTuple):
    """How a slot follows its parameter's scale s: by s to this `power`, or by |s| if it is a `magnitude`."""

    power: int
    magnitude: bool = False
    offset: bool = False


WEIGHT = Scaling(1, offset=True)


@dataclass
class BoundRule:
    """The tensors that one rule takes together: one, or a stack of layers, or the parts of a fused projection."""

    rule: Rule
    source: RuleSide
    target: RuleSide
    forward: bool
    shared: dict[str, str]  # the values of the placeholders that both names have
    sources: dict[StackIndex, str] = field(default_factory=dict)
    targets: dict[StackIndex, str] = field(default_factory=dict)
    sizes: Sizes = field(init=False)

    @property
    def name(self) -> str:
        return self.source.name(self.shared, tuple(f"{{{name}}}" for name in self.source.own))

    @property
    def layout(self) -> str:
        moves = [f"{layouts.show(self.source.axes)} -> {layouts.show(self.target.axes)}"]
        flips = [f"flip {' '.join(self.rule.flip)}"]
        return ", ".join(moves * (self.source.axes != self.target.axes) + flips * bool(self.rule.flip))

    @property
    def renames(self) -> bool:
        """Whether the names differ in more than their separators."""
        before, after = ([name.replace("/", ".") for name in end.values()] for end in (self.sources, self.targets))
        return before != after

    @property
    def source_shapes(self) -> dict[str, Shape]:
        return {name: self.sizes.shape(self.source, member) for member, name in self.sources.items()}

    @property
    def target_shapes(self) -> dict[str, Shape]:
        return {name: self.sizes.shape(self.target, member) for member, name in self.targets.items()}

    @property
    def scale(self) -> float:
        if isinstance(scale := self.rule.scale, str):
            root = ROOT_SCALE.fullmatch(scale)
            assert root
            return math.prod(self.sizes[name] for name in root[2].split()) ** (-0.5 if root[1] else 0.5)
        return scale

    def solve(self, shapes: Mapping[str, Shape], hints: Mapping[StackIndex, Shape], named: dict[str, int]) -> None:
        """Find the sizes and the targets. Sizes that the rule asks for by name, and that are found, go into `named`."""
        found = {member: shapes[name] for member, name in self.sources.items()}
        sizes = self.sizes = Sizes(self.rule.sizes, named, (self.source, found), (self.target, hints))
        for member, name in self.sources.items():
            sizes.check_fit(name, member, found[member])
        named |= {alias: sizes[name] for name, alias in sizes.aliases.items() if name in sizes and alias not in named}
        sizes.check_solved()
        expected = sizes.members(self.source)
        if missing := [member for member in expected if member not in self.sources]:
            name = self.source.name(self.shared, missing[0])
            raise BridgeError(f"{name} is missing. A stack needs every label, or every index from 0.")
        if extra := sorted(self.sources.keys() - set(expected)):
            raise BridgeError(f"{self.sources[extra[0]]} is beyond the stack's length, with {sizes}.")
        self.sources = {member: self.sources[member] for member in expected}
        self.targets = {member: self.target.name(self.shared, member) for member in sizes.members(self.target)}

    def apply(self, tensors: Mapping[str, LazyTensor], scaling: Scaling | None = WEIGHT) -> dict[str, LazyTensor]:
        """The targets, by name. A scaled one is at least float32, so that it is rounded only once."""
        for name, shape in self.source_shapes.items():
            if name not in tensors:
                raise BridgeError(f"{name} has none, while others that are stacked with it do.")
            if tensors[name].shape != shape:
                raise BridgeError(f"it has the shape {tensors[name].shape}, and its parameter {shape}.")
        if len({tensors[name].dtype for name in self.sources.values()}) > 1:
            remedy = f"First make a copy with {option('dtype', 'float32')} and no rules, and convert that."
            raise BridgeError(f"tensors of different dtypes cannot be stacked. {remedy}")
        axes = layouts.names(self._factored(self.source))
        whole = self._stacked(tensors, axes, ())
        if self.rule.flip:
            whole = Flipped(whole, [axes.index(name) for name in self.rule.flip])
        return {name: self._scaled(self._cut(whole, axes, member), scaling) for member, name in self.targets.items()}

    def _factored(self, end: RuleSide) -> layouts.Axes:
        """The end's axes, with its stacking placeholders joined to the first, where they take up no room."""
        axes = self.sizes.axes(end)
        extra = tuple(name for name in end.own if name not in layouts.names(end.axes))
        return (extra + axes[0], *axes[1:]) if axes else (extra,) * bool(extra)

    def _factors(self, end: RuleSide, member: StackIndex) -> list[Shape]:
        widths = {name: self.sizes.width(name, label) for name, label in zip(end.own, member, strict=True)}
        return [tuple(self.sizes[widths.get(name, name)] for name in group) for group in self._factored(end)]

    def _stacked(self, tensors: Mapping[str, LazyTensor], axes: Sequence[str], member: StackIndex) -> LazyTensor:
        """The sources that begin with `member`, as one tensor with these axes."""
        if len(member) == len(self.source.own):
            return reshaped(tensors[self.sources[member]], self._factors(self.source, member), Split)
        name = self.source.own[len(member)]
        parts = [self._stacked(tensors, axes, (*member, label)) for label in self.sizes.labels(name)]
        return Joined(parts, axes.index(name))

    def _cut(self, whole: LazyTensor, axes: Sequence[str], member: StackIndex) -> LazyTensor:
        """One target: its share of the whole, with the axes in its order and merged."""
        ranges = whole.box.ranges
        for name, label in zip(self.target.own, member, strict=True):
            labels = self.sizes.labels(name)
            widths = [self.sizes[self.sizes.width(name, other)] for other in labels[: labels.index(label) + 1]]
            ranges[axes.index(name)] = sum(widths[:-1]), sum(widths)
        part = Sliced(whole, Box.of(ranges)) if member else whole
        order = [axes.index(name) for name in layouts.names(self._factored(self.target))]
        merged = reshaped(transposed(part, order), self._factors(self.target, member), Merged)
        if merged.shape and not self.sizes.axes(self.target):  # one of a stack of scalars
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

"""A rule, bound to the tensors that it matches: which become which, and how. It is the same code in both directions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.box import Box, Shape
from bridge.core.elementwise import Scaled, widened
from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor, filled
from bridge.core.views import Flipped, Joined, Merged, Sliced, Split, reshaped, transposed
from bridge.rules import layouts
from bridge.rules.checks import ROOT_SCALE, scale_factors
from bridge.rules.padding import Resize, target_length
from bridge.rules.rule_sides import RuleSide, StackIndex
from bridge.rules.sizes import Sizes
from bridge.rules.statements import Rule


class Scaling(NamedTuple):
    """How a tensor follows the scale and the offset of its parameter's rule.

    Attributes:
        power: It is multiplied by the scale to this power.
        magnitude: The scale's sign is left out.
        offset: It takes the rule's offset too.
    """

    power: int
    magnitude: bool = False
    offset: bool = False

    def factor(self, scale: float) -> float:
        """What the tensor is multiplied by, under a rule with this `scale`."""
        return (abs(scale) if self.magnitude else scale) ** self.power

    def shift(self, offset: float) -> float:
        """What is then added to it, under a rule with this `offset`."""
        return offset if self.offset else 0.0


WEIGHT = Scaling(1, offset=True)


@dataclass
class BoundRule:
    """The tensors that one rule takes together: one, or a stack of layers, or the parts of a fused projection.

    Attributes:
        rule: The rule as the user wrote it.
        source: The side that is read.
        target: The side that is made.
        shared: The values of the placeholders that both names have.
        sources: The names of the tensors that are read.
        targets: The names of the tensors that are made. `solve` sets them.
        sizes: The lengths of the layout's axes. `solve` sets them.
        resize: What is done to the padded axis, if its length changes. `solve` sets it.
    """

    rule: Rule
    source: RuleSide
    target: RuleSide
    shared: dict[str, str]
    sources: dict[StackIndex, str] = field(default_factory=dict)
    targets: dict[StackIndex, str] = field(default_factory=dict)
    sizes: Sizes = field(init=False)
    resize: Resize | None = None

    @property
    def name(self) -> str:
        """The source's name for messages, with a stack's placeholders left in."""
        placeholders = tuple(f"{{{name}}}" for name in self.source.own)
        return self.source.name(self.shared, placeholders)

    @property
    def rearranges(self) -> bool:
        """Whether the layout, a flip or padding moves any element."""
        return self.source.axes != self.target.axes or bool(self.rule.flip or self.resize)

    @property
    def layout(self) -> str:
        """The layout and the flip as a plan shows them, in the direction that the rule runs."""
        steps = []
        if self.source.axes != self.target.axes:
            steps.append(f"{layouts.show(self.source.axes)} -> {layouts.show(self.target.axes)}")
        if self.rule.flip:
            steps.append(f"flip {' '.join(self.rule.flip)}")
        if self.resize:
            steps.append(str(self.resize))
        return ", ".join(steps)

    @property
    def renames(self) -> bool:
        """Whether the names differ in more than their separators."""
        before = [name.replace("/", ".") for name in self.sources.values()]
        after = [name.replace("/", ".") for name in self.targets.values()]
        return before != after

    @property
    def source_shapes(self) -> dict[str, Shape]:
        """The shape of each source, by name."""
        shapes = dict(zip(self.sources.values(), self.sizes.shapes(self.source, self.sources), strict=True))
        if self.resize:
            return {name: self.resize.shape(shape, self.resize.before) for name, shape in shapes.items()}
        return shapes

    @property
    def target_shapes(self) -> dict[str, Shape]:
        """The shape of each target, by name."""
        return dict(zip(self.targets.values(), self.sizes.shapes(self.target, self.targets), strict=True))

    @property
    def scale(self) -> float:
        """The rule's scale as a number."""
        scale = self.rule.scale
        if not isinstance(scale, str):
            return scale
        root = ROOT_SCALE.fullmatch(scale)
        assert root  # the rule has checked it
        product = math.prod(self.sizes[axis] for axis in root["axes"].split())
        exponent = -0.5 if root["reciprocal"] else 0.5
        return product**exponent

    def changes_values(self, scaling: Scaling | None = WEIGHT) -> bool:
        """Whether a tensor that follows this `scaling` is multiplied or offset."""
        takes_offset = scaling is not None and scaling.offset
        return self.scale != 1 or (takes_offset and self.rule.offset != 0)

    def solve(self, shapes: Mapping[str, Shape], hints: Mapping[StackIndex, Shape], named: dict[str, int]) -> None:
        """Find the sizes and the targets.

        Args:
            shapes: The sources' shapes, by name.
            hints: The targets' shapes, where a template gives them.
            named: The sizes that rules may ask for by name. Those that this rule finds are added to it.

        Raises:
            BridgeError: If a shape does not fit, a size stays unknown, or a stack has a gap.
        """
        source_shapes = {index: shapes[name] for index, name in self.sources.items()}
        self.resize = resize = self._resize_for(source_shapes, hints)
        if resize:
            source_shapes = {index: resize.result(shape) for index, shape in source_shapes.items()}
        sizes = Sizes(self.rule.sizes, named, (self.source, source_shapes), (self.target, hints))
        self.sizes = sizes
        for (_, shape), index in sizes.kinds(self.source, source_shapes).items():
            sizes.check_fit(self.sources[index], index, shape)
        named.update(sizes.newly_named(named))
        sizes.check_solved(scale_factors(self.rule.scale))

        source_indices = sizes.stack_indices(self.source)
        self._check_stack(source_indices)
        self.sources = {index: self.sources[index] for index in source_indices}
        target_indices = sizes.stack_indices(self.target)
        self.targets = {index: self.target.name(self.shared, index) for index in target_indices}

    def _resize_for(self, shapes: Mapping[StackIndex, Shape], hints: Mapping[StackIndex, Shape]) -> Resize | None:
        if not self.rule.pad:
            return None
        ((name, usual),) = self.rule.pad.items()
        before = _length_of(name, self.source, shapes)
        if before is None:
            return None
        after = target_length(name, before, _length_of(name, self.target, hints), usual, self.source.is_torch)
        return None if after == before else Resize(self.source.axes.index((name,)), before, after)

    def _check_stack(self, expected: Sequence[StackIndex]) -> None:
        for index in expected:
            if index not in self.sources:
                name = self.source.name(self.shared, index)
                raise BridgeError(f"{name} is missing. A stack needs every label, or every index from 0.")
        extra = self.sources.keys() - set(expected)
        if extra:
            name = self.sources[min(extra)]
            raise BridgeError(f"{name} is beyond the stack's length, with {self.sizes}.")

    def apply(self, tensors: Mapping[str, LazyTensor], scaling: Scaling | None = WEIGHT) -> dict[str, LazyTensor]:
        """The targets, by name. A scaled one is at least float32, so that it is rounded only once.

        The sources are split into the layout's named axes and joined into one tensor. Each target is cut from that.
        `scaling` is None for an optimizer slot of which it is not known how it follows a scale.
        """
        self._check_sources(tensors)
        axes = layouts.names(self._groups(self.source))
        whole = self._stacked(tensors, axes)
        if self.rule.flip:
            whole = Flipped(whole, [axes.index(name) for name in self.rule.flip])

        parts = self._cut(whole, axes)
        if self.changes_values(scaling):
            return {name: self._scaled(part, scaling) for name, part in parts.items()}
        return parts

    def _check_sources(self, tensors: Mapping[str, LazyTensor]) -> None:
        for name, shape in self.source_shapes.items():
            if name not in tensors:
                raise BridgeError(lacking_slot(name))
            if tensors[name].shape != shape:
                raise BridgeError(f"it has the shape {tensors[name].shape}, and its parameter {shape}.")
        source_dtypes = {tensors[name].dtype for name in self.sources.values()}
        if len(source_dtypes) > 1:
            remedy = f"First make a copy with {option('dtype', 'float32')} and no rules, and convert that."
            raise BridgeError(f"tensors of different dtypes cannot be stacked. {remedy}")

    def _groups(self, side: RuleSide) -> layouts.Axes:
        """A side's axes, with its stacking placeholders joined to the first, where they take up no room."""
        axes = self.sizes.axes(side)
        stacking = tuple(name for name in side.own if name not in layouts.names(side.axes))
        if not stacking:
            return axes
        if not axes:
            return (stacking,)
        return (stacking + axes[0], *axes[1:])

    def _factors(self, side: RuleSide, index: StackIndex) -> list[Shape]:
        """For each axis of one tensor, the lengths of the named axes that it is made of."""
        widths = self.sizes.widths_at(side, index)
        factors = []
        for group in self._groups(side):
            lengths = [self.sizes[widths.get(name, name)] for name in group]
            factors.append(tuple(lengths))
        return factors

    def _stacked(self, tensors: Mapping[str, LazyTensor], axes: Sequence[str]) -> LazyTensor:
        """The sources as one tensor with these axes."""
        factors = self.sizes.by_kind(self.source, partial(self._factors, self.source))
        parts = []
        for index, name in self.sources.items():
            tensor = self.resize.apply(tensors[name]) if self.resize else tensors[name]
            parts.append(reshaped(tensor, factors(index), Split))
        for axis in reversed(self.source.own):  # the last placeholder varies fastest
            count = len(self.sizes.labels(axis))
            parts = [Joined(parts[start : start + count], axes.index(axis)) for start in range(0, len(parts), count)]
        (whole,) = parts
        return whole

    def _cut(self, whole: LazyTensor, axes: Sequence[str]) -> dict[str, LazyTensor]:
        """Each target: its share of the whole, with the axes in its order and merged."""
        spans = [(axes.index(axis), self.sizes.spans(axis)) for axis in self.target.own]
        order = [axes.index(name) for name in layouts.names(self._groups(self.target))]
        factors = self.sizes.by_kind(self.target, partial(self._factors, self.target))
        is_scalar = not self.sizes.axes(self.target)
        start, stop = map(list, whole.box)

        parts = {}
        for index, name in self.targets.items():
            for (axis, span_of), label in zip(spans, index, strict=True):
                start[axis], stop[axis] = span_of[label]
            part = Sliced(whole, Box(tuple(start), tuple(stop))) if index else whole
            part = reshaped(transposed(part, order), factors(index), Merged)
            if part.shape and is_scalar:  # one of a stack of scalars
                part = reshaped(part, [()], Split)
            parts[name] = part if part.nbytes else filled(part.shape, part.dtype)
        return parts

    def _scaled(self, tensor: LazyTensor, scaling: Scaling | None) -> LazyTensor:
        if scaling is None:
            raise BridgeError("its parameter is scaled, and it is not known how this slot follows a scale. Skip it.")
        if not dtypes.is_float(tensor.dtype):
            raise BridgeError("only floating-point tensors can take a scale or an offset.")

        factor = scaling.factor(self.scale)
        offset = scaling.shift(self.rule.offset)
        rescale = self.target.rescale
        wide = widened(tensor)
        return Scaled([wide], wide.dtype, lambda values: rescale(values, factor, offset))


def lacking_slot(name: str) -> str:
    """The fault of a parameter that has no such slot, where the others in its stack have one."""
    return (
        f"{name} has none, while others that are stacked with it do. A stack takes the optimizer's state of all its "
        "parameters or of none: select them alike, or give this one a Rule outside the stack."
    )


def _length_of(axis: str, side: RuleSide, shapes: Mapping[StackIndex, Shape]) -> int | None:
    """How long an axis that stands by itself is in the first of a side's tensors, if that has it."""
    position = side.axes.index((axis,))
    shape = next(iter(shapes.values()), ())
    return shape[position] if position < len(shape) else None

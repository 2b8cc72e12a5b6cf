"""What the planners of the model, the optimizer and the other entries share."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.tree import KeyPath, is_empty
from bridge.core.values import Refused
from bridge.planning import rule_warnings
from bridge.planning.builder import Origin, PlanBuilder
from bridge.planning.casts import CastPolicy
from bridge.planning.matching import matcher_for
from bridge.planning.place_names import says_weights
from bridge.planning.request import Request
from bridge.planning.rows import Status
from bridge.planning.sections import Framework, StateSections, segments
from bridge.rules.bound_rules import WEIGHT, BoundRule, Scaling
from bridge.rules.rule_lists import Rules, of_kind, sections_of
from bridge.rules.statements import Keep, Rule, Sections, Skip, Tie

_KEPT_BYTES = 1 << 16  # a larger tensor that a Keep covers is not worth a place in bridge.json


class MappedTensor(NamedTuple):
    """A tensor as a rule made it, with the names of those that it was made from and the dtype that they had."""

    tensor: LazyTensor
    sources: list[str]
    dtype: np.dtype
    layout: str = ""
    status: Status = Status.EXACT
    note: str = ""
    is_offset: bool = False


@dataclass
class _Findings:
    """What the planners learn along the way, for the plan's warnings and its provenance."""

    skipped: set[KeyPath] = field(default_factory=set)  # the source's entries that a statement leaves behind
    unplaced: list[KeyPath] = field(default_factory=list)  # those that `like` has no place for
    duplicates: set[KeyPath] = field(default_factory=set)  # those that no rule would make again on the way back
    cast_to: dict[LazyTensor, np.dtype] = field(default_factory=dict)  # those that `dtype` has cast
    count: int | None = None  # the optimizer's steps
    is_lr_used: bool = False


class PlanContext:
    """One source on its way to one destination. It speaks of both by their sections, and fills `builder`.

    Args:
        source: The source's sections.
        target: Those of `like`, if there is one.
        request: The call's arguments.
        by_name: Whether entries go by their whole names, and not section by section through the rules.
    """

    def __init__(
        self, source: StateSections, target: StateSections | None, request: Request, by_name: bool = False
    ) -> None:
        self.source = source
        self.target = target
        self.request = request
        self.by_name = by_name
        self.from_torch = request.direction.source is Framework.TORCH
        self.rules = request.rules
        self.sections = sections_of(request.rules_with_copies)
        self.sizes = dict(request.sizes)  # binding adds those that it works out

        rules = of_kind(self.rules, Rule)
        self.stays_flat = request.within_torch and target is None and _is_flat_rename(source, rules, self.sections)
        self.matcher = matcher_for(rules, source, target, self._jax_separator, self.sizes)
        self.builder = PlanBuilder(target.leaves if target else None, request.dtype, self._speller())
        self.casts = CastPolicy(source, request.roles, has_rules=bool(rules))

        self._skips = {framework: framework.skip_table(self.rules, self.sizes) for framework in Framework}
        self._model_rules: list[BoundRule] = []
        self._ties: dict[str, str] = {}
        self._findings = _Findings()
        self._holds_weights = True  # which a copy that was only found may not

    @property
    def _jax_separator(self) -> str:
        return "." if self.stays_flat else "/"

    def _speller(self) -> Callable[[KeyPath], str]:
        """The function that spells a path of the destination."""
        if self.target:
            return self.target.name
        separator = self._jax_separator if self.from_torch else "."
        if self.by_name:
            separator = self.source.separator
        return lambda path: separator.join(map(str, path))

    def for_copy(self, places: tuple[str, str], source: StateSections, target: StateSections | None) -> "PlanContext":
        """This context, turned on a copy of the model. It shares the builder, and keeps only the ties that hold."""
        held = [tie for tie in of_kind(self.rules, Tie) if tie.torch in self._ties or not tie.optional]
        ties = [replace(tie, optional=False) for tie in held]
        others = [statement for statement in self.rules if not isinstance(statement, Tie)]
        names = {*self.source.model, *(tie.torch for tie in ties)}
        # What else the copy holds, such as its decay, passes through.
        model = {name: path for name, path in source.model.items() if name in names or self.matcher.takes(name)}

        context = copy.copy(self)
        context.source = replace(source, model=model)
        context.target = target
        context.sections = replace(self.sections, model=places)
        context.rules = Rules([*others, *ties])
        context._ties = {}
        if places in self.request.found_copies:
            context._holds_weights = says_weights(source.framework.pick(places))
        return context

    # Skips and Keeps.

    def skip_or_keep_for(self, side: StateSections, names: Iterable[str]) -> Skip | Keep | None:
        """The first Skip or Keep that covers an entry of `side` with these names."""
        return self._skips[side.framework].covering(names)

    def consume_if_skipped(self, path: KeyPath, *names: str) -> bool:
        """Drop an entry of the source if a Skip or a Keep covers it, by its own name or by one of `names`.

        Returns whether the entry is now used, for this reason or an earlier one.
        """
        if self.builder.is_used(path):
            return True
        if not self._skips[self.source.framework]:
            return False
        statement = self.skip_or_keep_for(self.source, [self.source.name(path), *names])
        if statement is None:
            return False
        if isinstance(statement, Keep) and _is_worth_storing(self.source.leaves[path]):
            self.drop(path, Status.STORED, statement.reason)
        else:
            self._findings.skipped.add(path)
            self.drop(path, Status.SKIPPED, statement.reason)
        return True

    # Rules.

    @property
    def model_rules(self) -> Sequence[BoundRule]:
        """The rules, bound to the model's tensors."""
        return self._model_rules

    @property
    def made_names(self) -> list[str]:
        """The names of the tensors that those rules make."""
        return [name for rule in self._model_rules for name in rule.targets.values()]

    @property
    def ties(self) -> Mapping[str, str]:
        """The ties that hold, from each alias to the tensor that it stands for."""
        return self._ties

    def bind_model_rules(self, shapes: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> None:
        """Bind the rules to the model's tensors, given their shapes and those that `like` has."""
        self._model_rules = self.matcher.bind(shapes, wanted, self.sizes, self.builder.problems)
        is_whole = not (self.request.selection.include or self.request.selection.exclude or self.request.undoing)
        for warning in rule_warnings.of_binding(self.matcher, self._model_rules, self.source.model, is_whole):
            self.builder.warn(warning)

    def record_tie(self, tie: Tie) -> None:
        """Say that `tie` holds."""
        self._ties[tie.torch] = tie.to

    def apply_rules(
        self,
        rules: Iterable[BoundRule],
        tensors: Mapping[str, LazyTensor],
        scaling: Scaling | None = WEIGHT,
        slot: str = "",
    ) -> Iterator[tuple[str, MappedTensor]]:
        """Apply each rule that has any of its sources among `tensors`, which are weights or else one `slot` of each."""
        for rule in rules:
            sources = [name for name in rule.sources.values() if name in tensors]
            if not sources:
                continue
            try:
                made = rule.apply(tensors, scaling)
            except BridgeError as error:
                self.builder.problems.add(f"{rule.name} ({slot})" if slot else rule.name, str(error))
                self.matcher.record_failure(rule)
                continue
            status, note = Status.EXACT, ""
            if rule.changes_values(scaling):
                status, note = Status.SCALED, _scaled_note(rule, scaling or WEIGHT)
            if rule.scale != 1:
                self.builder.warn(rule_warnings.SCALE)
            dtype = tensors[sources[0]].dtype
            layout = rule.layout
            is_offset = rule.rule.offset != 0
            for name, tensor in made.items():
                yield name, MappedTensor(tensor, sources, dtype, layout, status, note, is_offset)

    # Entries of the source that go somewhere.

    def put(self, path: KeyPath, mapped: MappedTensor, sources: Sequence[KeyPath], in_model: bool = False) -> None:
        """Fill a place with a tensor that is made from these entries of the source."""
        self.builder.record_sources(path, sources)
        self.builder.put(
            path,
            mapped.tensor,
            self._origin(sources),
            mapped.status,
            casts=in_model and self._is_cast(mapped, sources),
            dtype=mapped.dtype,
            layout=mapped.layout,
            note=mapped.note,
        )
        placed = self.builder.values.get(path)
        if not (in_model and isinstance(placed, LazyTensor)):
            return
        if self.request.dtype is not None and placed.dtype == self.request.dtype:
            self._findings.cast_to.update((self.source.leaves[source], placed.dtype) for source in sources)
        if mapped.is_offset and self.from_torch and placed.dtype.itemsize < 4:
            self.builder.warn(rule_warnings.of_narrow_offset(placed.dtype))

    def copy_entry(self, path: KeyPath, source: KeyPath, in_model: bool = False) -> None:
        """Fill a place with an entry of the source as it is, be it a tensor or a plain value."""
        leaf = self.source.leaves[source]
        if isinstance(leaf, LazyTensor):
            self.put(path, MappedTensor(leaf, [], leaf.dtype), [source], in_model)
        else:
            self.builder.record_sources(path, [source])
            self.put_value(path, leaf, source)

    def put_value(
        self, path: KeyPath, value: Any, source: KeyPath, status: Status = Status.EXACT, note: str = ""
    ) -> None:
        """Fill a place with a value that was read from `source`. This does not mark that entry as used."""
        self.builder.put(path, value, self._origin([source]), status, note=note)

    def add_slot(self, path: KeyPath, parameter: str, mapped: MappedTensor) -> None:
        """Give `like` a slot that its optimizer has not made yet. It is sharded as its parameter is."""
        if self.target is None or path in self.builder.like:
            return
        slot = AbstractTensor(mapped.tensor.shape, mapped.dtype)
        weight = self.target.leaves.get(self.target.model.get(parameter, ()))
        if isinstance(weight, LazyTensor) and weight.shape == slot.shape:
            slot.modelled_on = weight
            slot.sharding = weight.sharding
        self.builder.add_place(path, slot)

    def relocated(self, path: KeyPath) -> KeyPath:
        """Where a source entry goes when there is no `like`: where it was, unless Sections move its optimizer."""
        if not (self.sections.optimizer and self.source.in_optimizer(path)):
            return path
        torch_root, jax_root = map(segments, self.sections.optimizer)
        old, new = (torch_root, jax_root) if self.from_torch else (jax_root, torch_root)
        return (*new, *path[len(old) :])

    def _origin(self, sources: Sequence[KeyPath]) -> Origin:
        first = self.source.name(sources[0])
        if len(sources) == 1:
            return Origin(first, sources[0])
        return Origin(_stack_label(first, self.source.name(sources[-1])))

    def _is_cast(self, mapped: MappedTensor, sources: Sequence[KeyPath]) -> bool:
        """Whether `dtype` decides the dtype of one of the model's tensors. Where there is a `like`, that does."""
        if self.request.dtype is None or self.target or not dtypes.is_float(mapped.dtype):
            return False
        return self._holds_weights and all(map(self.casts.applies_to, sources))

    # Entries of the source that go nowhere.

    def drop(self, path: KeyPath, status: Status = Status.SKIPPED, note: str = "") -> None:
        """Account for an entry of the source that is not to be in the destination."""
        self.builder.drop(path, self.source.name(path), self.source.leaves[path], status, note)

    def drop_unplaced(self, path: KeyPath) -> None:
        """Keep in bridge.json an entry that `like` has no place for, and have the user warned of it."""
        self.drop(path, Status.STORED, "like has no place for it")
        if not is_empty(self.source.leaves[path]):
            self._findings.unplaced.append(path)

    def drop_duplicate(self, path: KeyPath, note: str) -> None:
        """Account for an entry that is equal to another, and that the way back is to do without."""
        self.drop(path, Status.TIED, note)
        self._findings.duplicates.add(path)

    # What was learnt.

    @property
    def skipped(self) -> AbstractSet[KeyPath]:
        """The source's entries that a Skip or a Keep leaves behind for good."""
        return self._findings.skipped

    @property
    def duplicates(self) -> AbstractSet[KeyPath]:
        """The source's entries that `drop_duplicate` has accounted for."""
        return self._findings.duplicates

    @property
    def unplaced(self) -> Sequence[KeyPath]:
        """The source's entries that `like` has no place for."""
        return self._findings.unplaced

    @property
    def count(self) -> int | None:
        """How many steps the optimizer has taken, if planning needed to know."""
        return self._findings.count

    @property
    def is_lr_used(self) -> bool:
        """Whether the `lr` argument has filled any place."""
        return self._findings.is_lr_used

    def record_count(self, count: int | None) -> None:
        """Say how many steps the optimizer has taken."""
        self._findings.count = count

    def record_lr_used(self) -> None:
        """Say that the `lr` argument has filled a place."""
        self._findings.is_lr_used = True

    def dtype_after_cast(self, tensor: LazyTensor) -> np.dtype:
        """The dtype of one of the source's tensors, once the `dtype` argument has been applied."""
        return self._findings.cast_to.get(tensor, tensor.dtype)


def _is_worth_storing(leaf: Any) -> bool:
    if isinstance(leaf, LazyTensor):
        return leaf.nbytes <= _KEPT_BYTES
    return not isinstance(leaf, Refused)


def _is_flat_rename(source: StateSections, rules: Sequence[Rule], sections: Sections) -> bool:
    """Whether the model has torch's dotted keys, and no rule asks for anything but such keys."""
    if sections.outline or any("/" in rule.jax or rule.collection for rule in rules):
        return False
    return any("." in str(path[-1]) for path in source.model.values())


def _scaled_note(rule: BoundRule, scaling: Scaling) -> str:
    formula = f"JAX = torch × {scaling.factor(rule.scale):.6g}"
    offset = scaling.shift(rule.rule.offset)
    if offset:
        formula += f" + {offset:.6g}"
    return f"{formula}; not bit-exact"


def _stack_label(first: str, last: str) -> str:
    """`layers.{0..31}.w` from the first and last of a stack."""
    separator = "/" if "/" in first else "."
    steps = []
    for low, high in zip(first.split(separator), last.split(separator), strict=False):
        steps.append(low if low == high else f"{{{low}..{high}}}")
    return separator.join(steps)

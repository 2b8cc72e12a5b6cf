"""One source on its way to one destination: what the planners of the model, the optimizer and the rest share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.core.globs import matches
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.tree import KeyPath
from bridge.core.values import Refused
from bridge.planning.builder import PlanBuilder
from bridge.planning.casts import CastPolicy
from bridge.planning.request import Request
from bridge.planning.sections import StateSections, segments
from bridge.rules.binding import Matcher
from bridge.rules.bound_rules import WEIGHT, BoundRule, Scaling
from bridge.rules.statements import Keep, Rule, Sections, Skip, of_kind, sections_of

_SAME_NAME = Rule("{path*}", "{path*}")
_KEPT_BYTES = 1 << 16  # a larger tensor that a Keep covers is not worth a place in bridge.json


class MappedTensor(NamedTuple):
    """A tensor as a rule made it, with the names of those that it was made from and the dtype that they had."""

    tensor: LazyTensor
    sources: list[str]
    dtype: np.dtype
    layout: str = ""
    status: str = "exact"
    note: str = ""


class PlanContext:
    def __init__(
        self, source: StateSections, target: StateSections | None, request: Request, by_name: bool = False
    ) -> None:
        self.source, self.target, self.request, self.by_name = source, target, request, by_name
        self.forward, self.rules, self.sections = request.forward, request.rules, sections_of(request.rules)
        self._one_sided = [statement for statement in self.rules if isinstance(statement, Skip | Keep)]
        rules, jax = of_kind(self.rules, Rule), target if self.forward else source
        collections = jax.collections if jax else any(rule.collection for rule in rules)
        self.stays_flat = request.within_torch and target is None and _is_flat_rename(source, rules, self.sections)
        jax_separator = "." if self.stays_flat else "/"
        self.matcher = Matcher(_fitting(rules, jax) or [_SAME_NAME], self.forward, collections, jax_separator)
        separator = jax_separator if self.forward else "."
        if by_name:
            separator = source.separator
        name = target.name if target else lambda path: separator.join(map(str, path))
        self.builder = PlanBuilder(dict(target.leaves) if target else None, request.dtype, name)

        self.named = dict(request.sizes)
        self.moves: list[BoundRule] = []  # of the model's tensors
        self.aliases: dict[str, str] = {}  # the ties that hold
        self.slot_names: dict[KeyPath, str] = {}  # the parameter of each slot in a torch-shaped `like`
        self.skipped: set[KeyPath] = set()
        self.cast_to: dict[LazyTensor, np.dtype] = {}  # the source's tensors that `dtype` has cast
        self.casts = CastPolicy(source, request.roles, bool(rules))

    def statement(self, side: StateSections, names: Iterable[str]) -> Skip | Keep | None:
        """The Skip or Keep that covers an entry with these names, if any."""
        separator, spellings = side.separator, []
        for name in names:
            spellings += [name, separator + name]  # so that "*/rngs/*" also matches at the top
        for statement in self._one_sided:
            glob = statement.jax if separator == "/" else statement.torch
            if glob and any(matches(name, [glob], separator) for name in spellings):
                return statement
        return None

    def leave(self, path: KeyPath, *names: str) -> bool:
        """Whether a source entry is done with: already, or now because a statement covers it."""
        if path not in self.builder.used:
            name = self.source.name(path)
            if not (statement := self.statement(self.source, [name, *names])):
                return False
            leaf = self.source.leaves[path]
            if isinstance(statement, Skip) or isinstance(leaf, Refused) or getattr(leaf, "nbytes", 0) > _KEPT_BYTES:
                self.skipped.add(path)
            self.builder.drop(path, name, leaf, "skipped" if path in self.skipped else "stored", statement.reason)
        return True

    def moved(
        self,
        moves: Iterable[BoundRule],
        tensors: Mapping[str, LazyTensor],
        scaling: Scaling | None = WEIGHT,
        slot: str = "",
    ) -> Iterator[tuple[str, MappedTensor]]:
        """Apply each move that has any of its sources among `tensors`."""
        for move in moves:
            if sources := [name for name in move.sources.values() if name in tensors]:
                try:
                    made = move.apply(tensors, scaling)
                except BridgeError as error:
                    self.builder.problems.add(f"{move.name} ({slot})" if slot else move.name, str(error))
                    self.matcher.failed.append(move)
                    continue
                status, note = "exact", ""
                if move.changes_values(scaling):
                    status, note = "scaled", _scaled_note(move, scaling or WEIGHT)
                if move.scale != 1:
                    self.builder.notes[_SCALE_REMARK] = None
                for name, tensor in made.items():
                    yield name, MappedTensor(tensor, sources, tensors[sources[0]].dtype, move.layout, status, note)

    def put(self, path: KeyPath, moved: MappedTensor, sources: Sequence[KeyPath], in_model: bool = False) -> None:
        self.builder.used.update(sources)
        self.builder.sources[path] = list(sources)
        first, last = self.source.name(sources[0]), self.source.name(sources[-1])
        label = first if len(sources) == 1 else _stack_label(first, last, len(sources))
        details = {"layout": moved.layout, "note": moved.note}
        casts = in_model and self._is_cast(moved, sources)
        self.builder.put(path, moved.tensor, label, moved.status, casts=casts, dtype=moved.dtype, **details)
        if (dtype := self.request.dtype) is not None and getattr(self.builder.values.get(path), "dtype", None) == dtype:
            self.cast_to |= {self.source.leaves[source]: dtype for source in sources if in_model}

    def _is_cast(self, moved: MappedTensor, sources: Sequence[KeyPath]) -> bool:
        """Whether `dtype` decides the dtype of one of the model's tensors. Where there is a `like`, that does."""
        if self.request.dtype is None or self.target or not dtypes.is_float(moved.dtype):
            return False
        return all(map(self.casts.applies_to, sources))

    def add_slot(self, path: KeyPath, parameter: str, moved: MappedTensor) -> None:
        """Give `like` a slot that its optimizer has not made yet. It is sharded as its parameter is."""
        if self.target and self.builder.like is not None and path not in self.builder.like:
            room = self.builder.like[path] = AbstractTensor(moved.tensor.shape, moved.dtype)
            model = self.target.leaves.get(self.target.model.get(parameter, ()))
            if isinstance(model, LazyTensor) and model.shape == room.shape:
                room.modelled_on, room.sharding = model, model.sharding

    def relocated(self, path: KeyPath) -> KeyPath:
        """Where a source entry goes when there is no `like`: where it was, unless Sections move its optimizer."""
        if self.sections.optimizer and self.source.in_optimizer(path):
            old, new = (segments(self.sections.optimizer[side]) for side in (not self.forward, self.forward))
            return (*new, *path[len(old) :])
        return path


def _is_flat_rename(source: StateSections, rules: Sequence[Rule], sections: Sections) -> bool:
    """Whether the model has torch's dotted keys, and no rule asks for anything but such keys."""
    if sections.outline or any("/" in rule.jax or rule.collection for rule in rules):
        return False
    return any("." in str(path[-1]) for path in source.model.values())


def _fitting(rules: Sequence[Rule], jax: StateSections | None) -> list[Rule]:
    """The rules of no variant, and those of the variant that fits the JAX side best, or else of the first."""

    def fit(variant: str | None) -> int:
        matcher = Matcher([rule for rule in rules if rule.variant == variant], forward=False)
        return sum(map(matcher.takes, jax.model)) if jax else 0

    best = max(dict.fromkeys(rule.variant for rule in rules if rule.variant), key=fit, default=None)
    return [rule for rule in rules if rule.variant in (None, best)]


_SCALE_REMARK = (
    "A scale changes how training goes on. Any moments are scaled to match the gradients, but Adam's step ignores a "
    "gradient's scale, so the scaled weights move at another pace and the loss curve will not be the same."
)


def _scaled_note(move: BoundRule, scaling: Scaling) -> str:
    factor, offset = move.scale**scaling.power, move.rule.offset * scaling.offset
    return f"JAX = torch × {factor:.6g}{f' + {offset:.6g}' * bool(offset)}; not bit-exact"


def _stack_label(first: str, last: str, count: int) -> str:
    """`layers.{0..31}.w` from the first and last of a stack."""
    separator = "/" if "/" in first else "."
    pairs = list(zip(first.split(separator), last.split(separator), strict=False))
    return separator.join(a if a == b else f"{{{a}..{b}}}" for a, b in pairs) if count > 1 else first

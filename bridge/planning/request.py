"""All that the planner is told, apart from the source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError
from bridge.planning.casts import Roles
from bridge.planning.clock import Clock
from bridge.planning.sections import Framework, StateSections, detect_sections
from bridge.planning.selection import Selected, Selection, selecting_after_rules
from bridge.rules.rule_lists import Rules
from bridge.rules.statements import Keep, Sections, Skip, Tie
from bridge.types import LearningRate

NO_LIKE: Any = object()


class Direction(Enum):
    """Whose conventions the source and the destination follow.

    Rules that rename always lead from one framework's names to the other's. So a plan stays within one framework only
    if it has no such rules.
    """

    TO_JAX = (Framework.TORCH, Framework.JAX)
    TO_TORCH = (Framework.JAX, Framework.TORCH)
    WITHIN_TORCH = (Framework.TORCH, Framework.TORCH)
    WITHIN_JAX = (Framework.JAX, Framework.JAX)

    def __init__(self, source: Framework, target: Framework) -> None:
        self.source = source
        self.target = target

    @classmethod
    def between(cls, source: Framework, target: Framework) -> "Direction":
        """The direction with these two ends."""
        return next(direction for direction in cls if direction.value == (source, target))

    @property
    def changes_framework(self) -> bool:
        """Whether the two ends differ."""
        return self.source is not self.target


@dataclass(frozen=True)
class Request:
    """The arguments of one plan, checked and in the planner's own types."""

    direction: Direction = Direction.TO_JAX
    like: Any = NO_LIKE
    rules: Rules = field(default_factory=Rules)
    selection: Selection = field(default_factory=Selection)
    dtype: np.dtype | None = None
    lr: LearningRate | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)  # what rules may ask for by name
    like_ties: Sequence[Tie] = ()  # the weights that `like` has under one name only, since its config ties them
    allow_unused: bool = False  # what `like` has no place for is reported, and not refused, as in dcp.load
    allow_missing: bool = False  # what has no source keeps its value in `like`, as under allow_partial_load
    undoing: bool = False  # `like` is the source that bridge.json remembers
    within_torch: bool = False  # both ends are torch's, and no direction is given, so rules may be mere renames
    earlier_names: Sequence[str] = ()  # what entries were called around an undo, which `exclude` may also mean
    clock: Clock | None = None  # the trainer whose whole state `like` is
    trainer: str | None = None  # the name of the one whose whole state the source is
    steps: int | None = None  # what a trainer has counted in the source, before any of it is selected

    # The planner finds these itself.
    given_rules: Rules | None = None  # with all their alternatives, once `rules` has only the chosen ones
    roles: Roles = field(default_factory=Roles)
    implied_skips: Sequence[Skip] = ()  # those of `rules` that stand for what `exclude` took from the source
    found_copies: Sequence[tuple[str, str]] = ()  # the copies of the model, where no Sections list any

    @property
    def has_like(self) -> bool:
        """Whether there is a template."""
        return self.like is not NO_LIKE

    @property
    def renames(self) -> bool:
        """Whether the rules do more than skip and keep."""
        return not all(isinstance(statement, Skip | Keep) for statement in self.rules)

    @property
    def rules_with_copies(self) -> Rules:
        """The rules, as if they listed the copies that were found."""
        if not self.found_copies:
            return self.rules
        return Rules([*self.rules, Sections(copies=list(self.found_copies))])

    def select(self, tree: Any, elsewhere: Iterable[str] = ()) -> Selected:
        """Apply the selection to the source's `tree`. `exclude` may also mean the names `elsewhere`."""
        advice = [selecting_after_rules()] if self.renames else []
        return self.selection.apply(tree, elsewhere, advice)

    def detect_as(self, side: StateSections, tree: Any = None, strict: bool = True) -> StateSections:
        """The reading of `tree`, or of `side`'s own, that has its model where `side` has, or else the likeliest."""
        readings = self.detect(side.tree if tree is None else tree, side.framework, strict)
        for reading in readings:
            if reading.root == side.root and reading.collections == side.collections:
                return reading
        return readings[0]

    def detect(self, tree: Any, framework: Framework, strict: bool = True) -> list[StateSections]:
        """The ways to read `tree` under these rules, likeliest first.

        If its sections cannot be told, that is an error, or unless `strict`, the tree is read as having none.
        """
        subtree = self.selection.dotted_prefix if framework is self.direction.source else None
        try:
            return detect_sections(tree, framework, self.rules_with_copies, subtree)
        except BridgeError:
            if strict:
                raise
            return [StateSections.undivided(tree, framework)]

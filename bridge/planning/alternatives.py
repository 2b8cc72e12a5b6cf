"""Settles what the rules leave open, by the names that the two ends have: each `when`, and which way they run."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from bridge.core.errors import BridgeError, InvalidValue
from bridge.core.tensor import LazyTensor
from bridge.core.tree import DROP, KeyPath, dotted, walk
from bridge.planning.request import NO_LIKE, Direction, Request
from bridge.planning.sections import Framework, StateSections
from bridge.rules.binding import Matcher
from bridge.rules.choices import best_choices
from bridge.rules.rule_lists import Rules, of_kind
from bridge.rules.statements import AutoPreset, Rule, Statement, Tie

_INDEX = re.compile(r"(?<=[._/])\d+(?=\.)")


@dataclass(frozen=True)
class Coverage:
    """How well some rules fit.

    Attributes:
        matched: How many kinds of tensor they have a name for, or -1 if the model is not where they say.
        unmatched: One name of each kind that they lack.
        absent: Whether they expect a tensor that is not there.
    """

    matched: int
    unmatched: tuple[str, ...] = ()
    absent: bool = False

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(self.matched + other.matched, self.unmatched + other.unmatched, self.absent or other.absent)


_NOT_FOUND = Coverage(matched=-1, unmatched=("the model",))


def settled(tree: Any, request: Request) -> Request:
    """`request`, with only the alternatives that fit `tree` and `like`, and run the way that fits them.

    Raises:
        BridgeError: If the rules still ask for a preset to be chosen.
    """
    if of_kind(request.rules, AutoPreset):
        raise InvalidValue("This call cannot choose a preset. Name one in place of auto.")
    if not (may_run_back(request) or any(statement.when for statement in request.rules)):
        return request
    return Ends(tree, request.like).settle(request)


def may_run_back(request: Request) -> bool:
    """Whether the direction is still open. Between two of torch's layouts, only the names show it."""
    return request.within_torch and request.renames and request.direction is Direction.TO_JAX


class Ends:
    """A source and a `like`, each with one layer and one expert standing for all, so that rules are quick to try."""

    def __init__(self, tree: Any, like: Any = NO_LIKE) -> None:
        self._tree = _one_of_each(tree)
        self._like = like if like is NO_LIKE else _one_of_each(like)

    def settle(self, request: Request) -> Request:
        """As `settled`."""
        forward = self._choose(request)
        if may_run_back(request) and (coverage := self.coverage(forward)).unmatched:
            backward = self._choose(replace(request, direction=Direction.TO_TORCH))
            if self.coverage(backward).matched > coverage.matched:
                return backward
        return forward

    def _choose(self, request: Request) -> Request:
        """`request`, with the alternatives whose rules match most names."""

        def matched(statements: list[Statement]) -> int:
            return self.coverage(replace(request, rules=Rules(statements))).matched

        chosen = Rules(best_choices(request.rules, matched))
        return replace(request, rules=chosen, given_rules=request.given_rules or request.rules)

    def coverage(self, request: Request) -> Coverage:
        """How well the rules of `request` fit both ends."""
        of_source = _coverage(self._tree, request.direction.source, request)
        if self._like is NO_LIKE:
            return of_source
        return of_source + _coverage(self._like, request.direction.target, request)


def _one_of_each(tree: Any) -> Any:
    """`tree` with only the first of the tensors whose names differ in nothing but their numbers."""
    seen: set[str] = set()

    def first_only(path: KeyPath, leaf: Any) -> Any:
        kind = _INDEX.sub("", dotted(path))
        if kind in seen and isinstance(leaf, LazyTensor):
            return DROP
        seen.add(kind)
        return leaf

    return walk(first_only, tree)


def _coverage(tree: Any, framework: Framework, request: Request) -> Coverage:
    """That of the best reading of one end."""
    with suppress(BridgeError):
        readings = request.detect(tree, framework)
        return max((_of_reading(side, request) for side in readings), key=lambda coverage: coverage.matched)
    return _NOT_FOUND


def _of_reading(side: StateSections, request: Request) -> Coverage:
    statements = request.rules
    is_torch = side.framework is Framework.TORCH
    rules = [replace(rule, slices=None) if rule.slices else rule for rule in of_kind(statements, Rule)]
    matcher = Matcher(rules, is_torch, side.collections)
    skips = side.framework.skip_table(statements, request.sizes)
    aliases = {tie.torch for tie in of_kind(statements, Tie)} if is_torch else set()

    names = [name for name, path in side.model.items() if not skips.covering([name, side.name(path)])]
    taken = set(filter(matcher.takes, names))
    unmatched = tuple(name for name in names if name not in taken and name not in aliases)
    return Coverage(len(taken), unmatched, absent=bool(matcher.lacking(taken)))

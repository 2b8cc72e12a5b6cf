"""Chooses among statements that are alternatives, by `when` or by `variant`. The caller says how they are scored."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from bridge.rules.statements import Rule, Sections, Statement

T = TypeVar("T")
Score = Callable[[list[Statement]], int]  # of the statements that an alternative leaves


def best_choices(statements: Sequence[Statement], score: Score) -> list[Statement]:
    """The statements of the alternatives that score highest, or on a draw, come first. None of them has a `when`.

    The choices are made one by one. `score` sees all the alternatives of those that are still open.
    """
    remaining = list(statements)
    while (choice := _next_choice(remaining)) is not None:
        outcomes = [_choosing(remaining, choice, alternative) for alternative in _alternatives(remaining, choice)]
        remaining = _best(outcomes, score)
    return remaining


def best_variant(rules: Sequence[Rule], score: Callable[[list[Rule]], int]) -> list[Rule]:
    """The rules of no variant, and those of the variant that scores highest, or on a draw, comes first.

    `score` sees only the rules of one variant, since a fallback among the others would fit every variant alike.
    """
    variants: dict[str, list[Rule]] = {}
    for rule in rules:
        if rule.variant:
            variants.setdefault(rule.variant, []).append(rule)
    best = _best(list(variants.values()), score)[0].variant if variants else None
    return [rule for rule in rules if rule.variant in (None, best)]


def first_choices(statements: Sequence[Statement]) -> list[Statement]:
    """The statements of each choice's first alternative."""
    return best_choices(statements, lambda _: 0)


def _best(alternatives: Sequence[T], score: Callable[[T], int]) -> T:
    """The first of those that score highest. Scoring is slow, so one that has no rival is spared it."""
    return max(alternatives, key=score) if len(alternatives) > 1 else alternatives[0]


def _next_choice(statements: Sequence[Statement]) -> str | None:
    """The first that appears. Those of Sections come before the others, since no name matches until they are right."""
    in_order = sorted(statements, key=lambda statement: not isinstance(statement, Sections))
    return next((choice for statement in in_order for choice in statement.when or ()), None)


def _alternatives(statements: Sequence[Statement], choice: str) -> list[str]:
    """In the order in which Rules name them, and then Sections. A file keeps the order only within each kind."""
    in_order = sorted(statements, key=lambda one: (not isinstance(one, Rule), not isinstance(one, Sections)))
    return list(dict.fromkeys(one.when[choice] for one in in_order if one.when and choice in one.when))


def _choosing(statements: Sequence[Statement], choice: str, alternative: str) -> list[Statement]:
    chosen = []
    for statement in statements:
        when = dict(statement.when or {})
        if choice not in when:
            chosen.append(statement)
        elif when.pop(choice) == alternative:
            chosen.append(replace(statement, when=when or None))
    return chosen

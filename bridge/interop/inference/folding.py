"""Makes one rule with placeholders of the rules for a layer that repeats."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from bridge.rules.binding import Matcher
from bridge.rules.patterns import INDEX, numbered, steps_of
from bridge.rules.statements import Rule, Statement

Fold = tuple[Statement, list[Statement]]  # a statement, and those that it stands for


class _Names:
    """One model's names, filed by their steps, so that no rule has to be tried on all of them."""

    def __init__(self, names: Collection[str]) -> None:
        self._all = set(names)
        self._with_step: dict[str, set[str]] = defaultdict(set)
        for name in names:
            for step in steps_of(name):
                self._with_step[step].add(name)

    def candidates(self, pattern: str) -> set[str]:
        """Those that have each of the pattern's steps that is free of placeholders. No other can match it."""
        having = [self._with_step[step] for step in steps_of(pattern) if "{" not in step]
        rarest = min(having, key=len, default=self._all)
        return rarest.intersection(*having)


def folded(statements: Iterable[Statement], torch_names: Collection[str], jax_names: Collection[str]) -> list[Fold]:
    """The statements in their order, folded wherever a placeholder matches exactly a layer's copies on both sides."""
    distinct = list({repr(statement): statement for statement in statements}.values())
    depth = max(map(_shared_numbers, distinct), default=0)
    folds = _fold(distinct, depth, _Names(torch_names), _Names(jax_names))
    positions = {id(statement): position for position, statement in enumerate(distinct)}
    return sorted(folds, key=lambda fold: positions[id(fold[1][0])])


def _fold(statements: list[Statement], depth: int, torch: _Names, jax: _Names) -> list[Fold]:
    """Fold over the first `depth` numbers of each name, and what that does not fit over fewer."""
    if depth == 0:
        return [(statement, [statement]) for statement in statements]
    families: dict[str, list[Statement]] = {}  # by the repr of the general form
    for statement in statements:
        families.setdefault(repr(_generalised(statement, depth)), []).append(statement)

    folds: list[Fold] = []
    rest: list[Statement] = []
    for members in families.values():
        general = _generalised(members[0], depth)
        rules = [member for member in members if isinstance(member, Rule)]
        if len(rules) > 1 and isinstance(general, Rule) and _matches_no_more(general, rules, torch, jax):
            folds.append((general, members))
        else:
            rest += members
    return folds + _fold(rest, depth - 1, torch, jax)


def _shared_numbers(statement: Statement) -> int:
    """How many numbers, from the first on, are the same in a rule's two names."""
    if not isinstance(statement, Rule):
        return 0
    pairs = zip(INDEX.findall(statement.torch), INDEX.findall(statement.jax), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _generalised(statement: Statement, depth: int) -> Statement:
    count = min(depth, _shared_numbers(statement))
    if not isinstance(statement, Rule) or count == 0:
        return statement
    return replace(statement, torch=numbered(statement.torch, count), jax=numbered(statement.jax, count))


def _matches_no_more(general: Rule, members: list[Rule], torch: _Names, jax: _Names) -> bool:
    """Whether the general rule takes and gives no name that its members do not."""
    wide = Matcher([general], forward=True)
    other_sources = torch.candidates(general.torch) - {member.torch for member in members}
    other_targets = jax.candidates(general.jax) - {member.jax for member in members}
    taken = list(filter(wide.takes, other_sources))
    given = list(filter(wide.gives, other_targets))
    if not taken and not given:
        return True
    exact = Matcher(members, forward=True)  # they may have placeholders of their own, as for a stack
    return all(map(exact.takes, taken)) and all(map(exact.gives, given))

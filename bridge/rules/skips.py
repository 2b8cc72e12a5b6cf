"""Finds the Skip or the Keep that covers a name."""

import re
from collections.abc import Iterable

from bridge.core.globs import matches
from bridge.rules.patterns import steps_of
from bridge.rules.statements import Keep, Skip

_WILDCARD = re.compile(r"[*?\[{]")


class SkipTable:
    """The Skips and Keeps of one side.

    Args:
        statements: Each with its glob for that side.
        separator: What joins the steps of that side's names.
    """

    def __init__(self, statements: Iterable[tuple[Skip | Keep, str]], separator: str) -> None:
        self._statements = list(statements)
        self._separator = separator
        # Inferred rules name each entry outright, and there can be thousands. Those are filed under their steps.
        self._literal: dict[tuple[str, ...], list[int]] = {}
        self._general: list[int] = []
        for number, (_, glob) in enumerate(self._statements):
            if _WILDCARD.search(glob):
                self._general.append(number)
            else:
                self._literal.setdefault(tuple(steps_of(glob)), []).append(number)

    def __len__(self) -> int:
        return len(self._statements)

    def covering(self, names: Iterable[str]) -> Skip | Keep | None:
        """The first statement that covers an entry with these names."""
        if not self._statements:
            return None
        spellings = []
        for name in names:
            spellings += [name, self._separator + name]  # so that "*/rngs/*" also matches at the top
        for number in self._candidates(spellings):
            statement, glob = self._statements[number]
            if any(matches(name, [glob], self._separator) for name in spellings):
                return statement
        return None

    def _candidates(self, names: Iterable[str]) -> list[int]:
        """The statements that have a wildcard, or that name one of `names` or a branch above it, in order."""
        if not self._literal:
            return self._general
        numbers = set(self._general)
        for name in names:
            steps = tuple(steps_of(name))
            for depth in range(1, len(steps) + 1):
                numbers.update(self._literal.get(steps[:depth], ()))
        return sorted(numbers)
